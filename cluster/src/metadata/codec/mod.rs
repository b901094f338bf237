//! Turns metadata into its stored form, and back.

mod segments;

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::{NodeId, RangeId, RunId, SegmentId, SegmentRef, messages::control as stored};
use rangelog_protocol::{
    ClusterId, ErrorKind, FormatLevel, NodeLabel, Offset, Result, TopicId,
    elastic::{KeySpan, Kin, Lineage, Parent, PartitionOffsets, Removals},
};

pub(super) use self::segments::{load_holdings, load_offer};
use self::segments::{load_sealed, store_sealed};
pub(crate) use self::segments::{store_holdings, store_offer};
use super::{
    ActiveSegment, FormerMember, Member, Metadata, Quotas, Range, Ranges, Topic, User, settings::settings_with,
};

pub(crate) fn to_ids(nodes: &[u64]) -> Vec<NodeId> {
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
        let topic = |topic: &Arc<Topic>| stored::Topic {
            id: topic.id.0,
            name: topic.name.clone(),
            replicas: topic.replicas,
            removals: topic.lineage.as_ref().and_then(|lineage| store_removals(&lineage.removals)),
            settings: to_settings(&topic.overrides),
            ranges: topic.ranges.ids().map(|id| store_range(&self.ranges[&id], topic.lineage.as_deref())).collect(),
            next_number: topic.ranges.made(),
            partition_floors: self.partition_floors.get(&topic.id).map(Into::into),
            passes: self.passes(topic.id),
            has_transactions: topic.has_transactions,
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
            queue_homes: self.queue_homes.iter().map(queue_home).collect(),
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
        for topic in state.topics {
            let id = TopicId(topic.id);
            metadata.partition_floors.extend(topic.partition_floors.iter().map(|it| (id, PartitionOffsets::from(it))));
            metadata.passes.extend((topic.passes > 0).then_some((id, topic.passes)));
            let made = topic.ranges.last().map_or(0, |last| last.number + 1).max(topic.next_number);
            let ranges = Ranges { listed: topic.ranges.iter().map(|it| (it.number, RangeId(it.id))).collect(), made };
            let kin = topic.ranges.iter().map(|range| Some((range.number, load_kin(range.kin.clone()?))));
            let lineage = kin.collect::<Option<Lineage>>().map(|mut lineage| {
                lineage.skip_to(made);
                lineage.removals = topic.removals.as_ref().map(load_removals).unwrap_or_default();
                Arc::new(lineage)
            });
            for range in topic.ranges {
                let range = load_range(id, range)?;
                metadata.loads.count_range(&range, 1);
                metadata.ranges.insert(range.id, Arc::new(range));
            }
            let (overrides, settings) = settings_with(BTreeMap::new(), &topic.settings)?;
            let settings = settings.for_topic(&topic.name, &overrides);
            metadata.names.insert(topic.name.clone(), id);
            let stored::Topic { name, replicas, has_transactions, .. } = topic;
            let topic = Topic { id, name, replicas, ranges, lineage, settings, overrides, has_transactions };
            metadata.replica_counts.count(&topic, 1);
            metadata.topics.insert(id, Arc::new(topic));
        }
        Ok(metadata)
    }
}

fn store_range(range: &Range, lineage: Option<&Lineage>) -> stored::Range {
    let active = |active: &ActiveSegment| stored::ActiveSegment {
        id: active.segment.id.0,
        base: active.segment.base.0,
        placement: Some(stored::Placement { replicas: from_ids(&active.replicas), run: active.run.0 }),
        retiring: active.retiring,
        lagging: active.lagging,
        stuck: active.stuck.as_deref().map(str::to_owned),
        forfeited: active.forfeited,
        next_base: active.next_base.0,
        partition_bases: active.partition_bases.as_ref().map(Into::into),
        next_partition_bases: active.next_partition_bases.as_ref().map(Into::into),
        fate: active.fate.into(),
    };
    stored::Range {
        id: range.id.0,
        start: range.start.0,
        sealed: range.sealed.iter().map(|sealed| store_sealed(sealed)).collect(),
        active: range.active.as_ref().map(active),
        number: range.number,
        assignment: range.assignment.as_deref().map(Into::into),
        kin: lineage.and_then(|lineage| lineage.get(range.number)).map(store_kin),
        replacement: range.replacement.as_deref().map(|replacement| stored::Replacement {
            writer: replacement.writer.0,
            run: replacement.run.0,
            offer: Some(store_offer(replacement)),
        }),
        cleaning: range.cleaning.as_deref().map(Into::into),
    }
}

