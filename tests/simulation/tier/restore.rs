//! A new cluster takes back what a lost one had tiered.

use std::collections::BTreeSet;

use rangelog_client::{RestoreOptions, RestoredTopic};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::simulation::ObjectFaults;

use super::{
    readers::{elastic, partitions},
    *,
};
use crate::support::{kind, let_days_pass};

/// A cluster that has nothing of `lost` but its object store.
fn successor(lost: Simulation, nodes: u32) -> Simulation {
    lost.objects().set_faults(ObjectFaults::default());
    setup(nodes).seed(1).objects(lost.objects().clone()).start()
}

fn restore(sim: &mut Simulation, options: RestoreOptions) -> Result<RestoredTopic> {
    sim.ask(|client| async move { client.restore_topic(&client.list_restorable().await?.topics[0], options).await })
}

fn extents(restored: &RestoredTopic) -> Vec<(u32, u64, u64)> {
    restored.ranges.iter().map(|range| (range.range, range.start, range.end)).collect()
}

#[test]
fn a_topic_comes_back_up_to_its_last_upload_and_goes_on_from_there_and_the_original_objects_stay() {
    let (mut lost, _) = with_cold_records(setup(3), 100);
    lost.ask(|client| async move { client.advance_start(TOPIC, 0, 20).await }).unwrap();
    lost.run_until_tiered().unwrap();
    let originals = lost.objects().contents();
    let mut sim = successor(lost, 1);
    // Longer than the topic's retention.
    let_days_pass(&mut sim, 8);
    assert!(restore(&mut sim, RestoreOptions::new()).unwrap_err().message().contains("3 replicas"));

    assert_eq!(extents(&restore(&mut sim, RestoreOptions::new().replicas(1)).unwrap()), [(0, 20, 96)]);
    write(&mut sim, 96..130);
    run_until_released(&mut sim);
    assert_eq!(read(&mut sim), Vec::from_iter(20..130));
    assert_eq!(kind(restore(&mut sim, RestoreOptions::new().replicas(1))), Some(ErrorKind::TopicExists));

    sim.ask(|client| async move { client.delete_topic(TOPIC).await }).unwrap();
    sim.run_until("only the originals were left", |sim| sim.objects().contents() == originals);
}

#[test]
fn a_missing_object_stops_a_restore_unless_its_loss_is_accepted() {
    let (lost, topic) = with_cold_records(setup(1), 50);
    lost.objects().replace(&object_of(&lost, &topic, 1), None);
    let mut sim = successor(lost, 1);
    assert_eq!(kind(restore(&mut sim, RestoreOptions::new())), Some(ErrorKind::Damaged));

    let restored = restore(&mut sim, RestoreOptions::new().accept_loss(true)).unwrap();
    assert_eq!(Vec::from_iter(restored.losses.iter().map(|loss| (loss.start, loss.end))), [(16, Some(32))]);
    assert_eq!(read(&mut sim), Vec::from_iter((0..16).chain(32..48)));
    sim.run_for(SECOND * 2);
    assert_eq!(sim.run_until_tiered(), Ok(()), "the first try's copies are deleted");
}

#[test]
fn a_transaction_that_was_open_at_the_last_upload_is_aborted() {
    let (mut lost, _) = setup(3).start_with_topic(TOPIC, tiered());
    write(&mut lost, 0..8);
    lost.ask(|client| async move {
        let mut producer = client.transactional_producer("billing").open().await?;
        let mut transaction = producer.begin().await?;
        for number in 100..112 {
            transaction.send(TOPIC, record(number)).await?;
            transaction.flush().await?;
        }
        transaction.commit().await
    })
    .unwrap();
    lost.run_until_tiered().unwrap();

    let mut sim = successor(lost, 3);
    assert_eq!(extents(&restore(&mut sim, RestoreOptions::new()).unwrap()), [(0, 0, 16)]);
    write(&mut sim, 8..12);
    sim.run_for(SECOND * 25);
    assert_eq!(read(&mut sim), Vec::from_iter(0..12));
}

#[test]
fn a_transaction_whose_marker_is_not_uploaded_displaces_no_record() {
    let options = tiered().set("cleanup.policy", "compact").set("min.cleanable.dirty.ratio", "0");
    let (mut lost, _) = setup(3).start_with_topic(TOPIC, options);
    write(&mut lost, 0..16);
    lost.ask(|client| async move {
        let mut producer = client.transactional_producer("billing").open().await?;
        let mut transaction = producer.begin().await?;
        for number in 100..116 {
            transaction.send(TOPIC, record(number)).await?;
            transaction.flush().await?;
        }
        transaction.commit().await
    })
    .unwrap();
    lost.run_for(SECOND * 10);
    lost.run_until_tiered().unwrap();

    let mut sim = successor(lost, 3);
    assert_eq!(extents(&restore(&mut sim, RestoreOptions::new()).unwrap()), [(0, 0, 32)]);
    sim.run_for(SECOND * 25);
    assert_eq!(read(&mut sim), Vec::from_iter(6..16));
}

#[test]
fn an_elastic_topic_comes_back_as_it_was_before_a_merge_of_which_one_half_was_not_uploaded() {
    let (mut lost, _) = setup(3).start_with_topic(TOPIC, elastic());
    write(&mut lost, 0..30);
    lost.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    write(&mut lost, 30..100);
    lost.run_until_tiered().unwrap();
    alter(&mut lost, TopicOptions::new().set("remote.log.copy.disable", "true")).unwrap();
    write(&mut lost, 100..110);
    lost.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
    write(&mut lost, 110..120);
    lost.run_until("the manifest was new", |sim| sim.metadata().outdated_manifests().next().is_none());
    let before = partitions(&mut lost);

    let mut sim = successor(lost, 3);
    let restored = restore(&mut sim, RestoreOptions::new()).unwrap();
    assert_eq!(Vec::from_iter(restored.ranges.iter().map(|range| range.range)), [0, 1, 2]);
    let came_back = partitions(&mut sim);
    assert_eq!(came_back.len() as u64, restored.ranges.iter().map(|range| range.end).sum::<u64>());
    assert!(came_back.len() > 60 && came_back.iter().all(|(place, number)| before[place] == *number));

    write(&mut sim, 200..220);
    let after = partitions(&mut sim);
    assert!(after.keys().all(|&(partition, offset)| offset == 0 || after.contains_key(&(partition, offset - 1))));
    assert_eq!(BTreeSet::from_iter(read(&mut sim)), came_back.into_values().chain(200..220).collect());
}
