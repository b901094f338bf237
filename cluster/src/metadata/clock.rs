//! The cluster's own clock, on which the age of records and of groups is measured.
//!
//! Invariant: between any two of its readings, it has advanced no more than real time has, whatever one node's clock does.
//! It runs with the leader's monotonic clock. The time between two leaders counts only if a majority of the wall clocks,
//! and at least two, agreed both before it and after it. Even then it counts for two minutes at most, since nodes may
//! share one wall clock or one time server. So a stop of the whole cluster keeps things for longer.

use std::{cmp::Reverse, collections::BTreeMap};

use rangelog_peer::{
    NodeId, RunId,
    messages::control::{self as stored, Tick},
};
use rangelog_protocol::majority;

use super::Metadata;

/// Wall clocks that differ by no more than this agree. It covers the round trip that a reading takes.
const TOLERANCE_MS: i64 = 5_000;
/// Covers an election, and the minute for which the last leader may have recorded no reading.
const LONGEST_UNMEASURED_MS: i64 = 120_000;
/// Where no two clocks agree, a new leader takes a jump ahead of less than this for time that the cluster was stopped.
const LONGEST_STOP_MS: i64 = 7 * 86_400_000;
/// After every wall clock has disagreed with the cluster's for this long, the nearest of them is taken to be right.
const LONGEST_DOUBT_MS: i64 = 3_600_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Clock {
    /// The reading. Only differences mean anything.
    pub now_ms: i64,
    /// What a right wall clock showed at that reading.
    wall_ms: i64,
    /// A majority of the wall clocks agreed on `wall_ms`, so they can tell how much time has passed since.
    is_witnessed: bool,
    /// The last reading at which any wall clock was right.
    matched_at_ms: i64,
    /// The run that made the reading, and its monotonic clock.
    leader: (NodeId, RunId),
    uptime_ms: u64,
    /// How far ahead each wrong clock is.
    pub skews_ms: BTreeMap<NodeId, i64>,
}

impl Clock {
    fn after(&self, tick: &Tick, members: usize) -> Self {
        let leader = (NodeId(tick.node), RunId(tick.run));
        let measured = if leader == self.leader { tick.uptime_ms.saturating_sub(self.uptime_ms) } else { 0 };
        let mut now_ms = self.now_ms.saturating_add_unsigned(measured);
        let mut wall_ms = self.wall_ms.saturating_add_unsigned(measured);
        let agreed = agreed(tick, members);
        match agreed {
            Some(agreed) => {
                if self.is_witnessed && leader != self.leader {
                    // A wrong clock may have made the earlier agreement early, but by no more than the tolerance.
                    let unmeasured = agreed.saturating_sub(wall_ms).saturating_sub(TOLERANCE_MS);
                    now_ms = now_ms.saturating_add(unmeasured.clamp(0, LONGEST_UNMEASURED_MS));
                }
                wall_ms = agreed;
            }
            // Without agreement no unmeasured time is counted. This only settles which clocks are reported as wrong.
            None => {
                let nearest = walls(tick).min_by_key(|wall| wall.abs_diff(wall_ms)).unwrap_or(wall_ms);
                let was_stopped =
                    leader != self.leader && (0..=LONGEST_STOP_MS).contains(&nearest.saturating_sub(wall_ms));
                if agree(nearest, wall_ms) || was_stopped || now_ms - self.matched_at_ms >= LONGEST_DOUBT_MS {
                    wall_ms = nearest;
                }
            }
        }
        let wrong = tick.walls.iter().filter(|wall| !agree(wall.ms, wall_ms));
        let skews_ms = BTreeMap::from_iter(wrong.map(|wall| (NodeId(wall.node), wall.ms.saturating_sub(wall_ms))));
        let matched_at_ms = if skews_ms.len() < tick.walls.len() { now_ms } else { self.matched_at_ms };
        assert!(now_ms >= self.now_ms, "the cluster's clock went back from {} to {now_ms}", self.now_ms);
        let is_witnessed = agreed.is_some();
        Self { now_ms, wall_ms, is_witnessed, matched_at_ms, leader, uptime_ms: tick.uptime_ms, skews_ms }
    }

    /// Whether the leader, the agreement or the set of wrong clocks has changed since `earlier`.
    pub fn is_news_since(&self, earlier: &Self) -> bool {
        self.leader != earlier.leader
            || self.is_witnessed != earlier.is_witnessed
            || !self.skews_ms.keys().eq(earlier.skews_ms.keys())
    }
}

