//! A read of [logs](Log) of any topics, with a limit for each and a least amount to wait for: what Kafka's Fetch asks.
//!
//! Promise (R9): a log comes back with no records and its end at the reader's position only after a probe sent after
//! the request arrived. One whose end cannot be confirmed fails alone, and delays the others by [`GRACE`] at most.
//! Nothing is said of a range that is [`Quiet`] and stays so.

use std::time::Duration;

use futures::future::OptionFuture;
use rangelog_peer::RangeId;
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Batch, transaction::Isolation};
use tokio::time::Instant;

use super::{
    MAX_WAIT, PATIENCE, ReadPath,
    gathering::{Gathering, Policy, Portion},
    log_reader::LogReader,
    quiet::Quiet,
};
use crate::Log;

/// How long an answer that is otherwise due waits for the ranges that are in doubt.
const GRACE: Duration = Duration::from_millis(500);

/// What to gather.
pub struct Gather<'a> {
    /// Earlier ones have first claim on `max_bytes`.
    pub logs: &'a [Wanted],
    /// More ranges that are wanted, which cost nothing unless they change.
    pub quiet: Option<&'a mut Quiet>,
    /// Which records are wanted. Aborted ones are returned either way, and a reader of committed ones is told which.
    pub isolation: Isolation,
    /// How much is worth an answer before `wait` is over.
    pub min_bytes: usize,
    /// How much to return. The first batch is returned whatever its size.
    pub max_bytes: usize,
    /// How long to wait for `min_bytes`.
    pub wait: Duration,
}

/// One log of a [`Gather`].
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    /// The log.
    pub log: Log,
    /// The first offset wanted.
    pub from: Offset,
    /// How much of this log to return.
    pub max_bytes: usize,
}

/// What was gathered.
#[derive(Debug)]
pub struct Gathered {
    /// One for each log of the request.
    pub logs: Vec<Result<Found>>,
    /// The quiet ranges that changed meanwhile.
    pub woken: Vec<(RangeId, Result<Found>)>,
    /// The first log that has records, and was left no room for any.
    pub passed_over: Option<Log>,
}

/// What was gathered of one log.
#[derive(Clone, Debug)]
pub struct Found {
    /// Whole batches, so the first may begin before the position.
    pub batches: Vec<Batch>,
    /// How far the log is known to be committed: never before the position, or the end of the batches.
    pub end: Offset,
    /// Its stable offset, as far as that is known. It is never past `end`.
    pub stable: Offset,
    /// The base offsets of the batches that were aborted, in order, if only committed records are wanted.
    pub aborted: Vec<Offset>,
}

impl ReadPath {
    /// Reads from any number of logs.
    pub async fn gather(&self, request: Gather<'_>) -> Gathered {
        let Gather { logs, mut quiet, isolation, min_bytes, max_bytes, wait } = request;
        let metadata = self.cluster.metadata();
        let is_watching = (min_bytes > 0 && !wait.is_zero()) || quiet.is_some();
        let policy = Policy {
            max_bytes,
            isolation,
            wants_records_only: false,
            is_watching,
            is_internal: false,
            patience: MAX_WAIT + PATIENCE,
        };
        let mut gathering = Gathering::new(self, policy);
        gathering.add(logs.iter().map(|&Wanted { log, from, max_bytes }| {
            let mut reader = LogReader::new(log, from, &metadata);
            if log.is_partition() {
                reader.cross_gap(self.unlabelled.past_gap(log, from));
            }
            Portion::new(reader, max_bytes)
        }));
        if let Some(quiet) = &mut quiet {
            gathering.readers().for_each(|reader| quiet.remove(reader.range()));
        }
        self.gather_until_due(&mut gathering, quiet.as_deref_mut(), min_bytes, wait.min(MAX_WAIT)).await;

        // The quiet ranges take over their watches before those of the gathering are dropped.
        let mut portions = std::mem::take(&mut gathering.portions);
        if let Some(quiet) = quiet {
            portions.iter().filter(|it| is_in_doubt(it)).for_each(|it| quiet.on_unconfirmed(it.reader.range()));
            portions.iter().for_each(|portion| quiet.add_if_caught_up(portion));
        }
        let passed_over = portions.iter().find(|it| is_passed_over(it)).map(|portion| portion.reader.log());
        let woken = portions.drain(logs.len()..).map(|portion| (portion.reader.range(), found(portion))).collect();
        Gathered { logs: portions.into_iter().map(found).collect(), woken, passed_over }
    }

    async fn gather_until_due(
        &self,
        gathering: &mut Gathering<'_>,
        mut quiet: Option<&mut Quiet>,
        min_bytes: usize,
        wait: Duration,
    ) {
        let arrived = Instant::now();
        let mut due = arrived + wait;
        loop {
            gathering.add(quiet.as_deref_mut().map(Quiet::take_changed).unwrap_or_default());
            let metadata = gathering.serve().await;
            if gathering.room == 0 {
                gathering.close_unserved(&metadata);
            }
            gathering.probe(&metadata);

            let now = Instant::now();
            if has_enough(gathering, min_bytes) {
                due = due.min(now);
            }
            let has_records = gathering.has_records;
            let deadline = match gathering.portions.iter().filter(|it| is_in_doubt(it)).count() {
                0 => due,
                // If every log is in doubt and there are no records, waiting through a failover beats reporting it.
                all if all == gathering.portions.len() && !has_records => (due + GRACE).max(arrived + PATIENCE),
                _ => due + GRACE,
            };
            if now >= deadline {
                return;
            }
            tokio::select! {
                biased;
                () = gathering.wait(deadline, true) => {}
                Some(()) = OptionFuture::from(quiet.as_deref().map(Quiet::changed)) => {}
                // To wait for more would be to hold memory that others need.
                () = self.memory.shortage(), if has_records && now < due => due = now,
            }
        }
    }
}

/// Whether to answer now: `min_bytes` are there, nothing more would fit, or a log has an error that will not pass.
fn has_enough(Gathering { portions, room, .. }: &Gathering, min_bytes: usize) -> bool {
    // As in Kafka, a log counts for what is there to be read, up to its limit.
    let counted = |it: &Portion| if it.is_full { it.bytes.max(it.max_bytes) } else { it.bytes };
    *room == 0
        || portions.iter().all(|portion| portion.is_full)
        || portions.iter().any(|portion| portion.reader.has_failed())
        || portions.iter().map(counted).sum::<usize>() >= min_bytes
}

/// Whether records that were acknowledged before the request, and that there is room for, may be missing.
fn is_in_doubt(portion: &Portion) -> bool {
    !portion.is_full && portion.reader.is_in_doubt()
}

fn is_passed_over(Portion { reader, batches, is_full, .. }: &Portion) -> bool {
    *is_full && batches.is_empty() && reader.had_more()
}

/// Records that came before an error are returned, and the next read meets the error again.
fn found(Portion { reader, batches, aborted, .. }: Portion) -> Result<Found> {
    let end = reader.known_end();
    let from = reader.from();
    let (end, stable) = match reader.error() {
        _ if !batches.is_empty() => (end, reader.known_stable()),
        Some(error) => return Err(error.clone()),
        // A reader that has only a gap ahead is at the end, and no batch will ever take it further (V1).
        None if reader.is_at_end() => (if reader.next() == end { from } else { end }, reader.known_stable().min(from)),
        None if reader.had_more() => (end, reader.known_stable()),
        None => {
            return Err(ErrorKind::Unavailable.error("cannot tell where the range ends: its primary has not answered"));
        }
    };
    Ok(Found { batches, end, stable: stable.min(end), aborted })
}
