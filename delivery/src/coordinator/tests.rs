//! What a coordinator writes, replayed from every offset that it may be trimmed to.

use std::{borrow::Cow, collections::BTreeMap, ops::Bound, sync::Arc};

use bytes::Bytes;
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use rangelog_protocol::{
    ErrorKind, Offset,
    batch::{Batch, Record},
};

use super::{
    changelog::{DirtyRows, Replay, Tables},
    record::{self, GroupChanges, Row},
};
use crate::table::Table;

type Groups = BTreeMap<Arc<str>, Table>;

impl Tables for Groups {
    fn table(&self, name: &str) -> Option<Cow<'_, Table>> {
        self.get(name).map(Cow::Borrowed)
    }

    fn tables_from(&self, name: &str) -> impl Iterator<Item = (&Arc<str>, Cow<'_, Table>)> {
        self.range::<str, _>((Bound::Included(name), Bound::Unbounded)).map(|(name, it)| (name, Cow::Borrowed(it)))
    }
}

#[derive(Default)]
struct Coordinator {
    groups: Groups,
    dirty_rows: DirtyRows,
    log: Vec<Vec<GroupChanges>>,
}

impl Coordinator {
    fn write(&mut self, group: u8, key: u8, value: Option<Bytes>) {
        let name: Arc<str> = group.to_string().into();
        let table = self.groups.entry(name.clone()).or_default();
        table.write(&[key], value);
        self.dirty_rows.note(&name, table.take_changes());
    }

    fn flush(&mut self) {
        self.log.extend(self.dirty_rows.cut(&self.groups));
    }
}

fn rows(groups: &Groups) -> Vec<(&str, &Bytes, Option<&Bytes>)> {
    let rows =
        groups.iter().flat_map(|(name, table)| table.keys_after(&[]).map(|(key, _)| (&**name, key, table.row(key))));
    rows.collect()
}

fn replayed(log: &[Vec<GroupChanges>]) -> Groups {
    let mut replay = Replay::default();
    log.iter().for_each(|changes| replay.apply(changes.clone()));
    replay.finish().into_iter().map(|(name, table)| (name, table.unpack())).collect()
}

#[derive(Clone, Debug)]
enum Step {
    /// A group, a key, and what to fill the value with. Values are so large that a sweep takes several flushes.
    Write(u8, u8, Option<u8>),
    Flush,
    Checkpoint,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (0..3u8, 0..4u8, proptest::option::weighted(0.7, any::<u8>())).prop_map(|(g, k, v)| Step::Write(g, k, v)),
        3 => Just(Step::Flush),
        1 => Just(Step::Checkpoint),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 48, failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_log_gives_the_same_tables_from_a_finished_checkpoint_as_from_its_beginning(steps in vec(step(), 1..80)) {
        let mut coordinator = Coordinator::default();
        let mut sweep_began = None;
        let mut start = 0;
        for step in steps {
            match step {
                Step::Write(group, key, fill) => coordinator.write(group, key, fill.map(|fill| vec![fill; 100_000].into())),
                Step::Checkpoint => {
                    coordinator.dirty_rows.begin_sweep();
                    sweep_began = Some(coordinator.log.len());
                }
                Step::Flush => {
                    coordinator.flush();
                    start = sweep_began.take_if(|_| !coordinator.dirty_rows.is_sweeping()).unwrap_or(start);
                    for from in [0, start] {
                        let rebuilt = replayed(&coordinator.log[from..]);
                        prop_assert!(rows(&rebuilt) == rows(&coordinator.groups), "replayed from {from}");
                    }
                }
            }
        }
    }
}

#[test]
fn a_row_that_comes_and_goes_within_a_flush_is_never_written() {
    let mut coordinator = Coordinator::default();
    coordinator.write(0, 0, Some("lease".into()));
    coordinator.write(0, 0, None);
    coordinator.flush();
    assert_eq!(coordinator.log.len(), 0);
}

