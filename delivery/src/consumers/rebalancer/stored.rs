//! A rebalancer as rows of its group's table.
//!
//! Promise: all that a client has been told is stored, in every phase. So a new coordinator carries on with the same
//! generation, even in the middle of a rebalance. Only deadlines are not: each begins afresh.

use prost::Message;
use rangelog_peer::decode_whole;
use rangelog_protocol::Result;
use tokio::time::Instant;

use super::{
    Phase, Rebalancer,
    member::{Invitation, Profile},
};
use crate::table::{Table, unknown_entry};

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

impl Rebalancer {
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
        let mut group = Self::default();
        let mut header = Header::default();
        for (key, value) in table.entries(&[]) {
            group.restore_row(&mut header, key, value, now).ok_or_else(|| unknown_entry(key))?;
        }
        let Header { phase, generation, protocol_type, protocol, leader } = header;
        group = Self { generation, protocol_type, protocol, leader, ..group };

        let deadline = group.rebalance_deadline(now);
        let has_leader = group.members.contains_key(&group.leader);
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

    fn restore_row(&mut self, header: &mut Header, key: &[u8], value: &[u8], now: Instant) -> Option<()> {
        let (&family, id) = key.split_first()?;
        match family {
            HEADER if id.is_empty() => *header = decode_whole(value).ok().filter(|it: &Header| it.phase <= STABLE)?,
            MEMBER => self.insert(str::from_utf8(id).ok()?, decode_whole::<Profile>(value).ok()?, now),
            INVITATION => {
                let invitation = Invitation::new(u32::from_be_bytes(value.try_into().ok()?), now);
                self.invitations.insert(str::from_utf8(id).ok()?.to_owned(), invitation);
            }
            _ => return None,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::table::tests::{Rows, assert_refuses, rows_of, table_of};

    const FIRST_RELEASE: Rows = &[
        (b"\x00", b"\x02"),
        (b"\x03\x00", b"\x08\x03\x10\x01\x1a\x08consumer\x22\x05range\x2a\x03i-d"),
        (
            b"\x03\x01i-d",
            b"\x0a\x01i\x12\x05cases\x1a\x09127.0.0.1\x20\xe0\xd4\x03\x28\xe0\xd4\x03\x32\x0a\x0a\x05range\x12\x01m\x3a\x03all",
        ),
        (b"\x03\x02cases-1", b"\0\0\xea\x60"),
    ];

    #[test]
    fn rows_have_the_bytes_that_the_first_release_wrote() {
        let mut group = Rebalancer::restore(&table_of(FIRST_RELEASE), Instant::now()).unwrap();
        assert_eq!((group.phase, group.generation, &*group.leader), (Phase::Stable, 1, "i-d"));
        let description = group.description();
        assert_eq!((&*description.protocol_type, &*description.protocol), ("consumer", "range"));
        let member = &description.members[0];
        assert_eq!((member.instance.as_deref(), &*member.client_id, &*member.host), (Some("i"), "cases", "127.0.0.1"));
        assert_eq!((&member.metadata[..], &member.assignment[..]), (&b"m"[..], &b"all"[..]));
        assert_eq!(group.invitations["cases-1"].timeout_ms, 60_000);

        let mut table = table_of(&FIRST_RELEASE[..1]);
        group.unstored.extend(["i-d", "cases-1"].map(str::to_owned));
        group.store(&mut table);
        assert_eq!(rows_of(&table), FIRST_RELEASE);
    }

    #[test]
    fn an_unknown_row_phase_or_field_is_refused() {
        let strangers: Rows = &[
            (b"\x03\x03", b""),
            (b"\x03\x00\x00", b""),
            (b"\x03\x00", b"\x08\x04"),
            (b"\x03\x00", b"\x30\x01"),
            (b"\x03\x01a", b"\x40\x01"),
            (b"\x03\x02a", b"\0\0\0\0\0"),
        ];
        assert_refuses(FIRST_RELEASE, strangers);
    }
}
