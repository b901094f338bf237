use proptest::{
    collection::{btree_map, vec},
    prelude::*,
    test_runner::{Config, RngSeed},
};

use super::*;
use crate::{GroupKind, registry};

const ORDERS: TopicId = TopicId(1);
const REFUNDS: TopicId = TopicId(256);

pub(crate) type Rows<'a> = &'a [(&'a [u8], &'a [u8])];

pub(crate) fn table_of(rows: Rows) -> Table {
    let mut table = Table::default();
    rows.iter().for_each(|(key, value)| table.write(key, Some(Bytes::copy_from_slice(value))));
    table.take_changes();
    table
}

pub(crate) fn rows_of(table: &Table) -> Vec<(&[u8], &[u8])> {
    table.rows.iter().map(|(key, value)| (&key[..], &value[..])).collect()
}

/// Asserts that a table of these rows is read, and that it is refused with any one of `strangers` in it.
pub(crate) fn assert_refuses(known: Rows, strangers: Rows) {
    assert_eq!(registry::check(&table_of(known)), Ok(()));
    for &stranger in strangers {
        let outcome = registry::check(&table_of(&[known, &[stranger]].concat()));
        assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::Damaged), "{stranger:?}");
    }
}

const FIRST_RELEASE: Rows = &[
    (b"\x00", b"\x02"),
    (b"\x01\0\0\0\0\0\0\0\x01", b""),
    (b"\x02\0\0\0\0\0\0\0\x01\0\0\0\0", b""),
    (b"\x02\0\0\0\0\0\0\0\x01\0\0\0\x01", b"\x08\xac\x02\x12\x04note\x18\x07"),
];

#[test]
fn rows_have_the_bytes_that_the_first_release_wrote() {
    let kafkas = Commit { offset: 300, metadata: Some("note".to_owned()), leader_epoch: Some(7) };
    let mut table = Table::default();
    table.set_kind(GroupKind::Classic as u8);
    table.set_position(ORDERS, 0, Offset(0));
    table.set_commit(ORDERS, 1, &kafkas);
    assert_eq!(rows_of(&table), FIRST_RELEASE);
    assert_eq!(table_of(FIRST_RELEASE).commit(ORDERS, 1), Some(kafkas));
}

#[test]
fn the_second_level_adds_a_negative_offset_and_an_idle_time() {
    let mut table = table_of(&FIRST_RELEASE[..2]);
    table.set_commit(ORDERS, 0, &Commit { offset: -2, ..Commit::default() });
    table.set_idle_since_ms(Some(60_000));
    let added: Rows = &[
        (b"\x02\0\0\0\0\0\0\0\x01\0\0\0\0", b"\x08\xfe\xff\xff\xff\xff\xff\xff\xff\xff\x01"),
        (b"\x04", b"\0\0\0\0\0\0\xea\x60"),
    ];
    assert_eq!((&rows_of(&table)[2..], registry::check(&table)), (added, Ok(())));
    assert_eq!((table.position(ORDERS, 0), table.commit(ORDERS, 0).unwrap().offset), (None, -2));
}

#[test]
fn an_unknown_row_or_kind_is_refused() {
    let strangers: Rows = &[
        (b"\x00", b"\x04"),
        (b"\x00", b"\x02\x00"),
        (b"\x01\0\0\0\0\0\0\0\x01", b"\x01"),
        (b"\x02\0\0\0\0\0\0\0\x01\0\0\0\0", b"\x08\x01\x20\x01"),
        (b"\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0", b""),
        (b"\x05", b""),
        (b"", b""),
    ];
    assert_refuses(FIRST_RELEASE, strangers);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 64, failure_persistence: None, ..Config::default() })]

    #[test]
    fn packing_changes_no_row(rows in btree_map(vec(0..3u8, 0..6), vec(any::<u8>(), 0..200), 0..20)) {
        let table = table_of(&Vec::from_iter(rows.iter().map(|(key, value)| (&key[..], &value[..]))));
        let unpacked = table.pack().unpack();
        prop_assert_eq!((rows_of(&unpacked), unpacked.bytes()), (rows_of(&table), table.bytes()));
    }
}

#[test]
fn a_position_keeps_what_kafka_committed_and_leaves_with_its_topic() {
    let mut table = Table::default();
    let kafkas = Commit { offset: 7, metadata: Some(String::new()), leader_epoch: Some(0) };
    table.set_commit(REFUNDS, 0, &kafkas);
    table.set_position(ORDERS, 300, Offset(0));
    assert_eq!(Vec::from_iter(table.topics()), [ORDERS, REFUNDS]);
    assert_eq!(table.position(ORDERS, 300), Some(Offset(0)));

    table.remove_topic(ORDERS);
    assert_eq!(Vec::from_iter(table.commits()), [(REFUNDS, 0, kafkas)]);
}

#[test]
fn a_kinds_entries_cannot_reach_positions_or_the_kind() {
    let mut table = Table::default();
    table.set_kind(7);
    table.set_position(ORDERS, 0, Offset(1));
    [&b""[..], b"ab", b"b"].into_iter().for_each(|key| table.put(key, "value"));
    assert_eq!(Vec::from_iter(table.entries(b"a").map(|(key, _)| key)), [b"ab"]);

    table.remove_all(b"");
    assert_eq!((table.entries(b"").count(), table.positions().count(), table.kind()), (0, 1, Some(7)));
    table.clear();
    assert_eq!(table.bytes(), 0);
}

#[test]
fn writing_what_is_there_already_is_no_change() {
    let mut table = Table::default();
    table.put(b"key", "value");
    assert_eq!(table.take_changes().len(), 1);
    table.put(b"key", "value");
    table.remove(b"absent");
    assert_eq!(table.take_changes(), []);
}
