//! Topics, with their ranges, segments and replicas.
//!
//! Ends come from this node's horizons, so that a range without a primary is still shown, as it was last heard of.
//! A node without a leader cannot know which copies are sound, and does not say.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::{join, join_all};
use rangelog_access::{Need, Principal};
use rangelog_broker::{ReadPath, TopicSize, Usage};
use rangelog_cluster::{Metadata, Range, Topic};
use rangelog_peer::NodeId;
use rangelog_protocol::{
    Offset, Result,
    access::Permission,
    kafka_settings::{KafkaSetting, TAKES_DEAD_LETTERS},
    topic::is_dead_letter_name,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::query::{Page, Query};
use crate::{Backend, shared::oldest_transactions};

/// How long primaries have to bring the horizons up to date.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A list asks about no more of a topic's ranges than this, and leaves the rest to the reconcile cycle.
const PROBED_PER_TOPIC: usize = 64;
/// Only this many of a range's newest sealed segments are drawn.
const SEGMENTS_SHOWN: usize = 16;

pub(super) async fn list(backend: &Backend, who: &Principal, query: &Query) -> Result<Value> {
    let Backend { cluster, reads, usage, .. } = backend;
    let metadata = cluster.metadata();
    let filter = query.text("filter").to_lowercase();
    let only_letters = query.flag("letters")?;
    let is_wanted = |topic: &Topic| {
        let has_letters = || {
            is_dead_letter_name(&topic.name) || topic.overrides.get(TAKES_DEAD_LETTERS).is_some_and(|it| it == "true")
        };
        topic.name.to_lowercase().contains(&filter) && (!only_letters || has_letters()) && who.sees_topic(&topic.name)
    };
    let topics = Vec::from_iter(metadata.topics().filter(|topic| is_wanted(topic)));
    let (shown, paging) = query.page()?.of(&topics);
    let ranges = Vec::from_iter(shown.iter().map(|topic| ranges_of(&metadata, topic)));
    let probes =
        shown.iter().zip(&ranges).map(|(topic, all)| probe(reads, topic, &all[..all.len().min(PROBED_PER_TOPIC)]));
    let (_, sizes) = join(join_all(Vec::from_iter(probes)), sizes_of(usage, shown)).await;
    let has_leader = cluster.leader().is_some();
    let rows = shown.iter().zip(&ranges).zip(sizes).map(|((topic, ranges), size)| {
        let under_replicated = ranges.iter().map(|range| metadata.under_replicated_in(range));
        let records = ranges.iter().map(|range| metadata.records_from(range, range.start, end_of(reads, range)));
        json!({
            "name": topic.name,
            "replicas": topic.replicas,
            "elastic": topic.lineage.is_some(),
            "ranges": ranges.iter().filter(|range| range.active.is_some()).count(),
            "records": records.fold(0, u64::saturating_add),
            "bytes": size.bytes,
            "mirror": topic.mirror,
            "under_replicated": has_leader.then(|| under_replicated.sum::<u64>()),
        })
    });
    Ok(json!({ "topics": Vec::from_iter(rows), "paging": paging }))
}

pub(super) async fn describe(backend: &Backend, who: &Principal, name: &str, page: Page) -> Result<Value> {
    let topic = backend.topics.get(name).await?;
    let metadata = backend.cluster.metadata();
    let ranges = ranges_of(&metadata, &topic);
    let (shown, paging) = page.of(&ranges);
    let ((), mut sizes) = join(probe(&backend.reads, &topic, shown), sizes_of(&backend.usage, &[&topic])).await;
    let size = sizes.remove(0);
    let oldest = oldest_transactions(&backend.reads, who, shown, backend.runtime.now_ms()).await;
    let has_leader = backend.cluster.leader().is_some();
    let states = ranges.iter().filter_map(|range| state(&metadata, range, has_leader).chars().next());
    let rows = shown.iter().map(|range| {
        let mut row = row(&metadata, &topic, range, end_of(&backend.reads, range), has_leader);
        row["stable"] = json!(stable_of(&backend.reads, range));
        row["oldest_transaction"] =
            json!(oldest.get(&range.number).map(|it| json!({ "id": it.id, "age_ms": it.age_ms })));
        row
    });
    let elasticity = topic.lineage.iter().flat_map(|_| topic.settings.elasticity.entries());
    // Kafka's own settings have no entries, and are shown where they were given.
    let given = topic.overrides.iter().filter(|(key, _)| KafkaSetting::named(key).is_some());
    let settings =
        topic.settings.entries().into_iter().chain(elasticity).chain(given.map(|(key, it)| (&**key, it.clone())));
    let sees_settings = who.may(Need::Topic(Permission::DescribeConfigs, name));
    Ok(json!({
        "name": topic.name,
        "replicas": topic.replicas,
        "elastic": topic.lineage.is_some(),
        "topic_id": topic.id.0,
        "mirror": topic.mirror,
        "bytes": size.bytes,
        "node_bytes": Vec::from_iter(size.by_node),
        "overrides": sees_settings.then_some(&topic.overrides),
        "compacted": topic.settings.compaction.is_some(),
        "settings": BTreeMap::from_iter(settings.filter(|_| sees_settings)),
        "active_ranges": ranges.iter().filter(|range| range.active.is_some()).count(),
        // A few bytes for each of all the ranges, from which the map is drawn.
        "primaries": Vec::from_iter(ranges.iter().map(|range| primary(&metadata, range))),
        "numbers": topic.lineage.as_ref().map(|_| Vec::from_iter(ranges.iter().map(|range| range.number))),
        "states": String::from_iter(states),
        "ranges": Vec::from_iter(rows),
        "paging": paging,
    }))
}

/// A topic's ranges, by number.
pub(super) fn ranges_of(metadata: &Metadata, topic: &Topic) -> Vec<Arc<Range>> {
    topic.ranges.ids().filter_map(|id| metadata.range(id).cloned()).collect()
}

/// A node that hangs does not hold up the page.
async fn sizes_of(usage: &Usage, topics: &[&Arc<Topic>]) -> Vec<TopicSize> {
    timeout(2 * PROBE_TIMEOUT, usage.sizes(topics)).await.unwrap_or_else(|_| vec![TopicSize::default(); topics.len()])
}

async fn probe(reads: &ReadPath, topic: &Topic, ranges: &[Arc<Range>]) {
    let numbers = Vec::from_iter(ranges.iter().map(|range| range.number));
    _ = timeout(PROBE_TIMEOUT, reads.end_offsets(topic, &numbers)).await;
}

pub(super) fn end_of(reads: &ReadPath, range: &Range) -> Offset {
    let base = range.active.as_ref().map_or(range.sealed_end(), |active| active.segment.base);
    reads.horizons.get(range.id).unwrap_or_default().commit.max(base).max(range.start)
}

/// Where a reader of committed records stops.
pub(super) fn stable_of(reads: &ReadPath, range: &Range) -> Offset {
    match reads.horizons.get(range.id) {
        Some(horizon) if !horizon.is_settled => horizon.stable.max(range.start),
        _ => end_of(reads, range),
    }
}

fn primary(metadata: &Metadata, range: &Range) -> Option<u32> {
    Some(metadata.label_of(range.active.as_ref()?.primary)?.0)
}

/// A range's state. No two states begin with the same letter, since the map of ranges is sent only that.
fn state(metadata: &Metadata, range: &Range, has_leader: bool) -> &'static str {
    match &range.active {
        _ if !has_leader => "not known",
        Some(active) if active.stuck.is_some() || !metadata.is_alive(active.primary) => "down",
        _ if metadata.under_replicated_in(range) > 0 => "under-replicated",
        Some(_) => "active",
        None => "sealed",
    }
}

