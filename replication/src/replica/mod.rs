//! This node as one replica among several: it answers for its copies, and reads any segment from wherever it is.
//!
//! Promise: a read returns verified frames or an error, never less than it was asked for in silence. Damage to one
//! copy costs the reader nothing while another is good.

mod handlers;
mod partitions;
mod sources;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rangelog_peer::{
    NodeId, Peers, SegmentRef,
    messages::{FetchReply, FetchRequest, LastTableRequest, SeekTimeRequest, SoughtReply},
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result};
use rangelog_runtime::Runtime;

pub use self::partitions::PartitionSpan;
use self::sources::Sources;
use crate::{
    frame,
    frame::Frame,
    store::{Cursor, Need, Run, Store},
};

/// How much of a copy is fetched at a time.
const COPY_BYTES: usize = 512 << 10;

/// Reads segments from any replica, and completes this node's copies from the others. Clones share it.
#[derive(Clone)]
pub struct Replica {
    store: Store,
    sources: Arc<Sources>,
}

/// How far [`Replica::complete`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// Everything below the end is verified and synced.
    Done,
    /// This many bytes were fetched or verified, and there may be more to do.
    Advanced(usize),
}

/// One read, of whichever copy.
#[derive(Clone, Copy)]
struct Asked {
    segment: SegmentRef,
    from: Offset,
    until: Offset,
    max_bytes: usize,
    is_patient: bool,
}

impl Asked {
    async fn read(self, store: &Store) -> Result<(Run, Duration)> {
        let Self { segment, from, until, max_bytes, is_patient } = self;
        if is_patient {
            store.read_patiently(segment, from, until, max_bytes).await
        } else {
            Ok((store.read_run(segment, from, until, max_bytes).await?, Duration::ZERO))
        }
    }
}

impl Replica {
    /// The size of this node's copy of a segment.
    pub fn stored_bytes(&self, segment: SegmentRef) -> u64 {
        self.store.size_of(segment)
    }

    /// Starts to answer other nodes' calls to fence, copy and fetch.
    pub fn start(_runtime: &Runtime, peers: &Peers, store: &Store) -> Self {
        let replica = Self { store: store.clone(), sources: Arc::new(Sources::new(peers)) };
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
        self.read_as(Asked { segment, from, until, max_bytes, is_patient: false }, sources)
            .await
            .map(|(frames, _)| frames)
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
        self.read_as(Asked { segment, from, until, max_bytes, is_patient: true }, sources).await
    }

    async fn read_as(&self, asked: Asked, sources: &[NodeId]) -> Result<(Vec<Frame>, Duration)> {
        let (run, pause) = match asked.read(&self.store).await {
            Ok(read) => read,
            Err(local) => self.fetch(asked, sources, local).await?,
        };
        Ok((run.frames, pause))
    }

    /// The base offset of the last frame below `end` that carries a producer table.
    pub async fn last_table(&self, segment: SegmentRef, end: Offset, sources: &[NodeId]) -> Result<Offset> {
        let local = match self.store.last_table(segment, end).await {
            Err(error) => error,
            found => return found,
        };
        let request = LastTableRequest { segment: Some(segment.into()), end: end.0 };
        let accept = |reply| sought(reply)?.ok_or_else(|| ErrorKind::Internal.error("its answer names no offset"));
        let found = self.sources.ask(sources, &request, local, accept).await;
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
        let local = match self.store.seek_time(segment, from, until, timestamp).await {
            Err(error) => error,
            found => return found,
        };
        let request =
            SeekTimeRequest { segment: Some(segment.into()), from: from.0, until: until.0, timestamp, partition: None };
        let found = self.sources.ask(sources, &request, local, sought).await;
        found.map_err(|error| error.context(format_args!("cannot search segment {} by time", segment.id)))
    }

    /// Takes one bounded step towards a local copy that is whole below `end`, fetching from `sources` what is missing
    /// or damaged. The copy must be fenced or sealed. It is safe to stop at any point, and to run several at once.
    pub async fn complete(&self, segment: SegmentRef, end: Offset, sources: &[NodeId]) -> Result<Completion> {
        match self.store.need(segment, end).await? {
            Need::Nothing => Ok(Completion::Done),
            Need::Time(verified) => Ok(Completion::Advanced(verified)),
            Need::Frames(at) => {
                let local = ErrorKind::Unavailable.error("this node lacks it");
                let asked = Asked { segment, from: at.offset, until: end, max_bytes: COPY_BYTES, is_patient: false };
                let (run, _) = self.fetch(asked, sources, local).await?;
                self.store.supply(segment, at, &run.bytes).await?;
                Ok(Completion::Advanced(run.bytes.len()))
            }
        }
    }

    async fn fetch(&self, asked: Asked, sources: &[NodeId], local: Error) -> Result<(Run, Duration)> {
        let Asked { segment, from, until, max_bytes, is_patient } = asked;
        let max_bytes = max_bytes as u64;
        let request = FetchRequest {
            segment: Some(segment.into()),
            from: from.0,
            until: until.0,
            max_bytes,
            is_patient,
            partition: None,
        };
        let accept = |reply: FetchReply| match reply.failure {
            Some(failure) => Err(failure.into()),
            None => answering(segment, from, until, &reply.frames)
                .map(|run| (run, Duration::from_micros(reply.pause_micros.into())))
                .ok_or_else(|| ErrorKind::Unavailable.error("it sent other bytes than those asked for")),
        };
        let fetched = self.sources.ask(sources, &request, local, accept).await;
        fetched.map_err(|error| error.context(format_args!("cannot read offset {from} of segment {}", segment.id)))
    }
}

/// The frames in `bytes`, if they are intact and are an answer to a read of `from..until`.
fn answering(segment: SegmentRef, from: Offset, until: Offset, bytes: &Bytes) -> Option<Run> {
    let first = frame::frames(bytes.clone(), segment.id).next()?.ok()?.batch;
    let run = Run::whole(segment, Cursor { position: 0, offset: first.base_offset() }, bytes)?.below(until);
    ((first.base_offset()..first.end_offset()).contains(&from) && !run.frames.is_empty()).then_some(run)
}

fn sought(reply: SoughtReply) -> Result<Option<Offset>> {
    reply.failure.map_or(Ok(reply.offset.map(Offset)), |failure| Err(failure.into()))
}
