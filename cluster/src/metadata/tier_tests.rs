use std::sync::Arc;

use prost::Message;
use rangelog_peer::{
    ObjectId, RangeId, SegmentObject,
    messages::control::{
        AlterTopic, BeginUploads, Flag, ObjectIds, Setting, Stage, State, TopicManifest, Upload, command::Kind,
        range_command::Change, tier_command,
    },
};
use rangelog_protocol::Offset;

use super::{
    Metadata, Range, Rewritten, command, store_offer,
    tests::{commit, roll, with_topic},
};

const RANGE: RangeId = RangeId(1);

/// One member, and a tiered topic whose range has three sealed segments of ten records.
fn three_segments() -> Metadata {
    let mut metadata = with_topic(1, 1, 1);
    let settings = vec![Setting { key: "remote.storage.enable".to_owned(), value: "true".to_owned() }];
    commit(
        &mut metadata,
        command(Kind::AlterTopic(AlterTopic { name: "t".to_owned(), settings, ..AlterTopic::default() })),
    )
    .unwrap();
    (0..3).for_each(|_| roll(&mut metadata, RANGE, 10));
    metadata
}

fn range(metadata: &Metadata) -> &Range {
    metadata.range(RANGE).unwrap()
}

/// The outcome must survive being stored.
fn apply(metadata: &mut Metadata, command: rangelog_peer::messages::control::Command) {
    metadata.apply(&command).unwrap();
    let mut restored = Metadata::from_stored(State::decode(&*metadata.to_stored().encode_to_vec()).unwrap()).unwrap();
    restored.set_raft_state(metadata.index, metadata.voters.clone());
    assert_eq!(restored, *metadata);
}

/// Makes a change to the replacement, or else to the first segment.
fn change(metadata: &mut Metadata, change: Change) {
    let segment = metadata.replacement_in(RANGE).map_or(&range(metadata).sealed[0], |it| &it.output).segment;
    apply(metadata, range(metadata).command(segment.id, change));
}

fn begin(metadata: &mut Metadata) -> ObjectId {
    let id = metadata.next_object_id();
    apply(
        metadata,
        super::tier_command(tier_command::Change::Begin(BeginUploads { upload: Some(Upload::default()), count: 1 })),
    );
    id
}

fn abandon(metadata: &mut Metadata, object: ObjectId) {
    apply(metadata, super::tier_command(tier_command::Change::Abandon(ObjectIds { objects: vec![object.0] })));
}

fn finish(metadata: &mut Metadata, id: ObjectId) {
    change(metadata, Change::Tier(SegmentObject { id, frames_len: 1, index_len: 1, index_checksum: 1 }.into()));
}

fn record_manifest(metadata: &mut Metadata, object: ObjectId) {
    let manifest = TopicManifest { topic: range(metadata).topic.0, object: object.0 };
    apply(metadata, super::tier_command(tier_command::Change::RecordManifest(manifest)));
}

fn deletable(metadata: &Metadata) -> Vec<ObjectId> {
    metadata.garbage_before(i64::MAX).map(|garbage| garbage.id).collect()
}

#[test]
fn an_upload_is_adopted_or_abandoned_by_whichever_command_comes_first() {
    let mut metadata = three_segments();
    let [abandoned, first, second] = [(); 3].map(|()| begin(&mut metadata));
    abandon(&mut metadata, abandoned);
    [abandoned, first, second].into_iter().for_each(|object| finish(&mut metadata, object));
    [first, second].into_iter().for_each(|object| abandon(&mut metadata, object));

    assert_eq!(range(&metadata).sealed[0].object.as_ref().map(|object| object.id), Some(first));
    assert_eq!(deletable(&metadata), [abandoned, second]);
}

#[test]
fn a_segment_never_loses_both_its_local_copies_and_its_object() {
    for commands in [[Change::Release, Change::Untier], [Change::Untier, Change::Release]] {
        let mut metadata = three_segments();
        let object = begin(&mut metadata);
        finish(&mut metadata, object);
        commands.into_iter().for_each(|command| change(&mut metadata, command(object.0)));
        let sealed = &range(&metadata).sealed[0];
        assert_eq!(sealed.object.is_some(), sealed.holders.is_empty());
    }
}

#[test]
fn an_expired_object_stays_until_a_manifest_from_after_its_expiry_is_in_place() {
    let mut metadata = three_segments();
    let object = begin(&mut metadata);
    finish(&mut metadata, object);
    let early = begin(&mut metadata);
    change(&mut metadata, Change::AdvanceStart(10));
    record_manifest(&mut metadata, early);
    assert_eq!((deletable(&metadata), metadata.outdated_manifests().count()), (vec![], 1));

    let late = begin(&mut metadata);
    record_manifest(&mut metadata, late);
    assert_eq!((deletable(&metadata), metadata.outdated_manifests().count()), (vec![object, early], 0));
}

#[test]
fn a_tiered_input_is_replaced_only_by_an_output_whose_object_has_not_been_abandoned() {
    let mut metadata = three_segments();
    let input = begin(&mut metadata);
    finish(&mut metadata, input);
    let offer = |metadata: &mut Metadata| {
        change(metadata, Change::Stage(Stage { writer: 1, run: 1, replicas: vec![1] }));
        let mut written = metadata.replacement_in(RANGE).unwrap().clone();
        written.inputs = range(metadata).sealed.iter().take(2).map(|sealed| sealed.segment.id).collect();
        written.output.end = Offset(20);
        written.output.holders = written.output.replicas.clone();
        written.output.rewritten = Some(Arc::new(Rewritten { records: 1, records_end: Offset(5), first_stored_at: 0 }));
        change(metadata, Change::Offer(store_offer(&written)));
        begin(metadata)
    };
    let abandoned = offer(&mut metadata);
    abandon(&mut metadata, abandoned);
    finish(&mut metadata, abandoned);
    assert_eq!(range(&metadata).sealed.len(), 3);
    change(&mut metadata, Change::Discard(Flag {}));

    let output = offer(&mut metadata);
    finish(&mut metadata, output);
    assert_eq!((range(&metadata).sealed.len(), metadata.uploads_from(ObjectId(0)).count()), (2, 0));
}
