//! This node as one replica among several: it answers for its copies, and reads any segment from wherever it is.
//!
//! Promise: a read returns verified frames or an error, never less than it was asked for in silence. Damage to one
//! copy costs the reader nothing while another is good. It asks this node, then the others, and then the object store.

mod handlers;
mod partitions;
mod sources;
#[cfg(test)]
mod tests;

use std::{ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use rangelog_peer::{
    NodeId, Peers, SegmentRef,
    messages::{FetchReply, FetchRequest, LastTableRequest, SeekTimeRequest, SoughtReply},
};
use rangelog_protocol::{ErrorKind, Offset, Result};

use self::sources::Sources;
use crate::{
    frame::{self, Frame},
    store::{Boundary, Need, PartitionSpan, Read, Slice, Store},
    tier::{Object, Tier},
};

/// How much of a copy is fetched at a time.
const COPY_BYTES: usize = 512 << 10;

/// Reads segments from any replica, and completes this node's copies from the others. Clones share it.
#[derive(Clone)]
pub struct Replica {
    store: Store,
    sources: Arc<Sources>,
    pub(crate) tier: Tier,
}

/// How far [`Replica::complete`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// Everything below the end is verified and synced.
    Done,
    /// This many bytes were fetched or verified, and there may be more to do.
    Advanced(usize),
}

impl Read {
    fn request(self, partition: Option<u32>) -> FetchRequest {
        let Self { segment, from: Offset(from), until: Offset(until), max_bytes, is_patient } = self;
        FetchRequest { segment: Some(segment.into()), from, until, max_bytes: max_bytes as u64, is_patient, partition }
    }
}

impl Replica {
    /// The size of this node's copy of a segment.
    pub fn stored_bytes(&self, segment: SegmentRef) -> u64 {
        self.store.size_of(segment)
    }

    /// Starts to answer other nodes' calls to fence, copy and fetch.
    pub fn start(peers: &Peers, store: &Store, tier: Tier) -> Self {
        let replica = Self { store: store.clone(), sources: Arc::new(Sources::new(peers)), tier };
        handlers::register(peers, &replica);
        replica
    }

    /// As [`Store::read`]: from the local copy if it has good bytes, else from `sources` in order.
    ///
    /// It fails with `Damaged` only once every source has said that it has no good copy.
    pub async fn read(
        &self,
        segment: SegmentRef,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        sources: &[NodeId],
    ) -> Result<Vec<Frame>> {
        Ok(self.read_as(Read { segment, from, until, max_bytes, is_patient: false }, sources).await?.0)
    }

    /// As [`Replica::read`], for a client, which is to pause for the time given so that the disk is left to writes.
    pub async fn read_patiently(
        &self,
        segment: SegmentRef,
        from: Offset,
        until: Offset,
        max_bytes: usize,
        sources: &[NodeId],
    ) -> Result<(Vec<Frame>, Duration)> {
        self.read_as(Read { segment, from, until, max_bytes, is_patient: true }, sources).await
    }

    async fn read_as(&self, read: Read, sources: &[NodeId]) -> Result<(Vec<Frame>, Duration)> {
        let tiered = |object: Object| async move { Ok((object.read(read).await?, Duration::ZERO)) };
        let (slice, pause) = self.or_tiered(read.segment, self.read_from_nodes(read, sources).await, tiered).await?;
        Ok((slice.frames, pause))
    }

    pub(crate) async fn read_from_nodes(&self, read: Read, sources: &[NodeId]) -> Result<(Slice, Duration)> {
        self.fetch(read, sources, self.store.read_as(read).await).await
    }

    /// What the nodes have answered or, if they have failed and the segment is tiered, what `ask` gets from its object.
    async fn or_tiered<T, F: Future<Output = Result<T>>>(
        &self,
        segment: SegmentRef,
        from_nodes: Result<T>,
        ask: impl FnOnce(Object) -> F,
    ) -> Result<T> {
        let of_nodes = match from_nodes {
            Err(error) if error.kind() != ErrorKind::InvalidArgument => error,
            decided => return decided,
        };
        let Some(tiered) = self.tier.find(segment) else { return Err(of_nodes) };
        // While a node that has a copy is out of reach, damage to the object is not the last word.
        let is_last_word = tiered.is_released || of_nodes.kind() == ErrorKind::Damaged;
        let from_object = Box::pin(async { ask(self.tier.open(tiered).await?).await }).await;
        from_object.map_err(|error| if is_last_word { error } else { of_nodes })
    }

    /// The base offset of the last frame below `end` that carries a producer table.
    pub async fn last_table(&self, segment: SegmentRef, end: Offset, sources: &[NodeId]) -> Result<Offset> {
        let local = self.store.last_table(segment, end).await;
        let request = LastTableRequest { segment: Some(segment.into()), end: end.0 };
        let accept = |reply| sought(reply)?.ok_or_else(|| ErrorKind::Internal.error("its answer names no offset"));
        let found = self.sources.ask(sources, &request, local, accept).await;
        let found = self.or_tiered(segment, found, |object| async move { object.last_table(end) }).await;
        found.map_err(|error| error.context(format_args!("cannot find the producer table of segment {}", segment.id)))
    }