impl Metadata {
    /// The cluster's clock in milliseconds, as of this snapshot, or `None` below format level 2.
    ///
    /// It never goes back, and one wrong wall clock cannot move it. It is not wall time: only differences mean anything.
    /// While there is a leader it is at most a minute old.
    pub fn clock_ms(&self) -> Option<i64> {
        self.clock.as_ref().map(|clock| clock.now_ms)
    }

    /// How many milliseconds a live member's wall clock is ahead, or behind if negative, if it is wrong.
    pub fn clock_skew_ms(&self, node: NodeId) -> Option<i64> {
        self.clock.as_ref()?.skews_ms.get(&node).copied()
    }

    pub(crate) fn clock(&self) -> Option<&Clock> {
        self.clock.as_ref()
    }

    /// What `tick` would make of the clock.
    pub(crate) fn clock_after(&self, tick: &Tick) -> Clock {
        let members = self.members.len();
        self.clock.as_ref().map_or_else(|| self.first_clock(tick).after(tick, members), |it| it.after(tick, members))
    }

    pub(super) fn tick(&mut self, tick: &Tick) {
        let clock = self.clock_after(tick);
        if self.clock.is_none() {
            self.backdate_segments(clock.now_ms);
            self.begin_labelling(clock.now_ms);
        }
        self.clock = Some(clock);
    }

    /// Segments from before format level 2 are dated by wall clocks, so the cluster's clock starts as one. Unless a
    /// majority vouches for the time, it starts no later than the newest of those dates.
    fn first_clock(&self, tick: &Tick) -> Clock {
        let agreed = agreed(tick, self.members.len());
        let own = tick.walls.iter().find(|wall| wall.node == tick.node).map(|wall| wall.ms);
        let wall_ms = agreed.or(own).unwrap_or_default();
        let newest = self.ranges().filter_map(|range| range.sealed.last()).map(|sealed| sealed.stored_at).max();
        let now_ms = agreed.unwrap_or_else(|| walls(tick).chain(newest).fold(wall_ms, i64::min));
        Clock {
            now_ms,
            wall_ms,
            is_witnessed: false,
            matched_at_ms: now_ms,
            leader: (NodeId(tick.node), RunId(tick.run)),
            uptime_ms: tick.uptime_ms,
            skews_ms: BTreeMap::new(),
        }
    }
}

fn walls(tick: &Tick) -> impl Iterator<Item = i64> {
    tick.walls.iter().map(|wall| wall.ms)
}

fn agree(a_ms: i64, b_ms: i64) -> bool {
    a_ms.abs_diff(b_ms) <= TOLERANCE_MS.unsigned_abs()
}

/// A time that a majority of the wall clocks, and at least two, agree on and have all reached.
fn agreed(tick: &Tick, members: usize) -> Option<i64> {
    let witnesses = majority(members).max(2);
    let mut walls = Vec::from_iter(walls(tick));
    walls.sort_unstable_by_key(|&wall| Reverse(wall));
    let mut spans = walls.windows(witnesses).map(|walls| (walls[0], walls[witnesses - 1]));
    spans.find(|&(latest, earliest)| agree(latest, earliest)).map(|(_, earliest)| earliest)
}

impl From<&Clock> for stored::Clock {
    fn from(clock: &Clock) -> Self {
        Self {
            now_ms: clock.now_ms,
            wall_ms: clock.wall_ms,
            witnessed: clock.is_witnessed,
            matched_at_ms: clock.matched_at_ms,
            node: clock.leader.0.0,
            run: clock.leader.1.0,
            uptime_ms: clock.uptime_ms,
            skews: clock.skews_ms.iter().map(|(node, &ms)| stored::NodeTime { node: node.0, ms }).collect(),
        }
    }
}

