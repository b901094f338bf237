//! Holds the cleaner's pure parts against a model: a list of records, and the table that replaying them gives.

use std::{collections::BTreeMap, sync::Arc};

use bytes::BytesMut;
use proptest::{prelude::*, test_runner::RngSeed};
use rangelog_peer::{RangeId, SegmentId, SegmentRef};
use rangelog_protocol::{
    Offset,
    batch::{Batch, BatchBuilder, Compression, Header, Record},
    elastic::Partitions,
    topic::TopicSettings,
};
use rangelog_replication::frame::{Frame, Label, LabelKind, frames};

use super::{
    filter::{DirtyKeys, Filter, LastRecords},
    key_map::{BYTES_PER_KEY, KeyMap},
    rewriter::Rewriter,
};
use crate::transactions::Outcomes;

const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
const TABLE: &[u8] = b"\x01table";

/// All that a reader can tell of a record, but for its offset in the range.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Seen {
    record: Record,
    /// Its partition and its offset there, if it has a label.
    label: Option<(u32, Offset)>,
    is_stamped: bool,
}

impl Seen {
    fn key(&self) -> Option<(Option<u32>, bytes::Bytes)> {
        Some((self.label.map(|(partition, _)| partition), self.record.key.clone()?))
    }
}

/// One range's sealed segments, with what the metadata would say of their cleaning.
#[derive(Default)]
struct Log {
    is_labelled: bool,
    segments: Vec<Vec<Frame>>,
    end: Offset,
    partition_ends: BTreeMap<u32, Offset>,
    cleaned_to: Offset,
}

impl Log {
    fn append(&mut self, batch: Batch, partition: u32, rolls: bool) {
        let partition_end = self.partition_ends.entry(partition).or_default();
        let label = self.is_labelled.then_some(Label { kind: LabelKind::Part, partition, offset: *partition_end });
        *partition_end = *partition_end + batch.span().into();
        let mut encoded = BytesMut::new();
        Frame::encode(&mut encoded, SegmentId(0), self.end, label, &[], &batch);
        self.end = self.end + batch.span().into();
        if rolls || self.segments.is_empty() {
            self.segments.push(Vec::new());
        }
        self.segments.last_mut().unwrap().extend(frames(encoded.freeze(), SegmentId(0)).map(Result::unwrap));
    }

    /// One pass, which joins `joined` segments at a time, and stops for good after `replacements` of them.
    fn clean(&mut self, max_keys: usize, purges: bool, joined: usize, replacements: usize) {
        let map = KeyMap::new([self.end.0, 1], max_keys * BYTES_PER_KEY);
        let mut keys = DirtyKeys::new(map, Partitions::new(4).filter(|_| self.is_labelled), self.cleaned_to);
        self.segments.iter().flatten().for_each(|frame| keys.add(frame, &Outcomes::default()).unwrap());
        assert!(keys.map.len() <= max_keys);
        let end = keys.end;
        let purge_before = if purges { self.cleaned_to } else { Offset(0) };
        let filter =
            Filter { keys: Arc::new(keys), is_ancestor: false, purge_before, last_records: self.last_records() };
        let groups = Vec::from_iter(self.segments.chunks(joined).map(<[_]>::concat));
        if groups.len() <= replacements {
            self.cleaned_to = end;
        }
        let replace = |(at, inputs)| if at < replacements { rewritten(inputs, Some(filter.clone())) } else { inputs };
        self.segments = groups.into_iter().enumerate().map(replace).collect();
    }

    fn last_records(&self) -> LastRecords {
        let partition_ends = self.partition_ends.iter().map(|(&partition, &end)| (partition, end)).collect();
        LastRecords { range_end: self.end, partition_ends, shift: 0 }
    }

