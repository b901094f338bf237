//! Brings another cluster's tiered topics back from the object store.
//!
//! Promise: that cluster's objects are only read. They are copied to names of this cluster, so a restore may be tried
//! while the other cluster runs, and may be repeated. A topic appears in one command, with all of its segments.

use std::{collections::BTreeMap, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use rangelog_peer::{
    ObjectId, ObjectKind,
    messages::control::{self as stored, Command, Manifest, Restore, tier_command::Change},
};
use rangelog_protocol::{ClusterId, ErrorKind, FormatLevel, Offset, Result};
use rangelog_runtime::objects::{ObjectError, ObjectStore, has_object};

use super::{REQUESTS_AT_ONCE, Uploads, manifest, sharing};
use crate::{
    Loss,
    context::Context,
    metadata::{decode_part, tier_command},
};

/// The command travels as one Raft entry. This is about 700,000 segments of a partitioned topic.
const MAX_COMMAND_BYTES: usize = 48 << 20;

/// What other clusters have left in the store.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restorables {
    /// By cluster, and then by name.
    pub topics: Vec<Restorable>,
    /// What is wrong with each manifest that cannot be read.
    pub problems: Vec<String>,
}

/// A tiered topic of another cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restorable {
    /// That cluster.
    pub cluster: ClusterId,
    /// Its name.
    pub topic: String,
    /// The size of its tiered segments.
    pub bytes: u64,
    /// When its newest manifest was written, by the wall clock.
    pub written_ms: i64,
    /// That manifest's name.
    pub manifest: String,
}

/// A request to restore one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Restoration {
    /// As [`Restorable::manifest`].
    pub manifest: String,
    /// How many replicas it is to have, if not as many as it had.
    pub replicas: Option<u32>,
    /// Whether to leave out the segments whose objects are missing.
    pub accept_loss: bool,
}

/// What came back of a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Restored {
    /// Its name.
    pub topic: String,
    /// By number.
    pub ranges: Vec<RestoredRange>,
    /// The segments that were left out.
    pub losses: Vec<Loss>,
}

/// What came back of a range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RestoredRange {
    /// Its number.
    pub number: u32,
    /// It goes on at their end.
    pub offsets: std::ops::Range<Offset>,
}

pub(crate) async fn list(context: &Context) -> Result<Restorables> {
    let store = &**context.runtime.objects();
    let own = context.refresh().await?.cluster_id();
    let clusters = store.list("").await?.into_iter().filter_map(|name| u64::from_str_radix(&name, 16).ok());
    let mut names = Vec::new();
    for cluster in Vec::from_iter(clusters.map(ClusterId).filter(|&cluster| Some(cluster) != own)) {
        let directory = ObjectKind::Manifest.directory(cluster);
        names.extend(store.list(&directory).await?.into_iter().map(|name| format!("{directory}/{name}")));
    }
    // A name ends in its id, so the later manifests of a topic take the place of the earlier ones.
    names.sort_unstable();
    let mut described = stream::iter(names).map(|name| describe(store, name)).buffered(REQUESTS_AT_ONCE);
    let mut newest = BTreeMap::new();
    let mut problems = Vec::new();
    while let Some(outcome) = described.next().await {
        match outcome {
            Ok(None) => {}
            Ok(Some(found)) => _ = newest.insert((found.cluster, found.topic.clone()), found),
            Err(error) if error.kind().is_transient() => return Err(error),
            Err(error) => problems.push(error.message().to_owned()),
        }
    }
    Ok(Restorables { topics: newest.into_values().collect(), problems })
}

/// `None` if the manifest has been deleted since it was listed, as a running cluster does with its old ones.
async fn describe(store: &dyn ObjectStore, name: String) -> Result<Option<Restorable>> {
    let Manifest { cluster, wall_ms, topic, .. } = match manifest::read(store, &name).await {
        Err(_) if !has_object(store, &name).await? => return Ok(None),
        read => read?,
    };
    let topic = topic.unwrap_or_default();
    let bytes = ranges_of(&topic)?.iter().flat_map(|range| &range.sealed).map(|sealed| sealed.bytes).sum();
    Ok(Some(Restorable { cluster: ClusterId(cluster), topic: topic.name, bytes, written_ms: wall_ms, manifest: name }))
}

