//! The records that a group has lost with removed ranges, until a member has been told of them.
//!
//! Such a range is given out like any other, and its member passes over what is left of it. So the loss is reported by
//! one member, and by the next if that one fails first.

use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{Offset, TopicId, elastic::Removals};

use super::stored::{self, Row};
use crate::{partitions, removals, removals::Losses, table::Table};

/// The most that are listed for a topic. Further losses are added to the last range, so that their count is not lost.
const MAX_RANGES: usize = Removals::MAX_LISTED;

/// Stores what the group has lost with the ranges that have been removed since this was last done.
pub(super) fn gather(table: &mut Table, metadata: &Metadata, topic: &Topic) {
    partitions::place_in_successors(table, metadata, topic);
    let Losses { listed, unlisted } = removals::count_losses(table, metadata, topic);
    if listed.is_empty() && unlisted == 0 {
        return;
    }
    let mut unreported = Vec::from_iter(stored::unreported(table, topic.id));
    let mut listed = listed.into_iter();
    unreported.extend(listed.by_ref().take(MAX_RANGES.saturating_sub(unreported.len())));
    let more = unlisted + listed.map(|(_, offsets)| offsets.end.0 - offsets.start.0).sum::<u64>();
    if unreported.is_empty() {
        // The group had finished every listed range but not an earlier one, so the oldest listed carries the count.
        let oldest = topic.lineage.as_ref().and_then(|lineage| lineage.removals.listed.front());
        unreported.extend(oldest.map(|range| (range.number, range.end..range.end)));
    }
    if let Some((_, offsets)) = unreported.last_mut() {
        offsets.end = offsets.end + more;
    }
    unreported.into_iter().for_each(|(range, offsets)| Row::Unreported { topic: topic.id, range, offsets }.put(table));
}

/// Stores a member's acknowledgement up to `offset`, if the range has an unreported loss. Says whether it has.
pub(super) fn commit(table: &mut Table, topic: TopicId, range: u32, offset: Offset) -> bool {
    let Some(offsets) = stored::unreported_in(table, topic, range) else { return false };
    if offset >= offsets.end {
        stored::remove_unreported(table, topic, range);
    } else {
        Row::Unreported { topic, range, offsets: offsets.start.max(offset)..offsets.end }.put(table);
    }
    true
}
