//! A queue's entries in its group's table. They are a stored format.
//!
//! ```text
//! 0                                    whether the queue is ordered, as one byte
//! 1 | topic | range                    the frontier
//! 1 | topic | range | 0 | offset       the key queue of one record
//! 1 | topic | range | 1 | key's hash   the key queue of a key
//! 2 | topic                            the topic's account, from format level 2 on
//! 3 | topic                            see `removals`
//! 4, 5 | member                        a share group's epoch and members: see `share::members`
//! ```
//!
//! The group's position in a range is the range queue's floor, so that lag and resets mean what they do for any group.

use std::time::Duration;

use bytes::Buf;
use prost::Message;
use rangelog_peer::{decode_whole, messages::TakeTry};
use rangelog_protocol::{FormatLevel, Offset, Result, TopicId};
use tokio::time::Instant;

use super::{
    TopicRange, account,
    range_queue::{KeyQueue, KeyQueueId, Lease, RangeQueue, Status},
};
use crate::{
    millis, removals,
    table::{Table, range_key, topic_key, unknown_entry},
};

const ORDERED: u8 = 0;
const RANGE_QUEUE: u8 = 1;
/// [`RANGE_QUEUE`], a topic and a range.
const RANGE_QUEUE_KEY_BYTES: usize = 13;

/// The most that is charged for a key queue's row, and for a range's frontier and position together.
pub(super) const KEY_QUEUE_BYTES: usize = 144;
pub(super) const RANGE_QUEUE_BYTES: usize = 160;

/// One moment, on both clocks.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub now: Instant,
    pub wall_ms: i64,
    /// The newest format that may be written at it.
    pub level: FormatLevel,
}

#[derive(Message)]
struct StoredKeyQueue {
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
    /// From format level 2 on.
    #[prost(uint64, tag = "8")]
    waiting: u64,
    /// Only a share group has these two.
    #[prost(uint32, tag = "9")]
    run: u32,
    #[prost(bool, tag = "10")]
    is_rejected: bool,
}

/// An entry, as it is read.
enum Row {
    Ordered,
    Frontier(Offset),
    KeyQueue(KeyQueueId, StoredKeyQueue),
}

impl Row {
    fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let number = |bytes: &[u8]| bytes.try_into().ok().map(u64::from_be_bytes);
        let key_queue = |id| Some(Self::KeyQueue(id, decode_whole(value).ok()?));
        let row = match (key, key.get(RANGE_QUEUE_KEY_BYTES..)) {
            ([ORDERED], _) => matches!(value, [0 | 1]).then_some(Self::Ordered),
            ([RANGE_QUEUE, ..], Some([])) => number(value).map(Offset).map(Self::Frontier),
            ([RANGE_QUEUE, ..], Some([0, offset @ ..])) => {
                number(offset).map(Offset).map(KeyQueueId::Record).and_then(key_queue)
            }
            ([RANGE_QUEUE, ..], Some([1, hash @ ..])) => number(hash).map(KeyQueueId::Key).and_then(key_queue),
            _ => None,
        };
        row.ok_or_else(|| unknown_entry(key))
    }
}

/// Refuses an entry that this release cannot read whole.
pub(crate) fn check(table: &Table) -> Result<()> {
    table.entries(&[]).try_for_each(|(key, value)| check_entry(key, value))
}

pub(super) fn check_entry(key: &[u8], value: &[u8]) -> Result<()> {
    if removals::is_entry(key, value) || account::is_entry(key, value) {
        Ok(())
    } else {
        Row::decode(key, value).map(drop)
    }
}

/// The ranges whose range queues have been saved. One that has been removed has no position, and may still have leases.
pub(super) fn range_queues(table: &Table) -> impl Iterator<Item = TopicRange> {
    let keys = table.entries(&[RANGE_QUEUE]).map(|(key, _)| key).filter(|key| key.len() == RANGE_QUEUE_KEY_BYTES);
    keys.map(|key| TopicRange { topic: TopicId((&key[1..]).get_u64()), range: (&key[9..]).get_u32() })
}

