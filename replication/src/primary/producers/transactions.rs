//! The transactions in a producer table: which are open, which the segment has aborted, and which have just ended.
//!
//! Invariants: a batch opens a transaction only if no marker with its number or a higher one has been stored, and a
//! marker closes only its own number (T2). An open transaction is never forgotten (T3).

use std::{collections::BTreeMap, time::Duration};

use rangelog_peer::{
    AbortedTransaction, OpenTransaction, Transaction, Writer,
    messages::{ClosedTransaction, StoredTransactions},
};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Decision},
};
use tokio::time::Instant;

use super::Idleness;
use crate::frame::Label;

/// With the longest ids these take 5 MiB of a stored table, and the aborted and the closed ones 2 MiB more.
const MAX_OPEN: usize = 16_384;
/// A segment rolls once it has aborted this many, since each of its tables lists them all.
const MAX_ABORTED: usize = 16_384;
/// A frontend gives up on a batch long before this. One that was frozen for longer can open a transaction that has
/// ended, which stays open until the primary next checks with the coordinator.
const CLOSED_EXPIRY: Duration = Duration::from_secs(300);
/// With this many markers remembered, the older half is forgotten early. A marker cannot be refused.
const MAX_CLOSED: usize = 65_536;

#[derive(Default)]
pub(in crate::primary) struct Transactions {
    open: BTreeMap<Writer, OpenTransaction>,
    /// Those whose markers are in the current segment, in the order of their markers.
    pub aborted: Vec<AbortedTransaction>,
    closed: BTreeMap<Writer, Closed>,
}

/// A writer's last marker.
#[derive(Clone, Copy)]
struct Closed {
    number: u64,
    epoch: i16,
    idleness: Idleness,
}

/// What a batch does to its writer's transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::primary) enum Effect {
    /// It has records, in a transaction or outside any.
    Adds,
    Ends,
    /// It is a marker that has been stored before.
    EndedBefore,
}

impl Transactions {
    pub fn open(&self) -> impl Iterator<Item = &OpenTransaction> {
        self.open.values()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.aborted.is_empty() && self.closed.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.aborted.len() >= MAX_ABORTED
    }

    /// The epoch of a writer's last marker.
    pub fn marked_epoch(&self, writer: Writer) -> Option<i16> {
        self.closed.get(&writer).map(|closed| closed.epoch)
    }

    /// Decides what `batch` would do in `partition`, if it came with the coordinator's word for `transaction`.
    pub fn judge(&self, batch: &Batch, partition: Option<u32>, transaction: Option<&Transaction>) -> Result<Effect> {
        if batch.is_transactional() != transaction.is_some() {
            return Err(ErrorKind::InvalidArgument.error("a batch is transactional if and only if it is enlisted"));
        }
        let Some(writer) = self.writer_of(batch, partition) else { return Ok(Effect::Adds) };
        let open = self.open.get(&writer).map(|open| open.transaction.number);
        let Some(&Transaction { number, .. }) = transaction else {
            let why = "the producer has a transaction open here, and the batch is not part of it";
            return open.map_or(Ok(Effect::Adds), |_| Err(ErrorKind::InvalidTransactionState.error(why)));
        };
        let has_ended = open > Some(number) || self.closed.get(&writer).is_some_and(|closed| closed.number >= number);
        match open {
            _ if has_ended && batch.is_marker() => Ok(Effect::EndedBefore),
            // The coordinator that vouched for it may have been out of date, so the producer is to ask again.
            _ if has_ended => Err(ErrorKind::Conflict.error("the batch's transaction has ended")),
            Some(open) if open < number => {
                Err(ErrorKind::Unavailable.error("an earlier transaction of the producer has yet to be closed here"))
            }
            _ if batch.is_marker() => Ok(Effect::Ends),
            None if self.open.len() >= MAX_OPEN => {
                Err(ErrorKind::Overloaded.error(format!("the range has {MAX_OPEN} open transactions")))
            }
            _ => Ok(Effect::Adds),
        }
    }

    /// Whether `batch` adds records to a transaction that is open, and so needs no tag.
    pub fn continues(&self, batch: &Batch, label: Option<Label>) -> bool {
        let writer = self.writer_of(batch, label.map(|label| label.partition));
        !batch.is_marker() && writer.is_some_and(|writer| self.open.contains_key(&writer))
    }

