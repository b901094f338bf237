//! The `Admin` service: the calls that manage topics and nodes.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_access::{Need, Principal};
use rangelog_cluster::{Cluster, Member, Metadata, NewTopic, Range, Recovery, Succession, Topic, TopicChange};
use rangelog_peer::{HighWatermark, NodeId};
use rangelog_protocol::{
    ErrorKind, NodeLabel, Offset, Result, access::Permission, api, api::admin_server::Admin, elastic::Kin,
    kafka_settings::KafkaSetting,
};
use tonic::{Request, Response};

use super::{Answer, Frontend, cluster_id, key_span, opened, restore, selected_ranges, shutting_down};
use crate::shared;

#[tonic::async_trait]
impl Admin for Frontend {
    async fn create_topic(&self, request: Request<api::CreateTopicRequest>) -> Answer<api::Topic> {
        let (who, api::CreateTopicRequest { topic: name, ranges, replicas, settings, elastic, starts }) =
            opened(request);
        let ranges = ranges.or((!elastic).then_some(self.backend.topics.default_ranges));
        let spec = NewTopic { name, ranges, replicas, settings, elastic, starts, assignments: Vec::new() };
        let topic = shared::create_topic(&self.backend.cluster, &who, spec).await?;
        Ok(Response::new(definition(&who, &topic)))
    }

