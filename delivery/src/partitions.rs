//! The positions that Kafka's clients commit in an elastic topic, which are by partition and not by range.
//!
//! They lie beside the positions by range, under numbers that no range has. A partition with none of its own stands
//! where the ranges do, so Kafka's clients can go on from where subscriptions stopped. The reverse cannot be exact: the
//! partitions of one range stand at different offsets, so a group must be reset before subscriptions take it over.

use rangelog_cluster::Topic;
use rangelog_protocol::{ErrorKind, Offset, Result, TopicId};

use crate::{owner::Context, table::Table};

const PARTITION: u32 = 1 << 31;

/// The number under which a group keeps its position in one of the partitions that Kafka's clients see.
pub fn position_number(topic: &Topic, partition: u32) -> u32 {
    if topic.lineage.is_some() { PARTITION | partition } else { partition }
}

/// The partition of an elastic topic whose position is kept under this number, if it is not a range's.
pub(crate) fn partition_of(number: u32) -> Option<u32> {
    number.checked_sub(PARTITION)
}

/// Where a group stands in a partition of an elastic topic in which Kafka's clients have committed nothing.
pub fn inherited_position(topic: &Topic, partition: u32, position: impl Fn(u32) -> Option<Offset>) -> Option<u64> {
    topic.lineage.as_ref()?.shifted_position(topic.settings.elasticity.partitions.span(partition), position)
}

/// How far a group has come in a range. For Kafka's clients in an elastic topic, that is how far the furthest of its
/// partitions has: one that has no records is never committed, and would otherwise show a lag for ever.
pub(crate) fn furthest(topic: &Topic, range: u32, position: impl Fn(u32) -> Option<Offset>) -> Option<Offset> {
    let Some(kin) = topic.lineage.as_ref().and_then(|lineage| lineage.get(range)) else { return position(range) };
    let shifted = topic.settings.elasticity.partitions.overlapping(kin.span).filter_map(|it| position(PARTITION | it));
    let within = shifted.filter_map(|offset| offset.0.checked_sub(kin.shift)).map(Offset).max();
    within.map(|offset| kin.end.map_or(offset, |end| end.min(offset))).max(position(range))
}

pub(crate) fn check_unused(cx: &Context, topic: TopicId) -> Result<()> {
    if cx.positions_from(topic, PARTITION).next().is_none() {
        return Ok(());
    }
    Err(ErrorKind::Conflict.error(format!(
        "Kafka's clients have left group {:?} at places in this elastic topic that are not places in its ranges; reset \
         the whole topic with `rangelog group reset`, or use another group",
        cx.name()
    )))
}

pub(crate) fn remove(table: &mut Table, topic: TopicId) {
    Vec::from_iter(table.positions_from(topic, PARTITION)).into_iter().for_each(|it| table.remove_position(topic, it));
}

/// Removes the positions in ranges that retention has removed.
pub(crate) fn prune(table: &mut Table, topic: &Topic) {
    let Some(lineage) = &topic.lineage else { return };
    let forgotten = Vec::from_iter(table.positions_from(topic.id, 0).filter(|&range| lineage.has_forgotten(range)));
    forgotten.into_iter().for_each(|range| table.remove_position(topic.id, range));
}
