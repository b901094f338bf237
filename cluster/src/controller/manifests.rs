//! Writes a new manifest for each tiered topic that has changed, so that a restore finds what has been uploaded.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use rangelog_peer::{
    ObjectId, ObjectKind,
    messages::control::{Manifest, TopicManifest, tier_command::Change},
};
use rangelog_protocol::{ErrorKind, Result, TopicId};
use rangelog_runtime::Backoff;
use tokio::time::{Instant, sleep};

use super::Controller;
use crate::{
    Metadata, Uploads,
    metadata::{tier_command, topic_deleted},
    tier::{REQUESTS_AT_ONCE, manifest, sharing},
};

/// A manifest lists all of its topic's segments. So the longer it is, the less often it is written.
const BYTES_PER_SECOND: f64 = 256.0 * 1024.0;
const TOPICS_PER_ROUND: usize = 256;
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(10));

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    // When each topic may next be written. Those that have waited longest go first.
    let mut turns = BTreeMap::<TopicId, Instant>::new();
    let mut retry = RETRY;
    loop {
        sleep(context.config.retention_interval).await;
        let metadata = context.metadata();
        turns.retain(|&topic, _| metadata.is_tiered(topic));
        let is_due = |topic: &TopicId| turns.get(topic).is_none_or(|turn| *turn <= Instant::now());
        let mut due = Vec::from_iter(metadata.outdated_manifests().filter(is_due));
        due.sort_by_key(|topic| turns.get(topic).copied());
        due.truncate(TOPICS_PER_ROUND);
        match write_all(controller, &due, &mut turns).await {
            Ok(()) => retry = RETRY,
            Err(error) => {
                controller.note_store_failure("write the manifest of a tiered topic", &error);
                retry.wait().await;
            }
        }
    }
}

async fn write_all(controller: &Controller, due: &[TopicId], turns: &mut BTreeMap<TopicId, Instant>) -> Result<()> {
    let context = &controller.context;
    if due.is_empty() {
        return Ok(());
    }
    sharing::check(context).await?;
    let uploads = Uploads::begin(context, ObjectKind::Manifest, due.len()).await?;
    // Taken after the ids were given, so a manifest has every change that came before its id.
    let metadata = context.metadata();
    let writes = due.iter().zip(&uploads.objects).map(|(&topic, object)| write(controller, &metadata, topic, object));
    let outcomes: Vec<_> = stream::iter(Vec::from_iter(writes)).buffered(REQUESTS_AT_ONCE).collect().await;
    let mut commands = Vec::new();
    for (written, bytes) in outcomes.iter().flatten() {
        turns
            .insert(TopicId(written.topic), Instant::now() + Duration::from_secs_f64(*bytes as f64 / BYTES_PER_SECOND));
        commands.push(tier_command(Change::RecordManifest(*written)));
    }
    controller.propose(commands).await;
    outcomes
        .into_iter()
        .filter_map(Result::err)
        .find(|error| error.kind() != ErrorKind::UnknownTopic)
        .map_or(Ok(()), Err)
}

/// Stores and verifies one manifest, and gives its size.
async fn write(
    controller: &Controller,
    metadata: &Arc<Metadata>,
    topic: TopicId,
    (id, name): &(ObjectId, String),
) -> Result<(TopicManifest, usize)> {
    let runtime = &controller.context.runtime;
    let of = metadata.topic_by_id(topic).ok_or_else(topic_deleted)?.clone();
    let head = Manifest {
        cluster: metadata.cluster_id().unwrap_or_default().0,
        clock_ms: metadata.clock_ms().unwrap_or_default(),
        wall_ms: runtime.now_ms(),
        topic: None,
    };
    let metadata = metadata.clone();
    let encode = move || manifest::encode(&Manifest { topic: Some(metadata.manifest_of(&of)), ..head });
    let bytes = runtime.blocking(encode).await;
    runtime.objects().put(name, bytes.clone()).await?;
    if runtime.objects().get(name, None).await? != bytes {
        return Err(ErrorKind::Unavailable.error(format!("object {name} came back with other bytes")));
    }
    Ok((TopicManifest { topic: topic.0, object: id.0 }, bytes.len()))
}
