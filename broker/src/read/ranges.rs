//! A read of one topic's ranges, as native clients make it.
//!
//! Promise (R9): a read that has room returns every record that was acknowledged before it began, or does not claim to
//! be at the end. A failure is an error, never an empty answer.

use std::{sync::Arc, time::Duration};

use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Error, Offset, Result, batch::Batch, transaction::Isolation};
use rangelog_runtime::Sabotage;
use tokio::time::Instant;

use super::{
    MAX_WAIT, PATIENCE, ReadPath,
    gathering::{Gathering, Policy, Portion},
    log_reader::LogReader,
};
use crate::topics::{deleted, in_range, range_id};

/// What to read.
#[derive(Clone, Debug)]
pub struct ReadRequest {
    /// The topic.
    pub topic: Arc<Topic>,
    /// Range numbers, each with the first offset wanted. Earlier ones have first claim on `max_bytes`.
    pub positions: Vec<(u32, Offset)>,
    /// The reader's [passes](Metadata::passes), if it must not miss a tombstone (C4).
    pub passes: Option<u64>,
    /// Which records are wanted.
    pub isolation: Isolation,
    /// How much to return. One batch is returned even if it is larger.
    pub max_bytes: usize,
    /// How long to wait for a record when there is none.
    pub wait: Duration,
}

/// What was read.
#[derive(Clone, Debug)]
pub struct Read {
    /// The topic, as fresh as any `at_end`. It may have gained ranges.
    pub topic: Arc<Topic>,
    /// One for each position of the request.
    pub ranges: Vec<Result<RangeRead>>,
}

/// What was read of one range.
#[derive(Clone, Debug)]
pub struct RangeRead {
    /// Whole batches, so the first may begin before the position.
    pub batches: Vec<Batch>,
    /// Where to go on.
    pub next: Offset,
    /// No record at or after `next` had been acknowledged when the request arrived, but for those that wait for a transaction.
    pub at_end: bool,
    /// It is at the end only because a transaction is open.
    pub is_held: bool,
}

impl ReadPath {
    /// Reads from any number of a topic's ranges.
    pub async fn read(&self, request: ReadRequest) -> Result<Read> {
        let ReadRequest { mut topic, positions, passes, isolation, max_bytes, wait } = request;
        if positions.iter().any(|&(number, _)| number >= topic.ranges.made()) {
            // The range may have been added through another node a moment ago.
            topic = self.cluster.refresh().await?.topic_by_id(topic.id).ok_or_else(deleted)?.clone();
        }
        let portion = |(number, at)| Ok(Portion::new(self.reader(range_id(&topic, number)?, at, passes), usize::MAX));
        let portions = positions.into_iter().map(portion).collect::<Result<Vec<_>>>()?;
        let wait = wait.min(MAX_WAIT);
        let is_watching = !wait.is_zero();
        let policy = Policy {
            max_bytes,
            isolation,
            wants_records_only: true,
            is_watching,
            is_internal: topic.is_internal(),
            patience: wait.max(PATIENCE),
        };
        let mut gathering = Gathering::new(self, policy);
        gathering.add(portions);
        self.read_until_due(&mut gathering, &topic, wait).await?;
        self.answer(gathering.portions, &topic, is_watching).await
    }

    /// Reads committed records from one range, and does not wait for records.
    pub async fn read_range(
        &self,
        topic: &Arc<Topic>,
        number: u32,
        from: Offset,
        max_bytes: usize,
    ) -> Result<RangeRead> {
        let positions = vec![(number, from)];
        let request = ReadRequest {
            topic: topic.clone(),
            positions,
            passes: None,
            isolation: Isolation::Committed,
            max_bytes,
            wait: Duration::ZERO,
        };
        self.read(request).await?.ranges.swap_remove(0)
    }

    fn reader(&self, range: RangeId, from: Offset, passes: Option<u64>) -> LogReader {
        LogReader::of_range(range, from).with_passes(self.unless_sabotaged(passes))
    }

    pub(super) fn unless_sabotaged(&self, passes: Option<u64>) -> Option<u64> {
        passes.filter(|_| !self.runtime.sabotaged(Sabotage::HideMissedTombstones))
    }

