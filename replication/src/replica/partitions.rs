//! Reads and searches one partition of a labelled segment, in whichever copy.

use std::time::Duration;

use bytes::Bytes;
use rangelog_peer::{
    NodeId, SegmentRef,
    messages::{TallyReply, TallyRequest},
};
use rangelog_protocol::{Offset, Result, batch::Batch, elastic::PartitionOffsets};

use super::{Replica, verified};
use crate::{
    frame,
    store::{PartitionSpan, Read},
    tier::Object,
};

impl Replica {
    /// Where the partitions end that have records before `end` in a segment.
    pub async fn tally(&self, segment: SegmentRef, end: Offset, sources: &[NodeId]) -> Result<PartitionOffsets> {
        let local = self.store.tally(segment, end).await.map(|tally| tally.ends);
        let request = TallyRequest { segment: Some(segment.into()), end: end.0 };
        let accept = |reply: TallyReply| reply.failure.clone().map_or(Ok(reply.partition_ends()), |it| Err(it.into()));
        let tallied = self.sources.ask(sources, &request, local, accept).await;
        let tallied = self.or_tiered(segment, tallied, |object| async move { Ok(object.tally(end)) }).await;
        tallied.map_err(|error| error.context(format_args!("cannot find the partitions of segment {}", segment.id)))
    }

    /// As [`Replica::read_patiently`], of a span that has a record. The batches have their offsets in the partition.
    pub async fn read_partition(
        &self,
        span: PartitionSpan,
        max_bytes: usize,
        sources: &[NodeId],
    ) -> Result<(Vec<Batch>, Duration)> {
        let PartitionSpan { segment, partition, from, until } = span;
        let local = self.store.read_partition(span, max_bytes).await;
        let request = Read { segment, from, until, max_bytes, is_patient: true }.request(Some(partition));
        let accept = |reply| verified(reply, |frames| span.is_answered_by(&frames).then_some(frames));
        let fetched = self.sources.ask(sources, &request, local, accept).await;
        let tiered =
            |object: Object| async move { Ok((object.read_partition(span, max_bytes).await?, Duration::ZERO)) };
        let fetched = self.or_tiered(segment, fetched, tiered).await;
        let (frames, pause) = fetched.map_err(|it| it.context(format_args!("cannot read segment {}", segment.id)))?;
        Ok((frame::at_partition_offsets(frames), pause))
    }

    /// The offset in its partition of a span's first batch with a record at or after `timestamp`.
    pub async fn seek_partition_time(
        &self,
        span: PartitionSpan,
        timestamp: i64,
        sources: &[NodeId],
    ) -> Result<Option<Offset>> {
        self.search(span.segment, Some(span.partition), span.from..span.until, timestamp, sources).await
    }
}

impl PartitionSpan {
    /// Whether `bytes` are intact frames, at least one, and all within the span.
    fn is_answered_by(self, bytes: &Bytes) -> bool {
        let is_within = |frame: frame::Frame| {
            let label = frame.label.filter(|label| label.partition == self.partition);
            frame.batch.base_offset() < self.until
                && label.is_some_and(|label| label.offset + frame.batch.span().into() > self.from)
        };
        !bytes.is_empty() && frame::frames(bytes.clone(), self.segment.id).all(|frame| frame.is_ok_and(is_within))
    }
}
