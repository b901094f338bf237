//! Partitions whose records were stored at format level 1.

use rangelog_protocol::{Offset, batch::Sequence};
use rangelog_tests::{
    kafka::{Connection, NOT_LEADER},
    simulation::{Release, Setup, Simulation},
};

use super::{OFFSET_OUT_OF_RANGE, TOPIC, batch, errors, fetch, lag, offsets, options, produce, write_natively};
use crate::support::{ms, network, upgrade};

/// Range 0 has 0 to 3. Its lower half then has 4 to 6 of the even partitions, and its upper half has 4 of partition 1.
fn old_topic() -> Simulation {
    let mut sim = Setup::nodes(3).tick(ms(4)).release(Release::Old).start();
    sim.create_topic(TOPIC, options());
    write_natively(&mut sim, &[0, 1, 1, 0], 1);
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    write_natively(&mut sim, &[0, 2, 2, 1], 1);
    sim
}

fn upgrade_and_count(sim: &mut Simulation) {
    upgrade(sim);
    sim.run_until("every segment had had its census", |sim| {
        sim.nodes().map(|node| sim.metadata_of(node)).all(|metadata| {
            let ranges = metadata.topic(TOPIC).unwrap().ranges.ids().map(|range| metadata.range(range).unwrap());
            ranges.into_iter().all(|range| {
                range.active.as_ref().is_none_or(|active| active.partition_bases.is_some())
                    && range.sealed.iter().all(|sealed| sealed.holdings.is_some())
            })
        })
    });
}

#[test]
fn records_keep_their_offsets_through_the_upgrade_and_new_ones_follow_without_gaps() {
    let mut sim = old_topic();
    let all = |sim: &mut Simulation| [0, 1, 2, 3].map(|partition| offsets(sim, 2, partition, 0));
    assert_eq!(all(&mut sim), [vec![0, 3, 4], vec![1, 2, 4], vec![5, 6], vec![]]);
    // Until the upgrade a record goes to its key's partition, so it is acknowledged with an offset only there.
    assert_eq!([0, 2].map(|partition| produce(&mut sim, 1, partition, batch(&[0], 1))), [Some(7), None]);

    upgrade_and_count(&mut sim);
    assert_eq!(all(&mut sim), [vec![0, 3, 4, 7, 8], vec![1, 2, 4], vec![5, 6], vec![]]);
    assert_eq!([2, 2, 3].map(|partition| produce(&mut sim, 1, partition, batch(&[0], 1))), [9, 10, 5].map(Some));
    assert_eq!([offsets(&mut sim, 3, 2, 6), offsets(&mut sim, 3, 3, 1)], [vec![6, 9, 10], vec![5]]);
}

#[test]
fn a_consumer_comes_to_the_end_of_a_partition_that_ends_in_a_gap_and_has_no_lag_there() {
    let mut sim = old_topic();
    upgrade_and_count(&mut sim);
    // Partition 0 has nothing after 4 and goes on at 7. A client that follows the batch is taken there.
    let last = fetch(&mut sim, 1, 0, 4);
    assert_eq!((last.batches[0].end_offset(), last.end), (Offset(7), 7));
    let metadata = sim.metadata();
    let log = |partition| metadata.partition_log(metadata.topic(TOPIC).unwrap().id, partition).unwrap();
    assert_eq!([4, 5].map(|position| log(0).past_last_gap(Offset(position))), [Offset(4), Offset(7)]);
    assert_eq!([2, 3].map(|partition| log(partition).start()), [Offset(5), Offset(5)]);
    let lags = [lag(&mut sim, &[(0, 0)]), lag(&mut sim, &[(0, 4)]), lag(&mut sim, &[(0, 5), (1, 5), (2, 7)])];
    assert_eq!(lags, [8, 6, 0]);
}

#[test]
fn only_a_partition_that_has_lost_records_to_retention_is_told_so() {
    let mut sim = old_topic();
    upgrade_and_count(&mut sim);
    sim.ask(|client| async move { client.advance_start(TOPIC, 0, 4).await }).unwrap();
    sim.run_until_healthy();
    let errors = errors(&mut sim, [(0, 3), (0, 4), (1, 2), (1, 3), (2, 0)]);
    assert_eq!(errors, [OFFSET_OUT_OF_RANGE, 0, OFFSET_OUT_OF_RANGE, 0, 0]);
    assert_eq!(offsets(&mut sim, 1, 2, 0), [5, 6]);
}

#[test]
fn a_gap_that_takes_several_fetches_to_cross_is_crossed_and_so_is_one_in_a_search_by_time() {
    let mut sim = Setup::nodes(1).tick(ms(4)).release(Release::Old).start();
    sim.create_topic(TOPIC, options().set("segment.ms", "1ms"));
    for _ in 0..20 {
        write_natively(&mut sim, &[0], 1);
        sim.run_for(ms(10));
    }
    write_natively(&mut sim, &[1], 1);
    let first = fetch(&mut sim, 1, 1, 0);
    assert_eq!((first.batches.len(), first.end), (0, 21));
    assert_eq!(offsets(&mut sim, 1, 1, 0), [20]);

    let topic = sim.metadata().topic(TOPIC).unwrap().id;
    let found = sim.on(1, |backend| async move { backend.reads.partition_record_since(topic, 1, 0).await });
    assert_eq!(found.unwrap().map(|(offset, _)| offset), Some(Offset(20)));
}

#[test]
fn a_producer_that_may_resume_does_not_pass_its_own_first_batch_while_a_range_cannot_say_whether_that_is_a_retry() {
    let mut sim = Setup::nodes(3).tick(ms(10)).release(Release::Old).start();
    let topic = sim.create_topic(TOPIC, options().ranges(2).replicas(1));
    upgrade_and_count(&mut sim);
    let [own, other] = [0, 1].map(|range| sim.primary(&topic, range));
    let numbered = |first| batch(&[0], 1).renumbered(Sequence { producer: 7, epoch: 0, first });
    let send = |sim: &mut Simulation, mut connection: Connection, first| {
        sim.run(async move {
            connection.produce(TOPIC, &numbered(first)).await.unwrap();
            (connection.produced().await.unwrap(), connection)
        })
    };
    let network = network(&sim);
    let connection = sim.run(async move { Connection::open(&*network, own).await }).unwrap();

    sim.crash(other);
    let (first, connection) = send(&mut sim, connection, 0);
    sim.start(other);
    sim.run_until_healthy();
    let (second, connection) = send(&mut sim, connection, 1);
    let (first_again, connection) = send(&mut sim, connection, 0);
    assert_eq!([first, second, first_again, send(&mut sim, connection, 1).0], [NOT_LEADER, NOT_LEADER, 0, 0]);
}
