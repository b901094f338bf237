//! A native group's entries in its table. They are a stored format.
//!
//! ```text
//! 0                    the last grant
//! 1 | member           its topic and host
//! 2 | topic | range    who holds it
//! 3 | topic            see `removals`
//! 4 | topic | range    from format level 2: the offsets that were lost with a removed range, until a member is told
//! 5 | topic            from format level 2: see `passes`
//! ```

use std::ops::Range;

use bytes::Buf;
use prost::Message;
use rangelog_peer::decode_whole;
use rangelog_protocol::{Offset, Result, TopicId};

use super::assign::{Hold, MemberId};
use crate::{
    removals,
    table::{Table, range_key, topic_key, unknown_entry},
};

const LAST_GRANT: u8 = 0;
const MEMBER: u8 = 1;
const HOLD: u8 = 2;
const UNREPORTED: u8 = 4;
const PASSES: u8 = 5;

#[derive(Message)]
struct StoredMember {
    #[prost(uint64, tag = "1")]
    topic: u64,
    #[prost(string, tag = "2")]
    host: String,
}

#[derive(Message)]
struct StoredHold {
    #[prost(fixed64, tag = "1")]
    member: u64,
    #[prost(uint64, tag = "2")]
    grant: u64,
    #[prost(bool, tag = "3")]
    is_recalled: bool,
}

#[derive(Message)]
struct StoredOffsets {
    #[prost(uint64, tag = "1")]
    start: u64,
    #[prost(uint64, tag = "2")]
    end: u64,
}

#[derive(Message)]
struct StoredPasses {
    #[prost(uint64, tag = "1")]
    passes: u64,
    /// No member has acknowledged anything since the group began the topic.
    #[prost(bool, tag = "2")]
    is_unread: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum Row {
    LastGrant(u64),
    Member { id: MemberId, topic: TopicId, host: String },
    Hold { topic: TopicId, range: u32, hold: Hold },
    Unreported { topic: TopicId, range: u32, offsets: Range<Offset> },
    Passes { topic: TopicId, passes: u64, is_unread: bool },
}

impl Row {
    pub fn put(self, table: &mut Table) {
        match self {
            Self::LastGrant(grant) => table.put(&[LAST_GRANT], grant.to_be_bytes().to_vec()),
            Self::Member { id, topic, host } => {
                table.put(&member_key(id), StoredMember { topic: topic.0, host }.encode_to_vec());
            }
            Self::Hold { topic, range, hold: Hold { member, grant, is_recalled } } => {
                table.put(&range_key(HOLD, topic, range), StoredHold { member, grant, is_recalled }.encode_to_vec());
            }
            Self::Unreported { topic, range, offsets } => {
                let offsets = StoredOffsets { start: offsets.start.0, end: offsets.end.0 };
                table.put(&range_key(UNREPORTED, topic, range), offsets.encode_to_vec());
            }
            Self::Passes { topic, passes, is_unread } => {
                table.put(&topic_key(PASSES, topic), StoredPasses { passes, is_unread }.encode_to_vec());
            }
        }
    }

    fn decode(mut key: &[u8], value: &[u8]) -> Option<Self> {
        let row = match key.try_get_u8().ok()? {
            LAST_GRANT => Self::LastGrant(u64::from_be_bytes(value.try_into().ok()?)),
            MEMBER => {
                let StoredMember { topic, host } = decode_whole(value).ok()?;
                Self::Member { id: key.try_get_u64().ok()?, topic: TopicId(topic), host }
            }
            HOLD => {
                let StoredHold { member, grant, is_recalled } = decode_whole(value).ok()?;
                let topic = TopicId(key.try_get_u64().ok()?);
                Self::Hold { topic, range: key.try_get_u32().ok()?, hold: Hold { member, grant, is_recalled } }
            }
            UNREPORTED => {
                let StoredOffsets { start, end } = decode_whole(value).ok()?;
                let topic = TopicId(key.try_get_u64().ok()?);
                Self::Unreported { topic, range: key.try_get_u32().ok()?, offsets: Offset(start)..Offset(end) }
            }
            PASSES => {
                let StoredPasses { passes, is_unread } = decode_whole(value).ok()?;
                Self::Passes { topic: TopicId(key.try_get_u64().ok()?), passes, is_unread }
            }
            _ => return None,
        };
        key.is_empty().then_some(row)
    }
}

/// In the order above.
pub(super) fn rows(table: &Table) -> impl Iterator<Item = Result<Row>> {
    let entries = table.entries(&[]).filter(|(key, value)| !removals::is_entry(key, value));
    entries.map(|(key, value)| Row::decode(key, value).ok_or_else(|| unknown_entry(key)))
}

/// A topic's unreported losses, by range.
pub(super) fn unreported(table: &Table, topic: TopicId) -> impl Iterator<Item = (u32, Range<Offset>)> {
    unreported_under(table, &topic_key(UNREPORTED, topic)).map(|(_, range, offsets)| (range, offsets))
}

pub(super) fn unreported_in(table: &Table, topic: TopicId, range: u32) -> Option<Range<Offset>> {
    unreported_under(table, &range_key(UNREPORTED, topic, range)).next().map(|(.., offsets)| offsets)
}

fn unreported_under<'a>(
    table: &'a Table,
    prefix: &[u8],
) -> impl Iterator<Item = (TopicId, u32, Range<Offset>)> + use<'a> {
    table.entries(prefix).map(|(key, value)| match Row::decode(key, value) {
        Some(Row::Unreported { topic, range, offsets }) => (topic, range, offsets),
        _ => unreachable!("the table has been checked"),
    })
}

