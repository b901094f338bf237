//! Elastic topics: what a split or a merge refuses, and what producers and readers make of one.

use std::collections::BTreeSet;

use futures::future::join;
use rangelog_client::{Client, ErrorKind, Record, Recovery, Result, Start, State, TopicOptions};
use rangelog_protocol::api;
use rangelog_runtime::Sabotage;
use rangelog_tests::{
    simulation::{Release, Setup, Simulation},
    workload::Subject,
};

use crate::support::{SECOND, key_in_half, ms, send_all};

const TOPIC: &str = "clicks";

fn by_hand() -> TopicOptions {
    TopicOptions::new().elastic(true).set("split.bytes_per_second", "-1")
}

fn start(options: TopicOptions) -> (Simulation, Subject) {
    Setup::nodes(3).tick(ms(2)).start_with_topic(TOPIC, options)
}

/// A key in the lower half of all hashes, and one in the upper.
fn two_keys() -> [String; 2] {
    [0, 1].map(key_in_half)
}

/// Stores `value` under both keys.
async fn write(client: &Client, value: i64) -> Result<()> {
    let records = two_keys().map(|key| Record::new(value.to_string()).key(key).timestamp(value));
    send_all(client.producer(TOPIC), records.into()).await
}

/// The values from `start` on, sorted, and the cursor after them.
async fn read(client: &Client, start: Start) -> Result<(String, Start)> {
    let mut reader = client.reader(TOPIC).start(start).open().await?;
    let mut values = Vec::new();
    while let Some(record) = reader.next().await? {
        values.extend(record.value.unwrap());
    }
    values.sort_unstable();
    Ok((String::from_utf8(values).unwrap(), Start::Cursor(reader.cursor())))
}

fn ranges(sim: &mut Simulation) -> Vec<(u32, State)> {
    let described = sim.ask(|client| async move { client.describe_topic(TOPIC).await }).unwrap();
    described.ranges.iter().map(|range| (range.range, range.state)).collect()
}

fn active_count(sim: &Simulation) -> usize {
    sim.metadata().topic(TOPIC).unwrap().lineage.as_ref().unwrap().active().len()
}

#[test]
fn of_two_splits_at_once_one_wins_and_the_children_go_to_different_nodes() {
    let (mut sim, topic) = start(by_hand());
    let [one, other] = [1, 2].map(|node| sim.client_of(&[node], SECOND * 10));
    let (first, second) = sim.run(async move { join(one.split_range(TOPIC, 0), other.split_range(TOPIC, 0)).await });
    let outcomes = [first, second].map(|it| it.map(|split| split.children).map_err(|error| error.kind()));
    assert!(outcomes.contains(&Ok(vec![1, 2])) && outcomes.contains(&Err(ErrorKind::Conflict)), "{outcomes:?}");
    assert_eq!(ranges(&mut sim), [(0, State::Sealed), (1, State::Active), (2, State::Active)]);
    assert_ne!(sim.primary(&topic, 1), sim.primary(&topic, 2));
}

#[test]
fn what_an_elastic_topic_cannot_do_is_refused_with_the_reason() {
    let (mut sim, _) = start(by_hand());
    sim.create_topic("orders", TopicOptions::new());
    let of_one_partition = by_hand().set("kafka.partitions", "1");
    sim.create_topic("single", of_one_partition.clone());
    let refusals = sim.ask(|client| async move {
        write(&client, 1).await.unwrap();
        client.split_range(TOPIC, 0).await.unwrap();
        client.split_range(TOPIC, 2).await.unwrap();
        write(&client, 2).await.unwrap();
        let alone = client.reader(TOPIC).range(1).open().await.unwrap().cursor();
        let producer = client.producer(TOPIC).open().await.unwrap();
        [
            (client.split_range("orders", 0).await.err(), "it is partitioned"),
            (client.split_range(TOPIC, 0).await.err(), "range 0 is sealed"),
            (client.split_range(TOPIC, 9).await.err(), "the active ranges are 1, 3, 4"),
            (client.split_range("single", 0).await.err(), "set split.within_partitions=true"),
            (client.create_topic("views", of_one_partition.ranges(2)).await.err(), "Kafka's clients could not read"),
            (client.merge_range(TOPIC, 1).await.err(), "has split further, into ranges 3, 4"),
            (client.alter_topic(TOPIC, TopicOptions::new().ranges(9)).await.err(), "split or merge its ranges"),
            (client.alter_topic(TOPIC, TopicOptions::new().set("kafka.partitions", "8")).await.err(), "cannot change"),
            (client.create_topic("views", by_hand().elastic(false)).await.err(), "created with --elastic"),
            (client.alter_topic("orders", TopicOptions::new().set("split.max_ranges", "8")).await.err(), "--elastic"),
            (client.advance_start(TOPIC, 1, 1).await.err(), "follows range 0, which still has records"),
            (read(&client, Start::Cursor(alone)).await.err(), "is of range 1 alone"),
            (producer.send(Record::new("x").key("k").range(1)).await.err(), "keys choose the ranges"),
            (producer.send(Record::new("x").range(0)).await.err(), "no active range 0"),
        ]
    });
    for (refusal, reason) in refusals {
        assert!(refusal.as_ref().is_some_and(|error| error.message().contains(reason)), "{refusal:?} lacks {reason:?}");
    }
}