impl From<stored::Clock> for Clock {
    fn from(clock: stored::Clock) -> Self {
        Self {
            now_ms: clock.now_ms,
            wall_ms: clock.wall_ms,
            is_witnessed: clock.witnessed,
            matched_at_ms: clock.matched_at_ms,
            leader: (NodeId(clock.node), RunId(clock.run)),
            uptime_ms: clock.uptime_ms,
            skews_ms: clock.skews.into_iter().map(|skew| (NodeId(skew.node), skew.ms)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rangelog_peer::{RangeId, messages::control::NodeTime};
    use rangelog_protocol::Offset;

    use super::*;
    use crate::{MetadataBuilder, metadata::tests::seeded};

    const DAY: i64 = 86_400_000;

    /// Node 1's tick, with the wall clocks of nodes 1, 2 and so on.
    fn tick(run: u64, uptime_ms: i64, walls: &[i64]) -> Tick {
        let walls = (1..).zip(walls).map(|(node, &ms)| NodeTime { node, ms }).collect();
        Tick { node: 1, run, uptime_ms: uptime_ms as u64, walls }
    }

    /// How far the clock has advanced after each tick but the first, and the nodes that it then calls wrong.
    fn history(members: u32, ticks: &[Tick]) -> Vec<(i64, Vec<u64>)> {
        let mut metadata = MetadataBuilder::new(members).0;
        metadata.tick(&ticks[0]);
        let start = metadata.clock_ms().unwrap();
        let step = |tick| {
            metadata.tick(tick);
            let clock = metadata.clock().unwrap();
            (clock.now_ms - start, clock.skews_ms.keys().map(|node| node.0).collect())
        };
        ticks[1..].iter().map(step).collect()
    }

    #[test]
    fn a_stop_counts_only_in_part_and_only_if_clocks_agreed_before_it_and_right_after_it() {
        let outvoted = [tick(1, 0, &[0, 0, 0]), tick(2, 0, &[9 * DAY, DAY, DAY])];
        assert_eq!(history(3, &outvoted), [(LONGEST_UNMEASURED_MS, vec![1])]);
        assert_eq!(history(2, &[tick(1, 0, &[0, 0]), tick(2, 0, &[9_000, 9_000])]), [(4_000, vec![])]);
        assert_eq!(history(1, &[tick(1, 0, &[0]), tick(2, 0, &[DAY])]), [(0, vec![])]);
        // Segments may have been dated in between, and must not age by a stop that came before them.
        let late = [tick(1, 0, &[0, 0]), tick(2, 0, &[9 * DAY, DAY]), tick(2, 7, &[DAY + 7, DAY + 7])];
        assert_eq!(history(2, &late), [(0, vec![1]), (7, vec![])]);
    }

    #[test]
    fn a_lone_clock_is_called_wrong_for_an_hour_after_a_jump_and_ages_nothing() {
        let after = |uptime_ms| tick(1, uptime_ms, &[30 * DAY + uptime_ms]);
        let ticks = [tick(1, 0, &[0]), after(1), after(LONGEST_DOUBT_MS)];
        assert_eq!(history(1, &ticks), [(1, vec![1]), (LONGEST_DOUBT_MS, vec![])]);
    }

    #[test]
    fn an_unwitnessed_start_makes_no_earlier_segment_older_nor_dates_it_in_the_future() {
        for (wall_ms, wanted) in [(30 * DAY, 0), (-30 * DAY, -30 * DAY)] {
            let mut builder = MetadataBuilder::new(1);
            builder.create_topic("t", &[NodeId(1)]);
            builder.seal(RangeId(1), Offset(10), NodeId(1));
            let mut metadata = builder.0;
            metadata.tick(&tick(1, 0, &[wall_ms]));
            assert_eq!(metadata.clock_ms(), Some(wanted));
            assert_eq!(metadata.range(RangeId(1)).unwrap().sealed.last().unwrap().stored_at, wanted);
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn whatever_one_clock_does_no_interval_is_overstated(
            members in 1..=5_usize,
            wrong in 0..5_usize,
            steps in prop::collection::vec(
                (0..10 * DAY, any::<bool>(), prop_oneof![Just(0), -6_000..6_000_i64, -40 * DAY..40 * DAY], 1..=5_usize),
                2..30,
            ),
        ) {
            let mut metadata = MetadataBuilder::new(members as u32).0;
            let mut real = 0;
            let mut run = 1;
            let mut earlier = None;
            for (passed, restarts, skew, heard) in steps {
                real += passed;
                run += u64::from(restarts);
                let mut walls = vec![real; members];
                walls[wrong % members] += skew;
                walls.truncate(heard);
                metadata.tick(&tick(run, real, &walls));
                let clock = metadata.clock().unwrap();
                let advance = earlier.replace(clock.now_ms).map_or(0, |earlier| clock.now_ms - earlier);
                prop_assert!(advance <= passed, "it advanced by {advance} ms in {passed} ms");
                prop_assert_eq!(&Clock::from(stored::Clock::from(clock)), clock);
            }
        }
    }
}