pub(crate) async fn restore(context: &Arc<Context>, request: Restoration) -> Result<Restored> {
    let store = &**context.runtime.objects();
    let metadata = context.refresh().await?;
    metadata.require_level(FormatLevel::TWO, "restoring a topic")?;
    let Manifest { cluster, clock_ms, topic, .. } = manifest::read(store, &request.manifest).await?;
    let mut topic = topic.unwrap_or_default();
    topic.replicas = request.replicas.unwrap_or(topic.replicas);
    let mut ranges = ranges_of(&topic)?;
    let active_ranges = ranges.iter().filter(|range| range.active.is_some()).count() as u32;
    let mut restore = Restore { topic: Some(topic.clone()), active_ranges, placements: Vec::new() };
    metadata.check_restore(&restore)?;
    if restore.encoded_len() > MAX_COMMAND_BYTES {
        let why =
            format!("its list of segments is over {} MiB, which is more than a restore takes", MAX_COMMAND_BYTES >> 20);
        return Err(ErrorKind::InvalidArgument.error(why));
    }
    sharing::check(context).await?;

    let count = ranges.iter().map(|range| range.sealed.len()).sum();
    let uploads = Uploads::begin(context, ObjectKind::Segment, count).await?;
    let objects = ranges.iter_mut().flat_map(|range| &mut range.sealed).map(|sealed| &mut sealed.object);
    let copier = Copier { store, cluster: ClusterId(cluster), accept_loss: request.accept_loss };
    let copies = Vec::from_iter(objects.zip(&uploads.objects).map(|(object, to)| copier.copy(object, to)));
    stream::iter(copies).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;

    let losses = ranges.iter_mut().flat_map(|range| take_losses(&topic.name, range)).collect();
    let shift_ms = context.metadata().clock_ms().unwrap_or(clock_ms) - clock_ms;
    ranges.iter_mut().for_each(|range| redate(range, shift_ms));
    let restored = Restored { topic: topic.name.clone(), ranges: ranges.iter().map(extent).collect(), losses };
    topic.ranges = ranges.iter().map(|range| range.encode_to_vec().into()).collect();
    restore.topic = Some(topic);
    let once = Command { request: context.runtime.random().max(1), ..tier_command(Change::Restore(restore)) };
    context.propose(vec![once]).await.map(|()| restored)
}

struct Copier<'a> {
    store: &'a dyn ObjectStore,
    cluster: ClusterId,
    accept_loss: bool,
}

impl Copier<'_> {
    /// Copies an object and gives it the copy's id, or takes it away if it is lost and that is accepted.
    async fn copy(&self, object: &mut Option<stored::SegmentObject>, (id, to): &(ObjectId, String)) -> Result<()> {
        let original = rangelog_peer::SegmentObject::from(object.take().unwrap_or_default());
        let from = ObjectKind::Segment.name(self.cluster, original.id);
        let copied = async {
            self.store.copy(&from, to).await?;
            let is_whole = self.store.size_of(to).await? == original.size();
            is_whole.then_some(()).ok_or_else(|| ObjectError::Missing(format!("object {from} has the wrong size")))
        };
        match copied.await {
            Ok(()) => *object = Some(stored::SegmentObject { id: id.0, ..original.into() }),
            Err(ObjectError::Missing(_)) if self.accept_loss => {}
            Err(ObjectError::Missing(why)) => {
                return Err(ErrorKind::Damaged.error(format!("{why}; to restore the rest, add --accept-loss")));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }
}

fn ranges_of(topic: &stored::Topic) -> Result<Vec<stored::Range>> {
    topic.ranges.iter().map(decode_part).collect()
}

/// Removes the segments that have no object.
fn take_losses(topic: &str, range: &mut stored::Range) -> Vec<Loss> {
    let lost = range.sealed.extract_if(.., |sealed| sealed.object.is_none());
    let loss = |lost: stored::SealedSegment| Loss {
        topic: topic.to_owned(),
        range: range.number,
        from: Offset(lost.base),
        until: Some(Offset(lost.end)),
    };
    let losses = Vec::from_iter(lost.map(loss));
    // A reader must be able to finish a sealed range, even one that has lost its last segment.
    if let Some(kin) = range.kin.as_mut().filter(|kin| kin.end.is_some() && !losses.is_empty()) {
        kin.end = Some(range.sealed.last().map_or(range.start, |last| last.end));
    }
    losses
}

/// Keeps everything as old as it was when the manifest was written. A restore a week later must not expire at once.
fn redate(range: &mut stored::Range, shift_ms: i64) {
    for sealed in &mut range.sealed {
        sealed.stored_at += shift_ms;
        sealed.rewritten.iter_mut().for_each(|rewritten| rewritten.first_stored_at += shift_ms);
    }
    range.kin.iter_mut().filter(|kin| kin.end.is_some()).for_each(|kin| kin.sealed_at += shift_ms);
    range.cleaning.iter_mut().flat_map(|it| &mut it.tombstones).for_each(|it| it.since_ms += shift_ms);
}

fn extent(range: &stored::Range) -> RestoredRange {
    let sealed_end = range.sealed.last().map_or(range.start, |last| last.end);
    let end = range.active.as_ref().map_or(sealed_end, |active| active.base);
    RestoredRange { number: range.number, offsets: Offset(range.start)..Offset(end) }
}