#[test]
fn a_retry_that_straddles_a_merge_and_a_split_stores_only_the_part_that_was_missing() {
    let (mut sim, topic) = start(by_hand().ranges(2).replicas(1));
    let lower = sim.primary(&topic, 0);
    let upper = sim.primary(&topic, 1);
    let record = |key: String| api::Record { key: Some(key.into()), value: Some("x".into()), ..Default::default() };
    let records = [two_keys(), two_keys()].concat().into_iter().map(record).collect();
    let sequence = Some(api::Sequence { producer_id: 9, number: 4 });
    let request = api::ProduceRequest { topic: TOPIC.to_owned(), records, sequence, ..Default::default() };
    let send = |sim: &mut Simulation| {
        let mut node = sim.stub(lower);
        let request = request.clone();
        let response = sim.run(async move { node.produce(request).await }).map(tonic::Response::into_inner);
        response.map(|it| (Vec::from_iter(it.positions.iter().map(|at| (at.range, at.offset))), it.duplicate))
    };

    sim.crash(upper);
    assert!(send(&mut sim).unwrap_err().message().contains("some of the records may be stored"));
    sim.start(upper);
    sim.run_until_healthy();
    sim.ask(|client| async move { client.merge_range(TOPIC, 0).await }).unwrap();
    let places = vec![(0, 0), (2, 0), (0, 1), (2, 1)];
    assert_eq!(send(&mut sim).unwrap(), (places.clone(), false));
    sim.ask(|client| async move { client.split_range(TOPIC, 2).await }).unwrap();
    assert_eq!(send(&mut sim).unwrap(), (places, true));
    assert_eq!(sim.ask(|client| async move { read(&client, Start::Beginning).await }).unwrap().0, "xxxx");
}

#[test]
fn a_merge_is_called_off_rather_than_let_a_stuck_half_hold_up_the_other() {
    let (mut sim, topic) = start(by_hand().ranges(2).replicas(1));
    let stuck = (0..2).find(|&range| Some(sim.primary(&topic, range)) != sim.leader()).unwrap();
    let client = sim.client_of(&[sim.primary(&topic, 1 - stuck)], SECOND * 3);
    sim.freeze(sim.primary(&topic, stuck));
    let (merged, stored) = sim.run(async move {
        let producer = client.producer(TOPIC).open().await.unwrap();
        let write = async {
            tokio::time::sleep(ms(200)).await;
            producer.send(Record::new("x").key(key_in_half(1 - stuck))).await?.await
        };
        join(client.merge_range(TOPIC, 0), write).await
    });
    assert!(merged.is_err(), "{merged:?}");
    assert_eq!(stored.unwrap().range, 1 - stuck);
}

#[test]
fn a_reader_begins_at_an_old_cursor_a_time_or_the_end_whatever_has_happened_since() {
    let (mut sim, _) = start(by_hand());
    let seen = sim.ask(|client| async move {
        write(&client, 1).await?;
        let (_, old) = read(&client, Start::Beginning).await?;
        write(&client, 2).await?;
        client.split_range(TOPIC, 0).await?;
        write(&client, 3).await?;
        let (none, end) = read(&client, Start::End).await?;
        client.merge_range(TOPIC, 2).await?;
        write(&client, 4).await?;
        let mut seen = vec![none];
        for start in [old, Start::Time(3), end] {
            seen.push(read(&client, start).await?.0);
        }
        Result::Ok(seen)
    });
    assert_eq!(seen.unwrap_or_else(|error: rangelog_client::Error| panic!("{error}")), ["", "223344", "3344", "44"]);
}

#[test]
fn a_member_that_does_not_follow_stops_only_after_the_newest_range() {
    let (mut sim, _) = start(by_hand());
    let drained: Result<_> = sim.ask(|client| async move {
        write(&client, 1).await?;
        client.split_range(TOPIC, 0).await?;
        write(&client, 2).await?;
        client.merge_range(TOPIC, 1).await?;
        client.split_range(TOPIC, 3).await?;
        write(&client, 3).await?;
        let mut member = client.subscription(TOPIC).group("g").follow(false).open().await?;
        let mut values = Vec::new();
        while let Some(record) = member.next().await? {
            member.acknowledge(record.position());
            values.extend(record.value.unwrap());
        }
        member.close().await?;
        Ok((values, BTreeSet::from_iter(client.describe_group("g").await?.ranges.iter().map(|range| range.lag))))
    });
    assert_eq!(drained, Ok((b"112233".to_vec(), [Some(0)].into())));
}

