//! A reconciler with clients that do as they are told, and a table that it can be restored from at any step.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use rangelog_peer::messages::{ConsumerHeartbeatRequest, MemberHeartbeat, PartitionList, TopicNames};
use rangelog_protocol::{TopicId, group::GroupSettings};

use super::*;
use crate::{
    assignment::{AWAY_EPOCH, LEAVING_EPOCH, by_topic, each_of},
    table::{
        Table,
        tests::{Rows, assert_refuses, rows_of, table_of},
    },
};

const TOPIC: TopicId = TopicId(1);
const SESSION: Duration = Duration::from_secs(45);
const INTERVAL: Duration = Duration::from_secs(5);
const REBALANCE_MS: u32 = 60_000;

struct OneTopic {
    partitions: u32,
    has_changed: bool,
}

impl World for OneTopic {
    fn topics_of(&mut self, _: &Subscription) -> Arc<Topics> {
        Arc::new([(TOPIC, self.partitions)].into())
    }

    fn has_changed(&mut self) -> bool {
        mem::take(&mut self.has_changed)
    }

    fn has_room(&self, _: usize) -> bool {
        true
    }
}

#[derive(Default)]
struct Client {
    instance: Option<String>,
    epoch: i32,
    owns: Partitions,
}

struct Story {
    group: Reconciler,
    table: Table,
    world: OneTopic,
    now: Instant,
    clients: BTreeMap<String, Client>,
}

impl Story {
    /// These members have joined, and each holds its share.
    fn settled(partitions: u32, members: &[&str]) -> Self {
        let world = OneTopic { partitions, has_changed: false };
        let table = table_of(&[(b"\x00", b"\x02")]);
        let mut story =
            Self { group: Reconciler::default(), table, world, now: Instant::now(), clients: BTreeMap::new() };
        members.iter().for_each(|id| story.beat(id).unwrap());
        story.settle();
        story
    }

    fn settle(&mut self) {
        for _ in 0..4 {
            Vec::from_iter(self.clients.keys().cloned()).iter().for_each(|id| self.beat(id).unwrap());
        }
        assert_ne!(self.group.phase(), ClassicPhase::Reconciling);
    }

    /// Gives the epoch and the assignment of an answer that the client does not get.
    fn send(&mut self, id: &str, epoch: Option<i32>) -> Result<(i32, Partitions), Verdict> {
        let client = self.clients.entry(id.to_owned()).or_default();
        let heartbeat = MemberHeartbeat {
            member: id.to_owned(),
            epoch: epoch.unwrap_or(client.epoch),
            topics: Some(TopicNames { names: vec!["t".to_owned()] }),
            ..Default::default()
        };
        let request = ConsumerHeartbeatRequest {
            heartbeat: Some(heartbeat),
            instance: client.instance.clone(),
            rebalance_timeout_ms: Some(REBALANCE_MS),
            owned: Some(PartitionList { topics: by_topic(client.owns.iter().copied()) }),
            ..Default::default()
        };
        let reply = self.group.heartbeat(self.now, &request, GroupSettings::default().consumer, &mut self.world);
        self.pass(Duration::ZERO);
        reply.map(|reply| (reply.epoch, each_of(&reply.assignment.unwrap_or_default().topics).collect()))
    }

    fn beat(&mut self, id: &str) -> Result<(), Verdict> {
        let (epoch, owns) = self.send(id, None)?;
        self.clients.entry(id.to_owned()).and_modify(|client| (client.epoch, client.owns) = (epoch, owns));
        Ok(())
    }

    fn leave(&mut self, id: &str, epoch: i32) {
        _ = self.send(id, Some(epoch));
        self.clients.remove(id);
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.group.advance(self.now, SESSION, &mut self.world);
        self.group.store(&mut self.table);
    }

    fn fail_over(&mut self) {
        self.group = Reconciler::restore(&self.table, self.now).unwrap();
        self.world.has_changed = true;
        self.pass(Duration::ZERO);
    }

    fn owned(&self, id: &str) -> Vec<u32> {
        self.clients[id].owns.iter().map(|&(_, partition)| partition).collect()
    }

    fn commit(&self, member: &str, generation: i32, partition: u32) -> Result<(), Verdict> {
        self.group.allow_commit(Sender { member, instance: None, generation }, [(TOPIC, partition)].into_iter())
    }
}

