//! Native clients of compacted topics: they get over every gap, and are told if they may have missed a tombstone.

use std::time::Duration;

use rangelog_client::{
    Client, ErrorKind, GroupKind, GroupReset, Record, ResetTo, Result, Start, StoredRecord, TopicOptions,
};
use rangelog_protocol::cursor::Cursor;
use rangelog_tests::simulation::{Setup, Simulation};

use crate::{
    queues::take,
    subscribers::Subscriber,
    support::{SECOND, key_in_half, kind, ms, store},
};

const TOPIC: &str = "prices";
const OUT_OF_RANGE: Option<ErrorKind> = Some(ErrorKind::OffsetOutOfRange);

/// A topic that is cleaned only when it is asked to be, and whose tombstones then go at once.
fn compacted() -> TopicOptions {
    let options = TopicOptions::new().set("cleanup.policy", "compact").set("delete.retention.ms", "0");
    options.set("min.cleanable.dirty.ratio", "1")
}

fn elastic() -> TopicOptions {
    compacted().elastic(true).set("split.bytes_per_second", "-1").set("kafka.partitions", "2")
}

fn stage(options: TopicOptions) -> Simulation {
    let mut sim = Setup::nodes(1).tick(ms(10)).start();
    sim.create_topic(TOPIC, options);
    sim
}

/// Stores each `key=value`, or a tombstone for `key=`, in a batch of its own.
fn write(sim: &mut Simulation, entries: &[&str]) {
    for (key, value) in entries.iter().map(|entry| entry.split_once('=').unwrap()) {
        let mut record = Record::new(value.to_owned()).key(key.to_owned());
        record.value.take_if(|value| value.is_empty());
        store(sim, TOPIC, [record]);
    }
}

fn compact(sim: &mut Simulation) {
    sim.ask(|client| async move { client.compact_topic(TOPIC).await }).unwrap();
}

fn split(sim: &mut Simulation) {
    sim.ask(|client| async move { client.split_range(TOPIC, 0).await }).unwrap();
}

fn value(record: &StoredRecord) -> String {
    String::from_utf8_lossy(record.value.as_deref().unwrap_or(b"-")).into_owned()
}

/// Reads one record if there is one, and gives the cursor after it.
async fn step(client: &Client, start: Start) -> Result<(Option<String>, Start)> {
    let mut reader = client.reader(TOPIC).start(start).open().await?;
    let record = reader.next().await?;
    Ok((record.as_ref().map(value), Start::Cursor(reader.cursor())))
}

fn cursor_after_one(sim: &mut Simulation) -> Start {
    sim.ask(|client| async move { step(&client, Start::Beginning).await }).unwrap().1
}

/// Reads to the end, with a new reader for each record.
fn read(sim: &mut Simulation, mut start: Start) -> Result<Vec<String>> {
    sim.ask(|client| async move {
        let mut values = Vec::new();
        while let (Some(value), cursor) = step(&client, start).await? {
            values.push(value);
            start = cursor;
        }
        Ok(values)
    })
}

/// Subscribes up to the end, with room for one record at a time. A member acknowledges each by its offset.
fn subscribe(sim: &mut Simulation, start: Start, group: Option<&'static str>) -> Result<Vec<String>> {
    sim.ask(|client| async move {
        let builder = client.subscription(TOPIC).start(start).window(1, 1 << 20).follow(false);
        let mut subscription = group.into_iter().fold(builder, |it, group| it.group(group)).open().await?;
        let mut values = Vec::new();
        while let Some(record) = subscription.next().await? {
            values.push(value(&record));
            group.inspect(|_| subscription.acknowledge(record.position()));
        }
        subscription.close().await.map(|()| values)
    })
}

fn consume(sim: &mut Simulation, group: &'static str) -> Result<Vec<String>> {
    subscribe(sim, Start::Beginning, Some(group))
}

fn member(sim: &mut Simulation, group: &str) -> Subscriber {
    Subscriber::open(sim, &[1], TOPIC, |it| it.group(group)).unwrap()
}

fn reset(sim: &mut Simulation, reset: GroupReset) {
    sim.ask(|client| async move { client.reset_group(reset).await }).unwrap();
}

/// A group's lag by its description, with which the metric must agree.
fn lag(sim: &mut Simulation, group: &'static str) -> u64 {
    let described = sim.ask(|client| async move { client.describe_group(group).await }).unwrap();
    let lag = described.ranges.iter().map(|range| range.lag.unwrap()).sum();
    let lags = sim.on(1, |backend| async move { backend.delivery.lags(usize::MAX, |_, _| true).await });
    assert_eq!(lags.iter().find(|it| it.group == group).unwrap().records, lag);
    lag
}

