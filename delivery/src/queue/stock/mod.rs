//! A queue's shelves, one for each range of its topics, and the limits that they share.
//!
//! Invariant: a shelf is changed only through [`Stock::edit`], so [`Stock::save`] stores all of a step or none.

pub(super) mod account;
mod ranges;
mod shelves;
mod surroundings;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use rangelog_cluster::Topic;
use rangelog_protocol::{
    Error, ErrorKind, Offset, Result, TopicId,
    peer::{LeaseRef, RecordOnLease},
};
use tokio::time::Instant;

pub(super) use self::surroundings::{range_of, start_of, terms};
use self::{shelves::Shelves, surroundings::moment};
use super::{
    Place,
    claim::Claimed,
    rows::{self, LINE_BYTES, SHELF_BYTES},
    shelf::{Lease, Shelf, Supply},
};
use crate::{Position, owner::Context, removals};

/// The records that may be leased, delayed or dying at once. Past it, only those that come again are handed out.
const MAX_LINES: usize = 32_768;
const MAX_SHELVES: usize = 16_384;
/// What all lines together keep in memory.
const CACHE_BYTES: usize = 8 << 20;
/// A take is given no further record once it has this much.
const TAKE_BYTES: usize = 1 << 20;
/// How long a range that cannot be read is left alone.
const FAULT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Stock {
    topics: BTreeMap<TopicId, Shelves>,
    shelf_count: usize,
    lines: usize,
    leases: usize,
    unsaved: BTreeSet<Place>,
    /// The ranges that cannot be read, with why and until when.
    faults: BTreeMap<Place, (Error, Instant)>,
    /// The feeder should look again.
    pub has_new_wants: bool,
    /// The topics that retention has yet to be told of.
    pub unannounced: Vec<TopicId>,
}

impl Stock {
    pub fn restore(cx: &mut Context) -> Result<Self> {
        let mut stock = Self::default();
        for place in cx.positions().map(|(topic, range, _)| (topic, range)).chain(rows::shelves(cx)) {
            stock.add_shelf(cx, place)?;
        }
        let metadata = cx.metadata;
        for topic in Vec::from_iter(cx.topics().filter_map(|topic| metadata.topic_by_id(topic))) {
            stock.follow(cx, topic)?;
        }
        Ok(stock)
    }

    /// Makes sure that there is a shelf for each range of these topics: for all of them, or none.
    pub fn add_topics(&mut self, cx: &mut Context, topics: &[&Topic]) -> Result<()> {
        let is_seen = |topic: &Topic| {
            self.topics.get(&topic.id).is_some_and(|Shelves { seen: (made, lineage), .. }| {
                *made == topic.ranges.made()
                    && lineage.as_ref().map(Arc::as_ptr) == topic.lineage.as_ref().map(Arc::as_ptr)
            })
        };
        let topics = Vec::from_iter(topics.iter().filter(|topic| !is_seen(topic)));
        if topics.is_empty() {
            return Ok(());
        }
        let places = topics.iter().flat_map(|topic| topic.ranges.numbers().map(|range| (topic.id, range)));
        let missing = places.filter(|&place| self.shelf(place).is_none()).count();
        if self.shelf_count + missing > MAX_SHELVES {
            let why = format!("queue {:?} would read more than {MAX_SHELVES} ranges; use several queues", cx.name());
            return Err(ErrorKind::Conflict.error(why));
        }
        cx.check_room(missing * SHELF_BYTES)?;
        for topic in topics {
            self.begin(cx, topic.id);
            self.follow(cx, topic)?;
        }
        Ok(())
    }

    /// Forgets the topics that have left the table.
    pub fn drop_deleted(&mut self, cx: &mut Context) {
        for (topic, shelves) in Vec::from_iter(self.topics.extract_if(.., |&topic, _| !cx.has_topic(topic))) {
            shelves.by_range.values().for_each(|shelf| self.uncount(shelf));
            rows::remove_topic(cx, topic);
        }
        removals::drop_deleted(cx);
        self.faults.retain(|&(topic, _), _| cx.has_topic(topic));
        self.has_new_wants = true;
    }

