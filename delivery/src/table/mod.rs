//! A group's durable state: a small ordered map, of which every change is noted for the coordinator to write.
//!
//! A key's first byte says what it is, and the rest sorts as its numbers do. These keys are a stored format.

mod packed;
mod pending;
#[cfg(test)]
pub(crate) mod tests;

use std::{collections::BTreeMap, ops::Bound};

use bytes::{Buf, Bytes};
use prost::Message;
use rangelog_peer::decode_whole;
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId};

pub(crate) use self::{packed::PackedTable, pending::Sent};

/// The group's kind, as one byte.
const KIND: u8 = 0;
/// Followed by the id of a topic that the group reads.
const TOPIC: u8 = 1;
/// Followed by a topic's id and a range's number.
const POSITION: u8 = 2;
/// Followed by a key that belongs to the group's kind.
const ENTRY: u8 = 3;
/// When the group was last used, by the cluster's clock. Only a group at rest has it, and only from format level 2.
const IDLE_SINCE: u8 = 4;
/// Followed by a producer's id: its latest transaction to involve the group. From format level 2, as is the next.
const TRANSACTION: u8 = 5;
/// Followed by a topic's id, a range's number and a producer's id: a position that counts once that transaction commits.
const PENDING: u8 = 6;

/// What an entry is charged beyond its key and value, which also bounds how many there can be.
const ENTRY_OVERHEAD: usize = 48;
/// About what a row takes in the log beyond its key and value.
const LOGGED_OVERHEAD: usize = 8;
/// The most that a position with no metadata is charged.
pub(crate) const POSITION_BYTES: usize = ENTRY_OVERHEAD + 24;

/// A position as it is stored. From format level 2, a Kafka client may commit a negative offset. That is given back
/// to Kafka's clients, and to all others is no position.
#[derive(PartialEq, Message)]
pub(crate) struct Commit {
    #[prost(int64, tag = "1")]
    pub offset: i64,
    #[prost(string, optional, tag = "2")]
    pub metadata: Option<String>,
    #[prost(int32, optional, tag = "3")]
    pub leader_epoch: Option<i32>,
}

impl Commit {
    fn position(&self) -> Option<Offset> {
        self.offset.try_into().ok().map(Offset)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Table {
    rows: BTreeMap<Bytes, Bytes>,
    bytes: usize,
    /// The keys changed since the coordinator last looked, in order, each with whether it was there before.
    changes: Vec<(Bytes, bool)>,
}

/// The entries of the group's kind.
impl Table {
    pub fn get(&self, key: &[u8]) -> Option<&Bytes> {
        self.row(&entry_key(key))
    }

    pub fn put(&mut self, key: &[u8], value: impl Into<Bytes>) {
        self.write(&entry_key(key), Some(value.into()));
    }

    pub fn remove(&mut self, key: &[u8]) {
        self.write(&entry_key(key), None);
    }

    /// The entries whose keys begin with `prefix`, in order.
    pub fn entries<'a>(&'a self, prefix: &[u8]) -> impl Iterator<Item = (&'a [u8], &'a Bytes)> + use<'a> {
        self.rows_under(entry_key(prefix)).map(|(key, value)| (&key[1..], value))
    }

    pub fn remove_all(&mut self, prefix: &[u8]) {
        self.remove_under(entry_key(prefix));
    }
}