pub(super) fn is_ordered(table: &Table) -> Option<bool> {
    table.get(&[ORDERED]).map(|value| value[..] == [1])
}

pub(super) fn set_ordered(table: &mut Table, is_ordered: bool) {
    table.put(&[ORDERED], vec![u8::from(is_ordered)]);
}

pub(super) fn save(table: &mut Table, at: TopicRange, range_queue: &mut RangeQueue, moment: Moment) {
    range_queue.take_changes().for_each(|id| save_key_queue(table, at, id, range_queue.key_queue(id), moment));
    table.put(&range_queue_key(at), range_queue.frontier().0.to_be_bytes().to_vec());
    table.set_position(at.topic, at.range, range_queue.floor());
}

fn save_key_queue(table: &mut Table, at: TopicRange, id: KeyQueueId, key_queue: Option<&KeyQueue>, moment: Moment) {
    let (tag, name) = match id {
        KeyQueueId::Record(offset) => (0, offset.0),
        KeyQueueId::Key(key) => (1, key),
    };
    let key = [&range_queue_key(at)[..], &[tag], &name.to_be_bytes()].concat();
    match key_queue {
        Some(key_queue) => table.put(&key, stored(id, key_queue, moment).encode_to_vec()),
        None => table.remove(&key),
    }
}

pub(super) fn load(table: &Table, at: TopicRange, moment: Moment) -> Result<RangeQueue> {
    let mut frontier = table.position(at.topic, at.range).unwrap_or_default();
    let mut key_queues = Vec::new();
    for (key, value) in table.entries(&range_queue_key(at)) {
        match Row::decode(key, value)? {
            Row::Frontier(stored) => frontier = stored,
            Row::KeyQueue(id, stored) => key_queues.push((id, restored(id, stored, moment))),
            Row::Ordered => unreachable!("its key is no range queue's"),
        }
    }
    Ok(RangeQueue::new(is_ordered(table) == Some(true), frontier, key_queues))
}

pub(super) fn remove_range_queue(table: &mut Table, at: TopicRange) {
    table.remove_all(&range_queue_key(at));
}

pub(super) fn remove_topic(table: &mut Table, topic: TopicId) {
    table.remove_all(&topic_key(RANGE_QUEUE, topic));
    table.remove(&topic_key(account::ACCOUNT, topic));
}