#[test]
fn every_kind_of_reader_gets_through_ancestors_that_end_in_a_gap_or_have_nothing_left() {
    let mut sim = stage(elastic());
    let [low, high] = [0, 1].map(key_in_half);
    let overwrite = |sim: &mut Simulation, round| write(sim, &[&format!("{low}={round}"), &format!("{high}={round}")]);
    write(&mut sim, &["kept=first"]);
    overwrite(&mut sim, "a");
    split(&mut sim);
    overwrite(&mut sim, "b");
    sim.ask(|client| async move { client.merge_range(TOPIC, 1).await }).unwrap();
    overwrite(&mut sim, "c");
    overwrite(&mut sim, "d");
    member(&mut sim, "group").close(&mut sim).unwrap();
    reset(&mut sim, GroupReset::new("kafka", TOPIC, ResetTo::Beginning).create(GroupKind::Kafka));
    compact(&mut sim);

    let described = sim.ask(|client| async move { client.describe_topic(TOPIC).await }).unwrap();
    let kept = described.ranges.iter().map(|range| range.segments.iter().map(|it| it.records.unwrap()).sum::<u64>());
    assert_eq!(Vec::from_iter(kept), [1, 0, 0, 2]);
    assert_eq!([lag(&mut sim, "group"), lag(&mut sim, "kafka")], [3, 3]);

    let all = ["first", "d", "d"];
    assert_eq!(read(&mut sim, Start::Beginning).unwrap(), all);
    assert_eq!(subscribe(&mut sim, Start::Beginning, None).unwrap(), all);
    assert_eq!(consume(&mut sim, "group").unwrap(), all);
    assert_eq!(lag(&mut sim, "group"), 0);

    // A reader that follows asks the node to wait for records, which it must not do in an empty ancestor.
    let began = sim.now();
    let followed = sim.ask(|client| async move {
        let mut reader = client.reader(TOPIC).follow(true).open().await?;
        reader.next().await?;
        reader.next().await
    });
    assert_eq!(value(&followed.unwrap().unwrap()), "d");
    assert!(sim.now() - began < SECOND);

    let queue = sim.client().queue("workers", [TOPIC]).ordered(true);
    for expected in all {
        let job = take(&mut sim, &queue, SECOND).unwrap().unwrap();
        assert_eq!((&*value(&job.record), job.skipped), (expected, 0));
        sim.ask(|client| async move { client.ack(&job.receipt).await }).unwrap();
    }
    assert_eq!(lag(&mut sim, "workers"), 0);
}

#[test]
fn only_readers_that_may_have_seen_a_key_are_failed_when_its_tombstone_goes() {
    for is_elastic in [false, true] {
        let mut sim = stage(if is_elastic { elastic() } else { compacted() });
        let unused = cursor_after_one(&mut sim);
        member(&mut sim, "unused").close(&mut sim).unwrap();
        write(&mut sim, &["tea=1"]);
        let slow = cursor_after_one(&mut sim);
        member(&mut sim, "slow").commit_and_leave(&mut sim, 1);
        member(&mut sim, "reset").commit_and_leave(&mut sim, 1);
        reset(&mut sim, GroupReset::new("reset", TOPIC, ResetTo::End));
        if is_elastic {
            split(&mut sim);
        }
        // Each partition's last record is kept, so the tombstone is followed in both.
        let [low, high] = [0, 1].map(|half| format!("{}=x", key_in_half(half)));
        write(&mut sim, &[&low, &high, "tea=", &low, &high, "milk=x"]);
        consume(&mut sim, "quick").unwrap();
        compact(&mut sim);
        sim.restart(1);
        sim.run_until_healthy();

        let refusal = read(&mut sim, slow.clone()).unwrap_err();
        assert_eq!(Some(refusal.kind()), OUT_OF_RANGE);
        assert!(refusal.message().contains("rebuild from the start"), "{refusal}");
        assert_eq!(kind(subscribe(&mut sim, slow.clone(), None)), OUT_OF_RANGE);
        assert_eq!(kind(subscribe(&mut sim, slow, Some("heir"))), OUT_OF_RANGE);
        assert_eq!([kind(consume(&mut sim, "slow")), kind(consume(&mut sim, "slow"))], [OUT_OF_RANGE; 2]);

        let all = ["x"; 3];
        for start in [Start::Beginning, Start::Time(0), unused] {
            assert_eq!(read(&mut sim, start.clone()).unwrap(), all);
            assert_eq!(subscribe(&mut sim, start, None).unwrap(), all);
        }
        reset(&mut sim, GroupReset::new("slow", TOPIC, ResetTo::Beginning));
        for group in ["slow", "unused", "reset", "new"] {
            member(&mut sim, group).commit_and_leave(&mut sim, 1);
            assert_eq!(consume(&mut sim, group).unwrap(), all[1..], "{group}");
        }
        assert_eq!(consume(&mut sim, "quick").unwrap(), [""; 0]);

        let Start::Cursor(text) = cursor_after_one(&mut sim) else { unreachable!() };
        let mut forged: Cursor = text.parse().unwrap();
        forged.set_passes(forged.passes() + 1000);
        assert_eq!(kind(read(&mut sim, Start::Cursor(forged.to_string()))), Some(ErrorKind::InvalidCursor));
    }
}

