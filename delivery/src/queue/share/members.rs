//! The members of a share group, and the partitions that each is told to fetch.
//!
//! An assignment only spreads the fetches. Leases are what keep a record with one member, so nothing is ever revoked,
//! and an assignment follows from the members alone and is not stored.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::{
    decode_whole,
    messages::{ClassicVerdict as Verdict, MemberDescription, MemberHeartbeat, TopicPartitions},
};
use rangelog_protocol::{Result, TopicId};
use tokio::time::Instant;

use crate::{
    assignment::{JOINING_EPOCH, LEAVING_EPOCH},
    consumers::{MAX_MEMBERS, MEMBER_BYTES},
    table::{Table, unknown_entry},
};

/// The first byte of each key, among those that `rows` lists.
pub const HEADER: u8 = 4;
/// Followed by the member's id.
pub const MEMBER: u8 = 5;

/// The topics that all members together subscribe to. A name takes far more room here than in the table.
const MAX_NAMES: usize = 16_384;
/// A member fetches at least this many partitions of a topic, so that none idles while another has a backlog. More would
/// only make each fetch longer.
const LEAST_WINDOW: u32 = 16;

/// This is a stored format, as is the next.
#[derive(Message)]
struct Header {
    #[prost(int32, tag = "1")]
    epoch: i32,
    /// Of all the group's topics, when the epoch last rose.
    #[prost(uint64, tag = "2")]
    partitions: u64,
}

#[derive(Clone, PartialEq, Message)]
struct Profile {
    #[prost(int32, tag = "1")]
    epoch: i32,
    /// The epoch that it spoke in when it was last given a higher one. It may never have got that answer.
    #[prost(int32, tag = "2")]
    previous_epoch: i32,
    #[prost(string, tag = "3")]
    client_id: String,
    #[prost(string, tag = "4")]
    host: String,
    #[prost(string, optional, tag = "5")]
    rack: Option<String>,
    /// In order, and each once.
    #[prost(string, repeated, tag = "6")]
    topics: Vec<String>,
    /// A topic with this id or a higher one was made after it subscribed.
    #[prost(uint64, tag = "7")]
    next_topic: u64,
}

#[derive(Default)]
pub(super) struct Members {
    header: Header,
    /// Each with the end of its session, which goes by the settings that it was last answered under.
    members: BTreeMap<String, (Profile, Instant)>,
    /// The ids of each topic's subscribers, in order.
    subscribers: BTreeMap<String, Vec<Arc<str>>>,
}

impl Members {
    pub fn restore(table: &Table, sessions_end: Instant) -> Result<Self> {
        let mut members = Self::default();
        for (key, value) in table.entries(&[HEADER]).chain(table.entries(&[MEMBER])) {
            members.restore_row(key, value, sessions_end).ok_or_else(|| unknown_entry(key))?;
        }
        Ok(members)
    }

