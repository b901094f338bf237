//! The store and the nodes fail. Each story returns the promise that it found broken, and is run with a planted fault too.

use rangelog_protocol::{ErrorKind, NodeLabel};
use rangelog_runtime::{Sabotage, simulation::ObjectFaults};

use super::*;
use crate::support::{Verdict, catches, kind};

const DOWN: ObjectFaults =
    ObjectFaults { is_down: true, delay: std::time::Duration::ZERO, failures: 0.0, flips: 0.0, fails_deletions: false };

fn is_whole(sim: &mut Simulation, records: u64) -> Verdict {
    match read_with(sim, |reader| reader) {
        Ok(found) if found == Vec::from_iter(0..records) => Ok(()),
        Ok(found) => Err(format!("the reader got {} of {records} records, and no error", found.len())),
        Err(error) => Err(error.to_string()),
    }
}

fn delete(sim: &mut Simulation) {
    sim.ask(|client| async move { client.delete_topic(TOPIC).await }).unwrap();
}

fn is_empty_at_last(sim: &mut Simulation) -> Verdict {
    sim.run_for(SECOND * 5);
    let is_done = |sim: &Simulation| sim.metadata().garbage_count() == 0 && sim.metadata().landmark().is_none();
    sim.run_until("nothing was left to delete", |sim| is_done(sim));
    let left = sim.objects().contents();
    if left.is_empty() { Ok(()) } else { Err(format!("leaked {left:?}")) }
}

#[test]
fn an_upload_that_arrives_damaged_is_made_again() {
    catches(&[(Sabotage::SkipVerifyingUpload, "is damaged")], |sabotage| {
        let (mut sim, _) = setup(3).sabotage(sabotage).start_with_topic(TOPIC, tiered());
        sim.objects().set_faults(ObjectFaults { flips: 0.5, ..ObjectFaults::default() });
        write(&mut sim, 0..100);
        sim.objects().set_faults(ObjectFaults::default());
        run_until_released(&mut sim);
        is_whole(&mut sim, 100)
    });
}

#[test]
fn nodes_that_die_while_they_upload_leak_nothing() {
    catches(&[(Sabotage::ForgetLostUploads, "leaked")], |sabotage| {
        let (mut sim, _) = setup(3).sabotage(sabotage).start_with_topic(TOPIC, tiered());
        sim.objects().set_faults(ObjectFaults { delay: ms(500), ..ObjectFaults::default() });
        write(&mut sim, 0..50);
        sim.run_until("an upload was half done", |sim| {
            sim.objects().contents().iter().any(|it| it.starts_with("parts"))
        });
        crate::support::power_cycle(&mut sim);
        sim.objects().set_faults(ObjectFaults::default());
        sim.run_for(SECOND * 3);
        is_whole(&mut sim, 50)?;
        delete(&mut sim);
        is_empty_at_last(&mut sim)
    });
}

#[test]
fn a_frozen_node_that_finishes_its_upload_after_the_topic_has_gone_leaks_nothing() {
    let (mut sim, topic) = setup(3).start_with_topic(TOPIC, tiered());
    sim.objects().set_faults(ObjectFaults { delay: ms(500), ..ObjectFaults::default() });
    write(&mut sim, 0..20);
    sim.run_until("the upload was half done", |sim| sim.objects().contents().iter().any(|it| it.starts_with("parts")));
    let uploader = sim.label(sim.metadata().uploader_for(&sim.range(&topic, 0).sealed[0]).unwrap());
    sim.freeze(uploader);
    sim.run_until("another node had uploaded it", |sim| sim.range(&topic, 0).sealed.tiered() == 1);
    let client = sim.client_of(&sim.others(&[uploader]), SECOND * 10);
    sim.run(async move { client.delete_topic(TOPIC).await }).unwrap();
    sim.run_for(SECOND * 10);

    sim.thaw(uploader);
    sim.run_for(SECOND * 10);
    assert_eq!(is_empty_at_last(&mut sim), Ok(()));
}

#[test]
fn a_deletion_that_the_store_fails_is_tried_again() {
    catches(&[(Sabotage::IgnoreFailedDeletion, "leaked")], |sabotage| {
        let (mut sim, _) = with_cold_records(setup(1).sabotage(sabotage), 50);
        sim.objects().set_faults(ObjectFaults { fails_deletions: true, ..ObjectFaults::default() });
        delete(&mut sim);
        sim.run_for(SECOND * 10);
        sim.objects().set_faults(ObjectFaults::default());
        is_empty_at_last(&mut sim)
    });
}