#[test]
fn a_record_that_is_compacted_away_under_its_lease_is_no_loss_and_its_key_goes_on() {
    let mut sim = stage(compacted().set("queue.max_attempts", "2"));
    write(&mut sim, &["tea=1", "milk=1"]);
    let queue = sim.client().queue("workers", [TOPIC]).ordered(true);
    let nack = |sim: &mut Simulation, receipt: String| {
        sim.ask(|client| async move { client.nack(&receipt, Some(Duration::ZERO)).await }).unwrap();
    };
    let first = take(&mut sim, &queue, SECOND).unwrap().unwrap();
    nack(&mut sim, first.receipt);
    // One has had its last attempt, and the other is to come again.
    let leased = [(); 2].map(|()| take(&mut sim, &queue, SECOND).unwrap().unwrap());
    write(&mut sim, &["tea=2", "milk=2"]);
    compact(&mut sim);
    leased.into_iter().for_each(|job| nack(&mut sim, job.receipt));

    for _ in 0..2 {
        let job = take(&mut sim, &queue, SECOND).unwrap().unwrap();
        assert_eq!((&*value(&job.record), job.attempt, job.skipped), ("2", 1, 0));
    }
    assert_eq!(sim.ask(|client| async move { client.describe_group("workers").await }).unwrap().skipped, 0);
}

#[test]
fn a_dead_letter_without_a_key_gets_one_if_its_topic_is_compacted() {
    let mut sim = stage(TopicOptions::new().set("queue.max_attempts", "1"));
    sim.create_topic("prices.dead-letter", compacted());
    store(&mut sim, TOPIC, [Record::new("bad")]);
    let queue = sim.client().queue("workers", [TOPIC]);
    let job = take(&mut sim, &queue, SECOND).unwrap().unwrap();
    let letter = sim.ask(|client| async move {
        client.nack(&job.receipt, None).await?;
        client.subscription("prices.dead-letter").open().await?.next().await
    });
    assert_eq!(letter.unwrap().unwrap().key.unwrap(), "prices/0/0");
}

#[test]
fn a_record_without_a_key_is_refused_and_its_producer_goes_on_through_changes_of_policy() {
    let mut sim = stage(TopicOptions::new());
    let refusals: Result<_> = sim.ask(|client| async move {
        let producer = client.producer(TOPIC).open().await?;
        let mut refusals = Vec::new();
        for (policy, keyed) in [("compact", "a"), ("compact", "b"), ("delete", "c")] {
            client.alter_topic(TOPIC, TopicOptions::new().set("cleanup.policy", policy)).await?;
            let keyless = async { producer.send(Record::new("keyless")).await?.await };
            refusals.push(keyless.await.err().map(|error| error.message().contains("has no key")));
            producer.send(Record::new(keyed).key(keyed)).await?.await?;
        }
        Ok(refusals)
    });
    assert_eq!(refusals.unwrap(), [Some(true), Some(true), None]);
    assert_eq!(read(&mut sim, Start::Beginning).unwrap(), ["a", "b", "keyless", "c"]);
}

#[test]
fn a_compaction_outlasts_its_clients_timeout_and_the_node_that_was_asked() {
    let setup = Setup::nodes(3).tick(ms(10)).configure(|_, settings| settings.broker.cleaner.interval = SECOND * 20);
    let mut sim = setup.start();
    sim.create_topic(TOPIC, compacted());
    write(&mut sim, &["tea=1", "tea=2"]);
    let client = sim.client_of(&[1, 2], SECOND * 2);
    let compacting = sim.spawn(async move { client.compact_topic(TOPIC).await });
    sim.run_for(SECOND * 3);
    assert!(!compacting.is_finished());

    sim.terminate(1);
    assert!(sim.run_until_or(SECOND * 3, |sim| !sim.is_up(1)), "the node waited for the call");
    sim.start(1);
    assert!(!compacting.is_finished());
    sim.wait(compacting).unwrap();
    assert_eq!(read(&mut sim, Start::Beginning).unwrap(), ["2"]);
}