    /// Starts a range afresh from the group's position.
    pub fn reset(&mut self, cx: &mut Context, place: Place) -> Result<()> {
        self.begin(cx, place.0);
        account::note_use(cx, place.0);
        rows::remove_shelf(cx, place);
        let fresh = rows::load(cx, place, moment(cx))?;
        self.edit(place, |shelf| *shelf = fresh);
        self.faults.remove(&place);
        self.add_shelf(cx, place)?;
        self.topics.values_mut().for_each(Shelves::reopen);
        Ok(())
    }

    pub fn topics(&self) -> impl Iterator<Item = TopicId> {
        self.topics.keys().copied()
    }

    pub fn shelves(&self) -> impl Iterator<Item = (Place, &Shelf)> {
        let topics = self.topics.iter();
        topics.flat_map(|(&topic, it)| it.by_range.iter().map(move |(&range, shelf)| ((topic, range), shelf)))
    }

    /// The shelves that may be served, and so are worth reading for.
    pub fn open_shelves(&self) -> impl Iterator<Item = (Place, &Shelf)> {
        let places = self.topics.iter().flat_map(|(&topic, it)| it.open.iter().map(move |&range| (topic, range)));
        places.filter_map(|place| Some((place, self.shelf(place)?)))
    }

    pub fn edit<T>(&mut self, place: Place, act: impl FnOnce(&mut Shelf) -> T) -> Option<T> {
        let shelves = self.topics.get_mut(&place.0)?;
        let (was_finished, shelf) = (shelves.is_finished(place.1), shelves.by_range.get_mut(&place.1)?);
        let (lines, leases, wants) = (shelf.line_count(), shelf.lease_count(), shelf.wants());
        shelf.limit_cache(CACHE_BYTES / self.shelf_count);
        let outcome = act(shelf);
        self.lines = self.lines + shelf.line_count() - lines;
        self.leases = self.leases + shelf.lease_count() - leases;
        self.has_new_wants |= shelf.wants() != wants;
        self.unsaved.extend(shelf.has_changes().then_some(place));
        if shelves.is_finished(place.1) != was_finished {
            shelves.reopen();
            self.has_new_wants = true;
        }
        Some(outcome)
    }

    pub fn edit_all(&mut self, mut act: impl FnMut(Place, &mut Shelf)) {
        for place in Vec::from_iter(self.shelves().map(|(place, _)| place)) {
            self.edit(place, |shelf| act(place, shelf));
        }
    }

    pub fn has_leases(&self) -> bool {
        self.leases > 0
    }

    /// Whether there may be another line.
    pub fn has_room(&self, cx: &Context) -> bool {
        self.lines < MAX_LINES && cx.check_room(LINE_BYTES).is_ok()
    }

    /// The best that any of a topic's ranges has. If that is a record, it is that range's turn.
    pub fn supply(&mut self, cx: &Context, topic: TopicId) -> Supply {
        let (has_room, mut best) = (self.has_room(cx), Supply::Empty);
        let Some(turn) = self.topics.get(&topic).map(|shelves| shelves.turn) else { return best };
        // A look at one range may finish it and open its children, which have higher numbers.
        let (mut from, mut has_wrapped) = (turn, turn == 0);
        loop {
            let open = &self.topics[&topic].open;
            let next = open.get(open.partition_point(|&range| range < from));
            let Some(&range) = next else {
                if mem::replace(&mut has_wrapped, true) {
                    return best;
                }
                from = 0;
                continue;
            };
            from = range + 1;
            let supply = self.edit((topic, range), |shelf| {
                if shelf.bytes() > 0 {
                    shelf.on_start(start_of(cx.metadata, (topic, range)));
                }
                shelf.supply(has_room)
            });
            match supply {
                Some(Supply::Ready) => {
                    self.topics.entry(topic).and_modify(|shelves| shelves.turn = range);
                    return Supply::Ready;
                }
                Some(Supply::Loading) if !self.is_faulty((topic, range)) => best = Supply::Loading,
                _ => {}
            }
        }
    }

