//! Restores from the object store. They read another cluster's records, so they are for administrators alone.

use rangelog_access::{Need, Principal};
use rangelog_cluster::{Cluster, Loss, Restorable, Restoration, Restored, RestoredRange};
use rangelog_protocol::{Result, api};

pub(super) async fn list(cluster: &Cluster, who: &Principal) -> Result<api::ListRestorableResponse> {
    who.check(Need::Administrator).await?;
    let found = cluster.restorable().await?;
    let topic = |Restorable { cluster, topic, bytes, written_ms, manifest }| api::RestorableTopic {
        cluster_id: cluster.to_string(),
        topic,
        bytes,
        written_ms,
        manifest,
    };
    Ok(api::ListRestorableResponse { topics: found.topics.into_iter().map(topic).collect(), problems: found.problems })
}

pub(super) async fn topic(
    cluster: &Cluster,
    who: &Principal,
    request: api::RestoreTopicRequest,
) -> Result<api::RestoredTopic> {
    let api::RestoreTopicRequest { manifest, replicas, accept_loss } = request;
    let what = format!("restore the topic of {manifest:?}, accepting loss: {accept_loss}");
    let restoring = cluster.restore(Restoration { manifest, replicas, accept_loss });
    let Restored { topic, ranges, losses } = who.change(Need::Administrator, what, restoring).await?;
    let range = |RestoredRange { number, offsets }| api::RestoredRange {
        range: number,
        start: offsets.start.0,
        end: offsets.end.0,
    };
    Ok(api::RestoredTopic {
        topic,
        ranges: ranges.into_iter().map(range).collect(),
        losses: losses.into_iter().map(loss).collect(),
    })
}

pub(super) fn loss(Loss { topic, range, from, until, .. }: Loss) -> api::Loss {
    api::Loss { topic, range, start: from.0, end: until.map(|until| until.0) }
}
