//! Leases and settles records by their offsets, many at a time, as Kafka's share consumers ask.
//!
//! New records that follow one another are leased as one run, which costs one key queue and one row. It is cut where an
//! acknowledgement ends, and parted into single records only if it fails.

use std::ops::Range;

use rangelog_protocol::Offset;
use tokio::time::Instant;

use super::{Item, KeyQueue, KeyQueueId, Lease, RangeQueue, Status, Terms, Verdict};

const LEAST_ID: KeyQueueId = KeyQueueId::Record(Offset(0));

impl RangeQueue {
    /// Which attempt the next record to be handed out would be on.
    pub fn next_attempt(&self) -> u32 {
        self.front().map_or(1, |key_queue| key_queue.attempts.saturating_add(1))
    }

    /// As [`RangeQueue::hand_out`], with the new records right after it that `takes` accepts.
    pub fn hand_out_run(
        &mut self,
        lease: Lease,
        now: Instant,
        has_room: bool,
        mut takes: impl FnMut(&[Item]) -> bool,
    ) -> Option<(u32, Vec<Item>)> {
        let (id, attempt, first) = self.hand_out(lease, now, has_room)?;
        let from = first.offset;
        let mut items = vec![first];
        let may_run = has_room && attempt == 1 && !self.is_ordered;
        while takes(&items) && may_run && self.fresh.front().is_some_and(|it| it.offset == from + items.len() as u64) {
            items.extend(self.pop_fresh());
        }
        if items.len() > 1 {
            self.key_queues.change(id, |key_queue| key_queue.run = items.len() as u32 - 1);
        }
        Some((attempt, items))
    }

    /// Whether `verdict` may be given on these offsets under the lease with this nonce. As in Kafka, those below the floor
    /// need no lease. A retry may find that its first try has been made, and that a released record is another's by now.
    pub fn may_settle(
        &self,
        offsets: Range<Offset>,
        nonce: u64,
        verdict: Verdict,
        is_retry: bool,
        now: Instant,
    ) -> bool {
        let is_held =
            |it: &KeyQueue| matches!(it.status, Status::Leased(lease, until) if lease.nonce == nonce && until > now);
        let unfinished = || self.overlapping(offsets.clone()).map(|(_, key_queue)| key_queue);
        let within = |it: Range<Offset>| it.end.min(offsets.end).0.saturating_sub(it.start.max(offsets.start).0);
        let holds_from = |first| {
            unfinished().filter(|it| is_held(it)).map(|it| within(it.offsets())).sum::<u64>()
                == within(first..offsets.end)
        };
        match (verdict, is_retry) {
            _ if offsets.end > self.frontier => false,
            (Verdict::Extend(_), _) => holds_from(offsets.start),
            (_, false) => holds_from(self.floor()),
            (Verdict::Ack, true) => unfinished().all(is_held),
            (Verdict::Reject, true) => unfinished().all(|it| is_held(it) || it.is_rejected),
            (Verdict::Nack(_), true) => true,
        }
    }

    /// Gives `verdict` on those of these offsets that are leased with this nonce.
    pub fn settle_all(&mut self, offsets: Range<Offset>, nonce: u64, verdict: Verdict, terms: Terms) {
        self.cut(offsets.start);
        self.cut(offsets.end);
        for (id, from) in Vec::from_iter(self.overlapping(offsets).map(|(id, key_queue)| (id, key_queue.from))) {
            self.settle(id, from, nonce, verdict, terms);
        }
    }

    /// How many records below the frontier are not finished with.
    pub fn unfinished(&self) -> u64 {
        let first = |it: &KeyQueue| if it.status == Status::Seeking { 0 } else { it.weight() as u64 };
        self.key_queues.iter().map(|(_, key_queue)| first(key_queue) + key_queue.waiting).sum()
    }

    /// The key queues whose first record, or its run, is among these offsets.
    fn overlapping(&self, offsets: Range<Offset>) -> impl Iterator<Item = (KeyQueueId, &KeyQueue)> {
        let all = &self.key_queues.all;
        let before = all.range(..(offsets.start, LEAST_ID)).next_back();
        let near = before.into_iter().chain(all.range((offsets.start, LEAST_ID)..(offsets.end, LEAST_ID)));
        let near = near.filter_map(|&(_, id)| Some((id, self.key_queues.get(id)?)));
        near.filter(move |(_, it)| it.status != Status::Seeking && it.offsets().end > offsets.start)
    }

    /// Makes two runs of the one that has both this offset and the one before it.
    fn cut(&mut self, at: Offset) {
        let Some((id, run)) = self.overlapping(at..at).next() else { return };
        let second = KeyQueue { run: (run.offsets().end.0 - at.0 - 1) as u32, ..run.parted_at(at) };
        self.key_queues.change(id, |first| first.run -= second.run + 1);
        self.key_queues.insert(KeyQueueId::Record(at), second);
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, time::Duration};