    /// The base offset of the first batch in `from..until` with a record at or after `timestamp`.
    pub async fn seek_time(
        &self,
        segment: SegmentRef,
        from: Offset,
        until: Offset,
        timestamp: i64,
        sources: &[NodeId],
    ) -> Result<Option<Offset>> {
        self.search(segment, None, from..until, timestamp, sources).await
    }

    async fn search(
        &self,
        segment: SegmentRef,
        partition: Option<u32>,
        within: Range<Offset>,
        timestamp: i64,
        sources: &[NodeId],
    ) -> Result<Option<Offset>> {
        let Range { start: Offset(from), end: Offset(until) } = within;
        let request = SeekTimeRequest { segment: Some(segment.into()), from, until, timestamp, partition };
        let local = search_locally(&self.store, segment, &request).await;
        let found = self.sources.ask(sources, &request, local, sought).await;
        let tiered = |object: Object| async move {
            let Range { start: from, end: until } = within;
            match partition.map(|partition| PartitionSpan { segment, partition, from, until }) {
                Some(span) => Ok(object.seek_partition_time(span, timestamp)),
                None => object.seek_time(from, until, timestamp).await,
            }
        };
        let found = self.or_tiered(segment, found, tiered).await;
        found.map_err(|error| error.context(format_args!("cannot search segment {} by time", segment.id)))
    }

    /// Takes one bounded step towards a local copy that is whole below `end`, fetching from `sources` what is missing
    /// or damaged. The copy must be fenced or sealed. It is safe to stop at any point, and to run several at once.
    pub async fn complete(&self, segment: SegmentRef, end: Offset, sources: &[NodeId]) -> Result<Completion> {
        self.complete_by(COPY_BYTES, segment, end, sources).await
    }

    /// As [`Replica::complete`], in steps of about `max_bytes`.
    pub async fn complete_by(
        &self,
        max_bytes: usize,
        segment: SegmentRef,
        end: Offset,
        sources: &[NodeId],
    ) -> Result<Completion> {
        match self.store.need(segment, end).await? {
            Need::Nothing => Ok(Completion::Done),
            Need::AnotherStep(verified) => Ok(Completion::Advanced(verified)),
            Need::Frames(at) => {
                let local = Err(ErrorKind::Unavailable.error("this node lacks it"));
                let read = Read { segment, from: at.offset, until: end, max_bytes, is_patient: false };
                let (slice, _) = self.fetch(read, sources, local).await?;
                self.store.supply(segment, at, &slice.bytes).await?;
                Ok(Completion::Advanced(slice.bytes.len()))
            }
        }
    }

    async fn fetch(
        &self,
        read: Read,
        sources: &[NodeId],
        local: Result<(Slice, Duration)>,
    ) -> Result<(Slice, Duration)> {
        let Read { segment, from, until, .. } = read;
        let accept = |reply| verified(reply, |frames| answering(segment, from, until, &frames));
        let fetched = self.sources.ask(sources, &read.request(None), local, accept).await;
        fetched.map_err(|error| error.context(format_args!("cannot read offset {from} of segment {}", segment.id)))
    }
}

async fn search_locally(store: &Store, segment: SegmentRef, request: &SeekTimeRequest) -> Result<Option<Offset>> {
    let [from, until] = [request.from, request.until].map(Offset);
    match request.partition.map(|partition| PartitionSpan { segment, partition, from, until }) {
        Some(span) => store.seek_partition_time(span, request.timestamp).await,
        None => store.seek_time(segment, from, until, request.timestamp).await,
    }
}

/// What `verify` makes of the frames that a peer has sent, and the pause that the peer asks for.
fn verified<T>(reply: FetchReply, verify: impl FnOnce(Bytes) -> Option<T>) -> Result<(T, Duration)> {
    reply.failure.map_or(Ok(()), Err)?;
    let mismatch = || ErrorKind::Unavailable.error("it sent other bytes than those asked for");
    Ok((verify(reply.frames).ok_or_else(mismatch)?, Duration::from_micros(reply.pause_micros.into())))
}

/// The frames in `bytes`, if they are intact and are an answer to a read of `from..until`.
fn answering(segment: SegmentRef, from: Offset, until: Offset, bytes: &Bytes) -> Option<Slice> {
    let first = frame::frames(bytes.clone(), segment.id).next()?.ok()?.batch;
    let slice = Slice::whole(segment, Boundary { position: 0, offset: first.base_offset() }, bytes)?.below(until);
    ((first.base_offset()..first.end_offset()).contains(&from) && !slice.frames.is_empty()).then_some(slice)
}

fn sought(reply: SoughtReply) -> Result<Option<Offset>> {
    reply.failure.map_or(Ok(reply.offset.map(Offset)), |failure| Err(failure.into()))
}