    /// Notes a frame at `offset` of the range that is tagged with `transaction`. Gives what it has closed.
    pub fn record(
        &mut self,
        batch: &Batch,
        label: Option<Label>,
        offset: Offset,
        transaction: &Transaction,
        now: Instant,
    ) -> Option<OpenTransaction> {
        let writer = self.writer_of(batch, label.map(|label| label.partition))?;
        let epoch = batch.sequence()?.epoch;
        let log_offset = label.map_or(offset, |label| label.offset);
        let Some(decision) = batch.decision() else {
            let transaction = transaction.clone();
            let open = OpenTransaction { transaction, writer, epoch, first: log_offset, range_first: offset };
            self.open.insert(writer, open);
            return None;
        };
        if self.closed.len() >= MAX_CLOSED {
            self.forget_older_half(now);
        }
        let idleness = Idleness { measured: now, idle: Duration::ZERO };
        self.closed.insert(writer, Closed { number: transaction.number, epoch, idleness });
        let open = self.open.remove(&writer)?;
        if decision == Decision::Abort {
            let OpenTransaction { first, range_first, .. } = open;
            self.aborted.push(AbortedTransaction { writer, first, marker: log_offset, range_first });
        }
        Some(open)
    }

    /// A range that is narrower than a partition has no labels. It takes only the markers of what it has inherited, and
    /// that is all of one partition.
    fn writer_of(&self, batch: &Batch, partition: Option<u32>) -> Option<Writer> {
        let producer = batch.sequence()?.producer;
        let named = Writer { producer, partition };
        let last = Writer { producer, partition: partition.or(Some(u32::MAX)) };
        Some(self.open.range(named..=last).next().map_or(named, |(&writer, _)| writer))
    }

    /// Takes in what an ancestor knows of the partitions that `came_from_it`.
    pub fn inherit(&mut self, ancestor: Self, came_from_it: impl Fn(u32) -> bool) {
        let is_inherited = |writer: &Writer| writer.partition.is_some_and(&came_from_it);
        self.closed.extend(ancestor.closed.into_iter().filter(|(writer, _)| is_inherited(writer)));
        let open = ancestor.open.into_iter().filter(|(writer, _)| is_inherited(writer));
        self.open.extend(open.map(|(writer, open)| (writer, OpenTransaction { range_first: Offset(0), ..open })));
    }

    pub fn expire(&mut self, now: Instant) {
        self.closed.retain(|_, closed| closed.idleness.at(now) < CLOSED_EXPIRY);
    }

    fn forget_older_half(&mut self, now: Instant) {
        let mut by_age = Vec::from_iter(self.closed.iter().map(|(&writer, closed)| (closed.idleness.at(now), writer)));
        by_age.sort_unstable();
        by_age[MAX_CLOSED / 2..].iter().for_each(|(_, writer)| _ = self.closed.remove(writer));
    }

    /// For a sabotage.
    pub fn forget_closed(&mut self) {
        self.closed.clear();
    }

    pub(super) fn to_stored(&self, now: Instant) -> StoredTransactions {
        let closed = |(writer, closed): (&Writer, &Closed)| ClosedTransaction {
            producer: writer.producer,
            partition: writer.partition,
            epoch: closed.epoch.into(),
            number: closed.number,
            idle_ms: closed.idleness.at(now).as_millis().try_into().unwrap_or(u32::MAX),
        };
        StoredTransactions {
            open: self.open.values().map(Into::into).collect(),
            aborted: self.aborted.iter().map(Into::into).collect(),
            closed: self.closed.iter().map(closed).collect(),
        }
    }

