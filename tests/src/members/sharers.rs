//! The members of a share group, which accept, release, stall and vanish, and a producer that keeps them busy (Q1).

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};
use rangelog_client::{Client, Record};
use tokio::time::{Instant, sleep};

use super::{Findings, UNKNOWN_MEMBER};
use crate::{
    actors::{RETRY_PAUSE, milliseconds, one_of, persist},
    kafka::{
        Line,
        members::{Acquired, Assigned, Sender},
    },
};

pub(super) const GROUP: &str = "sharers";
pub(super) const TOPIC: &str = "shared";
pub(super) const LEASE: Duration = Duration::from_millis(1500);

const KEYS: u64 = 5;
const ACCEPT: u8 = 1;
const RELEASE: u8 = 2;

/// What clients have been told of one record.
#[derive(Default)]
struct Fate {
    is_stored: bool,
    /// Until when some member is sure to have it, if keys are ordered.
    held_until: Option<Instant>,
    is_processed: bool,
    confirmed: Option<Instant>,
}

/// Records are numbered as they are produced, and a number's remainder is its key.
#[derive(Default)]
pub(super) struct Diary {
    pub is_ordered: bool,
    /// Members no longer fail.
    pub is_calm: bool,
    fates: BTreeMap<u64, Fate>,
}

impl Diary {
    pub fn confirmed(&self) -> usize {
        self.fates.values().filter(|fate| fate.confirmed.is_some()).count()
    }

    pub fn unprocessed(&self) -> impl Iterator<Item = u64> {
        self.fates.iter().filter(|(_, fate)| fate.is_stored && !fate.is_processed).map(|(&number, _)| number)
    }

    fn fate(&mut self, record: &Acquired) -> &mut Fate {
        self.fates.entry(number_of(record)).or_default()
    }

    fn on_delivery(&mut self, record: &Acquired, asked: Instant) -> Result<(), String> {
        let (number, now, until) = (number_of(record), Instant::now(), asked + LEASE);
        if self.fate(record).confirmed.is_some_and(|confirmed| confirmed <= asked) {
            return Err(format!("record {number} came again after its acceptance was confirmed"));
        }
        if !self.is_ordered || until <= now {
            return Ok(());
        }
        let is_of_key = |other: u64| other % KEYS == number % KEYS;
        if let Some(earlier) = self.unprocessed().find(|&other| other < number && is_of_key(other)) {
            return Err(format!("record {number} overtook record {earlier} of its key"));
        }
        if let Some((other, _)) = self.fates.iter().find(|(other, it)| is_of_key(**other) && it.held_until > Some(now))
        {
            return Err(format!("record {number} was delivered while record {other} of its key was held"));
        }
        self.fate(record).held_until = Some(until);
        Ok(())
    }
}

fn number_of(acquired: &Acquired) -> u64 {
    u64::from_be_bytes(acquired.record.value.as_deref().and_then(|it| it.try_into().ok()).expect("a value is a number"))
}

pub(super) async fn produce(client: Client, diary: Arc<Mutex<Diary>>, mut random: StdRng) {
    let producer = persist(|| client.producer(TOPIC).open()).await;
    let mut next = 0_u64;
    loop {
        sleep(milliseconds(&mut random, &[10, 60, 300])).await;
        let numbers = next..next + random.random_range(1..=8);
        next = numbers.end;
        let record =
            |number: u64| Record::new(number.to_be_bytes().to_vec()).key(vec![(number % KEYS) as u8]).timestamp(0);
        let deliveries = producer.send_all(Vec::from_iter(numbers.clone().map(record))).await;
        for (number, delivery) in numbers.zip(deliveries.into_iter().flatten()) {
            let is_stored = delivery.await.is_ok();
            diary.lock().fates.entry(number).or_default().is_stored = is_stored;
        }
    }
}

pub(super) struct Sharer {
    pub name: String,
    pub line: Line,
    pub diary: Arc<Mutex<Diary>>,
    pub findings: Findings,
    pub random: StdRng,
}

impl Sharer {
    pub async fn run(mut self) {
        let me = Sender { group: GROUP, member: self.name.clone(), topic: TOPIC };
        let mut epoch = 0;
        loop {
            match self.line.attempt(&me.share_heartbeat(epoch)).await {
                Ok(assigned) => {
                    epoch = assigned.epoch;
                    let outcome = self.session(&me, &assigned).await;
                    self.findings.note(outcome);
                }
                Err(UNKNOWN_MEMBER) => epoch = 0,
                Err(_) => {}
            }
            self.line.hang_up();
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Fetches until something fails, or until the member drops its connection with what it holds.
    async fn session(&mut self, me: &Sender, assigned: &Assigned) -> Result<(), String> {
        let mut held = Vec::<Acquired>::new();
        let mut held_until = Instant::now();
        for session_epoch in 0..self.random.random_range(2..40) {
            let kinds: &[u8] = if self.diary.lock().is_calm { &[ACCEPT] } else { &[ACCEPT, ACCEPT, ACCEPT, RELEASE] };
            let acks = Vec::from_iter(held.iter().map(|record| (record, one_of(&mut self.random, kinds))));
            for &(record, kind) in &acks {
                let mut diary = self.diary.lock();
                diary.fate(record).is_processed |= kind == ACCEPT;
                // A later hold is another member's.
                diary.fate(record).held_until.take_if(|until| *until <= held_until);
            }
            let (asked, most) = (Instant::now(), self.random.random_range(1..=6));
            let Ok(shared) = self.line.attempt(&me.share_fetch(session_epoch, assigned, most, &acks)).await else {
                break;
            };
            for (record, _) in
                acks.iter().filter(|(it, kind)| *kind == ACCEPT && !shared.unconfirmed.contains(&it.partition))
            {
                self.diary.lock().fate(record).confirmed.get_or_insert(Instant::now());
            }
            (held, held_until) = (shared.records, asked + LEASE);
            held.iter().try_for_each(|record| self.diary.lock().on_delivery(record, asked))?;
            let stalls = !self.diary.lock().is_calm && self.random.random_ratio(1, 30);
            sleep(if stalls { LEASE } else { milliseconds(&mut self.random, &[0, 20, 100]) }).await;
        }
        Ok(())
    }
}
