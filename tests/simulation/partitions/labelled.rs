//! Partitions whose batches carry their offsets.

use rangelog_client::{Record, Start};
use rangelog_protocol::{Offset, TopicId};
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    actors::read_all,
    kafka::Connection,
    simulation::{Setup, Simulation},
    workload::Subject,
};

use super::{
    OFFSET_OUT_OF_RANGE, PARTITIONS, TOPIC, batch, errors, fetch, key_in, lag, offsets, options, produce, try_produce,
    write_natively,
};
use crate::support::{SECOND, contents, let_days_pass, ms, network, path_of, run_until_sealed, send_all, settle};

fn start(nodes: u32, sabotage: Option<Sabotage>) -> (Simulation, Subject) {
    Setup::nodes(nodes).tick(ms(4)).sabotage(sabotage).start_with_topic(TOPIC, options())
}

fn topic_id(sim: &Simulation) -> TopicId {
    sim.metadata().topic(TOPIC).unwrap().id
}

fn native_count(sim: &mut Simulation) -> usize {
    sim.ask(|client| read_all(client.reader(TOPIC).start(Start::Beginning))).unwrap().len()
}

#[test]
fn offsets_go_on_without_a_gap_through_a_split_a_failover_a_merge_and_the_expiry_of_everything() {
    let (mut sim, topic) = start(3, None);
    let write = |sim: &mut Simulation, expected| {
        write_natively(sim, &[0, 1, 2], 1);
        assert_eq!(produce(sim, 2, 1, batch(&[0, 0], 1)), Some(expected));
    };
    write(&mut sim, 1);
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    write(&mut sim, 4);
    sim.restart(sim.primary(&topic, 2));
    sim.run_until_healthy();
    write(&mut sim, 7);
    sim.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
    write(&mut sim, 10);
    for node in sim.nodes() {
        assert_eq!([0, 1, 3].map(|it| offsets(&mut sim, node, it, 0)), [0..4, 0..12, 0..0].map(Vec::from_iter));
    }
    assert_eq!(fetch(&mut sim, 1, 1, 13).error, OFFSET_OUT_OF_RANGE);
    assert_eq!([lag(&mut sim, &[(1, 5)]), lag(&mut sim, &[(0, 4), (1, 12), (2, 4)])], [4 + 7 + 4, 0]);

    let brief = options().elastic(false).set("retention.ms", "1s");
    sim.ask(|client| async move { client.alter_topic(TOPIC, brief).await }).unwrap();
    sim.run_for(SECOND * 5);
    let_days_pass(&mut sim, 2);
    assert_eq!(native_count(&mut sim), 0);
    assert_eq!(errors(&mut sim, [(1, 11), (1, 12), (3, 0)]), [OFFSET_OUT_OF_RANGE, 0, 0]);
    assert_eq!([1, 3].map(|partition| produce(&mut sim, 1, partition, batch(&[0], 1))), [Some(12), Some(0)]);
}

#[test]
fn a_node_without_a_copy_serves_a_partition_and_so_does_one_whose_copy_is_damaged() {
    let (mut sim, topic) = start(4, None);
    let sent = batch(&[0; 8], 100);
    for partition in [0, 1, 0, 1] {
        produce(&mut sim, 1, partition, sent.clone());
    }
    settle(&mut sim);
    let active = sim.active(&topic, 0);
    let damaged = sim.label(active.replicas[1]);
    let size = contents(&sim, damaged, &path_of(active.segment)).unwrap().len();
    sim.disk(damaged).flip_bit(&path_of(active.segment), size as u64 - 10);
    for node in [damaged].into_iter().chain(sim.others(&sim.labels(&active.replicas))) {
        assert_eq!(offsets(&mut sim, node, 1, 0), Vec::from_iter(0..16));
        let served = fetch(&mut sim, node, 1, 9).batches.remove(0);
        assert_eq!((served.base_offset(), &served.bytes()[16..]), (Offset(8), &sent.bytes()[16..]));
    }
}

#[test]
fn a_fetch_reads_only_what_its_partition_holds() {
    let bytes_read = |sabotage| {
        let (mut sim, _) = start(1, sabotage);
        for _ in 0..4 {
            produce(&mut sim, 1, 0, batch(&[0], 100));
            produce(&mut sim, 1, 1, batch(&[0], 50_000));
        }
        // The first fetch may have to load the index.
        settle(&mut sim);
        fetch(&mut sim, 1, 0, 0);
        let network = network(&sim);
        let mut connection = sim.run(async move { Connection::open(&*network, 1).await }).unwrap();
        // The least of several, since the scrubber reads too.
        let mut least = u64::MAX;
        for _ in 0..3 {
            let before = sim.disk(1).counts().read;
            connection = sim.run(async move {
                assert_eq!(connection.fetch(TOPIC, &[(0, 0)]).await.unwrap().partitions[0].batches.len(), 4);
                connection
            });
            least = least.min(sim.disk(1).counts().read - before);
        }
        least
    };
    assert!((400..1000).contains(&bytes_read(None)));
    assert!(bytes_read(Some(Sabotage::ReadOtherPartitions)) > 150_000);
}