#[test]
fn an_object_that_is_missing_cut_short_damaged_or_another_is_an_error_and_never_a_gap() {
    catches(&[(Sabotage::LostObjectIsGap, "no error")], |sabotage| {
        let (mut sim, topic) = with_cold_records(setup(1).sabotage(sabotage), 70);
        let name = object_of(&sim, &topic, 1);
        let good = sim.objects().replace(&name, None).unwrap();
        let other = sim.objects().replace(&object_of(&sim, &topic, 2), None);
        sim.objects().replace(&object_of(&sim, &topic, 2), other.clone());
        let mut flipped = good.to_vec();
        flipped[40_000] ^= 1;
        for bad in [None, Some(good.slice(..50_000)), other, Some(flipped.into())] {
            sim.objects().replace(&name, bad);
            match is_whole(&mut sim, 70) {
                Err(why) if why.contains(&name) => {}
                Err(why) => return Err(why),
                Ok(()) => return Err("the damage went unnoticed".to_owned()),
            }
        }
        sim.objects().replace(&name, Some(good));
        is_whole(&mut sim, 70)
    });
}

#[test]
fn an_outage_delays_cold_reads_and_nothing_else() {
    catches(&[(Sabotage::ReleaseNeededTable, "producer")], |sabotage| {
        let (mut sim, topic) = with_cold_records(setup(3).sabotage(sabotage), 64);
        sim.run_for(SECOND);
        sim.objects().set_faults(DOWN);
        let cold = sim.client_of(&[1, 2, 3], SECOND * 100).reader(TOPIC);
        let cold = sim.spawn(read_all(cold));
        sim.restart(sim.primary(&topic, 0));
        let batch = (64..68).map(record).collect();
        let written = sim.ask(|client| crate::support::send_all(client.producer(TOPIC), batch));
        written.map_err(|error| format!("a producer failed: {error}"))?;
        write(&mut sim, 68..100);
        assert_eq!(
            read_with(&mut sim, |it| it.range(0).start(rangelog_client::Start::Offset(64))),
            Ok((64..100).collect())
        );
        sim.create_topic("another", tiered());
        sim.run_for(SECOND * 60);
        assert!(sim.is_healthy() && !cold.is_finished());

        sim.objects().set_faults(ObjectFaults::default());
        assert!(sim.wait(cold).unwrap().iter().map(number_of).take(64).eq(0..64));
        run_until_released(&mut sim);
        is_whole(&mut sim, 100)
    });
}

#[test]
fn an_object_that_is_lost_before_the_local_copies_go_is_uploaded_again() {
    let (mut sim, topic) = setup(3).start_with_topic(TOPIC, tiered().set("local.retention.bytes", "-2"));
    write(&mut sim, 0..40);
    sim.run_until_tiered().unwrap();
    sim.objects().replace(&object_of(&sim, &topic, 0), None);
    alter(&mut sim, TopicOptions::new().set("local.retention.bytes", "0")).unwrap();
    run_until_released(&mut sim);
    assert_eq!(is_whole(&mut sim, 40), Ok(()));
}

#[test]
fn nodes_that_do_not_share_their_store_tier_nothing_and_strand_nothing() {
    let (mut sim, topic) = with_cold_records(setup(3), 20);
    sim.unshare_objects(3);
    sim.restart(3);
    sim.run_until_healthy();
    let refusal = sim.ask(|client| async move { client.create_topic("another", tiered()).await }).unwrap_err();
    assert!(refusal.message().contains("tier.url"), "{refusal}");

    write(&mut sim, 20..70);
    sim.run_for(SECOND * 5);
    assert_eq!(sim.range(&topic, 0).sealed.tiered(), 1);
    sim.add_node();
    sim.run_until_healthy();
    let mut leave = |node| sim.on(1, |backend| async move { backend.cluster.decommission(NodeLabel(node)).await });
    assert_eq!([kind(leave(2)), kind(leave(3))], [Some(ErrorKind::Conflict), None]);
}

#[test]
fn a_node_that_restarts_with_another_store_uploads_releases_and_deletes_nothing_and_names_the_cause() {
    let (mut sim, topic) = with_cold_records(setup(1), 50);
    sim.unshare_objects(1);
    sim.restart(1);
    sim.run_until_healthy();
    write(&mut sim, 50..100);
    sim.run_for(SECOND * 5);
    assert_eq!(sim.range(&topic, 0).sealed.tiered(), 3);
    let error = read_with(&mut sim, |reader| reader).unwrap_err();
    assert!(error.kind() != ErrorKind::Damaged && error.message().contains("tier.url"), "{error}");

    delete(&mut sim);
    sim.run_for(SECOND * 5);
    assert!(sim.metadata().garbage_count() >= 3);
}

#[test]
fn a_client_can_decommission_a_node_while_the_store_does_not_answer() {
    let (mut sim, _) = with_cold_records(setup(3), 50);
    sim.add_node();
    sim.run_until_healthy();
    sim.objects().set_faults(DOWN);
    sim.ask(|client| async move { client.decommission(3).await }).unwrap();
}
