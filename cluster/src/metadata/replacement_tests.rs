use std::sync::Arc;

use prost::Message;
use rangelog_peer::{
    NodeId, RangeId, SegmentId,
    messages::control::{
        AlterTopic, Flag, Pass, ReportCopy, Setting, Stage, State, command::Kind, range_command::Change,
    },
};
use rangelog_protocol::{Offset, TopicId};

use super::{
    Metadata, Purge, Range, Rewritten, command, store_offer,
    tests::{commit, roll, status, with_topic},
};

const RANGE: RangeId = RangeId(1);

/// Four members, and a range with three sealed segments of ten records, each on three of them.
fn three_segments() -> Metadata {
    let mut metadata = with_topic(4, 1, 3);
    (0..3).for_each(|_| roll(&mut metadata, RANGE, 10));
    metadata
}

fn range(metadata: &Metadata) -> &Range {
    metadata.range(RANGE).unwrap()
}

fn ends(metadata: &Metadata) -> Vec<u64> {
    range(metadata).sealed.iter().map(|sealed| sealed.end.0).collect()
}

/// Makes a change to the replacement, or else to the first segment. The outcome must survive being stored.
fn change(metadata: &mut Metadata, change: Change) {
    let segment = metadata.replacement_in(RANGE).map_or(&range(metadata).sealed[0], |it| &it.output).segment;
    metadata.apply(&range(metadata).command(segment.id, change)).unwrap();
    let mut restored = Metadata::from_stored(State::decode(&*metadata.to_stored().encode_to_vec()).unwrap()).unwrap();
    restored.set_raft_state(metadata.index, metadata.voters.clone());
    assert_eq!(restored, *metadata);
}

/// Has node 1 write a replacement of the first two segments, which claims to end at `end`.
fn offer(metadata: &mut Metadata, end: u64) {
    change(metadata, Change::Stage(Stage { writer: 1, run: 1, replicas: vec![1, 2, 3] }));
    let mut written = metadata.replacement_in(RANGE).unwrap().clone();
    written.inputs = range(metadata).sealed.iter().take(2).map(|sealed| sealed.segment.id).collect();
    written.purge = Some(Purge { end: Offset(15), pass: 2 });
    written.output.end = Offset(end);
    written.output.holders = vec![NodeId(1)].into();
    written.output.rewritten = Some(Arc::new(Rewritten { records: 1, records_end: Offset(5), first_stored_at: 0 }));
    change(metadata, Change::Offer(store_offer(&written)));
}

fn copied_by(node: u64) -> Change {
    Change::ReportCopy(ReportCopy { node, revision: 0, held: true })
}

#[test]
fn inputs_go_only_once_the_output_has_as_many_copies_as_they_had_on_dead_nodes_too() {
    let mut metadata = three_segments();
    let dead = status(&metadata, range(&metadata).sealed[0].holders[2], false, false);
    commit(&mut metadata, dead).unwrap();
    offer(&mut metadata, 20);
    for node in [2, 2, 4] {
        change(&mut metadata, copied_by(node));
        assert_eq!((ends(&metadata), range(&metadata).cleaning().purge), (vec![10, 20, 30], None));
    }
    let before = metadata.clone();
    change(&mut metadata, copied_by(3));

    let range = range(&metadata);
    assert_eq!(ends(&metadata), [20, 30]);
    assert!(range.replacement.is_none() && metadata.has_lost_segments(&before));
    assert!(range.sealed[0].segment.id > range.active.as_ref().unwrap().segment.id);
    assert_eq!(range.sealed_with_records_from(Offset(5)).map(|sealed| sealed.end), Some(Offset(30)));
    let is_told = |(position, passes)| range.cleaning().has_purged_for(Offset(position), passes);
    assert_eq!([(14, 1), (15, 1), (14, 2)].map(is_told), [true, false, false]);
}

