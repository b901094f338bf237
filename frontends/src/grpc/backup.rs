//! The calls with which a backup saves an elastic topic's partitions, and restores any topic with the same offsets.

use std::sync::Arc;

use rangelog_access::{Need, Principal};
use rangelog_broker::{Content, Part, Run, range_id};
use rangelog_cluster::{PartitionLog, Topic};
use rangelog_protocol::{
    FormatLevel, Offset, Result,
    access::Permission,
    api,
    elastic::PartitionOffsets,
    topic::{MAX_BATCH_BYTES, MAX_START},
};

use super::{Frontend, invalid, isolation};

/// The most runs in a request. Each becomes a frame, and takes an entry in its segment's index.
const MAX_RUNS: usize = 65_536;

impl Frontend {
    pub(super) async fn list_partitions(
        &self,
        who: &Principal,
        request: api::GetPartitionsRequest,
    ) -> Result<api::PartitionList> {
        let api::GetPartitionsRequest { topic: name, stable } = request;
        let topic = self.current_topic(who, Permission::Describe, &name).await.and_then(elastic)?;
        let numbers = Vec::from_iter(0..topic.settings.elasticity.partitions.count());
        let metadata = self.backend.cluster.metadata();
        let ends = self.backend.reads.visible_partition_ends(topic.id, &numbers, isolation(!stable)).await?;
        let partitions = ends.iter().map(|(partition, end)| {
            let start = metadata.partition_log(topic.id, partition).map(PartitionLog::floor).unwrap_or_default();
            api::Partition { partition, start: start.0, end: end.0 }
        });
        Ok(api::PartitionList { topic: name, partitions: partitions.collect() })
    }

    pub(super) async fn list_runs(
        &self,
        who: &Principal,
        request: api::GetRunsRequest,
    ) -> Result<api::GetRunsResponse> {
        let topic = self.current_topic(who, Permission::Read, &request.topic).await.and_then(elastic)?;
        let runs = self.backend.reads.runs(&topic, request.range, Offset(request.offset)).await?.into_iter();
        let runs = runs.map(|Run { range_offset, partition, offset, span }| api::Run {
            range_offset: range_offset.0,
            partition,
            offset: offset.0,
            span,
        });
        Ok(api::GetRunsResponse { runs: runs.collect() })
    }

    pub(super) async fn store_runs(&self, who: &Principal, request: api::ProduceRunsRequest) -> Result<()> {
        let topic = self.topic_to_restore(who, &request.topic).await?;
        who.check(Need::Topic(Permission::Write, &topic.name)).await?;
        if request.runs.len() > MAX_RUNS
            || request.runs.iter().map(|run| run.batch.len()).sum::<usize>() > MAX_BATCH_BYTES
        {
            return Err(invalid("a request has at most 65,536 runs and 32 MiB; send fewer at a time"));
        }
        let content = self.content_of(request.runs).await?;
        if content.batches().any(|batch| batch.sequence() != content.sequence()) {
            return Err(invalid("all the runs of a request must have the same producer and sequence"));
        }
        self.backend.writes.restore(&topic, request.range, content).await
    }

    async fn content_of(&self, runs: Vec<api::RestoredRun>) -> Result<Content> {
        let count = runs.len();
        let mut parts = Vec::with_capacity(count);
        for api::RestoredRun { range_offset, partition, offset, batch } in runs {
            let range_offset = checked(range_offset)?;
            let batch = self.backend.writes.validate_restored(batch).await?;
            match partition {
                Some(partition) => {
                    parts.push(Part {
                        partition,
                        offset: Some(checked(offset)?),
                        range_offset: Some(range_offset),
                        batch,
                    });
                }
                None if count == 1 => return Ok(Content::Restored(range_offset, batch)),
                None => return Err(invalid("a run without a partition must be the only one of its request")),
            }
        }
        if parts.is_empty() { Err(invalid("a request needs at least one run")) } else { Ok(Content::Parted(parts)) }
    }

    pub(super) async fn advance_partitions(&self, who: &Principal, list: api::PartitionList) -> Result<()> {
        let topic = self.topic_to_restore(who, &list.topic).await.and_then(elastic)?;
        who.check(Need::Topic(Permission::Delete, &topic.name)).await?;
        let count = topic.settings.elasticity.partitions.count();
        if let Some(wrong) = list.partitions.iter().find(|it| it.partition >= count || it.start > it.end) {
            let why = format!("the topic has no partition {}, or it would start after its end", wrong.partition);
            return Err(invalid(why));
        }
        let ends = list.partitions.iter().map(|it| Ok((it.partition, checked(it.end)?)));
        let ends = ends.collect::<Result<PartitionOffsets>>()?;
        let starts = list.partitions.iter().map(|it| (it.partition, Offset(it.start))).collect();
        let advancing = async {
            self.backend.cluster.advance_partition_ends(topic.id, &ends).await?;
            self.backend.reads.advance_partition_starts(topic.id, &starts).await
        };
        let what = format!("advance the starts and ends of the partitions of topic {:?}", topic.name);
        who.change(Need::Topic(Permission::Admin, &topic.name), what, advancing).await
    }

    pub(super) async fn restore_purge(&self, who: &Principal, request: api::AdvancePurgeRequest) -> Result<()> {
        let api::AdvancePurgeRequest { topic, range, purged_to } = request;
        let topic = self.topic_to_restore(who, &topic).await?;
        let advancing = self.backend.cluster.advance_purge(range_id(&topic, range)?, checked(purged_to)?);
        let what = format!("note tombstones as removed from range {range} of topic {:?} up to {purged_to}", topic.name);
        who.change(Need::Topic(Permission::Admin, &topic.name), what, advancing).await
    }

    /// A restore chooses offsets, so it needs the same permissions as `AdvanceEnd`.
    async fn topic_to_restore(&self, who: &Principal, name: &str) -> Result<Arc<Topic>> {
        who.check(Need::Topic(Permission::Alter, name)).await?;
        let topic = self.current_topic(who, Permission::Admin, name).await?;
        self.backend.cluster.metadata().require_level(FormatLevel::TWO, "restoring a topic").map(|()| topic)
    }

    async fn current_topic(&self, who: &Principal, permission: Permission, name: &str) -> Result<Arc<Topic>> {
        who.check(Need::Topic(permission, name)).await?;
        self.backend.catch_up().await;
        self.backend.topics.get(name).await
    }
}

fn elastic(topic: Arc<Topic>) -> Result<Arc<Topic>> {
    if topic.lineage.is_none() {
        return Err(invalid(format!("topic {} is not elastic; its partitions are its ranges", topic.name)));
    }
    Ok(topic)
}

fn checked(offset: u64) -> Result<Offset> {
    if offset <= MAX_START { Ok(Offset(offset)) } else { Err(invalid("an offset must be below 2^62")) }
}
