//! Producing and reading in the messages of the native API. gRPC carries them as they are, and HTTP as lines.

mod page;
mod plan;
mod produce;
mod read;

use std::sync::Arc;

pub(crate) use page::{Page, stored};
use rangelog_broker::{Placed, range_id};
use rangelog_cluster::{Metadata, Topic};
use rangelog_delivery::{Instance, Producing};
use rangelog_protocol::{ClusterId, Error, ErrorKind, Result, api, transaction::Isolation};
pub(crate) use read::{MAX_WAIT, giving_up};

use crate::Backend;

impl Backend {
    /// Takes in changes made through other nodes, and says whether it could. Without a leader, requests go on with
    /// what this node knows.
    pub(crate) async fn catch_up(&self) -> bool {
        self.cluster.refresh().await.is_ok()
    }

    /// The topic, fresh if `range` is not in the local copy: it may have been added through another node just now.
    pub(crate) async fn topic_with_range(&self, name: &str, range: Option<u32>) -> Result<Arc<Topic>> {
        let topic = self.topics.get(name).await?;
        if range.is_none_or(|range| range < topic.ranges.made()) {
            return Ok(topic);
        }
        self.cluster.refresh().await?;
        self.topics.get(name).await
    }
}

pub(crate) fn check_range(name: &str, range: u32, ranges: u32) -> Result<u32> {
    if range < ranges {
        return Ok(range);
    }
    Err(ErrorKind::UnknownRange.error(format!("topic {name} has no range {range}; its ranges are 0 to {}", ranges - 1)))
}

/// The one range that a request names, or else all of them.
pub(crate) fn selected_ranges(topic: &Topic, range: Option<u32>) -> Result<Vec<u32>> {
    match range {
        Some(range) => range_id(topic, range).map(|_| vec![range]),
        None => Ok(topic.ranges.numbers().collect()),
    }
}

pub(crate) fn isolation(uncommitted: bool) -> Isolation {
    if uncommitted { Isolation::Uncommitted } else { Isolation::Committed }
}

pub(crate) fn positions(placed: &Placed) -> Vec<api::Position> {
    placed.positions().into_iter().map(|(range, offset)| api::Position { range, offset: offset.0 }).collect()
}

pub(crate) fn cluster_id(metadata: &Metadata) -> Result<ClusterId> {
    let why = "this node has not yet founded or joined a cluster; start the nodes of its --peers";
    metadata.cluster_id().ok_or_else(|| ErrorKind::Unavailable.error(why))
}

pub(crate) fn instance_of(by: &api::Transactor) -> Result<Instance> {
    match i16::try_from(by.epoch) {
        Ok(epoch @ 0..) if by.producer_id >= 0 => Ok(Instance { producer: by.producer_id, epoch }),
        _ => Err(invalid("no node gave this transactor; use the one from the last claim, commit or abort")),
    }
}

pub(crate) fn producing(by: &api::Transactor) -> Result<Producing<'_>> {
    Ok(Producing { id: &by.id, instance: instance_of(by)?, may_add: true })
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}

/// The refusal of a request that passes for a retry of another.
pub(crate) fn reused() -> Error {
    ErrorKind::OutOfSequence.error("other records are stored under that number")
}
