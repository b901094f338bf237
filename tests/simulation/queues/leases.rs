//! What becomes of a record that has been taken.

use rangelog_client::{GroupReset, ResetTo};

use super::*;
use crate::support::power_cycle;

#[test]
fn a_record_comes_again_when_its_lease_runs_out_and_not_while_it_is_extended() {
    let mut sim = stage(TopicOptions::new(), &["J1"]);
    let queue = workers(&mut sim, &["jobs"]).lease(ms(300));
    let first = expect(&mut sim, &queue, NOW, "J1");
    let receipt = first.receipt.clone();
    sim.ask(|client| async move { client.extend(&receipt, SECOND).await }).unwrap();
    expect_none(&mut sim, &queue, ms(900));

    let second = expect(&mut sim, &queue, ms(400), "J1#2");
    assert_eq!(kind(ack(&mut sim, &first.receipt)), Some(ErrorKind::LeaseExpired));
    ack(&mut sim, &second.receipt).unwrap();
    expect_none(&mut sim, &queue, SECOND);
}

#[test]
fn after_its_last_attempt_a_record_is_in_the_dead_letter_topic_with_its_origin_and_its_key_goes_on() {
    let mut sim = stage(TopicOptions::new().set("queue.max_attempts", "2"), &["k:1", "k:2"]);
    let queue = workers(&mut sim, &["jobs"]).ordered(true).lease(ms(300));
    let first = expect(&mut sim, &queue, NOW, "k:1");
    nack(&mut sim, &first, None).unwrap();
    expect(&mut sim, &queue, SECOND, "k:1#2");
    expect(&mut sim, &queue, SECOND, "k:2");

    let dead = sim.client().queue("post-mortem", ["jobs.dead-letter"]);
    let letter = expect(&mut sim, &dead, NOW, "k:1").record;
    let header = |it: &rangelog_client::Header| format!("{}={}", it.name, it.value.as_ref().unwrap().escape_ascii());
    let timestamp = format!("rangelog.timestamp={}", first.record.timestamp);
    let origin = ["rangelog.queue=workers", "rangelog.topic=jobs", "rangelog.range=0", "rangelog.offset=0"];
    let expected = [&origin[..], &[&timestamp, "rangelog.attempts=2"]].concat();
    assert_eq!(Vec::from_iter(letter.headers.iter().map(header)), expected);
    assert_eq!(letter.key, first.record.key);
}

#[test]
fn a_record_whose_dead_letter_is_refused_is_kept_until_it_fits() {
    let mut sim = stage(TopicOptions::new().set("queue.max_attempts", "1"), &["J1", "J2"]);
    sim.create_topic("jobs.dead-letter", TopicOptions::new().set("max.message.bytes", "128"));
    let queue = workers(&mut sim, &["jobs"]);
    let dead = sim.client().queue("post-mortem", ["jobs.dead-letter"]);
    let first = expect(&mut sim, &queue, NOW, "J1");
    nack(&mut sim, &first, None).unwrap();
    expect_none(&mut sim, &dead, SECOND);
    expect(&mut sim, &queue, NOW, "J2");

    let roomy = TopicOptions::new().set("max.message.bytes", "1MiB");
    sim.ask(|client| async move { client.alter_topic("jobs.dead-letter", roomy).await }).unwrap();
    expect(&mut sim, &dead, SECOND * 3, "J1");
}

#[test]
fn after_a_power_cut_of_every_node_acknowledged_records_stay_so_and_the_rest_come_again() {
    let mut sim = stage(TopicOptions::new(), &["J1", "J2", "J3", "J4", "J5"]);
    let queue = workers(&mut sim, &["jobs"]).lease(SECOND * 3);
    let [_, second, third, fourth] = ["J1", "J2", "J3", "J4"].map(|wanted| expect(&mut sim, &queue, NOW, wanted));
    ack(&mut sim, &second.receipt).unwrap();
    nack(&mut sim, &third, Some(SECOND * 3600)).unwrap();

    power_cycle(&mut sim);

    ack(&mut sim, &fourth.receipt).unwrap();
    expect(&mut sim, &queue.clone().lease(SECOND * 60), NOW, "J5");
    expect(&mut sim, &queue, SECOND * 4, "J1#2");
    expect_none(&mut sim, &queue, SECOND);
}

#[test]
fn a_coordinator_that_is_cut_off_hands_out_nothing_that_its_successor_has_seen_acknowledged() {
    let (mut sim, queue) = queue_of(&["J1", "J2"]);
    expect(&mut sim, &queue, NOW, "J1");
    let deposed = coordinator(&sim, "workers");
    sim.freeze(deposed);
    sim.isolate(deposed);
    let second = expect(&mut sim, &queue, NOW, "J2");
    ack(&mut sim, &second.receipt).unwrap();

    sim.thaw(deposed);
    let stale = sim.client_of(&[deposed], SECOND).queue("workers", ["jobs"]);
    assert!(take(&mut sim, &stale, NOW).unwrap_err().kind().is_transient());
}

#[test]
fn a_waiting_take_outlasts_its_coordinator() {
    let (mut sim, queue) = queue_of(&[]);
    expect_none(&mut sim, &queue, NOW);
    let coordinator = coordinator(&sim, "workers");
    let queue = sim.client_of(&sim.others(&[coordinator])[..1], SECOND * 30).queue("workers", ["jobs"]);
    let waiting = sim.spawn(async move { queue.take(SECOND * 15).await });
    sim.run_for(ms(100));

    sim.crash(coordinator);
    produce(&mut sim, "jobs", &["J1"]);
    assert_eq!(shown(&sim.wait(waiting).unwrap()), "J1");
}

#[test]
fn a_reset_is_refused_while_a_lease_runs_and_then_serves_from_the_new_position() {
    let mut sim = stage(TopicOptions::new(), &["J1", "J2", "J3"]);
    let queue = workers(&mut sim, &["jobs"]).lease(SECOND);
    let [_, second, third] = ["J1", "J2", "J3"].map(|wanted| expect(&mut sim, &queue, NOW, wanted));
    ack(&mut sim, &second.receipt).unwrap();

    let reset = |sim: &mut Simulation| {
        let reset = GroupReset::new("workers", "jobs", ResetTo::Offset(1));
        sim.ask(|client| async move { client.reset_group(reset).await })
    };
    assert_eq!(kind(reset(&mut sim)), Some(ErrorKind::Conflict));
    sim.run_for(SECOND);
    reset(&mut sim).unwrap();
    assert_eq!(kind(ack(&mut sim, &third.receipt)), Some(ErrorKind::LeaseExpired));
    sim.crash(coordinator(&sim, "workers"));
    expect(&mut sim, &queue, NOW, "J2");
    expect(&mut sim, &queue, NOW, "J3");
}
