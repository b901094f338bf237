//! What Kafka's producers are told when a batch is stored only in part, after a long silence, and as their node stops.

use std::io;

use futures::future::try_join;
use rangelog_client::{Start, StoredRecord, TopicOptions};
use rangelog_protocol::batch::{Batch, Record, Sequence};
use rangelog_tests::{
    actors::read_all,
    kafka::{Connection, NOT_LEADER},
    simulation::{Host, Release, Setup, Simulation},
};
use tokio::time::{sleep, timeout};

use crate::support::{SECOND, key_in_half, ms, network, upgrade};

const TOPIC: &str = "clicks";

fn partitioned() -> TopicOptions {
    TopicOptions::new().set("retention.ms", "-1")
}

fn elastic() -> TopicOptions {
    partitioned().elastic(true).ranges(2).set("split.bytes_per_second", "-1")
}

/// A producer's batch with this number. It has a record for each of `halves` of the keys, whose value is the number.
fn batch(number: i32, first: Option<i32>, halves: &[u32]) -> Batch {
    let value = Some(number.to_string().into());
    let record =
        |&half: &u32| Record { key: Some(key_in_half(half).into()), value: value.clone(), ..Record::default() };
    Batch::of(&Vec::from_iter(halves.iter().map(record)), first.map(|first| Sequence { producer: 7, epoch: 0, first }))
}

async fn exchange(connection: &mut Connection, batch: &Batch) -> io::Result<i16> {
    connection.produce(TOPIC, batch).await?;
    connection.produced().await
}

/// Sends a batch over a new connection, and gives the error code.
fn send(sim: &mut Simulation, node: Host, batch: Batch) -> i16 {
    let network = network(sim);
    sim.run(async move { exchange(&mut Connection::open(&*network, node).await?, &batch).await }).unwrap()
}

/// The stored values, sorted.
fn stored(sim: &mut Simulation) -> Vec<i32> {
    let records = sim.ask(|client| read_all(client.reader(TOPIC).start(Start::Beginning))).unwrap();
    let number = |record: StoredRecord| str::from_utf8(&record.value.unwrap()).unwrap().parse().unwrap();
    let mut values = Vec::from_iter(records.into_iter().map(number));
    values.sort_unstable();
    values
}

#[test]
fn a_batch_that_was_divided_and_is_stored_in_part_holds_back_the_next_on_every_node_and_through_the_upgrade() {
    for upgrades in [false, true] {
        let mut sim = Setup::nodes(3).tick(ms(10)).release(Release::Old).start();
        let topic = sim.create_topic(TOPIC, elastic().replicas(1));
        let [lower, upper] = [0, 1].map(|range| sim.primary(&topic, range));
        assert_eq!(send(&mut sim, upper, batch(0, Some(0), &[0, 1])), 0);
        let torn = || batch(1, Some(2), &[0, 1]);
        let next = || batch(2, Some(4), &[0]);

        sim.crash(upper);
        // The lower half knows nothing of the record that the upper one has, so not even this can be proven.
        assert_eq!(send(&mut sim, lower, torn()), NOT_LEADER);
        sim.start(upper);
        sim.run_until_healthy();
        // A connection that has seen the first batch stored needs no proof, and so gets half of the second stored.
        let network = network(&sim);
        let mut connection = sim.run(async move {
            let mut connection = Connection::open(&*network, lower).await.unwrap();
            assert_eq!(exchange(&mut connection, &batch(0, Some(0), &[0, 1])).await.unwrap(), 0);
            connection
        });
        sim.crash(upper);
        assert_ne!(sim.run(async move { exchange(&mut connection, &torn()).await }).unwrap(), 0);
        sim.start(upper);
        sim.run_until_healthy();
        assert_eq!(stored(&mut sim), [0, 0, 1]);

        if upgrades {
            upgrade(&mut sim);
        }
        sim.run_for(SECOND * 11);
        assert_eq!([1, 2, 3].map(|node| send(&mut sim, node, next())), [NOT_LEADER; 3]);
        sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
        assert_eq!(send(&mut sim, 1, next()), NOT_LEADER);
        let in_order = [batch(0, Some(0), &[0, 1]), torn(), next(), torn(), next(), batch(3, Some(5), &[1])];
        assert_eq!(in_order.map(|batch| send(&mut sim, upper, batch)), [0; 6]);
        assert_eq!(stored(&mut sim), [0, 0, 1, 1, 2, 3]);
    }
}

