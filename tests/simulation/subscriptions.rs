//! Subscriptions outside a group: records are pushed at once, under a window, through any failure of another node.

use std::sync::atomic::Ordering::Relaxed;

use rangelog_broker::Sources;
use rangelog_client::{ErrorKind, Start, TopicOptions};
use rangelog_protocol::api::{self, subscription::From};
use rangelog_tests::{
    simulation::{Host, Setup, Simulation},
    workload::Subject,
};

use crate::{
    counters::Counters,
    subscribers::{Bare, EVENTUALLY, PROMPTLY, Subscriber, offsets, produce, pushed},
    support::{SECOND, ms},
};

/// A topic with one copy, and a node that can learn of its commits only by being notified.
fn with_outsider() -> (Simulation, Subject, Host) {
    let sources = Sources { reconcile: false, ..Sources::default() };
    let mut sim = Setup::nodes(2).configure(move |_, settings| settings.broker.sources = sources).start();
    let topic = sim.create_topic("orders", TopicOptions::new().replicas(1));
    let outsider = sim.others(&[sim.primary(&topic, 0)])[0];
    (sim, topic, outsider)
}

fn orders() -> api::Subscription {
    api::Subscription { topic: "orders".to_owned(), ..Default::default() }
}

#[test]
fn a_commit_at_any_moment_of_a_read_is_not_missed_by_the_wait_that_follows() {
    let (mut sim, topic, outsider) = with_outsider();
    let primary = sim.primary(&topic, 0);
    let mut subscriber = Subscriber::open(&mut sim, &[outsider], "orders", |it| it).unwrap();
    // A fetch now takes 20 ms, and the second record's notification comes before, during or after that of the first.
    sim.network().delay(outsider, primary, ms(20));
    for gap in (0..60).step_by(3) {
        let [first, second] = [(); 2].map(|()| sim.writer(&topic, primary, SECOND));
        let first = sim.spawn_send(first, 0);
        sim.run_for(ms(gap));
        let second = sim.spawn_send(second, 0);
        let mut stored = [first, second].map(|send| sim.wait(send).unwrap());
        stored.sort_unstable();
        assert_eq!(offsets(&subscriber.drain(&mut sim)), stored, "{gap} ms apart");
    }
}

#[test]
fn a_commit_at_any_moment_of_subscribing_is_not_missed() {
    let (mut sim, topic, outsider) = with_outsider();
    let primary = sim.primary(&topic, 0);
    for (offset, gap) in (0..20).map(|it| (it, ms(it))) {
        let writer = sim.writer(&topic, primary, SECOND);
        let builder = sim.client_of(&[outsider], SECOND).subscription("orders").range(0).start(Start::Offset(offset));
        let first = sim.spawn(async move { builder.open().await?.next().await });
        sim.run_for(gap);
        sim.wait(sim.spawn_send(writer, 0)).unwrap();
        assert!(sim.run_until_or(PROMPTLY, |_| first.is_finished()), "{gap:?} after it began");
        assert_eq!(sim.wait(first).unwrap().unwrap().offset, offset);
    }
}

#[test]
fn idle_and_stalled_subscribers_cause_no_reads() {
    let counters = Counters::default();
    let _recording = metrics::set_default_local_recorder(&counters);
    let fetches = || counters.named("rangelog_fetches_total").load(Relaxed);
    let probes = || counters.named("rangelog_demand_probe_calls_total").load(Relaxed);
    let (mut sim, topic, outsider) = with_outsider();
    produce(&mut sim, &topic, 20);
    let mut idle = Subscriber::open(&mut sim, &[outsider], "orders", |it| it).unwrap();
    let mut stalled = Subscriber::open(&mut sim, &[outsider], "orders", |it| it.window(1, 1)).unwrap();
    assert_eq!(idle.drain(&mut sim).len(), 20);

    let before = (fetches(), probes());
    sim.run_for(SECOND * 6);
    assert!((fetches(), probes()) == before && before.1 > 0);

    // A member renews its lease, for which the coordinator confirms itself, but it fetches nothing either.
    let mut member = Subscriber::open(&mut sim, &[outsider], "orders", |it| it.group("billing")).unwrap();
    assert_eq!(member.drain(&mut sim).len(), 20);
    let before = fetches();
    sim.run_for(SECOND * 6);
    assert_eq!(fetches(), before);

    assert_eq!(offsets(&stalled.drain(&mut sim)), Vec::from_iter(0..20));
    assert_eq!(fetches(), before + 19, "the stalled one had fetched only its window");
}

#[test]
fn the_bare_api_sends_exactly_its_window_and_a_cursor_that_resumes_after_it() {
    let (mut sim, topic, outsider) = with_outsider();
    let witness = sim.witness(&topic, &[outsider]);
    sim.run(async move {
        let mut writer = witness.writer().await.unwrap();
        let mut sent = Vec::new();
        for _ in 0..10 {
            sent.push(writer.send(0, 0).await);
        }
        futures::future::try_join_all(sent).await.unwrap();
    });
    let heard = |sim: &mut Simulation, bare: &mut Bare| {
        let events = bare.hear(sim).unwrap();
        let offsets = Vec::from_iter(pushed(&events).flat_map(|it| &it.records).map(|record| record.offset));
        (offsets, pushed(&events).last().unwrap().cursor.clone())
    };
    let mut bare = Bare::open(&mut sim, outsider, api::Subscription { window_records: Some(3), ..orders() });
    assert_eq!(heard(&mut sim, &mut bare).0, [0, 1, 2]);
    bare.say(api::SubscribeRequest { credit: Some(api::Credit { records: 2, bytes: 0 }), ..Default::default() });
    let (offsets, cursor) = heard(&mut sim, &mut bare);
    assert_eq!(offsets, [3, 4]);

    let mut resumed = Bare::open(&mut sim, 1, api::Subscription { from: Some(From::Cursor(cursor)), ..orders() });
    assert_eq!(heard(&mut sim, &mut resumed).0, [5, 6, 7, 8, 9]);
}

