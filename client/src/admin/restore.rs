//! Restoring topics from the object store. The results serialize to the JSON that `rangelog cluster restore` prints.

use rangelog_protocol::{Result, api};
use serde::Serialize;

use super::Loss;
use crate::{Client, client::LONGEST_TIMEOUT, connection::attempt};

/// What other clusters have left in this cluster's object store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Restorables {
    /// By cluster, and then by name.
    pub topics: Vec<RestorableTopic>,
    /// What is wrong with each list of segments that cannot be read.
    pub problems: Vec<String>,
}

/// A tiered topic of another cluster.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RestorableTopic {
    /// That cluster's id.
    pub cluster_id: String,
    /// Its name.
    pub name: String,
    /// The size of its tiered segments.
    pub bytes: u64,
    /// When the list of them was last written, in milliseconds since the Unix epoch.
    pub written_ms: i64,
    /// The name of the object that has that list.
    pub manifest: String,
}

/// How a topic is to be restored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct RestoreOptions {
    replicas: Option<u32>,
    accept_loss: bool,
}

impl RestoreOptions {
    /// Restores all of a topic, as it was.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many replicas it is to have, if not as many as it had.
    pub fn replicas(self, replicas: impl Into<Option<u32>>) -> Self {
        Self { replicas: replicas.into(), ..self }
    }

    /// Whether to leave out the segments whose objects are missing.
    pub fn accept_loss(self, accept_loss: bool) -> Self {
        Self { accept_loss, ..self }
    }
}

/// What came back of a topic.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RestoredTopic {
    /// Its name.
    pub name: String,
    /// By number.
    pub ranges: Vec<RestoredRange>,
    /// The offsets within those that were left out.
    pub losses: Vec<Loss>,
}

/// What came back of a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RestoredRange {
    /// Its number.
    pub range: u32,
    /// The first offset that came back.
    pub start: u64,
    /// The offset after the last, at which the range goes on.
    pub end: u64,
}

impl Client {
    /// The tiered topics that other clusters have left in this cluster's object store.
    pub async fn list_restorable(&self) -> Result<Restorables> {
        let attempt = attempt!(admin.list_restorable(api::ListRestorableRequest {}));
        let api::ListRestorableResponse { topics, problems } =
            self.slow_change(LONGEST_TIMEOUT, attempt).await.result?;
        let topic = |api::RestorableTopic { cluster_id, topic, bytes, written_ms, manifest }| RestorableTopic {
            cluster_id,
            name: topic,
            bytes,
            written_ms,
            manifest,
        };
        Ok(Restorables { topics: topics.into_iter().map(topic).collect(), problems })
    }

    /// Makes a topic of a copy of what another cluster has tiered, however long the copying takes.
    ///
    /// Fails with [`TopicExists`](crate::ErrorKind::TopicExists) if the name is taken, and with
    /// [`Damaged`](crate::ErrorKind::Damaged) if an object is missing.
    pub async fn restore_topic(&self, topic: &RestorableTopic, options: RestoreOptions) -> Result<RestoredTopic> {
        let RestoreOptions { replicas, accept_loss } = options;
        let request = api::RestoreTopicRequest { manifest: topic.manifest.clone(), replicas, accept_loss };
        let restored = self.slow_change(LONGEST_TIMEOUT, attempt!(admin.restore_topic(request))).await.result?;
        let range = |api::RestoredRange { range, start, end }| RestoredRange { range, start, end };
        Ok(RestoredTopic {
            name: restored.topic,
            ranges: restored.ranges.into_iter().map(range).collect(),
            losses: restored.losses.into_iter().map(Loss::from_api).collect(),
        })
    }
}
