//! Age deletes nothing that a queue in use still owes, and what is deleted all the same is counted.

use std::sync::atomic::Ordering::Relaxed;

use rangelog_tests::{simulation::Setup, workload::Subject};

use super::*;
use crate::{
    counters::Counters,
    support::{let_days_pass, rolling},
};

/// A topic `jobs` of 25 records in four segments, and a queue that has finished the first record.
fn stage(options: TopicOptions) -> (Simulation, Subject, Queue) {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(10)).start_with_topic("jobs", options);
    sim.fill(&topic, 0, 200).unwrap();
    let queue = workers(&mut sim, &["jobs"]);
    assert_eq!(work(&mut sim, &queue, 1), (vec![0], 0));
    (sim, topic, queue)
}

fn described(sim: &mut Simulation, queue: &'static str) -> u64 {
    sim.ask(|client| async move { client.describe_group(queue).await }).unwrap().skipped
}

fn alter(sim: &mut Simulation, key: &str, value: &str) {
    let change = TopicOptions::new().set(key, value);
    sim.ask(|client| async move { client.alter_topic("jobs", change).await }).unwrap();
}

#[test]
fn age_deletes_only_what_every_queue_has_finished_also_across_a_restart() {
    let (mut sim, topic, slow) = stage(rolling());
    let quick = sim.client().queue("quick", ["jobs"]);
    assert_eq!(work(&mut sim, &quick, 25).0.len(), 25);
    alter(&mut sim, "retention.ms", "1s");
    sim.run_for(SECOND * 4);
    sim.nodes().for_each(|node| sim.restart(node));
    sim.run_for(SECOND * 6);
    assert_eq!(sim.range(&topic, 0).start.0, 0);

    assert_eq!(work(&mut sim, &slow, 10), (Vec::from_iter(1..11), 0));
    sim.run_until("the first segment had gone", |sim| sim.range(&topic, 0).start.0 > 0);
    assert_eq!(work(&mut sim, &slow, 25), (Vec::from_iter(11..25), 0));
    sim.run_until("all had gone", |sim| sim.range(&topic, 0).start.0 == 25);
    assert_eq!(described(&mut sim, "workers"), 0);
}

#[test]
fn what_a_size_limit_deletes_is_counted_and_told_to_the_next_taker_once() {
    let counters = Counters::default();
    let _recording = metrics::set_default_local_recorder(&counters);
    let (mut sim, topic, queue) = stage(rolling());
    let delayed = take(&mut sim, &queue, NOW).unwrap().unwrap();
    nack(&mut sim, &delayed, Some(SECOND * 600)).unwrap();

    alter(&mut sim, "retention.bytes", "64KiB");
    sim.run_for(SECOND * 3);
    let start = sim.range(&topic, 0).start.0;
    assert!(start > 2, "it starts at {start}");
    assert_eq!(described(&mut sim, "workers"), start - 1);

    sim.crash(coordinator(&sim, "workers"));
    assert_eq!(work(&mut sim, &queue, 25), (Vec::from_iter(start..25), start - 1));
    assert_eq!(described(&mut sim, "workers"), start - 1);
    assert_eq!(counters.named("rangelog_queue_skipped_records_total").load(Relaxed), start - 1);

    let late = sim.client().queue("late", ["jobs"]);
    assert_eq!(work(&mut sim, &late, 1), (vec![start], 0), "a new queue never owed them");
}

#[test]
fn a_queue_that_is_left_for_over_a_week_holds_nothing_back_and_is_told_what_it_lost() {
    let (mut sim, topic, queue) = stage(rolling().set("retention.ms", "1h").set("segment.ms", "1s"));
    let_days_pass(&mut sim, 6);
    assert_eq!(work(&mut sim, &queue, 1), (vec![1], 0));
    let_days_pass(&mut sim, 6);
    assert_eq!(sim.range(&topic, 0).start.0, 0);

    let_days_pass(&mut sim, 2);
    sim.run_until("all had gone", |sim| sim.range(&topic, 0).start.0 == 25);
    assert_eq!(described(&mut sim, "workers"), 23);
    // A take that comes back empty is told. Its handle has no job to put the count on, and keeps it for the next.
    expect_none(&mut sim, &queue, NOW);
    sim.fill(&topic, 0, 16).unwrap();
    let other = workers(&mut sim, &["jobs"]);
    assert_eq!(work(&mut sim, &other, 1), (vec![25], 0));
    assert_eq!(work(&mut sim, &queue, 1), (vec![26], 23));
}

#[test]
fn the_ranges_of_an_elastic_topic_wait_for_a_queue_and_are_counted_when_they_cannot() {
    let mut sim = Setup::nodes(1).tick(ms(10)).start();
    sim.create_topic("jobs", TopicOptions::new().elastic(true));
    produce(&mut sim, "jobs", &["a:1", "a:2", "b:1", "b:2"]);
    let queue = workers(&mut sim, &["jobs"]).ordered(true);
    assert_eq!(work(&mut sim, &queue, 1), (vec![0], 0));
    sim.ask(|client| async move { client.split_range("jobs", 0).await }).unwrap();
    produce(&mut sim, "jobs", &["a:3"]);
    let parent = |sim: &Simulation| sim.metadata().topic("jobs").unwrap().ranges.get(0);

    alter(&mut sim, "retention.ms", "1s");
    sim.run_for(SECOND * 4);
    assert_eq!(work(&mut sim, &queue, 1), (vec![1], 0));

    alter(&mut sim, "retention.bytes", "0");
    sim.run_for(SECOND * 6);
    assert_eq!(sim.metadata().range(parent(&sim).unwrap_or_default()).map_or(4, |range| range.start.0), 4);
    assert_eq!(described(&mut sim, "workers"), 3);
}
