//! Keeps account of everything that the cluster has put, or may have put, into the object store.
//!
//! Invariant (S1, S2): from before its first byte is sent until it has been deleted, an object is in exactly one place
//! here. It begins as an **upload**. It then becomes a segment's object, a topic's manifest or the store's landmark, unless
//! it is abandoned, and it ends as **garbage**. Each step is one command, so no crash can leave an object that nobody knows of.

use std::sync::Arc;

use imbl::OrdMap;
use rangelog_peer::{
    NodeId, Nodes, ObjectId, ObjectKind, RunId, SegmentId, SegmentObject,
    messages::control::{
        self as stored, BeginUploads, Command, StoredKind, TierCommand, command::Kind, tier_command::Change,
    },
};
use rangelog_protocol::{Result, TopicId};

use super::{Metadata, Range, SealedSegment, command, meaningless_command};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Objects {
    uploads: OrdMap<ObjectId, Upload>,
    /// Oldest first.
    garbage: OrdMap<(i64, ObjectId), Garbage>,
    manifests: OrdMap<TopicId, ObjectId>,
    /// The topics whose manifests are out of date. One with this id or a higher one has been made since.
    outdated: OrdMap<TopicId, ObjectId>,
    landmark: Option<ObjectId>,
}

/// An object that one run of one node may be writing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Upload {
    pub id: ObjectId,
    pub kind: ObjectKind,
    pub node: NodeId,
    pub run: RunId,
    pub ticket: u64,
    pub multipart: Option<String>,
}

/// An object that is to be deleted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Garbage {
    pub id: ObjectId,
    pub kind: ObjectKind,
    /// By the cluster's clock.
    pub since_ms: i64,
    pub multipart: Option<String>,
    /// That topic's manifests with lower ids may list it.
    listed_before: Option<(TopicId, ObjectId)>,
}

pub(crate) fn tier_command(change: Change) -> Command {
    command(Kind::Tier(TierCommand { change: Some(change) }))
}

impl Metadata {
    /// Whether a topic exists, and has `remote.storage.enable`.
    pub fn is_tiered(&self, topic: TopicId) -> bool {
        self.topic_by_id(topic).is_some_and(|topic| topic.settings.tiering.is_some())
    }

    /// An object's name in the store.
    pub fn object_name(&self, kind: ObjectKind, object: ObjectId) -> String {
        kind.name(self.cluster.expect("only a cluster has objects"), object)
    }

    /// How many objects are yet to be deleted.
    pub fn garbage_count(&self) -> usize {
        self.objects.garbage.len()
    }

    /// The uploads whose id is `first` or higher.
    pub(crate) fn uploads_from(&self, first: ObjectId) -> impl Iterator<Item = &Upload> {
        self.objects.uploads.range(first..).map(|(_, upload)| upload)
    }

    /// Every object so far has a lower id. Ids are drawn from those of segments, which a recovery moves on.
    pub(crate) fn next_object_id(&self) -> ObjectId {
        ObjectId(self.next_segment.0)
    }

    /// The garbage from before `cutoff_ms` that no topic's newest manifest lists, oldest first.
    pub(crate) fn garbage_before(&self, cutoff_ms: i64) -> impl Iterator<Item = &Garbage> {
        let is_listed = |(topic, before)| self.is_tiered(topic) && self.objects.manifests.get(&topic) < Some(&before);
        let old = self.objects.garbage.values().take_while(move |garbage| garbage.since_ms <= cutoff_ms);
        old.filter(move |garbage| !garbage.listed_before.is_some_and(is_listed))
    }

    /// The topics that need a new manifest.
    pub fn outdated_manifests(&self) -> impl Iterator<Item = TopicId> {
        self.objects.outdated.keys().copied()
    }

    /// The name of the object that marks the cluster's store. It is the first to be stored, and the last to go.
    pub fn landmark(&self) -> Option<String> {
        self.objects.landmark.map(|landmark| self.object_name(ObjectKind::Landmark, landmark))
    }

    /// The landmark, if the store has nothing else and no topic is tiered.
    pub(crate) fn lone_landmark(&self) -> Option<ObjectId> {
        let Objects { uploads, garbage, manifests, outdated, landmark } = &self.objects;
        let is_idle = uploads.is_empty() && garbage.is_empty() && manifests.is_empty() && outdated.is_empty();
        landmark.filter(|_| is_idle && self.ranges().all(|range| range.sealed.tiered() == 0))
    }

