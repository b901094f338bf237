//! The stored form of topics and their ranges.

use std::{collections::BTreeMap, sync::Arc};

use prost::Message;
use rangelog_peer::{NodeId, RangeId, RunId, SegmentId, SegmentRef, messages::control as stored};
use rangelog_protocol::{
    ErrorKind, Offset, Result, TopicId,
    elastic::{KeySpan, Kin, Lineage, Parent, PartitionOffsets, Removals},
};

use super::{
    from_ids,
    segments::{load_offer, load_sealed, store_offer, store_sealed},
    to_ids, to_settings,
};
use crate::metadata::{ActiveSegment, Metadata, Range, Ranges, Topic, settings::settings_with};

impl Metadata {
    pub(in crate::metadata) fn stored_topic(
        &self,
        topic: &Topic,
        ranges: impl Iterator<Item = stored::Range>,
    ) -> stored::Topic {
        stored::Topic {
            id: topic.id.0,
            name: topic.name.clone(),
            replicas: topic.replicas,
            removals: topic.lineage.as_ref().and_then(|lineage| store_removals(&lineage.removals)),
            settings: to_settings(&topic.overrides),
            ranges: ranges.map(|range| range.encode_to_vec().into()).collect(),
            next_number: topic.ranges.made(),
            partition_floors: self.partition_floors.get(&topic.id).map(Into::into),
            passes: self.passes(topic.id),
            has_transactions: topic.has_transactions,
            earlier_ranges: topic.earlier_ranges.clone(),
            grown_ms: topic.grown_ms,
        }
    }

    /// Adds a topic, with `ranges` in place of its own. If it fails, the metadata is half changed.
    pub(in crate::metadata) fn load_topic(
        &mut self,
        topic: &stored::Topic,
        ranges: impl Iterator<Item = Result<stored::Range>>,
    ) -> Result<()> {
        let id = TopicId(topic.id);
        self.partition_floors.extend(topic.partition_floors.iter().map(|it| (id, PartitionOffsets::from(it))));
        self.passes.extend((topic.passes > 0).then_some((id, topic.passes)));
        let mut listed = Vec::with_capacity(topic.ranges.len());
        let mut kin = Vec::new();
        for range in ranges {
            let mut range = range?;
            kin.extend(range.kin.take().map(|it| (range.number, load_kin(it))));
            let range = load_range(id, range)?;
            listed.push((range.number, range.id));
            self.loads.count_range(&range, 1);
            self.ranges.insert(range.id, Arc::new(range));
        }
        let made = listed.last().map_or(0, |(number, _)| number + 1).max(topic.next_number);
        let lineage = (!kin.is_empty()).then(|| {
            let mut lineage = Lineage::from_iter(kin);
            lineage.skip_to(made);
            lineage.removals = topic.removals.as_ref().map(load_removals).unwrap_or_default();
            Arc::new(lineage)
        });
        let (overrides, settings) = settings_with(BTreeMap::new(), &topic.settings)?;
        let topic = Topic {
            id,
            name: topic.name.clone(),
            replicas: topic.replicas,
            ranges: Ranges { listed, made },
            lineage,
            settings: settings.for_topic(&topic.name, &overrides),
            overrides,
            has_transactions: topic.has_transactions,
            earlier_ranges: topic.earlier_ranges.clone(),
            grown_ms: topic.grown_ms,
            mirror: None,
        };
        self.names.insert(topic.name.clone(), id);
        self.replica_counts.count(&topic, 1);
        self.topics.insert(id, Arc::new(topic));
        Ok(())
    }
}

pub(in crate::metadata) fn store_range(range: &Range, lineage: Option<&Lineage>) -> stored::Range {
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
        sealed: range.sealed.iter().map(store_sealed).collect(),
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