    async fn read_until_due(&self, gathering: &mut Gathering<'_>, topic: &Topic, wait: Duration) -> Result<()> {
        let arrived = Instant::now();
        let mut first_served = None;
        loop {
            let metadata = gathering.serve().await;
            // One unreachable range fails the whole read, or other ranges' records would hide its silence for ever.
            let mut unserved = gathering.portions.iter().filter(|it| it.batches.is_empty()).map(|it| &it.reader);
            if let Some(error) =
                unserved.find_map(|reader| Some(in_range(self.obstacle(&metadata, reader)?, &metadata, reader.range())))
            {
                return Err(error);
            }
            if gathering.room == 0 {
                return Ok(());
            }
            gathering.probe(&metadata);

            let is_probing = gathering.readers().any(LogReader::is_probing);
            let may_recover = |it: &LogReader| it.has_setback() && !gathering.retry.is_in_vain(it.range());
            let deadline = match (gathering.has_records, is_probing) {
                // A hung primary is given no longer than the reconcile cycle would give it.
                (true, true) => *first_served.get_or_insert_with(Instant::now) + self.probe_timeout,
                (true, false) => return Ok(()),
                // A probe has a time limit of its own.
                (false, true) => Instant::now() + PATIENCE,
                _ if gathering.readers().any(LogReader::has_failed) || has_changed(topic, &metadata) => return Ok(()),
                _ if gathering.readers().any(|reader| has_finished_in_gap(reader, &metadata)) => return Ok(()),
                _ if !wait.is_zero() && gathering.readers().any(LogReader::has_setback) => arrived + wait.max(PATIENCE),
                _ if gathering.readers().any(may_recover) => arrived + PATIENCE,
                _ => arrived + wait,
            };
            if Instant::now() >= deadline {
                return Ok(());
            }
            // If retries overlapped, some probe would always be under way, and no failure would be reported.
            gathering.wait(deadline, !is_probing).await;
        }
    }

    async fn answer(&self, portions: Vec<Portion>, topic: &Topic, is_watching: bool) -> Result<Read> {
        let has_records = portions.iter().any(|portion| !portion.batches.is_empty());
        // A client that waits for records will be back and does not need `at_end`, which costs a round trip.
        let is_following = has_records && is_watching;
        let mut vouches = !is_following && portions.iter().any(|portion| portion.reader.is_at_end());
        let mut metadata = self.cluster.metadata();
        if vouches {
            // A primary knows where its range ends, but not whether the topic has gained ranges or been replaced.
            match self.fresh_metadata(if has_records { Duration::ZERO } else { PATIENCE }).await {
                Ok(fresh) => metadata = fresh,
                Err(_) if has_records => vouches = false,
                Err(error) => return Err(error),
            }
        }
        let topic = metadata.topic_by_id(topic.id).ok_or_else(|| deleted().context(&topic.name))?.clone();
        let ranges = portions.into_iter().map(|Portion { reader, batches, .. }| {
            // Records that came before an error are returned, and the next read meets it again. Beside other ranges'
            // records, a range that has had a setback is merely not at its end.
            let is_excused = !batches.is_empty() || (has_records && reader.has_setback());
            match reader.error().filter(|_| !is_excused) {
                Some(error) => Err(self.explained(error, &metadata, &reader)),
                None => {
                    let at_end = vouches && reader.is_at_end();
                    let is_held = at_end && reader.confirmed().is_some_and(|end| reader.next() < end.commit);
                    Ok(RangeRead { batches, next: reader.next(), at_end, is_held })
                }
            }
        });
        Ok(Read { ranges: ranges.collect(), topic })
    }

    /// Names the range in `error`. If this node is cut off from the range's replicas, it reports that cause instead.
    fn explained(&self, error: &Error, metadata: &Metadata, reader: &LogReader) -> Error {
        let active = metadata.range(reader.range()).and_then(|range| range.active.as_ref());
        let cause = active.filter(|_| reader.has_setback()).and_then(|it| self.cluster.cut_off_from(&it.replicas));
        in_range(cause.unwrap_or_else(|| error.clone()), metadata, reader.range())
    }
}

/// Whether a gap has taken the reader to the end of a sealed range. It must not wait, as the children may have records.
fn has_finished_in_gap(reader: &LogReader, metadata: &Metadata) -> bool {
    reader.next() > reader.from() && metadata.range(reader.range()).is_some_and(|range| range.active.is_none())
}

fn has_changed(topic: &Topic, metadata: &Metadata) -> bool {
    metadata.topic_by_id(topic.id).is_none_or(|now| now.ranges.made() != topic.ranges.made())
}
