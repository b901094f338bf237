//! The checker is shown to work: each story passes as the product is, and fails once its safeguard is left out.

use rangelog_runtime::Sabotage;
use rangelog_tests::{
    checker::Anomaly,
    history::Action,
    simulation::{CLIENTS, Setup, Simulation},
    workload::Subject,
};

use crate::support::{Cast, SECOND, cast, contents, ms, run_until_sealed};

#[track_caller]
fn catches(sabotage: Sabotage, anomaly: Anomaly, story: impl Fn(&mut Simulation, &Subject, Cast)) {
    let verdict = |sabotage| {
        let (mut sim, topic, cast) = cast(Setup::nodes(3).sabotage(sabotage));
        story(&mut sim, &topic, cast);
        sim.set_tick(ms(10));
        sim.audit(&topic)
    };
    assert_eq!(verdict(None), Ok(()), "with the safeguard");
    let violations = verdict(Some(sabotage)).expect_err("the sabotage went unnoticed");
    assert!(violations.anomalies().contains(&anomaly), "{violations}");
}

/// Leaves a record on the primary's disk alone, and returns with the primary down and its client cut off from it.
fn strand_a_record(sim: &mut Simulation, topic: &Subject, Cast { range, primary, .. }: Cast) {
    sim.produce(topic, range).unwrap();
    let patient = sim.writer(topic, primary, SECOND * 60);
    sim.isolate(primary);
    sim.spawn_send(patient, range);
    sim.run_for(ms(30));
    sim.sever(CLIENTS, primary);
    sim.crash(primary);
    for other in sim.others(&[primary]) {
        sim.network().reset(primary, other);
        sim.network().mend(primary, other);
        sim.network().mend(other, primary);
    }
}

/// Has a record acknowledged that the leader's replica does not get.
fn write_past_the_leader(sim: &mut Simulation, topic: &Subject, Cast { range, primary, leader, .. }: Cast) {
    sim.network().cut(primary, leader);
    let witness = sim.witness(topic, &[primary]);
    sim.wait(sim.spawn_produce(witness, range, 1, 4096)).unwrap();
    sim.isolate(primary);
    sim.network().reset(primary, leader);
}

#[test]
fn acknowledging_before_the_sync_loses_a_record_to_a_power_cut() {
    catches(Sabotage::AcknowledgeBeforeSync, Anomaly::Lost, |sim, topic, Cast { range, primary, .. }| {
        let impatient = sim.writer(topic, primary, ms(100));
        sim.nodes().for_each(|node| sim.disk(node).stall(SECOND));
        _ = sim.wait(sim.spawn_send(impatient, range));
        sim.nodes().for_each(|node| sim.power_cut(node));
        sim.nodes().for_each(|node| sim.start(node));
    });
}

#[test]
fn sealing_without_the_copy_leaves_the_tail_on_one_disk() {
    catches(Sabotage::SkipCopy, Anomaly::Stalled, |sim, topic, cast| {
        let segment = sim.active(topic, cast.range).segment;
        strand_a_record(sim, topic, cast);
        sim.freeze(cast.leader);
        sim.start(cast.primary);
        sim.run_for(ms(100));
        sim.thaw(cast.leader);
        run_until_sealed(sim, segment);
        assert_eq!(sim.active(topic, cast.range).segment.base.0, 2, "the seal keeps the stranded record");
        sim.wipe(cast.primary);
    });
}

#[test]
fn forgetting_a_fence_on_an_empty_replica_lets_a_deposed_primary_commit() {
    catches(Sabotage::NoFenceOnEmptyReplica, Anomaly::Lost, |sim, topic, Cast { range, primary, leader, follower }| {
        let segment = sim.active(topic, range).segment;
        let impatient = sim.writer(topic, primary, ms(100));
        sim.freeze(primary);
        sim.sever(primary, leader);
        sim.network().delay(leader, follower, ms(20));
        run_until_sealed(sim, segment);
        sim.sever(leader, follower);
        assert!(!sim.metadata_of(follower).is_closed(segment), "only its fence can stop the follower");

        sim.thaw(primary);
        _ = sim.wait(sim.spawn_send(impatient, range));
        sim.heal();
    });
}

