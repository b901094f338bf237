//! Keeps a queue's range queues in step with its topics' ranges, and counts what is lost with those that are removed.

use std::mem;

use rangelog_cluster::Topic;
use rangelog_protocol::{FormatLevel, Result};

use super::Backlog;
use crate::{
    coordinator::Context,
    queue::{TopicRange, account, rows},
    removals::{self, Losses},
};

impl Backlog {
    /// Gives each of a topic's ranges a range queue, and empties those of ranges that retention has removed.
    pub(super) fn follow(&mut self, cx: &mut Context, topic: &Topic) -> Result<()> {
        let metadata = cx.metadata;
        let lineage = topic.lineage.as_ref().filter(|_| self.takers.follows_lineage(topic));
        let Losses { listed, unlisted } =
            if lineage.is_some() { removals::count_losses(cx, metadata, topic) } else { Losses::default() };
        self.takers
            .numbers(topic)
            .into_iter()
            .try_for_each(|range| self.add_range_queue(cx, TopicRange { topic: topic.id, range }))?;
        let queues = self.topics.entry(topic.id).or_default();
        // A range queue counts for itself, since it knows which of its records are finished.
        let unseen = listed.into_iter().filter(|(range, _)| !queues.by_range.contains_key(range));
        account::note_skipped(cx, topic.id, unlisted + unseen.map(|(_, it)| it.end.0 - it.start.0).sum::<u64>());

        let is_removed = |range: &u32| lineage.is_some_and(|lineage| lineage.has_forgotten(*range));
        queues.removed = queues.by_range.keys().copied().filter(is_removed).collect();
        queues.ranges_made = topic.ranges.made();
        let earlier = mem::replace(&mut queues.lineage, lineage.cloned());
        queues.reopen();
        for range in queues.removed.clone() {
            // Below format level 2, a topic lists no removals.
            let lineages = [lineage, earlier.as_ref().filter(|_| unlisted == 0)];
            let end = lineages.into_iter().flatten().find_map(|lineage| lineage.end_of(range));
            let at = TopicRange { topic: topic.id, range };
            self.edit(at, |range_queue| range_queue.on_start(end.unwrap_or_default()));
            self.drop_if_removed(cx, at);
        }
        self.has_new_wants = true;
        Ok(())
    }

    /// Drops the range queue of a removed range, unless it has leases: a record with a worker is lost only if that
    /// fails.
    pub(super) fn drop_if_removed(&mut self, cx: &mut Context, at: TopicRange) {
        let TopicRange { topic, range } = at;
        // Release 0.1 would never find such a range queue's rows again.
        let may_stay = cx.metadata.format_level() >= FormatLevel::TWO;
        let has_leases = may_stay && self.range_queue(at).is_some_and(|range_queue| range_queue.lease_count() > 0);
        let Some(queues) = self.topics.get_mut(&topic) else { return };
        if has_leases || !queues.removed.remove(&range) {
            return;
        }
        let range_queue = queues.by_range.remove(&range).expect("only a range with a range queue is noted as removed");
        queues.reopen();
        self.uncount(&range_queue);
        self.has_new_wants = true;
        self.faults.remove(&at);
        account::note_skipped(cx, topic, range_queue.into_skipped());
        rows::remove_range_queue(cx, at);
        cx.remove_position(topic, range);
    }
}
