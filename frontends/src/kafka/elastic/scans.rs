//! Turns a fetch of an elastic topic's partitions into reads of its ranges. Partitions that stand close together in one
//! range share a read, and all move on to where it ends, so a consumer of many partitions reads each record once.

use std::sync::Arc;

use rangelog_broker::{Broker, Found, Wanted};
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{Error, ErrorKind, Offset, RangeId};

use super::{
    current,
    sieve::{Sieve, Slot},
    start,
};
use crate::kafka::{
    code::{Code, Refusal},
    fetch::{Answer, Ask},
};

/// A partition joins a read that begins at most this many records before it.
const NEARBY: u64 = 4096;
/// What all of a fetch's reads may inflate to, beyond their first records.
const INFLATED_BYTES: usize = 8 << 20;

/// The reads for those of a fetch's partitions that are of elastic topics.
pub(in crate::kafka) struct Scans {
    /// One for each such partition, with no batches yet.
    answers: Vec<Result<Answer, Refusal>>,
    scans: Vec<Scan>,
}

struct Scan {
    topic: Arc<Topic>,
    wanted: Wanted,
    sieve: Sieve,
    /// For each slot of the sieve, its place among the answers.
    rows: Vec<usize>,
}

/// Where one partition stands.
struct Stand<'a> {
    topic: &'a Arc<Topic>,
    range: RangeId,
    from: Offset,
    sieve: Sieve,
}

impl Scans {
    pub fn plan(metadata: &Metadata, asks: &[Ask]) -> Self {
        let (mut answers, mut stands) = (Vec::new(), Vec::new());
        for (row, ask) in asks.iter().filter(|ask| ask.partition.range().is_none()).enumerate() {
            answers.push(locate(metadata, ask).map(|(stand, answer)| {
                stands.push((stand, row, ask));
                answer
            }));
        }
        stands.sort_by_key(|(stand, ..)| (stand.range, stand.from));
        let mut scans = Vec::<Scan>::new();
        for (Stand { topic, range, from, sieve }, row, ask) in stands {
            let is_near = |scan: &Scan| scan.wanted.range == range && from <= scan.wanted.from + NEARBY;
            if !scans.last().is_some_and(is_near) {
                scans.push(Scan {
                    topic: topic.clone(),
                    wanted: Wanted { range, from, max_bytes: 0, may_go_quiet: false },
                    sieve,
                    rows: Vec::new(),
                });
            }
            let scan = scans.last_mut().expect("there is one now");
            scan.wanted.max_bytes = scan.wanted.max_bytes.saturating_add(ask.max_bytes);
            scan.sieve.slots.push(Slot { partition: ask.partition.number, from: ask.from, max_bytes: ask.max_bytes });
            scan.rows.push(row);
        }
        Self { answers, scans }
    }

    pub fn wanted(&self) -> impl ExactSizeIterator<Item = Wanted> {
        self.scans.iter().map(|scan| scan.wanted)
    }

    /// An answer for each partition, from what the reads found. `None` if they were planned from ranges that have
    /// changed since, and must be planned again.
    pub async fn show(
        self,
        broker: &Broker,
        found: Vec<Result<Found, Error>>,
        max_bytes: usize,
    ) -> Option<Vec<Result<Answer, Refusal>>> {
        let Self { mut answers, scans } = self;
        let (metadata, limit) = (broker.cluster().metadata(), max_bytes.min(INFLATED_BYTES) / scans.len().max(1));
        let is_outdated =
            |scan: &Scan| metadata.topic_by_id(scan.topic.id).is_some_and(|it| it.lineage != scan.topic.lineage);
        let is_trimmed = |scan: &Scan| metadata.range(scan.wanted.range).is_some_and(|it| it.start > scan.wanted.from);
        let is_in_vain = |(scan, found): (&Scan, &Result<Found, Error>)| {
            found.as_ref().is_err_and(|error| !error.kind().is_transient()) && (is_outdated(scan) || is_trimmed(scan))
        };
        if scans.iter().zip(&found).any(is_in_vain) {
            return None;
        }
        for (Scan { wanted, sieve, rows, .. }, found) in scans.into_iter().zip(found) {
            let shift = sieve.shift;
            let sifted = async {
                let Found { batches, end } = found?;
                let work = batches.clone();
                let parts = broker.decoding_for_reader(&batches, move || sieve.sift(wanted.from, &work, limit)).await?;
                Ok::<_, Error>((parts, (shift + end.0) as i64))
            };
            match sifted.await {
                Ok((parts, end)) => {
                    for (row, batch) in rows.into_iter().zip(parts) {
                        let Ok(answer) = &mut answers[row] else { continue };
                        (answer.batches, answer.end) = (batch.into_iter().collect(), answer.end.max(end));
                    }
                }
                Err(error) => rows.into_iter().for_each(|row| answers[row] = Err(error.clone().into())),
            }
        }
        Some(answers)
    }
}

/// An offset before the start goes on at the start: a quiet partition's position falls behind with nothing lost.
fn locate<'a>(metadata: &'a Metadata, ask: &Ask) -> Result<(Stand<'a>, Answer), Refusal> {
    let (topic, lineage, span) = current(metadata, &ask.partition)?;
    let (partitions, (number, kin, from)) = (topic.settings.elasticity.partitions, lineage.unshift(span, ask.from));
    if !partitions.can_show(kin.span) {
        return Err(Code::PolicyViolation.into());
    }
    let range = metadata.range_of(topic, number).ok_or_else(|| ErrorKind::Unavailable.error("the range is gone"))?;
    let sieve =
        Sieve { partitions, keyless: partitions.of_hash(kin.span.first()), shift: kin.shift, slots: Vec::new() };
    // A client takes its own position for the end only once no range is left to come.
    let newest = lineage.get(lineage.route(span.first())).map_or(0, |active| active.shift);
    let answer =
        Answer { batches: Vec::new(), start: start(metadata, topic, lineage, span), end: newest.max(ask.from) as i64 };
    Ok((Stand { topic, range: range.id, from: from.max(range.start), sieve }, answer))
}
