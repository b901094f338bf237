//! The **transaction index**: tells readers and the cleaner which records of a segment were aborted.
//!
//! Nothing is stored for it alone. A segment's producer table lists the transactions that the segment has aborted and
//! those that are open at its end, and an open one is followed through later segments and ranges to its marker. A table
//! is read only once a transactional batch has been met, and a primary is asked only if its horizon counts an abort.
//!
//! Promise (T5): an outcome is known or is an error, never a guess. Each answer takes its segments from one snapshot,
//! since a replacement forgets the aborts whose records it has removed.

mod outcomes;
mod summaries;

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use rangelog_cluster::{ActiveSegment, Cluster, Metadata, Range, SealedSegment};
use rangelog_peer::{
    HighWatermark, OpenTransaction, Peers, RangeId, SegmentRef,
    messages::{KnownProducer, SegmentTransactionsRequest},
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result};
use rangelog_replication::Primary;
use rangelog_runtime::{Runtime, Sabotage};
use tokio::{sync::Notify, time::sleep};

pub(crate) use self::outcomes::{Outcome, Outcomes, has_transactional_records};
use self::{
    outcomes::Summary,
    summaries::{Covered, Summaries},
};
use crate::{
    horizon::{Horizons, Source, floor},
    sources::predecessor,
    topics::deleted,
};

const ASK_TIMEOUT: Duration = Duration::from_secs(1);
/// For a question that a whole fetch waits for, and that the primary answers by itself.
const QUICK_ASK_TIMEOUT: Duration = Duration::from_millis(300);
/// Each read of a table holds a few MiB.
const TABLES_AT_ONCE: usize = 16;
/// How often a range that was split or merged under an open transaction is looked at. It has no primary to notify us.
const HELD_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct TransactionIndex {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    primary: Primary,
    horizons: Arc<Horizons>,
    summaries: Mutex<Summaries>,
    /// Readers of one segment take the same turn, so its table is read once.
    turns: [tokio::sync::Mutex<()>; TABLES_AT_ONCE],
    /// The sealed ranges whose stable offsets are short of their ends.
    held: Mutex<BTreeSet<RangeId>>,
    has_held: Notify,
}

/// What the caller needs to know of an active segment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Inquiry {
    /// It asks only about batches below a stable offset that this node has heard of, so their transactions have ended.
    Aborts,
    /// Which transactions are open. One that has just ended may be among them.
    Open,
    /// The same, but none is that had ended before the call (R9).
    ConfirmedOpen,
    /// What is open, and every producer.
    Producers,
}

/// An active segment's transactions, as of one commit point.
pub(crate) struct Active {
    pub watermark: HighWatermark,
    pub open: Vec<OpenTransaction>,
    pub producers: Vec<KnownProducer>,
    aborts: Arc<Summary>,
}

impl TransactionIndex {
    pub fn start(
        runtime: &Runtime,
        peers: &Peers,
        cluster: &Cluster,
        primary: &Primary,
        horizons: &Arc<Horizons>,
    ) -> Arc<Self> {
        let index = Arc::new(Self {
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            primary: primary.clone(),
            horizons: horizons.clone(),
            summaries: Mutex::default(),
            turns: Default::default(),
            held: Mutex::default(),
            has_held: Notify::new(),
        });
        runtime.spawn("held ranges", index.clone().follow_held());
        index
    }

