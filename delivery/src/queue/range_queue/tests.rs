use std::collections::{BTreeMap, BTreeSet};

use proptest::{prelude::*, test_runner::RngSeed};
use rangelog_protocol::{FormatLevel, TopicId};

use super::*;
use crate::{
    queue::{
        TopicRange,
        rows::{self, Moment},
    },
    table::Table,
};

const RANGE: TopicRange = TopicRange { topic: TopicId(1), range: 0 };
const LEASE: Duration = Duration::from_secs(30);

/// A range queue with its log, its table, and workers who check what they are given.
struct Bench {
    range_queue: RangeQueue,
    table: Table,
    /// Each record's key.
    log: Vec<Option<u64>>,
    /// The records before this have been deleted.
    start: Offset,
    /// Compaction has removed these.
    superseded: BTreeSet<u64>,
    skipped: u64,
    cache_bytes: usize,
    terms: Terms,
    takes: u64,
    held: BTreeMap<Offset, (KeyQueueId, Lease, Instant)>,
    attempts: BTreeMap<Offset, u32>,
    finished: BTreeSet<Offset>,
}

impl Bench {
    fn new(is_ordered: bool, log: Vec<Option<u64>>, cache_bytes: usize, max_attempts: Option<u32>) -> Self {
        let mut table = Table::default();
        rows::set_ordered(&mut table, is_ordered);
        let mut bench = Self {
            range_queue: RangeQueue::new(is_ordered, Offset(0), []),
            table,
            log,
            start: Offset(0),
            superseded: BTreeSet::new(),
            skipped: 0,
            cache_bytes,
            terms: Terms { now: Instant::now(), max_attempts, backs_off: true, drops_dead: false },
            takes: 0,
            held: BTreeMap::new(),
            attempts: BTreeMap::new(),
            finished: BTreeSet::new(),
        };
        bench.fail_over();
        bench
    }

    fn fail_over(&mut self) {
        let moment = Moment { now: self.terms.now, wall_ms: 0, level: FormatLevel::NEWEST };
        rows::save(&mut self.table, RANGE, &mut self.range_queue, moment);
        self.skipped += self.range_queue.take_skipped();
        self.range_queue = rows::load(&self.table, RANGE, moment).unwrap();
        self.range_queue.limit_cache(self.cache_bytes);
        self.range_queue.on_end(Offset(self.log.len() as u64));
        self.range_queue.on_timer(self.terms);
    }

    fn chunk(&self, from: Offset, records: u64) -> Chunk {
        let to = (from + records).min(Offset(self.log.len() as u64));
        let item = |at: u64| Item { offset: Offset(at), key: self.log[at as usize], record: at.to_string().into() };
        Chunk {
            from,
            to,
            items: (from.max(self.start).0..to.0).filter(|at| !self.superseded.contains(at)).map(item).collect(),
        }
    }

    fn read(&mut self, records: u64) {
        self.range_queue.set_compacted(!self.superseded.is_empty());
        self.range_queue.on_start(self.start);
        let Wants { ahead, behind } = self.range_queue.wants();
        behind.inspect(|&from| self.range_queue.on_reread(self.chunk(from, records)));
        ahead.inspect(|&from| self.range_queue.on_read(self.chunk(from, records)));
    }

    fn take_at_hand(&mut self) -> Option<Offset> {
        self.takes += 1;
        self.range_queue.on_start(self.start);
        let lease = Lease { nonce: self.takes, take: TakeTry { id: self.takes, number: 0 }, length: LEASE };
        let (id, attempt, Item { offset, record, key }) = self.range_queue.hand_out(lease, self.terms.now, true)?;
        assert_eq!(record, offset.to_string());
        assert!(!self.finished.contains(&offset), "{offset} came again");
        let earlier = self.held.insert(offset, (id, lease, self.terms.now + LEASE));
        assert!(earlier.is_none_or(|(.., until)| until <= self.terms.now), "{offset} has two workers");
        let attempts = self.attempts.entry(offset).or_default();
        *attempts += 1;
        assert_eq!(attempt, *attempts);
        assert!(self.terms.max_attempts.is_none_or(|most| attempt <= most));
        if self.range_queue.is_ordered && key.is_some() {
            let is_open = |at: &u64| {
                self.log[*at as usize] == key && !self.finished.contains(&Offset(*at)) && !self.superseded.contains(at)
            };
            assert_eq!((self.start.0..offset.0).find(is_open), None, "{offset} overtook a record of its key");
        }
        Some(offset)
    }

