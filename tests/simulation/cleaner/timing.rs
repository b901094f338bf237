//! When records and tombstones go. All of it is by the cluster's clock, and none by their timestamps (C3, C5).

use rangelog_runtime::{Sabotage, simulation::EPOCH_MS};
use rangelog_tests::{simulation::Simulation, workload::Subject};

use super::{TOPIC, alter, catches, compact, compacted, offsets, put, setup, store_sealed, tombstone};
use crate::support::{SECOND, ms, store};

const YEAR_MS: i64 = 365 * 86_400_000;

fn sealed_records(sim: &Simulation, topic: &Subject) -> u64 {
    sim.range(topic, 0).sealed.iter().map(|sealed| sealed.records()).sum()
}

#[test]
fn a_tombstone_outlives_its_keys_records_by_its_time_whatever_its_date_and_then_goes_by_itself() {
    catches(&[(Sabotage::PurgeTombstonesAtOnce, "too soon")], |sabotage| {
        let options = compacted().set("delete.retention.ms", "4s");
        let (mut sim, topic) = setup(3).sabotage(sabotage).start_with_topic(TOPIC, options);
        let dated = [tombstone("past").timestamp(0), tombstone("future").timestamp(EPOCH_MS + 30 * YEAR_MS)];
        store(
            &mut sim,
            TOPIC,
            [put("past", "1"), put("future", "1")].into_iter().chain(dated).chain([put("kept", "1")]),
        );
        // The time for which they have been stored does not count either.
        sim.run_for(SECOND * 5);
        compact(&mut sim)?;

        // Nor does the wall clock of the node that cleans them.
        let cleaner = sim.label(sim.metadata().writer_for(&sim.range(&topic, 0).sealed[0]).unwrap());
        sim.machine(cleaner).jump_clock(YEAR_MS);
        if sim.run_until_or(ms(3800), |sim| sealed_records(sim, &topic) < 3) {
            return Err(format!("tombstones went too soon, and left {:?}", offsets(&mut sim)));
        }
        assert_eq!(offsets(&mut sim), [2, 3, 4]);
        sim.run_for(SECOND);
        assert_eq!(offsets(&mut sim), [4]);
        Ok(())
    });
}

#[test]
fn a_record_is_left_alone_for_the_shortest_lag_even_by_an_operator() {
    let (mut sim, topic) = setup(1).start_with_topic(TOPIC, compacted().set("min.compaction.lag.ms", "6s"));
    store_sealed(&mut sim, &topic, [put("a", "1").timestamp(0), put("a", "2").timestamp(0)]);
    sim.run_for(SECOND * 3);
    store(&mut sim, TOPIC, [put("b", "1"), put("b", "2")]);
    compact(&mut sim).unwrap();

    sim.run_for(SECOND * 2);
    assert_eq!(offsets(&mut sim), [0, 1, 2, 3]);
    sim.run_for(SECOND * 2);
    assert_eq!(offsets(&mut sim), [1, 2, 3]);
    sim.run_for(SECOND * 3);
    assert_eq!(offsets(&mut sim), [1, 3]);
}

#[test]
fn a_range_is_cleaned_once_it_is_dirty_enough_or_the_longest_lag_is_over() {
    let (mut sim, topic) = setup(1).start_with_topic(TOPIC, compacted());
    let values = |count| (0..count).map(|key: u32| put(key.to_string(), "x".repeat(1000)));
    store_sealed(&mut sim, &topic, values(10));
    sim.run_for(SECOND);
    store_sealed(&mut sim, &topic, values(6));
    sim.run_for(SECOND * 3);
    assert_eq!(sealed_records(&sim, &topic), 16, "less than half of it is dirty");
    store_sealed(&mut sim, &topic, values(6));
    sim.run_for(SECOND);
    assert_eq!(sealed_records(&sim, &topic), 10);

    // Nothing but the lag rolls this record's segment.
    alter(&mut sim, compacted().set("max.compaction.lag.ms", "4s"));
    store(&mut sim, TOPIC, values(1));
    sim.run_for(SECOND * 3);
    assert_eq!(offsets(&mut sim).len(), 11);
    sim.run_for(SECOND * 2);
    assert_eq!(offsets(&mut sim).len(), 10);
}

#[test]
fn cleaning_makes_no_record_younger_or_older() {
    catches(&[(Sabotage::ReplacementRenewsAge, "after 12 s")], |sabotage| {
        let options = compacted().set("cleanup.policy", "delete").set("retention.ms", "10s");
        let (mut sim, topic) = setup(1).sabotage(sabotage).start_with_topic(TOPIC, options);
        let began = sim.now();
        store_sealed(&mut sim, &topic, [put("a", "1"), put("b", "1")]);
        sim.run_for(SECOND * 4);
        store_sealed(&mut sim, &topic, [put("a", "2"), put("c", "1"), put("c", "2")]);
        sim.run_for(SECOND * 2);
        alter(&mut sim, compacted().set("cleanup.policy", "compact,delete"));
        compact(&mut sim)?;

        [(9, &[1, 2, 4][..]), (12, &[2, 4]), (16, &[])].into_iter().try_for_each(|(seconds, expected)| {
            sim.run_for(began + SECOND * seconds - sim.now());
            let left = offsets(&mut sim);
            (left == expected).then_some(()).ok_or_else(|| format!("after {seconds} s it has {left:?}"))
        })
    });
}