    /// The outcomes of a segment's batches.
    pub async fn outcomes(&self, metadata: &Metadata, segment: SegmentRef, inquiry: Inquiry) -> Result<Outcomes> {
        let range = metadata.range(segment.range).ok_or_else(deleted)?;
        if let Some(active) = range.active_segment(segment.id) {
            assert!(inquiry == Inquiry::Aborts, "only readers look at the batches of an active segment");
            return Ok(Outcomes { own: self.summary_of_active(active, inquiry).await?, ..Outcomes::default() });
        }
        let sealed = range.sealed_segment(segment.id).ok_or_else(|| changing("has been replaced"))?;
        let mut outcomes = Outcomes { own: self.summary_of_sealed(metadata, sealed).await?, ..Outcomes::default() };
        // Transactions of one partition go the same way, and share what is asked on it.
        let partitions = BTreeSet::from_iter(outcomes.own.open.keys().map(|writer| writer.partition));
        let mut asked = BTreeMap::new();
        for partition in partitions.into_iter().filter(|_| !self.runtime.sabotaged(Sabotage::MissLaterAbort)) {
            let mut open = Vec::from_iter(outcomes.own.open.values().filter(|it| it.writer.partition == partition));
            for later in segments_after(metadata, range, sealed, partition) {
                let summary = match later {
                    Later::Sealed(sealed) => self.summary_of_sealed(metadata, sealed).await?,
                    Later::Active(active) => match asked.entry(active.segment.id) {
                        Entry::Occupied(known) => Arc::clone(known.get()),
                        Entry::Vacant(unknown) => {
                            unknown.insert(self.summary_of_active(active, inquiry).await?).clone()
                        }
                    },
                };
                open.retain(|open| {
                    let outcome = summary.outcome_of(open);
                    outcomes.later.insert(open.writer, (open.first, outcome));
                    outcome == Outcome::Open
                });
                if open.is_empty() {
                    break;
                }
            }
        }
        Ok(outcomes)
    }

    /// The high watermark of a range that has been split or merged. Its descendants have the markers that it waits for.
    pub async fn settle(&self, metadata: &Metadata, range: &Range) -> Result<HighWatermark> {
        let floor = floor(metadata, range);
        let outcomes = match range.sealed.last().filter(|_| !floor.is_settled) {
            Some(last) => self.outcomes(metadata, last.segment, Inquiry::ConfirmedOpen).await?,
            None => Outcomes::default(),
        };
        let oldest = outcomes.open().map(|open| open.range_first).min();
        let watermark = HighWatermark { stable: oldest.unwrap_or(floor.commit), is_settled: oldest.is_none(), ..floor };
        self.horizons.advance(Source::Local, range.id, watermark);
        if !watermark.is_settled && self.held.lock().insert(range.id) {
            self.has_held.notify_one();
        }
        Ok(watermark)
    }

