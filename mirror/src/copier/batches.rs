//! Turns what a source has sent of a partition into what its range is to store (M1).
//!
//! Promise: the batches take up every offset from the range's end on, without a break. Committed records keep theirs,
//! and fillers stand for whatever was aborted or compacted away.

use std::{collections::BTreeSet, ops::Range};

use rangelog_protocol::{
    Offset, Result,
    batch::{Batch, Decision, Record, Records},
    topic::MAX_BATCH_BYTES,
};

use crate::{conflict, source::Fetched};

/// No batch is added to a run that would take it past this size. A fetch asks for half as much.
const RUN_BYTES: usize = 8 << 20;

/// A batch of the source.
pub(super) struct Sent {
    batch: Batch,
    is_aborted: bool,
}

/// What the source has at the offset of a record that was copied before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Comparison {
    Same,
    Different,
    Absent,
}

/// The whole batches of an answer. A producer's are aborted from a listed offset until its next abort marker.
pub(super) fn parse(Fetched { mut records, mut aborted, .. }: Fetched) -> Result<Vec<Sent>> {
    aborted.sort_unstable();
    let mut listed = aborted.into_iter().peekable();
    let mut aborting = BTreeSet::new();
    let mut all = Vec::<Sent>::new();
    while !Batch::is_old_format(&records)
        && let Some(batch) = Batch::split_fetched(&mut records)?
    {
        if all.last().is_some_and(|last| batch.base_offset() < last.batch.end_offset()) {
            return Err(conflict(format!(
                "the source's batch at offset {} overlaps the one before",
                batch.base_offset()
            )));
        }
        while let Some((_, producer)) = listed.next_if(|&(first, _)| first < batch.end_offset()) {
            aborting.insert(producer);
        }
        let producer = batch.sequence().filter(|_| batch.is_transactional()).map(|sequence| sequence.producer);
        if let Some(producer) = producer.filter(|_| batch.decision() == Some(Decision::Abort)) {
            aborting.remove(&producer);
        }
        let is_aborted = !batch.is_marker() && producer.is_some_and(|producer| aborting.contains(&producer));
        all.push(Sent { batch, is_aborted });
    }
    Ok(all)
}

/// What follows a range that ends at `from`: all that was `sent`, or as much as one append can take.
pub(super) fn run(sent: &[Sent], from: Offset) -> Result<Vec<Batch>> {
    let furthest = from + Batch::MAX_SPAN.into();
    let mut batches = Vec::new();
    let mut bytes = 0;
    let mut filled = from;
    let mut reached = from;
    for Sent { batch, is_aborted } in sent.iter().filter(|it| it.batch.end_offset() > from) {
        let size = batch.bytes().len();
        if batch.end_offset() > furthest || bytes > 0 && bytes + size > RUN_BYTES {
            reached = batch.base_offset().clamp(reached, furthest);
            break;
        }
        reached = batch.end_offset();
        let Some(copy) = (!is_aborted).then(|| batch.mirrored_from(from)).transpose()?.flatten() else { continue };
        if copy.bytes().len() > MAX_BATCH_BYTES {
            return Err(conflict(format!(
                "the batch at offset {} is larger than 32 MiB, which no topic takes",
                copy.base_offset()
            )));
        }
        batches.extend((filled < copy.base_offset()).then(|| Batch::filler(filled..copy.base_offset())));
        batches.push(copy);
        bytes += size;
        filled = reached;
    }
    batches.extend(gap(filled..reached));
    Ok(batches)
}

/// Whether the source has removed any record from `from` on, among those that were `sent`.
pub(super) fn has_gaps(sent: &[Sent], mut from: Offset) -> bool {
    let start = from;
    sent.iter()
        .map(|it| &it.batch)
        .filter(|batch| batch.end_offset() > start)
        .any(|batch| std::mem::replace(&mut from, batch.end_offset()) < batch.base_offset() || batch.has_gaps())
}

/// Takes up offsets that have no records, or as many of them as one append can. The range may end there, so the last
/// has a marker: consumers that read until their position is at the end would otherwise wait for ever.
pub(super) fn gap(offsets: Range<Offset>) -> Vec<Batch> {
    if offsets.is_empty() {
        return Vec::new();
    }
    let last = Offset(offsets.end.min(offsets.start + Batch::MAX_SPAN.into()).0 - 1);
    let filler = (offsets.start < last).then(|| Batch::filler(offsets.start..last));
    filler.into_iter().chain([Batch::idle_marker(last)]).collect()
}

