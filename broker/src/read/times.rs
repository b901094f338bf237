//! Finds records by their timestamps, which need not rise.
//!
//! Any number of ranges are searched together: one probe of each primary, and then one call to each node that has
//! segments to search and this one lacks.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use rangelog_cluster::Metadata;
use rangelog_peer::{
    HighWatermark, NodeId, RangeId,
    messages::{FindTimesReply, FindTimesRequest, FoundTime, SeekTimeRequest, named},
};
use rangelog_protocol::{
    FormatLevel, Offset, Result,
    batch::{Batch, Records},
};

use super::{
    PATIENCE, ReadPath,
    locate::{Location, locate},
    span::{Fetched, Span},
};
use crate::topics::deleted;

/// Segments that one request searches at once, on one node.
const SEARCHES_AT_ONCE: usize = 64;
const SEARCHES_PER_CALL: usize = 8192;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// A record's offset and its timestamp, if there is such a record.
pub(super) type Hit = Option<(Offset, i64)>;

/// What a search by time found in one range.
#[derive(Clone, Copy, Debug)]
pub struct SinceTime {
    /// The offset and the timestamp of the first record that is not older than the time.
    pub record: Option<(Offset, i64)>,
    /// How far it looked, which is past every record that was acknowledged before the search.
    pub end: Offset,
}

/// The search of one range, a segment at a time.
struct Search {
    range: RangeId,
    time: i64,
    end: HighWatermark,
    /// What lies before this is too old.
    next: Offset,
    outcome: Option<Result<Hit>>,
}

/// One segment to search, for the search with this index.
struct SegmentSearch {
    index: usize,
    span: Span,
    time: i64,
}

impl Search {
    fn new(metadata: &Metadata, range: RangeId, time: i64, end: Result<HighWatermark>) -> Self {
        let begun = metadata.range(range).ok_or_else(deleted).and_then(|range| {
            let too_old = range.sealed.iter().take_while(|sealed| sealed.max_timestamp < time);
            Ok((end?, too_old.last().map_or(range.start, |sealed| sealed.end.max(range.start))))
        });
        let (end, next) = begun.clone().unwrap_or_default();
        Self { range, time, end, next, outcome: begun.err().map(Err) }
    }

    fn next_span(&self, metadata: &Metadata) -> Option<Span> {
        let range = metadata.range(self.range).filter(|_| self.outcome.is_none())?;
        if let Location::Stored(span) = locate(metadata, range, self.end, self.next) { Some(span) } else { None }
    }
}

impl ReadPath {
    /// Searches each of these ranges for its time.
    pub async fn records_since(&self, questions: &[(RangeId, i64)]) -> Vec<Result<SinceTime>> {
        if questions.is_empty() {
            return Vec::new();
        }
        self.across_replacements(|| self.search_ranges(questions), |found| found.iter().any(Result::is_err)).await
    }

    async fn search_ranges(&self, questions: &[(RangeId, i64)]) -> Vec<Result<SinceTime>> {
        let ends = self.ends(questions.iter().map(|&(range, _)| range)).await;
        // The metadata must be fresh, so that it has the segments that the probes named (R8).
        let metadata = match self.fresh_metadata(PATIENCE).await {
            Ok(metadata) => metadata,
            Err(error) => return vec![Err(error); questions.len()],
        };
        let begin = |&(range, time): &(RangeId, i64)| Search::new(&metadata, range, time, ends[&range].clone());
        let mut searches = Vec::from_iter(questions.iter().map(begin));
        self.search(&metadata, &mut searches).await;
        let conclude = |search: Search| {
            let start = metadata.range(search.range).map(|range| range.start).unwrap_or_default();
            Ok(SinceTime { record: search.outcome.unwrap_or(Ok(None))?, end: search.end.commit.max(start) })
        };
        searches.into_iter().map(conclude).collect()
    }

    /// The offset and the timestamp of the first record that has the range's highest timestamp.
    pub async fn newest_record(&self, range: RangeId) -> Result<Option<(Offset, i64)>> {
        let search = || async {
            let end = self.end(range).await?;
            let metadata = self.fresh_metadata(PATIENCE).await?;
            newest(|time| self.search_one(&metadata, range, end, time)).await
        };
        self.across_replacements(search, Result::is_err).await
    }

    async fn search_one(&self, metadata: &Metadata, range: RangeId, end: HighWatermark, time: i64) -> Result<Hit> {
        let mut searches = [Search::new(metadata, range, time, Ok(end))];
        self.search(metadata, &mut searches).await;
        searches[0].outcome.take().unwrap_or(Ok(None))
    }