#[test]
fn no_wall_clock_makes_a_range_forget_a_producer() {
    let (mut sim, topic) = Setup::nodes(3).tick(ms(10)).start_with_topic(TOPIC, partitioned());
    assert_eq!(send(&mut sim, 1, batch(0, Some(0), &[0])), 0);
    sim.nodes().for_each(|node| sim.machine(node).jump_clock(30 * 24 * 3_600_000));
    sim.restart(sim.primary(&topic, 0));
    sim.run_for(SECOND * 11);
    assert_eq!([send(&mut sim, 1, batch(0, Some(0), &[0])), send(&mut sim, 2, batch(1, Some(1), &[0]))], [0, 0]);
    assert_eq!(stored(&mut sim), [0, 1]);
}

/// A cluster with one of each kind of topic in turn, and a connection to the leader of partition 0.
fn connected_to_the_leader() -> impl Iterator<Item = (Simulation, Host, Connection)> {
    [partitioned(), elastic()].into_iter().map(|options| {
        let mut sim = Setup::nodes(3).tick(ms(2)).start();
        sim.create_topic(TOPIC, options);
        let network = network(&sim);
        let connecting = async move {
            let leader = Connection::open(&*network, 1).await?.leader(TOPIC).await?;
            Connection::open(&*network, leader).await.map(|connection| (leader, connection))
        };
        let (leader, connection) = sim.run(connecting).unwrap();
        (sim, leader, connection)
    })
}

#[test]
fn a_stopping_node_tells_a_producer_where_to_go_before_it_closes_the_connection() {
    for (mut sim, leader, mut connection) in connected_to_the_leader() {
        let producing = sim.spawn(async move {
            connection.introduce().await?;
            let mut acknowledged = 0;
            loop {
                match exchange(&mut connection, &batch(acknowledged, None, &[0])).await? {
                    0 => acknowledged += 1,
                    code => return io::Result::Ok((acknowledged, code, connection.leader(TOPIC).await?)),
                }
                sleep(ms(700)).await;
            }
        });
        sim.run_for(ms(100));
        sim.terminate(leader);
        let (acknowledged, code, successor) = sim.wait(producing).expect("the connection stays open");
        assert_eq!(code, NOT_LEADER);
        assert_ne!(successor, leader);
        assert_eq!(stored(&mut sim), Vec::from_iter(0..acknowledged));
    }
}

/// KafkaJS may never send again what one node has failed, if others have answered the same `send`.
#[test]
fn a_stopping_node_stores_all_that_a_producer_like_kafkajs_has_written() {
    for pause in [ms(0), ms(15)] {
        for (mut sim, leader, mut connection) in connected_to_the_leader() {
            let producing = sim.spawn(async move {
                let mut written = 0;
                // Waiting for an answer that is not owed is how a client notices that its connection has closed. One
                // that sends in a loop writes again before it can notice.
                while pause.is_zero() || timeout(pause, connection.produced()).await.is_err() {
                    let outcome = exchange(&mut connection, &batch(written, None, &[0])).await;
                    written += 1;
                    let Ok(code) = outcome else { break };
                    assert_eq!(code, 0);
                }
                written
            });
            sim.run_for(ms(100));
            sim.terminate(leader);
            let written = sim.wait(producing);
            sim.run_until("the node had stopped", |sim| !sim.is_up(leader));
            assert_eq!(stored(&mut sim), Vec::from_iter(0..written));
        }
    }
}

#[test]
fn a_stopping_node_fails_no_request_of_a_producer_that_waits_for_several_nodes_as_kafkajs_does() {
    for (mut sim, leader, mut connection) in connected_to_the_leader() {
        let network = network(&sim);
        let other = sim.others(&[leader])[0];
        let producing = sim.spawn(async move {
            let mut other = Connection::open(&*network, other).await?;
            let batch = batch(0, None, &[0]);
            while timeout(ms(0), connection.produced()).await.is_err() {
                assert_eq!(try_join(exchange(&mut connection, &batch), exchange(&mut other, &batch)).await?, (0, 0));
            }
            io::Result::Ok(())
        });
        sim.run_for(ms(100));
        sim.terminate(leader);
        sim.wait(producing).expect("the connection closes between two requests");
    }
}
