//! Kafka's clients, those that heed their throttle times and those that do not.

use std::{io, sync::Arc};

use futures::future::{join_all, try_join_all};
use rangelog_client::{QuotaEntity, Rate};
use rangelog_protocol::batch::{Batch, Record};
use rangelog_runtime::network::Network;
use rangelog_tests::kafka::{Connection, Produced};
use tokio::time::{Instant, sleep, timeout};

use super::*;

fn batch(bytes: usize) -> Batch {
    Batch::of(&[Record { value: Some(vec![7; bytes].into()), ..Record::default() }], None)
}

/// A connection whose user owes this many seconds of its quota.
fn in_debt(sim: &mut Simulation, seconds: u32) -> Connection {
    set_default(sim, Rate::Producer, SLOW_RATE);
    let network = network(sim);
    sim.run(async move {
        let mut connection = Connection::open(&*network, 1).await.unwrap();
        connection.produce(TOPIC, &batch((1 + seconds as usize) * SLOW_RATE)).await.unwrap();
        let Produced { error, throttle_time, .. } = connection.produce_answer().await.unwrap();
        assert_eq!(error, 0, "a batch of more than the quota gets through");
        assert!(throttle_time.abs_diff(SECOND * seconds) < ms(300), "{throttle_time:?}");
        connection
    })
}

#[test]
fn a_producer_gets_its_rate_whether_it_pipelines_wants_no_answers_or_opens_more_connections() {
    for (acks, connections) in [(-1, 1), (0, 1), (0, RECORDS)] {
        let (mut sim, topic) = stage();
        set_default(&mut sim, Rate::Producer, RATE);
        let network = network(&sim);
        let began = sim.now();
        let sending = sim.spawn(async move {
            let mut open = Vec::new();
            for _ in 0..connections {
                let mut connection = Connection::open(&*network, 1).await.unwrap();
                for _ in 0..RECORDS / connections {
                    connection.produce_to(TOPIC, 0, &batch(RECORD_BYTES), acks).await.unwrap();
                }
                open.push(connection);
            }
            open
        });
        run_until_stored(&mut sim, &topic, RECORDS);
        assert_took_its_time(&format!("acks={acks} on {connections}"), sim.now() - began, RECORDS, 1);
        drop(sending);
    }
}

#[test]
fn a_producer_that_waits_as_long_as_it_is_told_gets_its_rate_and_is_never_held() {
    let (mut sim, _) = stage();
    set_default(&mut sim, Rate::Producer, RATE);
    let network = network(&sim);
    let began = sim.now();
    sim.run(async move {
        let mut connection = Connection::open(&*network, 1).await.unwrap();
        for _ in 0..RECORDS / 8 {
            let sent = Instant::now();
            connection.produce(TOPIC, &batch(8 * RECORD_BYTES)).await.unwrap();
            let throttle_time = connection.produce_answer().await.unwrap().throttle_time;
            assert!(sent.elapsed() < ms(200), "{:?}", sent.elapsed());
            sleep(throttle_time).await;
        }
    });
    assert_took_its_time("the producer", sim.now() - began, RECORDS, 0);
}

#[test]
fn a_produce_that_waits_is_not_read_and_goes_on_once_the_quota_is_raised_or_deleted() {
    for is_deleted in [false, true] {
        let (mut sim, topic) = stage();
        let mut connection = in_debt(&mut sim, 20);
        // The batch is twice what the network buffers, so the write ends only if the node reads it.
        let sending = sim.spawn(async move { connection.produce(TOPIC, &batch(512 << 10)).await.map(|()| connection) });
        assert!(!sim.run_until_or(SECOND * 3, |_| sending.is_finished()));

        let changed = sim.now();
        if is_deleted {
            sim.ask(|client| async move { client.delete_quota(&QuotaEntity::Default, Rate::ALL).await }).unwrap();
        } else {
            set_default(&mut sim, Rate::Producer, 1 << 30);
        }
        run_until_stored(&mut sim, &topic, 2);
        assert!(sim.now() - changed < SECOND);
    }
}

#[test]
fn a_produce_that_waits_does_not_keep_its_node_from_stopping_and_is_not_lost() {
    let (mut sim, _) = stage();
    let mut connection = in_debt(&mut sim, 60);
    let answer = sim.spawn(async move {
        connection.produce(TOPIC, &batch(1)).await?;
        connection.produced().await
    });
    sim.run_for(SECOND);
    sim.terminate(1);
    assert!(sim.run_until_or(SECOND * 3, |sim| !sim.is_up(1)));
    assert_eq!(sim.wait(answer).unwrap(), 0);

    sim.start(1);
    sim.run_until_healthy();
    let offsets = sim.ask(|client| async move { client.offsets(TOPIC).await });
    assert_eq!(offsets.unwrap()[0].end, 2);
}

#[test]
fn a_produce_is_taken_before_its_client_gives_up_on_it_or_else_its_connection_is_closed() {
    let (mut sim, _) = stage();
    set_default(&mut sim, Rate::Producer, SLOW_RATE);
    let network = network(&sim);
    let stored = sim.run(async move {
        let produce = async || {
            let mut connection = Connection::open(&*network, 1).await?;
            connection.produce(TOPIC, &batch(4 * SLOW_RATE)).await?;
            connection.produced().await
        };
        let outcomes =
            timeout(SECOND * 30, join_all((0..20).map(|_| produce()))).await.expect("nobody is left waiting");
        assert_eq!(produce().await.unwrap(), 0, "there is room in the line again");
        outcomes.into_iter().flatten().count()
    });
    assert!((5..=7).contains(&stored), "{stored}");
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Manner {
    Heeds,
    Ignores,
    /// It opens a new connection after each fetch that had records.
    Reconnects,
}

/// Reads this many records, and says how long it took.
async fn consume(network: Arc<dyn Network>, manner: Manner, records: usize) -> io::Result<Duration> {
    let began = Instant::now();
    let mut connection = Connection::open(&*network, 1).await?;
    let mut offset = 0;
    while offset < records as u64 {
        let sent = Instant::now();
        let fetched = connection.fetch(TOPIC, &[(0, offset)]).await?;
        assert!(fetched.partitions.iter().all(|partition| partition.error == 0), "the fetch failed");
        let batches = fetched.partitions.iter().map(|partition| partition.batches.len() as u64).sum::<u64>();
        assert!(sent.elapsed() < ms(600), "a fetch outlasted its wait: {:?}", sent.elapsed());
        assert!(batches > 0 || !fetched.throttle_time.is_zero(), "an empty answer did not say why");
        offset += batches;
        match manner {
            Manner::Heeds if offset < records as u64 => sleep(fetched.throttle_time).await,
            Manner::Reconnects if batches > 0 => connection = Connection::open(&*network, 1).await?,
            _ => {}
        }
    }
    Ok(began.elapsed())
}

#[test]
fn consumers_share_their_rate_and_none_gains_by_ignoring_its_throttle_time_or_by_reconnecting() {
    let manners = [[Manner::Heeds, Manner::Ignores, Manner::Reconnects]; 3].concat();
    let each = 12;
    let mut sim = filled_stage(each);
    set_default(&mut sim, Rate::Consumer, RATE);
    let consumers = Vec::from_iter(manners.iter().map(|&manner| consume(network(&sim), manner, each)));
    let times = sim.run(try_join_all(consumers)).unwrap();

    let longest = *times.iter().max().unwrap();
    assert_took_its_time("the consumers", longest, each * manners.len(), manners.len());
    assert!(times.iter().all(|&time| time > longest.mul_f64(0.8)), "{times:?}");
}
