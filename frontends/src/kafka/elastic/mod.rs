//! Elastic topics, shown as [a fixed number of partitions](rangelog_protocol::elastic::Partitions).
//!
//! A produced batch is divided by key, whichever partition it was sent to. A fetched partition gets its own keys'
//! records from one range after another, with gaps in its offsets where the others' are, as after compaction.

mod scans;
mod sieve;

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use rangelog_broker::{Addressee, Broker};
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{
    ErrorKind,
    batch::Batch,
    elastic::{KeySpan, Lineage},
};
pub(super) use scans::Scans;

use super::{
    Call,
    brokers::Endpoint,
    code::{Code, Refusal},
    metadata::PartitionRow,
    names::Partition,
    offsets::{EARLIEST, EARLIEST_LOCAL, EARLIEST_PENDING_UPLOAD, LATEST, LATEST_TIERED, NEWEST_TIMESTAMP},
    produce::Stored,
};

/// The leader is not a primary. It is the node at the partition's place in the `ring` of all members, or the next that
/// can serve, so one that stops moves only its own partitions. Neighbouring spans share a leader, and so its reads.
pub(super) fn partition_row(topic: &Topic, number: u32, ring: &[Option<&Endpoint>]) -> PartitionRow {
    let place = u64::from(topic.settings.elasticity.partitions.span(number).first());
    let (before, after) = ring.split_at(((place * ring.len() as u64) >> u32::BITS) as usize);
    let mut nodes = Vec::from_iter(after.iter().chain(before).flatten());
    nodes.sort_by_key(|node| node.is_stopping);
    let replicas = Vec::from_iter(nodes.iter().map(|node| node.id).take(topic.replicas as usize));
    PartitionRow {
        error: if replicas.is_empty() { Code::LeaderNotAvailable } else { Code::None },
        index: number as i32,
        leader: replicas.first().copied().unwrap_or(-1),
        in_sync: replicas.clone(),
        replicas,
        ..Default::default()
    }
}

pub(super) async fn append(
    call: &mut Call,
    partition: &Partition,
    batch: Batch,
) -> BoxFuture<'static, Result<Stored, Refusal>> {
    let (cluster, topic) = (call.broker().cluster().clone(), partition.topic.id);
    let placed = call.session.append_by_key(&partition.topic, Addressee::Partition(partition.number), batch).await;
    let stored = placed.map(move |placed| match placed {
        Ok(placed) => {
            let shift = |range| Some(cluster.metadata().topic_by_id(topic)?.lineage.as_ref()?.get(range)?.shift);
            let offset = placed.whole().and_then(|(range, offset)| Some((shift(range)? + offset.0) as i64));
            Ok(Stored { offset: offset.unwrap_or(-1), stamp: placed.stamp })
        }
        // Told that it is out of sequence, a client would number it afresh and send it again, behind the later ones.
        Err(error) if error.kind() == ErrorKind::OutOfSequence => Err(Code::InvalidRecord.because(error.message())),
        Err(error) => Err(error.into()),
    });
    stored.boxed()
}

/// What ListOffsets asks: an offset, and the timestamp of its record or -1. The record may be another partition's.
pub(super) async fn look_up(broker: &Broker, partition: &Partition, time: i64) -> Result<Option<(i64, i64)>, Refusal> {
    let metadata = match broker.cluster().refresh().await {
        // A start that is stale only makes a client ask again.
        Err(_) if [EARLIEST, EARLIEST_LOCAL].contains(&time) => broker.cluster().metadata(),
        refreshed => refreshed?,
    };
    let (topic, lineage, span) = current(&metadata, partition)?;
    let mut found = None;
    match time {
        EARLIEST | EARLIEST_LOCAL => found = Some((start(&metadata, topic, lineage, span), -1)),
        LATEST => {
            for (number, kin) in lineage.active().filter(|(_, kin)| kin.span.overlaps(span)) {
                let end = broker.end_offsets(topic, &[number]).await.swap_remove(0)?;
                found = found.max(Some(((kin.shift + end.0) as i64, -1)));
            }
        }
        NEWEST_TIMESTAMP | 0.. => {
            for (number, kin) in Vec::from_iter(lineage.chain(span)) {
                let record = match time {
                    NEWEST_TIMESTAMP => broker.newest_record(topic.ranges[number]).await?,
                    _ if found.is_some() => break,
                    _ => broker.first_record_since(topic.ranges[number], time).await?,
                };
                let newer = record.filter(|&(_, timestamp)| found.is_none_or(|(_, newest)| timestamp > newest));
                found = newer.map(|(offset, timestamp)| ((kin.shift + offset.0) as i64, timestamp)).or(found);
            }
        }
        LATEST_TIERED | EARLIEST_PENDING_UPLOAD => {}
        _ => return Err(Code::UnsupportedVersion.into()),
    }
    Ok(found)
}

/// The offset at which a partition begins, or -1 if its topic has been deleted.
pub(super) fn log_start(metadata: &Metadata, partition: &Partition) -> i64 {
    current(metadata, partition).map_or(-1, |(topic, lineage, span)| start(metadata, topic, lineage, span))
}

/// A partition's topic as it is in `metadata`, with its lineage and the partition's keys.
fn current<'a>(
    metadata: &'a Metadata,
    partition: &Partition,
) -> Result<(&'a Arc<Topic>, &'a Lineage, KeySpan), Refusal> {
    let topic = metadata.topic_by_id(partition.topic.id).ok_or(Code::UnknownTopicOrPartition)?;
    let lineage = topic.lineage.as_ref().ok_or(Code::UnknownTopicOrPartition)?;
    Ok((topic, lineage, topic.settings.elasticity.partitions.span(partition.number)))
}

fn start(metadata: &Metadata, topic: &Topic, lineage: &Lineage, span: KeySpan) -> i64 {
    let (number, kin, _) = lineage.unshift(span, 0);
    (kin.shift + metadata.start_of(topic, number).0) as i64
}
