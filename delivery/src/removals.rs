//! What a native group or a queue has lost with the ranges that retention has removed (V3).
//!
//! Promise: the end of each removed range is compared with the group's position once, before that is dropped. The
//! topic remembers its removals, so this can wait for as long as the group is idle.
//!
//! Both kinds have one entry for it in each topic, which is a stored format of level 2:
//!
//! ```text
//! 3 | topic    the total of the topic's removals when losses were last counted
//! ```

use std::collections::BTreeMap;

use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{FormatLevel, Offset, TopicId, elastic::Removals};

use crate::table::{Table, topic_key};

const COUNTED: u8 = 3;

/// The records that a group has lost since its losses were last counted.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Losses {
    /// By range, in the order of their removal.
    pub listed: Vec<(u32, std::ops::Range<Offset>)>,
    /// How many more there were in earlier ranges, which the topic no longer lists.
    pub unlisted: u64,
}

/// Finds what a group has lost in a topic since this was last asked, and drops its positions in removed ranges.
pub(crate) fn count_losses(table: &mut Table, metadata: &Metadata, topic: &Topic) -> Losses {
    let earlier = counted(table, topic.id);
    let total = total(topic);
    // A new coordinator's metadata may be older than its predecessor's.
    if metadata.format_level() < FormatLevel::TWO || !table.has_topic(topic.id) || earlier >= Some(total) {
        return Losses::default();
    }
    table.put(&topic_key(COUNTED, topic.id), total.to_be_bytes().to_vec());
    if earlier.is_none() {
        place_at_starts(table, metadata, topic);
    }
    let Some(lineage) = &topic.lineage else { return Losses::default() };
    let removed = Vec::from_iter(table.positions_from(topic.id, 0).filter(|&range| lineage.has_forgotten(range)));
    let positions = removed.iter().filter_map(|&range| Some((range, table.position(topic.id, range)?)));
    let losses = losses(&lineage.removals, earlier, positions.collect());
    removed.into_iter().for_each(|range| table.remove_position(topic.id, range));
    losses
}

/// Whether the group's losses have been counted, by metadata no newer than this. It then stands at offset 0 of a range
/// in which it has no position, and has lost whatever lies between its position and the range's start.
pub(crate) fn are_counted(table: &Table, topic: &Topic) -> bool {
    counted(table, topic.id).is_some_and(|counted| counted <= total(topic))
}

/// Removes the entries of the topics that have left the table.
pub(crate) fn drop_deleted(table: &mut Table) {
    let topics = table.entries(&[COUNTED]).filter_map(|(key, _)| key.last_chunk().copied().map(u64::from_be_bytes));
    let deleted = Vec::from_iter(topics.map(TopicId).filter(|&topic| !table.has_topic(topic)));
    deleted.into_iter().for_each(|topic| table.remove(&topic_key(COUNTED, topic)));
}

pub(crate) fn is_entry(key: &[u8], value: &[u8]) -> bool {
    matches!(key, [COUNTED, topic @ ..] if topic.len() == 8) && value.len() == 8
}

/// Gives the group a position at the start of each trimmed range in which it has none. What was deleted there may have
/// gone before the group came, and so is no loss.
pub(crate) fn place_at_starts(table: &mut Table, metadata: &Metadata, topic: &Topic) {
    for range in topic.ranges.ids().filter_map(|id| metadata.range(id)).filter(|range| range.start > Offset(0)) {
        if table.position(topic.id, range.number).is_none() {
            table.set_position(topic.id, range.number, range.start);
        }
    }
}

/// `positions` are the group's in removed ranges. Without an `earlier` count, only they can show a loss.
fn losses(removals: &Removals, earlier: Option<u64>, mut positions: BTreeMap<u32, Offset>) -> Losses {
    let unread = removals.since(earlier.unwrap_or(0)).filter_map(|range| {
        let position = positions.remove(&range.number).or(earlier.map(|_| Offset(0)))?;
        (position < range.end).then_some((range.number, position..range.end))
    });
    let listed = unread.collect();
    let read = positions.values().map(|position| position.0).sum();
    let unlisted = earlier.map_or(0, |earlier| removals.unlisted.saturating_sub(earlier).saturating_sub(read));
    Losses { listed, unlisted }
}

fn counted(table: &Table, topic: TopicId) -> Option<u64> {
    table.get(&topic_key(COUNTED, topic))?.first_chunk().copied().map(u64::from_be_bytes)
}

fn total(topic: &Topic) -> u64 {
    topic.lineage.as_ref().map_or(0, |lineage| lineage.removals.total())
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::elastic::Parent;

    use super::*;

    /// So many ranges of ten records each.
    fn removals(ranges: usize) -> Removals {
        let mut removals = Removals::default();
        (0..ranges as u32).for_each(|number| removals.push(Parent { number, end: Offset(10) }));
        removals
    }

    #[test]
    fn only_ranges_that_were_removed_since_the_last_count_are_lost() {
        let positions = BTreeMap::from([(1, Offset(10)), (2, Offset(4))]);
        let known = (2, Offset(4)..Offset(10));
        assert_eq!(
            losses(&removals(4), Some(10), positions.clone()).listed,
            [known.clone(), (3, Offset(0)..Offset(10))]
        );
        assert_eq!(losses(&removals(4), None, positions).listed, [known]);
    }

    #[test]
    fn the_count_is_exact_however_many_ranges_have_gone() {
        let ranges = 3 * Removals::MAX_LISTED;
        let positions = BTreeMap::from([(1, Offset(10)), (2, Offset(4))]);
        let Losses { listed, unlisted } = losses(&removals(ranges), Some(10), positions);
        assert_eq!(listed.len(), Removals::MAX_LISTED);
        assert_eq!(unlisted + 10 * listed.len() as u64, 10 * ranges as u64 - 24);
    }
}
