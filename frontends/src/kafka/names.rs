//! Finds the topics and partitions that a request names.
//!
//! Promise: one is called unknown only on the word of fresh metadata, since it may have been created a moment ago
//! through another node. However many a request names, that costs one refresh.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_access::{Need, Principal};
use rangelog_broker::Log;
use rangelog_cluster::{Cluster, Metadata, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Error, TopicId, access::Permission, topic::check_name};

use super::{
    Call,
    code::{Code, Refusal, invalid},
    wire::Uuid,
};

/// How a request names a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Name<'a> {
    Text(&'a str),
    Id(Uuid),
}

/// The metadata that one request is answered from. It gives out only topics on which the client has its permission.
pub(super) struct View {
    pub metadata: Arc<Metadata>,
    cluster: Cluster,
    who: Principal,
    permission: Permission,
    /// How the request's one refresh went, once it has been tried.
    refreshed: Option<Result<(), Error>>,
}

impl View {
    /// What this node knows, to be refreshed if something is missing.
    pub fn new(call: &Call, permission: Permission) -> Self {
        let cluster = call.backend.cluster.clone();
        Self { metadata: cluster.metadata(), cluster, who: call.who.clone(), permission, refreshed: None }
    }

    /// A view with every change made before the call. While there is no leader, it has what this node knows.
    pub async fn fresh(call: &Call, permission: Permission) -> Self {
        let mut view = Self::new(call, permission);
        _ = view.refresh().await;
        view
    }

    pub async fn refresh(&mut self) -> Result<(), Error> {
        if self.refreshed.is_none() {
            self.refreshed = Some(self.cluster.refresh().await.map(|fresh| self.metadata = fresh));
        }
        self.refreshed.clone().unwrap_or(Ok(()))
    }

    /// A name is refused before it is looked up, so that the answer does not tell whether it exists.
    pub async fn topic(&mut self, name: Name<'_>) -> Found {
        let permission = self.permission;
        self.topic_needing(name, |topic| Need::Topic(permission, topic)).await
    }

    /// As [`View::topic`], for an operation that asks for something other than the view's permission.
    pub async fn topic_needing(&mut self, name: Name<'_>, need: impl Fn(&str) -> Need<'_>) -> Found {
        if let Name::Text(text) = name {
            self.check(need(text)).await?;
            return self.find(name).await;
        }
        let topic = self.find(name).await?;
        // The refusal's message is dropped, since it would give the topic's name away.
        self.check(need(&topic.name)).await.map_err(|refusal| refusal.code)?;
        Ok(topic)
    }

    pub async fn permit(&mut self, topic: &str) -> Result<(), Refusal> {
        self.check(Need::Topic(self.permission, topic)).await
    }

    async fn check(&mut self, need: Need<'_>) -> Result<(), Refusal> {
        if self.who.may(need) {
            return Ok(());
        }
        _ = self.refresh().await;
        Ok(self.who.check_now(need)?)
    }

    async fn find(&mut self, name: Name<'_>) -> Found {
        if let Some(topic) = self.known(name) {
            return Ok(topic.clone());
        }
        let unknown = match name {
            Name::Text(text) if check_name(text).is_err() => return Err(Code::UnknownTopicOrPartition.into()),
            Name::Text(text) => Code::UnknownTopicOrPartition.because(format!("topic {text} does not exist")),
            Name::Id(_) => Code::UnknownTopicId.because("no topic has that id"),
        };
        self.refresh().await?;
        self.known(name).cloned().ok_or(unknown)
    }

    /// `topic` is what [`View::topic`] gave, and is replaced if it turns out to have gained partitions.
    pub async fn partition(&mut self, topic: &mut Found, index: i32) -> Result<Partition, Refusal> {
        let topic = topic.as_mut().map_err(|refusal| refusal.clone())?;
        let number = u32::try_from(index).map_err(|_| Code::UnknownTopicOrPartition)?;
        if number >= topic.partition_count() {
            self.refresh().await?;
            *topic = self.metadata.topic_by_id(topic.id).unwrap_or(topic).clone();
        }
        let is_known = number < topic.partition_count();
        is_known.then(|| Partition { topic: topic.clone(), number }).ok_or(Code::UnknownTopicOrPartition.into())
    }

    /// A topic's id in Kafka's form. It holds the cluster's id too, so that an id from another cluster names nothing
    /// here, and none is zero.
    pub fn id_of(&self, topic: TopicId) -> Uuid {
        Uuid(u128::from(self.metadata.cluster_id().unwrap_or_default().0 | 1) << 64 | u128::from(topic.0))
    }

    fn known(&self, name: Name) -> Option<&Arc<Topic>> {
        let topic = match name {
            Name::Text(text) => self.metadata.topic(text),
            Name::Id(id) => self.metadata.topic_by_id(TopicId(id.0 as u64)).filter(|it| self.id_of(it.id) == id),
        };
        // An internal topic has an id, but is not found by its name.
        topic.filter(|topic| self.metadata.topic(&topic.name).is_some())
    }
}

pub(super) type Found = Result<Arc<Topic>, Refusal>;

#[derive(Clone)]
pub(super) struct Partition {
    pub topic: Arc<Topic>,
    pub number: u32,
}

impl Partition {
    pub fn log(&self) -> Log {
        Log::of_partition(&self.topic, self.number).expect("the view has checked its number")
    }

    /// The partition's range, or `None` in an elastic topic.
    pub fn range(&self) -> Option<RangeId> {
        if let Log::Range(range) = self.log() { Some(range) } else { None }
    }

    /// The offset of its first record, or -1 if it has been deleted.
    pub fn log_start(&self, metadata: &Metadata) -> i64 {
        self.log().start(metadata).map_or(-1, |start| start.0 as i64)
    }
}

/// The first item with each key. It is refused if there are others, since it is not clear which was meant.
pub(super) fn once_each<T, K: Ord>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<(T, Result<(), Refusal>)> {
    let mut indexes = BTreeMap::new();
    let mut kept = Vec::new();
    for item in items {
        let index = *indexes.entry(key(&item)).or_insert(kept.len());
        match kept.get_mut(index) {
            Some((_, once)) => *once = Err(invalid("the request names it more than once")),
            None => kept.push((item, Ok(()))),
        }
    }
    kept
}
