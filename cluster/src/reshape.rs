//! An operator's splits and merges: asking for one, and waiting until it has been carried out.

use std::{sync::Arc, time::Duration};

use rangelog_protocol::{
    ErrorKind, Result, TopicId,
    peer::control::{Fate, Reshape, command::Kind},
};
use tokio::time::timeout;

use crate::{Cluster, Metadata};

/// Outlasts a failover of the range.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a split or a merge did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Succession {
    /// The ranges that it sealed.
    pub parents: Vec<u32>,
    /// Those that it opened.
    pub children: Vec<u32>,
}

impl Cluster {
    /// Splits a range of an elastic topic in two.
    pub async fn split(&self, topic: &str, range: u32) -> Result<Succession> {
        self.reshape(topic, range, Fate::SplitByHand).await
    }

    /// Merges a range of an elastic topic with its other half.
    pub async fn merge(&self, topic: &str, range: u32) -> Result<Succession> {
        self.reshape(topic, range, Fate::Merge).await
    }

    async fn reshape(&self, name: &str, range: u32, fate: Fate) -> Result<Succession> {
        let topic = self.refresh().await?.existing(name)?.id;
        self.once(Kind::Reshape(Reshape { topic: topic.0, range, fate: fate.into() })).await?;
        let (mut changes, mut found) = (self.subscribe(), None);
        let is_settled = |metadata: &Arc<Metadata>| {
            found = outcome(metadata, topic, range);
            found.is_some()
        };
        _ = timeout(PATIENCE, changes.wait_for(is_settled)).await;
        let slow =
            || ErrorKind::OutcomeUnknown.error("it cannot be sealed yet; `rangelog topic describe` shows when it is");
        found.unwrap_or_else(|| Err(slow())).map_err(|error| error.context(format_args!("topic {name}, range {range}")))
    }
}

/// `None` while the range waits for its seal.
fn outcome(metadata: &Metadata, topic: TopicId, number: u32) -> Option<Result<Succession>> {
    let Some((topic, lineage)) = metadata.topic_by_id(topic).and_then(|it| Some((it, it.lineage.as_ref()?))) else {
        return Some(Err(ErrorKind::UnknownTopic.error("the topic has been deleted")));
    };
    if let Some(active) = metadata.range_of(topic, number).and_then(|range| range.active.as_ref()) {
        let why = "the merge was called off, because one half could not be sealed in time; try again";
        return (active.fate == Fate::Roll).then(|| Err(ErrorKind::Unavailable.error(why)));
    }
    let children = Vec::from_iter(lineage.iter().filter(|(_, kin)| kin.parents.iter().any(|it| it.number == number)));
    let parents = children.first().into_iter().flat_map(|(_, kin)| &kin.parents).map(|parent| parent.number).collect();
    Some(Ok(Succession { parents, children: children.into_iter().map(|(child, _)| child).collect() }))
}