/// Topics and positions, which outlast a change of kind.
impl Table {
    pub fn topics(&self) -> impl Iterator<Item = TopicId> + '_ {
        self.rows_under(vec![TOPIC]).filter_map(|(key, _)| (&key[1..]).try_get_u64().ok().map(TopicId))
    }

    pub fn has_topic(&self, topic: TopicId) -> bool {
        self.row(&topic_key(TOPIC, topic)).is_some()
    }

    pub fn add_topic(&mut self, topic: TopicId) {
        self.write(&topic_key(TOPIC, topic), Some(Bytes::new()));
    }

    /// Removes the topic's positions too.
    pub fn remove_topic(&mut self, topic: TopicId) {
        self.write(&topic_key(TOPIC, topic), None);
        self.remove_under(topic_key(POSITION, topic));
        self.remove_under(topic_key(PENDING, topic));
    }

    /// The next record to deliver.
    pub fn position(&self, topic: TopicId, range: u32) -> Option<Offset> {
        self.commit(topic, range)?.position()
    }

    pub fn commit(&self, topic: TopicId, range: u32) -> Option<Commit> {
        self.row(&range_key(POSITION, topic, range)).map(decode_commit)
    }

    /// By topic id and range number.
    pub fn positions(&self) -> impl Iterator<Item = (TopicId, u32, Offset)> + '_ {
        self.commits().filter_map(|(topic, range, commit)| Some((topic, range, commit.position()?)))
    }

    /// By topic id and range number.
    pub fn commits(&self) -> impl Iterator<Item = (TopicId, u32, Commit)> + '_ {
        self.rows_under(vec![POSITION]).filter_map(|(key, value)| {
            let mut key = &key[1..];
            Some((TopicId(key.try_get_u64().ok()?), key.try_get_u32().ok()?, decode_commit(value)))
        })
    }

    /// The numbers from `first` on under which a topic has positions.
    pub fn positions_from(&self, topic: TopicId, first: u32) -> impl Iterator<Item = u32> + '_ {
        let rows = self.rows_under(topic_key(POSITION, topic));
        rows.filter_map(|(key, _)| key.last_chunk().copied().map(u32::from_be_bytes)).filter(move |&it| it >= first)
    }

    /// Adds the topic too.
    pub fn set_position(&mut self, topic: TopicId, range: u32, position: Offset) {
        let offset = position.0.try_into().unwrap_or(i64::MAX);
        self.set_commit(topic, range, &Commit { offset, ..Commit::default() });
    }

    /// Adds the topic too.
    pub fn set_commit(&mut self, topic: TopicId, range: u32, commit: &Commit) {
        self.add_topic(topic);
        self.write(&range_key(POSITION, topic, range), Some(commit.encode_to_vec().into()));
    }

    pub fn remove_position(&mut self, topic: TopicId, range: u32) {
        self.write(&range_key(POSITION, topic, range), None);
    }
}

/// The table as its coordinator sees it: rows, whatever they mean.
impl Table {
    /// The number of the group's kind. `None` until the group has been stored.
    pub fn kind(&self) -> Option<u8> {
        self.row(&[KIND])?.first().copied()
    }

    pub fn set_kind(&mut self, kind: u8) {
        if self.kind() != Some(kind) {
            self.write(&[KIND], Some(vec![kind].into()));
        }
    }

    pub fn idle_since_ms(&self) -> Option<i64> {
        self.row(&[IDLE_SINCE])?.first_chunk().copied().map(i64::from_be_bytes)
    }

    pub fn set_idle_since_ms(&mut self, since: Option<i64>) {
        self.write(&[IDLE_SINCE], since.map(|since| since.to_be_bytes().to_vec().into()));
    }

    /// Whether there is nothing here but what the coordinator keeps of every group.
    pub fn is_blank(&self) -> bool {
        self.rows.keys().all(|key| matches!(key[..], [KIND | IDLE_SINCE]))
    }

    /// Refuses a row that this release does not know (U2). The entries are for the group's kind to check.
    pub fn check(&self, is_kind_known: bool) -> Result<()> {
        let is_known = |key: &[u8], value: &[u8]| match key {
            [KIND] => is_kind_known && value.len() == 1,
            [TOPIC, id @ ..] => id.len() == 8 && value.is_empty(),
            [POSITION, range @ ..] => range.len() == 12 && decode_whole::<Commit>(value).is_ok(),
            [ENTRY, ..] => true,
            [IDLE_SINCE] => value.len() == 8,
            [TRANSACTION, producer @ ..] => producer.len() == 8 && decode_whole::<Sent>(value).is_ok(),
            [PENDING, range @ ..] => range.len() == 20 && decode_whole::<Commit>(value).is_ok(),
            _ => false,
        };
        self.rows.iter().find(|(key, value)| !is_known(key, value)).map_or(Ok(()), |(key, _)| Err(unknown_row(key)))
    }

