//! Each native way to produce and to consume.

use std::sync::atomic::Ordering::Relaxed;

use futures::{
    StreamExt,
    future::{join_all, try_join_all},
    stream,
};
use hyper_util::rt::TokioIo;
use rangelog_protocol::api::{self, log_client::LogClient};
use rangelog_tests::actors::read_all;
use tonic::transport::{Channel, Endpoint};

use super::*;
use crate::counters::Counters;

fn log(sim: &mut Simulation) -> LogClient<Channel> {
    let network = network(sim);
    let connect = tower::service_fn(move |_| {
        let network = network.clone();
        async move { network.connect("node1:7400").await.map(TokioIo::new) }
    });
    LogClient::new(sim.run(async move { Endpoint::from_static("http://node").connect_with_connector_lazy(connect) }))
}

fn request(bytes: usize) -> api::ProduceRequest {
    let records = vec![api::Record { value: Some(vec![7; bytes].into()), ..Default::default() }];
    api::ProduceRequest { topic: TOPIC.to_owned(), records, ..Default::default() }
}

#[test]
fn all_three_calls_that_produce_draw_on_one_account() {
    let counters = Counters::default();
    let _recording = metrics::set_default_local_recorder(&counters);
    let (mut sim, topic) = stage();
    set_default(&mut sim, Rate::Producer, RATE);
    let each = RECORDS / 2;
    let began = sim.now();

    let calls = log(&mut sim);
    let call = move |_| {
        let mut calls = calls.clone();
        async move { calls.produce(request(RECORD_BYTES)).await }
    };
    let calls = sim.spawn(try_join_all((0..each).map(call)));
    let mut streams = log(&mut sim);
    let streamed = sim.spawn(async move {
        let answers = streams.produce_stream(stream::iter(vec![request(RECORD_BYTES); each])).await.unwrap();
        answers.into_inner().map(|answer| answer.unwrap().positions.len()).collect::<Vec<_>>().await
    });
    let client = sim.client();
    sim.run(produce_all(client, TOPIC, each));
    sim.wait(calls).unwrap();
    assert_eq!(sim.wait(streamed), vec![1; each]);

    run_until_stored(&mut sim, &topic, 3 * each);
    let took = sim.now() - began;
    assert_took_its_time("the producers", took, 3 * each, 5);
    let throttled = Duration::from_secs(counters.named("rangelog_throttled_seconds_total").load(Relaxed));
    assert!(throttled.abs_diff(took) < ms(1500), "{throttled:?} of {took:?}");
}

#[test]
fn a_producer_that_is_throttled_for_longer_than_its_timeout_neither_fails_nor_tries_another_node() {
    let mut sim = Setup::nodes(3).tick(ms(10)).start();
    sim.create_topic(TOPIC, TopicOptions::new());
    set_default(&mut sim, Rate::Producer, SLOW_RATE);
    let client = sim.client_of(&[1, 2, 3], SECOND * 2);
    let took = sim.run(async move {
        let first = client.producer(TOPIC).open().await.unwrap();
        tokio::time::sleep(SECOND).await;
        first.send(Record::new(vec![7; 8 * SLOW_RATE])).await.unwrap().await.unwrap();
        // This one must open its streams while the user is in debt.
        let began = Instant::now();
        let second = client.producer(TOPIC).open().await.unwrap();
        tokio::time::sleep(SECOND).await;
        assert_eq!(second.send(Record::new("small")).await.unwrap().await.unwrap().offset, 1);
        began.elapsed()
    });
    assert!(took.abs_diff(SECOND * 7) < ms(500), "{took:?}");
}

#[test]
fn a_call_that_is_given_up_while_it_waits_leaves_no_debt_and_one_that_waits_does_not_delay_a_stop() {
    let (mut sim, _) = stage();
    set_default(&mut sim, Rate::Producer, SLOW_RATE);
    let mut log = log(&mut sim);
    let began = sim.now();
    let mut log = sim.run(async move {
        log.produce(request(3 * SLOW_RATE)).await.unwrap();
        tokio::time::timeout(SECOND, log.produce(request(60 * SLOW_RATE))).await.unwrap_err();
        tokio::time::sleep(ms(100)).await;
        log.produce(request(60 * SLOW_RATE)).await.map(|_| log).unwrap()
    });
    assert!(sim.now() - began < SECOND * 3);

    let waiting = sim.spawn(async move { log.produce(request(1)).await });
    assert!(!sim.run_until_or(SECOND, |_| waiting.is_finished()));
    sim.terminate(1);
    assert!(sim.run_until_or(SECOND * 3, |sim| !sim.is_up(1)));
    assert_eq!(sim.wait(waiting).unwrap().into_inner().positions[0].offset, 2);
}

