//! The systems under comparison, each behind the generator's traits.

pub mod grpc;
mod jetstream;
pub mod kafka;

use std::{ops::Range, rc::Rc, time::SystemTime};

use anyhow::{Result, bail};
use bytes::Bytes;
use clap::ValueEnum;
use rangelog_protocol::batch::{BatchBuilder, Record};

use super::{
    generator::{Generator, Log, Run, Span},
    workload::Workload,
};
use crate::{
    apache_kafka::ApacheKafka,
    cluster::{Cluster, Usage},
    kafka_wire::Settings,
    ledger::Values,
    nats::Nats,
};

/// What a record takes in a batch beyond its value, at most.
const RECORD_OVERHEAD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum System {
    /// Rangelog over gRPC
    Grpc,
    /// Rangelog over Kafka's protocol
    Kafka,
    /// NATS JetStream
    Nats,
    #[value(skip)]
    Apache,
    #[value(skip)]
    ApacheSynced,
    #[value(skip)]
    Given,
}

impl System {
    pub const RANGELOG: [Self; 2] = [Self::Grpc, Self::Kafka];
    pub const APACHE: [Self; 2] = [Self::Apache, Self::ApacheSynced];

    pub fn name(self) -> &'static str {
        match self {
            Self::Grpc => "Rangelog, gRPC",
            Self::Kafka => "Rangelog, Kafka protocol",
            Self::Nats => "NATS JetStream",
            Self::Apache => "Kafka, unsynced",
            Self::ApacheSynced => "Kafka, flush.messages=1",
            Self::Given => "--kafka",
        }
    }
}

/// Which node a range's writes are sent to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    ToPrimary,
    /// To the node after it, which has to forward them.
    PastPrimary,
}

impl Route {
    fn choose<Id: PartialEq>(self, nodes: &[(Id, String)], primary: &Id) -> Option<String> {
        let index = nodes.iter().position(|(id, _)| id == primary)? + usize::from(self == Self::PastPrimary);
        Some(nodes[index % nodes.len()].1.clone())
    }
}

/// A system that is up.
pub enum Running {
    Grpc(Cluster),
    Kafka(Cluster),
    Nats(Box<Nats>),
    /// One cluster serves the whole run, since it takes long to warm up. Its topics get these settings.
    Apache(Rc<ApacheKafka>, Settings),
    Given(String),
}

impl Running {
    /// Runs a workload in a new topic, reads it back and deletes it.
    pub async fn measure(&self, workload: Workload, route: Route, span: Span) -> Result<Run> {
        let ranges = workload.ranges;
        match self {
            Self::Grpc(cluster) => self.run(grpc::Topic::create(cluster, ranges, route).await?, workload, span).await,
            Self::Nats(nats) => self.run(jetstream::Streams::create(nats, ranges).await?, workload, span).await,
            _ => self.run(self.kafka_topic(ranges, route).await?, workload, span).await,
        }
    }

    pub async fn kafka_topic(&self, partitions: u32, route: Route) -> Result<kafka::Topic> {
        let (bootstrap, settings) = match self {
            Self::Grpc(cluster) | Self::Kafka(cluster) => (&cluster.nodes[0].kafka, &[][..]),
            Self::Apache(kafka, settings) => (&kafka.bootstrap, *settings),
            Self::Given(address) => (address, &[][..]),
            Self::Nats(_) => bail!("NATS does not speak Kafka's protocol"),
        };
        kafka::Topic::create(bootstrap, partitions, route, settings).await
    }

    /// Deletes a log, and waits for the work that this causes, which would otherwise fall in another system's turn.
    pub async fn delete(&self, log: impl Log) -> Result<()> {
        let name = log.name().to_owned();
        log.delete().await?;
        match self {
            Self::Grpc(cluster) | Self::Kafka(cluster) => cluster.settle().await,
            Self::Apache(kafka, _) => kafka.settle(&name).await?,
            Self::Nats(_) | Self::Given(_) => {}
        }
        Ok(())
    }

    async fn run(&self, log: impl Log, workload: Workload, span: Span) -> Result<Run> {
        let generator = Generator::new(log, workload);
        let run = generator.run(span, || self.usage()).await?;
        // A log that fails its check is not deleted, since it is evidence.
        generator.verify().await?;
        self.delete(generator.log).await?;
        Ok(run)
    }

    fn usage(&self) -> Vec<Option<Usage>> {
        match self {
            Self::Grpc(cluster) | Self::Kafka(cluster) => cluster.usage(),
            Self::Nats(nats) => nats.usage(),
            Self::Apache(kafka, _) => kafka.usage(),
            Self::Given(_) => vec![None],
        }
    }
}

/// The records with these ids, as a Kafka batch.
fn encode(ids: Range<u64>, values: &Values) -> Bytes {
    let timestamp = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64);
    let mut batch = BatchBuilder::with_capacity(ids.clone().count() * (values.value_bytes() + RECORD_OVERHEAD));
    values.make(ids).for_each(|value| batch.push(&Record { timestamp, value: Some(value), ..Record::default() }));
    batch.finish(None).bytes().clone()
}
