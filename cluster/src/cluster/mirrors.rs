//! The changes that mirrors make to the metadata.

use std::collections::BTreeMap;

use rangelog_peer::{
    RangeId,
    messages::control::{self as wire, MirrorSource, command::Kind, mirror_command::Change},
};
use rangelog_protocol::{ErrorKind, Result, TopicId};

use super::Cluster;
use crate::{MirrorTopic, NewTopic, Topic, TopicChange, metadata::to_settings};

impl Cluster {
    /// Refuses whatever would move a topic's ends while it is a mirror's (M1).
    pub async fn check_writable(&self, topic: &Topic) -> Result<()> {
        let Some(mirror) = &topic.mirror else { return Ok(()) };
        // It may have been promoted through another node a moment ago. This is boxed, since every produce would
        // otherwise make room for it.
        let fresh = Box::pin(self.refresh()).await?;
        if fresh.topic_by_id(topic.id).is_none_or(|topic| topic.mirror.is_none()) {
            return Ok(());
        }
        Err(ErrorKind::InvalidArgument.error(format!(
            "topic {} is a mirror, and takes nothing until `rangelog mirror promote {mirror}`",
            topic.name
        )))
    }

    /// Makes a mirror of these topics, or of all. One that exists goes on with them.
    pub async fn start_mirror(
        &self,
        name: &str,
        source: MirrorSource,
        source_cluster: String,
        wanted_topics: Vec<String>,
    ) -> Result<()> {
        let mirror = wire::Mirror { source: Some(source), source_cluster, wanted_topics, ..Default::default() };
        self.change_mirror(name, Change::Start(mirror)).await
    }

    /// Creates a topic that only this mirror writes.
    pub async fn adopt_topic(&self, mirror: &str, spec: &NewTopic, original: &MirrorTopic) -> Result<()> {
        let adopt = wire::AdoptTopic { create: Some(spec.to_command()), topic: Some(original.to_stored(TopicId(0))) };
        self.change_mirror(mirror, Change::Adopt(adopt)).await
    }

    /// Changes a mirror's topic, and notes the settings that its source now has.
    pub async fn follow_topic(
        &self,
        mirror: &str,
        topic: &Topic,
        change: &TopicChange,
        source_settings: &BTreeMap<String, String>,
    ) -> Result<()> {
        let alter = Some(change.to_command(&topic.name));
        let follow = wire::FollowTopic { topic: topic.id.0, alter, source_settings: to_settings(source_settings) };
        self.change_mirror(mirror, Change::Follow(follow)).await
    }

    /// Has a mirror stop copying one topic, for this reason.
    pub async fn fail_topic(&self, mirror: &str, topic: TopicId, failure: String) -> Result<()> {
        self.change_mirror(mirror, Change::Fail(wire::FailTopic { topic: topic.0, failure })).await
    }

    /// Has a mirror stop copying, or forgets one that was promoted.
    pub async fn stop_mirror(&self, name: &str) -> Result<()> {
        self.change_mirror(name, Change::Stop(wire::Flag {})).await
    }

    /// Makes all of a mirror's topics writable at once (M3). If they were `checked` up to its newest range, it is
    /// refused when there has been a newer one or a failure since.
    pub async fn promote_mirror(&self, name: &str, checked: Option<RangeId>) -> Result<()> {
        self.change_mirror(name, Change::Promote(wire::Promotion { newest_range: checked.map(|it| it.0) })).await
    }

    async fn change_mirror(&self, name: &str, change: Change) -> Result<()> {
        self.propose_once(Kind::Mirror(wire::MirrorCommand { name: name.to_owned(), change: Some(change) })).await
    }
}
