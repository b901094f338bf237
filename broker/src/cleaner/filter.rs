//! Decides which records a pass removes.
//!
//! A record goes only if a later, sealed record has its key, or if it is a tombstone whose time has come. In an elastic
//! topic the later record must be in the same partition, as in Kafka. Records without keys, which a topic may have from
//! before it was compacted, are never removed.
//!
//! Aborted records go, and supersede nothing (C1). Markers go too, since it is the producer table that tells what was
//! aborted. An open transaction's batches stay as they are.
//!
//! The last record or marker of a log always stays, just as Kafka never cleans its newest segment. Programs read until their position is
//! at the end, and librdkafka's moves only with a record. kafka-go and KafkaJS cannot take an empty batch either (E2).

use std::sync::Arc;

use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{EncodedRecord, Inflated},
    elastic::{PartitionOffsets, Partitions},
    routing::key_hash,
};
use rangelog_replication::frame::Frame;

use super::key_map::{KeyHash, KeyMap};
use crate::transactions::{Outcome, Outcomes};

/// Records are hashed this many at a time and then looked up, so that the lookups wait for memory side by side.
const RECORDS_AT_ONCE: usize = 256;

/// The keys of a range's dirty records, as far as there has been room for them.
pub(super) struct DirtyKeys {
    pub map: KeyMap,
    /// Present if the topic is elastic.
    partitions: Option<Partitions>,
    /// The map has every dirty record before this offset, and none after it.
    pub end: Offset,
    pub is_full: bool,
    pub has_tombstones: bool,
    pub has_short_hashes: bool,
}

impl DirtyKeys {
    pub fn new(map: KeyMap, partitions: Option<Partitions>, from: Offset) -> Self {
        Self { map, partitions, end: from, is_full: false, has_tombstones: false, has_short_hashes: false }
    }

    /// Takes in the frame that comes next, or as much of it as there is room for.
    pub fn add(&mut self, frame: &Frame, outcomes: &Outcomes) -> Result<()> {
        if self.is_full {
            return Ok(());
        }
        let outcome = outcomes.of_frame(frame);
        // Only a loss that an operator has accepted can open a transaction again below the stable offset.
        if outcome == Outcome::Open {
            return Err(ErrorKind::Unavailable.error("a transaction is open among the records to be cleaned"));
        }
        if frame.batch.is_marker() || outcome == Outcome::Aborted {
            self.end = self.end.max(frame.batch.end_offset());
            return Ok(());
        }
        let inflated = frame.batch.inflate()?;
        for records in groups(&inflated) {
            let records = records?;
            let hashes = self.hashes(frame, &records);
            for (record, hash) in records.iter().zip(hashes).filter(|(record, _)| record.offset >= self.end) {
                let Some(hash) = hash else { continue };
                if !self.map.insert(hash, record.offset) {
                    self.end = record.offset;
                    self.is_full = true;
                    return Ok(());
                }
                self.has_tombstones |= !record.has_value;
            }
        }
        self.end = self.end.max(frame.batch.end_offset());
        Ok(())
    }

    fn hashes(&self, frame: &Frame, records: &[EncodedRecord]) -> Vec<Option<KeyHash>> {
        let hash = |key: &[u8]| {
            let hash = self.map.hash(self.partition_of(frame, key).unwrap_or(0), key);
            if self.has_short_hashes { hash.shortened() } else { hash }
        };
        records.iter().map(|record| record.key.map(hash)).collect()
    }

    /// The partition of a record with this key, if the topic is elastic.
    fn partition_of(&self, frame: &Frame, key: &[u8]) -> Option<u32> {
        let by_key = || self.partitions.map(|partitions| partitions.of_hash(key_hash(key)));
        frame.label.map(|label| label.partition).or_else(by_key)
    }
}

/// What a pass removes from one range.
#[derive(Clone)]
pub(super) struct Filter {
    pub keys: Arc<DirtyKeys>,
    /// The range is an ancestor of the one that has the dirty records, so all its records are older than those.
    pub is_ancestor: bool,
    /// The tombstones before this offset have outlived the older records of their keys for long enough (C3).
    pub purge_before: Offset,
    pub last_records: LastRecords,
}

