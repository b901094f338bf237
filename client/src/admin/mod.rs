//! Managing topics and nodes.

mod cluster;
mod restore;
mod topics;

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

pub use cluster::*;
use rangelog_protocol::{ErrorKind, Result, api, topic::TopicSettings};
pub use restore::*;
use tokio::time::Instant;
pub use topics::*;

use crate::{
    Client,
    client::{Called, LONGEST_TIMEOUT},
    connection::attempt,
};

impl Client {
    /// Creates a topic. Fails with [`ErrorKind::TopicExists`] if the name is taken.
    pub async fn create_topic(&self, name: &str, options: TopicOptions) -> Result<Topic> {
        let TopicOptions { ranges, replicas, settings, elastic, starts } = options.clone();
        let request = api::CreateTopicRequest { topic: name.to_owned(), ranges, replicas, settings, elastic, starts };
        match self.change(attempt!(admin.create_topic(request))).await {
            // The topic may be the work of a try whose answer was lost.
            Called { result: Err(error), in_doubt: true } if error.kind() == ErrorKind::TopicExists => {
                let topics = self.list_topics().await?;
                topics.into_iter().find(|topic| topic.name == name && was_made_with(topic, &options)).ok_or(error)
            }
            called => called.result.map(Topic::from_api),
        }
    }

    /// Every topic, by name.
    pub async fn list_topics(&self) -> Result<Vec<Topic>> {
        let response = self.query(attempt!(admin.list_topics(api::ListTopicsRequest {}))).await?;
        Ok(response.topics.into_iter().map(Topic::from_api).collect())
    }

    /// The room that one topic takes, or each topic, by name.
    pub async fn topic_sizes(&self, topic: Option<&str>) -> Result<BTreeMap<String, TopicSize>> {
        let request = api::GetSizesRequest { topic: topic.map(str::to_owned) };
        let size = |api::TopicSize { topic, bytes, node_bytes }| (topic, TopicSize { bytes, node_bytes });
        Ok(self.query(attempt!(admin.get_sizes(request))).await?.topics.into_iter().map(size).collect())
    }

    /// A topic with its ranges and their segments.
    pub async fn describe_topic(&self, name: &str) -> Result<TopicDescription> {
        let request = api::DescribeTopicRequest { topic: name.to_owned() };
        self.query(attempt!(admin.describe_topic(request))).await.map(TopicDescription::from_api)
    }

    /// Changes what `options` names. The number of ranges can only rise, and keys then go to other ranges than before.
    pub async fn alter_topic(&self, name: &str, options: TopicOptions) -> Result<Topic> {
        let TopicOptions { ranges, replicas, settings, elastic, starts } = options;
        if !starts.is_empty() {
            let why = "start offsets are given only to a new topic; use advance_start";
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        if elastic {
            return Err(ErrorKind::InvalidArgument.error("a topic is made elastic only when it is created"));
        }
        let request = api::AlterTopicRequest { topic: name.to_owned(), ranges, replicas, settings };
        self.change(attempt!(admin.alter_topic(request))).await.result.map(Topic::from_api)
    }

    /// Splits a range of an elastic topic in two.
    pub async fn split_range(&self, topic: &str, range: u32) -> Result<Succession> {
        let request = api::TopicRange { topic: topic.to_owned(), range };
        self.confirm(self.slow_change(SEAL_TIME, attempt!(admin.split_range(request))).await, &request, 2).await
    }

    /// Merges a range of an elastic topic with its other half.
    pub async fn merge_range(&self, topic: &str, range: u32) -> Result<Succession> {
        let request = api::TopicRange { topic: topic.to_owned(), range };
        self.confirm(self.slow_change(SEAL_TIME, attempt!(admin.merge_range(request))).await, &request, 1).await
    }

    /// A split or a merge may be refused because an earlier try made it, whose answer was lost. The lineage tells.
    async fn confirm(
        &self,
        called: Called<api::Succession>,
        asked: &api::TopicRange,
        count: usize,
    ) -> Result<Succession> {
        let refusal = match called {
            Called { result: Err(error), in_doubt: true } if error.kind() == ErrorKind::Conflict => error,
            called => {
                return called.result.map(|api::Succession { parents, children }| Succession { parents, children });
            }
        };
        let ranges = self.describe_topic(&asked.topic).await?.ranges.into_iter();
        let lineages = ranges.filter_map(|it| Some((it.range, it.lineage?.parents)));
        let (children, mut parents): (Vec<_>, Vec<_>) =
            lineages.filter(|(_, parents)| parents.contains(&asked.range)).unzip();
        match parents.pop() {
            Some(parents) if children.len() == count => Ok(Succession { parents, children }),
            Some(_) => Err(refusal),
            None => Err(ErrorKind::OutcomeUnknown.error(refusal.message())),
        }
    }

    /// Rolls a compacted topic, and cleans all of it that `min.compaction.lag.ms` does not protect. It waits for that
    /// however long it takes, through another node if one fails. The work goes on if the future is dropped.
    ///
    /// Fails with [`ErrorKind::Conflict`] if the topic is not compacted, or if a range has an [obstacle](Cleaning).
    pub async fn compact_topic(&self, name: &str) -> Result<()> {
        let request = api::CompactTopicRequest { topic: name.to_owned() };
        let attempt = attempt!(admin.compact_topic(request));
        let mut restarts = 0..MAX_COMPACT_RESTARTS;
        loop {
            // The time in which a node was at work must not count as time without progress.
            let was_at_work = AtomicBool::new(false);
            let timed = |to| async {
                let began = Instant::now();
                let answer = attempt(to).await;
                was_at_work.fetch_or(began.elapsed() >= self.timeout() / 2, Relaxed);
                answer
            };
            match self.slow_change(LONGEST_TIMEOUT, timed).await.result {
                Err(error) if error.kind().is_transient() && was_at_work.into_inner() && restarts.next().is_some() => {}
                result => return result.map(drop),
            }
        }
    }

    /// Deletes a topic and its records for good.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        let request = api::DeleteTopicRequest { topic: name.to_owned() };
        match self.change(attempt!(admin.delete_topic(request))).await {
            Called { result: Err(error), in_doubt: true } if error.kind() == ErrorKind::UnknownTopic => Ok(()),
            called => called.result.map(drop),
        }
    }

