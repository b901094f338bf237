//! A reconciler as rows of its group's table, from format level 2.
//!
//! Promise: epochs, targets and all that members hold are stored, so a new coordinator moves no partition. Only
//! deadlines are not: each begins afresh.

use std::collections::BTreeMap;

use prost::Message;
use rangelog_peer::{decode_whole, messages::TopicPartitions};
use rangelog_protocol::Result;
use tokio::time::Instant;

use super::{
    Reconciler,
    member::{Holds, Member, Profile},
};
use crate::{
    assignment::{by_topic, each_of},
    table::{Table, unknown_entry},
};

/// The first byte of each key. The lower ones are the classic protocol's, and no table has rows of both.
const EPOCH: u8 = 3;
/// Followed by the member's id.
const MEMBER: u8 = 4;

#[derive(Message)]
struct Row {
    #[prost(message, required, tag = "1")]
    profile: Profile,
    #[prost(int32, tag = "2")]
    epoch: i32,
    #[prost(int32, tag = "3")]
    previous_epoch: i32,
    #[prost(bool, tag = "4")]
    is_away: bool,
    #[prost(message, repeated, tag = "5")]
    assigned: Vec<Given>,
    #[prost(message, repeated, tag = "6")]
    revoking: Vec<Given>,
    #[prost(message, repeated, tag = "7")]
    target: Vec<TopicPartitions>,
}

/// The partitions that were given in one epoch.
#[derive(Message)]
struct Given {
    #[prost(int32, tag = "1")]
    epoch: i32,
    #[prost(message, repeated, tag = "2")]
    topics: Vec<TopicPartitions>,
}

/// Whether the table of a group of Kafka's consumers is a reconciler's.
pub(crate) fn is_stored_in(table: &Table) -> bool {
    table.get(&[EPOCH]).is_some()
}

impl Reconciler {
    /// Writes what has changed.
    pub fn store(&mut self, table: &mut Table) {
        for id in std::mem::take(&mut self.unstored) {
            let key = [&[MEMBER], id.as_bytes()].concat();
            match self.members.get(&id) {
                Some(member) => table.put(&key, row_of(member).encode_to_vec()),
                None => table.remove(&key),
            }
        }
        table.put(&[EPOCH], self.epoch.to_be_bytes().to_vec());
    }

    pub fn restore(table: &Table, now: Instant) -> Result<Self> {
        let mut group = Self::default();
        for (key, value) in table.entries(&[]) {
            group.restore_row(key, value, now).ok_or_else(|| unknown_entry(key))?;
        }
        group.unstored.clear();
        Ok(group)
    }

    /// For a simulation, which proves that its checker would notice.
    pub fn forget_revocations(&mut self) {
        let revoked = self.members.values_mut().flat_map(|member| std::mem::take(&mut member.revoking));
        revoked.for_each(|(partition, _)| _ = self.held.remove(&partition));
    }

    fn restore_row(&mut self, key: &[u8], value: &[u8], now: Instant) -> Option<()> {
        match key {
            [EPOCH] => self.epoch = i32::from_be_bytes(value.try_into().ok()?),
            [MEMBER, id @ ..] => {
                let Row { profile, epoch, previous_epoch, is_away, assigned, revoking, target } =
                    decode_whole(value).ok()?;
                let [assigned, revoking] = [assigned, revoking].map(|given| holds_of(&given));
                let target = each_of(&target).collect();
                let member = Member::new(profile, now);
                let member = Member { epoch, previous_epoch, is_away, assigned, revoking, target, ..member };
                self.insert(str::from_utf8(id).ok()?, member);
            }
            _ => return None,
        }
        Some(())
    }
}

fn row_of(member: &Member) -> Row {
    let Member { epoch, previous_epoch, is_away, .. } = *member;
    let [assigned, revoking] = [&member.assigned, &member.revoking].map(|holds| {
        let mut by_epoch = BTreeMap::<i32, Vec<_>>::new();
        holds.iter().for_each(|(&partition, &epoch)| by_epoch.entry(epoch).or_default().push(partition));
        by_epoch.into_iter().map(|(epoch, partitions)| Given { epoch, topics: by_topic(partitions) }).collect()
    });
    let target = by_topic(member.target.iter().copied());
    Row { profile: member.profile.clone(), epoch, previous_epoch, is_away, assigned, revoking, target }
}

fn holds_of(given: &[Given]) -> Holds {
    given.iter().flat_map(|it| each_of(&it.topics).map(|partition| (partition, it.epoch))).collect()
}