    use proptest::{
        collection::vec,
        prelude::*,
        test_runner::{Config, RngSeed},
    };
    use rangelog_peer::messages::TakeTry;
    use rangelog_protocol::{FormatLevel, TopicId};

    use super::{super::Chunk, *};
    use crate::{
        queue::{TopicRange, rows},
        table::Table,
    };

    const END: u64 = 60;
    const ATTEMPTS: u32 = 3;
    const AT: TopicRange = TopicRange { topic: TopicId(1), range: 0 };

    /// Every seventh offset has no record.
    fn log() -> Chunk {
        let offsets = (0..END).filter(|offset| offset % 7 != 6);
        let items = offsets.map(|offset| Item { offset: Offset(offset), key: None, record: "x".into() });
        Chunk { from: Offset(0), to: Offset(END), items: items.collect() }
    }

    fn lease(nonce: u64) -> Lease {
        Lease { nonce, take: TakeTry { id: nonce, number: 0 }, length: Duration::from_secs(30) }
    }

    fn read(range_queue: &mut RangeQueue) {
        range_queue.limit_cache(1 << 20);
        range_queue.on_read(log());
        range_queue.on_reread(log());
    }

    #[test]
    fn new_records_cost_one_key_queue_until_they_fail() {
        let terms = Terms { now: Instant::now(), max_attempts: None, backs_off: false, drops_dead: true };
        let mut range_queue = RangeQueue::default();
        read(&mut range_queue);
        let (_, items) = range_queue.hand_out_run(lease(1), terms.now, true, |_| true).unwrap();
        assert_eq!((items.len(), range_queue.key_queues.all.len(), range_queue.lease_count()), (6, 1, 6));
        range_queue.settle_all(Offset(2)..Offset(4), 1, Verdict::Nack(None), terms);
        assert_eq!((range_queue.key_queues.all.len(), range_queue.lease_count(), range_queue.unfinished()), (4, 4, 6));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(932), ..Config::default() })]

        /// The model has each unfinished record's attempts and holder.
        #[test]
        fn runs_behave_as_single_records_would(steps in vec((0..9_u8, 1..3_u64, 0..END, 1..9_u64), 0..80)) {
            let now = Instant::now();
            let terms = Terms { now, max_attempts: Some(ATTEMPTS), backs_off: false, drops_dead: true };
            let moment = rows::Moment { now, wall_ms: 0, level: FormatLevel::TWO };
            let (mut range_queue, mut table) = (RangeQueue::default(), Table::default());
            let mut model = BTreeMap::from_iter(log().items.iter().map(|item| (item.offset.0, (0, None))));
            for (step, member, from, count) in steps {
                read(&mut range_queue);
                let offsets = Offset(from)..Offset(from + count);
                let verdict = [Verdict::Ack, Verdict::Nack(None), Verdict::Reject][usize::from(step % 3)];
                match step {
                    0..3 => {
                        let is_held = (from.max(range_queue.floor().0)..from + count).all(|it| model.get(&it).is_some_and(|(_, holder)| *holder == Some(member)));
                        let is_allowed = range_queue.may_settle(offsets.clone(), member, verdict, false, now);
                        prop_assert_eq!(is_allowed, is_held && offsets.end <= range_queue.frontier());
                        if is_allowed {
                            range_queue.settle_all(offsets, member, verdict, terms);
                            model.range_mut(from..from + count).for_each(|(_, (_, holder))| *holder = None);
                            model.retain(|offset, _| step == 1 || !(from..from + count).contains(offset));
                        }
                    }
                    3 => {
                        range_queue.revoke(|take| take.id == member, terms);
                        model.values_mut().for_each(|(_, holder)| _ = holder.take_if(|it| *it == member));
                    }
                    4 => {
                        range_queue = rows::load(&table, AT, moment).unwrap();
                        range_queue.on_timer(terms);
                    }
                    _ => {
                        let run = range_queue.hand_out_run(lease(member), now, true, |it| (it.len() as u64) < count);
                        prop_assert_eq!(run.is_some(), model.values().any(|(_, holder)| holder.is_none()));
                        for (attempt, item) in run.iter().flat_map(|(attempt, items)| items.iter().map(move |it| (attempt, it))) {
                            prop_assert_eq!(model.insert(item.offset.0, (*attempt, Some(member))), Some((attempt - 1, None)));
                        }
                    }
                }
                model.retain(|_, (attempts, holder)| holder.is_some() || *attempts < ATTEMPTS);
                prop_assert_eq!(range_queue.lease_count(), model.values().filter(|(_, it)| it.is_some()).count());
                prop_assert!(model.keys().next().is_none_or(|&first| range_queue.floor().0 <= first));
                rows::save(&mut table, AT, &mut range_queue, moment);
            }
        }
    }
}
