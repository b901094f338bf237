//! A transaction outlasts the range that it began in, and holds back only the readers that it must (T3, T4).

use rangelog_client::{Record, Start, TopicOptions};
use rangelog_protocol::batch::Decision::{self, Abort, Commit};
use rangelog_tests::kafka::Dialect;
use tokio::sync::oneshot;

use super::{
    ID, PARTITIONS, TOPIC, setup,
    stage::{Producer, Stage, letters},
};
use crate::support::{SECOND, key_in_half, ms, store};

fn elastic(partitions: u32) -> TopicOptions {
    let by_hand = TopicOptions::new().elastic(true).set("split.bytes_per_second", "-1");
    by_hand.set("kafka.partitions", partitions.to_string())
}

fn split(stage: &mut Stage) {
    stage.sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
}

/// Checks that native readers have nothing until the transaction ends, and that one which has waited then has `wanted`.
#[track_caller]
fn end_before_a_subscriber(stage: &mut Stage, producer: &Producer, decision: Decision, wanted: &'static str) {
    let client = stage.sim.client();
    let subscriber = stage.sim.spawn(async move {
        let mut subscription = client.subscription(TOPIC).open().await.unwrap();
        let mut values = Vec::new();
        while values.len() < wanted.len() {
            values.push(subscription.next().await.unwrap().unwrap().value);
        }
        letters(values)
    });
    stage.sim.run_for(SECOND * 2);
    assert_eq!((stage.read(), subscriber.is_finished()), (Ok(String::new()), false));
    stage.end(producer, decision);
    assert_eq!(stage.read().as_deref(), Ok(wanted));
    assert_eq!(stage.sim.wait(subscriber), wanted);
}

#[test]
fn readers_of_a_range_that_was_split_under_a_transaction_wait_for_its_end() {
    for (decision, wanted) in [(Commit, "abcpq"), (Abort, "pq")] {
        let mut stage = Stage::new(setup(), elastic(PARTITIONS));
        let producer = stage.producer(Dialect::Kip890);
        stage.send(&producer, 0, "a");
        stage.send(&producer, 1, "b");
        stage.send_plainly(0, "p");
        split(&mut stage);
        stage.send(&producer, 0, "c");
        stage.send_plainly(1, "q");
        assert_eq!(stage.expect(""), Ok(()));
        end_before_a_subscriber(&mut stage, &producer, decision, wanted);
        assert_eq!(stage.expect(wanted), Ok(()));
    }
}

#[test]
fn readers_of_ranges_that_were_merged_under_a_transaction_wait_for_its_end() {
    for (decision, wanted) in [(Commit, "abcpq"), (Abort, "pq")] {
        let mut stage = Stage::new(setup(), elastic(PARTITIONS));
        let producer = stage.producer(Dialect::Older);
        split(&mut stage);
        stage.send(&producer, 0, "a");
        stage.send(&producer, 1, "b");
        stage.send_plainly(0, "p");
        stage.sim.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
        stage.send(&producer, 0, "c");
        stage.send_plainly(1, "q");
        assert_eq!(stage.expect(""), Ok(()));
        end_before_a_subscriber(&mut stage, &producer, decision, wanted);
        assert_eq!(stage.expect(wanted), Ok(()));
    }
}

#[test]
fn a_transaction_ends_though_its_partition_has_been_split_into_narrower_ranges() {
    for (decision, wanted) in [(Commit, "apqq"), (Abort, "pqq")] {
        let mut stage = Stage::new(setup(), elastic(1).set("split.within_partitions", "true"));
        let producer = stage.producer(Dialect::Kip890);
        stage.send(&producer, 0, "a");
        stage.send_plainly(0, "p");
        split(&mut stage);
        store(&mut stage.sim, TOPIC, [0, 1].map(|half| Record::new("q").key(key_in_half(half))));
        end_before_a_subscriber(&mut stage, &producer, decision, wanted);
    }
}

