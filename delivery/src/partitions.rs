//! The positions that Kafka's clients commit in an elastic topic, which are by partition and not by range.
//!
//! They lie beside the positions by range, under numbers that no range has. A partition with none of its own stands
//! where the ranges do, so Kafka's clients can go on from where subscriptions stopped. The reverse cannot be exact: the
//! partitions of one range stand at different offsets, so a group must be reset before subscriptions take it over.

use std::collections::BTreeMap;

use rangelog_broker::ReadPath;
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{
    ErrorKind, Offset, Result, TopicId,
    elastic::{Lineage, PartitionOffsets},
};

use crate::{removals, table::Table};

const PARTITION: u32 = 1 << 31;

/// The number under which a group keeps its position in one of the partitions that Kafka's clients see.
pub fn position_number(topic: &Topic, partition: u32) -> u32 {
    if topic.lineage.is_some() { PARTITION | partition } else { partition }
}

/// The partition of an elastic topic whose position is kept under this number, if it is not a range's.
pub(crate) fn partition_of(number: u32) -> Option<u32> {
    number.checked_sub(PARTITION)
}

/// Where a group stands in these partitions of an elastic topic by its positions in ranges, for those that it has
/// begun.
///
/// No result lies before its partition's start. Whether the group had read the deleted records is not known, and a
/// client that is told of a loss may skip to the end, past records that are kept.
pub async fn inherited_positions(
    reads: &ReadPath,
    metadata: &Metadata,
    topic: &Topic,
    partitions: impl Iterator<Item = u32>,
    position: impl Fn(u32) -> Option<Offset>,
) -> Result<PartitionOffsets> {
    let mut by_progress = BTreeMap::<(u32, Offset), Vec<u32>>::new();
    for partition in partitions {
        let span = topic.settings.elasticity.partitions.span(partition);
        let progress = topic.lineage.as_ref().and_then(|lineage| lineage.progress(span, &position));
        progress.into_iter().for_each(|progress| by_progress.entry(progress).or_default().push(partition));
    }
    let floor = |partition| Some(metadata.partition_log(topic.id, partition)?.floor());
    let mut inherited = Vec::new();
    for ((range, offset), partitions) in by_progress {
        let offsets = reads.partition_offsets_at(topic, range, offset).await?;
        let position_in = |partition| Some((partition, offsets.get(partition).max(floor(partition))?));
        inherited.extend(partitions.into_iter().filter_map(position_in));
    }
    Ok(inherited.into_iter().collect())
}

/// The partitions of an elastic topic in which Kafka's clients have committed, each with its position.
pub(crate) fn committed(table: &Table, topic: TopicId) -> impl Iterator<Item = (u32, Offset)> {
    let numbers = table.positions_from(topic, PARTITION);
    numbers.filter_map(move |number| Some((partition_of(number)?, table.position(topic, number)?)))
}

/// Refuses a topic in which the group has positions by partition, since they cannot be turned into positions by range.
pub(crate) fn check_unused(table: &Table, group: &str, topic: TopicId) -> Result<()> {
    if table.positions_from(topic, PARTITION).next().is_none() {
        return Ok(());
    }
    Err(ErrorKind::Conflict.error(format!(
        "Kafka's clients have left group {group:?} at places in this elastic topic that are not places in its ranges; \
         reset the whole topic with `rangelog group reset`, or use another group"
    )))
}

pub(crate) fn remove(table: &mut Table, topic: TopicId) {
    Vec::from_iter(table.positions_from(topic, PARTITION)).into_iter().for_each(|it| table.remove_position(topic, it));
}

/// Where a group goes on if it has a position in a range that retention has removed: in the oldest ranges that are
/// left. Without these positions it would seem to Kafka's clients, and to an export, never to have read the topic.
pub(crate) fn successors(table: &Table, metadata: &Metadata, topic: &Topic) -> Vec<(u32, Offset)> {
    let has_lost_a_range = |lineage: &&Lineage| table.positions_from(topic.id, 0).any(|it| lineage.has_forgotten(it));
    let Some(lineage) = topic.lineage.as_deref().filter(has_lost_a_range) else { return Vec::new() };
    let oldest =
        lineage.iter().filter(|(_, kin)| kin.parents.iter().any(|parent| lineage.has_forgotten(parent.number)));
    let unplaced = oldest.map(|(number, _)| number).filter(|&number| table.position(topic.id, number).is_none());
    let is_counted = removals::are_counted(table, topic);
    unplaced.map(|number| (number, if is_counted { Offset(0) } else { metadata.start_of(topic, number) })).collect()
}

pub(crate) fn place_in_successors(table: &mut Table, metadata: &Metadata, topic: &Topic) {
    for (range, offset) in successors(table, metadata, topic) {
        table.set_position(topic.id, range, offset);
    }
}

/// Removes the positions in ranges that retention has removed.
pub(crate) fn prune(table: &mut Table, metadata: &Metadata, topic: &Topic) {
    let Some(lineage) = &topic.lineage else { return };
    place_in_successors(table, metadata, topic);
    let forgotten = Vec::from_iter(table.positions_from(topic.id, 0).filter(|&range| lineage.has_forgotten(range)));
    forgotten.into_iter().for_each(|range| table.remove_position(topic.id, range));
}