    /// Runs each search until it has an outcome or no segment is left. It searches a second segment only where
    /// timestamps do not rise with offsets.
    async fn search(&self, metadata: &Metadata, searches: &mut [Search]) {
        let me = self.peers.me();
        let may_delegate = metadata.format_level() >= FormatLevel::TWO;
        loop {
            let mut steps = BTreeMap::<NodeId, Vec<SegmentSearch>>::new();
            for (index, search) in searches.iter_mut().enumerate() {
                let Some(span) = search.next_span(metadata) else { continue };
                let holder = span.sources.iter().copied().find(|&node| !self.cluster.is_silent(node));
                let node = holder.filter(|_| may_delegate && !span.sources.contains(&me)).unwrap_or(me);
                search.next = span.until;
                steps.entry(node).or_default().push(SegmentSearch { index, span, time: search.time });
            }
            if steps.is_empty() {
                return;
            }
            let hits = join_all(steps.iter().map(|(&node, steps)| self.search_on(node, steps))).await;
            for (step, hit) in steps.values().flatten().zip(hits.into_iter().flatten()) {
                searches[step.index].outcome = hit.transpose().map(|hit| hit.map(Some));
            }
        }
    }

    /// Whatever `node` cannot answer is searched from here, in any copy.
    async fn search_on(&self, node: NodeId, steps: &[SegmentSearch]) -> Vec<Result<Hit>> {
        let mut hits = Vec::with_capacity(steps.len());
        for steps in steps.chunks(SEARCHES_PER_CALL) {
            let answers = if node == self.peers.me() { Vec::new() } else { self.ask(node, steps).await };
            let outcomes = stream::iter(0..steps.len()).map(|at| {
                let answer = answers.get(at).filter(|found| found.failure.is_none());
                async move {
                    match answer {
                        Some(found) => Ok(found.offset.map(|offset| (Offset(offset), found.timestamp))),
                        None => self.search_span(&steps[at].span, steps[at].time).await,
                    }
                }
            });
            hits.extend(outcomes.buffered(SEARCHES_AT_ONCE).collect::<Vec<_>>().await);
        }
        hits
    }

    async fn ask(&self, node: NodeId, steps: &[SegmentSearch]) -> Vec<FoundTime> {
        let question = |SegmentSearch { span, time, .. }: &SegmentSearch| SeekTimeRequest {
            segment: Some(span.segment.into()),
            from: span.from.0,
            until: span.until.0,
            timestamp: *time,
            partition: None,
        };
        let request = FindTimesRequest { searches: steps.iter().map(question).collect() };
        self.peers.call(node, &request, CALL_TIMEOUT).await.map(|reply| reply.found).unwrap_or_default()
    }

    /// The other end of [`ReadPath::ask`], which searches this node's own copies.
    pub(super) async fn answer_searches(self: Arc<Self>, request: FindTimesRequest) -> Result<FindTimesReply> {
        let reads = &self;
        let search = move |SeekTimeRequest { segment, from, until, timestamp, .. }| async move {
            let [from, until] = [from, until].map(Offset);
            let span =
                Span { segment: named(segment)?, from, until, sources: Vec::new(), selection: None, stable: None };
            reads.search_span(&span, timestamp).await
        };
        let found = stream::iter(request.searches).map(search).buffered(SEARCHES_AT_ONCE).map(|hit| match hit {
            Ok(Some((offset, timestamp))) => FoundTime { offset: Some(offset.0), timestamp, failure: None },
            Ok(None) => FoundTime::default(),
            Err(error) => FoundTime { failure: Some(error.into()), ..FoundTime::default() },
        });
        Ok(FindTimesReply { found: found.collect().await })
    }

    async fn search_span(&self, span: &Span, time: i64) -> Result<Hit> {
        let Span { segment, mut from, until, ref sources, .. } = *span;
        while let Some(base) = self.replica.seek_time(segment, from, until, time, sources).await? {
            let candidate =
                Span { segment, from: base.max(from), until, sources: sources.clone(), selection: None, stable: None };
            let Fetched { batches, gap_end, .. } = self.fetch(&candidate, 1).await?;
            let work = batches.clone();
            let hit = self.memory.decode(&batches, move || first_since(work, from, time)).await?;
            // Without a hit, the batch's matching records lie before `from`, so the next batch is tried.
            from = gap_end.unwrap_or_else(|| batches[0].end_offset());
            if hit.is_some() || from >= until {
                return Ok(hit);
            }
        }
        Ok(None)
    }
}

/// The first record with the highest timestamp, by a bisection of time: the index answers no other question.
pub(super) async fn newest<F: Future<Output = Result<Hit>>>(first_since: impl Fn(i64) -> F) -> Result<Hit> {
    let mut newest = first_since(0).await?;
    // No record is newer than this.
    let mut ceiling = i64::MAX;
    while let Some((_, floor)) = newest.filter(|&(_, floor)| floor < ceiling) {
        let middle = ceiling - (ceiling - floor) / 2;
        match first_since(middle).await? {
            None => ceiling = middle - 1,
            newer => newest = newer,
        }
    }
    Ok(newest)
}

pub(super) fn first_since(batches: Vec<Batch>, from: Offset, time: i64) -> Result<Hit> {
    for record in Records::new(batches, from) {
        let (offset, record) = record?;
        if record.timestamp >= time {
            return Ok(Some((offset, record.timestamp)));
        }
    }
    Ok(None)
}
