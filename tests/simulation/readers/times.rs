//! Starting at a time costs the same round trips for any number of ranges.

use std::time::Duration;

use rangelog_client::{GroupKind, GroupReset, Record, ResetTo, TopicOptions};
use rangelog_protocol::Offset;
use rangelog_runtime::simulation::EPOCH_MS;
use rangelog_tests::simulation::Simulation;

use crate::support::{ms, store};

const RANGES: u32 = 200;
const ROUND_TRIP: Duration = Duration::from_millis(100);
const TIME: i64 = EPOCH_MS + 15;

/// Each range has one copy, and as many records of these times as its number modulo four.
fn stage() -> Simulation {
    let mut sim = Simulation::with_nodes(3);
    sim.create_topic("orders", TopicOptions::new().ranges(RANGES).replicas(1));
    let records = (0..RANGES).flat_map(|range| {
        let times = [10, 20, 5].into_iter().take(range as usize % 4);
        times.map(move |time| Record::new("").range(range).timestamp(EPOCH_MS + time))
    });
    store(&mut sim, "orders", records);
    for (from, to) in [(1, 2), (2, 1), (1, 3), (3, 1), (2, 3), (3, 2)] {
        sim.network().delay(from, to, ROUND_TRIP / 2);
    }
    sim
}

fn expected(range: u32) -> u64 {
    u64::from(range % 4).min(1)
}

#[test]
fn a_time_is_found_in_all_ranges_by_one_probe_and_one_search_of_each_node() {
    let mut sim = stage();
    let leader = sim.leader().unwrap();
    let search = |sim: &mut Simulation| {
        sim.on(leader, |backend| async move {
            let topic = backend.topics.get("orders").await?;
            backend.reads.offsets_for_time(&topic, &Vec::from_iter(0..RANGES), TIME).await
        })
    };
    // The first also opens connections.
    assert_eq!(search(&mut sim), Ok((0..RANGES).map(|range| Offset(expected(range))).collect()));
    let began = sim.now();
    search(&mut sim).unwrap();
    // The probe and the search take a round trip each, and refreshing the metadata takes up to two more.
    assert!(sim.now() - began < ROUND_TRIP * 4 + ms(50), "{:?}", sim.now() - began);
}

#[test]
fn a_group_is_reset_to_a_time_in_all_ranges_at_once() {
    let mut sim = stage();
    let client = sim.client_of(&[sim.leader().unwrap()], ROUND_TRIP * 100);
    let reset = |sim: &mut Simulation, to| {
        let client = client.clone();
        let began = sim.now();
        let reset = GroupReset::new("billing", "orders", to).create(GroupKind::Native);
        (sim.run(async move { client.reset_group(reset).await }).unwrap(), sim.now() - began)
    };
    // The first also makes the group, and opens connections.
    reset(&mut sim, ResetTo::Time(0));
    let (_, to_end) = reset(&mut sim, ResetTo::End);
    let (moved, to_time) = reset(&mut sim, ResetTo::Time(TIME));
    assert!(moved.iter().all(|moved| moved.after == expected(moved.range)));
    assert!(to_time < to_end + ROUND_TRIP * 4, "{to_time:?} against {to_end:?}");
}
