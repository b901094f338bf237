//! Groups that nobody uses: what they cost the others, and when they go.

use futures::future::join_all;
use rangelog_client::{GroupKind, GroupPosition, Place, Record, TopicOptions};
use rangelog_peer::messages::{
    ClassicCommitRequest, ClassicJoinRequest, ClassicPosition, ClassicProtocol, ClassicVerdict as Verdict,
};
use rangelog_protocol::checksum;
use rangelog_tests::simulation::{Release, Setup, Simulation};

use crate::support::{SECOND, group_names, ms, power_cycle, store};

const DAY_MS: i64 = 86_400_000;

/// Three nodes, whose clocks have been seen to agree.
fn stage() -> Simulation {
    // One round of thousands of groups would not fit the simulation's usual journal.
    let mut sim = Setup::nodes(3).tick(ms(10)).configure(|_, it| it.store.journal_bytes = 2 << 20).start();
    sim.run_for(SECOND * 3);
    sim
}

/// Commits offset 0 of the topic's first range for each group, as a Kafka client that is no member.
fn commit(sim: &mut Simulation, topic: &str, groups: impl IntoIterator<Item = impl ToString>) {
    let topic = sim.metadata().topic(topic).unwrap().id.0;
    let positions = vec![ClassicPosition { topic, offset: Some(0), ..Default::default() }];
    let request = ClassicCommitRequest { generation: -1, positions, ..Default::default() };
    let requests = groups.into_iter().map(|group| ClassicCommitRequest { group: group.to_string(), ..request.clone() });
    let requests = Vec::from_iter(requests);
    let delivery = sim.backend(1).delivery.clone();
    let replies = sim.on(1, async move |_| join_all(requests.into_iter().map(|it| delivery.classic_commit(it))).await);
    replies.into_iter().for_each(|reply| assert_eq!(reply.unwrap().verdict(), Verdict::Accepted));
}

fn join(sim: &mut Simulation, group: &str, session_timeout_ms: u32) {
    let request = ClassicJoinRequest {
        group: group.to_owned(),
        fresh_id: "a".to_owned(),
        session_timeout_ms,
        rebalance_timeout_ms: session_timeout_ms,
        protocol_type: "consumer".to_owned(),
        protocols: vec![ClassicProtocol::default()],
        ..Default::default()
    };
    let delivery = sim.backend(1).delivery.clone();
    assert_eq!(sim.on(1, async move |_| delivery.classic_join(request).await).unwrap().verdict(), Verdict::Accepted);
}

/// The groups that are left once days have passed, and the coordinators have looked at theirs.
fn listed_after_days(sim: &mut Simulation, days: i64) -> Vec<String> {
    sim.nodes().for_each(|node| sim.machine(node).skip_time((days * DAY_MS) as u64));
    sim.run_for(SECOND * 3);
    group_names(sim)
}

fn restart_all(sim: &mut Simulation) {
    power_cycle(sim);
    sim.run_for(SECOND * 3);
}

fn kept_for(retention: &str) -> TopicOptions {
    TopicOptions::new().set("retention.ms", retention)
}

#[test]
fn more_idle_groups_than_may_be_in_use_refuse_nobody_and_outlast_a_restart() {
    let mut sim = stage();
    sim.create_topic("orders", TopicOptions::new());
    let neighbours =
        (0..).map(|number| format!("job-{number}")).filter(|name| checksum(name.as_bytes()).is_multiple_of(16));
    let neighbours = Vec::from_iter(neighbours.take(4200));
    commit(&mut sim, "orders", &neighbours[1..]);
    join(&mut sim, &neighbours[0], 600_000);

    restart_all(&mut sim);
    assert_eq!(group_names(&mut sim).len(), neighbours.len());
    let oldest = neighbours[1].clone();
    let described = sim.ask(|client| async move { client.describe_group(&oldest).await }).unwrap();
    assert_eq!(described.ranges[0].committed, Some(0));

    // Without their topic they have no positions, and are soon forgotten.
    sim.ask(|client| async move { client.delete_topic("orders").await }).unwrap();
    sim.run_for(SECOND * 2);
    assert_eq!(listed_after_days(&mut sim, 1), neighbours[..1]);
}

