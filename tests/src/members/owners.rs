//! The members of a consumer group of KIP-848, which come, go, vanish and take their time to release (G1).
//!
//! A member cannot have been removed until a session's length after it sent its last answered heartbeat. Until then,
//! nobody else may be given what it owns, and no coordinator may have forgotten it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};
use tokio::time::{Instant, sleep};

use super::{Findings, UNKNOWN_MEMBER};
use crate::{
    actors::milliseconds,
    kafka::{Code, Line, members::Sender},
};

pub(super) const GROUP: &str = "owners";
pub(super) const TOPIC: &str = "owned";
pub(super) const PARTITIONS: u32 = 6;
pub(super) const SESSION: Duration = Duration::from_secs(4);

const FENCED_EPOCH: Code = 110;

#[derive(Default)]
pub(super) struct Ledger {
    /// What each member owns, and until when it is sure to be a member.
    members: BTreeMap<String, (Vec<i32>, Instant)>,
    /// How often a member has gained a partition.
    pub gains: usize,
    /// Members no longer come and go.
    pub is_calm: bool,
}

impl Ledger {
    pub fn owned(&self) -> usize {
        self.members.values().filter(|(_, until)| *until > Instant::now()).map(|(owns, _)| owns.len()).sum()
    }

    fn note(&mut self, member: &str, owns: &[i32], until: Instant) -> Result<(), String> {
        let now = Instant::now();
        let before = self.members.insert(member.to_owned(), (owns.to_vec(), until)).map(|(owned, _)| owned);
        self.gains += owns.iter().filter(|it| before.as_ref().is_none_or(|before| !before.contains(it))).count();
        let mut others =
            self.members.iter().filter(|(other, (_, theirs))| *other != member && until.min(*theirs) > now);
        match others.find(|(_, (theirs, _))| theirs.iter().any(|partition| owns.contains(partition))) {
            Some((other, (theirs, _))) => Err(format!("two owners: {member} has {owns:?}, and {other} has {theirs:?}")),
            None => Ok(()),
        }
    }
}

pub(super) struct Owner {
    pub name: String,
    pub line: Line,
    pub ledger: Arc<Mutex<Ledger>>,
    pub findings: Findings,
    pub random: StdRng,
}

impl Owner {
    pub async fn run(mut self) {
        for life in 0.. {
            sleep(milliseconds(&mut self.random, &[50, 300, 1500])).await;
            let outcome =
                self.live(Sender { group: GROUP, member: format!("{}-{life}", self.name), topic: TOPIC }).await;
            self.findings.note(outcome);
        }
    }

    /// One membership. As real clients do, it says what it owns only when that is news, or after an error.
    async fn live(&mut self, me: Sender) -> Result<(), String> {
        let (mut epoch, mut topic, mut owns, mut has_news) = (0, 0, Vec::new(), true);
        let (mut until, mut release_at) = (Instant::now(), None);
        while self.ledger.lock().is_calm || !self.random.random_ratio(1, 40) {
            let asked = Instant::now();
            match self.line.attempt(&me.consumer_heartbeat(epoch, has_news.then_some((topic, &owns)))).await {
                Ok(assigned) => {
                    let before = owns.clone();
                    (epoch, topic, until) = (assigned.epoch, assigned.topic.max(topic), asked + SESSION);
                    let must_release = owns.iter().any(|partition| !assigned.partitions.contains(partition));
                    let delay = milliseconds(&mut self.random, &[0, 200, 2500]);
                    if !must_release || *release_at.get_or_insert(asked + delay) <= Instant::now() {
                        (owns, release_at) = (assigned.partitions, None);
                    }
                    has_news = owns != before;
                    self.ledger.lock().note(&me.member, &owns, until)?;
                }
                Err(code @ (UNKNOWN_MEMBER | FENCED_EPOCH)) if code == FENCED_EPOCH || Instant::now() < until => {
                    return Err(format!("{} was turned away with code {code} within its session", me.member));
                }
                Err(code) if code == UNKNOWN_MEMBER || epoch == 0 => return Ok(()),
                Err(_) => {
                    self.line.hang_up();
                    has_news = true;
                }
            }
            sleep(milliseconds(&mut self.random, &[50, 150])).await;
        }
        if self.random.random_ratio(2, 3) {
            self.ledger.lock().members.remove(&me.member);
            _ = self.line.attempt(&me.consumer_heartbeat(-1, None)).await;
        }
        Ok(())
    }
}
