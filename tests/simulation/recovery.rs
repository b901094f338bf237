//! Faults beyond the budget: a range stops and says why, until an operator accepts the loss by name.

use rangelog_client::{Recovery, RecoveryReport, TopicOptions};
use rangelog_tests::{
    actors::read_all,
    checker::check,
    simulation::{Setup, Simulation},
    workload::Subject,
};

use crate::support::{Cast, SECOND, cast, ms, path_of, settle};

fn cluster(nodes: u32) -> Setup {
    Setup::nodes(nodes).tick(ms(8))
}

fn recover(sim: &mut Simulation, through: u32, recovery: Recovery) -> RecoveryReport {
    let client = sim.client_of(&[through], SECOND * 30);
    sim.run(async move { client.recover(recovery).await }).unwrap()
}

/// The offsets of all that a range still has. The checker is not asked, since an accepted loss leaves a gap.
fn offsets(sim: &mut Simulation, range: u32) -> Vec<u64> {
    sim.ask(|client| read_all(client.reader("orders").range(range))).unwrap().iter().map(|it| it.offset).collect()
}

/// Waits until a range is given up, and returns what a reader is then told. No client has been told anything wrong.
fn refusal(sim: &mut Simulation, topic: &Subject, range: u32) -> String {
    sim.run_until("the range was given up", |sim| sim.active(topic, range).stuck.is_some());
    let error = sim.read(topic, range).unwrap_err();
    check(&topic.history).unwrap();
    error.message().to_owned()
}

#[test]
fn a_range_whose_only_copy_is_wiped_says_why_and_goes_on_once_the_loss_is_accepted() {
    let (mut sim, topic) = cluster(3).start_with_topic("orders", TopicOptions::new().replicas(1));
    sim.produce(&topic, 0).unwrap();
    let primary = sim.primary(&topic, 0);
    sim.wipe(primary);
    sim.start(primary);

    let why = refusal(&mut sim, &topic, 0);
    assert!(why.contains("is gone, with its disk") && why.contains("cluster recover"), "{why}");
    let writer = sim.writer(&topic, primary, SECOND * 3);
    let error = sim.wait(sim.spawn_send(writer, 0)).unwrap_err();
    assert!(error.message().contains("cluster recover"), "{error}");

    let report = recover(&mut sim, primary, Recovery::new());
    assert!(!report.applied && report.losses.len() == 1, "{report:?}");
    recover(&mut sim, primary, Recovery::new().range("orders", 0).accept_loss(true));
    assert!(sim.produce(&topic, 0).unwrap() > 0, "the lost record's offset is not used again");
}

#[test]
fn a_record_whose_two_copies_are_both_lost_is_not_sealed_away_by_the_third() {
    let (mut sim, topic, Cast { range, primary, leader, follower }) = cast(cluster(3));
    sim.network().cut(primary, leader);
    sim.produce_through(&[primary], &topic, range).unwrap();
    sim.network().reset(primary, leader);
    for node in [primary, follower] {
        sim.crash(node);
        sim.disk(node).lose_file("journal");
        sim.start(node);
    }
    sim.heal();

    let why = refusal(&mut sim, &topic, range);
    assert!(why.contains("needs 2 of its 3 copies") && why.contains("damaged"), "{why}");
}

#[test]
fn a_node_that_kept_its_identity_but_lost_its_whole_store_does_not_vouch_for_an_empty_copy() {
    let (mut sim, topic) = cluster(1).start_with_topic("orders", TopicOptions::new());
    sim.produce(&topic, 0).unwrap();
    sim.crash(1);
    let disk = sim.disk(1).clone();
    let kept = disk.files().into_iter().filter(|(path, _)| path == "identity" || path.starts_with("raft/"));
    let kept: Vec<_> = kept.map(|(path, _)| (disk.inspect().read_whole(&path).unwrap().unwrap(), path)).collect();
    disk.wipe();
    disk.inspect().create_dir("raft").unwrap();
    kept.iter().for_each(|(bytes, path)| disk.inspect().replace(path, bytes).unwrap());

    sim.start(1);
    sim.run_until("it was ready", |sim| sim.is_ready(1));
    assert!(refusal(&mut sim, &topic, 0).contains("damaged"));
}

#[test]
fn accepting_the_loss_of_a_damaged_copy_keeps_the_records_before_the_damage() {
    let (mut sim, topic) = cluster(1).start_with_topic("orders", TopicOptions::new());
    sim.fill(&topic, 0, 80).unwrap();
    settle(&mut sim);
    sim.disk(1).flip_bit(&path_of(sim.active(&topic, 0).segment), 30_000);
    refusal(&mut sim, &topic, 0);

    recover(&mut sim, 1, Recovery::new().range("orders", 0).accept_loss(true));
    let next = sim.produce(&topic, 0).unwrap();
    assert!(next >= 10, "offset {next} was used before");
    assert_eq!(offsets(&mut sim, 0), [0, 1, 2, next]);
    sim.run_until_healthy();
}

#[test]
fn two_survivors_of_five_keep_all_that_either_holds_and_turn_the_lost_nodes_away() {
    let (mut sim, topic) = cluster(5).start_with_topic("orders", TopicOptions::new().replicas(5));
    let primary = sim.primary(&topic, 0);
    let ahead = sim.others(&[primary])[0];
    let behind = sim.others(&[primary])[1];
    sim.produce(&topic, 0).unwrap();
    sim.network().cut(primary, behind);
    sim.produce_through(&[primary], &topic, 0).unwrap();
    sim.run_for(ms(100));
    let lost = sim.others(&[ahead, behind]);
    lost.iter().for_each(|node| sim.power_cut(*node));
    sim.network().reset(primary, behind);
    sim.heal();
    sim.run_until("the survivors had stopped", |sim| !sim.is_ready(ahead) && !sim.is_ready(behind));

    let named = lost.iter().copied().fold(Recovery::new(), Recovery::lost_node);
    let report = recover(&mut sim, behind, named.accept_loss(true));
    assert!(report.majority_lost && report.losses.iter().any(|loss| loss.topic == "orders"), "{report:?}");
    let next = sim.produce_through(&[ahead, behind], &topic, 0).unwrap();

    lost.iter().for_each(|node| sim.start(*node));
    sim.run_until("the lost nodes were turned away", |sim| lost.iter().all(|node| !sim.is_up(*node)));
    for &node in &lost {
        sim.wipe(node);
        sim.start(node);
    }
    sim.run_until_healthy();
    assert_eq!(offsets(&mut sim, 0), [0, 1, next]);
}
