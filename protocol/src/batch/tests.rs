use bytes::BufMut;
use proptest::{collection::vec, option, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;
use crate::checksum;

const SEQUENCE: Sequence = Sequence { producer: 7, epoch: 1, first: 40 };

fn text(value: &str, timestamp: i64) -> Record {
    Record { timestamp, value: Some(value.repeat(100).into()), ..Record::default() }
}

fn compressed(records: &[Record], compression: Compression) -> Batch {
    let mut builder = BatchBuilder::with_capacity(0);
    records.iter().for_each(|record| builder.push(record));
    builder.finish_compressed(Some(SEQUENCE), compression)
}

fn decoded(batch: &Batch) -> Result<Vec<Record>> {
    batch.records().map(|record| Ok(record?.1)).collect()
}

/// The batch as a faulty producer would send it: changed, with a length and a checksum that match.
fn tampered(batch: &Batch, change: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut bytes = batch.0.to_vec();
    change(&mut bytes);
    let len = bytes.len() - at::LEADER_EPOCH;
    let crc = checksum(&bytes[at::ATTRIBUTES..]);
    (&mut bytes[at::LENGTH..]).put_u32(len as u32);
    (&mut bytes[at::CRC..]).put_u32(crc);
    bytes.into()
}

#[test]
fn a_header_that_is_untrue_or_unsupported_is_refused_by_name() {
    let batch = Batch::of(&[text("a", 20), text("b", 10)], Some(SEQUENCE));
    for (index, byte, fault) in [
        (at::ATTRIBUTES + 1, 0x10, "transactional"),
        (at::ATTRIBUTES + 1, 0x30, "control batch"),
        (at::ATTRIBUTES + 1, 0x08, "broker's time"),
        (at::ATTRIBUTES + 1, 0x40, "attributes"),
        (at::ATTRIBUTES + 1, 0x05, "codec 5"),
        (at::PRODUCER_EPOCH, 0xff, "negative epoch or sequence"),
        (at::BASE_SEQUENCE, 0xff, "negative epoch or sequence"),
        (at::MAX_TIMESTAMP + 7, 10, "max timestamp"),
        (at::MAX_TIMESTAMP + 7, 30, "max timestamp"),
        (at::LAST_OFFSET_DELTA + 3, 2, "does not count"),
        (at::RECORD_COUNT + 3, 1, "does not count"),
        (HEADER_LEN + 4, 2, "not consecutive"),
        (at::MAGIC, 1, "magic"),
    ] {
        let error = Batch::validate(tampered(&batch, |bytes| bytes[index] = byte)).unwrap_err();
        assert!(error.kind() == ErrorKind::CorruptBatch && error.message().contains(fault), "{fault}: {error}");
    }
}

#[test]
fn only_a_restored_batch_may_have_gaps_and_only_between_its_records() {
    let verdicts = |deltas: &[u32], span| {
        let mut builder = BatchBuilder::with_capacity(0);
        deltas.iter().for_each(|&delta| builder.push_at(delta, &Record::default()));
        let bytes = builder.finish_spanning(Offset(0), span, Compression::None, None).0;
        [Batch::validate(bytes.clone()).is_ok(), Batch::validate_restored(bytes).is_ok()]
    };
    assert_eq!(verdicts(&[0, 1, 2], 3), [true, true]);
    assert_eq!(verdicts(&[0, 5, 9], 10), [false, true]);
    for (deltas, span) in [(&[1, 2][..], 3), (&[0, 2], 4), (&[0, 2], 2), (&[0, 2, 2], 3), (&[0, 3, 2], 3)] {
        assert_eq!(verdicts(deltas, span), [false, false], "{deltas:?} of {span}");
    }
    assert!(Batch::validate_restored(Batch::filler(Offset(0)..Offset(5)).0).is_err());
}

#[test]
fn a_record_with_too_many_headers_is_refused() {
    let with = |count| Batch::of(&[Record { headers: vec![Header::default(); count], ..Record::default() }], None).0;
    assert!(Batch::validate(with(MAX_HEADERS)).is_ok());
    assert!(Batch::validate(with(MAX_HEADERS + 1)).is_err());
}

#[test]
fn every_codec_shrinks_a_batch_and_stops_inflating_at_the_limit() {
    let records = [text("repetitive", 1)];
    let plain_len = Batch::of(&records, None).0.len() - HEADER_LEN;
    for (codec, _) in &Compression::ALL[1..] {
        let batch = compressed(&records, *codec);
        assert!(batch.compression() == Ok(*codec) && batch.0.len() < plain_len, "{codec:?}");
        let inflate = |limit| codec.inflate_within(&batch.0[HEADER_LEN..], limit).map(drop).map_err(|e| e.kind());
        assert_eq!((inflate(plain_len), inflate(plain_len - 1)), (Ok(()), Err(ErrorKind::RecordTooLarge)));
    }
}

#[test]
fn snappy_is_also_read_in_the_blocks_that_java_writes() {
    let records = [text("first", 1), text("second", 2)];
    let framed = tampered(&Batch::of(&records, None), |bytes| {
        let plain = bytes.split_off(HEADER_LEN);
        bytes[at::ATTRIBUTES + 1] = Compression::Snappy as u8;
        bytes.extend(b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01");
        for block in plain.chunks(400).map(|chunk| Compression::Snappy.deflate(chunk, None).unwrap()) {
            bytes.put_u32(block.len() as u32);
            bytes.extend(block);
        }
    });
    assert_eq!(decoded(&Batch::validate(framed).unwrap()).unwrap(), records);
}

#[test]
fn compressed_records_that_are_cut_off_or_followed_by_anything_are_refused() {
    for codec in [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd] {
        let batch = compressed(&[text("repetitive", 1)], codec);
        for change in (-8..=8_isize).filter(|&change| change != 0) {
            let resized = tampered(&batch, |bytes| bytes.resize(bytes.len().saturating_add_signed(change), 0x7f));
            assert!(Batch::validate(resized).is_err(), "{codec:?}, {change} bytes");
        }
    }
}

#[test]
fn a_renumbered_batch_is_valid_and_holds_the_same_records() {
    let records = [text("a", 1)];
    let sequence = Sequence { producer: 8, epoch: 2, first: 0 };
    let batch = Batch::validate(compressed(&records, Compression::Lz4).renumbered(sequence).0).unwrap();
    assert_eq!((batch.sequence(), decoded(&batch).unwrap()), (Some(sequence), records.to_vec()));
}

fn any_records() -> impl Strategy<Value = Vec<Record>> {
    let field = || option::of(vec(0..3_u8, 0..200).prop_map(Bytes::from));
    let header = (any::<char>(), field()).prop_map(|(name, value)| Header { name: name.into(), value });
    let record = (any::<i64>(), field(), field(), vec(header, 0..3));
    vec(record.prop_map(|(timestamp, key, value, headers)| Record { timestamp, key, value, headers }), 1..5)
}

fn any_codec() -> impl Strategy<Value = Compression> {
    (0..5_u16).prop_map(|code| Compression::from_code(code).unwrap())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn records_read_back_exactly_under_every_codec(records in any_records(), codec in any_codec()) {
        let batch = Batch::validate(compressed(&records, codec).0)?;
        prop_assert_eq!(decoded(&batch)?, records);
    }

    #[test]
    fn a_builder_foretells_its_size(records in any_records()) {
        let mut builder = BatchBuilder::with_capacity(0);
        prop_assert_eq!(BatchBuilder::len_alone(&records[0]), builder.len_with(&records[0]));
        for record in &records {
            let foretold = builder.len_with(record);
            builder.push(record);
            prop_assert_eq!(builder.encoded_len(), foretold);
        }
    }

    #[test]
    fn whatever_passes_validation_can_be_read_in_full(
        records in any_records(),
        codec in any_codec(),
        changes in vec((any::<Index>(), any::<u8>()), 1..3),
        cut in option::weighted(0.2, any::<Index>()),
    ) {
        let bytes = tampered(&compressed(&records, codec), |bytes| {
            changes.iter().for_each(|(index, byte)| *index.get_mut(bytes) = *byte);
            cut.inspect(|cut| bytes.truncate(cut.index(bytes.len()).max(HEADER_LEN)));
        });
        let read = Batch::from_trusted(bytes.clone()).and_then(|batch| decoded(&batch));
        if let Ok(batch) = Batch::validate(bytes) {
            prop_assert_eq!(read?.len(), batch.span() as usize);
        }
    }

    #[test]
    fn a_flipped_bit_under_the_checksum_is_noticed(records in any_records(), index: Index, bit in 0..8_u8) {
        let mut bytes = Batch::of(&records, None).0.to_vec();
        *index.get_mut(&mut bytes[at::CRC..]) ^= 1_u8 << bit;
        prop_assert!(Batch::validate(bytes.into()).is_err());
    }
}

/// Records at these distances from `base`, in a batch that takes up `span` offsets.
fn sparse(base: u64, deltas: &[u32], span: u32) -> Batch {
    let mut builder = BatchBuilder::with_capacity(0);
    deltas.iter().for_each(|&delta| builder.push_at(delta, &Record::default()));
    builder.finish_spanning(Offset(base), span, Compression::None, None)
}

/// Each offset that is yielded with the position after it, and the position at the end.
fn walk(batches: &[Batch], from: u64) -> (Vec<(u64, u64)>, u64) {
    let mut records = Records::new(batches.iter().cloned(), Offset(from));
    let steps = std::iter::from_fn(|| Some((records.next()?.unwrap().0.0, records.position().0))).collect();
    (steps, records.position().0)
}

#[test]
fn records_begin_at_the_wanted_offset_and_their_position_crosses_every_gap() {
    let batches = [sparse(0, &[0, 1], 2), sparse(2, &[0, 3], 8), sparse(20, &[1], 5)];
    assert_eq!(walk(&batches, 3), (vec![(5, 10), (21, 25)], 25));
    assert_eq!(walk(&batches, 1), (vec![(1, 2), (2, 3), (5, 10), (21, 25)], 25));
    assert_eq!(walk(&batches, 22), (vec![], 25));
}

#[test]
fn a_control_batch_yields_no_record_and_is_passed() {
    let marker = tampered(&sparse(1, &[0], 1), |bytes| bytes[at::ATTRIBUTES + 1] |= attribute::CONTROL as u8);
    assert_eq!(walk(&[sparse(0, &[0], 1), Batch::from_trusted(marker).unwrap()], 0), (vec![(0, 1)], 2));
}

#[test]
fn a_record_that_cannot_be_decoded_is_named_and_nothing_after_it_is_yielded() {
    // The second record now claims headers that it lacks.
    let damaged = tampered(&sparse(4, &[0, 1], 2), |bytes| *bytes.last_mut().unwrap() = 0x7e);
    let mut records = Records::new([Batch::from_trusted(damaged).unwrap(), sparse(6, &[0], 1)], Offset(0));
    assert_eq!(records.next().unwrap().unwrap().0, Offset(4));
    assert!(records.next().unwrap().unwrap_err().message().contains("offset 5 (the next batch is at 6)"));
    assert_eq!((records.next(), records.position()), (None, Offset(5)));
}
