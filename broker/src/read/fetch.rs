//! Brings stored batches into memory, and charges them to the node's budget for readers.
//!
//! A batch's size is known only once it has been read. So a fetch takes its room afterwards, and if there is none it
//! drops what it has read. Fetches under way have their own limit for each source, so a hung peer uses no budget.

use std::time::Duration;

use futures::future::join_all;
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Batch};
use rangelog_replication::frame::end_of;
use rangelog_runtime::Sabotage;

use super::{
    ReadPath,
    memory::{Stage, charged},
    span::{Fetched, Selection, Span},
};
use crate::transactions::{Inquiry, Outcome, has_transactional_records};

/// What a fetch does about the budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Charging {
    /// Only for a reader that holds no batches yet, so that no two readers wait for each other.
    WaitForRoom,
    IfThereIsRoom,
    /// For the node's own reads, which must not wait for clients.
    Free,
}

impl ReadPath {
    /// A gap, or at least one batch and more while they fit `max_bytes`. The caller must hold no other batches.
    pub(super) async fn fetch(&self, span: &Span, max_bytes: usize) -> Result<Fetched> {
        self.fetch_all(&[(span, max_bytes)], Charging::WaitForRoom).await.swap_remove(0)
    }

    /// Fetches the spans concurrently, each within its limit. With `WaitForRoom`, if none has fitted, it waits for one.
    pub(super) async fn fetch_all(&self, spans: &[(&Span, usize)], charging: Charging) -> Vec<Result<Fetched>> {
        let tries = spans.iter().map(|&(span, max_bytes)| self.try_fetch(span, max_bytes, charging));
        let mut outcomes = join_all(tries).await;
        let unfitted =
            |(at, it): (usize, &Result<Fetched>)| Some((at, it.as_ref().ok().filter(|it| it.found_no_room())?.bytes));
        if charging == Charging::WaitForRoom
            && outcomes.iter().flatten().all(|fetched| fetched.batches.is_empty())
            && let Some((index, bytes)) = (0..).zip(&outcomes).find_map(unfitted)
        {
            let grant = self.memory.take(Stage::Fetched, bytes).await;
            let again = Box::pin(self.fetch_uncharged(spans[index].0, bytes)).await;
            outcomes[index] = again.map(|fetched| Fetched { batches: charged(fetched.batches, grant), ..fetched });
        }
        outcomes
    }

    async fn try_fetch(&self, span: &Span, max_bytes: usize, charging: Charging) -> Result<Fetched> {
        let fetched = self.fetch_uncharged(span, max_bytes).await?;
        if charging == Charging::Free || fetched.gap_end.is_some() {
            return Ok(fetched);
        }
        let grant = self.memory.try_take(Stage::Fetched, fetched.bytes);
        Ok(Fetched { batches: grant.map(|grant| charged(fetched.batches, grant)).unwrap_or_default(), ..fetched })
    }

    async fn fetch_uncharged(&self, span: &Span, max_bytes: usize) -> Result<Fetched> {
        let me = self.peers.me();
        let source = if span.sources.contains(&me) { Some(me) } else { span.sources.first().copied() };
        let _room = self.room.take(source, max_bytes).await;
        self.fetches.increment(1);
        let fetched = match span.selection {
            Some(selection) => self.fetch_selection(span, selection, max_bytes).await,
            None => self.fetch_whole(span, max_bytes).await,
        };
        if fetched.is_err() && self.runtime.sabotaged(Sabotage::ReplacedIsGap) && self.is_gone(span).await {
            return Ok(Fetched::gap(span.offsets().end, Duration::ZERO));
        }
        let is_lost_object =
            span.sources.is_empty() && fetched.as_ref().is_err_and(|it| it.kind() == ErrorKind::Damaged);
        if is_lost_object && self.runtime.sabotaged(Sabotage::LostObjectIsGap) {
            return Ok(Fetched::gap(span.offsets().end, Duration::ZERO));
        }
        let fetched = fetched?;
        self.fetched_bytes.increment(fetched.bytes as u64);
        Ok(fetched)
    }

    async fn is_gone(&self, span: &Span) -> bool {
        let metadata = self.cluster.refresh().await.unwrap_or_else(|_| self.cluster.metadata());
        let sealed = metadata.range(span.segment.range).and_then(|range| range.sealed_segment(span.segment.id));
        metadata.is_closed(span.segment) && sealed.is_none()
    }

    async fn fetch_whole(&self, span: &Span, max_bytes: usize) -> Result<Fetched> {
        let is_sabotaged = self.runtime.sabotaged(Sabotage::ServeDeadBytes);
        let serves_dead_bytes = is_sabotaged && self.cluster.metadata().is_closed(span.segment);
        let until = if serves_dead_bytes { Offset(u64::MAX) } else { span.until };
        let (frames, pause) =
            self.replica.read_patiently(span.segment, span.from, until, max_bytes, &span.sources).await?;
        let end = end_of(&frames);
        let frames = frames.into_iter().filter(|frame| !frame.batch.is_filler());
        let placed = frames.map(|frame| (frame.label.map(|label| label.partition), frame.log_offset(), frame.batch));
        self.admit(span, placed.collect(), end, pause).await
    }

    /// At least one of the selected batches, or else how far there are none.
    async fn fetch_selection(&self, span: &Span, selection: Selection, max_bytes: usize) -> Result<Fetched> {
        if let Some(sieve) = selection.sieve {
            return Box::pin(self.fetch_unlabelled(span, selection, sieve, max_bytes)).await;
        }
        let (batches, pause) = self.replica.read_partition(selection.within(span), max_bytes, &span.sources).await?;
        let end = batches.last().expect("a read is never empty").end_offset();
        let placed = batches.into_iter().map(|batch| (Some(selection.partition), batch.base_offset(), batch));
        self.admit(span, placed.collect(), end, pause).await
    }

    /// What a span's reader may have of the batches that were read up to `end`. Each comes with its partition, if it has
    /// one, and its offset there.
    async fn admit(
        &self,
        span: &Span,
        mut placed: Vec<(Option<u32>, Offset, Batch)>,
        mut end: Offset,
        pause: Duration,
    ) -> Result<Fetched> {
        let mut aborted = Vec::new();
        if let Some(stable) = span.stable {
            placed.retain(|(.., batch)| batch.base_offset() < stable);
            end = end.min(stable);
            if placed.iter().any(|(.., batch)| has_transactional_records(batch)) {
                let metadata = self.cluster.metadata();
                let outcomes = Box::pin(self.prober.index.outcomes(&metadata, span.segment, Inquiry::Aborts)).await?;
                let is_aborted =
                    |(partition, offset, batch): &&_| outcomes.of(batch, *partition, *offset) == Outcome::Aborted;
                aborted.extend(placed.iter().filter(is_aborted).map(|(.., batch)| batch.base_offset()));
            }
        }
        let batches = Vec::from_iter(placed.into_iter().map(|(.., batch)| batch));
        Ok(if batches.is_empty() {
            Fetched::gap(end, pause)
        } else {
            Fetched { aborted, ..Fetched::of(batches, pause) }
        })
    }
}
