//! The spans of a forwarded batch, on its frontend and on its primary.
//!
//! Both spans name the batch by a checksum of its header, which holds the checksum of its records. So they match with
//! no id on the wire, and either node can be traced without the other.

use rangelog_peer::{NodeId, RangeId};
use rangelog_protocol::{Result, batch::Batch, checksum};
use tracing::{Instrument, Span, debug, debug_span};

const HEAD_BYTES: usize = 64;

pub(super) fn sending(batch: &Batch, range: RangeId, primary: NodeId) -> Span {
    debug_span!("forward", batch = name(batch), range = range.0, %primary)
}

pub(super) fn receiving(batch: &Batch, range: RangeId, frontend: NodeId) -> Span {
    debug_span!("append", batch = name(batch), range = range.0, %frontend)
}

fn name(batch: &Batch) -> u32 {
    checksum(batch.bytes().get(..HEAD_BYTES).unwrap_or(batch.bytes()))
}

/// Runs `work` in `span`, with an event at its start and one at its end.
pub(super) fn within<T>(span: Span, work: impl Future<Output = Result<T>>) -> impl Future<Output = Result<T>> {
    debug!(parent: &span, "began");
    let ended = |outcome: &Result<T>| debug!(error = outcome.as_ref().err().map(tracing::field::display), "ended");
    futures::FutureExt::inspect(work, ended).instrument(span)
}
