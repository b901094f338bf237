//! Turns metadata into its stored form, and back.

mod segments;
mod topics;

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use prost::Message;
use rangelog_peer::{NodeId, Nodes, RangeId, RunId, SegmentId, decode_whole, messages::control as stored};
use rangelog_protocol::{ClusterId, ErrorKind, FormatLevel, NodeLabel, Result, TopicId};

pub(crate) use self::segments::{store_holdings, store_offer};
pub(super) use self::{
    segments::{load_holdings, load_offer},
    topics::store_range,
};
use super::{FormerMember, Member, Metadata, Quotas, Topic, User, tier::Objects};

/// Reads a message that is stored as bytes within another.
pub(crate) fn decode_part<M: Message + Default>(bytes: &Bytes) -> Result<M> {
    decode_whole(bytes.clone()).map_err(|why| ErrorKind::Damaged.error(format!("a stored topic is unreadable: {why}")))
}

pub(crate) fn to_ids(nodes: &[u64]) -> Nodes {
    nodes.iter().copied().map(NodeId).collect()
}

pub(crate) fn from_ids(nodes: &[NodeId]) -> Vec<u64> {
    nodes.iter().map(|node| node.0).collect()
}

pub(crate) fn to_settings(settings: &BTreeMap<String, String>) -> Vec<stored::Setting> {
    settings.iter().map(|(key, value)| stored::Setting { key: key.clone(), value: value.clone() }).collect()
}

impl Metadata {
    /// All but what [`Metadata::set_raft_state`] sets, which Raft stores itself.
    pub(crate) fn to_stored(&self) -> stored::State {
        let member = |member: &Member| stored::Member {
            card: Some(member.into()),
            alive: member.alive,
            disk_full: member.disk_full,
            draining: member.draining,
            leaving: member.leaving,
            present_since: member.present_since.0,
        };
        let topic = |topic: &Arc<Topic>| {
            let ranges = topic.ranges.ids().map(|id| store_range(&self.ranges[&id], topic.lineage.as_deref()));
            self.stored_topic(topic, ranges).encode_to_vec().into()
        };
        let queue_home = |&(topic, home): &(TopicId, u32)| stored::QueueHome { topic: topic.0, home };
        stored::State {
            cluster: self.cluster.unwrap_or_default().0,
            next_topic: self.next_topic.0,
            next_range: self.next_range.0,
            next_segment: self.next_segment.0,
            members: self.members().map(member).collect(),
            former_members: self.former_members().map(|&former| former.into()).collect(),
            topics: self.topics.values().map(topic).collect(),
            requests: self.requests.iter().copied().collect(),
            users: self.users().map(|user| user.to_stored()).collect(),
            decoy_key: self.decoy_key.to_vec().into(),
            quotas: self.quotas.to_stored(),
            groups: self.stored_groups(),
            clock: self.clock.as_ref().map(Into::into),
            throttles: self.stored_throttles(),
            labelling: self.labelling,
            mirrors: self.mirrors().map(|mirror| mirror.to_stored()).collect(),
            queue_homes: self.queue_homes.iter().map(queue_home).collect(),
            ..self.objects.to_stored()
        }
    }

    pub(crate) fn from_stored(state: stored::State) -> Result<Self> {
        let member = |stored: stored::Member| Member {
            alive: stored.alive,
            disk_full: stored.disk_full,
            draining: stored.draining,
            leaving: stored.leaving,
            present_since: SegmentId(stored.present_since),
            ..Member::from(&stored.card.unwrap_or_default())
        };
        let throttle = |it: &stored::Throttle| ((it.node.map(NodeLabel), it.kind()), it.bytes_per_second());
        let mut metadata = Self {
            objects: Objects::from_stored(&state),
            cluster: Some(ClusterId(state.cluster)),
            members: state.members.into_iter().map(member).map(|member| (member.id, member)).collect(),
            former_members: state.former_members.into_iter().map(FormerMember::from).collect(),
            next_topic: TopicId(state.next_topic),
            next_range: RangeId(state.next_range),
            next_segment: SegmentId(state.next_segment),
            requests: state.requests.into_iter().collect(),
            decoy_key: state.decoy_key[..].into(),
            quotas: Quotas::from_stored(&state.quotas)?,
            clock: state.clock.map(Into::into),
            labelling: state.labelling,
            queue_homes: state.queue_homes.iter().map(|it| (TopicId(it.topic), it.home)).collect(),
            throttles: state.throttles.iter().map(throttle).collect(),
            ..Self::default()
        };
        metadata.fit_format_level();
        state.groups.iter().try_for_each(|group| metadata.alter_group(group))?;
        for user in state.users {
            metadata.users.insert(user.name.clone(), Arc::new(User::from_stored(user)?));
        }
        for topic in &state.topics {
            let topic: stored::Topic = decode_part(topic)?;
            metadata.load_topic(&topic, topic.ranges.iter().map(decode_part))?;
        }
        state.mirrors.iter().for_each(|mirror| metadata.load_mirror(mirror));
        Ok(metadata)
    }
}

impl From<&stored::Card> for Member {
    fn from(card: &stored::Card) -> Self {
        Self {
            id: NodeId(card.node),
            label: NodeLabel(card.label),
            run: RunId(card.run),
            rack: card.rack.clone(),
            peer_address: card.peer_address.clone(),
            client_address: card.client_address.clone(),
            kafka_addresses: card.kafka_addresses.iter().map(|it| (it.key.clone(), it.value.clone())).collect(),
            max_format_level: FormatLevel(card.format),
            alive: true,
            disk_full: false,
            draining: false,
            leaving: false,
            present_since: SegmentId(0),
        }
    }
}

impl From<&Member> for stored::Card {
    fn from(member: &Member) -> Self {
        Self {
            node: member.id.0,
            label: member.label.0,
            run: member.run.0,
            rack: member.rack.clone(),
            peer_address: member.peer_address.clone(),
            client_address: member.client_address.clone(),
            kafka_addresses: to_settings(&member.kafka_addresses),
            format: member.max_format_level.0,
        }
    }
}

impl From<stored::FormerMember> for FormerMember {
    fn from(former: stored::FormerMember) -> Self {
        Self { id: NodeId(former.node), label: NodeLabel(former.label), decommissioned: former.decommissioned }
    }
}

impl From<FormerMember> for stored::FormerMember {
    fn from(former: FormerMember) -> Self {
        Self { node: former.id.0, label: former.label.0, decommissioned: former.decommissioned }
    }
}
