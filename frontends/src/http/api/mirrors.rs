//! Mirrors, each with the topics that are worst off.

use std::cmp::Reverse;

use futures::future::join_all;
use rangelog_access::{Need, Principal};
use rangelog_protocol::{Result, access::Permission::Describe, api::MirrorStatus};
use serde_json::{Value, json};

use crate::Backend;

const TOPICS_SHOWN: usize = 100;

pub(super) async fn list(backend: &Backend, who: &Principal) -> Result<Value> {
    who.check(Need::Cluster(Describe)).await?;
    let metadata = backend.cluster.metadata();
    let statuses =
        join_all(Vec::from_iter(metadata.mirrors().map(|mirror| backend.mirrors.status(&mirror.name)))).await;
    let row = |mut status: MirrorStatus| {
        status.topics.sort_by_key(|topic| Reverse((topic.error.is_some(), topic.lag)));
        let topics = status.topics.iter().take(TOPICS_SHOWN);
        let topics =
            topics.map(|it| json!({ "name": it.name, "partitions": it.partitions, "lag": it.lag, "error": it.error }));
        json!({
            "name": status.name,
            "state": status.state().as_str_name().trim_start_matches("MIRROR_STATE_").to_lowercase(),
            "from": status.addresses,
            "lag": status.lag,
            "problems": status.problems,
            "topics": Vec::from_iter(topics),
            "more_topics": status.topics.len().saturating_sub(TOPICS_SHOWN),
        })
    };
    Ok(json!({ "mirrors": statuses.into_iter().map(|status| status.map(row)).collect::<Result<Vec<_>>>()? }))
}
