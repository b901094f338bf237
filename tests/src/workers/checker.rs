//! Judges what a queue's workers were handed. It knows nothing of how the cluster decides that.
//!
//! A take has its effect somewhere between being asked and being received, so a promise counts as broken only if it is
//! for every such moment. Things that happen at the same time are given the benefit of the doubt.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;

/// How far a node's clock may be from the workers', since a simulation moves them one after the other.
const SKEW: Duration = Duration::from_millis(10);
/// Violations shown in a report. One fault tends to cause hundreds.
const SHOWN: usize = 6;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub topic: String,
    pub range: u32,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub place: Place,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
}

/// One record in the hands of one worker.
#[derive(Clone, Debug)]
pub(super) struct Delivery {
    pub entry: Entry,
    pub attempt: u32,
    pub asked: Duration,
    pub received: Duration,
    /// The time until which the worker is sure to have held its lease.
    pub held_until: Duration,
    pub ack_sent: Option<Duration>,
    pub acked: Option<Duration>,
}

impl Delivery {
    pub fn let_go(&mut self, now: Duration) {
        self.held_until = self.held_until.min(now);
    }

    pub fn send_ack(&mut self, now: Duration) {
        self.let_go(now);
        self.ack_sent = Some(now);
    }
}

/// All that the topics hold, once the queue says that it is through them.
pub(super) struct Logs {
    pub entries: Vec<Entry>,
    /// The origins of the dead letters.
    pub dead: BTreeSet<Place>,
}

#[derive(Default)]
pub(super) struct Diary {
    pub is_ordered: bool,
    pub max_attempts: u32,
    /// In the order in which they were received.
    pub deliveries: Vec<Delivery>,
}

/// What may be with only one worker at a time: a key of a topic, or else a record.
type Line<'a> = (&'a str, Result<&'a Bytes, (u32, u64)>);

impl Diary {
    /// Gives the number of deliveries, or the broken promises.
    pub fn check(&self, logs: Option<&Logs>) -> Result<usize, String> {
        let mut lines = BTreeMap::<Line, Vec<&Delivery>>::new();
        let mut broken = Vec::new();
        for delivery in &self.deliveries {
            let earlier = lines.entry(self.line_of(&delivery.entry)).or_default();
            let clash = |earlier: &&Delivery| Some(format!("{}: {earlier:?}, {delivery:?}", clash(earlier, delivery)?));
            broken.extend(earlier.iter().find_map(clash));
            earlier.push(delivery);
            if !(1..=self.max_attempts).contains(&delivery.attempt) {
                broken.push(format!("too many attempts: {delivery:?}"));
            }
        }
        if let Some(logs) = logs {
            self.check_against(logs, &lines, &mut broken);
        }
        if broken.is_empty() {
            return Ok(self.deliveries.len());
        }
        Err(format!("the queue broke {} promises:\n  {}", broken.len(), broken[..broken.len().min(SHOWN)].join("\n  ")))
    }

    fn check_against(&self, logs: &Logs, lines: &BTreeMap<Line, Vec<&Delivery>>, broken: &mut Vec<String>) {
        let stored = BTreeMap::from_iter(logs.entries.iter().map(|entry| (&entry.place, entry)));
        let changed = self.deliveries.iter().filter(|it| stored.get(&it.entry.place) != Some(&&it.entry));
        broken.extend(changed.map(|delivery| format!("not what the log holds: {delivery:?}")));

        for entry in logs.entries.iter().filter(|entry| !logs.dead.contains(&entry.place)) {
            let line = || lines.get(&self.line_of(entry)).into_iter().flatten();
            match line().filter(|it| it.entry.place == entry.place).filter_map(|it| it.ack_sent).min() {
                None => broken.push(format!("skipped: {entry:?}")),
                Some(ack_sent) => {
                    let early = line().find(|it| it.entry.place > entry.place && it.received < ack_sent);
                    broken.extend(early.map(|early| format!("out of order: {early:?} overtook {entry:?}")));
                }
            }
        }
    }

    fn line_of<'a>(&self, Entry { place, key, .. }: &'a Entry) -> Line<'a> {
        (&place.topic, key.as_ref().filter(|_| self.is_ordered).ok_or((place.range, place.offset)))
    }
}

/// The promise that two deliveries of one line break between them, if any.
fn clash(earlier: &Delivery, later: &Delivery) -> Option<&'static str> {
    let first = &earlier.entry.place;
    let second = &later.entry.place;
    if first == second && earlier.acked.is_some_and(|acked| acked < later.asked) {
        Some("came again after its acknowledgement")
    } else if later.received + SKEW < earlier.held_until.min(later.held_until) {
        Some("with two workers at once")
    } else if second < first && earlier.received < later.asked {
        Some("out of order")
    } else if first == second && earlier.received < later.asked && later.attempt <= earlier.attempt {
        Some("an attempt was not counted")
    } else {
        None
    }
}