/// `None` if what was `sent` does not get as far as `offset`.
pub(super) fn compare(sent: &[Sent], offset: Offset, copied: &Record) -> Result<Option<Comparison>> {
    let Some(Sent { batch, is_aborted }) = sent.iter().find(|it| it.batch.end_offset() > offset) else {
        return Ok(None);
    };
    Ok(Some(match Records::new([batch.clone()], offset).next().transpose()? {
        Some((at, record)) if at == offset && !is_aborted && record == *copied => Comparison::Same,
        Some((at, _)) if at == offset => Comparison::Different,
        _ => Comparison::Absent,
    }))
}

/// Has aborted records pass for committed ones. Only a simulation does.
pub(super) fn sabotage(sent: &mut [Sent]) {
    sent.iter_mut().for_each(|it| it.is_aborted = false);
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::Sequence;

    use super::*;

    fn record(offset: u64) -> Record {
        Record { value: Some(offset.to_string().into()), ..Record::default() }
    }

    fn at(offset: u64, batch: Batch) -> Vec<u8> {
        [&offset.to_be_bytes(), &batch.bytes()[8..]].concat()
    }

    fn records(offsets: Range<u64>, producer: Option<i64>) -> Vec<u8> {
        let sequence = producer.map(|producer| Sequence { producer, epoch: 0, first: 0 });
        let batch = Batch::of(&Vec::from_iter(offsets.clone().map(record)), sequence);
        at(offsets.start, if producer.is_some() { batch.in_transaction() } else { batch })
    }

    fn marker(offset: u64, producer: i64, decision: Decision) -> Vec<u8> {
        at(offset, Batch::marker(producer, 0, decision, 0))
    }

    fn sent(batches: &[Vec<u8>], aborted: &[(u64, i64)]) -> Vec<Sent> {
        let aborted = aborted.iter().map(|&(first, producer)| (Offset(first), producer)).collect();
        parse(Fetched { records: batches.concat().into(), aborted, high_watermark: None }).unwrap()
    }

    /// One sign for each offset: `r` for its own record, `m` for a marker, and `.` for neither.
    fn outline(sent: &[Sent], from: u64) -> String {
        let mut signs = String::new();
        for batch in run(sent, Offset(from)).unwrap() {
            assert!(batch.is_intact() && batch.base_offset().0 == from + signs.len() as u64, "{signs}");
            assert!(batch.is_marker() || batch.sequence().is_none() && !batch.is_transactional());
            let found = Vec::from_iter(batch.records().map(Result::unwrap));
            let sign = |offset| if found.contains(&(Offset(offset), record(offset))) { 'r' } else { '.' };
            signs.extend(
                (batch.base_offset().0..batch.end_offset().0).map(|it| if batch.is_marker() { 'm' } else { sign(it) }),
            );
        }
        signs
    }

    #[test]
    fn only_the_aborted_transaction_of_a_producer_is_left_out() {
        let log = [
            records(0..2, Some(7)),
            marker(2, 7, Decision::Commit),
            records(3..5, Some(7)),
            records(5..6, Some(8)),
            records(6..7, None),
            marker(7, 7, Decision::Abort),
            records(8..9, Some(7)),
        ];
        assert_eq!(outline(&sent(&log, &[(3, 7)]), 0), "rrm..rrmr");
        assert_eq!(outline(&sent(&log[..3], &[(3, 7)]), 0), "rrm.m");
    }

    #[test]
    fn a_batch_is_cut_where_the_range_ends_and_one_that_came_cut_short_is_left_for_later() {
        let mut short = records(9..12, None);
        short.pop();
        let sent = sent(&[records(0..2, None), records(2..5, None), records(7..9, None), short], &[]);
        assert_eq!([outline(&sent, 3), outline(&sent, 6), outline(&sent, 9)], ["rr..rr", ".rr", ""]);
    }

    #[test]
    fn a_gap_that_one_append_cannot_cross_takes_several() {
        let sent = sent(&[records(1 << 32..(1 << 32) + 1, None)], &[]);
        let end = |from| run(&sent, Offset(from)).unwrap().last().unwrap().end_offset().0;
        assert_eq!([end(0), end(end(end(0)))], [Batch::MAX_SPAN.into(), (1 << 32) + 1]);
    }

    #[test]
    fn a_damaged_batch_is_an_error() {
        let mut damaged = records(0..1, None);
        *damaged.last_mut().unwrap() ^= 1;
        assert!(parse(Fetched { records: damaged.into(), ..Fetched::default() }).is_err());
    }

    #[test]
    fn a_copied_record_is_held_against_the_one_at_its_offset() {
        let sent = sent(&[records(2..4, None)], &[]);
        let compared = |offset, value| compare(&sent, Offset(offset), &record(value)).unwrap();
        let expected = [Some(Comparison::Same), Some(Comparison::Different), Some(Comparison::Absent), None];
        assert_eq!([compared(3, 3), compared(3, 9), compared(1, 1), compared(4, 4)], expected);
    }
}
