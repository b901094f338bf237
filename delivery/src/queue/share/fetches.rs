//! The fetches that wait in a share group, and what each is given.
//!
//! Invariant: between steps, no waiting fetch could be served. Of those that want a partition, the oldest goes first.

use std::collections::{BTreeMap, BTreeSet};

use rangelog_peer::messages::{LeasedPartition, LeasedRun, TakeTry};
use rangelog_protocol::group::Sharing;
use tokio::sync::oneshot;

use crate::{
    coordinator::Context,
    queue::{
        TopicRange,
        backlog::{Backlog, start_of},
        range_queue::{Item, Lease, Supply},
    },
};

/// Fetches are numbered as they arrive.
pub(super) type Arrival = u64;

pub(super) struct Fetch {
    pub lease: Lease,
    /// In the order in which they are served.
    pub partitions: Vec<TopicRange>,
    pub allowance: Allowance,
    pub served: oneshot::Sender<Vec<LeasedPartition>>,
}

/// How much more a fetch may be given. The record that uses up the bytes is given whole.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    pub records: usize,
    pub bytes: usize,
}

/// A backlog, and the rules by which it is shared out just now.
pub(super) struct Source<'a> {
    pub backlog: &'a mut Backlog,
    pub sharing: &'a Sharing,
    /// Only records that come again are handed out.
    pub is_draining: bool,
}

#[derive(Default)]
pub(super) struct Fetches {
    by_arrival: BTreeMap<Arrival, Fetch>,
    by_partition: BTreeMap<TopicRange, BTreeSet<Arrival>>,
}

impl Fetches {
    pub fn count(&self) -> usize {
        self.by_arrival.len()
    }

    pub fn awaited(&self) -> impl Iterator<Item = TopicRange> {
        self.by_partition.keys().copied()
    }

    pub fn insert(&mut self, arrival: Arrival, fetch: Fetch) {
        fetch.partitions.iter().for_each(|&at| _ = self.by_partition.entry(at).or_default().insert(arrival));
        self.by_arrival.insert(arrival, fetch);
    }

    pub fn remove(&mut self, arrival: Arrival) -> Option<Fetch> {
        let fetch = self.by_arrival.remove(&arrival)?;
        for at in &fetch.partitions {
            if self.by_partition.get_mut(at).is_some_and(|it| it.remove(&arrival) && it.is_empty()) {
                self.by_partition.remove(at);
            }
        }
        Some(fetch)
    }

    /// Answers these with nothing.
    pub fn end(&mut self, is_ended: impl Fn(TakeTry) -> bool) {
        let ended = self.by_arrival.iter().filter(|(_, fetch)| is_ended(fetch.lease.take));
        for arrival in Vec::from_iter(ended.map(|(&arrival, _)| arrival)) {
            self.remove(arrival).and_then(|fetch| fetch.served.send(Vec::new()).ok());
        }
    }

    pub fn serve(&mut self, cx: &Context, mut source: Source) {
        for at in Vec::from_iter(self.awaited()) {
            while let Some(&oldest) = self.by_partition.get(&at).and_then(BTreeSet::first)
                && source.is_ready(cx, at)
            {
                let Fetch { lease, partitions, mut allowance, served } = self.remove(oldest).expect("it is indexed");
                let mut leased = Vec::new();
                for at in partitions {
                    let runs = source.hand_out(cx, at, lease, &mut allowance, leased.is_empty());
                    let partition = LeasedPartition { topic: at.topic.0, partition: at.number(), runs };
                    leased.extend(Some(partition).filter(|it| !it.runs.is_empty()));
                }
                // A fetch that has gone meanwhile gives these back as it leaves.
                _ = served.send(leased);
            }
        }
    }
}

impl Source<'_> {
    /// How many new records of a partition may be leased.
    pub fn room(&self, cx: &Context, at: TopicRange) -> usize {
        let unfinished = self.backlog.range_queue(at).map_or(0, |range_queue| range_queue.key_queue_count());
        if self.is_draining { 0 } else { self.backlog.room(cx).min(self.sharing.max_leases.saturating_sub(unfinished)) }
    }

    fn is_ready(&mut self, cx: &Context, at: TopicRange) -> bool {
        let has_room = self.room(cx, at) > 0;
        let supply = self.backlog.edit(at, |range_queue| {
            if range_queue.bytes() > 0 {
                range_queue.on_start(start_of(cx.metadata, at));
            }
            range_queue.supply(has_room)
        });
        supply == Some(Supply::Ready)
    }

    /// A record goes alone on its last attempt, as in Kafka. Otherwise one that brings down its consumer would take all
    /// of its batch with it.
    fn hand_out(
        &mut self,
        cx: &Context,
        at: TopicRange,
        lease: Lease,
        left: &mut Allowance,
        is_first: bool,
    ) -> Vec<LeasedRun> {
        let last_attempt = self.sharing.attempts.max(3);
        let mut runs = Vec::new();
        while left.records > 0 && left.bytes > 0 && self.is_ready(cx, at) {
            let room = self.room(cx, at);
            let goes_alone = self.backlog.range_queue(at).is_some_and(|it| it.next_attempt() >= last_attempt);
            if goes_alone && !(is_first && runs.is_empty()) {
                break;
            }
            let takes_more = |items: &[Item]| {
                left.records -= 1;
                left.bytes = left.bytes.saturating_sub(items.last().map_or(0, |item| item.record.len()));
                left.records > 0 && left.bytes > 0 && items.len() < room
            };
            let run = self.backlog.edit(at, |it| it.hand_out_run(lease, cx.now, room > 0, takes_more));
            let (attempt, items) = run.flatten().expect("the supply is ready");
            let first = items[0].offset.0;
            runs.push(LeasedRun { first, attempt, records: items.into_iter().map(|item| item.record).collect() });
            if goes_alone {
                left.records = 0;
            }
        }
        runs.sort_unstable_by_key(|run| run.first);
        runs
    }
}
