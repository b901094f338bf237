//! Judges what the readers of transactions are given.
//!
//! A transaction whose commit got no answer may have ended either way. The first client to be shown one of its records
//! or its position settles that, and so does the first to be taken past one. All others must then agree.
//!
//! Each key has one producer and one partition, so its committed records are stored in the order of their numbers.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Excluded, Unbounded},
};

use bytes::Bytes;
use rangelog_protocol::batch::Record;
use rangelog_runtime::simulation::EPOCH_MS;

use super::{COMPACTED, PLAIN};

/// Violations shown in a report. One fault tends to cause hundreds.
const SHOWN: usize = 6;

/// A transaction's place among those of all producers, by when they began. It is also the position that it sends.
pub(super) type Serial = usize;
/// A record's transaction, and how many records were composed before it.
type RecordId = (Serial, usize);
/// A topic, and a key in it.
type Lane = (&'static str, Bytes);
pub(super) type Reader = &'static str;

/// One of the successive instances of a producer.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Instance {
    pub producer: usize,
    pub nth: u32,
}

#[derive(Clone, Debug)]
enum Fate {
    /// Its producer has not asked to commit it, and may never.
    Open,
    Unknown,
    /// Each of these two says how that became known.
    Committed(String),
    Aborted(String),
}

struct Transaction {
    by: Instance,
    fate: Fate,
    has_position: bool,
}

#[derive(Default)]
pub(super) struct Diary {
    transactions: Vec<Transaction>,
    /// Each producer's latest instance to have been given an epoch.
    newest: BTreeMap<usize, u32>,
    sent: BTreeMap<Lane, BTreeSet<RecordId>>,
    composed: usize,
    /// The last record that each reader was given in each lane.
    reached: BTreeMap<(Reader, Lane), RecordId>,
    /// Clocks may jump by months, after which idle groups and transactional ids are rightly forgotten.
    pub allows_expiry: bool,
    /// No more is to be written.
    pub is_closing: bool,
    broken: Vec<String>,
}

impl Diary {
    pub fn on_started(&mut self, instance: Instance) {
        self.newest.insert(instance.producer, instance.nth);
    }

    pub fn begin(&mut self, by: Instance) -> Serial {
        self.transactions.push(Transaction { by, fate: Fate::Open, has_position: false });
        self.transactions.len() - 1
    }

    /// Enters a record, whose value names it.
    pub fn compose(&mut self, serial: Serial, topic: &'static str, key: Bytes) -> Record {
        self.composed += 1;
        self.sent.entry((topic, key.clone())).or_default().insert((serial, self.composed));
        let value = Some(format!("{serial} {}", self.composed).into());
        Record { timestamp: EPOCH_MS, key: Some(key), value, headers: Vec::new() }
    }

    pub fn on_position_sent(&mut self, serial: Serial) {
        self.transactions[serial].has_position = true;
    }

    pub fn on_commit_asked(&mut self, serial: Serial) {
        let Transaction { by, fate, .. } = &mut self.transactions[serial];
        if self.newest.get(&by.producer) > Some(&by.nth) && !self.allows_expiry {
            *fate = Fate::Aborted("its producer had been replaced".to_owned());
        } else if matches!(fate, Fate::Open) {
            *fate = Fate::Unknown;
        }
    }

    pub fn on_commit_acknowledged(&mut self, serial: Serial) {
        self.learn(serial, Fate::Committed("its commit was acknowledged".to_owned()));
    }

    pub fn on_read(&mut self, reader: Reader, topic: &'static str, key: Option<Bytes>, value: Option<Bytes>) {
        let lane = (topic, key.unwrap_or_default());
        let was_sent = |id: &RecordId| self.sent.get(&lane).is_some_and(|sent| sent.contains(id));
        let Some(id) = value.as_deref().and_then(id_of).filter(was_sent) else {
            return self.complain(format!("{reader} was given {value:?} in {lane:?}, which was never sent"));
        };
        self.learn(id.0, Fate::Committed(format!("{reader} was given {id:?} in {lane:?}")));
        if topic != COMPACTED {
            let passed = Vec::from_iter(self.unread(reader, &lane).take_while(|&unread| unread < id));
            passed.into_iter().for_each(|passed| self.on_missed(reader, &lane, passed));
        }
        if let Some(last) = self.reached.insert((reader, lane.clone()), id).filter(|&last| last >= id) {
            self.complain(format!("{reader} was given {id:?} in {lane:?} again or out of order, after {last:?}"));
        }
    }

    pub fn on_rewound(&mut self, reader: Reader, topic: &str) {
        self.reached.retain(|(other, lane), _| (*other, lane.0) != (reader, topic));
    }

    /// A reader has come to the end of every topic, and every transaction had ended before it set out.
    pub fn on_end(&mut self, reader: Reader) {
        for lane in Vec::from_iter(self.sent.keys().cloned()) {
            Vec::from_iter(self.unread(reader, &lane)).into_iter().for_each(|id| self.on_missed(reader, &lane, id));
        }
    }

    /// Whether a reader has yet to be given a record that is known to be committed.
    pub fn is_behind(&self, reader: Reader) -> bool {
        self.sent.keys().flat_map(|lane| self.unread(reader, lane)).any(|(serial, _)| self.is_committed(serial))
    }

    /// The latest position of a producer that is known to be committed.
    pub fn position(&self, producer: usize) -> Option<Serial> {
        (0..self.transactions.len()).rfind(|&serial| self.has_position(serial, producer) && self.is_committed(serial))
    }