#[test]
fn an_open_transaction_holds_back_no_consumer_of_another_partition_in_its_range() {
    let mut stage = Stage::new(setup(), elastic(PARTITIONS));
    let producer = stage.producer(Dialect::Kip890);
    let consumed = |stage: &mut Stage| [0, 1].map(|partition| stage.consume(partition).unwrap());
    stage.send(&producer, 0, "a");
    stage.send_plainly(0, "p");
    stage.send_plainly(1, "q");
    assert_eq!(consumed(&mut stage), ["", "q"]);
    split(&mut stage);
    stage.send_plainly(1, "r");
    assert_eq!(consumed(&mut stage), ["", "qr"]);
}

#[test]
fn a_read_is_not_at_the_end_before_the_children_of_a_range_that_nothing_holds_back() {
    let mut stage = Stage::new(setup(), elastic(4).ranges(2));
    let producer = stage.producer(Dialect::Kip890);
    stage.send_plainly(0, "p");
    split(&mut stage);
    stage.send_plainly(0, "q");
    stage.send(&producer, 1, "a");
    assert_eq!(stage.read().as_deref(), Ok("pq"));
}

#[test]
fn a_reader_that_begins_at_the_end_has_all_of_a_transaction_that_a_split_has_divided() {
    let mut stage = Stage::new(setup(), elastic(PARTITIONS));
    let producer = stage.producer(Dialect::Kip890);
    stage.send_plainly(0, "p");
    stage.send(&producer, 0, "a");
    split(&mut stage);
    stage.send(&producer, 0, "b");
    let client = stage.sim.client();
    let subscriber = stage.sim.spawn(async move {
        let mut subscription = client.subscription(TOPIC).start(Start::End).open().await.unwrap();
        letters([subscription.next().await.unwrap().unwrap().value])
    });
    stage.sim.run_for(SECOND);
    stage.end(&producer, Commit);
    assert_eq!(stage.sim.wait(subscriber), "a");
}

#[test]
fn a_merge_with_an_empty_half_does_not_open_again_what_the_other_half_has_ended_and_forgotten() {
    let mut stage = Stage::new(setup().tick(ms(100)), elastic(PARTITIONS).set("segment.ms", "400000"));
    let producer = stage.producer(Dialect::Kip890);
    stage.send(&producer, 0, "a");
    split(&mut stage);
    stage.end(&producer, Commit);
    stage.sim.run_for(SECOND * 410);
    stage.send_plainly(0, "p");
    stage.sim.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
    stage.send_plainly(0, "q");
    assert_eq!(stage.consume(0).as_deref(), Ok("apq"));
}

#[test]
fn a_narrow_range_is_not_counted_as_cleaned_while_an_open_transaction_has_an_older_record_of_its_key() {
    let options = elastic(1).set("split.within_partitions", "true").set("cleanup.policy", "compact");
    let mut stage = Stage::new(setup(), options);
    let key = key_in_half(1);
    let written = key.clone();
    let client = stage.sim.client();
    let (commit, committing) = oneshot::channel();
    let writer = stage.sim.spawn(async move {
        let mut producer = client.transactional_producer(ID).open().await.unwrap();
        let mut transaction = producer.begin().await.unwrap();
        transaction.send(TOPIC, Record::new("a").key(written)).await.unwrap();
        transaction.flush().await.unwrap();
        committing.await.unwrap();
        transaction.commit().await.unwrap();
    });
    stage.sim.run_for(SECOND * 2);
    split(&mut stage);
    store(&mut stage.sim, TOPIC, [Record::new("p").key(key)]);
    let client = stage.sim.client();
    let compaction = stage.sim.spawn(async move { client.compact_topic(TOPIC).await });
    stage.sim.run_for(SECOND * 2);
    commit.send(()).unwrap();
    stage.sim.wait(writer);
    _ = stage.sim.wait(compaction);
    stage.sim.run_for(SECOND * 20);
    assert_eq!(stage.read().as_deref(), Ok("p"));
}
