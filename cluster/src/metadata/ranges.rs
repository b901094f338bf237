//! Applies the commands on one range.
//!
//! Each names the segment that it expects, and does nothing once that segment has moved on. So the first seal wins,
//! and a command may be repeated or arrive late.

use std::sync::Arc;

use bytes::Bytes;
use rangelog_peer::{
    NodeId, Nodes, ObjectId, RangeId, RunId, SegmentId, SegmentRef,
    messages::control::{Fate, Placement, RangeCommand, ReportCopy, Seal, SetReplicas, range_command::Change},
};
use rangelog_protocol::{Error, ErrorKind, FormatLevel, Offset, Result, elastic::PartitionOffsets};

use super::{
    ActiveSegment, Metadata, Range, SealedSegment, codec::load_holdings, elastic::Reached, meaningless_command,
    model::LOSS_GAP, to_ids,
};

impl Metadata {
    pub(super) fn change_range(&mut self, command: &RangeCommand) -> Result<()> {
        let change = command.change.as_ref().ok_or_else(meaningless_command)?;
        let named = self.range(RangeId(command.range)).filter(|range| range.topic.0 == command.topic);
        let Some(before) = named.cloned() else { return Ok(()) };
        let mut range = Range::clone(&before);
        let segment = SegmentId(command.segment);
        let active = range.active.as_mut().filter(|active| active.segment.id == segment);
        match change {
            Change::Seal(seal) => self.seal(&mut range, segment, seal)?,
            Change::Retire(_) => active.into_iter().for_each(|active| active.retiring = true),
            Change::AdvanceEnd(end) => active.into_iter().for_each(|active| {
                active.next_base = active.next_base.max(Offset(*end));
                active.retiring = true;
            }),
            Change::AdvancePartitionEnds(ends) => active.into_iter().for_each(|active| {
                let earlier = active.next_partition_bases.take().unwrap_or_default();
                active.next_partition_bases = Some(earlier.iter().chain(PartitionOffsets::from(ends).iter()).collect());
                active.retiring = true;
            }),
            Change::Lagging(lagging) => active.into_iter().for_each(|active| active.lagging = *lagging),
            Change::Stuck(why) => active.into_iter().for_each(|active| active.stuck = Some(why.as_str().into())),
            Change::Forfeit(_) => active.into_iter().for_each(|active| active.forfeited = true),
            Change::CallOffMerge(_) if active.as_ref().is_some_and(|it| it.is_held()) => {
                self.call_off_merge(&mut range)
            }
            Change::CallOffMerge(_) => {}
            Change::SetReplicas(set) => self.edit_sealed(&mut range, segment, |sealed| set_replicas(sealed, set)),
            Change::ReportCopy(report) => match range.replacement_mut(segment) {
                Some(replacement) => report_copy(&mut replacement.output, report),
                None => self.edit_sealed(&mut range, segment, |sealed| report_copy(sealed, report)),
            },
            Change::Expire(_) => {
                let expired = range.sealed_segment(segment).is_some_and(|sealed| sealed.end <= range.start);
                self.drop_sealed(&mut range, expired.then_some(segment));
            }
            Change::Vacate(producers) => self.vacate(&mut range, segment, producers),
            Change::WriteOff(_) => {
                let lost = range.sealed_segment(segment).is_some_and(|sealed| self.is_lost(sealed));
                self.drop_sealed(&mut range, lost.then_some(segment));
            }
            Change::Census(holdings) => self.edit_sealed(&mut range, segment, |sealed| {
                sealed.holdings.get_or_insert_with(|| load_holdings(holdings));
            }),
            // Retention names the last segment that has expired. If that has been replaced, the new start may lie within
            // a segment, where the partitions' starts are not known.
            Change::AdvanceStart(_) if self.was_replaced(&range, segment) => return Ok(()),
            Change::AdvanceStart(start) => self.advance_start(&mut range, Offset(*start), None)?,
            Change::Trim(trim) => {
                self.advance_start(&mut range, Offset(trim.start), trim.partition_starts.as_ref().map(Into::into))?;
            }
            Change::AdvancePartitionStarts(starts) => {
                self.raise_partition_floors(range.topic, PartitionOffsets::from(starts).iter());
            }
            Change::Stage(stage) => self.stage(&mut range, segment, stage),
            Change::Offer(offer) => range.offer(segment, offer)?,
            Change::Discard(_) => _ = range.replacement.take_if(|it| it.output.segment.id == segment),
            Change::RecordPass(pass) => self.record_pass(&mut range, pass),
            Change::AdvancePurge(end) => self.advance_purge(&mut range, Offset(*end)),
            Change::RequestCleaning(_) => range.request_cleaning(),
            Change::Obstacle(why) => range.set_obstacle(why),
            Change::Tier(object) => self.tier(&mut range, segment, (*object).into()),
            Change::Release(object) => self.release(&mut range, segment, ObjectId(*object)),
            Change::Untier(object) => self.untier(&mut range, segment, ObjectId(*object)),
        }
        if range.start != before.start || matches!(change, Change::AdvancePartitionStarts(_)) {
            self.outdate_manifest(range.topic);
        }
        // The last segment is kept even if it lies before the start, for its producer table (R6).
        while range.sealed.len() > 1
            && let Some(first) = range.sealed.first().filter(|first| first.end <= range.start).map(|it| it.segment.id)
        {
            self.drop_sealed(&mut range, Some(first));
        }
        self.settle_replacement(&mut range);
        range.settle_cleaning();
        let range = Arc::new(range);
        if range != before {
            self.ranges.insert(range.id, range.clone());
        }
        match change {
            Change::AdvanceStart(_) | Change::Trim(_) => {
                self.tidy_lineage(&range, range.start > Offset(0) || range.active.is_none())
            }
            Change::Expire(_) | Change::WriteOff(_) => self.tidy_lineage(&range, false),
            _ => {}
        }
        Ok(())
    }