    /// Where each range of a topic starts and ends. The ends are past every record acknowledged before the call.
    pub async fn offsets(&self, topic: &str) -> Result<Vec<RangeOffsets>> {
        let request = api::GetOffsetsRequest { topic: topic.to_owned(), range: None };
        let response = self.query(attempt!(log.get_offsets(request))).await?;
        let offsets = |api::RangeOffsets { range, start, end }| RangeOffsets { range, start, end };
        Ok(response.ranges.into_iter().map(offsets).collect())
    }

    /// Deletes a range's records below `start` for good, and returns where the range starts now.
    pub async fn advance_start(&self, topic: &str, range: u32, start: u64) -> Result<u64> {
        let request = api::AdvanceStartRequest { topic: topic.to_owned(), range, start };
        Ok(self.change(attempt!(admin.advance_start(request))).await.result?.start)
    }

    /// For restoring a topic: makes a range go on at `end`, and leaves the offsets before it without records.
    pub async fn advance_end(&self, topic: &str, range: u32, end: u64) -> Result<()> {
        let request = api::AdvanceEndRequest { topic: topic.to_owned(), range, end };
        self.change(attempt!(admin.advance_end(request))).await.result.map(drop)
    }

    /// For restoring a compacted topic: says that a range had lost the tombstones before `purged_to`.
    pub async fn advance_purge(&self, topic: &str, range: u32, purged_to: u64) -> Result<()> {
        let request = api::AdvancePurgeRequest { topic: topic.to_owned(), range, purged_to };
        self.change(attempt!(admin.advance_purge(request))).await.result.map(drop)
    }

    /// Removes the assignment of one range of a topic, or of every range, and returns those that had one.
    pub async fn unassign(&self, topic: &str, range: Option<u32>) -> Result<Vec<u32>> {
        let request = api::UnassignRequest { topic: topic.to_owned(), range };
        Ok(self.change(attempt!(admin.unassign(request))).await.result?.ranges)
    }

    /// The nodes and their health.
    pub async fn cluster_status(&self) -> Result<ClusterStatus> {
        let attempt = attempt!(admin.get_cluster_status(api::GetClusterStatusRequest {}));
        let mut status = self.query(attempt).await?;
        if status.leader.is_none() {
            // The node that answered may be the one that is cut off.
            let others = self.connections().iter().map(|to| tokio::time::timeout(SECOND_OPINION, attempt(to.clone())));
            let mut answers = futures::future::join_all(others).await.into_iter().flatten().flatten();
            status = answers.find(|answer| answer.get_ref().leader.is_some()).map_or(status, |led| led.into_inner());
        }
        Ok(ClusterStatus::from_api(status))
    }

    /// Starts moving everything off a node. It may be switched off once [`Client::cluster_status`] no longer lists it.
    pub async fn decommission(&self, node: u32) -> Result<()> {
        self.change(attempt!(admin.decommission(api::DecommissionRequest { node }))).await.result.map(drop)
    }

    /// The way out when a majority of the nodes, or of a range's copies, is gone for good.
    pub async fn recover(&self, recovery: Recovery) -> Result<RecoveryReport> {
        let called = self.slow_change(RECOVERY_TIME, attempt!(admin.recover(recovery.0))).await;
        called.result.map(RecoveryReport::from_api)
    }
}

/// How long the other nodes have to answer, when the first one knows of no leader.
const SECOND_OPINION: Duration = Duration::from_millis(500);

/// How long a node may wait for a range to be sealed before it counts as slow.
const SEAL_TIME: Duration = Duration::from_secs(10);

/// How often a long compaction is asked for again. That outlasts a rolling restart, but not a range that never rolls.
const MAX_COMPACT_RESTARTS: u32 = 16;

/// How long a node may work on a recovery before it counts as slow.
const RECOVERY_TIME: Duration = Duration::from_secs(30);

fn was_made_with(topic: &Topic, options: &TopicOptions) -> bool {
    let entries = |overrides| TopicSettings::from_overrides(overrides).map(|settings| settings.entries());
    (topic.ranges, topic.elastic) == (options.ranges.unwrap_or(1), options.elastic)
        && options.replicas.is_none_or(|replicas| replicas == topic.replicas)
        && entries(&options.settings) == entries(&topic.settings)
}
