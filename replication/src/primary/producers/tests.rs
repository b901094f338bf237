use bytes::BytesMut;
use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::batch::Record;

use super::{Numbering::*, stored::*, *};
use crate::{Part, primary::sequencer::Sequencer};

/// Two records.
fn batch(producer: i64, epoch: i16, first: i32) -> Batch {
    Batch::of(&[Record::default(), Record::default()], Some(Sequence { producer, epoch, first }))
}

/// Producer 7 has written these batches in epoch 1, each at 100 plus its sequence.
fn table(firsts: impl IntoIterator<Item = i32>, now: Instant) -> ProducerTable {
    let mut table = ProducerTable::default();
    firsts.into_iter().for_each(|first| table.record(&batch(7, 1, first), None, Offset(100 + first as u64), now));
    table
}

fn judge(table: &ProducerTable, batch: Batch, numbering: Numbering) -> Result<Verdict, ErrorKind> {
    table.judge(&Content::Unlabelled(batch), numbering).map_err(|error| error.kind())
}

fn duplicate(offset: u64, records: u32) -> Verdict {
    Verdict::Duplicate(Location::of(None, Offset(offset), records))
}

fn label(kind: LabelKind, partition: u32, offset: u64) -> Option<Label> {
    Some(Label { kind, partition, offset: Offset(offset) })
}

#[test]
fn a_producers_numbers_in_a_partition_go_with_that_partition_through_a_split_and_a_merge() {
    let now = Instant::now();
    let [lower, upper] = KeySpan::ALL.halves().unwrap();
    let mut parent = ProducerTable::default();
    parent.record(&batch(7, 1, 0), label(LabelKind::Whole, 0, 30), Offset(100), now);
    parent.record(&batch(7, 1, 0), label(LabelKind::Whole, 1, 40), Offset(102), now);
    parent.record(&batch(7, 1, 2), label(LabelKind::Whole, 1, 42), Offset(104), now);
    let child = |span| {
        let mut child = ProducerTable::default();
        child.inherit(span, (0, KeySpan::ALL), ProducerTable::decode(&parent.encode(now), now).unwrap());
        child
    };
    let mut merged = ProducerTable::default();
    merged.inherit(KeySpan::ALL, (1, lower), child(lower));
    merged.inherit(KeySpan::ALL, (2, upper), child(upper));
    let merged = ProducerTable::decode(&merged.encode(now), now).unwrap();

    let send = |table: &ProducerTable, partition, first| {
        table.judge(&Content::Whole(partition, batch(7, 1, first)), Consecutive).map_err(|error| error.kind())
    };
    let inherited = |offset| Ok(Verdict::Duplicate(Location { offset: Offset(offset), ..Location::default() }));
    let gap = Err(ErrorKind::OutOfSequence);
    assert_eq!([0, 2, 4].map(|first| send(&merged, 0, first)), [inherited(30), Ok(Verdict::New), gap]);
    assert_eq!([0, 2, 4].map(|first| send(&merged, 1, first)), [inherited(40), inherited(42), Ok(Verdict::New)]);
    assert_eq!(send(&child(lower), 1, 4), Err(ErrorKind::UnknownProducer));
}

#[test]
fn the_parts_of_a_batch_are_one_entry() {
    let now = Instant::now();
    let mut table = ProducerTable::default();
    table.record(&batch(7, 1, 0), label(LabelKind::Part, 0, 30), Offset(100), now);
    table.record(&batch(7, 1, 0), label(LabelKind::LastPart, 1, 40), Offset(102), now);
    let table = ProducerTable::decode(&table.encode(now), now).unwrap();
    let send = |first| {
        let parts =
            [0, 1].map(|partition| Part { partition, offset: None, range_offset: None, batch: batch(7, 1, first) });
        table.judge(&Content::Parted(parts.into()), Consecutive).map_err(|error| error.kind())
    };
    let both = Location { offset: Offset(100), end: Offset(104), is_parted: true };
    assert_eq!([0, 2, 4].map(send), [Ok(Verdict::Duplicate(both)), Err(ErrorKind::OutOfSequence), Ok(Verdict::New)]);
}