    /// Leases up to `most` of the records that are at hand. Ranges take turns, so a busy one starves no other.
    pub fn hand_out(
        &mut self,
        cx: &Context,
        _: Claimed,
        topic: TopicId,
        lease: Lease,
        most: usize,
    ) -> Vec<RecordOnLease> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        while records.len() < most && bytes < TAKE_BYTES && self.supply(cx, topic) == Supply::Ready {
            let shelves = self.topics.get_mut(&topic).expect("it has a supply");
            let range = shelves.turn;
            shelves.turn += 1;
            while records.len() < most && bytes < TAKE_BYTES {
                let has_room = self.has_room(cx);
                let next = self.edit((topic, range), |shelf| shelf.hand_out(lease, cx.now, has_room));
                let Some((slot, attempt, item)) = next.flatten() else { break };
                let (offset, key, nonce) = (item.offset.0, slot.key(), lease.nonce);
                bytes += item.record.len();
                let lease = Some(LeaseRef { topic: topic.0, range, offset, key, nonce });
                records.push(RecordOnLease { lease, attempt, record: item.record });
            }
        }
        records
    }

    pub fn on_fault(&mut self, cx: &mut Context, place: Place, error: Error) {
        self.faults.insert(place, (error, cx.now + FAULT_PAUSE));
        cx.wake_at(cx.now + FAULT_PAUSE);
    }

    pub fn is_faulty(&self, place: Place) -> bool {
        self.faults.contains_key(&place)
    }

    /// Why these topics may seem empty though they are not.
    pub fn obstacle(&self, cx: &Context, topics: &[TopicId]) -> Result<()> {
        if let Some((_, (error, _))) = self.faults.iter().find(|((topic, _), _)| topics.contains(topic)) {
            return Err(error.clone());
        }
        if self.lines >= MAX_LINES {
            let why = format!("queue {:?} has {MAX_LINES} records leased or delayed; acknowledge some", cx.name());
            return Err(ErrorKind::Overloaded.error(why));
        }
        cx.check_room(LINE_BYTES)
    }

    pub fn on_timer(&mut self, cx: &mut Context) {
        self.has_new_wants |= self.faults.extract_if(.., |_, (_, until)| *until <= cx.now).count() > 0;
        self.edit_all(|place, shelf| {
            shelf.on_timer(terms(cx, place.0));
            shelf.on_start(start_of(cx.metadata, place));
        });
        let faults = self.faults.values().map(|&(_, until)| until);
        if let Some(next) = self.shelves().filter_map(|(_, shelf)| shelf.next_timer()).chain(faults).min() {
            cx.wake_at(next);
        }
    }

    /// Writes what has changed to the table, and says whether any of it is bound for the dead-letter topic.
    pub fn save(&mut self, cx: &mut Context) -> bool {
        let mut has_dying = false;
        for place @ (topic, range) in mem::take(&mut self.unsaved) {
            let Some(shelf) = self.topics.get_mut(&topic).and_then(|it| it.by_range.get_mut(&range)) else { continue };
            let moment = moment(cx);
            rows::save(cx, place, shelf, moment);
            account::note_skipped(cx, topic, shelf.take_skipped());
            shelf.next_timer().inspect(|&next| cx.wake_at(next));
            has_dying |= shelf.dying().next().is_some();
            self.drop_if_removed(cx, place);
        }
        has_dying
    }

    fn shelf(&self, (topic, range): Place) -> Option<&Shelf> {
        self.topics.get(&topic)?.by_range.get(&range)
    }

    /// Adds a topic that is new to the queue. What it has lost already, the queue never owed.
    fn begin(&self, cx: &mut Context, topic: TopicId) {
        let metadata = cx.metadata;
        let Some(topic) = metadata.topic_by_id(topic).filter(|_| !self.topics.contains_key(&topic)) else { return };
        cx.add_topic(topic.id);
        for range in topic.ranges.ids().filter_map(|id| metadata.range(id)).filter(|range| range.start > Offset(0)) {
            if cx.position(topic.id, range.number).is_none() {
                cx.set_position(topic.id, range.number, Position::at(range.start));
            }
        }
    }

    fn add_shelf(&mut self, cx: &Context, place: Place) -> Result<()> {
        if self.shelf(place).is_none() {
            let shelf = rows::load(cx, place, moment(cx))?;
            self.lines += shelf.line_count();
            self.leases += shelf.lease_count();
            self.shelf_count += 1;
            self.unannounced.extend((!self.topics.contains_key(&place.0)).then_some(place.0));
            self.topics.entry(place.0).or_default().by_range.insert(place.1, shelf);
            self.has_new_wants = true;
        }
        Ok(())
    }

    fn uncount(&mut self, shelf: &Shelf) {
        self.lines -= shelf.line_count();
        self.leases -= shelf.lease_count();
        self.shelf_count -= 1;
    }
}