#[test]
fn readers_and_subscribers_draw_on_one_account_and_get_each_record_once() {
    let each = RECORDS / 4;
    let mut sim = filled_stage(each);
    set_default(&mut sim, Rate::Consumer, RATE);
    let began = sim.now();

    let mut log = log(&mut sim);
    let plain = sim.spawn(async move {
        let mut request = api::ReadRequest { topic: TOPIC.to_owned(), ..Default::default() };
        let mut offsets = Vec::new();
        loop {
            let page = log.read(request.clone()).await.unwrap().into_inner();
            offsets.extend(page.records.iter().map(|record| record.offset));
            request.from = Some(api::read_request::From::Cursor(page.cursor));
            if page.at_end {
                return offsets;
            }
        }
    });
    let reader = sim.client().reader(TOPIC);
    let batches = sim.spawn(async { read_all(reader).await.unwrap().iter().map(|record| record.offset).collect() });
    let subscribers = [None, Some("billing")].map(|group| {
        let subscription = sim.client().subscription(TOPIC).follow(false);
        let subscription = group.into_iter().fold(subscription, |subscription, group| subscription.group(group));
        sim.spawn(async move {
            let mut subscription = subscription.open().await.unwrap();
            let mut offsets = Vec::new();
            while let Some(record) = subscription.next().await.unwrap() {
                offsets.push(record.offset);
            }
            offsets
        })
    });
    for task in [plain, batches].into_iter().chain(subscribers) {
        assert_eq!(sim.wait(task), Vec::from_iter(0..each as u64));
    }
    assert_took_its_time("the readers", sim.now() - began, RECORDS, 4);
}

#[test]
fn a_reader_that_owes_more_than_its_timeout_waits_without_failing_or_holding_memory() {
    let mut sim = filled_stage(2);
    set_default(&mut sim, Rate::Consumer, RECORD_BYTES / 8);
    let client = sim.client_of(&[1], SECOND * 2);
    let reading = sim.spawn(async move {
        let mut reader = client.reader(TOPIC).open().await.unwrap();
        [reader.next().await, reader.next().await].map(|record| record.unwrap().unwrap().offset)
    });
    assert!(!sim.run_until_or(SECOND * 6, |_| reading.is_finished()));
    assert_eq!(sim.backend(1).reads.memory.used(), 0);
    assert_eq!(sim.wait(reading), [0, 1]);
}

#[test]
fn workers_get_their_rate_and_neither_lose_a_lease_nor_find_the_queue_empty_while_they_wait() {
    let mut sim = filled_stage(RECORDS);
    set_default(&mut sim, Rate::Consumer, RATE);
    let began = sim.now();
    // Each take is two seconds of the quota, so a worker waits for longer than its lease and than its timeout.
    let workers = [(); 2].map(|()| sim.client_of(&[1], SECOND * 2).queue("mailers", [TOPIC]).lease(SECOND));
    let jobs = sim.run(join_all(workers.map(async |queue| {
        let mut jobs = Vec::new();
        let mut receipts = Vec::new();
        loop {
            let taken = queue.ack_and_take(receipts, 16, Duration::ZERO).await.unwrap();
            assert_eq!(taken.refused, []);
            if taken.jobs.is_empty() {
                return jobs;
            }
            receipts = taken.jobs.iter().map(|job| job.receipt.clone()).collect();
            jobs.extend(taken.jobs.iter().map(|job| (job.record.offset, job.attempt)));
        }
    })));
    let mut jobs = jobs.concat();
    jobs.sort_unstable();
    assert_eq!(jobs, Vec::from_iter((0..RECORDS as u64).map(|offset| (offset, 1))));
    assert_took_its_time("the workers", sim.now() - began, RECORDS, 0);
}

#[test]
fn producers_whose_waiting_requests_fill_their_connections_window_all_get_through() {
    const PRODUCERS: usize = 12;
    const BYTES: usize = 512 << 10;
    let (mut sim, _) = stage();
    set_default(&mut sim, Rate::Producer, 1 << 20);
    let client = sim.client_of(&[1], SECOND * 2);
    let records = vec![Record::new(vec![7; BYTES]); 5];
    let produce = move |_| send_all(client.producer(TOPIC).batch_bytes(BYTES), records.clone());
    let began = sim.now();
    sim.run(try_join_all((0..PRODUCERS).map(produce))).unwrap();
    let took = sim.now() - began;
    assert!(took.abs_diff(SECOND * 29) < SECOND, "{took:?}");
}
