//! What clients asked of one topic, and what they were told.
//!
//! Invariant: an operation takes its `began` before its request leaves and its `ended` after its answer arrives, so if
//! one ended before another began, the cluster had finished the first when it heard of the second.

use std::{collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;

/// A place in the order of all that the clients did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment(u64);

/// Names a record. No two produces carry the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecordId {
    /// Who sent it.
    pub producer: u32,
    /// How many records that producer had sent before.
    pub number: u64,
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "record {} of producer {}", self.number, self.producer)
    }
}

/// What a producer was told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    /// The record is stored at this offset.
    Acknowledged(u64),
    /// The record is not stored, and never will be.
    Refused,
    /// The record may be stored or not, or there is no answer yet.
    Unknown,
}

/// What a client did to one range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// Sent a record.
    Produce(RecordId, Outcome),
    /// Read from an offset.
    Read {
        /// The offset asked for.
        from: u64,
        /// Offsets and their records; `None` for bytes that no producer could have made.
        records: Vec<(u64, Option<RecordId>)>,
        /// Whether the answer said that nothing follows.
        at_end: bool,
    },
    /// Was told that the range ends here.
    End(u64),
    /// Was told that this offset is out of range.
    OutOfRange(u64),
    /// Asked to delete what lies below this offset.
    Trim(u64),
    /// Ran out of time for something that must work once the faults are over, and this is what it was last told.
    GaveUp(String),
}

/// An action, with its place in time.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operation {
    /// The number of the range.
    pub range: u32,
    /// Just before the request.
    pub began: Moment,
    /// Just after the answer.
    pub ended: Moment,
    /// What happened.
    pub action: Action,
}

/// A history that many clients add to. Clones share it.
#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Log>>);

#[derive(Default)]
struct Log {
    clock: u64,
    operations: Vec<Operation>,
    acknowledged: usize,
    /// For each range, the offset after its last acknowledged record.
    acknowledged_ends: BTreeMap<u32, u64>,
    trims: BTreeMap<u32, u64>,
    calm: Option<Moment>,
}

impl Log {
    fn tick(&mut self) -> Moment {
        self.clock += 1;
        Moment(self.clock)
    }
}

/// A produce that awaits its answer. If it is dropped, its outcome stays unknown.
pub struct Sent {
    history: History,
    index: usize,
    id: RecordId,
}

impl History {
    /// A moment later than all so far.
    pub fn now(&self) -> Moment {
        self.0.lock().tick()
    }

    /// Notes an operation that has just ended.
    pub fn note(&self, range: u32, began: Moment, action: Action) {
        let mut log = self.0.lock();
        let ended = log.tick();
        if let Action::Trim(start) = action {
            raise(&mut log.trims, range, start);
        }
        log.operations.push(Operation { range, began, ended, action });
    }

    /// Notes that a record is about to be sent.
    pub fn send(&self, range: u32, id: RecordId) -> Sent {
        let mut log = self.0.lock();
        let began = log.tick();
        let action = Action::Produce(id, Outcome::Unknown);
        log.operations.push(Operation { range, began, ended: Moment(u64::MAX), action });
        Sent { history: self.clone(), index: log.operations.len() - 1, id }
    }

    /// Notes that the faults are over: from now on, every range owes progress.
    pub fn declare_calm(&self) {
        let mut log = self.0.lock();
        log.calm = Some(log.tick());
    }

    /// When the faults ended, if they have.
    pub fn calm(&self) -> Option<Moment> {
        self.0.lock().calm
    }

    /// How many records have been acknowledged.
    pub fn acknowledged(&self) -> usize {
        self.0.lock().acknowledged
    }

    /// The offset after the last acknowledged record of a range.
    pub fn acknowledged_end(&self, range: u32) -> u64 {
        self.0.lock().acknowledged_ends.get(&range).copied().unwrap_or(0)
    }

    /// The offset below which a range's records may have been deleted.
    pub fn trimmed(&self, range: u32) -> u64 {
        self.0.lock().trims.get(&range).copied().unwrap_or(0)
    }

    /// Every operation so far.
    pub fn operations(&self) -> Vec<Operation> {
        self.0.lock().operations.clone()
    }
}

impl Sent {
    /// Notes the answer.
    pub fn answered(self, outcome: Outcome) {
        let log = &mut *self.history.0.lock();
        let ended = log.tick();
        let operation = &mut log.operations[self.index];
        operation.ended = ended;
        operation.action = Action::Produce(self.id, outcome);
        if let Outcome::Acknowledged(offset) = outcome {
            log.acknowledged += 1;
            raise(&mut log.acknowledged_ends, operation.range, offset + 1);
        }
    }
}

fn raise(offsets: &mut BTreeMap<u32, u64>, range: u32, to: u64) {
    let offset = offsets.entry(range).or_default();
    *offset = to.max(*offset);
}