    pub fn epoch(&self) -> i32 {
        self.header.epoch
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    pub fn subscription(&self, id: &str) -> &[String] {
        self.members.get(id).map_or(&[], |(profile, _)| &profile.topics)
    }

    /// Whether some member subscribed to the topic before it was made.
    pub fn have_awaited(&self, topic: &Topic) -> bool {
        let mut subscribers = self.subscribers.get(&topic.name).into_iter().flatten();
        subscribers.any(|id| self.members[&**id].0.next_topic <= topic.id.0)
    }

    /// Takes in what a member says of itself. Without `has_room`, the group's state may not grow.
    pub fn hear(
        &mut self,
        table: &mut Table,
        session_end: Instant,
        heartbeat: &MemberHeartbeat,
        next_topic: TopicId,
        has_room: bool,
    ) -> Result<(), Verdict> {
        let MemberHeartbeat { member: id, epoch, client_id, host, rack, topics, .. } = heartbeat.clone();
        let before = self.members.get(&id).map(|(profile, _)| profile);
        let mut profile = match (epoch, before) {
            (JOINING_EPOCH, None) if self.members.len() >= MAX_MEMBERS => return Err(Verdict::Full),
            (JOINING_EPOCH, before) => Profile { epoch, ..before.cloned().unwrap_or_default() },
            (_, None) => return Err(Verdict::UnknownMember),
            (LEAVING_EPOCH, Some(_)) => {
                self.remove(table, &id);
                return Ok(());
            }
            (_, Some(it)) if (it.previous_epoch..=it.epoch).contains(&epoch) => it.clone(),
            (_, Some(_)) => return Err(Verdict::FencedEpoch),
        };
        (profile.client_id, profile.host, profile.rack) = (client_id, host, rack.or(profile.rack));
        if let Some(mut names) = topics.map(|it| it.names) {
            names.sort_unstable();
            names.dedup();
            if names != profile.topics {
                (profile.topics, profile.next_topic) = (names, next_topic.0);
            }
        }
        let new_names = profile.topics.iter().filter(|&name| !self.subscribers.contains_key(name)).count();
        if self.subscribers.len() + new_names > MAX_NAMES
            || !has_room && before.is_none_or(|before| profile.encoded_len() > before.encoded_len())
        {
            return Err(Verdict::Full);
        }
        if before.is_none_or(|before| before.topics != profile.topics) {
            self.remove(table, &id);
            self.index(&id, &profile);
        }
        table.put(&member_key(&id), profile.encode_to_vec());
        self.members.insert(id, (profile, session_end));
        Ok(())
    }

    /// Moves a member that has just spoken in the epoch `spoken` into the group's, and gives that.
    pub fn catch_up(&mut self, table: &mut Table, metadata: &Metadata, id: &str, spoken: i32) -> i32 {
        let topics = table.topics().filter_map(|topic| metadata.topic_by_id(topic));
        let partitions = topics.map(|topic| u64::from(topic.partition_count())).sum();
        if std::mem::replace(&mut self.header.partitions, partitions) != partitions {
            self.raise_epoch(table);
        }
        if let Some((profile, _)) = self.members.get_mut(id).filter(|(it, _)| it.epoch != self.header.epoch) {
            (profile.previous_epoch, profile.epoch) = (spoken, self.header.epoch);
            table.put(&member_key(id), profile.encode_to_vec());
        }
        self.header.epoch
    }

    /// Removes the members whose sessions have ended, and says when the next one's will.
    pub fn expire(&mut self, table: &mut Table, now: Instant) -> Option<Instant> {
        let late = self.members.iter().filter(|(_, (_, session_end))| *session_end <= now);
        Vec::from_iter(late.map(|(id, _)| id.clone())).iter().for_each(|id| self.remove(table, id));
        self.members.values().map(|&(_, session_end)| session_end).min()
    }

    /// A member's partitions, of the topics that the group `has_begun`.
    pub fn assignment(
        &self,
        id: &str,
        metadata: &Metadata,
        has_begun: impl Fn(TopicId) -> bool,
    ) -> Vec<TopicPartitions> {
        let names = self.subscription(id).iter();
        let topics = names.filter_map(|name| metadata.topic(name)).filter(|topic| has_begun(topic.id));
        let windows = topics.map(|topic| {
            let subscribers = &self.subscribers[&topic.name];
            let rank = subscribers.partition_point(|other| **other < *id);
            TopicPartitions { topic: topic.id.0, partitions: window(topic.partition_count(), rank, subscribers.len()) }
        });
        windows.collect()
    }

    /// Without their assignments.
    pub fn descriptions(&self) -> impl Iterator<Item = MemberDescription> {
        self.members.iter().map(|(id, (profile, _))| {
            let Profile { epoch, client_id, host, rack, topics, .. } = profile.clone();
            MemberDescription { id: id.clone(), epoch, client_id, host, rack, topics, ..Default::default() }
        })
    }

    fn restore_row(&mut self, key: &[u8], value: &[u8], session_end: Instant) -> Option<()> {
        match key {
            [HEADER] => self.header = decode_whole(value).ok()?,
            [MEMBER, id @ ..] => {
                let (id, profile) = (str::from_utf8(id).ok()?, decode_whole(value).ok()?);
                self.index(id, &profile);
                self.members.insert(id.to_owned(), (profile, session_end));
            }
            _ => return None,
        }
        Some(())
    }

    fn index(&mut self, id: &str, profile: &Profile) {
        let shared = Arc::<str>::from(id);
        for topic in &profile.topics {
            let subscribers = self.subscribers.entry(topic.clone()).or_default();
            subscribers.insert(subscribers.partition_point(|other| **other < *id), shared.clone());
        }
    }

    /// The epoch rises even if there was no such member, since one is then about to join.
    fn remove(&mut self, table: &mut Table, id: &str) {
        for topic in self.members.remove(id).into_iter().flat_map(|(profile, _)| profile.topics) {
            let subscribers = self.subscribers.get_mut(&topic).expect("each subscription is indexed");
            subscribers.retain(|other| **other != *id);
            if subscribers.is_empty() {
                self.subscribers.remove(&topic);
            }
        }
        table.remove(&member_key(id));
        self.raise_epoch(table);
    }

    pub fn raise_epoch(&mut self, table: &mut Table) {
        self.header.epoch = self.header.epoch.saturating_add(1);
        table.put(&[HEADER], self.header.encode_to_vec());
    }
}

/// The most that a heartbeat can add to the table.
pub(super) fn bytes_for(heartbeat: &MemberHeartbeat) -> usize {
    heartbeat.encoded_len() + MEMBER_BYTES
}

fn member_key(id: &str) -> Vec<u8> {
    [&[MEMBER], id.as_bytes()].concat()
}

/// The subscribers' windows begin evenly spaced, and each reaches at least to the beginning of the next.
fn window(partitions: u32, rank: usize, subscribers: usize) -> Vec<u32> {
    let first = (rank as u64 * u64::from(partitions) / subscribers as u64) as u32;
    let width = partitions.div_ceil(subscribers as u32).max(LEAST_WINDOW).min(partitions);
    let mut window = Vec::from_iter((first..first + width).map(|partition| partition % partitions));
    window.sort_unstable();
    window
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rangelog_peer::messages::TopicNames;

    use super::*;
    use crate::table::tests::{Rows, assert_refuses, rows_of, table_of};

    const LEVEL_TWO: Rows = &[
        (b"\x00", b"\x05"),
        (b"\x03\x04", b"\x08\x01"),
        (b"\x03\x05m", b"\x08\x01\x1a\x01c\x22\x01h\x32\x01a\x32\x01b\x38\x07"),
    ];

    #[test]
    fn every_partition_is_in_some_window_and_a_narrow_topic_is_in_all() {
        for (partitions, subscribers) in (1..200).flat_map(|it| [1, 2, 3, 7, 64, 300].map(|count| (it, count))) {
            let windows = Vec::from_iter((0..subscribers).map(|rank| window(partitions, rank, subscribers)));
            assert_eq!(BTreeSet::from_iter(windows.iter().flatten()).len(), partitions as usize);
            assert!(windows.iter().all(|window| window.len() as u32 >= partitions.min(LEAST_WINDOW)));
        }
    }

    #[test]
    fn a_member_is_stored_as_at_level_two_and_may_repeat_a_heartbeat_to_a_new_coordinator() {
        let (now, mut table, mut members) = (Instant::now(), table_of(&LEVEL_TWO[..1]), Members::default());
        let topics = Some(TopicNames { names: ["b", "a", "b"].map(str::to_owned).into() });
        let join = MemberHeartbeat {
            member: "m".into(),
            client_id: "c".into(),
            host: "h".into(),
            topics,
            ..Default::default()
        };
        members.hear(&mut table, now, &join, TopicId(7), true).unwrap();
        assert_eq!(members.catch_up(&mut table, &Metadata::default(), "m", 0), 1);
        assert_eq!(rows_of(&table), LEVEL_TWO);
        assert_refuses(LEVEL_TWO, &[(b"\x03\x04\x00", b""), (b"\x03\x05n", b"\x40\x01"), (b"\x03\x06", b"")]);

        members
            .hear(&mut table, now, &MemberHeartbeat { member: "n".into(), ..join.clone() }, TopicId(7), true)
            .unwrap();
        assert_eq!(members.catch_up(&mut table, &Metadata::default(), "m", 1), 2);
        let mut members = Members::restore(&table, now).unwrap();
        let mut hear =
            |epoch| members.hear(&mut table, now, &MemberHeartbeat { epoch, ..join.clone() }, TopicId(7), true);
        assert_eq!([1, 2, 3].map(&mut hear), [Ok(()), Ok(()), Err(Verdict::FencedEpoch)]);
    }
}