#[test]
fn an_output_is_discarded_if_it_does_not_cover_its_inputs_or_loses_one_or_the_policy_changes() {
    let mut short = three_segments();
    offer(&mut short, 19);
    assert_eq!((ends(&short), short.replacement_in(RANGE)), (vec![10, 20, 30], None));

    let mut trimmed = three_segments();
    offer(&mut trimmed, 20);
    trimmed.apply(&range(&trimmed).command(SegmentId(0), Change::AdvanceStart(10))).unwrap();
    assert_eq!((ends(&trimmed), trimmed.replacement_in(RANGE)), (vec![20, 30], None));

    let mut altered = three_segments();
    offer(&mut altered, 20);
    let settings = vec![Setting { key: "cleanup.policy".into(), value: "compact".into() }];
    let alter = AlterTopic { name: "t".into(), settings, ..AlterTopic::default() };
    commit(&mut altered, command(Kind::AlterTopic(alter))).unwrap();
    assert_eq!(altered.replacement_in(RANGE), None);
}

#[test]
fn a_range_has_one_replacement_at_a_time_and_the_next_has_a_new_id() {
    let mut metadata = three_segments();
    let stage = |metadata: &mut Metadata, writer| {
        let stage = Change::Stage(Stage { writer, run: 1, replicas: vec![1, 2, 3] });
        metadata.apply(&range(metadata).command(range(metadata).sealed[0].segment.id, stage)).unwrap();
        metadata.replacement_in(RANGE).map(|it| (it.writer, it.output.segment.id)).unwrap()
    };
    let first = stage(&mut metadata, 1);
    assert_eq!(stage(&mut metadata, 2), first);
    change(&mut metadata, Change::Discard(Flag {}));
    assert!(stage(&mut metadata, 1).1 > first.1);
}

#[test]
fn a_late_pass_takes_nothing_back_and_many_passes_keep_few_entries() {
    let mut metadata = three_segments();
    let mut pass = |end, purged_to| {
        change(&mut metadata, Change::RecordPass(Pass { end, has_tombstones: true, purged_to }));
        let cleaning = range(&metadata).cleaning();
        (cleaning.cleaned_to.0, Vec::from_iter(cleaning.tombstones.iter().map(|it| (it.end.0, it.pass))))
    };
    assert_eq!(pass(10, 0), (10, vec![(10, 1)]));
    assert_eq!(pass(5, 0), (10, vec![(10, 1)]));
    assert_eq!(pass(20, 10), (20, vec![(20, 3)]));
    let (_, entries) = (21..100).fold((0, Vec::new()), |_, end| pass(end, 0));
    assert_eq!((entries.len(), entries[0], entries[31]), (32, (20, 3), (99, 82)));
    assert_eq!(metadata.passes(TopicId(1)), 82);
}

#[test]
fn retention_that_is_overtaken_by_a_replacement_moves_no_start_into_the_output() {
    let mut metadata = three_segments();
    let expiry = range(&metadata).command(range(&metadata).sealed[0].segment.id, Change::AdvanceStart(10));
    offer(&mut metadata, 20);
    [2, 3].into_iter().for_each(|node| change(&mut metadata, copied_by(node)));
    metadata.apply(&expiry).unwrap();
    assert_eq!((range(&metadata).start, ends(&metadata)), (Offset(0), vec![20, 30]));
}

#[test]
fn a_range_that_has_lost_all_its_segments_waits_for_no_cleaner() {
    let mut metadata = three_segments();
    change(&mut metadata, Change::RecordPass(Pass { end: 30, has_tombstones: true, purged_to: 0 }));
    change(&mut metadata, Change::Obstacle("node 2 is down".into()));
    change(&mut metadata, Change::AdvanceStart(30));
    change(&mut metadata, Change::Expire(Flag {}));
    let cleaning = range(&metadata).cleaning();
    assert_eq!((&cleaning.tombstones[..], &cleaning.obstacle), (&[][..], &None));
}