    async fn list_topics(&self, request: Request<api::ListTopicsRequest>) -> Answer<api::ListTopicsResponse> {
        let who = opened(request).0;
        let metadata = self.backend.cluster.refresh().await?;
        let seen = metadata.topics().filter(|topic| who.sees_topic(&topic.name));
        let mut topics = Vec::from_iter(seen.map(|topic| definition(&who, topic)));
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Response::new(api::ListTopicsResponse { topics }))
    }

    async fn describe_topic(&self, request: Request<api::DescribeTopicRequest>) -> Answer<api::DescribeTopicResponse> {
        let (who, request) = opened(request);
        who.check(Need::Topic(Permission::Describe, &request.topic)).await?;
        // An export is made from this answer, and must not lose the settings unnoticed.
        who.check(Need::Topic(Permission::DescribeConfigs, &request.topic)).await?;
        // The call goes on without a leader too, which is when an operator most needs it.
        self.backend.catch_up().await;
        let topic = self.backend.topics.get(&request.topic).await?;
        let watermarks = self.backend.reads.watermarks(&topic, &selected_ranges(&topic, None)?).await;
        let metadata = self.backend.cluster.metadata();
        let deleted = || ErrorKind::UnknownTopic.error(format!("topic {} has been deleted", topic.name));
        let mut watermarks = BTreeMap::from_iter(topic.ranges.numbers().zip(watermarks));
        let topic = metadata.topic_by_id(topic.id).ok_or_else(deleted)?;
        let ranges = || topic.ranges.ids().filter_map(|id| metadata.range(id));
        let is_held = |range: &&Arc<Range>| matches!(watermarks.get(&range.number), Some(Ok(it)) if !it.is_settled);
        let held = Vec::from_iter(ranges().filter(is_held).cloned());
        let mut oldest =
            shared::oldest_transactions(&self.backend.reads, &who, &held, self.backend.runtime.now_ms()).await;
        let ranges = ranges().filter_map(|range| {
            // A range that was made meanwhile had no records when the call began.
            let watermark = watermarks.remove(&range.number).unwrap_or(Ok(HighWatermark::default()));
            let kin = topic.lineage.as_ref().and_then(|lineage| lineage.get(range.number));
            // A range that retention has emptied is kept only for its producer table, and is not shown.
            kin.is_none_or(|kin| !kin.is_drained).then(|| api::Range {
                oldest_transaction: oldest.remove(&range.number),
                ..describe(&metadata, topic, range, kin, watermark)
            })
        });
        Ok(Response::new(api::DescribeTopicResponse { ranges: ranges.collect(), topic: Some(definition(&who, topic)) }))
    }

    async fn get_sizes(&self, request: Request<api::GetSizesRequest>) -> Answer<api::GetSizesResponse> {
        let (who, api::GetSizesRequest { topic: name }) = opened(request);
        if let Some(name) = &name {
            who.check(Need::Topic(Permission::Describe, name)).await?;
        }
        self.backend.catch_up().await;
        let metadata = self.backend.cluster.metadata();
        let topics = match name {
            Some(name) => vec![self.backend.topics.get(&name).await?],
            None => metadata.topics().filter(|topic| who.sees_topic(&topic.name)).cloned().collect(),
        };
        let sizes = self.backend.usage.sizes(&Vec::from_iter(&topics)).await;
        let topics = topics.iter().zip(sizes).map(|(topic, size)| api::TopicSize {
            topic: topic.name.clone(),
            bytes: size.bytes,
            node_bytes: size.by_node.into_iter().map(|(node, bytes)| (node.0, bytes)).collect(),
        });
        Ok(Response::new(api::GetSizesResponse { topics: topics.collect() }))
    }

    async fn alter_topic(&self, request: Request<api::AlterTopicRequest>) -> Answer<api::Topic> {
        let (who, api::AlterTopicRequest { topic, ranges, replicas, settings }) = opened(request);
        let change = TopicChange { ranges, replicas, settings, assignments: Vec::new() };
        let topic = shared::alter_topic(&self.backend.cluster, &who, &topic, change).await?;
        Ok(Response::new(definition(&who, &topic)))
    }

    async fn split_range(&self, request: Request<api::TopicRange>) -> Answer<api::Succession> {
        let (who, api::TopicRange { topic, range }) = opened(request);
        let need = Need::Topic(Permission::Alter, &topic);
        let what = format!("split range {range} of topic {topic:?}");
        let Succession { parents, children } =
            who.change(need, what, self.backend.cluster.split(&topic, range)).await?;
        Ok(Response::new(api::Succession { parents, children }))
    }

    async fn merge_range(&self, request: Request<api::TopicRange>) -> Answer<api::Succession> {
        let (who, api::TopicRange { topic, range }) = opened(request);
        let need = Need::Topic(Permission::Alter, &topic);
        let what = format!("merge range {range} of topic {topic:?}");
        let Succession { parents, children } =
            who.change(need, what, self.backend.cluster.merge(&topic, range)).await?;
        Ok(Response::new(api::Succession { parents, children }))
    }

    async fn compact_topic(&self, request: Request<api::CompactTopicRequest>) -> Answer<api::CompactTopicResponse> {
        let (who, api::CompactTopicRequest { topic }) = opened(request);
        let need = Need::Topic(Permission::Alter, &topic);
        let compacting = who.change(need, format!("compact topic {topic:?}"), self.backend.cluster.compact(&topic));
        // The cleaners go on without this call, so it is not worth delaying a shutdown for.
        self.draining.child_token().run_until_cancelled(compacting).await.unwrap_or_else(|| Err(shutting_down()))?;
        Ok(Response::new(api::CompactTopicResponse {}))
    }

    async fn delete_topic(&self, request: Request<api::DeleteTopicRequest>) -> Answer<api::DeleteTopicResponse> {
        let (who, request) = opened(request);
        shared::delete_topic(&self.backend.cluster, &who, &request.topic).await?;
        Ok(Response::new(api::DeleteTopicResponse {}))
    }

    async fn advance_start(&self, request: Request<api::AdvanceStartRequest>) -> Answer<api::AdvanceStartResponse> {
        let (who, api::AdvanceStartRequest { topic, range, start }) = opened(request);
        // Checked before the topic is looked up, so that the answer does not tell whether it exists.
        who.check(Need::Topic(Permission::Delete, &topic)).await?;
        self.backend.cluster.refresh().await?;
        let topic = self.backend.topics.get(&topic).await?;
        shared::trim(&self.backend.reads, &who, &topic, range, Offset(start)).await?;
        let start = self.backend.cluster.metadata().start_of(&topic, range).0.max(start);
        Ok(Response::new(api::AdvanceStartResponse { start }))
    }

    async fn advance_end(&self, request: Request<api::AdvanceEndRequest>) -> Answer<api::AdvanceEndResponse> {
        let (who, api::AdvanceEndRequest { topic, range, end }) = opened(request);
        let what = format!("advance the end of range {range} of topic {topic:?} to offset {end}");
        let advancing = self.backend.cluster.advance_end(&topic, range, Offset(end));
        // Kafka has no such operation, so no narrow ACL allows it. A denial of Alter still forbids it.
        who.check(Need::Topic(Permission::Alter, &topic)).await?;
        who.change(Need::Topic(Permission::Admin, &topic), what, advancing).await?;
        Ok(Response::new(api::AdvanceEndResponse {}))
    }

    async fn advance_purge(&self, request: Request<api::AdvancePurgeRequest>) -> Answer<api::AdvancePurgeResponse> {
        let (who, request) = opened(request);
        self.restore_purge(&who, request).await?;
        Ok(Response::new(api::AdvancePurgeResponse {}))
    }

    async fn get_partitions(&self, request: Request<api::GetPartitionsRequest>) -> Answer<api::PartitionList> {
        let (who, request) = opened(request);
        Ok(Response::new(self.list_partitions(&who, request).await?))
    }

    async fn get_runs(&self, request: Request<api::GetRunsRequest>) -> Answer<api::GetRunsResponse> {
        let (who, request) = opened(request);
        Ok(Response::new(self.list_runs(&who, request).await?))
    }

    async fn restore_partitions(&self, request: Request<api::PartitionList>) -> Answer<api::RestorePartitionsResponse> {
        let (who, request) = opened(request);
        self.advance_partitions(&who, request).await?;
        Ok(Response::new(api::RestorePartitionsResponse {}))
    }

    async fn unassign(&self, request: Request<api::UnassignRequest>) -> Answer<api::UnassignResponse> {
        let (who, api::UnassignRequest { topic, range }) = opened(request);
        let which = range.map_or("every range".to_owned(), |range| format!("range {range}"));
        let what = format!("unassign {which} of topic {topic:?}");
        let ranges =
            who.change(Need::Cluster(Permission::Alter), what, self.backend.cluster.unassign(&topic, range)).await?;
        Ok(Response::new(api::UnassignResponse { ranges }))
    }

    async fn get_cluster_status(&self, _: Request<api::GetClusterStatusRequest>) -> Answer<api::ClusterStatus> {
        let is_confirmed = self.backend.catch_up().await;
        let metadata = self.backend.cluster.metadata();
        let leader = self.backend.cluster.leader().filter(|_| is_confirmed).and_then(|id| metadata.label_of(id));
        let mut nodes: Vec<_> =
            metadata.members().map(|member| node(&self.backend.cluster, &metadata, member)).collect();
        nodes.sort_by_key(|node| node.id);
        Ok(Response::new(api::ClusterStatus {
            cluster_id: cluster_id(&metadata)?.to_string(),
            leader: leader.map(|label| label.0),
            // A view that may be out of date must never say that another node may be restarted.
            under_replicated: self.backend.cluster.ailments().await.under_replicated.max(leader.is_none().into()),
            format_level: metadata.format_level().0,
            objects_to_delete: metadata.garbage_count() as u64,
            nodes,
        }))
    }

    async fn decommission(&self, request: Request<api::DecommissionRequest>) -> Answer<api::DecommissionResponse> {
        let (who, api::DecommissionRequest { node }) = opened(request);
        let leaving = self.backend.cluster.decommission(NodeLabel(node));
        who.change(Need::Administrator, format!("decommission node {node}"), leaving).await?;
        Ok(Response::new(api::DecommissionResponse {}))
    }

    async fn recover(&self, request: Request<api::RecoverRequest>) -> Answer<api::RecoverResponse> {
        let (who, api::RecoverRequest { lost_nodes, ranges, accept_loss }) = opened(request);
        let what = format!("recover without nodes {lost_nodes:?} and ranges {ranges:?}, accepting loss: {accept_loss}");
        let lost = lost_nodes.into_iter().map(NodeLabel).collect();
        let ranges = ranges.into_iter().map(|api::TopicRange { topic, range }| (topic, range)).collect();
        let recovering = self.backend.cluster.recover(Recovery { lost, ranges, accept_loss });
        let report = who.change(Need::Administrator, what, recovering).await?;
        Ok(Response::new(api::RecoverResponse {
            survivors: report.survivors.into_iter().map(|label| label.0).collect(),
            majority_lost: report.majority_lost,
            losses: report.losses.into_iter().map(restore::loss).collect(),
            applied: report.applied,
        }))
    }

    async fn list_restorable(
        &self,
        request: Request<api::ListRestorableRequest>,
    ) -> Answer<api::ListRestorableResponse> {
        Ok(Response::new(restore::list(&self.backend.cluster, &opened(request).0).await?))
    }

    async fn restore_topic(&self, request: Request<api::RestoreTopicRequest>) -> Answer<api::RestoredTopic> {
        let (who, request) = opened(request);
        let restoring = restore::topic(&self.backend.cluster, &who, request);
        let restored = self.draining.child_token().run_until_cancelled(restoring).await;
        Ok(Response::new(restored.unwrap_or_else(|| Err(shutting_down()))?))
    }
}