    pub(super) fn from_stored(StoredTransactions { open, aborted, closed }: StoredTransactions, now: Instant) -> Self {
        let load = |ClosedTransaction { producer, partition, epoch, number, idle_ms }| {
            let idleness = Idleness { measured: now, idle: Duration::from_millis(idle_ms.into()) };
            (Writer { producer, partition }, Closed { number, epoch: epoch as i16, idleness })
        };
        Self {
            open: open.into_iter().map(OpenTransaction::from).map(|open| (open.writer, open)).collect(),
            aborted: aborted.into_iter().map(Into::into).collect(),
            closed: closed.into_iter().map(load).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::{Record, Sequence};

    use super::{super::ProducerTable, *};
    use crate::frame::LabelKind;

    const PRODUCER: i64 = 7;

    fn records() -> Batch {
        Batch::of([&Record::default()], Some(Sequence { producer: PRODUCER, epoch: 0, first: 0 })).in_transaction()
    }

    fn marker(decision: Decision) -> Batch {
        Batch::marker(PRODUCER, 0, decision, 0)
    }

    /// Stores `batch` of transaction `number` at `offset`, unless it is refused or repeats a marker.
    fn store(
        table: &mut Transactions,
        batch: &Batch,
        partition: Option<u32>,
        number: u64,
        offset: u64,
    ) -> Result<Effect, ErrorKind> {
        let transaction = Transaction { id: "bank".into(), number, began_ms: 1 };
        let effect = table.judge(batch, partition, Some(&transaction)).map_err(|error| error.kind())?;
        let label = partition.map(|partition| Label { kind: LabelKind::Whole, partition, offset: Offset(offset) });
        if effect != Effect::EndedBefore && !table.continues(batch, label) {
            table.record(batch, label, Offset(offset), &transaction, Instant::now());
        }
        Ok(effect)
    }

    fn firsts(table: &Transactions) -> Vec<(Option<u32>, u64)> {
        table.open().map(|open| (open.writer.partition, open.first.0)).collect()
    }

    #[test]
    fn a_late_batch_opens_nothing_and_a_late_marker_closes_nothing() {
        let mut table = Transactions::default();
        assert_eq!(store(&mut table, &marker(Decision::Abort), None, 1, 0), Ok(Effect::Ends));
        assert_eq!(store(&mut table, &records(), None, 1, 1), Err(ErrorKind::Conflict));
        assert_eq!(store(&mut table, &records(), None, 2, 1), Ok(Effect::Adds));
        assert_eq!(store(&mut table, &records(), None, 2, 2), Ok(Effect::Adds));
        table.expire(Instant::now() + CLOSED_EXPIRY);
        assert_eq!(store(&mut table, &marker(Decision::Abort), None, 1, 3), Ok(Effect::EndedBefore));
        assert_eq!(store(&mut table, &marker(Decision::Commit), None, 3, 3), Err(ErrorKind::Unavailable));
        assert_eq!((firsts(&table), table.aborted.len()), (vec![(None, 1)], 0));
    }

    #[test]
    fn a_batch_outside_its_producers_open_transaction_is_refused() {
        let mut table = Transactions::default();
        store(&mut table, &records(), None, 1, 0).unwrap();
        let plain = Batch::of([&Record::default()], records().sequence());
        assert_eq!(table.judge(&plain, None, None).unwrap_err().kind(), ErrorKind::InvalidTransactionState);
    }

    #[test]
    fn only_so_many_markers_are_remembered_and_the_latest_are() {
        let mut table = Transactions::default();
        let transaction = Transaction { id: "bank".into(), number: 1, began_ms: 1 };
        let began = Instant::now();
        for producer in 0..=MAX_CLOSED as i64 {
            let marker = Batch::marker(producer, 0, Decision::Commit, 0);
            table.record(&marker, None, Offset(0), &transaction, began + Duration::from_micros(producer as u64));
        }
        let remembered = table.closed.keys().map(|writer| writer.producer as usize);
        assert!(remembered.eq(MAX_CLOSED / 2..=MAX_CLOSED));
    }

    #[test]
    fn a_range_narrower_than_a_partition_ends_what_it_has_inherited() {
        let mut parent = Transactions::default();
        store(&mut parent, &records(), Some(0), 1, 10).unwrap();
        let mut child = Transactions::default();
        child.inherit(parent, |partition| partition == 0);
        assert_eq!(store(&mut child, &marker(Decision::Abort), None, 1, 0), Ok(Effect::Ends));
        assert_eq!((firsts(&child), child.aborted[0].first), (vec![], Offset(10)));
    }

    #[test]
    fn a_table_with_transactions_has_these_bytes() {
        let now = Instant::now();
        let mut table = ProducerTable::default();
        store(&mut table.transactions, &records(), None, 1, 4).unwrap();
        store(&mut table.transactions, &marker(Decision::Abort), None, 1, 5).unwrap();
        store(&mut table.transactions, &records(), None, 2, 6).unwrap();
        let open = b"\x0a\x12\x0a\x0a\x0a\x04bank\x10\x02\x18\x01\x10\x07\x28\x06\x30\x06";
        let aborted = b"\x12\x08\x08\x07\x18\x04\x20\x05\x28\x04";
        let closed = b"\x1a\x04\x08\x07\x20\x01";
        let stored = [&[2, 36, 0, 0, 0][..], open, aborted, closed].concat();
        assert_eq!(table.encode(now), stored);
        assert_eq!(ProducerTable::decode(&stored, now).unwrap().encode(now), stored);
    }
}