#[test]
fn the_last_five_batches_are_duplicates_also_after_storage_and_older_ones_are_refused() {
    let now = Instant::now();
    let table = ProducerTable::decode(&table([0, 2, 4, 6, 8, 10], now).encode(now), now).unwrap();
    for numbering in [Consecutive, Sparse] {
        assert_eq!(judge(&table, batch(7, 1, 2), numbering), Ok(duplicate(102, 2)));
        assert_eq!(judge(&table, batch(7, 1, 0), numbering), Err(ErrorKind::OutOfSequence));
        assert_eq!(judge(&table, batch(7, 1, 12), numbering), Ok(Verdict::New));
    }
}

#[test]
fn a_divided_request_is_a_duplicate_only_with_the_same_keys_and_values_whatever_its_timestamps() {
    let divided = |key: &'static str, value: &'static str, timestamp| {
        let record = Record { key: Some(key.into()), value: Some(value.into()), timestamp, headers: Vec::new() };
        Batch::of([&record], Some(Sequence { producer: 7, epoch: Sequence::DIVIDED_EPOCH, first: 3 }))
    };
    let mut table = ProducerTable::default();
    let now = Instant::now();
    table.record(&divided("a", "b", 1), None, Offset(5), now);
    let table = ProducerTable::decode(&table.encode(now), now).unwrap();
    assert_eq!(judge(&table, divided("a", "b", 2), Sparse), Ok(duplicate(5, 1)));
    for other in [divided("c", "b", 1), divided("a", "c", 1), divided("b", "a", 1)] {
        assert_eq!(judge(&table, other, Sparse), Err(ErrorKind::OutOfSequence));
    }
}

#[test]
fn a_merged_range_knows_which_half_has_a_batch_and_takes_the_rest_once() {
    let now = Instant::now();
    let [lower, upper] = KeySpan::ALL.halves().unwrap();
    let mut merged = ProducerTable::default();
    merged.inherit(KeySpan::ALL, (1, lower), table([0, 2], now));
    merged.inherit(KeySpan::ALL, (2, upper), table([0], now));
    let mut merged = ProducerTable::decode(&merged.encode(now), now).unwrap();
    let piece = |range, span, offset| Piece { range, span, offset: Offset(offset), is_parted: false };
    let both = vec![piece(1, lower, 100), piece(2, upper, 100)];
    assert_eq!(judge(&merged, batch(7, 1, 0), Sparse), Ok(Verdict::Earlier(both)));
    assert_eq!(judge(&merged, batch(7, 1, 2), Sparse), Ok(Verdict::Earlier(vec![piece(1, lower, 102)])));
    assert_eq!(judge(&merged, batch(7, 1, 2), Remainder), Ok(Verdict::New));
    merged.record(&batch(7, 1, 2), None, Offset(0), now);
    assert_eq!(judge(&merged, batch(7, 1, 2), Remainder), Ok(duplicate(0, 2)));

    let mut child = ProducerTable::default();
    child.inherit(upper, (3, KeySpan::ALL), merged);
    assert_eq!(judge(&child, batch(7, 1, 2), Sparse), Ok(Verdict::Earlier(vec![piece(3, KeySpan::ALL, 0)])));
}

#[test]
fn only_sparse_numbering_may_skip() {
    let table = table([0], Instant::now());
    for (skipping, refusal) in [
        (batch(7, 1, 4), ErrorKind::OutOfSequence),
        (batch(7, 2, 4), ErrorKind::OutOfSequence),
        (batch(8, 0, 4), ErrorKind::UnknownProducer),
    ] {
        assert_eq!(judge(&table, skipping.clone(), Consecutive), Err(refusal));
        assert_eq!(judge(&table, skipping, Sparse), Ok(Verdict::New));
    }
}

#[test]
fn sequences_wrap_to_zero() {
    for numbering in [Consecutive, Sparse] {
        assert_eq!(judge(&table([i32::MAX], Instant::now()), batch(7, 1, 1), numbering), Ok(Verdict::New));
    }
}