#[test]
fn a_wiped_node_that_answers_as_its_old_self_seals_a_record_away() {
    catches(Sabotage::WipedNodeKeepsIdentity, Anomaly::Lost, |sim, topic, cast| {
        write_past_the_leader(sim, topic, cast);
        sim.wipe(cast.follower);
        sim.start(cast.follower);
        sim.restart(cast.leader);
        sim.set_tick(ms(10));
        sim.run_for(SECOND * 6);
        sim.heal();
    });
}

#[test]
fn counting_a_cut_tail_as_sound_seals_a_record_away() {
    catches(Sabotage::CutTailCountsAsSound, Anomaly::Lost, |sim, topic, cast| {
        let before = contents(sim, cast.follower, "journal").unwrap();
        write_past_the_leader(sim, topic, cast);
        sim.crash(cast.follower);
        let after = contents(sim, cast.follower, "journal").unwrap();
        let round = (0..after.len()).find(|at| before[*at] != after[*at]).unwrap();
        sim.disk(cast.follower).flip_bit("journal", round as u64 + 2048);

        sim.start(cast.follower);
        sim.set_tick(ms(10));
        sim.run_for(SECOND * 6);
        sim.heal();
    });
}

#[test]
fn serving_dead_bytes_shows_two_records_at_one_offset() {
    catches(Sabotage::ServeDeadBytes, Anomaly::Changed, |sim, topic, cast| {
        strand_a_record(sim, topic, cast);
        assert_eq!(sim.produce_through(&[cast.leader], topic, cast.range), Ok(1));
        sim.start(cast.primary);
        sim.run_until_healthy();
        sim.heal();
    });
}

#[test]
fn dropping_the_producer_table_stores_a_retry_twice() {
    catches(Sabotage::DropProducerTable, Anomaly::Duplicated, |sim, topic, Cast { range, primary, leader, .. }| {
        let writer = sim.writer(topic, primary, SECOND * 10);
        sim.network().cut(primary, CLIENTS);
        let produce = sim.spawn_send(writer, range);
        sim.run_for(ms(50));
        assert_eq!(sim.read_through(&[leader], topic, range), Ok(1), "it is stored, and the answer is lost");

        sim.network().reset(primary, CLIENTS);
        sim.restart(primary);
        sim.heal();
        sim.wait(produce).unwrap();
    });
}

#[test]
fn a_producer_table_past_the_sealed_end_acknowledges_a_dead_batch() {
    catches(Sabotage::ProducerTablePastSealedEnd, Anomaly::Lost, |sim, topic, cast| {
        let segment = sim.active(topic, cast.range).segment;
        strand_a_record(sim, topic, cast);
        run_until_sealed(sim, segment);
        sim.set_tick(ms(4));
        sim.start(cast.primary);
        sim.run_until_healthy();
        while let other = sim.primary(topic, cast.range)
            && other != cast.primary
        {
            sim.terminate(other);
            sim.run_until("it had handed over", |sim| !sim.is_up(other));
            sim.start(other);
            sim.run_until_healthy();
        }
        // The dead batch's producer gets through to the one node that still has its bytes.
        sim.heal();
        sim.run_for(SECOND * 4);
    });
}

#[test]
fn an_unconfirmed_probe_lets_a_deposed_primary_say_where_the_log_ends() {
    catches(Sabotage::UnconfirmedProbe, Anomaly::Stale, |sim, topic, Cast { range, primary, leader, .. }| {
        let segment = sim.active(topic, range).segment;
        sim.isolate(primary);
        run_until_sealed(sim, segment);
        sim.produce_through(&[leader], topic, range).unwrap();

        let history = topic.history.clone();
        let began = topic.history.now();
        let known = sim.metadata_of(primary).topic(&topic.topic).unwrap().clone();
        if let [Ok(end)] =
            sim.on(primary, |backend| async move { backend.reads.end_offsets(&known, &[range]).await })[..]
        {
            history.note(range, began, Action::End(end.0));
        }
        sim.heal();
    });
}
