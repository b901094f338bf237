//! A queue's entries in its group's table. They are a stored format.
//!
//! ```text
//! 0                                    whether the queue is ordered, as one byte
//! 1 | topic | range                    the frontier
//! 1 | topic | range | 0 | offset       the line of one record
//! 1 | topic | range | 1 | key's hash   the line of a key
//! ```
//!
//! The group's position in a range is the shelf's floor, so that lag and resets mean what they do for any group.

use std::time::Duration;

use bytes::{Buf, BufMut};
use prost::Message;
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId, peer::TakeTry};
use tokio::time::Instant;

use super::{
    Place, millis,
    shelf::{Lease, Line, Shelf, Slot, Status},
};
use crate::{Position, table::Table};

const ORDERED: u8 = 0;
const SHELF: u8 = 1;

/// The most that a line's row is charged, and a range's two.
pub(super) const LINE_BYTES: usize = 128;
pub(super) const SHELF_BYTES: usize = 160;

/// One moment, on both clocks.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub now: Instant,
    pub wall_ms: i64,
}

#[derive(Message)]
struct StoredLine {
    #[prost(uint64, tag = "1")]
    from: u64,
    #[prost(uint32, tag = "2")]
    attempts: u32,
    /// How long the lease or the delay is.
    #[prost(uint32, tag = "3")]
    length_ms: u32,
    /// When the delay ends, by the wall clock.
    #[prost(int64, tag = "4")]
    due_ms: i64,
    /// Present while it is leased.
    #[prost(fixed64, optional, tag = "5")]
    nonce: Option<u64>,
    #[prost(fixed64, tag = "6")]
    take: u64,
    #[prost(uint64, tag = "7")]
    take_try: u64,
}

pub(super) fn is_ordered(table: &Table) -> Option<bool> {
    table.get(&[ORDERED]).map(|value| value[..] == [1])
}

pub(super) fn set_ordered(table: &mut Table, is_ordered: bool) {
    table.put(&[ORDERED], vec![u8::from(is_ordered)]);
}

pub(super) fn save(table: &mut Table, place: Place, shelf: &mut Shelf, moment: Moment) {
    let prefix = shelf_key(place);
    for slot in shelf.take_changes() {
        let (tag, name) = match slot {
            Slot::Record(offset) => (0, offset.0),
            Slot::Key(key) => (1, key),
        };
        let key = [&prefix[..], &[tag], &name.to_be_bytes()].concat();
        match shelf.line(slot) {
            Some(line) => table.put(&key, stored(line, moment).encode_to_vec()),
            None => table.remove(&key),
        }
    }
    table.put(&prefix, shelf.frontier().0.to_be_bytes().to_vec());
    table.set_position(place.0, place.1, Position::at(shelf.floor()));
}

pub(super) fn load(table: &Table, place: Place, moment: Moment) -> Result<Shelf> {
    let damaged = || ErrorKind::Damaged.error("the queue's stored state is malformed");
    let mut frontier = table.position(place.0, place.1).unwrap_or_default().offset;
    let (prefix, mut lines) = (shelf_key(place), Vec::new());
    for (key, value) in table.entries(&prefix) {
        let number = |mut bytes: &[u8]| bytes.try_get_u64().map_err(|_| damaged());
        let slot = match &key[prefix.len()..] {
            [] => {
                frontier = Offset(number(value)?);
                continue;
            }
            [0, offset @ ..] => Slot::Record(Offset(number(offset)?)),
            [1, key @ ..] => Slot::Key(number(key)?),
            _ => return Err(damaged()),
        };
        lines.push((slot, restored(slot, StoredLine::decode(&value[..]).map_err(|_| damaged())?, moment)));
    }
    Ok(Shelf::new(is_ordered(table) == Some(true), frontier, lines))
}

pub(super) fn remove_shelf(table: &mut Table, place: Place) {
    table.remove_all(&shelf_key(place));
}

pub(super) fn remove_topic(table: &mut Table, topic: TopicId) {
    table.remove_all(&topic_key(topic));
}

fn stored(line: &Line, moment: Moment) -> StoredLine {
    let mut stored = StoredLine { from: line.from.0, attempts: line.attempts, ..StoredLine::default() };
    match line.status {
        Status::Leased(Lease { nonce, take, length }, _) => {
            (stored.nonce, stored.take, stored.take_try) = (Some(nonce), take.id, take.number);
            stored.length_ms = length.as_millis() as u32;
        }
        Status::Delayed(due) => {
            stored.length_ms = due.saturating_duration_since(moment.now).as_millis() as u32;
            stored.due_ms = moment.wall_ms.saturating_add(stored.length_ms.into());
        }
        Status::Seeking | Status::Ready | Status::Dying => {}
    }
    stored
}

/// A lease starts again, since no clock can say that it has run out. A delay that ends early breaks no promise, so it
/// goes by the wall clock, or else failovers could put a long one off for ever.
fn restored(slot: Slot, stored: StoredLine, Moment { now, wall_ms }: Moment) -> Line {
    let (length, take) = (millis(stored.length_ms), TakeTry { id: stored.take, number: stored.take_try });
    let status = match (stored.nonce, stored.attempts, slot) {
        (Some(nonce), ..) => Status::Leased(Lease { nonce, take, length }, now + length),
        (None, 0, Slot::Key(_)) => Status::Seeking,
        (None, 0, Slot::Record(_)) => Status::Ready,
        (None, ..) => {
            let left = Duration::from_millis(stored.due_ms.saturating_sub(wall_ms).max(0).cast_unsigned());
            Status::Delayed(now + left.min(length))
        }
    };
    Line::new(slot, Offset(stored.from), stored.attempts, status)
}

fn topic_key(topic: TopicId) -> Vec<u8> {
    let mut key = vec![SHELF];
    key.put_u64(topic.0);
    key
}

fn shelf_key((topic, range): Place) -> Vec<u8> {
    let mut key = topic_key(topic);
    key.put_u32(range);
    key
}