#[test]
fn a_new_epoch_fences_the_old_and_forgets_its_batches() {
    let now = Instant::now();
    let mut table = table([0, 2], now);
    table.record(&batch(7, 2, 0), None, Offset(500), now);
    assert_eq!(judge(&table, batch(7, 1, 4), Consecutive), Err(ErrorKind::ProducerFenced));
    assert_eq!(judge(&table, batch(7, 2, 2), Consecutive), Ok(Verdict::New));
}

#[test]
fn a_producer_is_remembered_for_a_day_counted_across_storage_and_for_longer_while_there_are_few() {
    const HALF_A_DAY: Duration = Duration::from_secs(12 * 3600);
    let now = Instant::now();
    let mut table = ProducerTable::decode(&table([0], now).encode(now + HALF_A_DAY), now).unwrap();
    (100..163).for_each(|id| table.record(&batch(id, 0, 0), None, Offset(0), now));
    table.expire(now + HALF_A_DAY * 100);
    assert_eq!(judge(&table, batch(7, 1, 2), Consecutive), Ok(Verdict::New));

    table.record(&batch(163, 0, 0), None, Offset(0), now);
    table.expire(now + HALF_A_DAY - Duration::from_secs(1));
    assert_eq!(judge(&table, batch(7, 1, 0), Consecutive), Ok(duplicate(100, 2)));
    table.expire(now + HALF_A_DAY);
    assert_eq!(judge(&table, batch(7, 1, 2), Consecutive), Err(ErrorKind::UnknownProducer));
}

#[test]
fn a_full_table_refuses_newcomers_rather_than_forget_a_producer_that_may_retry() {
    let mut table = ProducerTable::default();
    let now = Instant::now();
    (0..MAX_PRODUCERS as i64).for_each(|id| table.record(&batch(id, 0, 0), None, Offset(0), now));
    table.expire(now + CROWDED_EXPIRY / 2);
    assert_eq!(judge(&table, batch(1 << 40, 0, 0), Consecutive), Err(ErrorKind::Overloaded));
    table.expire(now + CROWDED_EXPIRY);
    assert_eq!(judge(&table, batch(1 << 40, 0, 0), Consecutive), Ok(Verdict::New));
}

#[test]
fn a_crowded_table_forgets_only_those_idle_longest_and_before_it_is_full() {
    let mut table = ProducerTable::default();
    let now = Instant::now();
    (0..30_000).for_each(|id| table.record(&batch(id, 0, 0), None, Offset(0), now + Duration::from_millis(id as u64)));
    table.expire(now + CROWDED_EXPIRY * 2);
    let known = (0..30_000).filter(|&id| judge(&table, batch(id, 0, 2), Consecutive).is_ok());
    assert!(known.eq(30_000 - 28_672..30_000));
}

#[test]
fn idempotency_keys_leave_room_for_producers_and_are_the_first_to_be_forgotten() {
    let now = Instant::now();
    let mut table = table([0], now);
    let request = |id| Batch::of(&[Record::default()], Some(Sequence::of_one_request(id)));
    (1000..)
        .take(MAX_WITH_REQUESTS - 1)
        .for_each(|id| table.record(&request(id), None, Offset(0), now + Duration::from_millis(id as u64)));
    assert_eq!(judge(&table, request(8), Sparse), Err(ErrorKind::Overloaded));
    assert_eq!(judge(&table, request(1000), Sparse), Ok(duplicate(0, 1)));
    assert_eq!(judge(&table, batch(8, 0, 0), Consecutive), Ok(Verdict::New));

    table.expire(now + CROWDED_EXPIRY * 2);
    assert_eq!([1000, 20_000].map(|id| judge(&table, request(id), Sparse)), [Ok(Verdict::New), Ok(duplicate(0, 1))]);
    assert_eq!(judge(&table, batch(7, 1, 0), Consecutive), Ok(duplicate(100, 2)));
}

