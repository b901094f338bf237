use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};
use prost::Message;
use rangelog_peer::{
    NodeId, RangeId,
    messages::control::{
        Abandon, AlterTopic, Card, Command, CreateTopic, DeleteTopic, Fate, Flag, Labels, Reassign, Reassignment,
        ReportCopy, Reshape, Seal, SetReplicas, SetStatus, Setting, State, Throttle, Throttles, command::Kind,
        range_command::Change, reassignment,
    },
};
use rangelog_protocol::{ErrorKind, Offset, Result};

use super::{Metadata, MetadataBuilder, Range, command, from_ids, to_ids};
use crate::placement;

pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}

/// Places and applies a command, as a leader does.
pub(crate) fn commit(metadata: &mut Metadata, mut command: Command) -> Result<()> {
    placement::complete(metadata, &mut command, 0);
    metadata.apply(&command)
}

pub(crate) fn create(name: &str, ranges: u32, replicas: u32) -> Command {
    let create = CreateTopic { name: name.to_owned(), ranges, replicas: Some(replicas), ..CreateTopic::default() };
    command(Kind::CreateTopic(create))
}

/// A cluster of that many members, with a topic `t`.
pub(crate) fn with_topic(members: u32, ranges: u32, replicas: u32) -> Metadata {
    let mut metadata = MetadataBuilder::new(members).0;
    commit(&mut metadata, create("t", ranges, replicas)).unwrap();
    metadata
}

/// The same, with one range on each of these primaries.
pub(crate) fn with_primaries(members: u32, primaries: &[u64]) -> Metadata {
    let mut builder = MetadataBuilder::new(members);
    builder.create_topic("t", &to_ids(primaries));
    builder.0
}

/// The seal, with that many records and on all its replicas, of a range's active segment.
pub(crate) fn seal(metadata: &Metadata, range: RangeId, records: u64) -> Command {
    let range = metadata.range(range).unwrap();
    let active = range.active.as_ref().unwrap();
    let end = active.segment.base.0 + records;
    let holders = from_ids(&active.replicas);
    range.command(active.segment.id, Change::Seal(Seal { end, bytes: records, holders, ..Seal::default() }))
}

/// Commits a [`seal`].
pub(crate) fn roll(metadata: &mut Metadata, range: RangeId, records: u64) {
    commit(metadata, seal(metadata, range, records)).unwrap();
}

pub(crate) fn status(metadata: &Metadata, node: NodeId, alive: bool, disk_full: bool) -> Command {
    command(Kind::SetStatus(SetStatus { node: node.0, run: metadata.member(node).unwrap().run.0, alive, disk_full }))
}

pub(crate) fn register(node: u64, label: u32, rack: Option<&str>) -> Command {
    let format = rangelog_protocol::FormatLevel::NEWEST.0;
    command(Kind::Register(Card { node, label, run: 1, rack: rack.map(str::to_owned), format, ..Card::default() }))
}

pub(crate) fn reassign(range: &Range, change: reassignment::Change) -> Command {
    let ranges = vec![Reassignment { range: range.number, change: Some(change) }];
    command(Kind::Reassign(Reassign { topic: range.topic.0, ranges }))
}

pub(crate) fn assign(nodes: &[u32]) -> reassignment::Change {
    reassignment::Change::Assign(Labels { labels: nodes.to_vec() })
}

