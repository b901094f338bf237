//! The members of a consumer group and of a share group, in Kafka's protocol, and the checks of what they are told.

mod owners;
mod sharers;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_client::{Client, Result, TopicOptions};
use rangelog_runtime::network::Network;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use self::{
    owners::{Ledger, Owner},
    sharers::{Diary, Sharer},
};
use crate::{
    Host,
    actors::{RETRY_PAUSE, halt},
    kafka::{Code, Line},
};

const MEMBERS: usize = 4;
const UNKNOWN_MEMBER: Code = 25;

/// The first promise that was broken. Clones share it.
#[derive(Clone, Default)]
struct Findings(Arc<Mutex<Option<String>>>);

impl Findings {
    fn note(&self, outcome: Result<(), String>) {
        let mut first = self.0.lock();
        *first = first.take().or(outcome.err());
    }
}

/// Running members. Dropping it stops them.
pub struct Members {
    ledger: Arc<Mutex<Ledger>>,
    diary: Arc<Mutex<Diary>>,
    findings: Findings,
    writers: JoinSet<()>,
    members: JoinSet<()>,
}

impl Members {
    /// Creates the groups' topics, and starts members that each talk to any of nodes 1 to `nodes`.
    pub async fn start(
        client: Client,
        network: Arc<dyn Network>,
        nodes: Host,
        replicas: u32,
        seed: u64,
    ) -> Result<Self> {
        let mut random = StdRng::seed_from_u64(seed);
        let (is_elastic, is_ordered) = (random.random(), random.random());
        let options = TopicOptions::new().replicas(replicas).set("retention.ms", "-1");
        client.create_topic(owners::TOPIC, options.clone().ranges(owners::PARTITIONS)).await?;
        let options = if is_elastic { options.elastic(true).set("kafka.partitions", "4") } else { options };
        client.create_topic(sharers::TOPIC, options.ranges(2).set("segment.ms", "2s")).await?;
        let session = ("consumer.session.timeout.ms", owners::SESSION.as_millis().to_string());
        client.alter_group(owners::GROUP, [session, ("consumer.heartbeat.interval.ms", "100".to_owned())]).await?;
        let sharing = [
            ("share.auto.offset.reset", "earliest".to_owned()),
            ("share.delivery.count.limit", "30000".to_owned()),
            ("share.key.ordered", bool::to_string(&is_ordered)),
            ("share.record.lock.duration.ms", sharers::LEASE.as_millis().to_string()),
        ];
        client.alter_group(sharers::GROUP, sharing).await?;

        let (ledger, diary, findings) = <(Arc<_>, Arc<Mutex<Diary>>, Findings)>::default();
        diary.lock().is_ordered = is_ordered;
        let (mut writers, mut members) = (JoinSet::new(), JoinSet::new());
        let mut fork = || StdRng::from_rng(&mut random);
        if is_elastic {
            writers.spawn(crate::keyed::reshape(client.clone(), sharers::TOPIC, fork()));
        }
        writers.spawn(sharers::produce(client, diary.clone(), fork()));
        for number in 0..MEMBERS {
            let [one, other] = [(); 2].map(|()| Line::new(network.clone(), (1..=nodes).collect(), fork().random()));
            let (name, ledger, diary) = (format!("m{number}"), Arc::clone(&ledger), diary.clone());
            members.spawn(
                Owner { name: name.clone(), line: one, ledger, findings: findings.clone(), random: fork() }.run(),
            );
            members.spawn(Sharer { name, line: other, diary, findings: findings.clone(), random: fork() }.run());
        }
        Ok(Self { ledger, diary, findings, writers, members })
    }

    /// Stops them in a cluster that has healed, once each partition has an owner and each record has been processed.
    /// Gives how many partitions were gained and how many acceptances were confirmed, or a broken promise.
    pub async fn stop(mut self, limit: Duration) -> Result<(usize, usize), String> {
        halt(&mut self.writers, "a share group's producer").await;
        (self.ledger.lock().is_calm, self.diary.lock().is_calm) = (true, true);
        let deadline = Instant::now() + limit;
        loop {
            sleep(RETRY_PAUSE).await;
            self.findings.0.lock().take().map_or(Ok(()), Err)?;
            let (owned, unprocessed) = (self.ledger.lock().owned(), Vec::from_iter(self.diary.lock().unprocessed()));
            if owned == owners::PARTITIONS as usize && unprocessed.is_empty() {
                break;
            }
            if Instant::now() >= deadline {
                return Err(format!("{owned} partitions have an owner, and these records are lost: {unprocessed:?}"));
            }
        }
        halt(&mut self.members, "a group's member").await;
        Ok((self.ledger.lock().gains, self.diary.lock().confirmed()))
    }
}