/// Where the sealed records of a range end, and those of its partitions in whichever range they are.
#[derive(Clone, Default)]
pub(super) struct LastRecords {
    pub range_end: Offset,
    pub partition_ends: PartitionOffsets,
    /// What to add to an unlabelled record's offset to get its offset in its partition.
    pub shift: u64,
}

impl LastRecords {
    /// Whether a sealed record is known to follow `offset` of `frame`, in the log that Kafka's clients read it from.
    fn follow(&self, frame: &Frame, offset: Offset, partition: Option<u32>) -> bool {
        let Some(partition) = partition else { return offset + 1 < self.range_end };
        let offset = match frame.label {
            Some(label) => label.offset + (offset.0 - frame.batch.base_offset().0),
            None => offset + self.shift,
        };
        self.partition_ends.get(partition).is_some_and(|end| offset + 1 < end)
    }
}

/// What becomes of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Kept,
    /// A later record has its key, or it is a marker or was aborted.
    Superseded,
    /// It is a tombstone, and the last record of its key.
    Purged,
}

impl Filter {
    /// A verdict on each record of a frame, whose batch is `inflated`.
    pub fn judge(&self, frame: &Frame, inflated: &Inflated, outcomes: &Outcomes) -> Result<Vec<Verdict>> {
        let all = |verdict| Ok(vec![verdict; frame.batch.count() as usize]);
        match outcomes.of_frame(frame) {
            Outcome::Aborted => return all(Verdict::Superseded),
            // No later pass would come back for it. Only a range narrower than a partition is stable ahead of such a batch.
            Outcome::Open if self.is_ancestor && self.has_dirty_key(frame, inflated)? => {
                return Err(ErrorKind::Unavailable.error("an open transaction has an older record of one of its keys"));
            }
            Outcome::Open => return all(Verdict::Kept),
            Outcome::Committed if frame.batch.is_marker() => {
                let is_followed =
                    self.last_records.follow(frame, frame.batch.base_offset(), frame.label.map(|it| it.partition));
                return all(if is_followed { Verdict::Superseded } else { Verdict::Kept });
            }
            Outcome::Committed => {}
        }
        let mut verdicts = Vec::new();
        for records in groups(inflated) {
            let records = records?;
            let hashes = self.keys.hashes(frame, &records);
            verdicts.extend(records.iter().zip(hashes).map(|(record, hash)| self.verdict(frame, record, hash)));
        }
        Ok(verdicts)
    }

    /// Whether any record of these frames goes.
    pub fn removes_any(&self, frames: &[Frame], outcomes: &Outcomes) -> Result<bool> {
        for frame in frames {
            if self.judge(frame, &frame.batch.inflate()?, outcomes)?.iter().any(|&verdict| verdict != Verdict::Kept) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_dirty_key(&self, frame: &Frame, inflated: &Inflated) -> Result<bool> {
        groups(inflated).try_fold(false, |has, records| {
            let mut hashes = self.keys.hashes(frame, &records?).into_iter().flatten();
            Ok(has || hashes.any(|hash| self.keys.map.last_offset(hash).is_some()))
        })
    }

    fn verdict(&self, frame: &Frame, record: &EncodedRecord, hash: Option<KeyHash>) -> Verdict {
        let Some((key, hash)) = record.key.zip(hash) else { return Verdict::Kept };
        let is_followed = || self.last_records.follow(frame, record.offset, self.keys.partition_of(frame, key));
        if self.keys.map.last_offset(hash).is_some_and(|last| self.is_ancestor || last > record.offset) {
            Verdict::Superseded
        } else if !record.has_value && record.offset < self.purge_before && is_followed() {
            Verdict::Purged
        } else {
            Verdict::Kept
        }
    }
}

/// A batch's records, [`RECORDS_AT_ONCE`] at a time.
fn groups<'a>(inflated: &'a Inflated) -> impl Iterator<Item = Result<Vec<EncodedRecord<'a>>>> {
    let mut records = inflated.records().peekable();
    std::iter::from_fn(move || records.peek().is_some().then(|| records.by_ref().take(RECORDS_AT_ONCE).collect()))
}
