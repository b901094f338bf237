use super::*;

const ORDERS: TopicId = TopicId(1);
const REFUNDS: TopicId = TopicId(256);

#[test]
fn a_position_keeps_what_kafka_committed_and_leaves_with_its_topic() {
    let mut table = Table::default();
    let kafkas = Position { offset: Offset(7), metadata: Some(String::new()), leader_epoch: Some(0) };
    table.set_position(REFUNDS, 0, kafkas.clone());
    table.set_position(ORDERS, 300, Position::at(Offset(0)));
    assert_eq!(Vec::from_iter(table.topics()), [ORDERS, REFUNDS]);
    assert_eq!(table.position(ORDERS, 300), Some(Position::at(Offset(0))));

    table.remove_topic(ORDERS);
    assert_eq!(Vec::from_iter(table.positions()), [(REFUNDS, 0, kafkas)]);
}

#[test]
fn a_kinds_entries_cannot_reach_positions_or_the_kind() {
    let mut table = Table::default();
    table.set_kind(GroupKind::Native);
    table.set_position(ORDERS, 0, Position::at(Offset(1)));
    [&b""[..], b"ab", b"b"].into_iter().for_each(|key| table.put(key, "value"));
    assert_eq!(Vec::from_iter(table.entries(b"a").map(|(key, _)| key)), [b"ab"]);

    table.remove_all(b"");
    assert_eq!((table.entries(b"").count(), table.positions().count(), table.kind()), (0, 1, Some(GroupKind::Native)));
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