fn row(metadata: &Metadata, topic: &Topic, range: &Range, end: Offset, has_leader: bool) -> Value {
    let replicas = |nodes: &[NodeId], holders: &[NodeId]| {
        let is_sound = |node| has_leader.then(|| metadata.is_alive(node) && holders.contains(&node));
        Vec::from_iter(nodes.iter().map(|&node| json!({ "node": metadata.label_of(node), "sound": is_sound(node) })))
    };
    let kept = Vec::from_iter(range.sealed.iter().filter(|sealed| sealed.end > range.start));
    let (older, newest) = kept.split_at(kept.len().saturating_sub(SEGMENTS_SHOWN));
    let sealed = newest.iter().map(|it| {
        json!({
            "base": it.segment.base,
            "end": it.end,
            "bytes": it.bytes,
            "records": it.records(),
            "tiered": it.object.is_some(),
            "replicas": replicas(&it.replicas, &it.holders),
        })
    });
    let active = range.active.iter().map(|it| {
        json!({ "base": it.segment.base, "end": end, "active": true, "replicas": replicas(&it.replicas, &it.replicas) })
    });
    let kin = topic.lineage.as_ref().and_then(|lineage| lineage.get(range.number));
    json!({
        "range": range.number,
        "span": kin.map(|kin| [kin.span.first(), kin.span.last()]),
        "children": kin.map(|kin| &kin.children),
        "state": state(metadata, range, has_leader),
        "stuck": range.active.as_ref().and_then(|active| active.stuck.as_deref()),
        "primary": primary(metadata, range),
        "start": range.start,
        "end": end,
        "cleaned_to": topic.settings.compaction.map(|_| range.dirty_from()),
        "obstacle": range.cleaning().obstacle.as_deref(),
        "older_segments": older.len(),
        "segments": Vec::from_iter(sealed.chain(active)),
    })
}