    fn was_replaced(&self, range: &Range, segment: SegmentId) -> bool {
        let is_there = range.sealed_segment(segment).is_some() || range.active_segment(segment).is_some();
        self.format_level >= FormatLevel::TWO && segment != SegmentId::default() && !is_there
    }

    /// `cut` says where partitions start in the segment that `start` lies within.
    fn advance_start(&mut self, range: &mut Range, start: Offset, cut: Option<PartitionOffsets>) -> Result<()> {
        self.check_trim(range)?;
        range.start = range.start.max(start);
        self.raise_floors_to_start(range);
        self.raise_partition_floors(range.topic, cut.unwrap_or_default().iter());
        Ok(())
    }

    /// Whether a placement names distinct members. One may have left since the leader chose it.
    pub(super) fn can_open(&self, placement: &Placement) -> bool {
        let nodes = &placement.replicas;
        let fits = |(at, node): (usize, &u64)| self.member(NodeId(*node)).is_some() && !nodes[..at].contains(node);
        !nodes.is_empty() && nodes.iter().enumerate().all(fits)
    }

    pub(super) fn name_segment(&mut self, range: RangeId, base: Offset) -> SegmentRef {
        let id = self.next_segment;
        self.next_segment = SegmentId(id.0 + 1);
        SegmentRef { range, id, base }
    }

    pub(super) fn open_segment(&mut self, range: RangeId, base: Offset, placement: &Placement) -> ActiveSegment {
        let segment = self.name_segment(range, base);
        let replicas = to_ids(&placement.replicas);
        let active = ActiveSegment {
            segment,
            primary: replicas[0],
            run: RunId(placement.run),
            replicas,
            retiring: false,
            lagging: false,
            stuck: None,
            forfeited: false,
            partition_bases: None,
            next_base: Offset(0),
            next_partition_bases: None,
            fate: Fate::Roll,
        };
        self.loads.count_active(&active, 1);
        active
    }

    fn seal(&mut self, range: &mut Range, segment: SegmentId, seal: &Seal) -> Result<()> {
        let Some(active) = range.active.take_if(|active| active.segment.id == segment) else { return Ok(()) };
        let base = active.segment.base;
        let end = Offset(seal.end);
        if end < base || (end > base && seal.holders.is_empty()) {
            let why = format!("segment {segment} starts at {base}, and cannot end at {end} on {:?}", seal.holders);
            return Err(ErrorKind::Internal.error(why));
        }
        let next = seal.next.as_ref().filter(|next| self.can_open(next)).ok_or_else(replan)?;
        let children = match active.fate {
            Fate::Split | Fate::SplitByHand => {
                vec![next.clone(), seal.upper.clone().filter(|upper| self.can_open(upper)).ok_or_else(replan)?]
            }
            Fate::Merge if self.completes_merge(range) => vec![next.clone()],
            Fate::Roll | Fate::Merge | Fate::Held => Vec::new(),
        };
        let holdings = active.holdings(seal)?;
        self.loads.count_active(&active, -1);
        let now_ms = self.clock_ms().unwrap_or(seal.sealed_at);
        let next_base = if active.forfeited { end.max(range.start) + LOSS_GAP } else { end }.max(active.next_base);
        let partitions = active.partitions_after(holdings.as_deref());
        if children.is_empty() {
            let partition_bases =
                self.partition_bases(&self.topics[&range.topic], range.number, next_base, &partitions);
            let fate = if active.fate == Fate::Roll { Fate::Roll } else { Fate::Held };
            range.active =
                Some(ActiveSegment { fate, partition_bases, ..self.open_segment(range.id, next_base, next) });
        }
        if end > base {
            let mut holders = to_ids(&seal.holders).to_vec();
            holders.sort_unstable();
            holders.dedup();
            let sealed = SealedSegment {
                segment: active.segment,
                end,
                bytes: seal.bytes,
                max_timestamp: seal.max_timestamp,
                stored_at: now_ms.saturating_sub_unsigned(seal.idle_ms),
                replicas: active.replicas,
                holders: holders.into(),
                revision: 0,
                producers: None,
                is_labelled: holdings.is_some(),
                holdings,
                rewritten: None,
                object: None,
            };
            self.loads.count_sealed(&sealed, 1);
            range.sealed.insert(sealed);
        }
        if !children.is_empty() {
            self.open_children(range, Reached { offset: next_base, partitions }, &children, active.fate, now_ms);
        }
        Ok(())
    }

