//! Chooses the error for a batch that was refused only because the one before it has just failed.
//!
//! The primary sees a gap in the producer's numbers. Told so, clients take a new epoch and number their batches afresh,
//! which stores twice any that were in doubt. But this gap is theirs to fill, by a retry or, after `MESSAGE_TOO_LARGE`,
//! by the parts of the batch. So they are told to retry. Nothing is stored or refused on the strength of this memory.

use std::collections::VecDeque;

use parking_lot::Mutex;
use rangelog_protocol::batch::{Batch, Sequence};

use super::code::{Code, Refusal};

const GAPS_KEPT: usize = 1024;

/// Where a batch stands in its producer's numbering of a partition.
#[derive(Clone, Copy)]
pub(super) struct Numbered {
    partition: i32,
    sequence: Sequence,
    records: u32,
}

impl Numbered {
    pub fn of(partition: i32, batch: &Batch) -> Option<Self> {
        Some(Self { partition, sequence: batch.sequence()?, records: batch.span() })
    }
}

/// For each of one connection's latest failures, oldest first: the partition, and the sequence that comes after it.
#[derive(Default)]
pub(super) struct Gaps(Mutex<VecDeque<(i32, Sequence)>>);

impl Gaps {
    /// Notes that a batch was refused, and gives what to tell its client.
    pub fn explain(&self, batch: Option<Numbered>, mut refusal: Refusal) -> Refusal {
        let Some(Numbered { partition, sequence, records }) = batch else { return refusal };
        let mut gaps = self.0.lock();
        if matches!(refusal.code, Code::OutOfOrderSequenceNumber | Code::UnknownProducerId) {
            // A failure excuses its successor once, so a client that never fills the gap does learn of it.
            let Some(excuse) = gaps.iter().position(|&gap| gap == (partition, sequence)) else { return refusal };
            gaps.remove(excuse);
            refusal = Code::NotLeaderOrFollower.because("the batch before this one was not stored; send both again");
        }
        let gap = (partition, sequence.after(records));
        gaps.retain(|&other| other != gap);
        if gaps.len() == GAPS_KEPT {
            gaps.pop_front();
        }
        gaps.push_back(gap);
        refusal
    }
}
