//! Carries out one replacement: stages it, writes it to this node's store, offers it, and waits for its swap (X2).

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use rangelog_cluster::{Cluster, Holding, Metadata, Purge, Replacement, Rewritten, SealedSegment};
use rangelog_peer::{AbortedTransaction, NodeId, SegmentRef};
use rangelog_protocol::{ErrorKind, Offset, Result, topic::TopicSettings};
use rangelog_replication::{
    Append, Primary, Refusal, Replica, Store,
    frame::{Frame, end_of},
};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::time::{Instant, sleep, timeout};

use super::{
    filter::Filter,
    pieces::Pieces,
    plan::may_join,
    rewriter::{Contents, Rewriter},
};
use crate::{
    probe::Prober,
    sources::{predecessor, sources_of},
    tier,
    topics::deleted,
    transactions::{Inquiry, Outcomes},
};

/// Each piece is a stretch of work for a processor, which a produce may have to wait for.
const READ_BYTES: usize = 128 << 10;
/// The other replicas have this long to fetch an output, and longer by its size at this rate.
const COPY_PATIENCE: Duration = Duration::from_secs(10);
const STORE_PATIENCE: Duration = Duration::from_secs(10);
const SLOWEST_COPY_BYTES_PER_SECOND: u64 = 2 << 20;

/// Reads and replaces sealed segments.
pub(super) struct Replacer {
    pub runtime: Runtime,
    pub cluster: Cluster,
    pub store: Store,
    pub replica: Replica,
    pub primary: Primary,
    pub prober: Arc<Prober>,
    pub read_bytes: metrics::Counter,
    pub written_bytes: metrics::Counter,
    pub replaced: metrics::Counter,
    pub keys: metrics::Gauge,
    pub key_bytes: metrics::Gauge,
}

/// What a replacement is for.
pub(super) enum Purpose {
    /// The segments up to this offset become one.
    Merge { end: Offset },
    /// Records are removed, from as many of the segments that begin before `until` as suit one output.
    Clean { filter: Filter, until: Offset, purge: Option<Purge> },
}

#[derive(PartialEq, Eq)]
enum Swap {
    Done,
    /// An input is tiered, so the output must be too before it takes that one's place (X2).
    NeedsUpload,
}

impl Replacer {
    /// The next frames of a sealed segment. Like a client, it leaves the disk to writes.
    pub async fn read(&self, sealed: &SealedSegment, from: Offset) -> Result<Vec<Frame>> {
        let sources = sources_of(&self.cluster.metadata(), sealed);
        let began = Instant::now();
        let (frames, pause) = loop {
            match self.replica.read_patiently(sealed.segment, from, sealed.end, READ_BYTES, &sources).await {
                // A pass may read for hours, and must not begin again because one answer of the object store was slow.
                Err(error)
                    if sealed.is_released() && error.kind().is_transient() && began.elapsed() < STORE_PATIENCE =>
                {
                    sleep(STORE_PATIENCE / 100).await;
                }
                read => break read?,
            }
        };
        self.read_bytes.increment(frames.iter().map(|frame| frame.encoded_len() as u64).sum());
        if !pause.is_zero() {
            sleep(pause).await;
        }
        Ok(frames)
    }

    /// What became of the transactions in a sealed segment of `metadata`.
    pub async fn outcomes(&self, metadata: &Metadata, sealed: &SealedSegment) -> Result<Outcomes> {
        let has_transactions = metadata.range(sealed.segment.range).is_some_and(|it| metadata.has_transactions(it));
        if !has_transactions || self.runtime.sabotaged(Sabotage::CleanAbortedAsCommitted) {
            return Ok(Outcomes::default());
        }
        self.prober.index.outcomes(metadata, sealed.segment, Inquiry::ConfirmedOpen).await
    }

    /// Replaces `first`, and perhaps segments after it, in a topic that has these `settings`. Returns the offset after
    /// what has been replaced.
    pub async fn replace(&self, first: &SealedSegment, settings: TopicSettings, purpose: Purpose) -> Result<Offset> {
        let metadata = self.cluster.metadata();
        let range = metadata.range(first.segment.range).ok_or_else(deleted)?;
        let staged = self.cluster.stage(first.segment, &metadata.place_replacement(range, first)?).await?;
        let output = staged.output.segment;
        let replacing = async {
            let written = self.write(staged, settings, purpose).await?;
            self.cluster.offer(&written).await?;
            let mut upload = None;
            while self.await_swap(&written).await? == Swap::NeedsUpload {
                // If the object has been refused, so has the output.
                upload.take().map_or(Ok(()), |_| Err(discarded()))?;
                upload = Some(tier::upload(&self.cluster, &self.replica, &written.output).await?);
            }
            Ok(written.output.end)
        };
        let replaced = replacing.await;
        if replaced.is_err() {
            // If this fails too, the replacement is found and discarded at the range's next turn.
            _ = self.cluster.discard(output).await;
        }
        replaced
    }