/// A command that makes some sense in this state, chosen by three random numbers.
pub(crate) fn arbitrary(metadata: &Metadata, (kind, a, b): (u8, u8, u8)) -> Command {
    let name = format!("t{}", a % 3);
    let member = metadata.members().nth(usize::from(b) % metadata.members.len()).unwrap();
    let active = Vec::from_iter(metadata.ranges().filter(|range| range.active.is_some()));
    let range = active.get(usize::from(a) % active.len().max(1)).copied();
    let sealed = range.and_then(|range| Some((range, range.sealed.iter().cycle().nth(b.into())?)));
    match (kind % 17, range, sealed) {
        (0, ..) => command(Kind::DeleteTopic(DeleteTopic { name })),
        (1, ..) => {
            let ranges = (b % 2 == 0).then_some(u32::from(b % 7));
            let replicas = Some(u32::from(b % 5));
            command(Kind::AlterTopic(AlterTopic { name, ranges, replicas, ..AlterTopic::default() }))
        }
        (2 | 3, ..) => status(metadata, member.id, a % 2 == 0, a % 5 == 0),
        (4, ..) => register(u64::from(a) + 10, u32::from(b % 7), [None, Some("x"), Some("y")][usize::from(a % 3)]),
        (5, ..) => command(Kind::Decommission(member.label.0)),
        (6, Some(range), _) => {
            range.command(Default::default(), Change::AdvanceStart(range.active.as_ref().unwrap().segment.base.0 / 2))
        }
        (7, _, Some((range, sealed))) => {
            let report = ReportCopy { node: member.id.0, revision: sealed.revision, held: a % 2 == 0 };
            range.command(sealed.segment.id, Change::ReportCopy(report))
        }
        (8..12, Some(range), _) => seal(metadata, range.id, (b % 4).into()),
        (14 | 15, Some(range), _) => {
            let nodes = Vec::from_iter((0..=b % 3).map(|nth| u32::from((b / 3 + nth) % 4 + 1)));
            reassign(range, if b % 5 == 0 { reassignment::Change::Cancel(Flag {}) } else { assign(&nodes) })
        }
        (16, ..) => {
            let throttle =
                Throttle { node: Some(member.label.0), kind: (a % 3).into(), bytes_per_second: Some(b.into()) };
            command(Kind::SetThrottles(Throttles { throttles: vec![throttle] }))
        }
        _ => create(&name, u32::from(b % 5), u32::from(b % 3) + 1),
    }
}

fn one_sealed_segment() -> (Metadata, impl Fn(&mut Metadata, Change) -> Vec<u64>) {
    let mut builder = MetadataBuilder::new(4);
    let range = builder.create_topic("t", &[NodeId(1)]).ranges[0];
    builder.seal(range, Offset(10), NodeId(1));
    let segment = builder.0.ranges[&range].sealed[0].segment.id;
    // Makes a change to the segment, and gives its holders.
    let change = move |metadata: &mut Metadata, change| {
        metadata.apply(&metadata.ranges[&range].command(segment, change)).unwrap();
        metadata.ranges[&range].sealed_segment(segment).map_or(Vec::new(), |sealed| from_ids(&sealed.holders))
    };
    (builder.0, change)
}

#[test]
fn the_first_seal_wins_and_an_empty_segment_leaves_no_trace() {
    let mut metadata = with_topic(3, 1, 3);
    let before = metadata.clone();
    let range = RangeId(1);
    let first = before.ranges[&range].active.as_ref().unwrap().segment;
    for records in [5, 9] {
        commit(&mut metadata, seal(&before, range, records)).unwrap();
    }
    roll(&mut metadata, range, 0);

    let after = &metadata.ranges[&range];
    let last = after.active.as_ref().unwrap().segment;
    assert_eq!((after.sealed.len(), after.sealed[0].end, last.base), (1, Offset(5), Offset(5)));
    assert!(metadata.is_closed(first) && !metadata.is_closed(last));
    assert!(!before.is_closed(last), "a snapshot rules out nothing that it has not heard of");
}

#[test]
fn a_copy_is_released_only_while_every_replica_has_its_own() {
    let (mut metadata, change) = one_sealed_segment();
    let set = |revision, release| Change::SetReplicas(SetReplicas { revision, replicas: vec![2, 3, 4], release });
    let report = |node, revision, held| Change::ReportCopy(ReportCopy { node, revision, held });
    assert_eq!(change(&mut metadata, set(0, true)), [1, 2, 3]);
    assert_eq!(change(&mut metadata, report(4, 0, true)), [1, 2, 3], "that copy may have been deleted since");
    assert_eq!(change(&mut metadata, report(4, 1, true)), [1, 2, 3, 4]);
    assert_eq!(change(&mut metadata, set(0, true)), [1, 2, 3, 4], "the plan is out of date");
    assert_eq!(change(&mut metadata, set(1, true)), [2, 3, 4]);
    assert_eq!(change(&mut metadata, report(2, 0, false)), [3, 4], "damage always counts");
}

#[test]
fn a_segment_is_dropped_only_for_the_reason_given() {
    let (mut metadata, change) = one_sealed_segment();
    assert_eq!(change(&mut metadata, Change::WriteOff(Flag {})).len(), 3);
    assert_eq!(change(&mut metadata, Change::AdvanceStart(9)).len(), 3);
    assert_eq!(change(&mut metadata, Change::Expire(Flag {})).len(), 3);
    assert_eq!(change(&mut metadata, Change::AdvanceStart(10)).len(), 3, "it has the producer table");
    assert_eq!(change(&mut metadata, Change::Expire(Flag {})).len(), 0);
}