#[test]
fn retention_removes_a_drained_ancestor_and_only_a_cursor_that_had_not_finished_it_fails() {
    let (mut sim, _) = start(by_hand().set("retention.ms", "-1"));
    let cursors: Result<_> = sim.ask(|client| async move {
        write(&client, 1).await?;
        let (_, behind) = read(&client, Start::Beginning).await?;
        write(&client, 2).await?;
        let (_, through) = read(&client, Start::Beginning).await?;
        client.split_range(TOPIC, 0).await?;
        write(&client, 3).await?;
        client.alter_topic(TOPIC, TopicOptions::new().set("retention.ms", "1d")).await?;
        Ok([behind, through])
    });
    crate::support::let_days_pass(&mut sim, 2);
    sim.run_until("range 0 was gone", |sim| sim.metadata().topic(TOPIC).unwrap().ranges.get(0).is_none());
    assert_eq!(ranges(&mut sim), [(1, State::Active), (2, State::Active)]);
    let [behind, through] = cursors.unwrap();
    let from =
        |start| sim.ask(|client| async move { read(&client, start).await }).map(|it| it.0).map_err(|it| it.kind());
    let expected = [Err(ErrorKind::OffsetOutOfRange), Ok("33".to_owned()), Ok("33".to_owned())];
    assert_eq!([behind, through, Start::Beginning].map(from), expected);
}

#[test]
fn a_cursor_in_ranges_that_a_recovery_gave_up_does_not_resume_in_later_ones() {
    let (mut sim, _) = start(by_hand());
    sim.ask(|client| async move { write(&client, 1).await }).unwrap();
    sim.run_until_healthy();
    let survivor = sim.others(&[sim.leader().unwrap()])[0];
    let lost = sim.others(&[survivor]);
    sim.crash(survivor);
    let client = sim.client_of(&lost, SECOND * 30);
    let cursor = sim.run(async move {
        client.split_range(TOPIC, 0).await?;
        write(&client, 2).await?;
        read(&client, Start::Beginning).await
    });
    lost.iter().for_each(|&node| sim.crash(node));
    sim.start(survivor);
    sim.run_for(SECOND * 2);

    let named = lost.iter().copied().fold(Recovery::new(), Recovery::lost_node);
    let client = sim.client_of(&[survivor], SECOND * 30);
    let cursor = cursor.unwrap().1;
    let (resumed, afresh) = sim.run(async move {
        client.recover(named.accept_loss(true)).await.unwrap();
        write(&client, 3).await.unwrap();
        client.split_range(TOPIC, 0).await.unwrap();
        write(&client, 4).await.unwrap();
        join(read(&client, cursor), read(&client, Start::Beginning)).await
    });
    assert_eq!(resumed.map(|it| it.0).map_err(|it| it.kind()), Err(ErrorKind::OffsetOutOfRange));
    assert_eq!(afresh.unwrap().0, "113344");
}

#[test]
fn the_ranges_follow_the_load_but_not_one_hot_key() {
    let options = TopicOptions::new().elastic(true).set("split.bytes_per_second", "4KiB");
    let (mut sim, _) = start(options.set("split.after.ms", "1s").set("merge.after.ms", "1s"));
    sim.set_tick(ms(10));
    let load = |sim: &mut Simulation, keys: u32| {
        sim.ask(|client| async move {
            let producer = client.producer(TOPIC).open().await.unwrap();
            for round in 0..30 {
                let record = |index: u32| Record::new(vec![0; 100]).key(((round * 20 + index) % keys).to_string());
                producer.send_all((0..20).map(record)).await.unwrap();
                tokio::time::sleep(ms(200)).await;
            }
            producer.flush().await.unwrap();
        });
        active_count(sim)
    };
    assert_eq!([load(&mut sim, 1), load(&mut sim, 600)], [1, 4]);
    sim.run_until("they had merged again", |sim| active_count(sim) == 1);
}

#[test]
fn the_checker_notices_each_planted_fault() {
    let verdict = |release, sabotage: Option<Sabotage>, seed| {
        let mut sim = Setup::nodes(1).seed(seed).tick(ms(10)).release(release).sabotage(sabotage).start();
        let keyed = sim.start_keyed(1);
        if release == Release::Old {
            keyed.begin_at_old_level(false);
        }
        let run = std::panic::AssertUnwindSafe(|| {
            sim.run_for(SECOND * 15);
            sim.stop_keyed(keyed, matches!(sabotage, None | Some(Sabotage::StopAtGap)))
        });
        std::panic::catch_unwind(run).unwrap_or_else(|panic| Err(*panic.downcast::<String>().unwrap()))
    };
    assert!([Release::Old, Release::New].into_iter().all(|release| verdict(release, None, 0).unwrap() > 100));
    for (release, sabotage, signs) in [
        (Release::New, Sabotage::InheritNoProducers, &["duplicated"][..]),
        (Release::New, Sabotage::ChildrenBeforeParents, &["overtook"]),
        (Release::New, Sabotage::PartitionTakesAnySequence, &["of producer 3"]),
        (Release::New, Sabotage::ForgetPartitionEnds, &["Kafka's consumer", "out of range"]),
        (Release::Old, Sabotage::DivideUnproven, &["of producer 3"]),
        (Release::Old, Sabotage::StopAtGap, &["Kafka's consumer never got"]),
    ] {
        let why = (0..4).find_map(|seed| verdict(release, Some(sabotage), seed).err()).unwrap_or_default();
        assert!(signs.iter().any(|sign| why.contains(sign)), "{sabotage:?} gave {why:?}");
    }
}