    pub fn clear(&mut self) {
        self.remove_under(Vec::new());
    }

    /// What the table is charged against its limit.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// About what the table takes in a checkpoint.
    pub fn logged_bytes(&self) -> usize {
        self.bytes - self.rows.len() * (ENTRY_OVERHEAD - LOGGED_OVERHEAD)
    }

    pub fn row(&self, key: &[u8]) -> Option<&Bytes> {
        self.rows.get(key)
    }

    /// Each key after `after`, with what its row is charged.
    pub fn keys_after<'a>(&'a self, after: &[u8]) -> impl Iterator<Item = (&'a Bytes, usize)> + use<'a> {
        let rows = self.rows.range::<[u8], _>((Bound::Excluded(after), Bound::Unbounded));
        rows.map(|(key, value)| (key, charge(key, value)))
    }

    pub fn write(&mut self, key: &[u8], value: Option<Bytes>) {
        if self.row(key) == value.as_ref() {
            return;
        }
        let earlier = self.rows.remove_entry(key);
        self.bytes -= earlier.as_ref().map_or(0, |(key, value)| charge(key, value));
        let existed = earlier.is_some();
        let key = earlier.map_or_else(|| Bytes::copy_from_slice(key), |(key, _)| key);
        if let Some(value) = value {
            self.bytes += charge(&key, &value);
            // Copied, since a slice would keep alive the whole request or batch that it was cut from.
            self.rows.insert(key.clone(), Bytes::copy_from_slice(&value));
        }
        self.changes.push((key, existed));
    }

    pub fn take_changes(&mut self) -> Vec<(Bytes, bool)> {
        std::mem::take(&mut self.changes)
    }

    fn rows_under(&self, prefix: Vec<u8>) -> impl Iterator<Item = (&Bytes, &Bytes)> {
        let rows = self.rows.range::<[u8], _>((Bound::Included(&prefix[..]), Bound::Unbounded));
        rows.take_while(move |(key, _)| key.starts_with(&prefix))
    }

    fn remove_under(&mut self, prefix: Vec<u8>) {
        let keys: Vec<Bytes> = self.rows_under(prefix).map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.write(key, None));
    }
}

/// The error for an entry that the group's kind cannot read whole.
pub(crate) fn unknown_entry(key: &[u8]) -> Error {
    unknown_row(&entry_key(key))
}

fn unknown_row(key: &[u8]) -> Error {
    let shown = String::from_iter(key.iter().take(32).map(|byte| format!("{byte:02x}")));
    ErrorKind::Damaged.error(format!("row {shown} is malformed, or was written by a newer release"))
}

fn charge(key: &[u8], value: &[u8]) -> usize {
    key.len() + value.len() + ENTRY_OVERHEAD
}

fn entry_key(key: &[u8]) -> Vec<u8> {
    [&[ENTRY], key].concat()
}

/// The key of something that is kept for each topic, among those whose first byte is `family`.
pub(crate) fn topic_key(family: u8, topic: TopicId) -> Vec<u8> {
    [&[family][..], &topic.0.to_be_bytes()].concat()
}

pub(crate) fn range_key(family: u8, topic: TopicId, range: u32) -> Vec<u8> {
    [&[family][..], &topic.0.to_be_bytes(), &range.to_be_bytes()].concat()
}

fn decode_commit(value: &Bytes) -> Commit {
    decode_whole(&value[..]).expect("rows are checked when they are read from the log")
}
