//! A segment's transactions as readers may know them: as of the commit point, where the producer table is as of the end.
//!
//! Invariant (T4): a transaction is open until its marker is committed, since a marker that is not may yet be lost. So
//! the stable offset never moves back.

use std::collections::VecDeque;

use rangelog_peer::{AbortedTransaction, HighWatermark, OpenTransaction, SegmentId};
use rangelog_protocol::{Offset, batch::Decision};

use super::producers::Transactions;

/// The transactions whose markers are sequenced and not yet committed, in the order of those.
#[derive(Default)]
pub(super) struct Closing(VecDeque<Marked>);

struct Marked {
    marker: Offset,
    decision: Decision,
    transaction: OpenTransaction,
}

impl Closing {
    pub fn push(&mut self, marker: Offset, decision: Decision, transaction: OpenTransaction) {
        self.0.push_back(Marked { marker, decision, transaction });
    }

    /// Takes in a new commit point, and gives its high watermark.
    pub fn advance(&mut self, table: &Transactions, segment: SegmentId, commit: Offset) -> HighWatermark {
        while self.0.pop_front_if(|marked| marked.marker < commit).is_some() {}
        let oldest = self.open(table).map(|open| open.range_first).min();
        HighWatermark {
            segment,
            commit,
            stable: oldest.map_or(commit, |oldest| oldest.min(commit)),
            is_settled: oldest.is_none(),
            aborts: self.aborted(table).len() as u32,
        }
    }

    pub fn open<'a>(&'a self, table: &'a Transactions) -> impl Iterator<Item = &'a OpenTransaction> {
        table.open().chain(self.0.iter().map(|marked| &marked.transaction))
    }

    pub fn aborted<'a>(&self, table: &'a Transactions) -> &'a [AbortedTransaction] {
        let uncommitted = self.0.iter().filter(|marked| marked.decision == Decision::Abort).count();
        &table.aborted[..table.aborted.len() - uncommitted]
    }
}
