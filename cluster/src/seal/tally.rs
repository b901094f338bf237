//! The step of a seal that only a labelled segment needs: finding where its partitions end.
//!
//! A batch for several partitions is stored in parts, and a copy may end among them. Those parts were never committed,
//! since the commit point passes them all at once, so the segment is sealed before the first. A batch is thus stored
//! whole or not at all (E1).

use std::time::Duration;

use rangelog_peer::{
    SegmentRef,
    messages::{TallyReply, TallyRequest},
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, elastic::PartitionOffsets};
use rangelog_runtime::Sabotage;

use super::{call_while_up, decide::Verdict};
use crate::context::Context;

/// A node that has just started may have to read the segment to rebuild its index.
const TALLY_TIMEOUT: Duration = Duration::from_secs(60);

/// Moves the verdict's end back to that of a whole batch, and gives the ends of the partitions that have records.
pub(super) async fn tally(context: &Context, segment: SegmentRef, verdict: &mut Verdict) -> Result<PartitionOffsets> {
    while verdict.end > segment.base {
        let reply = ask_holders(context, segment, verdict).await?;
        match reply.torn_from.filter(|_| !context.runtime.sabotaged(Sabotage::SealTornBatch)) {
            Some(whole) if whole.offset >= verdict.end.0 => {
                return Err(ErrorKind::Internal.error("a holder says that a torn batch begins at or past its end"));
            }
            Some(whole) => {
                verdict.end = Offset(whole.offset);
                verdict.bytes = whole.bytes;
            }
            None => return Ok(reply.partition_ends()),
        }
    }
    Ok(PartitionOffsets::default())
}

async fn ask_holders(context: &Context, segment: SegmentRef, verdict: &Verdict) -> Result<TallyReply> {
    let mut failure = ErrorKind::Unavailable.error("no node holds it");
    for &holder in &verdict.holders {
        let request = TallyRequest { segment: Some(segment.into()), end: verdict.end.0 };
        let reply = call_while_up(context, holder, request, TALLY_TIMEOUT).await;
        match reply.and_then(|mut reply| reply.failure.take().map_or(Ok(reply), |it| Err(Error::from(it)))) {
            Ok(reply) => return Ok(reply),
            Err(error) => failure = error.context(context.metadata().name_of(holder)),
        }
    }
    Err(failure)
}