/// A topic as the API gives it, without its settings if the client may not see them.
fn definition(who: &Principal, topic: &Topic) -> api::Topic {
    let elasticity = topic.lineage.iter().flat_map(|_| topic.settings.elasticity.entries());
    let settings = topic.settings.entries().into_iter().chain(elasticity).map(|(key, value)| (key.to_owned(), value));
    // Kafka's own settings have no entries, and are shown where they were given.
    let given = topic.overrides.iter().filter(|(key, _)| KafkaSetting::named(key).is_some());
    let settings = settings.chain(given.map(|(key, value)| (key.clone(), value.clone())));
    let sees_settings = who.may(Need::Topic(Permission::DescribeConfigs, &topic.name));
    api::Topic {
        name: topic.name.clone(),
        ranges: topic.lineage.as_ref().map_or(topic.ranges.made(), |lineage| lineage.active().len() as u32),
        replicas: topic.replicas,
        settings: settings.filter(|_| sees_settings).collect(),
        elastic: topic.lineage.is_some(),
        mirror: topic.mirror.as_deref().map(str::to_owned),
    }
}

fn describe(
    metadata: &Metadata,
    topic: &Topic,
    range: &Range,
    kin: Option<&Kin>,
    watermark: Result<HighWatermark>,
) -> api::Range {
    let label = |&id: &NodeId| Some(metadata.label_of(id)?.0);
    let labels = |ids: &[NodeId]| ids.iter().filter_map(label).collect();
    let sealed = range.sealed.iter().filter(|sealed| sealed.end > range.start).map(|sealed| api::Segment {
        base: sealed.segment.base.0,
        end: Some(sealed.end.0),
        sealed: true,
        replicas: labels(&sealed.replicas),
        bytes: Some(sealed.bytes),
        records: Some(sealed.records()),
        tiered: sealed.object.is_some(),
    });
    // The range may have rolled since its end was probed.
    let end = match &range.active {
        Some(active) => watermark.clone().map(|it| it.commit.max(active.segment.base).max(range.start).0),
        None => Ok(range.sealed_end().0),
    };
    let active = range.active.as_ref().map(|active| api::Segment {
        base: active.segment.base.0,
        end: end.clone().ok(),
        sealed: false,
        replicas: labels(&active.replicas),
        bytes: None,
        records: end.as_ref().ok().map(|end| end - active.segment.base.0),
        tiered: false,
    });
    api::Range {
        range: range.number,
        primary: range.active.as_ref().and_then(|active| label(&active.primary)),
        start: range.start.0,
        end: end.ok(),
        stable: watermark.as_ref().ok().map(|it| it.stable.max(range.start).0),
        oldest_transaction: None,
        error: watermark.err().map(Into::into),
        segments: sealed.chain(active).collect(),
        sealed: range.active.is_none(),
        span: kin.map(|kin| key_span(kin.span)),
        parents: kin.into_iter().flat_map(|kin| &kin.parents).map(|parent| parent.number).collect(),
        assignment: range.assignment.as_ref().map(|assignment| api::Assignment {
            nodes: assignment.nodes.iter().map(|label| label.0).collect(),
            moving: range.is_moving(),
        }),
        children: kin.map(|kin| kin.children.clone()).unwrap_or_default(),
        cleaning: topic.settings.compaction.map(|_| api::Cleaning {
            cleaned_to: range.dirty_from().0,
            purged_to: range.cleaning().purged_to().0,
            obstacle: range.cleaning().obstacle.as_deref().map(str::to_owned),
        }),
    }
}

fn node(cluster: &Cluster, metadata: &Metadata, member: &Member) -> api::Node {
    let load = metadata.load(member.id);
    api::Node {
        id: member.label.0,
        alive: member.alive,
        rack: member.rack.clone(),
        address: member.client_address.clone(),
        primaries: load.primaries,
        segments: load.active + load.sealed,
        leaving: member.leaving,
        disk_full: member.disk_full,
        clock_skew_ms: metadata.clock_skew_ms(member.id),
        version: cluster.version_of(member.id),
        max_format_level: Some(member.max_format_level.0),
        stored_bytes: load.stored_bytes,
        incoming_bytes: load.incoming_bytes,
        outgoing_bytes: load.outgoing_bytes,
        free_bytes: cluster.free_bytes_of(member.id),
        used_bytes: cluster.used_bytes_of(member.id),
    }
}
