//! Subscribers that come and go while a topic is under load: the members of one group, and one that follows alone.
//!
//! What they are handed enters the topic's history, as reads, and a judge of [`Deliveries`].

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_client::{Client, ErrorKind, Position, Result, Start, StoredRecord, Subscription};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use super::{Subject, note_failure, witness::recognise};
use crate::{
    actors::{RETRY_PAUSE, halt},
    checker::{
        Violations,
        deliveries::{Deliveries, Step},
    },
    history::{Action, Moment},
};

const GROUP: &str = "consumers";
const LONGEST_MEMBERSHIP: Duration = Duration::from_secs(12);
const LONGEST_WORK: Duration = Duration::from_millis(200);

/// Running subscribers. Dropping it stops them.
pub struct Consumers {
    subject: Subject,
    client: Client,
    group: Deliveries,
    loner: Deliveries,
    actors: JoinSet<()>,
}

impl Consumers {
    /// Starts a member on each client. The first client, which should know all nodes, also follows alone.
    pub fn start(subject: &Subject, clients: Vec<Client>, seed: u64) -> Self {
        let group = Deliveries::default();
        let loner = Deliveries::default();
        let mut seeds = StdRng::seed_from_u64(seed);
        let mut consumer = |number, client: &Client, deliveries: &Deliveries| Consumer {
            number,
            subject: subject.clone(),
            client: client.clone(),
            deliveries: deliveries.clone(),
            random: StdRng::from_rng(&mut seeds),
            opened: subject.history.now(),
        };
        let mut actors = JoinSet::new();
        actors.spawn(consumer(0, &clients[0], &loner).follow_alone());
        for (number, client) in (0..).zip(&clients) {
            actors.spawn(consumer(number, client, &group).come_and_go());
        }
        Self { subject: subject.clone(), client: clients[0].clone(), group, loner, actors }
    }

    /// Judges what was delivered, and says how many records that was. With a `limit`, which is for when the faults and
    /// the producers have stopped, every record must first be delivered, and the group must commit it.
    pub async fn stop(mut self, limit: Option<Duration>) -> Result<usize, Violations> {
        let deadline = limit.map(|limit| Instant::now() + limit);
        while let Some(deadline) = deadline
            && let Some(what) = self.unfinished().await
        {
            if Instant::now() >= deadline {
                self.group.stalled(what);
                break;
            }
            sleep(RETRY_PAUSE).await;
        }
        halt(&mut self.actors, "a subscriber").await;
        self.group.verdict().and(self.loner.verdict()).map(|()| self.group.count() + self.loner.count())
    }

    async fn unfinished(&self) -> Option<String> {
        let history = &self.subject.history;
        for range in 0..self.subject.ranges {
            let end = history.acknowledged_end(range);
            for (who, deliveries) in [("the group", &self.group), ("the lone subscriber", &self.loner)] {
                if deliveries.reached(range).max(history.trimmed(range)) < end {
                    return Some(format!("{who} stopped at {} of {end} in range {range}", deliveries.reached(range)));
                }
            }
        }
        match self.client.describe_group(GROUP).await {
            Ok(group) if group.ranges.iter().all(|range| range.lag == Some(0)) => None,
            other => Some(format!("the group is described as {other:?}")),
        }
    }
}

struct Consumer {
    number: u32,
    subject: Subject,
    client: Client,
    deliveries: Deliveries,
    random: StdRng,
    opened: Moment,
}

impl Consumer {
    async fn follow_alone(mut self) {
        let mut start = Start::Beginning;
        loop {
            let following = async {
                let mut subscription = self.open(start.clone(), None).await?;
                while let Some(record) = subscription.next().await? {
                    self.note(&record);
                    start = Start::Cursor(subscription.cursor().expect("it has opened"));
                }
                Ok(())
            };
            let outcome: Result<()> = following.await;
            if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OffsetOutOfRange) {
                start = Start::Beginning;
            }
            note_failure("a subscription", outcome);
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn come_and_go(mut self) {
        loop {
            note_failure("a membership", self.be_a_member().await);
            sleep(RETRY_PAUSE + self.up_to(LONGEST_MEMBERSHIP / 8)).await;
        }
    }

    async fn be_a_member(&mut self) -> Result<()> {
        let mut subscription = self.open(Start::Beginning, Some(GROUP)).await?;
        let leaves = Instant::now() + self.up_to(LONGEST_MEMBERSHIP);
        let mut handled = BTreeMap::new();
        let mut acknowledged = Vec::new();
        while Instant::now() < leaves {
            let rests = Instant::now() + LONGEST_WORK;
            if let Ok(next) = timeout_at(rests, subscription.next()).await {
                let record = next?.expect("it follows");
                self.note(&record);
                handled.insert(record.range, record.position());
                if self.random.random_ratio(1, 32) {
                    sleep(self.up_to(LONGEST_WORK)).await;
                }
                if self.random.random_ratio(3, 4) {
                    continue;
                }
            }
            for position in std::mem::take(&mut handled).into_values() {
                self.deliveries.note(self.number, position.range, Step::Acknowledged(position.offset + 1));
                subscription.acknowledge(position);
                acknowledged.push(position);
            }
            if self.random.random_ratio(1, 4) {
                self.note_commit(subscription.commit().await, std::mem::take(&mut acknowledged));
            }
        }
        // Half of the time it leaves without closing, as a process that is killed does.
        if self.random.random() {
            self.note_commit(subscription.close().await, acknowledged);
        }
        Ok(())
    }

    async fn open(&mut self, start: Start, group: Option<&str>) -> Result<Subscription> {
        let records = 1 << self.random.random_range(3..=10);
        let bytes = 1 << self.random.random_range(12..=20);
        let builder = self.client.subscription(&self.subject.topic).start(start).window(records, bytes);
        self.opened = self.subject.history.now();
        group.into_iter().fold(builder, |builder, group| builder.group(group)).open().await
    }

    fn note(&self, record: &StoredRecord) {
        let &StoredRecord { range, offset, .. } = record;
        let history = &self.subject.history;
        let records = vec![(offset, recognise(record))];
        history.note(range, self.opened, Action::Read { from: offset, records, at_end: false });
        self.deliveries.note(self.number, range, Step::Delivered { offset, trimmed: history.trimmed(range) });
    }

    fn note_commit(&self, outcome: Result<()>, acknowledged: Vec<Position>) {
        for position in acknowledged.into_iter().filter(|_| outcome.is_ok()) {
            self.deliveries.note(self.number, position.range, Step::Committed(position.offset + 1));
        }
        note_failure("a commit", outcome);
    }

    fn up_to(&mut self, longest: Duration) -> Duration {
        self.random.random_range(Duration::ZERO..longest)
    }
}