    fn records(&self) -> BTreeMap<Offset, Seen> {
        let seen = self.segments.iter().flatten().flat_map(|Frame { label, batch, .. }| {
            batch.records().map(Result::unwrap).map(|(offset, record)| {
                let label = label.map(|label| (label.partition, label.offset + (offset.0 - batch.base_offset().0)));
                (offset, Seen { record, label, is_stamped: batch.stamp().is_some() })
            })
        });
        let seen = Vec::from_iter(seen);
        assert!(seen.is_sorted_by(|one, next| one.0 < next.0), "records are out of order");
        seen.into_iter().collect()
    }
}

/// The frames that replace `inputs`, once they and the rewriter's account of them have been checked.
fn rewritten(inputs: Vec<Frame>, filter: Option<Filter>) -> Vec<Frame> {
    let segment = SegmentRef { range: RangeId(1), id: SegmentId(9), base: inputs[0].batch.base_offset() };
    let end = inputs.last().unwrap().batch.end_offset();
    let mut rewriter = Rewriter::new(segment, TopicSettings::default(), Offset(0), filter);
    let mut encoded = Vec::new();
    for frame in &inputs {
        rewriter.push(frame, &Outcomes::default()).unwrap();
        encoded.extend(rewriter.take(500).into_iter().flat_map(|(bytes, _)| bytes));
    }
    let (rest, contents) = rewriter.finish(end, TABLE).unwrap();
    encoded.extend(rest);
    assert_eq!(contents.bytes, encoded.len() as u64);

    let output = Vec::from_iter(frames(encoded.into(), segment.id).map(Result::unwrap));
    let mut next = segment.base;
    for Frame { batch, table, .. } in &output {
        assert!(batch.is_intact() && batch.base_offset() == next, "the frames must take up every offset");
        next = batch.end_offset();
        assert_eq!(&table[..], if next == end { TABLE } else { &[] });
    }
    assert_eq!(next, end);
    let records = Vec::from_iter(output.iter().flat_map(|frame| frame.batch.records()).map(Result::unwrap));
    assert_eq!(contents.records.count, records.len() as u64);
    assert_eq!(contents.records.end, records.last().map_or(segment.base, |(offset, _)| *offset + 1));
    assert_eq!(contents.max_timestamp, records.iter().map(|(_, record)| record.timestamp).max().unwrap_or(-1));
    output
}

/// What a reader from the start ends up with.
fn table(records: &BTreeMap<Offset, Seen>) -> BTreeMap<(Option<u32>, bytes::Bytes), Offset> {
    let last = BTreeMap::from_iter(records.iter().filter_map(|(&offset, seen)| Some((seen.key()?, offset))));
    last.into_iter().filter(|(_, offset)| records[offset].record.value.is_some()).collect()
}

fn record() -> impl Strategy<Value = Record> {
    let key = prop::option::weighted(0.95, 0..12_usize);
    let value = prop::option::weighted(0.75, prop_oneof![9 => 0..30_usize, 1 => 500..900_usize]);
    let timestamp = prop_oneof![9 => 1_700_000_000_000..1_700_000_001_000_i64, 1 => -1..1_i64];
    (key, value, timestamp, 0..3_usize).prop_map(|(key, value, timestamp, headers)| Record {
        timestamp,
        key: key.map(|len| vec![b'k'; len].into()),
        value: value.map(|len| vec![b'v'; len].into()),
        headers: vec![Header { name: "h".into(), value: value.map(|len| len.to_string().into()) }; headers],
    })
}

fn batch_of(records: &[Record], codec: Compression) -> Batch {
    let mut builder = BatchBuilder::with_capacity(0);
    records.iter().for_each(|record| builder.push(record));
    builder.finish_compressed(None, codec)
}

#[derive(Clone, Debug)]
enum Step {
    Append { records: Vec<Record>, codec: usize, stamp: Option<i64>, partition: u32, rolls: bool },
    Clean { max_keys: usize, purges: bool, joined: usize, replacements: usize },
    Merge,
}

