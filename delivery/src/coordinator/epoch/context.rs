//! What a group's kind has at hand while it acts, and the limits on what it may store.

use std::{
    ops::{Deref, DerefMut},
    sync::Arc,
};

use rangelog_cluster::Metadata;
use rangelog_protocol::{ErrorKind, Result, TopicId, units::format_size};
use rangelog_runtime::Runtime;
use tokio::time::Instant;

use super::{Epoch, Group};
use crate::table::Table;

/// Small enough that one batch can remove every row of a table, and write as many new ones.
const MAX_GROUP_BYTES: usize = 8 << 20;
/// The memory for all the groups of a range, open and packed.
pub(super) const MAX_RANGE_BYTES: usize = 128 << 20;

/// The time, the metadata and the epoch in which groups are acted on.
#[derive(Clone, Copy)]
pub(in crate::coordinator) struct Env<'a> {
    pub now: Instant,
    pub metadata: &'a Metadata,
    pub epoch: &'a Arc<Epoch>,
}

/// A group's table, and all else that its kind may use while it acts.
pub(crate) struct Context<'a> {
    pub now: Instant,
    pub metadata: &'a Metadata,
    pub runtime: &'a Runtime,
    pub(super) epoch: &'a Arc<Epoch>,
    pub(super) name: &'a Arc<str>,
    pub(super) table: &'a mut Table,
    pub(super) wake_at: &'a mut Option<Instant>,
    /// The size of the range's other groups.
    pub(super) others_bytes: usize,
}

impl Context<'_> {
    /// Asks for `on_timer`, unless an earlier time has been asked for.
    pub fn wake_at(&mut self, at: Instant) {
        *self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn name(&self) -> &str {
        self.name
    }

    /// A handle for a task that works for this group.
    pub fn group(&self) -> Group {
        self.epoch.group(self.name.clone())
    }

    /// A number that is higher in each later epoch of this group.
    pub fn epoch(&self) -> u64 {
        self.epoch.began.0
    }

    /// Whether the table may grow by about this much.
    pub fn check_room(&self, bytes: usize) -> Result<()> {
        let name = self.name;
        let size = self.table.bytes() + bytes;
        let why = if size > MAX_GROUP_BYTES {
            let limit = format_size(MAX_GROUP_BYTES as u64);
            format!("group {name:?} would have more than {limit} of state; divide its topics among several groups")
        } else if size + self.others_bytes > MAX_RANGE_BYTES {
            let limit = format_size(MAX_RANGE_BYTES as u64);
            format!(
                "group {name:?} and those stored with it would have more than {limit} of state; delete unused groups"
            )
        } else {
            return Ok(());
        };
        Err(ErrorKind::Conflict.error(why))
    }

    /// Whether a topic is gone for good. One that this node has not heard of yet is not (R7).
    pub fn is_deleted(&self, topic: TopicId) -> bool {
        is_deleted(self.metadata, topic)
    }
}

impl Deref for Context<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        self.table
    }
}

impl DerefMut for Context<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        self.table
    }
}

pub fn is_deleted(metadata: &Metadata, topic: TopicId) -> bool {
    topic < metadata.next_topic_id() && metadata.topic_by_id(topic).is_none()
}
