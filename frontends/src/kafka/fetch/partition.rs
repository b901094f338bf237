//! One partition of a fetch, from the name in the request to the row in the response.

use std::sync::Arc;

use rangelog_protocol::batch::Batch;

use super::aborted::Aborted;
use crate::kafka::{code::Code, names::Partition, wire::Uuid};

/// A partition, as the client names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub topic: TopicKey,
    pub index: i32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TopicKey {
    Name(Arc<str>),
    Id(Uuid),
}

/// What the client wants of a partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub offset: i64,
    pub max_bytes: usize,
}

/// What is wanted of one partition.
pub(super) struct Ask {
    pub partition: Partition,
    pub from: u64,
    pub max_bytes: usize,
}

/// What one partition has to give.
pub(super) struct Answer {
    pub batches: Vec<Batch>,
    pub start: i64,
    pub end: i64,
    pub stable: i64,
    pub aborted: Vec<Aborted>,
}

pub(super) struct Row {
    pub key: Key,
    /// `None` if the partition was refused before it was read.
    pub partition: Option<Partition>,
    pub answer: Result<Answer, Code>,
}