    async fn write(&self, staged: Replacement, settings: TopicSettings, purpose: Purpose) -> Result<Replacement> {
        let segment = staged.output.segment;
        let metadata = self.cluster.metadata();
        let range = metadata.range(segment.range).ok_or_else(deleted)?;
        // A later change of these settings discards the replacement, but one from before it was staged has not.
        let current = metadata.topic_by_id(range.topic).ok_or_else(deleted)?.settings;
        if (current.cleanup, current.compaction) != (settings.cleanup, settings.compaction) {
            return Err(ErrorKind::Unavailable.error("its topic's settings changed while it was being cleaned"));
        }
        let (filter, until, purge) = match purpose {
            Purpose::Merge { end } => (None, end, None),
            Purpose::Clean { filter, until, purge } => (Some(filter), until, purge),
        };
        let is_merge = filter.is_none();
        let mut rewriter = Box::new(Rewriter::new(segment, settings, range.start, filter));
        rewriter.renumbers = self.runtime.sabotaged(Sabotage::RenumberSurvivors);
        let mut output = Output::new(&self.store, segment);

        let mut inputs = Vec::<&SealedSegment>::new();
        let mut undated = 0;
        let mut aborted = Vec::new();
        for input in
            Vec::from_iter(range.sealed.after(|it| it.end <= segment.base).take_while(|it| it.segment.base < until))
        {
            if !inputs.is_empty() && !is_merge && !may_join(&settings, &inputs, rewriter.bytes(), input) {
                break;
            }
            undated = if rewriter.bytes() == 0 { inputs.len() } else { undated };
            let is_skipped = !inputs.is_empty() && self.runtime.sabotaged(Sabotage::ReplacementSkipsInput);
            let outcomes = self.outcomes(&metadata, input).await?;
            // An abort is remembered for as long as any of its records may be left, here or in earlier segments (C3).
            aborted.extend(outcomes.aborted().filter(|it| is_merge || it.range_first <= segment.base));
            if !is_skipped {
                rewriter = self.rewrite(input, outcomes, rewriter, &mut output).await?;
            }
            inputs.push(input);
        }
        let last = inputs.last().ok_or_else(discarded)?;
        let (frames, contents) = rewriter.finish(last.end, &self.producer_table(&metadata, last, aborted).await?)?;
        output.append(frames, contents.end).await?;
        output.synced().await?;
        self.written_bytes.increment(contents.bytes);
        Ok(self.sabotaged(describe(staged, &inputs, undated, &contents, purge)))
    }

    async fn rewrite(
        &self,
        input: &SealedSegment,
        outcomes: Outcomes,
        mut rewriter: Box<Rewriter>,
        output: &mut Output,
    ) -> Result<Box<Rewriter>> {
        let mut next = input.segment.base;
        while next < input.records_end() {
            self.cluster.metadata().replacement_by(output.segment).ok_or_else(discarded)?;
            let frames = self.read(input, next).await?;
            next = end_of(&frames);
            let outcomes = outcomes.clone();
            let push_all =
                move || frames.iter().try_for_each(|frame| rewriter.push(frame, &outcomes)).map(|()| rewriter);
            rewriter = self.runtime.blocking(push_all).await?;
            if let Some((frames, end)) = rewriter.take(output.pieces.bytes()) {
                output.append(frames, end).await?;
            }
        }
        Ok(rewriter)
    }

    async fn producer_table(
        &self,
        metadata: &Metadata,
        last: &SealedSegment,
        aborted: Vec<AbortedTransaction>,
    ) -> Result<Vec<u8>> {
        let mut table = self.primary.read_table(&predecessor(metadata, last), aborted).await?;
        if self.runtime.sabotaged(Sabotage::ReplacementDropsProducers) {
            // A table of the first version, with no producers.
            table = vec![1];
        }
        Ok(table)
    }

