//! What became of the transactions that have records in one segment.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::{AbortedTransaction, OpenTransaction, Writer};
use rangelog_protocol::{Offset, batch::Batch};
use rangelog_replication::frame::Frame;

/// What a segment's producer table says, as of the segment's end or of a commit point in it.
#[derive(Clone, Default)]
pub(super) struct Summary {
    pub open: BTreeMap<Writer, OpenTransaction>,
    /// Those whose markers are in the segment, by their first offsets.
    pub aborted: BTreeMap<(Writer, Offset), AbortedTransaction>,
}

impl Summary {
    pub fn of(open: Vec<OpenTransaction>, aborted: impl IntoIterator<Item = AbortedTransaction>) -> Self {
        let mut summary = Self { open: open.into_iter().map(|open| (open.writer, open)).collect(), ..Self::default() };
        summary.add_aborted(aborted);
        summary
    }

    pub fn add_aborted(&mut self, aborted: impl IntoIterator<Item = AbortedTransaction>) {
        self.aborted.extend(aborted.into_iter().map(|it| ((it.writer, it.first), it)));
    }

    pub fn weight(&self) -> usize {
        1 + self.open.len() + self.aborted.len()
    }

    /// What has become of a transaction that was open when the segment began.
    pub fn outcome_of(&self, earlier: &OpenTransaction) -> Outcome {
        if self.aborted.contains_key(&(earlier.writer, earlier.first)) {
            Outcome::Aborted
        } else if self.open.get(&earlier.writer).is_some_and(|open| open.first == earlier.first) {
            Outcome::Open
        } else {
            Outcome::Committed
        }
    }
}

/// Whether a batch's records count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// They do, or they are in no transaction.
    Committed,
    Aborted,
    Open,
}

/// The outcome of every batch of one segment. The default is for a segment without transactions.
#[derive(Clone, Default)]
pub(crate) struct Outcomes {
    pub(super) own: Arc<Summary>,
    /// The transactions that went on past the segment's end, by their writers: where they began, and how they ended.
    pub(super) later: BTreeMap<Writer, (Offset, Outcome)>,
}

impl Outcomes {
    pub fn of_frame(&self, frame: &Frame) -> Outcome {
        self.of(&frame.batch, frame.label.map(|label| label.partition), frame.log_offset())
    }

    /// `offset` is the batch's in its log.
    pub fn of(&self, batch: &Batch, partition: Option<u32>, offset: Offset) -> Outcome {
        let Some(sequence) = batch.sequence().filter(|_| has_transactional_records(batch)) else {
            return Outcome::Committed;
        };
        let writer = Writer { producer: sequence.producer, partition };
        if let Some(&(_, outcome)) = self.later.get(&writer).filter(|(first, _)| *first <= offset) {
            return outcome;
        }
        let nearest = self.own.aborted.range((writer, Offset(0))..=(writer, offset)).next_back();
        if nearest.is_some_and(|(_, aborted)| offset < aborted.marker) { Outcome::Aborted } else { Outcome::Committed }
    }

    /// The transactions whose abort markers are in the segment.
    pub fn aborted(&self) -> impl Iterator<Item = AbortedTransaction> {
        self.own.aborted.values().copied()
    }

    /// The transactions that were open at the segment's end, and still are.
    pub fn open(&self) -> impl Iterator<Item = &OpenTransaction> {
        let is_open = |open: &&OpenTransaction| self.later.get(&open.writer).is_some_and(|it| it.1 == Outcome::Open);
        self.own.open.values().filter(is_open)
    }
}

/// Whether it takes a look at its transaction to know if a batch counts.
pub(crate) fn has_transactional_records(batch: &Batch) -> bool {
    batch.is_transactional() && !batch.is_marker()
}

#[cfg(test)]
impl Outcomes {
    /// A segment that has aborted these offsets of one writer, whose last transaction is still open from `open_from`.
    pub fn with(writer: Writer, aborted: &[std::ops::Range<u64>], open_from: u64) -> Self {
        let mut own = Summary::default();
        own.add_aborted(aborted.iter().map(|offsets| {
            let first = Offset(offsets.start);
            AbortedTransaction { writer, first, marker: Offset(offsets.end), range_first: first }
        }));
        Self { own: Arc::new(own), later: [(writer, (Offset(open_from), Outcome::Open))].into() }
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::{Record, Sequence};

    use super::{Outcome::*, *};

    #[test]
    fn only_a_writers_own_transactional_batches_share_the_outcome_of_its_transaction() {
        let outcomes = Outcomes::with(Writer { producer: 7, partition: Some(1) }, &[2..4, 7..8], 9);
        let batch = |producer| Batch::of([&Record::default()], Some(Sequence { producer, epoch: 0, first: 0 }));
        let own = [1, 2, 3, 5, 7, 9, 50].map(|at| outcomes.of(&batch(7).in_transaction(), Some(1), Offset(at)));
        assert_eq!(own, [Committed, Aborted, Aborted, Committed, Aborted, Open, Open]);
        for (other, partition) in [(batch(7), 1), (batch(8).in_transaction(), 1), (batch(7).in_transaction(), 0)] {
            assert_eq!(outcomes.of(&other, Some(partition), Offset(3)), Committed);
        }
    }
}