fn store_kin(kin: &Kin) -> stored::Kin {
    stored::Kin {
        first_hash: kin.span.first(),
        last_hash: kin.span.last(),
        parents: kin.parents.iter().map(|it| stored::Parent { number: it.number, end: it.end.0 }).collect(),
        children: kin.children.clone(),
        end: kin.end.map(|end| end.0),
        sealed_at: kin.sealed_at,
        drained: kin.is_drained,
        shift: kin.shift,
        by_hand: kin.is_by_hand,
    }
}

fn store_removals(removals: &Removals) -> Option<stored::Removals> {
    let listed = removals.listed.iter().map(|it| stored::Parent { number: it.number, end: it.end.0 }).collect();
    (removals.total() > 0).then_some(stored::Removals { unlisted: removals.unlisted, listed })
}

fn load_removals(removals: &stored::Removals) -> Removals {
    let listed = removals.listed.iter().map(|it| Parent { number: it.number, end: Offset(it.end) }).collect();
    Removals { unlisted: removals.unlisted, listed }
}

fn load_kin(kin: stored::Kin) -> Kin {
    Kin {
        span: KeySpan::between(kin.first_hash, kin.last_hash),
        parents: kin.parents.into_iter().map(|it| Parent { number: it.number, end: Offset(it.end) }).collect(),
        children: kin.children,
        end: kin.end.map(Offset),
        sealed_at: kin.sealed_at,
        is_drained: kin.drained,
        shift: kin.shift,
        is_by_hand: kin.by_hand,
    }
}

fn load_range(topic: TopicId, range: stored::Range) -> Result<Range> {
    let id = RangeId(range.id);
    let segment = |segment, base| SegmentRef { range: id, id: SegmentId(segment), base: Offset(base) };
    let active = |active: stored::ActiveSegment| {
        let fate = active.fate();
        let placement = active.placement.unwrap_or_default();
        let replicas = to_ids(&placement.replicas);
        Ok(ActiveSegment {
            segment: segment(active.id, active.base),
            primary: *replicas.first().ok_or_else(|| ErrorKind::Damaged.error("a segment has no primary"))?,
            run: RunId(placement.run),
            replicas,
            retiring: active.retiring,
            lagging: active.lagging,
            stuck: active.stuck.map(Arc::from),
            forfeited: active.forfeited,
            next_base: Offset(active.next_base),
            partition_bases: active.partition_bases.as_ref().map(Into::into),
            next_partition_bases: active.next_partition_bases.as_ref().map(Into::into),
            fate,
        })
    };
    let active: Result<_> = range.active.map(active).transpose();
    let sealed = range.sealed.into_iter().map(|sealed| load_sealed(id, sealed)).collect();
    let replacement =
        |it: stored::Replacement| load_offer(id, NodeId(it.writer), RunId(it.run), it.offer.unwrap_or_default());
    Ok(Range {
        id,
        topic,
        number: range.number,
        start: Offset(range.start),
        sealed,
        active: active?,
        assignment: range.assignment.map(|assignment| Arc::new(assignment.into())),
        replacement: range.replacement.map(replacement).map(Arc::new),
        cleaning: range.cleaning.map(|cleaning| Arc::new(cleaning.into())),
    })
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
