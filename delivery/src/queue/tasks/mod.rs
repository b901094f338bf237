//! The tasks that do a backlog's I/O, for a queue or a share group: one reads records, and one stores dead letters.

mod dead_letter;
mod feeder;

pub use dead_letter::LETTER_HEADERS;
use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use rangelog_protocol::transaction::Isolation;
use tokio::{sync::watch, time::Instant};

use super::{QueueIo, TopicRange, backlog::Backlog};
use crate::coordinator::{Context, Kind};

/// A group that has had no take for this long stops reading, and lets go of what it has read.
const IDLE: Duration = Duration::from_secs(10);

/// A kind of group that serves a backlog, as its tasks see it.
pub(super) trait Server: Kind + Sized {
    fn backlog(&mut self) -> &mut Backlog;

    fn tasks(&mut self) -> &mut Tasks;

    /// Serves whoever can be served, after a change to any range queue.
    fn reconsider(&mut self, cx: &mut Context);

    /// The range queues that somebody waits for a read of.
    fn awaited(&mut self, cx: &mut Context) -> BTreeSet<TopicRange>;
}

pub(super) struct Tasks {
    pub io: Arc<QueueIo>,
    pub last_used: Instant,
    /// Wakes the feeder, and ends it when dropped.
    feeder: Option<(watch::Sender<()>, Isolation)>,
    is_sending_dead_letters: bool,
}

impl Tasks {
    pub fn new(io: Arc<QueueIo>, now: Instant) -> Self {
        Self { io, last_used: now, feeder: None, is_sending_dead_letters: false }
    }

    /// Somebody wants records, so there must be a feeder.
    pub fn on_take<S: Server>(&mut self, cx: &mut Context, backlog: &mut Backlog) {
        let isolation = backlog.takers.isolation(cx);
        if self.feeder.take_if(|(_, earlier)| *earlier != isolation).is_some() {
            unload(backlog);
        }
        self.feeder.get_or_insert_with(|| (feeder::start::<S>(cx.group(), &self.io, isolation), isolation));
        self.last_used = cx.now;
        cx.wake_at(cx.now + IDLE);
    }

    pub fn on_timer(&mut self, cx: &mut Context, backlog: &mut Backlog, is_awaited: bool) {
        if is_awaited {
            self.last_used = cx.now;
        }
        if self.feeder.take_if(|_| self.last_used + IDLE <= cx.now).is_some() {
            unload(backlog);
        } else if self.feeder.is_some() {
            cx.wake_at(self.last_used + IDLE);
        }
    }

    /// Ends a step: stores it, and sets to work the tasks that it calls for.
    pub fn conclude<S: Server>(&mut self, cx: &mut Context, backlog: &mut Backlog) {
        if backlog.save(cx) && !mem::replace(&mut self.is_sending_dead_letters, true) {
            dead_letter::start::<S>(cx.group(), &self.io);
        }
        if mem::take(&mut backlog.has_new_wants) {
            self.feeder.iter().for_each(|(feeder, _)| feeder.send_replace(()));
        }
    }
}

fn unload(backlog: &mut Backlog) {
    backlog.edit_all(|_, range_queue| range_queue.unload());
}