    /// Judges the answer to a stable fetch that was sent when the producer's position was known to be `floor`.
    pub fn on_position(&mut self, producer: usize, floor: Option<Serial>, given: Option<Serial>) {
        match given {
            None if self.allows_expiry => {}
            _ if given < floor => self.complain(format!("the position was {given:?} after {floor:?} was committed")),
            Some(serial) if !self.has_position(serial, producer) => {
                self.complain(format!("the position of producer {producer} was {serial}, which it never sent"));
            }
            Some(serial) => self.learn(serial, Fate::Committed("its position was fetched".to_owned())),
            None => {}
        }
    }

    /// How many transactions are known to be committed.
    pub fn commits(&self) -> usize {
        self.transactions.iter().filter(|it| it.by.producer != PLAIN && matches!(it.fate, Fate::Committed(_))).count()
    }

    pub fn complain(&mut self, fault: String) {
        tracing::warn!(fault, "a promise is broken");
        self.broken.push(fault);
    }

    /// The promises that have been broken so far.
    pub fn verdict(&self) -> Result<(), String> {
        let shown = self.broken[..self.broken.len().min(SHOWN)].join("\n  ");
        let report = || format!("transactions broke {} promises:\n  {shown}", self.broken.len());
        self.broken.is_empty().then_some(()).ok_or_else(report)
    }

    fn on_missed(&mut self, reader: Reader, lane: &Lane, id: RecordId) {
        self.learn(id.0, Fate::Aborted(format!("{reader} was not given {id:?} in {lane:?}")));
    }

    fn learn(&mut self, serial: Serial, news: Fate) {
        let fault = match (&self.transactions[serial].fate, &news) {
            (Fate::Open, Fate::Committed(how)) => format!("is open or aborted, but {how}"),
            (Fate::Aborted(no), Fate::Committed(yes)) | (Fate::Committed(yes), Fate::Aborted(no)) => {
                format!("is torn or lost: {yes}, but {no}")
            }
            (Fate::Open | Fate::Unknown, _) => return self.transactions[serial].fate = news,
            _ => return,
        };
        self.complain(format!("transaction {serial} of {:?} {fault}", self.transactions[serial].by));
    }

    /// The records of a lane after the last that a reader was given.
    fn unread(&self, reader: Reader, lane: &Lane) -> impl Iterator<Item = RecordId> {
        let after = self.reached.get(&(reader, lane.clone())).copied().map_or(Unbounded, Excluded);
        self.sent[lane].range((after, Unbounded)).copied()
    }

    fn is_committed(&self, serial: Serial) -> bool {
        matches!(self.transactions[serial].fate, Fate::Committed(_))
    }

    fn has_position(&self, serial: Serial, producer: usize) -> bool {
        self.transactions.get(serial).is_some_and(|it| it.has_position && it.by.producer == producer)
    }
}

fn id_of(value: &[u8]) -> Option<RecordId> {
    let (serial, number) = str::from_utf8(value).ok()?.split_once(' ')?;
    Some((serial.parse().ok()?, number.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four transactions each have a position, and a record under two keys. The first is acknowledged, the second is
    /// aborted, the third gets no answer, and the fourth is a zombie's. A reader is given some of the eight records.
    fn verdict(given: &[usize], position: Option<Serial>) -> String {
        let mut diary = Diary::default();
        let mut records = Vec::new();
        for _ in 0..4 {
            let serial = diary.begin(Instance::default());
            records.extend(["a", "b"].map(|key| diary.compose(serial, "topic", key.into())));
            diary.on_position_sent(serial);
        }
        [0, 2].into_iter().for_each(|serial| diary.on_commit_asked(serial));
        diary.on_commit_acknowledged(0);
        diary.on_started(Instance { producer: 0, nth: 1 });
        diary.on_commit_asked(3);
        for Record { key, value, .. } in given.iter().map(|&nth| records[nth].clone()) {
            diary.on_read("a reader", "topic", key, value);
        }
        diary.on_end("a reader");
        diary.on_position(0, diary.position(0), position);
        diary.verdict().err().unwrap_or_default()
    }

    #[test]
    fn a_transaction_that_got_no_answer_may_have_ended_either_way() {
        assert_eq!(verdict(&[0, 1], Some(0)), "");
        assert_eq!(verdict(&[1, 0, 4, 5], Some(2)), "");
    }

    #[test]
    fn each_broken_promise_is_named() {
        for (given, position, fault) in [
            (&[0, 1, 2][..], Some(0), "is open or aborted"),
            (&[0], Some(0), "its commit was acknowledged, but a reader was not given"),
            (&[1, 4, 5], Some(2), "its commit was acknowledged, but a reader was not given"),
            (&[0, 1, 4], Some(2), "transaction 2 of Instance { producer: 0, nth: 0 } is torn"),
            (&[0, 1], Some(2), "its position was fetched, but"),
            (&[0, 1, 4, 5], Some(0), "after Some(2) was committed"),
            (&[0, 1], None, "after Some(0) was committed"),
            (&[0, 1, 6, 7], Some(3), "had been replaced"),
            (&[0, 1, 1], Some(0), "again or out of order"),
            (&[0, 1], Some(9), "never sent"),
        ] {
            assert!(verdict(given, position).contains(fault), "{fault}");
        }
    }
}
