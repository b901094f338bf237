//! Readers share one budget, and those that stall give way to those that read.

use std::sync::atomic::Ordering::Relaxed;

use futures::{StreamExt, stream};
use rangelog_broker::ReadMemory;
use rangelog_client::{Start, TopicOptions};
use rangelog_protocol::api::{self, log_client::LogClient, subscriptions_client::SubscriptionsClient};
use rangelog_tests::{
    simulation::{CLIENTS, Setup, Simulation},
    workload::Subject,
};

use super::channel;
use crate::{
    counters::Counters,
    subscribers::{Subscriber, offsets},
    support::{SECOND, ms},
};

const BUDGET: usize = 2 << 20;
const RECORDS: usize = 12;
const RECORD_BYTES: usize = 100 << 10;

fn stage() -> (Simulation, Subject, ReadMemory) {
    let setup = Setup::nodes(1).tick(ms(2)).configure(|_, settings| settings.broker.reader_memory = BUDGET);
    let (mut sim, topic) = setup.start_with_topic("orders", TopicOptions::new());
    let witness = topic.through(sim.client());
    sim.wait(sim.spawn_produce(witness, 0, RECORDS, RECORD_BYTES)).unwrap();
    let memory = sim.backend(1).reads.memory.clone();
    (sim, topic, memory)
}

fn assert_everything_can_be_read(sim: &mut Simulation, topic: &Subject) {
    let mut subscriber = Subscriber::open(sim, &[1], "orders", |it| it).unwrap();
    assert_eq!(offsets(&subscriber.take(sim, RECORDS)), Vec::from_iter(0..RECORDS as u64));
    assert_eq!(sim.read(topic, 0), Ok(RECORDS as u64));
}

#[test]
fn subscribers_that_give_no_credit_yield_their_memory_and_later_miss_nothing() {
    let counters = Counters::default();
    let _recording = metrics::set_default_local_recorder(&counters);
    let (mut sim, topic, memory) = stage();
    // Each is sent one record, and has several more fetched for it. No two are at one place, so none shares a fetch.
    let stall = |from| {
        let start = Start::Offset(from);
        let subscriber = Subscriber::open(&mut sim, &[1], "orders", |it| it.range(0).start(start).window(1, 1 << 20));
        (from, subscriber.unwrap())
    };
    let stalled = Vec::from_iter((0..8).map(stall));
    sim.run_for(SECOND);
    assert!((RECORD_BYTES..=BUDGET / 2).contains(&memory.used()), "{}", memory.used());

    assert_everything_can_be_read(&mut sim, &topic);
    for (from, mut subscriber) in stalled {
        let rest = subscriber.take(&mut sim, RECORDS - from as usize);
        assert_eq!(offsets(&rest), Vec::from_iter(from..RECORDS as u64));
    }
    assert_eq!((memory.used(), counters.named("rangelog_stalled_readers_total").load(Relaxed)), (0, 0));
}

#[test]
fn a_connection_that_takes_no_answers_is_closed_once_other_readers_need_their_memory() {
    let counters = Counters::default();
    let _recording = metrics::set_default_local_recorder(&counters);
    let closed = || counters.named("rangelog_stalled_readers_total").load(Relaxed);
    let (mut sim, topic, memory) = stage();
    let stall = |sim: &mut Simulation, batches| {
        let (channel, _) = channel(sim, 1024);
        let open =
            api::Subscription { topic: "orders".to_owned(), batches, window_records: Some(3), ..Default::default() };
        let first = api::SubscribeRequest { open: Some(open), ..Default::default() };
        let requests = stream::iter([first]).chain(stream::pending());
        sim.run(async move { SubscriptionsClient::new(channel).subscribe(requests).await.unwrap() })
    };

    let mut stalled = vec![stall(&mut sim, true)];
    sim.run_for(SECOND * 5);
    assert!(memory.used() > 3 * RECORD_BYTES && closed() == 0, "it is left alone while there is room");

    stalled.extend([true, false, true, false].map(|batches| stall(&mut sim, batches)));
    sim.run_until("memory was short", |_| memory.is_short());
    assert_everything_can_be_read(&mut sim, &topic);
    assert!(closed() > 0);

    sim.network().reset(CLIENTS, 1);
    sim.run_until("all was given back", |_| memory.used() == 0);
}

#[test]
fn more_reads_than_fit_at_once_are_all_answered() {
    let (mut sim, _, memory) = stage();
    let (channel, connections) = channel(&mut sim, 64 << 10);
    let reads = (0..12).map(move |number| {
        let mut log = LogClient::new(channel.clone());
        let request = api::ReadRequest { topic: "orders".to_owned(), max_bytes: 350 << 10, ..Default::default() };
        async move {
            match number % 2 {
                0 => log.read(request).await.unwrap().into_inner().records.len(),
                _ => log.read_batches(request).await.unwrap().into_inner().ranges[0].batches.len(),
            }
        }
    });
    let answers = sim.spawn(futures::future::join_all(reads));
    sim.run_until("memory was short", |_| memory.is_short());
    assert!(sim.wait(answers).into_iter().all(|records| records > 0));
    assert_eq!((memory.used(), connections.load(Relaxed)), (0, 1));
}
