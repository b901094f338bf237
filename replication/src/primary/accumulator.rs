//! Joins the appends of many requests into rounds, so that they share one write, one sync and one message per peer.
//!
//! Invariant: appends leave in the order in which they came.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// One round on its way to the disk and one ready behind it keep the disk busy. More would only add delay.
const MAX_ROUNDS_IN_FLIGHT: usize = 2;

/// When a round is flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AccumulateConfig {
    /// How long the first append waits for others. At zero it waits only for the previous round to be written, so an
    /// idle node adds no delay and a busy one batches by itself.
    pub interval: Duration,
    /// A round is flushed once it has this many records.
    pub max_records: usize,
    /// A round is flushed once it has this many bytes.
    pub max_bytes: usize,
}

impl Default for AccumulateConfig {
    fn default() -> Self {
        Self { interval: Duration::ZERO, max_records: 65_536, max_bytes: 2 << 20 }
    }
}

/// What an append adds to a round.
pub(super) trait Weighed {
    fn load(&self) -> Load;
    fn arrived(&self) -> Instant;
}

pub(super) struct Accumulator<T> {
    config: AccumulateConfig,
    waiting: VecDeque<T>,
    load: Load,
}

#[derive(Default)]
pub(super) struct Load {
    pub records: usize,
    pub bytes: usize,
}

impl Load {
    fn add(&mut self, more: Self) {
        self.records += more.records;
        self.bytes += more.bytes;
    }

    fn fills_a_round(&self, config: &AccumulateConfig) -> bool {
        self.records >= config.max_records || self.bytes >= config.max_bytes
    }
}

impl<T: Weighed> Accumulator<T> {
    pub fn new(config: AccumulateConfig) -> Self {
        Self { config, waiting: VecDeque::new(), load: Load::default() }
    }

    pub fn push(&mut self, append: T) {
        self.load.add(append.load());
        self.waiting.push_back(append);
    }

    /// Puts appends that were taken but could not be sequenced back, ahead of all that came after them.
    pub fn put_back(&mut self, appends: VecDeque<T>) {
        for append in appends.into_iter().rev() {
            self.load.add(append.load());
            self.waiting.push_front(append);
        }
    }

    /// When the next round is due, or `None` if only a new append or a finished round can make it so.
    pub fn due(&self, rounds_in_flight: usize) -> Option<Instant> {
        let first = self.waiting.front()?.arrived();
        if rounds_in_flight >= MAX_ROUNDS_IN_FLIGHT {
            None
        } else if self.load.fills_a_round(&self.config) {
            Some(first)
        } else if self.config.interval.is_zero() {
            (rounds_in_flight == 0).then_some(first)
        } else {
            Some(first + self.config.interval)
        }
    }

    /// The next round: the oldest appends, up to and including the one that fills it.
    pub fn take_round(&mut self) -> Vec<T> {
        let mut round = Vec::new();
        let mut taken = Load::default();
        while let Some(append) = self.waiting.pop_front() {
            taken.add(append.load());
            round.push(append);
            if taken.fills_a_round(&self.config) {
                break;
            }
        }
        self.load.records -= taken.records;
        self.load.bytes -= taken.bytes;
        assert!(!self.waiting.is_empty() || self.load.bytes == 0, "{} bytes wait in no append", self.load.bytes);
        round
    }

    pub fn take_all(&mut self) -> VecDeque<T> {
        self.load = Load::default();
        std::mem::take(&mut self.waiting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_millis(5);

    struct Append(char, usize, usize, Instant);

    impl Weighed for Append {
        fn load(&self) -> Load {
            Load { records: self.1, bytes: self.2 }
        }

        fn arrived(&self) -> Instant {
            self.3
        }
    }

    fn accumulator(interval: Duration) -> (Accumulator<Append>, Instant) {
        (Accumulator::new(AccumulateConfig { interval, max_records: 10, max_bytes: 1000 }), Instant::now())
    }

    fn names(round: Vec<Append>) -> String {
        round.iter().map(|append| append.0).collect()
    }

    #[test]
    fn with_no_interval_a_round_leaves_as_soon_as_the_previous_one_has() {
        let (mut accumulator, now) = accumulator(Duration::ZERO);
        assert_eq!(accumulator.due(0), None);
        accumulator.push(Append('a', 1, 1, now));
        assert_eq!(accumulator.due(1), None);
        assert_eq!(accumulator.due(0), Some(now));
    }

    #[test]
    fn the_interval_counts_from_the_first_waiting_append() {
        let (mut accumulator, now) = accumulator(INTERVAL);
        accumulator.push(Append('a', 1, 1, now));
        accumulator.push(Append('b', 1, 1, now + INTERVAL / 2));
        assert_eq!([accumulator.due(0), accumulator.due(1)], [Some(now + INTERVAL); 2]);
    }

    #[test]
    fn enough_records_flush_at_once() {
        let (mut accumulator, now) = accumulator(INTERVAL);
        accumulator.push(Append('a', 9, 1, now));
        assert_eq!(accumulator.due(1), Some(now + INTERVAL));
        accumulator.push(Append('b', 1, 1, now));
        assert_eq!(accumulator.due(1), Some(now));
    }

    #[test]
    fn enough_bytes_flush_at_once_but_only_two_rounds_are_ever_in_flight() {
        let (mut accumulator, now) = accumulator(Duration::ZERO);
        accumulator.push(Append('a', 1, 999, now));
        assert_eq!(accumulator.due(1), None);
        accumulator.push(Append('b', 1, 1, now));
        assert_eq!([accumulator.due(1), accumulator.due(2)], [Some(now), None]);
    }

    #[test]
    fn rounds_keep_the_order_of_arrival_and_end_where_they_are_full() {
        let (mut accumulator, now) = accumulator(INTERVAL);
        accumulator.push(Append('c', 1, 5000, now));
        accumulator.push(Append('d', 1, 1, now));
        accumulator.put_back([Append('a', 4, 1, now), Append('b', 6, 1, now)].into());
        assert_eq!(names(accumulator.take_round()), "ab");
        assert_eq!(names(accumulator.take_round()), "c");
        assert_eq!(accumulator.due(0), Some(now + INTERVAL));
        assert_eq!(names(accumulator.take_round()), "d");
    }
}
