//! Presents every kind of group to the coordinator.

use std::{sync::Arc, time::Duration};

use rangelog_protocol::{ErrorKind, Result};
use tokio::time::Instant;

use crate::{
    GroupKind,
    consumers::Consumers,
    coordinator::{Context, Kind, Kinds},
    native::{self, Native},
    queue::{self, Queue, QueueIo, Share},
    table::Table,
};

pub(crate) struct Registry {
    pub queue_io: Arc<QueueIo>,
}

impl Kinds for Registry {
    fn check(&self, table: &Table) -> Result<()> {
        check(table)
    }

    fn restore(&self, kind: u8, cx: &mut Context) -> Result<Box<dyn Kind>> {
        Ok(match GroupKind::from_number(kind.into())? {
            GroupKind::Native => Box::new(Native::restore(cx)?),
            GroupKind::Classic | GroupKind::Consumer => Box::new(Consumers::restore(cx)?),
            GroupKind::Share => Box::new(Share::restore(cx, self.queue_io.clone())?),
            GroupKind::Queue => Box::new(Queue::restore(cx, self.queue_io.clone())?),
        })
    }

    fn at_rest(&self, table: &Table) -> Option<Box<dyn Kind>> {
        let state: Box<dyn Kind> = match GroupKind::of(table)? {
            GroupKind::Native => Box::new(Native::at_rest(table)?),
            GroupKind::Classic | GroupKind::Consumer => {
                Box::new(Consumers::read(table, Instant::now()).expect("the table has been checked"))
            }
            // A queue is never at rest: it must tell its next worker what it has lost, however long that takes.
            GroupKind::Queue => return None,
            GroupKind::Share if table.topics().next().is_some() => return None,
            GroupKind::Share => {
                let share = Share::without_topics(table, self.queue_io.clone(), Instant::now());
                Box::new(share.expect("the table has been checked"))
            }
        };
        state.is_at_rest().then_some(state)
    }

    /// Native and classic groups have the same positions, so either may take over a group that the other has left.
    fn check_change(&self, group: &str, present: u8, is_busy: bool, wanted: u8) -> Result<()> {
        let why = match (GroupKind::from_number(present.into())?, GroupKind::from_number(wanted.into())?) {
            (GroupKind::Queue, GroupKind::Share) => "is a queue, and cannot also be a share group; use another name",
            (GroupKind::Queue, _) => "is a queue, and cannot also be a consumer group; use another name",
            (GroupKind::Share, _) => "is a share group, and cannot also be of another kind; use another name",
            (_, GroupKind::Queue) => "is a consumer group, and cannot also be a queue; use another name",
            (_, GroupKind::Share) => "is a consumer group, and cannot also be a share group; use another name",
            _ if !is_busy => return Ok(()),
            (GroupKind::Native, _) => "has native members, and cannot also have Kafka clients; stop them first",
            _ => "has Kafka clients, and cannot also have native members; stop them first",
        };
        Err(ErrorKind::Conflict.error(format!("group {group:?} {why}")))
    }

    fn fallback(&self) -> u8 {
        Native::number()
    }

    /// Clients with made-up names leave many empty groups.
    fn empty_retention(&self) -> Duration {
        Duration::from_secs(600)
    }
}

pub(crate) fn check(table: &Table) -> Result<()> {
    table.check(GroupKind::of(table).is_some())?;
    match GroupKind::of(table) {
        Some(GroupKind::Native) => native::check(table),
        Some(GroupKind::Classic | GroupKind::Consumer) => Consumers::read(table, Instant::now()).map(drop),
        Some(GroupKind::Share) => Share::check(table),
        Some(GroupKind::Queue) => queue::check(table),
        None => Ok(()),
    }
}