    fn take(&mut self) -> Option<Offset> {
        self.range_queue.on_start(self.start);
        while self.range_queue.supply(true) == Supply::Loading {
            self.read(16);
        }
        self.take_at_hand()
    }

    fn settle(&mut self, offset: Offset, verdict: Verdict) -> bool {
        let (id, lease, until) = self.held.remove(&offset).unwrap();
        let is_settled = self.range_queue.settle(id, offset, lease.nonce, verdict, self.terms);
        assert!(is_settled || until <= self.terms.now, "a good receipt was refused");
        match verdict {
            Verdict::Ack if is_settled => _ = self.finished.insert(offset),
            Verdict::Extend(by) if is_settled => _ = self.held.insert(offset, (id, lease, self.terms.now + by)),
            _ => {}
        }
        is_settled
    }

    fn abandon(&mut self, offset: Offset) {
        let last = self.held.remove(&offset).unwrap().1.take;
        if self.range_queue.abandon(|take| ends(last, take)) > 0 {
            *self.attempts.get_mut(&offset).unwrap() -= 1;
        }
    }

    fn pass(&mut self, time: Duration) {
        self.terms.now += time;
        self.range_queue.on_timer(self.terms);
    }

    fn store_dead_letters(&mut self) {
        for (id, offset) in Vec::from_iter(self.range_queue.dying().map(|(id, key_queue)| (id, key_queue.from))) {
            assert_eq!(Some(self.attempts[&offset]), self.terms.max_attempts);
            self.range_queue.on_dead_letter(id, offset, None);
            self.finished.insert(offset);
        }
    }

