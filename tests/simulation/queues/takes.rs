//! Which take gets which record (R10, R11).

use futures::future::join_all;

use super::*;

/// For each node, three topics whose only copy it holds.
fn topics_by_primary(sim: &mut Simulation) -> [Vec<&'static str>; 3] {
    let mut names = (0..64).map(|number| &*format!("t{number}").leak());
    let mut topics = [vec![], vec![], vec![]];
    while topics.iter().any(|led| led.len() < 3) {
        let name = names.next().expect("primaries are spread");
        let topic = sim.create_topic(name, TopicOptions::new().replicas(1));
        topics[sim.primary(&topic, 0) as usize - 1].push(name);
    }
    topics
}

#[test]
fn a_take_of_a_b_b_c_gets_b1_and_leaves_the_rest_wherever_frontend_coordinator_and_primaries_are() {
    let mut sim = Simulation::with_nodes(3);
    let topics = topics_by_primary(&mut sim);
    for led in &topics {
        produce(&mut sim, led[1], &["B1", "B2"]);
        produce(&mut sim, led[2], &["C1", "C2"]);
    }
    let first = workers(&mut sim, &[topics[0][0]]);
    expect_none(&mut sim, &first, NOW);
    // So that `c` is often read before `a` is found empty, or `b` is read.
    sim.network().set_latency(ms(0)..=ms(12));

    let frontends = [1, 2, 3].map(|node| sim.client_of(&[node], SECOND * 10));
    let mut groups = (0..).map(|number| format!("queue{number}"));
    let stories = Vec::from_iter((0..3_usize.pow(5)).map(|placement| {
        let [frontend, coordinator_at, a, b, c] = [0, 1, 2, 3, 4].map(|digit| placement / 3_usize.pow(digit) % 3);
        let group = groups.find(|group| coordinator(&sim, group) as usize == coordinator_at + 1).unwrap();
        let client = frontends[frontend].clone();
        let a = topics[a][0];
        let b = topics[b][1];
        let c = topics[c][2];
        async move {
            let mut seen = Vec::new();
            for topics in [&[a, b, b, c][..], &[c], &[b], &[a, b, b, c], &[a, b, b, c]] {
                let jobs = client.queue(&group, topics.iter().copied()).take(NOW).await.unwrap();
                seen.push(shown(&jobs));
            }
            seen
        }
    }));
    for (placement, seen) in sim.run(join_all(stories)).into_iter().enumerate() {
        assert_eq!(seen, ["B1", "C1", "B2", "C2", "-"], "placement {placement}");
    }
}

#[test]
fn an_earlier_topic_wins_though_its_coordinator_has_yet_to_hear_of_the_record_and_has_a_later_one_at_hand() {
    let (mut sim, jobs) = queue_of(&["J1", "J2", "J3"]);
    expect(&mut sim, &jobs, NOW, "J1");
    let coordinator = coordinator(&sim, "workers");
    let primary = sim.others(&[coordinator])[0];
    let urgent = topics_by_primary(&mut sim)[primary as usize - 1][0];
    let queue = sim.client_of(&[coordinator], SECOND * 10).queue("workers", [urgent, "jobs"]);
    expect(&mut sim, &queue, NOW, "J2");

    sim.network().delay(primary, coordinator, ms(100));
    let client = sim.client_of(&[primary], SECOND * 10);
    let began = sim.now();
    let send = async move { client.producer(urgent).open().await?.send(record("U1")).await?.await };
    sim.run(send).unwrap();
    let range = sim.metadata().topic(urgent).unwrap().ranges[0];
    let horizon = sim.backend(coordinator).reads.horizons.get(range).unwrap();
    assert_eq!(horizon.commit.0, 0, "after {:?}", sim.now() - began);

    expect(&mut sim, &queue, NOW, "U1");
}

