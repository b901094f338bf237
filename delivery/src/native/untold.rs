//! The records that a group has lost with removed ranges, until a member has been told of them.
//!
//! Such a range is given out like any other, and its member passes over what is left of it. So the loss is reported by
//! one member, and by the next if that one fails first.

use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{Offset, TopicId, elastic::Removals};

use super::stored::{self, Row};
use crate::{partitions, removals, removals::Losses, table::Table};

/// In one topic. Further losses are added to the last of these, so that their number is still told.
const MAX_RANGES: usize = Removals::MAX_LISTED;

/// Stores what the group has lost with the ranges that have been removed since this was last done.
pub(super) fn gather(table: &mut Table, metadata: &Metadata, topic: &Topic) {
    partitions::place_in_successors(table, metadata, topic);
    let Losses { listed, unlisted } = removals::reckon(table, metadata, topic);
    if listed.is_empty() && unlisted == 0 {
        return;
    }
    let mut untold = Vec::from_iter(stored::untold(table, topic.id));
    let mut listed = listed.into_iter();
    untold.extend(listed.by_ref().take(MAX_RANGES.saturating_sub(untold.len())));
    let more = unlisted + listed.map(|(_, offsets)| offsets.end.0 - offsets.start.0).sum::<u64>();
    if untold.is_empty() {
        // The group had finished every listed range, and yet not one before them.
        let oldest = topic.lineage.as_ref().and_then(|lineage| lineage.removals.listed.front());
        untold.extend(oldest.map(|range| (range.number, range.end..range.end)));
    }
    if let Some((_, offsets)) = untold.last_mut() {
        offsets.end = offsets.end + more;
    }
    untold.into_iter().for_each(|(range, offsets)| Row::Untold { topic: topic.id, range, offsets }.put(table));
}

/// Takes a member's word that it has come to `offset`. Says whether the range is one with an untold loss.
pub(super) fn commit(table: &mut Table, topic: TopicId, range: u32, offset: Offset) -> bool {
    let Some(offsets) = stored::untold_in(table, topic, range) else { return false };
    if offset >= offsets.end {
        stored::remove_untold(table, topic, range);
    } else {
        Row::Untold { topic, range, offsets: offsets.start.max(offset)..offsets.end }.put(table);
    }
    true
}
