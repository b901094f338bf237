//! Sets of the partitions that Kafka's clients see, as coordinators assign them and as calls carry them.

use std::collections::BTreeSet;

use rangelog_cluster::Metadata;
use rangelog_peer::messages::TopicPartitions;
use rangelog_protocol::{TopicId, elastic::Kin};

pub(crate) type Partition = (TopicId, u32);
pub(crate) type Partitions = BTreeSet<Partition>;

/// The epoch with which a member joins.
pub const JOINING_EPOCH: i32 = 0;
/// The epoch with which a member leaves.
pub const LEAVING_EPOCH: i32 = -1;
/// The epoch with which a static member leaves and keeps its partitions, since it will be back.
pub const AWAY_EPOCH: i32 = -2;

/// Gathers partitions that are in order.
pub(crate) fn by_topic(partitions: impl IntoIterator<Item = Partition>) -> Vec<TopicPartitions> {
    let mut topics = Vec::<TopicPartitions>::new();
    for (TopicId(topic), partition) in partitions {
        match topics.last_mut() {
            Some(last) if last.topic == topic => last.partitions.push(partition),
            _ => topics.push(TopicPartitions { topic, partitions: vec![partition] }),
        }
    }
    topics
}

pub(crate) fn each_of(topics: &[TopicPartitions]) -> impl Iterator<Item = Partition> {
    topics.iter().flat_map(|it| it.partitions.iter().map(|&partition| (TopicId(it.topic), partition)))
}

/// The ranges that take the records of these partitions now.
pub(crate) fn ranges_of(topics: &[TopicPartitions], metadata: &Metadata) -> Vec<(TopicId, u32)> {
    let topics = topics.iter().filter_map(|it| Some((metadata.topic_by_id(TopicId(it.topic))?, &it.partitions)));
    let ranges = topics.flat_map(|(topic, numbers)| {
        let ranges = match &topic.lineage {
            None => Vec::from_iter(numbers.iter().copied().filter(|&number| number < topic.ranges.made())),
            Some(lineage) => {
                let partitions = topic.settings.elasticity.partitions;
                let held = BTreeSet::from_iter(numbers);
                let is_read = |kin: &Kin| partitions.overlapping(kin.span).any(|partition| held.contains(&partition));
                lineage.active().filter(|(_, kin)| is_read(kin)).map(|(number, _)| number).collect()
            }
        };
        ranges.into_iter().map(|number| (topic.id, number))
    });
    ranges.collect()
}