    fn drain(&mut self) -> Vec<u64> {
        std::iter::from_fn(|| self.take().filter(|&offset| self.settle(offset, Verdict::Ack)).map(|it| it.0)).collect()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_happens_each_record_is_finished_once_or_counted_as_skipped_and_each_key_in_order(
        is_ordered in prop::bool::weighted(0.8),
        log in prop::collection::vec(prop::option::weighted(0.9, 0..4_u64), 0..60),
        cache_bytes in prop::sample::select(vec![0, 300, 2000, 1 << 20]),
        steps in prop::collection::vec((0..21, 0..8_usize), 0..200),
    ) {
        let mut bench = Bench::new(is_ordered, log, cache_bytes, Some(3));
        for (step, number) in steps {
            let held = bench.held.keys().nth(number % bench.held.len().max(1)).copied();
            match (step, held) {
                (0..3, _) => bench.read(number as u64 + 1),
                (3..6, _) => _ = bench.take_at_hand(),
                (6..8, _) => _ = bench.take(),
                (8..12, Some(held)) => _ = bench.settle(held, Verdict::Ack),
                (12, Some(held)) => _ = bench.settle(held, Verdict::Nack((number < 4).then_some(Duration::ZERO))),
                (13, Some(held)) => _ = bench.settle(held, Verdict::Extend(LEASE)),
                (14, Some(held)) => bench.abandon(held),
                (15, _) => bench.pass(LEASE * number as u32 / 4),
                (16, _) => bench.fail_over(),
                (17, _) => bench.range_queue.unload(),
                (18, _) if number < 3 => bench.start = (bench.start + 3 * number as u64).min(Offset(bench.log.len() as u64)),
                _ => bench.store_dead_letters(),
            }
            let first_open = (bench.start.0..).map(Offset).find(|offset| !bench.finished.contains(offset)).unwrap();
            prop_assert!(bench.range_queue.floor() <= first_open);
        }
        (0..2).for_each(|_| bench.pass(LEASE * 3));
        bench.store_dead_letters();
        bench.drain();
        prop_assert!((bench.start.0..bench.log.len() as u64).all(|at| bench.finished.contains(&Offset(at))));
        prop_assert_eq!(bench.skipped + bench.range_queue.take_skipped(), (bench.log.len() - bench.finished.len()) as u64);
        prop_assert_eq!((bench.range_queue.key_queue_count(), bench.range_queue.bytes()), (0, 0));
        prop_assert_eq!(bench.range_queue.floor().0, bench.log.len() as u64);
    }
}

#[test]
fn a_stuck_key_blocks_no_other_and_costs_one_key_queue_however_much_piles_up_behind_it() {
    let mut bench = Bench::new(true, (0..4000).map(|at| Some(if at % 2 == 0 { 0 } else { at })).collect(), 8192, None);
    let stuck = bench.take().unwrap();

    assert_eq!(bench.drain(), Vec::from_iter((1..4000).step_by(2)));
    assert!(bench.range_queue.bytes() <= 8192);
    bench.fail_over();
    assert_eq!((bench.range_queue.key_queue_count(), bench.table.entries(&[]).count()), (1, 3));

    assert!(bench.settle(stuck, Verdict::Ack));
    assert_eq!(bench.drain(), Vec::from_iter((2..4000).step_by(2)));
}

#[test]
fn an_abandoned_record_goes_to_the_front_with_no_attempt_counted() {
    let mut bench = Bench::new(false, vec![None; 3], 0, None);
    let first = bench.take().unwrap();
    bench.abandon(first);
    assert_eq!((bench.take(), bench.attempts[&first]), (Some(first), 1));
}

#[test]
fn the_pause_before_a_record_comes_again_doubles_up_to_a_minute() {
    let mut bench = Bench::new(false, vec![None], 0, None);
    let pauses = [(); 12].map(|()| {
        let offset = bench.take().unwrap();
        bench.settle(offset, Verdict::Nack(None));
        let pause = bench.range_queue.next_timer().unwrap() - bench.terms.now;
        bench.pass(pause - Duration::from_millis(1));
        assert_eq!(bench.take(), None);
        bench.pass(Duration::from_millis(1));
        pause.as_millis()
    });
    assert_eq!(pauses, [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 51_200, 60_000, 60_000]);
}

#[test]
fn a_receipt_counts_only_with_its_nonce_and_within_its_lease() {
    let mut bench = Bench::new(false, vec![None], 0, None);
    let offset = bench.take().unwrap();
    let (id, lease, _) = bench.held[&offset];
    assert!(!bench.range_queue.settle(id, offset, lease.nonce + 1, Verdict::Ack, bench.terms));
    bench.terms.now += LEASE;
    assert!(!bench.settle(offset, Verdict::Ack));
    assert!(!bench.range_queue.is_finished(id, offset));
}

#[test]
fn a_record_that_retention_has_removed_is_not_waited_for() {
    let mut bench = Bench::new(true, vec![Some(1); 3], 0, None);
    let first = bench.take().unwrap();
    bench.settle(first, Verdict::Nack(Some(Duration::ZERO)));
    bench.range_queue.on_start(Offset(2));
    bench.range_queue.on_reread(Chunk { from: first, to: Offset(2), items: Vec::new() });
    bench.finished.extend([Offset(0), Offset(1)]);
    assert_eq!(bench.drain(), [2]);
}

#[test]
fn a_record_that_was_removed_while_it_waited_behind_its_key_is_not_served_from_memory() {
    let mut bench = Bench::new(true, vec![Some(1); 5], 1 << 20, None);
    let first = bench.take().unwrap();
    assert_eq!(bench.take(), None);
    bench.settle(first, Verdict::Ack);
    bench.range_queue.on_start(Offset(4));
    assert_eq!(bench.range_queue.supply(true), Supply::Loading);
    bench.range_queue.on_reread(Chunk { from: Offset(1), to: Offset(4), items: Vec::new() });
    bench.finished.extend((1..4).map(Offset));
    assert_eq!(bench.drain(), [4]);
}

#[test]
fn records_that_are_compacted_away_while_they_wait_are_no_loss_but_those_that_retention_takes_are() {
    for (start, superseded, skipped) in [(0, 0..3, 0), (3, 0..1, 3)] {
        let mut bench = Bench::new(true, vec![Some(1); 4], 0, None);
        let first = bench.take().unwrap();
        assert_eq!(bench.take(), None);
        bench.superseded = superseded.collect();
        bench.start = Offset(start);
        bench.settle(first, Verdict::Nack(Some(Duration::ZERO)));
        assert_eq!(bench.drain(), [3]);
        assert_eq!(bench.range_queue.take_skipped(), skipped);
    }
}