    /// A range's stable offset as a restore would find it, with only the segments that are tiered.
    pub async fn tiered_stable(&self, metadata: &Metadata, range: &Range) -> Result<Offset> {
        let mut stable = range.tiered_end();
        let Some(last) = range.sealed.before(stable).next() else { return Ok(stable) };
        'open: for open in self.summary_of_sealed(metadata, last).await?.open.values() {
            for later in segments_after(metadata, range, last, open.writer.partition) {
                let Later::Sealed(tiered @ SealedSegment { object: Some(_), .. }) = later else { break };
                if self.summary_of_sealed(metadata, tiered).await?.outcome_of(open) != Outcome::Open {
                    continue 'open;
                }
            }
            stable = stable.min(open.range_first);
        }
        Ok(stable)
    }

    /// Asks the primary of `active`. The horizon has the answer's commit point by the time that this returns.
    pub async fn ask(&self, active: &ActiveSegment, inquiry: Inquiry) -> Result<Active> {
        let id = active.segment.id;
        let known = self.summaries.lock().get(Covered::Aborts(id)).map_or(0, |known| known.aborted.len());
        let request = SegmentTransactionsRequest {
            segment: Some(active.segment.into()),
            known_aborts: known as u32,
            confirm: inquiry == Inquiry::ConfirmedOpen,
            wants_producers: inquiry == Inquiry::Producers,
        };
        let timeout = if inquiry == Inquiry::Open { QUICK_ASK_TIMEOUT } else { ASK_TIMEOUT };
        let reply = self.peers.call(active.primary, &request, timeout).await;
        let reply = reply.map_err(|error| changing(format_args!("cannot be asked ({error})")))?;
        let watermark = HighWatermark::from_wire(id.0, reply.commit, reply.stability);
        self.horizons.advance(Source::Local, active.segment.range, watermark);
        let aborts = self.summaries.lock().extend(id, known, reply.aborted.into_iter().map(Into::into).collect());
        Ok(Active {
            watermark,
            open: reply.open.into_iter().map(Into::into).collect(),
            producers: reply.producers,
            aborts: aborts.ok_or_else(|| changing("has more aborts than this node has room for"))?,
        })
    }

    async fn summary_of_active(&self, active: &ActiveSegment, inquiry: Inquiry) -> Result<Arc<Summary>> {
        if inquiry != Inquiry::Aborts {
            let Active { open, aborts, .. } = self.ask(active, inquiry).await?;
            return Ok(Arc::new(Summary::of(open, aborts.aborted.values().copied())));
        }
        // Whatever told this node that a transaction has ended went through the horizon of its marker's range.
        let horizon = self.horizons.get(active.segment.range).unwrap_or_default();
        if horizon.segment > active.segment.id {
            return Err(changing("has been sealed"));
        }
        let aborts = if horizon.segment == active.segment.id { horizon.aborts as usize } else { 0 };
        let known = self.summaries.lock().get(Covered::Aborts(active.segment.id)).unwrap_or_default();
        if known.aborted.len() >= aborts { Ok(known) } else { Ok(self.ask(active, inquiry).await?.aborts) }
    }

    async fn summary_of_sealed(&self, metadata: &Metadata, sealed: &SealedSegment) -> Result<Arc<Summary>> {
        let covered = Covered::Whole(sealed.segment.id);
        if let Some(summary) = self.summaries.lock().get(covered) {
            return Ok(summary);
        }
        let _turn = self.turns[sealed.segment.id.0 as usize % TABLES_AT_ONCE].lock().await;
        if let Some(summary) = self.summaries.lock().get(covered) {
            return Ok(summary);
        }
        let (open, aborted) = self.primary.read_transactions(&predecessor(metadata, sealed)).await?;
        let summary = Arc::new(Summary::of(open, aborted));
        self.summaries.lock().put(covered, summary.clone());
        Ok(summary)
    }

    async fn follow_held(self: Arc<Self>) {
        loop {
            if self.held.lock().is_empty() {
                self.has_held.notified().await;
            }
            sleep(HELD_INTERVAL).await;
            let metadata = self.cluster.metadata();
            let held = self.held.lock().clone();
            join_all(held.into_iter().map(async |id| {
                let is_over = match metadata.range(id) {
                    Some(range) => self.settle(&metadata, range).await.is_ok_and(|it| it.is_settled),
                    None => true,
                };
                if is_over {
                    self.held.lock().remove(&id);
                }
            }))
            .await;
        }
    }
}

enum Later<'a> {
    Sealed(&'a SealedSegment),
    Active(&'a ActiveSegment),
}

/// The segments that a transaction in `partition` goes on in after `sealed`, in order. The last is active.
fn segments_after<'a>(
    metadata: &'a Metadata,
    range: &'a Range,
    sealed: &'a SealedSegment,
    partition: Option<u32>,
) -> impl Iterator<Item = Later<'a>> + Send {
    let topic = metadata.topic_by_id(range.topic).zip(partition);
    let descendants = topic.into_iter().flat_map(move |(topic, partition)| {
        let kin = topic.lineage.iter().flat_map(|lineage| lineage.iter());
        let heirs = kin.filter(move |(number, kin)| *number > range.number && kin.span.has_partition(partition));
        heirs.filter_map(move |(number, _)| metadata.range_of(topic, number))
    });
    let own = range.sealed.after(move |it| it.end <= sealed.end).map(Later::Sealed);
    let segments_of =
        |range: &'a Arc<Range>| range.sealed.iter().map(Later::Sealed).chain(range.active.iter().map(Later::Active));
    own.chain(range.active.iter().map(Later::Active)).chain(descendants.flat_map(segments_of))
}

fn changing(what: impl std::fmt::Display) -> Error {
    ErrorKind::Unavailable.error(format!("cannot tell which transactions were aborted: a segment {what}"))
}