#[test]
fn a_late_retry_does_not_delete_a_later_topic_of_the_same_name() {
    let mut metadata = MetadataBuilder::new(1).0;
    let delete = Command { request: 7, ..command(Kind::DeleteTopic(DeleteTopic { name: "t".to_owned() })) };
    for command in [create("t", 1, 1), delete.clone(), create("t", 1, 1), delete] {
        commit(&mut metadata, command).unwrap();
    }
    assert_eq!(metadata.topic("t").map(|topic| (topic.id.0, topic.ranges[0].0)), Some((2, 2)));
}

#[test]
fn a_refusal_names_its_remedy() {
    let mut metadata = with_topic(3, 4, 3);
    let alter = |name: &str, ranges, setting: &str| {
        let settings = vec![Setting { key: "retention.ms".to_owned(), value: setting.to_owned() }];
        command(Kind::AlterTopic(AlterTopic { name: name.to_owned(), ranges, settings, ..AlterTopic::default() }))
    };
    for (command, kind, remedy) in [
        (create("t", 1, 1), ErrorKind::TopicExists, "choose another name"),
        (create("u", 0, 1), ErrorKind::InvalidArgument, "use 1 to 50000"),
        (create("u", u32::MAX, 1), ErrorKind::InvalidArgument, "use 1 to 50000"),
        (create("u", 1, 4), ErrorKind::InvalidArgument, "add nodes"),
        (create("a b", 1, 1), ErrorKind::InvalidArgument, "ASCII letters"),
        (alter("t", Some(3), "1d"), ErrorKind::InvalidArgument, "can only gain more"),
        (alter("t", None, &"0".repeat(99)), ErrorKind::InvalidArgument, "at most 64 bytes"),
        (alter("u", None, "1d"), ErrorKind::UnknownTopic, "topic list"),
        (command(Kind::Decommission(1)), ErrorKind::Conflict, "lower the topic's --replicas"),
        (Command::default(), ErrorKind::InvalidArgument, "asks for nothing"),
    ] {
        let error = commit(&mut metadata, command).unwrap_err();
        assert!(error.kind() == kind && error.message().contains(remedy), "{error}");
    }
}

#[test]
fn a_placement_on_a_member_that_has_since_gone_is_refused() {
    let mut metadata = MetadataBuilder::new(3).0;
    let mut late = create("t", 1, 3);
    placement::complete(&metadata, &mut late, 0);
    for command in [status(&metadata, NodeId(3), false, false), register(30, 3, None)] {
        metadata.apply(&command).unwrap();
    }
    assert_eq!(metadata.apply(&late).unwrap_err().kind(), ErrorKind::Unavailable);
}

fn create_elastic(ranges: u32) -> Metadata {
    create_elastic_in(MetadataBuilder::new(3).0, ranges)
}

pub(super) fn create_elastic_in(mut metadata: Metadata, ranges: u32) -> Metadata {
    let create = CreateTopic { name: "t".to_owned(), ranges, elastic: true, ..CreateTopic::default() };
    commit(&mut metadata, command(Kind::CreateTopic(create))).unwrap();
    metadata
}

#[test]
fn kafkas_clients_can_read_every_range_that_a_topic_is_created_with() {
    for (ranges, partitions) in [(1, 64), (64, 64), (65, 128), (1024, 1024)] {
        let metadata = create_elastic(ranges);
        let topic = metadata.topic("t").unwrap();
        let shown = topic.settings.elasticity.partitions;
        assert_eq!(shown.count(), partitions);
        assert!(topic.lineage.as_ref().unwrap().active().all(|(_, kin)| shown.are_whole_in(kin.span)));
    }
}

#[test]
fn after_a_loss_of_the_log_no_range_number_or_shifted_offset_is_used_again() {
    // The ranges that are sealed before the loss, and after it. A half that was held is sealed again.
    let cases: [(Fate, &[u64], &[u64]); 4] = [
        (Fate::Split, &[], &[1]),
        (Fate::Merge, &[], &[1, 2]),
        (Fate::Merge, &[1], &[1, 2]),
        (Fate::Merge, &[2], &[2, 1]),
    ];
    for (fate, before, after) in cases {
        let mut metadata = create_elastic(2);
        commit(&mut metadata, command(Kind::Reshape(Reshape { topic: 1, range: 0, fate: fate.into() }))).unwrap();
        before.iter().for_each(|&range| roll(&mut metadata, RangeId(range), 5));
        commit(&mut metadata, command(Kind::Abandon(Abandon { nodes: vec![], log_lost: true }))).unwrap();
        let mut metadata = Metadata::from_stored(metadata.to_stored()).unwrap();
        after.iter().for_each(|&range| roll(&mut metadata, RangeId(range), 5));

        let topic = metadata.topic("t").unwrap();
        let lineage = topic.lineage.as_ref().unwrap();
        let child = lineage.route(0);
        assert!(child > 1000 && lineage.has_forgotten(2) && metadata.range_of(topic, child).is_some());
        assert_eq!(lineage.get(child).unwrap().shift, (1 << 32) + 5 + 5 * before.len() as u64);
    }
}