fn step() -> impl Strategy<Value = Step> {
    let append = (prop::collection::vec(record(), 1..8), 0..5_usize, prop::option::weighted(0.1, 0..3_i64), 0..3_u32);
    prop_oneof![
        12 => (append, prop::bool::weighted(0.3)).prop_map(|((records, codec, stamp, partition), rolls)| {
            Step::Append { records, codec, stamp, partition, rolls }
        }),
        3 => (1..30_usize, any::<bool>(), 1..4_usize, 0..8_usize).prop_map(|(max_keys, purges, joined, replacements)| {
            Step::Clean { max_keys, purges, joined, replacements }
        }),
        1 => Just(Step::Merge),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_keys_last_value_survives_and_no_deleted_key_returns_wherever_a_pass_stops(
        is_labelled in any::<bool>(),
        steps in prop::collection::vec(step(), 1..40),
    ) {
        let mut log = Log { is_labelled, ..Log::default() };
        let mut written = BTreeMap::new();
        for step in steps {
            match step {
                Step::Append { records, codec, stamp, partition, rolls } => {
                    let from = log.end;
                    let batch = batch_of(&records, CODECS[codec]);
                    log.append(stamp.map(|stamp| batch.stamped(stamp)).unwrap_or(batch), partition, rolls);
                    written.extend(log.records().split_off(&from));
                }
                Step::Clean { max_keys, purges, joined, replacements } => log.clean(max_keys, purges, joined, replacements),
                Step::Merge => {
                    let before = log.records();
                    log.segments = log.segments.chunks(3).map(|inputs| rewritten(inputs.concat(), None)).collect();
                    prop_assert_eq!(log.records(), before);
                }
            }
            let left = log.records();
            prop_assert!(left.iter().all(|(offset, seen)| written.get(offset) == Some(seen)));
            prop_assert_eq!(table(&left), table(&written));
        }

        // However little room there is for keys, enough passes leave only the table, what has no key, and what ends a log.
        while log.cleaned_to < log.end {
            log.clean(3, false, 2, usize::MAX);
        }
        log.clean(3, true, 2, usize::MAX);
        let live = Vec::from_iter(table(&written).into_values());
        let is_last = |offset: Offset, seen: &Seen| match seen.label {
            Some((partition, offset)) => offset + 1 == log.partition_ends[&partition],
            None => offset + 1 == log.end,
        };
        written.retain(|offset, seen| seen.key().is_none() || live.contains(offset) || is_last(*offset, seen));
        prop_assert_eq!(log.records(), written);
    }
}

fn keyed(key: &'static str, value_len: usize) -> Record {
    Record { key: Some(key.into()), value: Some(vec![0; value_len].into()), ..Record::default() }
}

#[test]
fn survivors_are_joined_in_their_codec_and_a_batch_that_loses_nothing_keeps_its_bytes() {
    for codec in CODECS {
        let mut log = Log::default();
        let whole = Batch::of(&[keyed("d", 2000), keyed("c", 0)], None);
        for batch in [batch_of(&[keyed("a", 500), keyed("c", 0)], codec), batch_of(&[keyed("b", 500)], codec)] {
            log.append(batch, 0, false);
        }
        log.append(whole.clone(), 0, true);
        log.clean(10, false, 2, 1);
        let [joined, copied] = &log.segments[0][..] else { panic!("{codec:?}: {:?}", log.segments) };
        assert_eq!((joined.batch.compression(), joined.batch.count(), joined.batch.span()), (Ok(codec), 2, 3));
        assert_eq!(copied.batch.bytes()[8..], whole.bytes()[8..]);
    }
}

#[test]
fn a_gap_of_more_offsets_than_a_batch_can_span_takes_several_fillers() {
    let mut log = Log::default();
    for key in ["a", "b"] {
        log.append(Batch::of(&[keyed(key, 1)], None), 0, false);
        log.end = log.end + (1 << 32);
    }
    let before = log.records();
    log.segments = vec![rewritten(log.segments.concat(), None)];
    assert_eq!(Vec::from_iter(log.segments[0].iter().map(|frame| frame.batch.count())), [1, 0, 0, 0, 1]);
    assert_eq!(log.records(), before);
}