#[test]
fn a_newcomer_gets_a_partition_only_once_its_owner_has_released_it() {
    let mut story = Story::settled(2, &["a"]);
    story.beat("b").unwrap();
    story.beat("a").unwrap();
    story.fail_over();
    story.beat("b").unwrap();
    assert_eq!((story.owned("a"), story.owned("b")), (vec![0], vec![]));
    assert_eq!(story.commit("a", 1, 1), Ok(()));

    story.beat("a").unwrap();
    story.beat("b").unwrap();
    assert_eq!((story.owned("b"), story.group.phase()), (vec![1], ClassicPhase::Stable));
    assert_eq!([0, 1].map(|partition| story.commit("a", 1, partition)), [Ok(()), Err(Verdict::StaleEpoch)]);
    assert_eq!(story.commit("a", 3, 0), Err(Verdict::StaleEpoch));
    story.beat("a").unwrap();
    assert_eq!(story.send("a", Some(1)), Err(Verdict::FencedEpoch), "that heartbeat has been overtaken");
}

#[test]
fn a_member_that_sends_heartbeats_and_never_releases_is_removed_in_its_rebalance_timeout() {
    let mut story = Story::settled(2, &["a"]);
    for _ in (0..REBALANCE_MS).step_by(INTERVAL.as_millis() as usize) {
        story.beat("b").unwrap();
        assert_eq!(story.send("a", None).map(|(_, assigned)| assigned.len()), Ok(1));
        story.pass(INTERVAL);
    }
    story.beat("b").unwrap();
    assert_eq!((story.owned("b"), story.beat("a")), (vec![0, 1], Err(Verdict::UnknownMember)));
}

#[test]
fn a_shorter_session_timeout_counts_only_from_a_members_next_heartbeat() {
    let mut story = Story::settled(2, &["a"]);
    story.group.advance(story.now + INTERVAL, INTERVAL / 2, &mut story.world);
    assert_eq!(story.beat("a"), Ok(()));
}

#[test]
fn a_static_member_comes_back_to_its_partitions_and_disturbs_nobody() {
    let mut story = Story::settled(4, &["a"]);
    let as_instance = || Client { instance: Some("i".to_owned()), ..Client::default() };
    story.clients.insert("b".to_owned(), as_instance());
    story.settle();
    let before = (story.owned("b"), story.group.epoch);

    story.clients.insert("c".to_owned(), as_instance());
    assert_eq!(story.beat("c"), Err(Verdict::UnreleasedInstance));
    story.leave("b", AWAY_EPOCH);
    story.fail_over();
    story.beat("c").unwrap();
    assert_eq!((story.owned("c"), story.group.epoch), before);
    story.clients.insert("b".to_owned(), Client { epoch: before.1, ..as_instance() });
    assert_eq!(story.beat("b"), Err(Verdict::Fenced));
}

#[test]
fn rows_have_the_bytes_of_level_two_and_an_unknown_one_is_refused() {
    const LEVEL_TWO: Rows = &[
        (b"\x00", b"\x02"),
        (b"\x03\x03", b"\0\0\0\x01"),
        (
            b"\x03\x04a",
            b"\x0a\x09\x28\xe0\xd4\x03\x32\x03\x0a\x01t\x10\x01\x18\x01\x2a\x0a\x08\x01\x12\x06\x08\x01\x12\x02\0\x01\x3a\x06\x08\x01\x12\x02\0\x01",
        ),
    ];
    assert_eq!(rows_of(&Story::settled(2, &["a"]).table), LEVEL_TWO);
    assert_refuses(LEVEL_TWO, &[(b"\x03\x00", b""), (b"\x03\x03", b"\x01"), (b"\x03\x04b", b"\x0a\x02\x32\0\x40\x01")]);
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(848), ..Config::default() })]

    #[test]
    fn no_partition_has_two_owners_through_lost_answers_and_failovers(steps in vec((0..12_u8, 0..5_u8), 0..100)) {
        let mut story = Story::settled(7, &[]);
        for (step, member) in steps {
            let id = member.to_string();
            match step {
                0 => story.leave(&id, LEAVING_EPOCH),
                1 => {
                    let before = story.group.description();
                    story.fail_over();
                    prop_assert_eq!(story.group.description(), before);
                }
                2 => {
                    story.world = OneTopic { partitions: story.world.partitions + 1, has_changed: true };
                    story.pass(Duration::ZERO);
                }
                3..6 => prop_assert!(story.send(&id, None).is_ok()),
                _ => prop_assert_eq!(story.beat(&id), Ok(())),
            }
            let owned = Vec::from_iter(story.clients.values().flat_map(|client| &client.owns));
            prop_assert_eq!(BTreeSet::from_iter(&owned).len(), owned.len());
        }
        story.settle();
        let owned = story.clients.values().map(|client| client.owns.len() as u32);
        prop_assert!(story.clients.is_empty() || owned.sum::<u32>() == story.world.partitions);
    }
}