/// A topic's passes, and whether it is unread.
pub(super) fn passes(table: &Table, topic: TopicId) -> Option<(u64, bool)> {
    let stored = table.get(&topic_key(PASSES, topic))?;
    let StoredPasses { passes, is_unread } = decode_whole(&stored[..]).expect("the table has been checked");
    Some((passes, is_unread))
}

pub(super) fn remove_passes(table: &mut Table, topic: TopicId) {
    table.remove(&topic_key(PASSES, topic));
}

/// Refuses an entry that this release cannot read whole.
pub(crate) fn check(table: &Table) -> Result<()> {
    rows(table).try_for_each(|row| row.map(drop))
}

pub(super) fn remove_member(table: &mut Table, id: MemberId) {
    table.remove(&member_key(id));
}

pub(super) fn remove_hold(table: &mut Table, topic: TopicId, range: u32) {
    table.remove(&range_key(HOLD, topic, range));
}

pub(super) fn remove_unreported(table: &mut Table, topic: TopicId, range: u32) {
    table.remove(&range_key(UNREPORTED, topic, range));
}

/// Removes what is known of losses and passes in the topics that have left the table.
pub(super) fn drop_deleted(table: &mut Table) {
    let deleted = Vec::from_iter(unreported_under(table, &[UNREPORTED]).filter(|&(topic, ..)| !table.has_topic(topic)));
    deleted.into_iter().for_each(|(topic, range, _)| remove_unreported(table, topic, range));
    let topics = table.entries(&[PASSES]).filter_map(|(key, _)| key.last_chunk().copied().map(u64::from_be_bytes));
    let deleted = Vec::from_iter(topics.map(TopicId).filter(|&topic| !table.has_topic(topic)));
    deleted.into_iter().for_each(|topic| remove_passes(table, topic));
    removals::drop_deleted(table);
}

fn member_key(id: MemberId) -> Vec<u8> {
    [&[MEMBER][..], &id.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::{Rows, assert_refuses, rows_of, table_of};

    const FIRST_RELEASE: Rows = &[
        (b"\x00", b"\x01"),
        (b"\x03\x00", b"\0\0\x63\xb5\x6f\xbb\x4f\x3a"),
        (b"\x03\x01\x35\xad\x4b\xde\x4a\x20\xf8\x78", b"\x08\x01\x12\x0f127.0.0.1:55574"),
        (
            b"\x03\x02\0\0\0\0\0\0\0\x01\0\0\0\x01",
            b"\x09\x78\xf8\x20\x4a\xde\x4b\xad\x35\x10\xba\x9e\xed\xfd\xd6\xf6\x18\x18\x01",
        ),
    ];

    #[test]
    fn rows_have_the_bytes_that_the_first_release_wrote() {
        let hold = Hold { member: 0x35ad_4bde_4a20_f878, grant: 0x63b5_6fbb_4f3a, is_recalled: true };
        let meant = [
            Row::LastGrant(hold.grant),
            Row::Member { id: hold.member, topic: TopicId(1), host: "127.0.0.1:55574".to_owned() },
            Row::Hold { topic: TopicId(1), range: 1, hold },
        ];
        assert_eq!(rows(&table_of(FIRST_RELEASE)).collect::<Result<Vec<_>>>().unwrap(), meant);

        let mut table = table_of(&FIRST_RELEASE[..1]);
        meant.into_iter().for_each(|row| row.put(&mut table));
        assert_eq!(rows_of(&table), FIRST_RELEASE);
    }

    #[test]
    fn an_unknown_row_or_field_is_refused() {
        let strangers: Rows = &[
            (b"\x03\x03", b""),
            (b"\x03\x03\0\0\0\0\0\0\0\x01", b"\0"),
            (b"\x03\x04\0\0\0\0\0\0\0\x01\0\0\0\0", b"\x18\x01"),
            (b"\x03\x05\0\0\0\0\0\0\0\x01", b"\x18\x01"),
            (b"\x03\x00", b"\0\0\0\0\0\0\0\0\0"),
            (b"\x03\x01\0\0\0\0\0\0\0\0", b"\x18\x01"),
            (b"\x03\x01\0\0\0\0\0\0\0\0\0", b""),
            (b"\x03\x02\0\0\0\0\0\0\0\x01\0\0\0\0", b"\x20\x01"),
        ];
        assert_refuses(FIRST_RELEASE, strangers);
    }
}
