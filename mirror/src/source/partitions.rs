//! The source's topics, who leads their partitions, and where those start and end.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_protocol::{Offset, Result, address::HostPort};
use rangelog_wire::{Uuid, messages};

use super::{Source, check, connection::requests};
use crate::conflict;

const UNKNOWN_TOPIC: i16 = 3;
const LEADER_NOT_AVAILABLE: i16 = 5;
/// Brokers come and go, so no more than this many are added to the addresses that a mirror was given.
const MAX_CONTACTS: usize = 64;

messages! { Encode:
    struct MetadataRequest {
        topics: Option<Vec<WantedTopic>>,
        creates_topics: bool,
        with_cluster_operations: bool [8..=10],
        with_topic_operations: bool [8..],
    }
    struct WantedTopic { id: Uuid [10..], name: String }
    struct OffsetsRequest { replica: i32 = -1, isolation: i8, topics: Vec<AskedTopic> }
    struct AskedTopic { name: String, partitions: Vec<AskedPartition> }
    struct AskedPartition { index: i32, leader_epoch: i32, timestamp: i64 }
}

messages! { Decode:
    struct MetadataResponse {
        _throttle_ms: i32,
        brokers: Vec<Broker>,
        cluster: String,
        _controller: i32,
        topics: Vec<FoundTopic>,
        _operations: i32 [8..=10],
    }
    struct Broker { id: i32, host: String, port: i32, _rack: String }
    struct FoundTopic {
        error: i16,
        name: String,
        id: Uuid [10..],
        is_internal: bool,
        partitions: Vec<FoundPartition>,
        _operations: i32 [8..],
    }
    struct FoundPartition {
        _error: i16,
        index: i32,
        leader: i32,
        leader_epoch: i32,
        replicas: Vec<i32>,
        _in_sync: Vec<i32>,
        _offline: Vec<i32>,
    }
    struct OffsetsResponse { _throttle_ms: i32, topics: Vec<TopicOffsets> }
    struct TopicOffsets { name: String, partitions: Vec<PartitionOffset> }
    struct PartitionOffset { index: i32, error: i16, _timestamp: i64, offset: i64, _leader_epoch: i32 }
}

requests! {
    3 Metadata [7..=12] flexible 9: MetadataRequest => MetadataResponse;
    2 ListOffsets [4..=7] flexible 6: OffsetsRequest => OffsetsResponse;
}

/// The source, as one of its brokers knows it.
pub(crate) struct Survey {
    pub cluster: String,
    /// The addresses of the live brokers, by their ids.
    pub brokers: BTreeMap<i32, Arc<str>>,
    /// Those that do not exist are left out.
    pub topics: BTreeMap<String, Result<SourceTopic>>,
}

pub(crate) struct SourceTopic {
    /// 0 before Kafka 2.8.
    pub id: u128,
    pub is_internal: bool,
    pub replicas: u32,
    /// By number, and at least one.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Partition {
    pub topic: Arc<str>,
    pub topic_id: u128,
    pub number: u32,
    pub leader: Option<Arc<str>>,
    /// Requests name it, so that a broker refuses them if the partition has had another leader since.
    pub leader_epoch: i32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Edge {
    Start,
    /// Where a reader of committed records stops.
    Stable,
    End,
}

impl Survey {
    pub fn topic(&self, name: &str) -> Result<&SourceTopic> {
        let found = self.topics.get(name).ok_or_else(|| conflict(format!("the source has no topic {name:?}")))?;
        found.as_ref().map_err(|error| error.clone().context(format_args!("topic {name}")))
    }
}

impl Source {
    /// Of the topics with these names, or of all.
    pub async fn survey(&mut self, names: Option<Vec<String>>) -> Result<Survey> {
        let wanted = |name| WantedTopic { id: Uuid::default(), name };
        let topics = names.map(|names| names.into_iter().map(wanted).collect());
        let response = self.ask_any(&MetadataRequest { topics, ..Default::default() }).await?;
        let address = |broker: &Broker| HostPort { host: &broker.host, port: broker.port as u16 }.to_string().into();
        let brokers = BTreeMap::from_iter(response.brokers.iter().map(|broker| (broker.id, address(broker))));
        for broker in brokers.values() {
            if !self.contacts.contains(broker) && self.contacts.len() < MAX_CONTACTS {
                self.contacts.push(Arc::clone(broker));
            }
        }
        let existing = response.topics.into_iter().filter(|topic| topic.error != UNKNOWN_TOPIC);
        let topics = existing.map(|topic| (topic.name.clone(), source_topic(topic, &brokers))).collect();
        Ok(Survey { cluster: response.cluster, brokers, topics })
    }

