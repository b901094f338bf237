//! Native readers of an elastic topic are told of the records that were deleted before they came to them, and of no others.

use std::time::Duration;

use rangelog_client::{ErrorKind, GroupReset, Queue, Record, ResetTo, Start, TopicOptions};
use rangelog_protocol::api::{self, subscribe_response::Event};
use rangelog_tests::simulation::{Release, Setup, Simulation};

use crate::{
    queues::{self, take},
    subscribers::{Bare, Subscriber},
    support::{SECOND, key_in_half, let_days_pass, ms, store},
};

const TOPIC: &str = "clicks";
const GROUP: &str = "billing";

/// One node, and a topic with four records in its one range.
fn stage() -> Simulation {
    stage_of(Release::New)
}

fn stage_of(release: Release) -> Simulation {
    let mut sim = Setup::nodes(1).release(release).tick(ms(10)).start();
    sim.create_topic(TOPIC, TopicOptions::new().elastic(true).set("split.bytes_per_second", "-1"));
    write(&mut sim);
    sim
}

/// Stores two records in each half of the keys.
fn write(sim: &mut Simulation) {
    store(sim, TOPIC, [0, 0, 1, 1].map(|half| Record::new("x").key(key_in_half(half))));
}

fn split(sim: &mut Simulation, range: u32) {
    sim.ask(|client| async move { client.split_range(TOPIC, range).await }).unwrap();
}

fn merge(sim: &mut Simulation, range: u32) {
    sim.ask(|client| async move { client.merge_range(TOPIC, range).await }).unwrap();
}

/// Adds ranges 1 and 2 with two records each, and then range 3 with four.
fn grow(sim: &mut Simulation) {
    split(sim, 0);
    write(sim);
    merge(sim, 1);
    write(sim);
}

fn trim(sim: &mut Simulation, range: u32, offset: u64) {
    sim.ask(|client| async move { client.advance_start(TOPIC, range, offset).await }).unwrap();
}

/// Trims sealed ranges to their ends, and waits until they have left the metadata. Their children must have records.
fn remove(sim: &mut Simulation, ranges: &[u32]) {
    let lineage = |sim: &Simulation| sim.metadata().topic(TOPIC).unwrap().lineage.clone().unwrap();
    for &range in ranges {
        let end = lineage(sim).get(range).unwrap().end.unwrap();
        trim(sim, range, end.0);
    }
    sim.run_until("the ranges were gone", |sim| ranges.iter().all(|&range| lineage(sim).has_forgotten(range)));
    sim.run_for(ms(200));
}

fn restart(sim: &mut Simulation) {
    sim.restart(1);
    sim.run_until_healthy();
}

fn join(sim: &mut Simulation) -> Subscriber {
    Subscriber::open(sim, &[1], TOPIC, |it| it.group(GROUP)).unwrap()
}

/// A member that does not follow reads to the end. Gives how many records it got, and how many it was told were skipped.
fn finish(sim: &mut Simulation) -> (u64, u64) {
    let finished: rangelog_client::Result<_> = sim.ask(|client| async move {
        let mut member = client.subscription(TOPIC).group(GROUP).follow(false).open().await?;
        let mut records = 0;
        while let Some(record) = member.next().await? {
            member.acknowledge(record.position());
            records += 1;
        }
        let skipped = member.skipped();
        member.close().await.map(|()| (records, skipped))
    });
    finished.unwrap()
}

#[test]
fn a_group_is_told_once_of_a_sealed_range_that_was_trimmed_to_its_end() {
    let mut sim = stage();
    join(&mut sim).commit_and_leave(&mut sim, 1);
    // Its children have no records, so it stays for their producers' sake.
    split(&mut sim, 0);
    trim(&mut sim, 0, 4);
    assert_eq!([finish(&mut sim), finish(&mut sim)], [(0, 3), (0, 0)]);
}

#[test]
fn a_group_that_was_idle_through_the_upgrade_is_told_of_ranges_that_it_never_saw() {
    let mut sim = stage_of(Release::Old);
    join(&mut sim).commit_and_leave(&mut sim, 1);
    sim.install(1, Release::New);
    restart(&mut sim);
    let_days_pass(&mut sim, 1);
    grow(&mut sim);
    remove(&mut sim, &[0, 1, 2]);
    trim(&mut sim, 3, 1);
    assert_eq!(finish(&mut sim), (3, 8));
}

