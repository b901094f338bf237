//! Keeps a queue's shelves in step with its topics' ranges, and counts what is lost with those that are removed.

use std::mem;

use rangelog_cluster::Topic;
use rangelog_protocol::{FormatLevel, Result};

use super::{Stock, account};
use crate::{
    owner::Context,
    queue::{Place, rows},
    removals::{self, Losses},
};

impl Stock {
    /// Gives each of a topic's ranges a shelf, and empties those of ranges that retention has removed.
    pub(super) fn follow(&mut self, cx: &mut Context, topic: &Topic) -> Result<()> {
        let Losses { listed, unlisted } =
            if topic.lineage.is_some() { removals::reckon(cx, topic) } else { Losses::default() };
        topic.ranges.numbers().try_for_each(|range| self.add_shelf(cx, (topic.id, range)))?;
        let shelves = self.topics.entry(topic.id).or_default();
        // A shelf counts for itself, since it knows which of its records are finished.
        let unshelved = listed.into_iter().filter(|(range, _)| !shelves.by_range.contains_key(range));
        account::note_skipped(cx, topic.id, unlisted + unshelved.map(|(_, it)| it.end.0 - it.start.0).sum::<u64>());

        let is_removed = |range: &u32| topic.lineage.as_ref().is_some_and(|lineage| lineage.has_forgotten(*range));
        shelves.removed = shelves.by_range.keys().copied().filter(is_removed).collect();
        let (_, earlier) = mem::replace(&mut shelves.seen, (topic.ranges.made(), topic.lineage.clone()));
        shelves.reopen();
        for range in shelves.removed.clone() {
            // Below format level 2, a topic lists no removals.
            let lineages = [topic.lineage.as_ref(), earlier.as_ref().filter(|_| unlisted == 0)];
            let end = lineages.into_iter().flatten().find_map(|lineage| lineage.end_of(range));
            self.edit((topic.id, range), |shelf| shelf.on_start(end.unwrap_or_default()));
            self.drop_if_removed(cx, (topic.id, range));
        }
        self.has_new_wants = true;
        Ok(())
    }

    /// Drops the shelf of a removed range, unless it has leases: a record with a worker is lost only if that fails.
    pub(super) fn drop_if_removed(&mut self, cx: &mut Context, place @ (topic, range): Place) {
        // Release 0.1 would never find such a shelf's rows again.
        let may_stay = cx.metadata.format_level() >= FormatLevel::TWO;
        let has_leases = may_stay && self.shelf(place).is_some_and(|shelf| shelf.lease_count() > 0);
        let Some(shelves) = self.topics.get_mut(&topic) else { return };
        if has_leases || !shelves.removed.remove(&range) {
            return;
        }
        let shelf = shelves.by_range.remove(&range).expect("only a range with a shelf is noted as removed");
        shelves.reopen();
        self.uncount(&shelf);
        self.has_new_wants = true;
        self.faults.remove(&place);
        account::note_skipped(cx, topic, shelf.into_skipped());
        rows::remove_shelf(cx, place);
        cx.remove_position(topic, range);
    }
}