    /// One for each partition, in their order. Those of one topic are to stand together.
    pub async fn offsets(&mut self, partitions: &[&Partition], edge: Edge) -> Vec<Result<Offset>> {
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for &partition in partitions {
            partition.leader.iter().for_each(|leader| by_leader.entry(leader).or_default().push(partition));
        }
        let mut found = BTreeMap::new();
        for (leader, led) in by_leader {
            let response = self.ask(leader, &offsets_request(&led, edge)).await;
            let rows = |topic: TopicOffsets| {
                topic.partitions.into_iter().map(move |row| ((topic.name.clone(), row.index as u32), row))
            };
            found.insert(leader, response.map(|it| BTreeMap::from_iter(it.topics.into_iter().flat_map(rows))));
        }
        let offset = |partition: &&Partition| {
            let leaderless = || conflict("the partition has no leader at the source");
            let named = |error: rangelog_protocol::Error| error.in_range(&partition.topic, partition.number);
            let rows = found[partition.leader.as_ref().ok_or_else(leaderless).map_err(named)?]
                .as_ref()
                .map_err(Clone::clone)?;
            let row =
                rows.get(&(partition.topic.to_string(), partition.number)).ok_or_else(leaderless).map_err(named)?;
            check(row.error).and(row.offset.try_into().map(Offset).map_err(|_| leaderless())).map_err(named)
        };
        partitions.iter().map(offset).collect()
    }

    /// As [`Source::offsets`], but it fails unless all are known.
    pub async fn all_offsets(&mut self, partitions: &[&Partition], edge: Edge) -> Result<Vec<Offset>> {
        self.offsets(partitions, edge).await.into_iter().collect()
    }
}

fn source_topic(mut topic: FoundTopic, brokers: &BTreeMap<i32, Arc<str>>) -> Result<SourceTopic> {
    check(topic.error)?;
    topic.partitions.sort_by_key(|partition| partition.index);
    if topic.partitions.is_empty() || !topic.partitions.iter().map(|it| it.index).eq(0..topic.partitions.len() as i32) {
        check(LEADER_NOT_AVAILABLE)?;
    }
    let name = Arc::<str>::from(topic.name);
    let partition = |found: &FoundPartition| Partition {
        topic: name.clone(),
        topic_id: topic.id.0,
        number: found.index as u32,
        leader: brokers.get(&found.leader).cloned(),
        leader_epoch: found.leader_epoch,
    };
    Ok(SourceTopic {
        id: topic.id.0,
        is_internal: topic.is_internal,
        // A partition that is being moved has more for a while.
        replicas: topic.partitions.iter().map(|found| found.replicas.len() as u32).min().unwrap_or(1),
        partitions: topic.partitions.iter().map(partition).collect(),
    })
}

fn offsets_request(partitions: &[&Partition], edge: Edge) -> OffsetsRequest {
    let timestamp = if edge == Edge::Start { -2 } else { -1 };
    let asked = |it: &&Partition| AskedPartition { index: it.number as i32, leader_epoch: it.leader_epoch, timestamp };
    let topics = partitions.chunk_by(|one, next| one.topic == next.topic).map(|partitions| AskedTopic {
        name: partitions[0].topic.to_string(),
        partitions: partitions.iter().map(asked).collect(),
    });
    OffsetsRequest { isolation: (edge == Edge::Stable).into(), topics: topics.collect(), ..Default::default() }
}