/// A command on an elastic topic: any step of a split or a merge, in any order, or of retention.
pub(super) fn reshaping(metadata: &Metadata, (kind, a, b): (u8, u8, u8)) -> Command {
    let range = metadata.ranges().nth(usize::from(a) % metadata.ranges.len()).unwrap();
    let ask = |fate: Fate| command(Kind::Reshape(Reshape { topic: 1, range: range.number, fate: fate.into() }));
    match (kind % 8, &range.active, range.sealed.last()) {
        (0, ..) => ask(Fate::Split),
        (1 | 2, ..) => ask(Fate::Merge),
        (3, Some(active), _) => range.command(active.segment.id, Change::CallOffMerge(Flag {})),
        (_, Some(active), _) => seal(metadata, range.id, if active.is_held() { 0 } else { (b % 3).into() }),
        (3..6, None, Some(last)) => range.command(last.segment.id, Change::Expire(Flag {})),
        _ => range.command(Default::default(), Change::AdvanceStart(range.sealed_end().0)),
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn every_hash_has_exactly_one_active_segment_at_every_step_of_any_splits_and_merges(
        steps in prop::collection::vec(any::<(u8, u8, u8)>(), 0..200),
    ) {
        let mut metadata = create_elastic(3);
        for step in steps {
            let before = metadata.clone();
            if commit(&mut metadata, reshaping(&before, step)).is_err() {
                prop_assert_eq!(&metadata, &before, "a refusal changes nothing");
            }
            let lineage = metadata.topic("t").unwrap().lineage.as_ref().unwrap();
            let active = metadata.ranges().filter(|range| range.active.is_some());
            let spans = BTreeSet::from_iter(active.map(|range| lineage.get(range.number).unwrap().span));
            let end = spans.iter().try_fold(0, |next, span| (u64::from(span.first()) == next).then(|| u64::from(span.last()) + 1));
            prop_assert_eq!((end, lineage.iter().count()), (Some(1 << 32), metadata.ranges.len()));
        }
        let mut restored = Metadata::from_stored(metadata.to_stored()).unwrap();
        restored.set_raft_state(metadata.index, metadata.voters.clone());
        prop_assert_eq!(restored, metadata);
    }

    #[test]
    fn every_history_keeps_the_invariants(steps in prop::collection::vec(any::<(u8, u8, u8)>(), 0..80)) {
        let mut metadata = MetadataBuilder::new(3).0;
        for step in steps {
            let before = metadata.clone();
            if commit(&mut metadata, arbitrary(&before, step)).is_err() {
                prop_assert_eq!(&metadata, &before, "a refusal changes nothing");
            }

            let ids: BTreeSet<RangeId> = before.ranges().chain(metadata.ranges()).map(|range| range.id).collect();
            let differing: Vec<_> = ids.into_iter().filter(|&id| before.range(id) != metadata.range(id)).collect();
            prop_assert_eq!(metadata.changed_ranges(&before), differing);
            let labels: BTreeSet<_> = metadata.members().map(|member| member.label).collect();
            prop_assert_eq!(labels.len(), metadata.members().count());
            for range in metadata.ranges() {
                let segments = range.sealed.iter().map(|sealed| sealed.segment);
                let next = segments.skip(1).chain(range.active.as_ref().map(|active| active.segment));
                for (sealed, next) in range.sealed.iter().zip(next) {
                    prop_assert!(sealed.segment.base < sealed.end && sealed.end == next.base);
                    prop_assert!(sealed.segment.id < next.id);
                }
            }
        }
        // This counts the loads afresh, too.
        let stored = State::decode(&*metadata.to_stored().encode_to_vec()).unwrap();
        let mut restored = Metadata::from_stored(stored).unwrap();
        restored.set_raft_state(metadata.index, metadata.voters.clone());
        prop_assert_eq!(restored, metadata);
    }
}
