//! A range that cannot be cleaned says why, holds up no other, and is cleaned once it can be (C6).

use rangelog_client::TopicOptions;
use rangelog_runtime::Sabotage;
use rangelog_tests::{simulation::Simulation, workload::Subject};

use super::{TOPIC, alter, catches, compact, compacted, offsets, put, setup, store_sealed};
use crate::support::{SECOND, path_of, store};

fn is_clean(sim: &Simulation, topic: &Subject, range: u32) -> bool {
    sim.range(topic, range).dirty_segments().next().is_none()
}

fn obstacle(sim: &Simulation, topic: &Subject) -> Option<String> {
    sim.range(topic, 0).cleaning().obstacle.as_deref().map(str::to_owned)
}

#[test]
fn a_range_that_is_damaged_in_every_copy_holds_up_no_other_and_is_cleaned_once_the_damage_is_trimmed() {
    catches(&[(Sabotage::CleanerStopsAtFailure, "was held up")], |sabotage| {
        // The same node cleans the first range and the last.
        let (mut sim, topic) = setup(3).sabotage(sabotage).start_with_topic(TOPIC, TopicOptions::new().ranges(4));
        let twice = |range| ["1", "2"].map(|value| put("key", value.repeat(2000)).range(range));
        store_sealed(&mut sim, &topic, twice(0));
        store_sealed(&mut sim, &topic, [0, 3].into_iter().flat_map(twice));
        let [damaged, sound] = [0, 3].map(|range| sim.range(&topic, range).sealed[0].clone());
        assert_eq!(sim.metadata().writer_for(&damaged), sim.metadata().writer_for(&sound));
        // Other records take its place in the nodes' memory.
        let other = sim.create_topic("other", TopicOptions::new());
        sim.fill(&other, 0, 128).unwrap();
        sim.run_until_tidy()?;
        sim.nodes().for_each(|node| sim.disk(node).flip_bit(&path_of(damaged.segment), 1000));

        alter(&mut sim, compacted());
        if !sim.run_until_or(SECOND * 5, |sim| is_clean(sim, &topic, 3)) {
            return Err("the sound range was held up".to_owned());
        }
        sim.run_until("the range said why", |sim| obstacle(sim, &topic).is_some());
        let refusal = compact(&mut sim).unwrap_err();
        assert!(refusal.contains("range 0") && refusal.contains("damaged"), "{refusal}");

        sim.ask(|client| async move { client.advance_start(TOPIC, 0, 2).await }).unwrap();
        sim.run_until("it was cleaned", |sim| is_clean(sim, &topic, 0) && obstacle(sim, &topic).is_none());
        assert_eq!(offsets(&mut sim), [3, 1]);
        Ok(())
    });
}

#[test]
fn a_range_waits_for_a_node_that_its_copies_need_and_names_it() {
    let (mut sim, topic) = setup(3).start_with_topic(TOPIC, TopicOptions::new());
    let narrow = sim.create_topic("narrow", compacted().replicas(2).set("segment.ms", "1s"));
    store_sealed(&mut sim, &topic, [put("key", "1"), put("key", "2")]);
    // It is the one that would have done the work.
    let down = sim.label(sim.metadata().writer_for(&sim.range(&topic, 0).sealed[0]).unwrap());
    sim.crash(down);
    alter(&mut sim, compacted());
    store(&mut sim, "narrow", [put("key", "1"), put("key", "2")]);

    let refusal = compact(&mut sim).unwrap_err();
    assert!(refusal.contains(&format!("node {down} is down")), "{refusal}");
    assert!(obstacle(&sim, &topic).is_some_and(|why| refusal.contains(&why)));
    sim.run_until("the narrow topic was cleaned", |sim| sim.range(&narrow, 0).cleaning().cleaned_to.0 == 2);
    assert_eq!(offsets(&mut sim), [0, 1]);

    sim.start(down);
    assert!(sim.run_until_or(SECOND * 5, |sim| is_clean(sim, &topic, 0)), "{}", sim.describe());
    assert_eq!(obstacle(&sim, &topic), None);
    assert_eq!(offsets(&mut sim), [1]);
}