    pub(super) fn change_tier(&mut self, command: &TierCommand) -> Result<()> {
        match command.change.as_ref().ok_or_else(meaningless_command)? {
            Change::Begin(BeginUploads { upload, count }) => {
                let upload = Upload::from(upload.as_ref().ok_or_else(meaningless_command)?);
                for _ in 0..*count {
                    let id = self.next_object_id();
                    self.next_segment = SegmentId(id.0 + 1);
                    self.objects.uploads.insert(id, Upload { id, ..upload.clone() });
                }
            }
            Change::NoteMultipart(note) => {
                let upload = self.objects.uploads.get_mut(&ObjectId(note.object));
                upload.into_iter().for_each(|upload| upload.multipart = Some(note.multipart.clone()));
            }
            Change::Abandon(abandoned) => abandoned.objects.iter().for_each(|&id| self.abandon_upload(ObjectId(id))),
            Change::Forget(deleted) => {
                deleted
                    .garbage
                    .iter()
                    .for_each(|it| _ = self.objects.garbage.remove(&(it.since_ms, ObjectId(it.object))));
            }
            Change::RecordManifest(manifest) => {
                self.record_manifest(TopicId(manifest.topic), ObjectId(manifest.object))
            }
            Change::Restore(restore) => self.restore(restore)?,
            &Change::RecordLandmark(landmark) => {
                if self.objects.landmark.is_none() && self.adopt_upload(ObjectId(landmark)) {
                    self.objects.landmark = Some(ObjectId(landmark));
                }
            }
            &Change::DiscardLandmark(landmark) => {
                if self.lone_landmark() == Some(ObjectId(landmark)) {
                    self.objects.landmark = None;
                    self.discard(self.garbage(ObjectKind::Landmark, ObjectId(landmark)));
                }
            }
        }
        Ok(())
    }

    /// Gives a segment its object. If that comes too late, the object stays an upload until its node abandons it.
    pub(super) fn tier(&mut self, range: &mut Range, segment: SegmentId, object: SegmentObject) {
        let is_wanted = range.finished_segment(segment).is_some_and(|it| it.object.is_none() && it.needs_copies());
        if !is_wanted || !self.is_tiered(range.topic) || !self.objects.uploads.contains_key(&object.id) {
            return;
        }
        if let Some(replacement) = range.replacement_mut(segment) {
            replacement.output.object = Some(Arc::new(object));
            return;
        }
        self.adopt_upload(object.id);
        self.edit_sealed(range, segment, |sealed| sealed.object = Some(Arc::new(object)));
        self.outdate_manifest(range.topic);
    }

    pub(super) fn release(&mut self, range: &mut Range, segment: SegmentId, object: ObjectId) {
        if self.is_tiered(range.topic) && has_both(range, segment, object) {
            self.edit_sealed(range, segment, |sealed| {
                sealed.replicas = Nodes::default();
                sealed.holders = Nodes::default();
                sealed.revision += 1;
            });
        }
    }

    /// A tiered topic's segment keeps its object unless a node could upload another.
    pub(super) fn untier(&mut self, range: &mut Range, segment: SegmentId, object: ObjectId) {
        if let Some(sealed) = range.sealed_segment(segment).filter(|_| has_both(range, segment, object))
            && (self.copies_of(sealed) > 0 || !self.is_tiered(range.topic))
        {
            self.discard_object_of(range.topic, sealed);
            self.edit_sealed(range, segment, |sealed| sealed.object = None);
        }
    }

    /// Takes an upload off its list, for the caller to keep elsewhere. Returns whether it was still there.
    pub(super) fn adopt_upload(&mut self, object: ObjectId) -> bool {
        self.objects.uploads.remove(&object).is_some()
    }

    pub(super) fn discard_object_of(&mut self, topic: TopicId, sealed: &SealedSegment) {
        if let Some(object) = &sealed.object {
            let listed_before = Some((topic, self.next_object_id()));
            self.discard(Garbage { listed_before, ..self.garbage(ObjectKind::Segment, object.id) });
            self.outdate_manifest(topic);
        }
    }

    /// Notes that a topic has changed. If it is gone or no longer tiered, its manifest goes.
    pub(super) fn outdate_manifest(&mut self, topic: TopicId) {
        if self.is_tiered(topic) {
            self.objects.outdated.insert(topic, self.next_object_id());
            return;
        }
        self.objects.outdated.remove(&topic);
        if let Some(manifest) = self.objects.manifests.remove(&topic) {
            self.discard(self.garbage(ObjectKind::Manifest, manifest));
        }
    }

