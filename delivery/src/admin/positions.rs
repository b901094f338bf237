//! Reads and writes a group's positions exactly as they are stored, for a backup and its restore.

use rangelog_cluster::Topic;
use rangelog_peer::messages::{
    ClassicCommitRequest, ClassicPosition, ClassicPositionsRequest, ClassicVerdict, GroupOffset, ResetGroupRequest,
    ShareStartAt,
};
use rangelog_protocol::{ErrorKind, FormatLevel, Result};

use crate::{
    Delivery, GroupKind,
    forward::Route,
    partitions::{partition_of, position_number},
};

/// Kafka's `offset.metadata.max.bytes`, which counts as Java does: in UTF-16 units.
pub const MAX_METADATA_LEN: usize = 4096;

/// One of a group's positions in a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredPosition {
    /// The number of its range or partition.
    pub number: u32,
    /// Whether it is in one of the partitions that Kafka's clients see in an elastic topic.
    pub is_partition: bool,
    /// Only Kafka's clients commit negative ones.
    pub offset: i64,
    /// What a Kafka client committed with the offset.
    pub metadata: Option<String>,
    /// The leader epoch that a Kafka client committed with the offset.
    pub leader_epoch: Option<i32>,
}

impl StoredPosition {
    /// Whether only a Kafka client's commit can have made it.
    fn is_kafkas(&self) -> bool {
        self.is_partition || self.offset < 0 || self.metadata.is_some() || self.leader_epoch.is_some()
    }

    fn check(&self, topic: &Topic) -> Result<()> {
        let Self { number, is_partition, metadata, .. } = self;
        let partitions = topic.lineage.as_ref().map_or(0, |_| topic.settings.elasticity.partitions.count());
        if *is_partition && *number >= partitions || !is_partition && *number >= topic.ranges.made() {
            let what = if *is_partition { "elastic partition" } else { "range" };
            return Err(ErrorKind::UnknownRange.error(format!("topic {} has no {what} {number}", topic.name)));
        }
        if metadata.as_ref().is_some_and(|text| text.encode_utf16().count() > MAX_METADATA_LEN) {
            let why = format!("a position's metadata has at most {MAX_METADATA_LEN} characters");
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        Ok(())
    }
}

impl Delivery {
    /// All of a group's positions in a topic.
    pub async fn stored_positions(&self, group: &str, topic: &str) -> Result<Vec<StoredPosition>> {
        let topic = self.0.topics.get(topic).await?.id;
        let request = ClassicPositionsRequest { group: group.to_owned(), all: true, ranges: Vec::new() };
        let positions = self.classic_positions(request).await?.positions.into_iter().filter(|it| it.topic == topic.0);
        let stored = positions.filter_map(|ClassicPosition { range, offset, metadata, leader_epoch, .. }| {
            let partition = partition_of(range);
            let number = partition.unwrap_or(range);
            Some(StoredPosition { number, is_partition: partition.is_some(), offset: offset?, metadata, leader_epoch })
        });
        Ok(stored.collect())
    }

    /// Stores positions for a group that nobody is using. Without `create`, the group must exist.
    pub async fn store_positions(
        &self,
        group: &str,
        topic: &str,
        positions: Vec<StoredPosition>,
        create: Option<GroupKind>,
    ) -> Result<()> {
        let metadata = self.fresh_metadata().await;
        if positions.iter().any(|position| position.offset < 0) {
            metadata.require_level(FormatLevel::TWO, "a negative position")?;
        }
        let topic = self.0.topics.get(topic).await?;
        positions.iter().try_for_each(|position| position.check(&topic))?;
        if positions.is_empty() {
            return Ok(());
        }
        if create == Some(GroupKind::Share) {
            let start = |it: StoredPosition| ShareStartAt {
                topic: topic.id.0,
                partition: it.number,
                offset: it.offset.max(0) as u64,
            };
            return self.move_share_group(group, positions.into_iter().map(start).collect()).await;
        }
        let (kafkas, plain): (Vec<_>, Vec<_>) = positions.into_iter().partition(StoredPosition::is_kafkas);

        // This also refuses a group that is in use, or missing.
        let offset = |it: StoredPosition| GroupOffset { topic: topic.id.0, range: it.number, offset: it.offset as u64 };
        let request = ResetGroupRequest {
            group: group.to_owned(),
            positions: plain.into_iter().map(offset).collect(),
            create: create.map(|kind| kind.stored().into()),
            is_whole: true,
            begins_again: false,
            dry_run: false,
        };
        self.forward(group, &request, Route { create: create.is_some(), ..Route::READ }).await?;
        if kafkas.is_empty() {
            return Ok(());
        }

        let commit = |StoredPosition { number, is_partition, offset, metadata, leader_epoch }| {
            let range = if is_partition { position_number(&topic, number) } else { number };
            ClassicPosition { topic: topic.id.0, range, offset: Some(offset), metadata, leader_epoch }
        };
        let positions = kafkas.into_iter().map(commit).collect();
        let request = ClassicCommitRequest { group: group.to_owned(), generation: -1, positions, ..Default::default() };
        let reply = self.classic_commit(request).await?;
        if reply.verdict() == ClassicVerdict::Accepted && reply.refused_topics.is_empty() {
            return Ok(());
        }
        let why = format!("group {group:?} takes no positions of Kafka's clients: it is in use, a queue, or full");
        Err(ErrorKind::Conflict.error(why))
    }
}