#[test]
fn only_the_committed_parts_of_the_newest_batch_are_recalled() {
    let now = Instant::now();
    let [lower, _] = KeySpan::ALL.halves().unwrap();
    let mut merged = ProducerTable::default();
    merged.inherit(KeySpan::ALL, (1, lower), table([0, 4], now));
    merged.record(&batch(7, 1, 4), None, Offset(0), now);
    let recalled = |commit| merged.newest(7, Offset(commit), now).map(|newest| (newest.first, newest.parts));
    let [inherited, own] = [Some(1), None].map(|ancestor| BatchPart { ancestor, records: 2 });
    assert_eq!([0, 2].map(recalled), [Some((4, vec![inherited])), Some((4, vec![inherited, own]))]);
}

#[test]
fn no_batch_is_stored_behind_a_table_too_large_to_read_back() {
    let mut merged = ProducerTable::default();
    let now = Instant::now();
    merged.inherit(KeySpan::ALL, (1, KeySpan::ALL), table([0], now));
    assert_eq!(merged.encode(now).len(), 1 + PRODUCER_BYTES + BATCH_BYTES);
    let parts = &mut merged.producers.get_mut(&Key { id: 7, partition: None }).unwrap().batches;
    parts.resize(MAX_STORED_BYTES / BATCH_BYTES + 1, parts[0]);

    let mut sequencer =
        Sequencer::new(SegmentRef { range: RangeId(1), id: SegmentId(1), base: Offset(0) }, None, Some(merged));
    let content = Content::Unlabelled(batch(8, 0, 0));
    let outcomes = [CROWDED_EXPIRY / 2, CROWDED_EXPIRY].map(|idle| {
        sequencer.producers.as_mut().unwrap().expire(now + idle);
        let sequenced = sequencer.sequence(&content, Consecutive, None, &mut BytesMut::new(), now + idle);
        sequenced.map(|(_, verdict)| verdict).map_err(|error| error.kind())
    });
    assert_eq!(outcomes, [Err(ErrorKind::Overloaded), Ok(Verdict::New)]);
}

#[test]
fn a_cut_or_newer_table_is_refused() {
    let now = Instant::now();
    let stored = table([0], now).encode(now);
    assert!((2..stored.len()).all(|len| ProducerTable::decode(&stored[..len], now).is_err()));
    assert!(ProducerTable::decode(&[VERSION + 1], now).is_err());
}

#[test]
fn a_stored_table_keeps_its_bytes_and_any_others_are_refused() {
    let now = Instant::now();
    let [lower, _] = KeySpan::ALL.halves().unwrap();
    let mut merged = ProducerTable::default();
    merged.inherit(KeySpan::ALL, (3, lower), table([0], now));
    merged.record(&batch(7, 1, 2), None, Offset(5), now);
    let stored = merged.encode(now + Duration::from_millis(258));

    let version = "01";
    let producer = "0700000000000000 0100 02010000 02000000";
    let inherited = "00000000 02000000 00000000 6400000000000000 01 03000000 00000000 ffffff7f";
    let own = "02000000 02000000 00000000 0500000000000000 00";
    let hex = String::from_iter(stored.iter().map(|byte| format!("{byte:02x}")));
    assert_eq!(hex, [version, producer, inherited, own].concat().replace(' ', ""));
    assert_eq!(ProducerTable::decode(&stored, now).unwrap().encode(now), stored);
    assert!(ProducerTable::decode(&[&stored[..], &[0]].concat(), now).is_err());
    assert!(ProducerTable::decode(&[&[2], &stored[1..]].concat(), now).is_err());
}

#[test]
fn a_table_of_labelled_batches_keeps_its_bytes() {
    let now = Instant::now();
    for (kind, tail) in [(LabelKind::LastPart, "02"), (LabelKind::Whole, "04 03000000 0900000000000000")] {
        let mut table = ProducerTable::default();
        table.record(&batch(7, 1, 2), label(kind, 3, 9), Offset(5), now);
        let hex = String::from_iter(table.encode(now).iter().map(|byte| format!("{byte:02x}")));
        let head = "01 0700000000000000 0100 00000000 01000000 02000000 02000000 00000000 0500000000000000";
        assert_eq!(hex, [head, tail].concat().replace(' ', ""));
    }
}
