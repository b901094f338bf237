//! Judges what the readers of a compacted topic are given, and the tables that they build from it.
//!
//! Each key has one producer, so its acknowledged records are stored in the order of their numbers. A record whose
//! outcome is unknown may be stored anywhere, or nowhere.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use rangelog_protocol::batch::{Header, Record};
use rangelog_runtime::simulation::EPOCH_MS;

use crate::history::RecordId;

/// Violations shown in a report. One fault tends to cause hundreds.
const SHOWN: usize = 6;
const DECADE_MS: i64 = 3650 * 86_400_000;

/// The two ways in which a record's place is counted. They differ only in an elastic topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Log {
    Range(u32),
    Partition(u32),
}

pub(super) type Place = (Log, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Acknowledged,
    Refused,
    Unknown,
}

/// Each key's last acknowledged record, as of some moment.
pub(super) type Acknowledged = BTreeMap<Bytes, RecordId>;

/// What one reader has been given since it began at the start.
#[derive(Default)]
pub(super) struct Scan {
    /// Each key's last record.
    pub table: BTreeMap<Bytes, RecordId>,
    pub seen: BTreeSet<RecordId>,
    /// The offset after the last record of each log.
    pub reached: BTreeMap<Log, u64>,
}

#[derive(Default)]
pub(super) struct Diary {
    sent: BTreeMap<RecordId, (Record, Fate)>,
    pub acknowledged: Acknowledged,
    /// The record that anyone has been told is at each place.
    records: BTreeMap<Place, RecordId>,
    places: BTreeMap<(RecordId, bool), Place>,
    /// How many tables have been judged.
    pub tables: usize,
    broken: Vec<String>,
}

impl Diary {
    /// Enters a record. A header names it, since a tombstone has no value that could. Its date may be decades off.
    pub fn compose(&mut self, id: RecordId, key: Bytes, value_bytes: Option<usize>) -> Record {
        let name = Bytes::from(format!("{} {}", id.producer, id.number));
        let record = Record {
            timestamp: EPOCH_MS + [0, 0, 0, 0, 0, -DECADE_MS, DECADE_MS][id.number as usize % 7] + id.number as i64,
            key: Some(key),
            value: value_bytes.map(|len| name.iter().copied().cycle().take(len).collect()),
            headers: vec![Header { name: "id".to_owned(), value: Some(name) }],
        };
        self.sent.insert(id, (record.clone(), Fate::Unknown));
        record
    }

    pub fn on_refused(&mut self, id: RecordId) {
        self.sent.entry(id).and_modify(|sent| sent.1 = Fate::Refused);
    }

    pub fn on_acknowledged(&mut self, id: RecordId, place: Option<Place>) {
        let (record, fate) = self.sent.get_mut(&id).expect("it was composed");
        *fate = Fate::Acknowledged;
        let last = self.acknowledged.entry(record.key.clone().unwrap_or_default()).or_insert(id);
        *last = id.max(*last);
        place.into_iter().for_each(|place| self.locate(id, place));
    }

    /// Judges a record that a reader has been given, and enters it in the reader's table.
    pub fn on_read(&mut self, scan: &mut Scan, place @ (log, offset): Place, record: &Record) {
        let was_sent = |id: &RecordId| self.sent.get(id).is_some_and(|it| it.0 == *record && it.1 != Fate::Refused);
        let Some(id) = id_of(record).filter(was_sent) else {
            return self.complain(format!("{place:?} has {record:?}, which was refused or never sent"));
        };
        self.locate(id, place);
        if !scan.seen.insert(id) {
            self.complain(format!("{id} came again, at {place:?}"));
        } else if scan.reached.insert(log, offset + 1) > Some(offset) {
            self.complain(format!("{id} at {place:?} came after a later offset"));
        }
        let before = scan.table.insert(record.key.clone().unwrap_or_default(), id);
        if let Some(later) = before.filter(|&before| before > id && self.sent[&id].1 == Fate::Acknowledged) {
            self.complain(format!("{id} at {place:?} came after {later} of the same key"));
        }
    }

