//! What an owner writes, replayed from every offset that it may be trimmed to.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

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
    ledger::{Ledger, Tables, replay},
    record::{self, GroupChanges, Row},
};
use crate::table::Table;

type Groups = BTreeMap<Arc<str>, Table>;

impl Tables for Groups {
    fn table(&self, name: &str) -> Option<&Table> {
        self.get(name)
    }

    fn tables_from(&self, name: &str) -> impl Iterator<Item = (&Arc<str>, &Table)> {
        self.range::<str, _>((Bound::Included(name), Bound::Unbounded))
    }
}

#[derive(Default)]
struct Owner {
    groups: Groups,
    ledger: Ledger,
    log: Vec<Vec<GroupChanges>>,
}

impl Owner {
    fn write(&mut self, group: u8, key: u8, value: Option<Bytes>) {
        let name: Arc<str> = group.to_string().into();
        let table = self.groups.entry(name.clone()).or_default();
        table.write(&[key], value);
        self.ledger.note(&name, table.take_changes());
    }

    fn round(&mut self) {
        self.log.extend(self.ledger.cut(&self.groups));
    }
}

fn rows(groups: &Groups) -> Vec<(&str, &Bytes, Option<&Bytes>)> {
    let rows =
        groups.iter().flat_map(|(name, table)| table.keys_after(&[]).map(|(key, _)| (&**name, key, table.row(key))));
    rows.collect()
}

#[derive(Clone, Debug)]
enum Step {
    /// A group, a key, and what to fill the value with. Values are so large that a sweep takes several rounds.
    Write(u8, u8, Option<u8>),
    Round,
    Checkpoint,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        6 => (0..3u8, 0..4u8, proptest::option::weighted(0.7, any::<u8>())).prop_map(|(g, k, v)| Step::Write(g, k, v)),
        3 => Just(Step::Round),
        1 => Just(Step::Checkpoint),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 48, failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_log_gives_the_same_tables_from_a_finished_checkpoint_as_from_its_beginning(steps in vec(step(), 1..80)) {
        let (mut owner, mut sweep_began, mut start) = (Owner::default(), None, 0);
        for step in steps {
            match step {
                Step::Write(group, key, fill) => owner.write(group, key, fill.map(|fill| vec![fill; 100_000].into())),
                Step::Checkpoint => {
                    owner.ledger.begin_sweep();
                    sweep_began = Some(owner.log.len());
                }
                Step::Round => {
                    owner.round();
                    start = sweep_began.take_if(|_| !owner.ledger.is_sweeping()).unwrap_or(start);
                    for from in [0, start] {
                        let mut rebuilt = Groups::new();
                        owner.log[from..].iter().for_each(|changes| replay(&mut rebuilt, changes.clone()));
                        prop_assert!(rows(&rebuilt) == rows(&owner.groups), "replayed from {from}");
                    }
                }
            }
        }
    }
}

#[test]
fn a_row_that_comes_and_goes_within_a_round_is_never_written() {
    let mut owner = Owner::default();
    owner.write(0, 0, Some("lease".into()));
    owner.write(0, 0, None);
    owner.round();
    assert_eq!(owner.log.len(), 0);
}

#[test]
fn a_large_round_is_divided_between_groups_and_never_within_one() {
    let mut owner = Owner::default();
    (0..3).for_each(|group| (0..5).for_each(|key| owner.write(group, key, Some(vec![0; 1 << 20].into()))));
    owner.round();
    let sizes = owner.log.iter().map(|record| Vec::from_iter(record.iter().map(|group| group.rows.len())));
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
fn a_record_of_a_newer_release_is_refused_and_never_skipped() {
    let newer = Batch::of([&Record { value: Some(vec![2].into()), ..Record::default() }], None);
    assert_eq!(record::decode(&newer).map_err(|error| error.kind()), Err(ErrorKind::Damaged));
}
