//! A coordinator as rows of its group's table.
//!
//! Promise: all that a client has been told is stored, in every phase. So a new owner carries on with the same
//! generation, even in the middle of a rebalance. Only deadlines are not: each begins afresh.

use bytes::Buf;
use prost::Message;
use rangelog_protocol::{ErrorKind, Result};
use tokio::time::Instant;

use super::{
    Coordinator, Phase,
    member::{Invitation, Profile},
};
use crate::table::Table;

/// The first byte of each key. That of a member or an invitation is followed by its id.
const HEADER: u8 = 0;
const MEMBER: u8 = 1;
const INVITATION: u8 = 2;

const EMPTY: u32 = 0;
const JOINING: u32 = 1;
const SYNCING: u32 = 2;
const STABLE: u32 = 3;

#[derive(Message)]
struct Header {
    #[prost(uint32, tag = "1")]
    phase: u32,
    #[prost(int32, tag = "2")]
    generation: i32,
    #[prost(string, tag = "3")]
    protocol_type: String,
    #[prost(string, tag = "4")]
    protocol: String,
    #[prost(string, tag = "5")]
    leader: String,
}

impl Coordinator {
    /// Writes what has changed. A request that was refused leaves a blank table blank, and so creates no group.
    pub fn store(&mut self, table: &mut Table) {
        for id in std::mem::take(&mut self.unstored) {
            let member = self.members.get(&id).map(|member| member.profile.encode_to_vec());
            let invitation = self.invitations.get(&id).map(|invitation| invitation.timeout_ms.to_be_bytes().to_vec());
            for (family, value) in [(MEMBER, member), (INVITATION, invitation)] {
                let key = [&[family], id.as_bytes()].concat();
                match value {
                    Some(value) => table.put(&key, value),
                    None => table.remove(&key),
                }
            }
        }
        if !table.is_blank() {
            let phase = match self.phase {
                Phase::Empty => EMPTY,
                Phase::Joining { .. } => JOINING,
                Phase::Syncing => SYNCING,
                Phase::Stable => STABLE,
            };
            let [protocol_type, protocol, leader] =
                [&self.protocol_type, &self.protocol, &self.leader].map(String::clone);
            let header = Header { phase, generation: self.generation, protocol_type, protocol, leader };
            table.put(&[HEADER], header.encode_to_vec());
        }
    }

    pub fn restore(table: &Table, now: Instant) -> Result<Self> {
        let (mut group, mut header) = (Self::default(), Header::default());
        for (key, value) in table.entries(&[]) {
            let restored = group.restore_row(&mut header, key, value, now);
            restored.ok_or_else(|| ErrorKind::Damaged.error("an entry is malformed"))?;
        }
        let Header { phase, generation, protocol_type, protocol, leader } = header;
        group = Self { generation, protocol_type, protocol, leader, ..group };

        let (deadline, has_leader) = (group.rebalance_deadline(now), group.members.contains_key(&group.leader));
        // The rows disagree only after a loss that an operator accepted, and a rebalance mends that.
        group.phase = match phase {
            _ if !group.has_members() => Phase::Empty,
            STABLE if has_leader => Phase::Stable,
            SYNCING if has_leader => {
                group.members.values_mut().for_each(|member| member.sync_by = Some(deadline));
                Phase::Syncing
            }
            _ => Phase::Joining { deadline, gathers_until: None },
        };
        Ok(group)
    }

    fn restore_row(&mut self, header: &mut Header, key: &[u8], mut value: &[u8], now: Instant) -> Option<()> {
        let (&family, id) = key.split_first()?;
        match family {
            HEADER => *header = Header::decode(value).ok()?,
            MEMBER => self.insert(str::from_utf8(id).ok()?, Profile::decode(value).ok()?, now),
            INVITATION => {
                let invitation = Invitation::new(value.try_get_u32().ok()?, now);
                self.invitations.insert(str::from_utf8(id).ok()?.to_owned(), invitation);
            }
            _ => {}
        }
        Some(())
    }
}