#[test]
fn a_take_of_several_records_is_served_from_one_topic() {
    let mut sim = stage(TopicOptions::new(), &["J1", "J2", "J3"]);
    sim.create_topic("later", TopicOptions::new());
    produce(&mut sim, "later", &["L1"]);
    let queue = workers(&mut sim, &["jobs", "later"]);
    let takes = sim.run(async move {
        let mut takes = Vec::new();
        let mut receipts = Vec::new();
        for _ in 0..4 {
            let taken = queue.ack_and_take(receipts, 2, NOW).await.unwrap();
            assert_eq!(taken.refused, []);
            takes.push(Vec::from_iter(taken.jobs.iter().map(shown)).join(" "));
            receipts = taken.jobs.into_iter().map(|job| job.receipt).collect();
        }
        takes
    });
    assert_eq!(takes, ["J1 J2", "J3", "L1", ""]);
    let described = sim.ask(|client| async move { client.describe_group("workers").await }).unwrap();
    assert_eq!(Vec::from_iter(described.ranges.iter().map(|range| range.lag)), [Some(0), Some(0)]);
}

#[test]
fn one_produce_of_three_records_serves_the_three_oldest_takes() {
    let mut sim = stage(TopicOptions::new(), &[]);
    sim.create_topic("other", TopicOptions::new());
    let waiting = [(1, &["jobs"][..]), (2, &["other", "jobs"]), (3, &["jobs", "other"]), (1, &["jobs"])];
    let waiting = waiting.map(|(node, topics)| {
        let queue = sim.client_of(&[node], SECOND * 10).queue("workers", topics.iter().copied());
        let task = sim.spawn(async move { queue.take(SECOND * 2).await });
        sim.run_for(ms(200));
        task
    });
    produce(&mut sim, "jobs", &["J1", "J2", "J3"]);
    assert_eq!(waiting.map(|task| shown(&sim.wait(task).unwrap())), ["J1", "J2", "J3", "-"]);
}

#[test]
fn an_ordered_queue_feeds_many_workers_from_one_range_and_a_key_to_one_at_a_time() {
    let mut sim = stage(TopicOptions::new(), &["a:1", "a:2", "b:1", "plain", "b:2", "c:1"]);
    let queue = workers(&mut sim, &["jobs"]).ordered(true);
    let [a1, b1, ..] = ["a:1", "b:1", "plain", "c:1"].map(|wanted| expect(&mut sim, &queue, NOW, wanted));
    expect_none(&mut sim, &queue, NOW);

    nack(&mut sim, &a1, Some(SECOND)).unwrap();
    ack(&mut sim, &b1.receipt).unwrap();
    expect(&mut sim, &queue, NOW, "b:2");
    let a1 = expect(&mut sim, &queue, SECOND * 2, "a:1#2");

    sim.crash(coordinator(&sim, "workers"));
    expect_none(&mut sim, &queue, NOW);
    ack(&mut sim, &a1.receipt).unwrap();
    expect(&mut sim, &queue, NOW, "a:2");
}

#[test]
fn a_queue_follows_new_ranges_and_passes_over_what_was_trimmed() {
    let (mut sim, queue) = queue_of(&["J1", "J2", "J3"]);
    let first = expect(&mut sim, &queue, NOW, "J1");
    nack(&mut sim, &first, Some(SECOND)).unwrap();
    sim.ask(|client| async move { client.advance_start("jobs", 0, 2).await }).unwrap();
    sim.run_for(SECOND);
    expect(&mut sim, &queue, NOW, "J3");

    let grown = sim.ask(|client| async move {
        client.alter_topic("jobs", TopicOptions::new().ranges(2)).await?;
        client.producer("jobs").open().await?.send(record("N1").range(1)).await?.await
    });
    grown.unwrap();
    expect(&mut sim, &queue, NOW, "N1");
}

#[test]
fn a_queue_that_was_left_idle_goes_on_where_it_was() {
    let (mut sim, queue) = queue_of(&["J1", "J2"]);
    expect(&mut sim, &queue, NOW, "J1");
    sim.run_for(SECOND * 11);
    expect(&mut sim, &queue, NOW, "J2");
}