#[test]
fn a_large_flush_is_divided_between_groups_and_never_within_one() {
    let mut coordinator = Coordinator::default();
    (0..3).for_each(|group| (0..5).for_each(|key| coordinator.write(group, key, Some(vec![0; 1 << 20].into()))));
    coordinator.flush();
    let sizes = coordinator.log.iter().map(|record| Vec::from_iter(record.iter().map(|group| group.rows.len())));
    assert_eq!(Vec::from_iter(sizes), [[5], [5], [5]]);
}

#[test]
fn a_record_counts_only_at_the_offset_that_its_writer_expected() {
    let rows = vec![Row { key: "key".into(), value: Some(Bytes::new()) }, Row { key: "gone".into(), value: None }];
    let changes = vec![GroupChanges { name: "billing".to_owned(), rows }];
    // A batch that has not been sequenced stands at offset 0.
    assert_eq!(record::decode(&record::encode(Offset(0), changes.clone(), 0)), Ok(changes.clone()));
    assert_eq!(record::decode(&record::encode(Offset(1), changes, 0)), Ok(Vec::new()));
}

#[test]
fn a_table_that_a_replay_has_packed_is_still_changed_by_later_records() {
    let write = |group: u32, key: &'static str, value: Option<&'static str>| {
        let rows = vec![Row { key: key.into(), value: value.map(Bytes::from) }];
        vec![GroupChanges { name: group.to_string(), rows }]
    };
    let mut log = Vec::from_iter((0..10_000).map(|group| write(group, "a", Some("old"))));
    log.extend([write(0, "b", Some("new")), write(1, "a", None)]);
    let groups = replayed(&log);
    assert_eq!((groups.len(), groups["0"].keys_after(&[]).count(), groups.contains_key("1")), (9_999, 2, false));
}

fn batch_of(values: &[&[u8]]) -> Batch {
    let record = |value: &&[u8]| Record { value: Some(value.to_vec().into()), ..Record::default() };
    Batch::of(&Vec::from_iter(values.iter().map(record)), None)
}

#[test]
fn a_record_has_the_bytes_that_the_first_release_wrote() {
    const AT_OFFSET_1: &[u8] = b"\x01\x08\x01\x12\x21\x0a\x02oq\
        \x12\x06\x0a\x01\x00\x12\x01\x03\
        \x12\x0d\x0a\x09\x01\0\0\0\0\0\0\0\x02\x12\x00\
        \x12\x04\x0a\x02\x03\x00";
    let row = |key: &'static [u8], value: Option<&'static [u8]>| Row { key: key.into(), value: value.map(Bytes::from) };
    let rows = vec![row(b"\x00", Some(b"\x03")), row(b"\x01\0\0\0\0\0\0\0\x02", Some(b"")), row(b"\x03\x00", None)];
    let changes = vec![GroupChanges { name: "oq".to_owned(), rows }];
    let (_, written) = record::encode(Offset(1), changes.clone(), 0).records().next().unwrap().unwrap();
    assert_eq!(written.value.unwrap(), AT_OFFSET_1);
    let at_offset_0 = [&AT_OFFSET_1[..1], &AT_OFFSET_1[3..]].concat();
    assert_eq!(record::decode(&batch_of(&[&at_offset_0])), Ok(changes));
}

#[test]
fn a_record_of_a_newer_release_is_refused_and_never_skipped() {
    let newer_version: &[&[u8]] = &[b"\x02"];
    let unknown_field: &[&[u8]] = &[b"\x01\x18\x01"];
    let unknown_field_of_a_row: &[&[u8]] = &[b"\x01\x12\x04\x12\x02\x18\x01"];
    let second_record: &[&[u8]] = &[b"\x01", b"\x01"];
    for values in [newer_version, unknown_field, unknown_field_of_a_row, second_record] {
        assert_eq!(record::decode(&batch_of(values)).map_err(|error| error.kind()), Err(ErrorKind::Damaged));
    }
}