    fn record_manifest(&mut self, topic: TopicId, manifest: ObjectId) {
        let is_newest = self.is_tiered(topic) && self.objects.manifests.get(&topic) < Some(&manifest);
        if !is_newest || !self.adopt_upload(manifest) {
            return;
        }
        if let Some(earlier) = self.objects.manifests.insert(topic, manifest) {
            self.discard(self.garbage(ObjectKind::Manifest, earlier));
        }
        if self.objects.outdated.get(&topic).is_some_and(|&least| manifest >= least) {
            self.objects.outdated.remove(&topic);
        }
    }

    fn abandon_upload(&mut self, id: ObjectId) {
        if let Some(Upload { kind, multipart, .. }) = self.objects.uploads.remove(&id) {
            self.discard(Garbage { multipart, ..self.garbage(kind, id) });
        }
    }

    fn garbage(&self, kind: ObjectKind, id: ObjectId) -> Garbage {
        Garbage { id, kind, since_ms: self.clock_ms().unwrap_or_default(), multipart: None, listed_before: None }
    }

    fn discard(&mut self, garbage: Garbage) {
        self.objects.garbage.insert((garbage.since_ms, garbage.id), garbage);
    }
}

/// Whether a sealed segment has this object, and its local copies too.
fn has_both(range: &Range, segment: SegmentId, object: ObjectId) -> bool {
    let has_it = |sealed: &SealedSegment| sealed.object.as_ref().is_some_and(|it| it.id == object);
    range.sealed_segment(segment).is_some_and(|sealed| has_it(sealed) && !sealed.is_released())
}

impl Objects {
    /// A state that has nothing else.
    pub fn to_stored(&self) -> stored::State {
        let pairs = |pairs: &OrdMap<TopicId, ObjectId>| pairs.iter().map(|(&topic, &id)| pair((topic, id))).collect();
        stored::State {
            uploads: self.uploads.values().map(Into::into).collect(),
            garbage: self.garbage.values().map(Into::into).collect(),
            manifests: pairs(&self.manifests),
            outdated: pairs(&self.outdated),
            landmark: self.landmark.map(|landmark| landmark.0),
            ..stored::State::default()
        }
    }

    pub fn from_stored(state: &stored::State) -> Self {
        Self {
            uploads: state.uploads.iter().map(Upload::from).map(|it| (it.id, it)).collect(),
            garbage: state.garbage.iter().map(Garbage::from).map(|it| ((it.since_ms, it.id), it)).collect(),
            manifests: state.manifests.iter().map(unpair).collect(),
            outdated: state.outdated.iter().map(unpair).collect(),
            landmark: state.landmark.map(ObjectId),
        }
    }
}

fn pair((topic, object): (TopicId, ObjectId)) -> stored::TopicManifest {
    stored::TopicManifest { topic: topic.0, object: object.0 }
}

fn unpair(stored: &stored::TopicManifest) -> (TopicId, ObjectId) {
    (TopicId(stored.topic), ObjectId(stored.object))
}

impl From<&Upload> for stored::Upload {
    fn from(upload: &Upload) -> Self {
        Self {
            object: upload.id.0,
            kind: StoredKind::from(upload.kind).into(),
            node: upload.node.0,
            run: upload.run.0,
            ticket: upload.ticket,
            multipart: upload.multipart.clone(),
        }
    }
}

impl From<&stored::Upload> for Upload {
    fn from(stored: &stored::Upload) -> Self {
        Self {
            id: ObjectId(stored.object),
            kind: stored.kind().into(),
            node: NodeId(stored.node),
            run: RunId(stored.run),
            ticket: stored.ticket,
            multipart: stored.multipart.clone(),
        }
    }
}

impl From<&Garbage> for stored::Garbage {
    fn from(garbage: &Garbage) -> Self {
        Self {
            object: garbage.id.0,
            since_ms: garbage.since_ms,
            kind: StoredKind::from(garbage.kind).into(),
            multipart: garbage.multipart.clone(),
            listed_before: garbage.listed_before.map(pair),
        }
    }
}

impl From<&stored::Garbage> for Garbage {
    fn from(stored: &stored::Garbage) -> Self {
        Self {
            id: ObjectId(stored.object),
            kind: stored.kind().into(),
            since_ms: stored.since_ms,
            multipart: stored.multipart.clone(),
            listed_before: stored.listed_before.as_ref().map(unpair),
        }
    }
}
