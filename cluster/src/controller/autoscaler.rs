//! Decides when the ranges of one elastic topic split and merge by themselves.
//!
//! Invariant: under a steady load it comes to rest. Two halves merge only at a quarter of the rate that splits a range,
//! and a range splits only if a real part of its load lies outside its hottest partition.

use std::{collections::BTreeMap, time::Duration};

use rangelog_peer::messages::{TopicTraffic, control::Fate};
use rangelog_protocol::elastic::{Elasticity, KeySpan, Lineage, Partitions};
use tokio::time::Instant;

/// A load below `split.bytes_per_second` divided by this is cold.
const COLD_DIVISOR: u64 = 4;
/// An operator splits ahead of a load, so halves that were split by hand must be cold this many times as long to merge.
const BY_HAND_FACTOR: u32 = 10;

/// Bytes per second, by the Kafka partition that their hashes fall in.
#[derive(Clone, Debug, Default)]
pub(super) struct Rates {
    keyed: Vec<u64>,
    keyless: Vec<u64>,
}

impl Rates {
    pub fn add(&mut self, traffic: &TopicTraffic, elapsed: Duration) {
        for (rates, bytes) in [(&mut self.keyed, &traffic.keyed), (&mut self.keyless, &traffic.keyless)] {
            rates.resize(rates.len().max(bytes.len()), 0);
            let per_second = |bytes: u64| bytes.saturating_mul(1000) / (elapsed.as_millis() as u64).max(1);
            rates.iter_mut().zip(bytes).for_each(|(rate, &bytes)| *rate = rate.saturating_add(per_second(bytes)));
        }
    }

    /// A span's whole rate, and the keyed rate of its hottest partition, which no split can divide.
    fn within(&self, span: KeySpan, partitions: Partitions) -> (u64, u64) {
        let of = |rates: &[u64]| {
            Vec::from_iter(partitions.overlapping(span).filter_map(|it| rates.get(it as usize).copied()))
        };
        let keyed = of(&self.keyed);
        let keyless = of(&self.keyless);
        let total = keyed.iter().chain(&keyless).fold(0_u64, |sum, &rate| sum.saturating_add(rate));
        (total, keyed.into_iter().max().unwrap_or(0))
    }
}

#[derive(Default)]
pub(super) struct Autoscaler {
    /// Since when each range has been due for a split, or as the lower of two halves for a merge.
    since: BTreeMap<(u32, Fate), Instant>,
}

impl Autoscaler {
    /// Takes a sample of the load, and gives the ranges to split or merge now.
    pub fn decide(
        &mut self,
        lineage: &Lineage,
        settings: &Elasticity,
        rates: &Rates,
        now: Instant,
    ) -> Vec<(u32, Fate)> {
        let Some(hot) = settings.hot_bytes_per_second else { return Vec::new() };
        let cold = hot.div_ceil(COLD_DIVISOR);
        let earlier = std::mem::take(&mut self.since);
        let mut due = Vec::new();
        for (number, kin) in lineage.active() {
            let (rate, indivisible) = rates.within(kin.span, settings.partitions);
            let can_split = kin.span.halves().is_some_and(|[half, _]| settings.partitions.are_whole_in(half));
            let whole = kin.span.whole().filter(|whole| whole.first() == kin.span.first());
            let is_cold = |whole| rates.within(whole, settings.partitions).0 < cold;
            let (fate, patience) = if can_split && rate > hot && rate - indivisible >= cold {
                (Fate::Split, settings.split_after)
            } else if whole.is_some_and(is_cold) && lineage.other_half(number).is_ok() {
                (Fate::Merge, settings.merge_after.saturating_mul(if kin.is_by_hand { BY_HAND_FACTOR } else { 1 }))
            } else {
                continue;
            };
            let since = *earlier.get(&(number, fate)).unwrap_or(&now);
            self.since.insert((number, fate), since);
            due.extend((now - since >= patience).then_some((rate, number, fate)));
        }

        // If `split.max_ranges` leaves room for only some splits, the hottest ranges go first.
        due.sort_unstable_by(|a, b| b.cmp(a));
        let count = lineage.active().len() as u32;
        let mut splits = count..settings.max_ranges;
        let mut merges = settings.min_ranges..count;
        due.retain(|&(_, _, fate)| if fate == Fate::Split { splits.next() } else { merges.next() }.is_some());
        due.into_iter().map(|(_, number, fate)| (number, fate)).collect()
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::{Offset, elastic::Parent};

    use super::*;

    const HOT: u64 = 16 << 20;

    /// The number of ranges after each second under a steady load.
    fn counts(lineage: &mut Lineage, settings: Elasticity, keyed: Vec<u64>, seconds: u64) -> Vec<usize> {
        let mut autoscaler = Autoscaler::default();
        let began = Instant::now();
        let rates = Rates { keyed, keyless: vec![] };
        let second = |second| {
            for (number, fate) in autoscaler.decide(lineage, &settings, &rates, began + Duration::from_secs(second)) {
                let other = (fate == Fate::Merge).then(|| lineage.other_half(number).unwrap());
                let parents = [number].into_iter().chain(other).map(|number| Parent { number, end: Offset(1) });
                lineage.succeed(&Vec::from_iter(parents), false, 0);
            }
            lineage.active().len()
        };
        (0..seconds).map(second).collect()
    }

    fn spread(total: u64) -> Vec<u64> {
        vec![total / 64; 64]
    }

    #[test]
    fn the_count_follows_a_lasting_load_up_and_down_and_rests_in_between() {
        let mut lineage = Lineage::new(1);
        let settings = Elasticity::default();
        assert_eq!(counts(&mut lineage, settings, spread(3 * HOT), 10), [1, 1, 1, 2, 2, 2, 2, 4, 4, 4]);
        assert_eq!(counts(&mut lineage, settings, spread(HOT / 2), 100), [4; 100]);
        let cooling = counts(&mut lineage, settings, spread(HOT / 8), 100);
        assert_eq!([cooling[29], cooling[30], cooling[60], cooling[61]], [4, 2, 2, 1]);
    }

    #[test]
    fn one_hot_key_splits_nothing_and_two_are_only_parted() {
        let mut keyed = spread(HOT / 8);
        keyed[5] = 100 * HOT;
        assert_eq!(counts(&mut Lineage::new(1), Elasticity::default(), keyed.clone(), 100), [1; 100]);
        keyed[7] = 100 * HOT;
        assert_eq!(counts(&mut Lineage::new(1), Elasticity::default(), keyed, 200)[20..], [3; 180]);
    }

    #[test]
    fn the_count_stays_between_the_floor_and_the_ceiling_and_still_if_that_is_asked() {
        let mut lineage = Lineage::new(1);
        let mut settings = Elasticity::default();
        settings.min_ranges = 3;
        settings.max_ranges = 5;
        assert_eq!(counts(&mut lineage, settings, spread(100 * HOT), 50).last(), Some(&5));
        assert_eq!(counts(&mut lineage, settings, spread(0), 200).last(), Some(&3));
        settings.hot_bytes_per_second = None;
        assert_eq!(counts(&mut lineage, settings, spread(100 * HOT), 50), [3; 50]);
    }
}