fn stored(id: KeyQueueId, key_queue: &KeyQueue, moment: Moment) -> StoredKeyQueue {
    let KeyQueue { from: Offset(from), attempts, run, is_rejected, .. } = *key_queue;
    let mut stored = StoredKeyQueue { from, attempts, run, is_rejected, ..StoredKeyQueue::default() };
    if moment.level >= FormatLevel::TWO {
        // A key's first record that has not been tried is sought again after a restore, and so waits with the rest.
        let is_sought_again = id.key().is_some() && key_queue.status == Status::Ready && key_queue.attempts == 0;
        stored.waiting = key_queue.waiting + u64::from(is_sought_again);
    }
    match key_queue.status {
        Status::Leased(Lease { nonce, take, length }, _) => {
            stored.nonce = Some(nonce);
            stored.take = take.id;
            stored.take_try = take.number;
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
fn restored(id: KeyQueueId, stored: StoredKeyQueue, Moment { now, wall_ms, .. }: Moment) -> KeyQueue {
    let length = millis(stored.length_ms);
    let take = TakeTry { id: stored.take, number: stored.take_try };
    let status = match (stored.nonce, stored.attempts, id) {
        (Some(nonce), ..) => Status::Leased(Lease { nonce, take, length }, now + length),
        (None, 0, KeyQueueId::Key(_)) => Status::Seeking,
        (None, 0, KeyQueueId::Record(_)) => Status::Ready,
        (None, ..) => {
            let left = Duration::from_millis(stored.due_ms.saturating_sub(wall_ms).max(0).cast_unsigned());
            Status::Delayed(now + left.min(length))
        }
    };
    let mut key_queue = KeyQueue::new(id, Offset(stored.from), stored.attempts, status);
    key_queue.waiting = stored.waiting;
    key_queue.run = stored.run;
    key_queue.is_rejected = stored.is_rejected;
    key_queue
}

fn range_queue_key(at: TopicRange) -> Vec<u8> {
    range_key(RANGE_QUEUE, at.topic, at.range)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::{Rows, assert_refuses, rows_of, table_of};

    const RANGE: TopicRange = TopicRange { topic: TopicId(1), range: 1 };
    const DUE_MS: i64 = 1_798_686_068_698;

    /// A record that is delayed for an hour, and a key that is leased for 30 s.
    const FIRST_RELEASE: Rows = &[
        (b"\x00", b"\x03"),
        (b"\x01\0\0\0\0\0\0\0\x01", b""),
        (b"\x02\0\0\0\0\0\0\0\x01\0\0\0\x01", b""),
        (b"\x03\x00", b"\x01"),
        (b"\x03\x01\0\0\0\0\0\0\0\x01\0\0\0\x01", b"\0\0\0\0\0\0\0\x01"),
        (
            b"\x03\x01\0\0\0\0\0\0\0\x01\0\0\0\x01\x00\0\0\0\0\0\0\0\0",
            b"\x10\x01\x18\x80\xdd\xdb\x01\x20\xda\x9f\xad\xd0\xac\x34",
        ),
        (
            b"\x03\x01\0\0\0\0\0\0\0\x01\0\0\0\x01\x01\xd4\xee\x89\x61\xbc\xb4\x10\xbb",
            b"\x10\x01\x18\xb0\xea\x01\x29\x94\xf7\xdc\xd5\x13\xd4\x32\x7a\x31\xde\xe8\x68\x88\xd8\x60\x87\xdf",
        ),
    ];

    #[test]
    fn rows_have_the_bytes_that_the_first_release_wrote() {
        let moment = Moment { now: Instant::now(), wall_ms: DUE_MS - 3_600_000, level: FormatLevel::ONE };
        let mut range_queue = load(&table_of(FIRST_RELEASE), RANGE, moment).unwrap();
        let [delayed, leased] = [KeyQueueId::Record(Offset(0)), KeyQueueId::Key(0xd4ee_8961_bcb4_10bb)];
        let take = TakeTry { id: 0xdf87_60d8_8868_e8de, number: 0 };
        let lease = Lease { nonce: 0x7a32_d413_d5dc_f794, take, length: millis(30_000) };
        assert_eq!((range_queue.is_ordered(), range_queue.frontier()), (true, Offset(1)));
        assert_eq!(range_queue.key_queue(delayed).unwrap().status, Status::Delayed(moment.now + millis(3_600_000)));
        assert_eq!(range_queue.key_queue(leased).unwrap().status, Status::Leased(lease, moment.now + lease.length));

        let mut table = table_of(&FIRST_RELEASE[..1]);
        set_ordered(&mut table, true);
        save(&mut table, RANGE, &mut range_queue, moment);
        for id in [delayed, leased] {
            save_key_queue(&mut table, RANGE, id, range_queue.key_queue(id), moment);
        }
        assert_eq!(rows_of(&table), FIRST_RELEASE);
    }

    #[test]
    fn an_unknown_row_or_field_is_refused() {
        let strangers: Rows = &[
            (b"\x03\x7f", b""),
            (b"\x03\x00", b"\x02"),
            (b"\x03\x01\0\0\0\0\0\0\0\x01", b""),
            (b"\x03\x01\0\0\0\0\0\0\0\x01\0\0\0\x07\x7f", b""),
            (b"\x03\x01\0\0\0\0\0\0\0\x01\0\0\0\x07\x00\0\0\0\0\0\0\0\0", b"\x78\x01"),
        ];
        assert_refuses(FIRST_RELEASE, strangers);
    }
}