    async fn await_swap(&self, written: &Replacement) -> Result<Swap> {
        let Replacement { output, inputs, .. } = written;
        let patience = COPY_PATIENCE + Duration::from_secs(output.bytes / SLOWEST_COPY_BYTES_PER_SECOND);
        let needs_upload = |metadata: &Metadata| {
            let waiting = metadata.range(output.segment.range).zip(metadata.replacement_by(output.segment));
            waiting.is_some_and(|(range, waiting)| metadata.awaits_upload(range, waiting))
        };
        let is_settled = |metadata: &Arc<Metadata>| {
            let is_unable = |node| metadata.member(node).is_none_or(|member| !member.alive || member.disk_full);
            let waiting = metadata.replacement_by(output.segment);
            needs_upload(metadata) || waiting.is_none_or(|waiting| lacking(&waiting.output).any(is_unable))
        };
        _ = timeout(patience, self.cluster.subscribe().wait_for(is_settled)).await;

        let metadata = self.cluster.metadata();
        if needs_upload(&metadata) {
            return Ok(Swap::NeedsUpload);
        } else if let Some(waiting) = metadata.replacement_by(output.segment) {
            let late = lacking(&waiting.output).filter_map(|node| metadata.member(node));
            let late =
                late.map(|it| format!("node {}{}", it.label, if it.disk_full { " (short of disk)" } else { "" }));
            let late = Vec::from_iter(late).join(", ");
            return Err(ErrorKind::Unavailable.error(format!("its new segment was not fetched by {late}")));
        }
        let range = metadata.range(output.segment.range).ok_or_else(deleted)?;
        range.sealed_segment(output.segment.id).ok_or_else(discarded)?;
        self.replaced.increment(inputs.len() as u64);
        Ok(Swap::Done)
    }

    /// Outside a simulation, this changes nothing.
    fn sabotaged(&self, mut written: Replacement) -> Replacement {
        if self.runtime.sabotaged(Sabotage::SwapWithOneCopy) {
            written.output.holders = written.output.replicas.clone();
        }
        if self.runtime.sabotaged(Sabotage::ReplacementRenewsAge) {
            written.output.stored_at = self.cluster.metadata().clock_ms().unwrap_or_default();
        }
        written
    }
}

/// The replicas that have yet to fetch an output.
fn lacking(output: &SealedSegment) -> impl Iterator<Item = NodeId> {
    output.replicas.iter().copied().filter(|node| !output.holders.contains(node))
}

fn discarded() -> rangelog_protocol::Error {
    ErrorKind::Unavailable.error("its segments or its settings changed while some were being replaced")
}

/// What the metadata is to say of a written output. Its first `undated` inputs have left no record in it.
fn describe(
    mut staged: Replacement,
    inputs: &[&SealedSegment],
    undated: usize,
    contents: &Contents,
    purge: Option<Purge>,
) -> Replacement {
    let dated = || inputs[undated..].iter();
    let first = inputs[0];
    let last = inputs[inputs.len() - 1];
    let holding = |&Holding { partition, first, .. }: &Holding| {
        let end = last.holding(partition).expect("a range's labelled segments have the same partitions").end;
        let survivors = contents.partitions.get(&partition).copied().unwrap_or_default();
        Holding { partition, first, end, records: survivors.count, records_end: survivors.end.max(first) }
    };
    let output = &mut staged.output;
    output.end = contents.end;
    output.bytes = contents.bytes;
    output.max_timestamp = contents.max_timestamp;
    output.stored_at = dated().map(|input| input.stored_at).fold(i64::MIN, i64::max);
    output.holders = vec![staged.writer].into();
    // An unlabelled segment gets a new census.
    output.holdings = first.holdings.as_ref().filter(|_| first.is_labelled).map(|it| it.iter().map(holding).collect());
    output.rewritten = Some(Arc::new(Rewritten {
        records: contents.records.count,
        records_end: contents.records.end,
        first_stored_at: dated().map(|input| input.first_stored_at()).fold(i64::MAX, i64::min),
    }));
    staged.inputs = inputs.iter().map(|input| input.segment.id).collect();
    staged.purge = purge.zip(contents.purged_to).map(|(purge, end)| Purge { end, ..purge });
    staged
}

/// This node's copy of an output. One append is on its way to the disk while the next is being made.
struct Output {
    store: Store,
    segment: SegmentRef,
    end: Offset,
    pieces: Pieces,
    unsynced: Option<BoxFuture<'static, Vec<Result<Offset, Refusal>>>>,
}

impl Output {
    fn new(store: &Store, segment: SegmentRef) -> Self {
        Self { store: store.clone(), segment, end: segment.base, pieces: Pieces::default(), unsynced: None }
    }

    async fn append(&mut self, frames: Bytes, end: Offset) -> Result<()> {
        self.synced().await?;
        self.store.check_room_for(self.segment.range)?;
        let at = std::mem::replace(&mut self.end, end);
        self.unsynced = Some(self.store.append(vec![Append { segment: self.segment, at, frames }]).boxed());
        Ok(())
    }

    async fn synced(&mut self) -> Result<()> {
        let Some(unsynced) = self.unsynced.take() else { return Ok(()) };
        match self.pieces.time(unsynced).await.swap_remove(0) {
            Ok(end) => assert_eq!(end, self.end, "{:?} was written to another end", self.segment),
            Err(Refusal::Failed(error)) => return Err(error),
            Err(Refusal::Fenced | Refusal::EndsAt(_)) => return Err(discarded()),
        }
        Ok(())
    }
}