#[test]
fn a_group_is_told_which_records_went_with_whole_generations_of_ranges() {
    let mut sim = stage();
    join(&mut sim).commit_and_leave(&mut sim, 1);
    grow(&mut sim);
    restart(&mut sim);
    remove(&mut sim, &[0, 1, 2]);
    trim(&mut sim, 3, 1);
    restart(&mut sim);

    let membership = Some(api::Membership { group: GROUP.to_owned(), ..Default::default() });
    let open = api::Subscription { topic: TOPIC.to_owned(), membership, ..Default::default() };
    let mut member = Bare::open(&mut sim, 1, open);
    sim.run_for(SECOND * 3);
    let skipped = member.hear(&mut sim).unwrap().into_iter().filter_map(|event| match event {
        Event::Skipped(api::Skipped { range, start, end }) => Some((range, start..end)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(skipped), [(0, 1..4), (1, 0..2), (2, 0..2), (3, 0..1)]);
    drop(member);
    assert_eq!(finish(&mut sim), (3, 0));
}

#[test]
fn a_group_that_had_finished_them_or_came_later_or_began_at_the_end_is_told_nothing() {
    let before_removal: [fn(&mut Simulation); 3] = [
        |sim| assert_eq!(finish(sim), (12, 0)),
        |_| (),
        |sim| Subscriber::open(sim, &[1], TOPIC, |it| it.group(GROUP).start(Start::End)).unwrap().close(sim).unwrap(),
    ];
    for (prepare, unread) in before_removal.into_iter().zip([0, 3, 0]) {
        let mut sim = stage();
        grow(&mut sim);
        prepare(&mut sim);
        remove(&mut sim, &[0, 1, 2]);
        trim(&mut sim, 3, 1);
        assert_eq!(finish(&mut sim), (unread, 0));
    }
}

#[test]
fn a_reset_moves_what_a_group_has_to_lose() {
    for (reads_first, to, expected) in [(true, ResetTo::Beginning, (4, 8)), (false, ResetTo::End, (0, 0))] {
        let mut sim = stage();
        join(&mut sim).commit_and_leave(&mut sim, 1);
        grow(&mut sim);
        if reads_first {
            finish(&mut sim);
        }
        sim.ask(|client| async move { client.reset_group(GroupReset::new(GROUP, TOPIC, to)).await }).unwrap();
        remove(&mut sim, &[0, 1, 2]);
        assert_eq!(finish(&mut sim), expected);
    }
}

#[test]
fn a_slow_member_is_told_only_of_what_it_had_not_been_sent_and_goes_on_to_the_children() {
    for is_removed in [false, true] {
        let mut sim = stage();
        write(&mut sim);
        // Its window has room for the first batch alone.
        let mut member = Subscriber::open(&mut sim, &[1], TOPIC, |it| it.group(GROUP).window(1, 1)).unwrap();
        sim.run_for(SECOND);
        split(&mut sim, 0);
        if is_removed {
            write(&mut sim);
            remove(&mut sim, &[0]);
        } else {
            trim(&mut sim, 0, 8);
        }
        let handled = member.drain(&mut sim);
        member.commit(&mut sim, &handled).unwrap();
        write(&mut sim);
        let later = member.drain(&mut sim);
        member.commit(&mut sim, &later).unwrap();

        let of_parent = handled.iter().filter(|record| record.range == 0).count() as u64;
        assert!((1..8).contains(&of_parent), "it was sent {of_parent}");
        assert_eq!((member.client().skipped(), later.len()), (8 - of_parent, 4));
        member.close(&mut sim).unwrap();
        assert_eq!(finish(&mut sim), (0, 0));
    }
}

#[test]
fn a_group_that_has_committed_nothing_in_a_fixed_topic_is_told_too() {
    let mut sim = Setup::nodes(1).tick(ms(10)).start();
    sim.create_topic(TOPIC, TopicOptions::new().ranges(1));
    write(&mut sim);
    trim(&mut sim, 0, 1);
    join(&mut sim).commit_and_leave(&mut sim, 0);
    trim(&mut sim, 0, 3);
    assert_eq!(finish(&mut sim), (1, 2));
}

#[test]
fn a_lone_subscriber_fails_only_if_a_removed_range_had_records_that_it_was_not_sent() {
    for range in [None, Some(0)] {
        let mut sim = stage();
        write(&mut sim);
        let mut subscribers = [1, 100_000].map(|window| {
            let set_up = |it| range.into_iter().fold(it, rangelog_client::SubscriptionBuilder::range);
            Subscriber::open(&mut sim, &[1], TOPIC, |it| set_up(it).window(window, window)).unwrap()
        });
        grow(&mut sim);
        remove(&mut sim, &[0, 1, 2]);

        let [slow, quick] = &mut subscribers;
        let failure = (0..16).find_map(|_| slow.next(&mut sim, SECOND).err());
        assert_eq!(failure.map(|error| error.kind()), Some(ErrorKind::OffsetOutOfRange), "range {range:?}");
        assert_eq!(quick.drain(&mut sim).len(), if range.is_some() { 8 } else { 16 });
    }
}

#[test]
fn a_cursor_that_had_read_everything_resumes_however_old_the_empty_ranges_after_it_are() {
    let mut sim = stage();
    let mut subscriber = Subscriber::open(&mut sim, &[1], TOPIC, |it| it).unwrap();
    subscriber.take(&mut sim, 4);
    let cursor = Start::Cursor(subscriber.client().cursor().unwrap());
    split(&mut sim, 0);
    merge(&mut sim, 1);
    let_days_pass(&mut sim, 8);
    write(&mut sim);
    sim.run_until("range 0 was gone", |sim| sim.metadata().topic(TOPIC).unwrap().ranges.get(0).is_none());
    sim.run_for(SECOND * 5);

    let mut subscriber = Subscriber::open(&mut sim, &[1], TOPIC, |it| it.start(cursor)).unwrap();
    assert_eq!(subscriber.drain(&mut sim).len(), 4);
}

fn workers(sim: &mut Simulation, is_ordered: bool) -> Queue {
    sim.client().queue(GROUP, [TOPIC]).ordered(is_ordered)
}

/// Finishes up to `most` records, and gives how many that were, and how many were reported as skipped.
fn work(sim: &mut Simulation, queue: &Queue, most: usize) -> (usize, u64) {
    let (offsets, skipped) = queues::work(sim, queue, most);
    (offsets.len(), skipped)
}

#[test]
fn a_queue_counts_what_went_with_whole_generations_of_ranges_and_nothing_that_it_had_finished() {
    for is_ordered in [false, true] {
        for (finished, expected) in [(1, (3, 8)), (12, (0, 0))] {
            let mut sim = stage();
            let queue = workers(&mut sim, is_ordered);
            work(&mut sim, &queue, 1);
            grow(&mut sim);
            work(&mut sim, &queue, finished - 1);
            restart(&mut sim);
            remove(&mut sim, &[0, 1, 2]);
            trim(&mut sim, 3, 1);
            assert_eq!(work(&mut sim, &queue, 12), expected);
            let described = sim.ask(|client| async move { client.describe_group(GROUP).await }).unwrap();
            assert_eq!(described.skipped, expected.1);
        }
    }
}

#[test]
fn a_record_that_is_with_a_worker_when_its_range_is_removed_is_lost_only_if_the_worker_fails() {
    for is_ordered in [false, true] {
        for succeeds in [true, false] {
            let mut sim = stage();
            let queue = workers(&mut sim, is_ordered);
            work(&mut sim, &queue, 3);
            let job = take(&mut sim, &queue, Duration::ZERO).unwrap().unwrap();
            split(&mut sim, 0);
            write(&mut sim);
            remove(&mut sim, &[0]);
            restart(&mut sim);
            if is_ordered {
                assert_eq!(take(&mut sim, &queue, Duration::ZERO), Ok(None), "its key is still with the worker");
            }

            let settled = sim.ask(|client| async move {
                if succeeds { client.ack(&job.receipt).await } else { client.nack(&job.receipt, None).await }
            });
            assert_eq!(settled, Ok(()));
            assert_eq!(work(&mut sim, &queue, 12), (4, u64::from(!succeeds)));
        }
    }
}