#[test]
fn an_empty_group_goes_once_it_has_been_idle_for_seven_days_and_for_its_topics_retention() {
    let mut sim = stage();
    for (topic, retention) in [("day", "1d"), ("month", "30d"), ("ever", "-1")] {
        sim.create_topic(topic, kept_for(retention));
        commit(&mut sim, topic, [topic]);
    }
    commit(&mut sim, "day", ["joined", "month", "renewed"]);
    join(&mut sim, "joined", 1_800_000);

    assert_eq!(listed_after_days(&mut sim, 6), ["day", "ever", "joined", "month", "renewed"]);
    commit(&mut sim, "day", ["renewed"]);
    restart_all(&mut sim);
    assert_eq!(listed_after_days(&mut sim, 2), ["ever", "joined", "month", "renewed"]);
    assert_eq!(listed_after_days(&mut sim, 23), ["ever", "joined"]);
}

#[test]
fn an_idle_group_stays_for_as_long_as_its_position_leads_to_a_record() {
    let mut sim = stage();
    let quiet = sim.create_topic("quiet", kept_for("5d"));
    commit(&mut sim, "quiet", ["monthly"]);
    assert_eq!(listed_after_days(&mut sim, 6), ["monthly"]);
    sim.produce(&quiet, 0).unwrap();
    assert_eq!(listed_after_days(&mut sim, 2), ["monthly"]);

    sim.ask(|client| async move { client.advance_start("quiet", 0, 1).await }).unwrap();
    assert_eq!(listed_after_days(&mut sim, 1), [""; 0]);
}

#[test]
fn partitions_of_an_elastic_topic_that_nobody_writes_keep_no_group() {
    let mut sim = stage();
    sim.create_topic("clicks", kept_for("5d").elastic(true).set("kafka.partitions", "4"));
    let write = |sim: &mut Simulation| store(sim, "clicks", [Record::new("click").key("the only key")]);
    let positions = Vec::from_iter((0..4).map(|partition| GroupPosition::new(Place::Partition(partition), 0)));
    sim.ask(|client| async move { client.set_group_positions("g", GroupKind::Kafka, "clicks", positions).await })
        .unwrap();
    assert_eq!(listed_after_days(&mut sim, 6), ["g"]);
    write(&mut sim);
    assert_eq!(listed_after_days(&mut sim, 2), ["g"]);

    // The topic lives on, but the group's place in its one written partition is gone.
    write(&mut sim);
    sim.ask(|client| async move { client.advance_start("clicks", 0, 2).await }).unwrap();
    assert_eq!(listed_after_days(&mut sim, 1), [""; 0]);
}

#[test]
fn one_wrong_clock_expires_no_group() {
    let mut sim = stage();
    sim.create_topic("orders", TopicOptions::new());
    commit(&mut sim, "orders", ["billing"]);
    for node in sim.nodes() {
        sim.machine(node).jump_clock(30 * DAY_MS);
        assert_eq!(listed_after_days(&mut sim, 1), ["billing"]);
        sim.machine(node).jump_clock(-30 * DAY_MS);
    }
    assert_eq!(listed_after_days(&mut sim, 8), [""; 0]);
}

#[test]
fn a_group_of_the_old_release_starts_its_idle_time_at_the_upgrade() {
    let mut sim = Setup::nodes(3).release(Release::Old).tick(ms(10)).start();
    sim.create_topic("orders", TopicOptions::new());
    commit(&mut sim, "orders", ["billing"]);
    assert_eq!(listed_after_days(&mut sim, 30), ["billing"]);

    sim.nodes().for_each(|node| sim.install(node, Release::New));
    restart_all(&mut sim);
    assert_eq!(listed_after_days(&mut sim, 1), ["billing"]);
    assert_eq!(listed_after_days(&mut sim, 6), ["billing"]);
    assert_eq!(listed_after_days(&mut sim, 2), [""; 0]);
}