#[test]
fn a_seal_keeps_all_the_parts_of_a_batch_or_none() {
    let stored = |sabotage| {
        let (mut sim, topic) = Setup::nodes(1).tick(ms(1)).sabotage(sabotage).start_with_topic(TOPIC, options());
        write_natively(&mut sim, &[0, 1], 1);
        let segment = sim.active(&topic, 0).segment;
        // It is larger than a round of the simulated journal, so its parts reach the disk one after another.
        let records = Vec::from_iter((0..PARTITIONS).map(|it| Record::new(vec![0; 40_000]).key(key_in(it))));
        let client = sim.client_of(&[1], ms(500));
        let producing = sim.spawn(send_all(client.producer(TOPIC).batch_bytes(1 << 20), records));
        sim.run_until("a part was synced", |sim| sim.backend(1).reads.stored_bytes(segment) > 40_000);
        sim.power_cut(1);
        assert!(sim.wait(producing).is_err());
        sim.start(1);
        run_until_sealed(&mut sim, segment);
        sim.run_until_healthy();
        (native_count(&mut sim), produce(&mut sim, 1, 0, batch(&[0], 1)))
    };
    assert_eq!(stored(None), (2, Some(1)));
    assert!((3..6).contains(&stored(Some(Sabotage::SealTornBatch)).0));
}

#[test]
fn a_search_by_time_finds_the_partitions_own_record() {
    let (mut sim, _) = start(3, None);
    produce(&mut sim, 1, 0, batch(&[10, 30], 1));
    produce(&mut sim, 1, 1, batch(&[20, 90], 1));
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    produce(&mut sim, 1, 2, batch(&[40], 1));
    produce(&mut sim, 1, 0, batch(&[25, 50, 50], 1));
    let topic = topic_id(&sim);
    let found = sim.on(2, |backend| async move {
        let mut found = Vec::new();
        for (partition, time) in [(0, 11), (0, 31), (0, 51), (3, 0)] {
            found.push(backend.reads.partition_record_since(topic, partition, time).await.unwrap());
        }
        found.push(backend.reads.newest_partition_record(topic, 0).await.unwrap());
        found
    });
    assert_eq!(found, [Some((Offset(1), 30)), Some((Offset(3), 50)), None, None, Some((Offset(3), 50))]);
}

#[test]
fn trimming_a_range_moves_its_partitions_starts_and_deleting_from_partitions_moves_the_ranges() {
    let (mut sim, _) = start(3, None);
    for partition in [0, 1, 0, 2, 1] {
        produce(&mut sim, 1, partition, batch(&[0, 0], 1));
    }
    sim.ask(|client| async move { client.advance_start(TOPIC, 0, 3).await }).unwrap();
    assert_eq!(errors(&mut sim, [(0, 1), (1, 0), (2, 0)]), [OFFSET_OUT_OF_RANGE, OFFSET_OUT_OF_RANGE, 0]);
    assert_eq!([offsets(&mut sim, 2, 0, 2), offsets(&mut sim, 2, 1, 1)], [vec![2, 3], vec![1, 2, 3]]);

    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    produce(&mut sim, 1, 1, batch(&[0, 0], 1));
    let topic = topic_id(&sim);
    let mut delete = |starts: &[(u32, u64)]| {
        let starts = starts.iter().map(|&(partition, start)| (partition, Offset(start))).collect();
        sim.on(3, |backend| async move {
            backend.reads.advance_partition_starts(topic, &starts).await.unwrap();
            backend.reads.trim_to_partition_starts(topic).await.unwrap();
        });
        native_count(&mut sim)
    };
    // Partition 0's records hold back those behind them, and then partition 2's do.
    assert_eq!([delete(&[(1, 5)]), delete(&[(0, 4), (2, 1)]), delete(&[(2, 2)])], [8, 5, 1]);
    assert_eq!(errors(&mut sim, [(1, 4), (1, 5), (3, 0)]), [OFFSET_OUT_OF_RANGE, 0, 0]);
}

#[test]
fn a_partition_that_has_been_split_refuses_produces_and_slowly_fetches_and_works_again_after_its_merge() {
    const POLICY_VIOLATION: i16 = 44;
    let mut sim = Setup::nodes(1).tick(ms(4)).start();
    sim.create_topic(TOPIC, options().set("kafka.partitions", "1").set("split.within_partitions", "true"));
    assert_eq!(produce(&mut sim, 1, 0, batch(&[0; 4], 1)), Some(0));
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
    assert_eq!(try_produce(&mut sim, 1, 0, batch(&[0], 1)).error, POLICY_VIOLATION);
    write_natively(&mut sim, &[0, 1, 2, 3], 1);
    sim.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
    let after = produce(&mut sim, 1, 0, batch(&[0], 1)).unwrap();

    assert_eq!(fetch(&mut sim, 1, 0, 0).batches.len(), 1);
    let began = sim.now();
    assert_eq!(fetch(&mut sim, 1, 0, 4).error, POLICY_VIOLATION);
    assert!(sim.now() - began >= ms(500));
    assert_eq!((offsets(&mut sim, 1, 0, after), native_count(&mut sim)), (vec![after], 9));
}
