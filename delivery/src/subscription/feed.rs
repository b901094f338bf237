//! The ranges that a subscription follows, and how far each has been sent.
//!
//! Invariant: it holds one fetch at most that has not been sent, and asks for no other until that has.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rangelog_broker::{Broker, Follower};
use rangelog_cluster::{Range, Topic};
use rangelog_protocol::{
    Error, ErrorKind, Offset, RangeId, Result,
    batch::{Batch, Compression},
};
use tokio::time::timeout;

use super::{Event, HeldOffset, Pushed, Window};
use crate::admin::start_of;

/// How long a check of positions may hold up a member's other work.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Feed {
    broker: Broker,
    pub topic: Arc<Topic>,
    follower: Follower,
    places: BTreeMap<RangeId, Place>,
    /// Never with an empty list.
    unsent: Option<(RangeId, Vec<Batch>)>,
}

struct Place {
    number: u32,
    next: Offset,
    if_deleted: IfDeleted,
}

/// What to do if the next record is deleted before it is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfDeleted {
    /// The subscriber asked only for the start, wherever that is.
    BeginLater,
    /// A group would otherwise be stuck until all of its members had been stopped for a reset.
    SkipAndTell,
    Fail,
}

impl Feed {
    pub fn new(broker: &Broker, topic: Arc<Topic>) -> Self {
        Self { broker: broker.clone(), topic, follower: broker.follow(), places: BTreeMap::new(), unsent: None }
    }

    pub fn start_of(&self, number: u32) -> Offset {
        start_of(&self.broker.cluster().metadata(), &self.topic, number)
    }

    /// Follows a range on the subscriber's own account: from `position`, or else from its start.
    pub fn follow_alone(&mut self, number: u32, position: Option<Offset>) {
        match position {
            Some(next) => self.follow(number, next, IfDeleted::Fail),
            None => self.follow(number, self.start_of(number), IfDeleted::BeginLater),
        }
    }

    pub fn follow(&mut self, number: u32, next: Offset, if_deleted: IfDeleted) {
        let id = self.topic.ranges[number as usize];
        self.unsent.take_if(|(range, _)| *range == id);
        self.follower.seek(id, next);
        self.places.insert(id, Place { number, next, if_deleted });
    }

    pub fn stop(&mut self, number: u32) {
        let id = self.topic.ranges[number as usize];
        self.unsent.take_if(|(range, _)| *range == id);
        self.follower.remove(id);
        self.places.remove(&id);
    }

    pub fn is_past_horizon(&self, at: HeldOffset) -> bool {
        at.offset > self.broker.horizons().get(self.topic.ranges[at.range as usize]).unwrap_or_default().commit
    }

    /// Refuses a position past its range's end, which would skip the records that are yet to come before it. Kafka's
    /// clients may commit any offset. A range whose end cannot be found out is given the benefit of the doubt.
    pub async fn check_reached(&mut self, positions: Vec<HeldOffset>) -> Result<()> {
        let numbers = Vec::from_iter(positions.iter().map(|at| at.range));
        let ends = timeout(CHECK_PATIENCE, self.broker.end_offsets(&self.topic, &numbers)).await.unwrap_or_default();
        for (at, end) in positions.into_iter().zip(ends) {
            if let Some(end) = end.ok().filter(|&end| at.offset > end) {
                let why = format!(
                    "the group's position, {}, is past the end, which is {end}; move it with `rangelog group reset`",
                    at.offset
                );
                return Err(self.in_range(at.range, ErrorKind::OffsetOutOfRange.error(why)));
            }
        }
        Ok(())
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent.is_some()
    }

    /// Whether everything below `ends`, which are by range number, has been sent.
    pub fn has_reached(&self, ends: &BTreeMap<u32, Offset>) -> bool {
        let metadata = self.broker.cluster().metadata();
        self.places.iter().all(|(&id, place)| {
            let is_gap = |end| metadata.range(id).is_some_and(|range| is_gap(range, place.next, end));
            ends.get(&place.number).is_none_or(|&end| place.next >= end || is_gap(end))
        })
    }

    /// Waits until there is something to send, or to tell. Dropping the future loses nothing.
    pub async fn fetch(&mut self, max_bytes: usize) -> Result<Option<Event>> {
        let (id, batches) = self.follower.next(max_bytes).await;
        let Place { number, next, if_deleted } = self.places[&id];
        match batches {
            Ok(batches) => self.unsent = Some((id, batches)),
            Err(_) if if_deleted != IfDeleted::Fail && self.start_of(number) > next => {
                let start = self.start_of(number);
                self.follow(number, start, if_deleted);
                return Ok((if_deleted == IfDeleted::SkipAndTell).then_some(Event::Skipped(number, next..start)));
            }
            Err(error) => return Err(self.in_range(number, error)),
        }
        Ok(None)
    }

    /// Takes what `window` has room for, of what has been fetched.
    pub async fn cut(&mut self, window: Window, wants_batches: bool) -> Result<Pushed> {
        let (id, mut batches) = self.unsent.take().expect("the caller has asked whether there is any");
        let Place { number, next: from, .. } = self.places[&id];
        let cut = if wants_batches {
            Ok(window.cut_batches(&batches, from))
        } else if batches.iter().all(|batch| batch.compression() == Ok(Compression::None)) {
            window.cut_records(&batches, from)
        } else {
            // Inflating may take long enough to delay heartbeats.
            let batches = batches.clone();
            self.broker.runtime().blocking(move || window.cut_records(&batches, from)).await
        };
        let pushed = Pushed { range: number, ..cut.map_err(|error| self.in_range(number, error))? };

        let place = self.places.get_mut(&id).expect("it was just seen");
        place.next = pushed.next;
        if place.if_deleted == IfDeleted::BeginLater {
            place.if_deleted = IfDeleted::Fail;
        }
        batches.retain(|batch| batch.end_offset() > pushed.next);
        self.unsent = (!batches.is_empty()).then_some((id, batches));
        Ok(pushed)
    }

    fn in_range(&self, number: u32, error: Error) -> Error {
        error.context(format_args!("topic {}, range {number}", self.topic.name))
    }
}

/// A loss that an operator accepted may have left no record between two offsets.
fn is_gap(range: &Range, from: Offset, until: Offset) -> bool {
    from >= range.start
        && range.sealed.last().is_none_or(|sealed| sealed.end <= from)
        && range.active.as_ref().is_some_and(|active| active.segment.base >= until)
}
