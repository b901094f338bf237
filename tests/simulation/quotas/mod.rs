//! A user's clients together get the rate of its quota, however they behave, and lose nothing by it.

mod kafka_clients;
mod native_clients;

use std::time::Duration;

use futures::future::join;
use rangelog_client::{Client, ErrorKind, QuotaEntity, Rate, Record, TopicOptions};
use rangelog_tests::{
    simulation::{Release, Setup, Simulation},
    workload::Subject,
};
use tokio::time::Instant;

use crate::support::{PASSWORD, SECOND, ms, network, send_all, start_with_logins};

const TOPIC: &str = "orders";
const RATE: usize = 32 << 10;
/// A rate so low that a batch which fits the simulated store puts its user many seconds in debt.
const SLOW_RATE: usize = 1 << 10;
const RECORD_BYTES: usize = 4 << 10;
/// This many records take eight seconds at `RATE`.
const RECORDS: usize = 64;

fn stage() -> (Simulation, Subject) {
    let setup = Setup::nodes(1).tick(ms(5)).configure(|_, settings| settings.store.journal_bytes = 2 << 20);
    setup.start_with_topic(TOPIC, TopicOptions::new())
}

/// A topic that has `records` batches of one record.
fn filled_stage(records: usize) -> Simulation {
    let (mut sim, topic) = stage();
    let witness = topic.through(sim.client());
    sim.wait(sim.spawn_produce(witness, 0, records, RECORD_BYTES)).unwrap();
    sim
}

fn set_default(sim: &mut Simulation, rate: Rate, bytes: usize) {
    sim.ask(|client| async move { client.set_quota(&QuotaEntity::Default, &[(rate, bytes as u64)]).await }).unwrap();
}

/// Lets time pass until the first range has this many records.
#[track_caller]
fn run_until_stored(sim: &mut Simulation, topic: &Subject, records: usize) {
    let range = sim.range(topic, 0).id;
    let end = |sim: &Simulation| sim.backend(1).reads.horizons.get(range).map_or(0, |horizon| horizon.commit.0);
    sim.run_until("the records were stored", |sim| end(sim) >= records as u64);
}

/// The user saves up a second of its rate, and may be `ahead` of it by some records. Headers add a little.
#[track_caller]
fn assert_took_its_time(what: &str, took: Duration, records: usize, ahead: usize) {
    let time_for = |records: usize| SECOND.mul_f64((records * RECORD_BYTES) as f64 / RATE as f64);
    let expected = time_for(records - ahead) - SECOND..time_for(records).mul_f64(1.05);
    assert!(expected.contains(&took), "{what} took {took:?}, and not {expected:?}");
}

async fn produce_all(client: Client, topic: &str, records: usize) -> Duration {
    let began = Instant::now();
    let records = vec![Record::new(vec![7; RECORD_BYTES]); records];
    send_all(client.producer(topic).batch_bytes(RECORD_BYTES), records).await.unwrap();
    began.elapsed()
}

#[test]
fn each_user_has_the_default_to_itself_unless_it_has_a_rate_of_its_own() {
    let mut sim = start_with_logins(Setup::nodes(1).tick(ms(5)));
    let network = network(&sim);
    let log_in = move |user| {
        let network = network.clone();
        let connect = move |address: String| {
            let network = network.clone();
            async move { network.connect(&address).await }
        };
        Client::builder(["node1:7400"]).connector(connect).credentials(user, PASSWORD).insecure(true).build().unwrap()
    };

    let ((first, second), free) = sim.run(async move {
        let admin = log_in("admin");
        admin.create_topic(TOPIC, TopicOptions::new()).await.unwrap();
        admin.add_administrator("first", PASSWORD).await.unwrap();
        admin.add_administrator("second", PASSWORD).await.unwrap();
        admin.set_quota(&QuotaEntity::Default, &[(Rate::Producer, RATE as u64)]).await.unwrap();
        admin.set_quota(&QuotaEntity::User("admin".to_owned()), &[(Rate::Producer, 1 << 30)]).await.unwrap();
        let limited = join(produce_all(log_in("first"), TOPIC, RECORDS), produce_all(log_in("second"), TOPIC, RECORDS));
        join(limited, produce_all(admin, TOPIC, RECORDS)).await
    });
    // A message has up to five batches of a range.
    assert_took_its_time("the first user", first, RECORDS, 5);
    assert_took_its_time("the second user", second, RECORDS, 5);
    assert!(free < SECOND, "{free:?}");
}

#[test]
fn quotas_wait_for_the_last_node_to_be_upgraded_and_then_outlast_a_power_cut() {
    let mut sim = Setup::nodes(1).release(Release::Old).tick(ms(5)).start();
    let set = |client: Client| async move { client.set_quota(&QuotaEntity::Default, &[(Rate::Consumer, 5)]).await };
    assert_eq!(sim.ask(set).unwrap_err().kind(), ErrorKind::Conflict);

    sim.install(1, Release::New);
    sim.restart(1);
    sim.run_until_healthy();
    let quota = sim.ask(set).unwrap();
    sim.power_cut(1);
    sim.start(1);
    assert_eq!(sim.ask(|client| async move { client.list_quotas().await }), Ok(vec![(QuotaEntity::Default, quota)]));
}