    /// Dates no segment later than `now_ms`, so that a clock that starts behind keeps none for longer than its retention.
    pub(super) fn backdate_segments(&mut self, now_ms: i64) {
        for before in self.ranges.clone().values() {
            let mut range = Range::clone(before);
            for late in before.sealed.iter().filter(|sealed| sealed.stored_at > now_ms) {
                self.edit_sealed(&mut range, late.segment.id, |sealed| sealed.stored_at = now_ms);
            }
            if range != **before {
                self.ranges.insert(range.id, Arc::new(range));
            }
        }
    }

    fn vacate(&mut self, range: &mut Range, segment: SegmentId, producers: &[u8]) {
        let spent = range.spent_segment().filter(|spent| spent.segment.id == segment && spent.producers.is_none());
        let Some(spent) = spent else { return };
        let vacated = SealedSegment {
            // A copy, since the original would keep its whole entry of the log in memory.
            producers: Some(Arc::new(Bytes::copy_from_slice(producers))),
            bytes: 0,
            replicas: Nodes::default(),
            holders: Nodes::default(),
            object: None,
            revision: spent.revision + 1,
            holdings: spent.holdings.clone(),
            rewritten: spent.rewritten.clone(),
            ..*spent
        };
        self.drop_sealed(range, Some(segment));
        range.sealed.insert(vacated);
    }

    pub(super) fn edit_sealed(&mut self, range: &mut Range, segment: SegmentId, edit: impl FnOnce(&mut SealedSegment)) {
        let Some(mut sealed) = range.sealed_segment(segment).cloned() else { return };
        self.loads.count_sealed(&sealed, -1);
        edit(&mut sealed);
        self.loads.count_sealed(&sealed, 1);
        range.sealed.update(sealed);
    }

    pub(super) fn drop_sealed(&mut self, range: &mut Range, segment: Option<SegmentId>) {
        if let Some(sealed) = segment.and_then(|segment| range.sealed.remove(segment)) {
            self.loads.count_sealed(&sealed, -1);
            self.discard_object_of(range.topic, &sealed);
        }
    }
}

fn set_replicas(sealed: &mut SealedSegment, set: &SetReplicas) {
    if sealed.revision != set.revision || set.replicas.is_empty() || sealed.is_released() {
        return;
    }
    sealed.revision += 1;
    sealed.replicas = to_ids(&set.replicas);
    // Checked here, because a replica may have reported damage since the leader looked.
    if set.release && sealed.replicas.iter().all(|node| sealed.holders.contains(node)) {
        sealed.holders = sealed.holders.only(|node| sealed.replicas.contains(node));
    }
}

fn report_copy(sealed: &mut SealedSegment, report: &ReportCopy) {
    let node = NodeId(report.node);
    let wanted = sealed.replicas.contains(&node);
    let held = sealed.holders.contains(&node);
    if report.held && !held && wanted && report.revision == sealed.revision {
        sealed.holders = sealed.holders.with(node);
    } else if !report.held && held {
        sealed.holders = sealed.holders.only(|&holder| holder != node);
        // What is left of the last copy must not be deleted as unwanted.
        if !wanted && sealed.holders.is_empty() {
            sealed.replicas = sealed.replicas.with(node);
            sealed.revision += 1;
        }
    }
}

/// The refusal of a placement that no longer fits. Its proposer tries again.
pub(super) fn replan() -> Error {
    ErrorKind::Unavailable.error("the cluster changed while segments were being placed; try again")
}