#[test]
fn a_subscriber_waits_for_its_topic_follows_new_ranges_and_is_told_of_the_deletion() {
    let mut sim = Simulation::with_nodes(2);
    let mut early = Subscriber::open(&mut sim, &[2], "orders", |it| it.wait_for_topic(true).start(Start::End)).unwrap();
    assert_eq!(early.next(&mut sim, SECOND), Ok(None));

    let mut topic = sim.create_topic("orders", TopicOptions::new());
    sim.produce(&topic, 0).unwrap();
    sim.ask(|client| async move { client.alter_topic("orders", TopicOptions::new().ranges(2)).await }).unwrap();
    topic.ranges = 2;
    sim.produce(&topic, 1).unwrap();
    assert_eq!(Vec::from_iter(early.drain(&mut sim).iter().map(|it| (it.range, it.offset))), [(0, 0), (1, 0)]);

    sim.ask(|client| async move { client.delete_topic("orders").await }).unwrap();
    assert_eq!(early.next(&mut sim, PROMPTLY).map_err(|error| error.kind()), Err(ErrorKind::UnknownTopic));
}

#[test]
fn a_subscriber_leaves_a_node_that_is_cut_off_and_gets_each_record_once() {
    let mut sim = Simulation::with_nodes(3);
    let topic = sim.create_topic("orders", TopicOptions::new());
    let mut subscriber = Subscriber::open(&mut sim, &[1, 2, 3], "orders", |it| it).unwrap();
    produce(&mut sim, &topic, 3);
    assert_eq!(offsets(&subscriber.take(&mut sim, 2)), [0, 1]);

    sim.isolate(1);
    sim.produce_through(&[2, 3], &topic, 0).unwrap();
    assert_eq!(offsets(&subscriber.take(&mut sim, 2)), [2, 3]);
    assert_eq!(subscriber.next(&mut sim, SECOND), Ok(None));
}

#[test]
fn a_subscriber_that_trimming_overtakes_is_told_so() {
    let (mut sim, topic, outsider) = with_outsider();
    produce(&mut sim, &topic, 10);
    let mut slow = Subscriber::open(&mut sim, &[outsider], "orders", |it| it.window(1, 1)).unwrap();
    sim.run_for(PROMPTLY);
    sim.ask(|client| async move { client.advance_start("orders", 0, 5).await }).unwrap();
    sim.run_for(PROMPTLY);
    assert_eq!(offsets(&slow.take(&mut sim, 1)), [0]);
    let error = slow.next(&mut sim, EVENTUALLY).unwrap_err();
    assert!(error.kind() == ErrorKind::OffsetOutOfRange && error.message().contains("begins at 5"), "{error}");
}

#[test]
fn each_bad_subscription_is_refused_with_its_cause() {
    let mut sim = Simulation::with_nodes(1);
    sim.create_topic("orders", TopicOptions::new());
    sim.create_topic("refunds", TopicOptions::new());
    let foreign = Subscriber::open(&mut sim, &[1], "refunds", |it| it).unwrap().client().cursor().unwrap();
    let member = |group: &str, replaces: &str| {
        let membership =
            api::Membership { group: group.to_owned(), replaces: replaces.to_owned(), ..Default::default() };
        api::Subscription { membership: Some(membership), ..orders() }
    };
    let from = |from| api::Subscription { from: Some(from), ..orders() };
    let internal = api::Subscription { topic: "#groups".to_owned(), wait_for_topic: true, ..orders() };
    let member_from_foreign = api::Subscription { from: Some(From::Cursor(foreign.clone())), ..member("g", "") };
    let member_of_one_range = api::Subscription { range: Some(0), ..member("g", "") };
    for (open, kind, words) in [
        (api::Subscription { topic: "odrers".to_owned(), ..orders() }, ErrorKind::UnknownTopic, "odrers"),
        (internal, ErrorKind::InvalidArgument, "name"),
        (api::Subscription { window_records: Some(0), ..orders() }, ErrorKind::InvalidArgument, "0 records"),
        (api::Subscription { window_bytes: Some(0), ..orders() }, ErrorKind::InvalidArgument, "0 bytes"),
        (api::Subscription { window_records: Some(u32::MAX), ..orders() }, ErrorKind::InvalidArgument, "1 to 1000000"),
        (api::Subscription { window_bytes: Some(u32::MAX), ..orders() }, ErrorKind::InvalidArgument, "1 to 64MiB"),
        (api::Subscription { range: Some(1), ..orders() }, ErrorKind::UnknownRange, "no range 1"),
        (api::Subscription { range: Some(0), ..from(From::Offset(1)) }, ErrorKind::OffsetOutOfRange, "past the end"),
        (from(From::Cursor(foreign)), ErrorKind::InvalidCursor, "another topic"),
        (member_from_foreign, ErrorKind::InvalidCursor, "another topic"),
        (member("", ""), ErrorKind::InvalidArgument, "0 bytes long"),
        (member("g", "nobody"), ErrorKind::InvalidArgument, "no member to replace"),
        (member_of_one_range, ErrorKind::InvalidArgument, "either a range or a group"),
    ] {
        let error = Bare::open(&mut sim, 1, open).hear(&mut sim).unwrap_err();
        assert!(error.kind() == kind && error.message().contains(words), "{words}: {error:?}");
    }
    assert_eq!(sim.ask(|client| async move { client.list_groups().await }), Ok(Vec::new()));
}
