//! The whole client against fake nodes, on a paused clock.

mod fake;

use std::time::Duration;

use futures::future::try_join_all;
use tokio::time::{Instant, sleep, timeout};

use self::fake::{Fake, Fault};
use crate::{Delivery, ErrorKind, Producer, Record};

const MOMENT: Duration = Duration::from_millis(1);

/// A producer whose links have all opened, to a topic whose primary is node 0.
async fn start() -> (Fake, Producer) {
    let fake = Fake::default();
    let producer = fake.client().producer("t").buffer_bytes(2000).open().await.unwrap();
    sleep(MOMENT).await;
    (fake, producer)
}

/// Sends numbered records, pausing so that each could have a batch to itself.
async fn trickle(producer: &Producer, numbers: std::ops::Range<u64>) -> Vec<Delivery> {
    let mut deliveries = Vec::new();
    for number in numbers {
        deliveries.push(producer.send(Record::new(number.to_string())).await.unwrap());
        sleep(MOMENT).await;
    }
    deliveries
}

/// Lets `fault` strike the primary in the middle of a stream of records, and says how long they all took.
async fn outage(fault: impl FnOnce(&Fake)) -> Duration {
    let (fake, producer) = start().await;
    let mut deliveries = trickle(&producer, 0..10).await;
    let began = Instant::now();
    fault(&fake);
    deliveries.extend(trickle(&producer, 10..30).await);
    let positions = try_join_all(deliveries).await.unwrap();
    assert_eq!(Vec::from_iter(positions.iter().map(|position| position.offset)), Vec::from_iter(0..30));
    assert_eq!(fake.values(), Vec::from_iter((0..30).map(|number| number.to_string())));
    began.elapsed()
}

#[tokio::test(start_paused = true)]
async fn an_idle_producer_adds_no_delay_and_follows_the_primary() {
    let (fake, producer) = start().await;
    let began = Instant::now();
    for primary in [0, 1, 1] {
        fake.state().primary = primary;
        producer.send(Record::new("x")).await.unwrap().await.unwrap();
    }
    assert_eq!(began.elapsed(), Duration::ZERO);
    assert_eq!(Vec::from_iter(fake.state().log.iter().map(|&(_, _, node)| node)), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_killed_node_is_left_at_once_with_no_error_or_reordering() {
    assert!(outage(|fake| fake.kill(0)).await < Duration::from_millis(100));
}

#[tokio::test(start_paused = true)]
async fn a_frozen_node_is_left_within_two_seconds() {
    assert!(outage(|fake| fake.freeze(0)).await < Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn records_whose_answers_were_lost_are_stored_once() {
    assert!(outage(|fake| _ = fake.state().faults.insert(0, Fault::Mute)).await < Duration::from_secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_cannot_serve_is_passed_over() {
    let unavailable = Fault::Refusing(ErrorKind::Unavailable);
    assert!(outage(|fake| _ = fake.state().faults.insert(0, unavailable)).await < Duration::from_millis(100));
}

#[tokio::test(start_paused = true)]
async fn a_full_buffer_makes_senders_wait_and_a_timeout_says_which_records_are_in_doubt() {
    let (fake, producer) = start().await;
    fake.state().faults = (0..3).map(|node| (node, Fault::Mute)).collect();
    let mut deliveries = trickle(&producer, 0..6).await;
    let large = || producer.send(Record::new(vec![b'x'; 900]));
    deliveries.extend([large().await.unwrap(), large().await.unwrap()]);
    assert!(timeout(Duration::from_secs(10), large()).await.is_err());

    let kinds = futures::future::join_all(deliveries).await.into_iter().map(|it| it.unwrap_err().kind());
    assert_eq!(Vec::from_iter(kinds), [&[ErrorKind::OutcomeUnknown; 5][..], &[ErrorKind::Unavailable; 3]].concat());

    fake.state().faults.clear();
    assert_eq!(large().await.unwrap().await.unwrap().offset, 5);
}

#[tokio::test(start_paused = true)]
async fn flush_reports_a_failure_whose_delivery_was_dropped_and_then_starts_afresh() {
    let (fake, producer) = start().await;
    fake.state().faults.insert(0, Fault::Refusing(ErrorKind::DiskFull));
    trickle(&producer, 0..1).await;
    fake.state().faults.clear();
    assert_eq!(producer.flush().await.unwrap_err().kind(), ErrorKind::DiskFull);

    producer.send(Record::new("later")).await.unwrap();
    assert_eq!((producer.flush().await, fake.values()), (Ok(()), vec!["later".to_owned()]));
}

#[tokio::test(start_paused = true)]
async fn records_share_batches_up_to_the_topics_limit_and_a_bad_one_fails_alone() {
    let (fake, producer) = start().await;
    producer.send_all(vec![Record::new(vec![b'x'; 300]); 7]).await.unwrap();
    let refusal = async |record| producer.send(record).await.unwrap_err().kind();
    assert_eq!(refusal(Record::new(vec![b'x'; 1000])).await, ErrorKind::RecordTooLarge);
    assert_eq!(refusal(Record::new("x").range(1)).await, ErrorKind::UnknownRange);
    producer.flush().await.unwrap();
    assert_eq!(Vec::from_iter(fake.state().log.iter().map(|(_, batch, _)| batch.span())), [3, 3, 1]);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_producer_loses_nothing() {
    let (fake, producer) = start().await;
    let delivery = producer.send(Record::new("last")).await.unwrap();
    drop(producer);
    assert_eq!((delivery.await.unwrap().offset, fake.values().len()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_call_passes_dead_and_frozen_nodes_and_in_the_end_names_each_failure() {
    let fake = Fake::default();
    let began = Instant::now();
    fake.kill(2);
    fake.freeze(1);
    fake.client().producer("t").open().await.unwrap();
    assert!(began.elapsed() < Duration::from_millis(2100));

    fake.kill(0);
    let error = fake.client().producer("t").open().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(["after 30s", "a:1: cannot connect", "b:1: "].iter().all(|part| error.message().contains(part)), "{error}");
}