    /// Judges the table of a reader that has come to the end, and set out for it when `floor` had been acknowledged.
    /// One that `may_miss_tombstones` is Kafka's, and has been too slow.
    pub fn on_end(&mut self, scan: &Scan, floor: &Acknowledged, may_miss_tombstones: bool) {
        self.tables += 1;
        for (key, &last) in floor {
            let may_be_last = |id: RecordId| match &self.sent[&id] {
                (record, _) if record.key.as_ref() != Some(key) => false,
                (_, Fate::Acknowledged) => id >= last,
                (_, fate) => *fate == Fate::Unknown,
            };
            let may_be_deleted = || self.sent.keys().any(|&id| self.is_tombstone(id) && may_be_last(id));
            let key = String::from_utf8_lossy(key);
            let fault = match scan.table.get(key.as_bytes()).copied().filter(|&id| !self.is_tombstone(id)) {
                None if !may_be_deleted() => format!("key {key} is lost, though {last} gave it a value"),
                Some(id) if !may_be_last(id) && !may_be_deleted() => format!("key {key} has {id}, and not {last}"),
                Some(id) if !may_be_last(id) && !may_miss_tombstones => {
                    format!("key {key} has {id}, though it was deleted or written again by {last}")
                }
                _ => continue,
            };
            self.complain(format!("at the end of {:?}, {fault}", scan.reached));
        }
    }

    pub fn is_tombstone(&self, id: RecordId) -> bool {
        self.sent[&id].0.value.is_none()
    }

    /// The offset after the last record that anyone has been told of in a log.
    pub fn known_end(&self, log: Log) -> u64 {
        self.records.range((log, 0)..(log, u64::MAX)).next_back().map_or(0, |((_, offset), _)| offset + 1)
    }

    pub fn record_at(&self, place: Place) -> Option<RecordId> {
        self.records.get(&place).copied()
    }

    pub fn complain(&mut self, fault: String) {
        self.broken.push(fault);
    }

    /// The promises that have been broken so far.
    pub fn verdict(&self) -> Result<(), String> {
        let shown = self.broken[..self.broken.len().min(SHOWN)].join("\n  ");
        let report = || format!("the compacted topic broke {} promises:\n  {shown}", self.broken.len());
        self.broken.is_empty().then_some(()).ok_or_else(report)
    }

    /// A record has one place for ever, and a place one record.
    fn locate(&mut self, id: RecordId, place: Place) {
        let known_place = *self.places.entry((id, matches!(place.0, Log::Range(_)))).or_insert(place);
        let known_id = *self.records.entry(place).or_insert(id);
        if known_place != place {
            self.complain(format!("{id} is at {place:?}, and was at {known_place:?}"));
        } else if known_id != id {
            self.complain(format!("{place:?} has {id}, and had {known_id}"));
        }
    }
}

fn id_of(record: &Record) -> Option<RecordId> {
    let (producer, number) = str::from_utf8(record.headers.first()?.value.as_ref()?).ok()?.split_once(' ')?;
    Some(RecordId { producer: producer.parse().ok()?, number: number.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offsets 0 to 3 have a key's two values, and then another key's value and its tombstone. A reader is given some
    /// of them, each at some offset.
    fn verdict(given: &[(usize, u64)], is_slow: bool, tamper: impl Fn(&mut Record)) -> String {
        let mut diary = Diary::default();
        let mut records = Vec::new();
        for (number, (key, value)) in (0..).zip([("a", Some(1)), ("a", Some(0)), ("b", Some(1)), ("b", None)]) {
            let id = RecordId { producer: 0, number };
            records.push(diary.compose(id, key.into(), value));
            diary.on_acknowledged(id, Some((Log::Range(0), number)));
        }
        records.iter_mut().for_each(tamper);
        let mut scan = Scan::default();
        given.iter().for_each(|&(nth, offset)| diary.on_read(&mut scan, (Log::Range(0), offset), &records[nth]));
        diary.on_end(&scan, &diary.acknowledged.clone(), is_slow);
        diary.verdict().err().unwrap_or_default()
    }

    #[test]
    fn each_broken_promise_is_named() {
        assert_eq!(verdict(&[(0, 0), (1, 1), (2, 2), (3, 3)], false, |_| {}), "");
        assert_eq!(verdict(&[(1, 1)], false, |_| {}), "");
        assert_eq!(verdict(&[(1, 1), (2, 2)], true, |_| {}), "");
        for (given, is_slow, fault) in [
            (&[(3, 3)][..], true, "key a is lost"),
            (&[(0, 0)], true, "key a has record 0"),
            (&[(1, 1), (2, 2)], false, "though it was deleted"),
            (&[(1, 0)], false, "and was at"),
            (&[(1, 1), (1, 1)], false, "came again"),
            (&[(3, 3), (1, 1)], false, "after a later offset"),
        ] {
            assert!(verdict(given, is_slow, |_| {}).contains(fault), "{fault}");
        }
        assert!(verdict(&[(1, 1)], false, |record| record.timestamp += 1).contains("never sent"));
        assert!(verdict(&[(1, 1)], false, |record| record.value = None).contains("never sent"));
    }
}
