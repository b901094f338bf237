//! Work queues, which hand single records to competing workers under a lease.
//!
//! Promises: no record is skipped, and none comes again once its acknowledgement has been answered. A record, or in an
//! ordered queue a key, is with one worker at a time. Leases are stored before they are answered, so all of this holds
//! across a failover; a take and the acknowledgements that it carries share one flush with every other worker's.
//!
//! `requests` is the frontend's side of a call and `answers` the coordinator's. On the coordinator, `state` matches
//! waiting takes with the `backlog`, which is a `range_queue` for each range. The `tasks` do the I/O, and
//! `state::retention` keeps retention from deleting what is owed.
//!
//! A `share` group is the same backlog and the same tasks, served to Kafka's share consumers (Q1).

mod account;
mod answers;
mod backlog;
mod claim;
mod range_queue;
mod receipt;
mod requests;
mod rows;
mod share;
mod state;
mod tasks;

use std::sync::atomic::AtomicUsize;

pub(crate) use account::skipped;
use rangelog_broker::Broker;
use rangelog_cluster::Cluster;
use rangelog_protocol::TopicId;
use rangelog_runtime::Runtime;
pub use receipt::queue_of;
pub(crate) use rows::check;
pub(crate) use share::Share;
pub use share::ShareOffset;
pub(crate) use state::Queue;
pub use tasks::LETTER_HEADERS;

use crate::{Delivery, partitions::partition_of};

/// What the tasks of a node's queues read and write with.
pub(crate) struct QueueIo {
    pub runtime: Runtime,
    pub cluster: Cluster,
    pub broker: Broker,
    /// What the records that all of the node's queues keep in memory are charged.
    pub prefetched_bytes: AtomicUsize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TopicRange {
    topic: TopicId,
    range: u32,
}

impl TopicRange {
    /// The number that clients know it by, as a range or as a partition.
    fn number(self) -> u32 {
        partition_of(self.range).unwrap_or(self.range)
    }
}

pub(crate) fn serve(delivery: &Delivery) {
    share::serve(delivery);
    answers::serve(delivery);
    state::retention::serve(delivery);
}
