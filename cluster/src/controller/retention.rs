//! Advances each range's start past the segments that its topic no longer keeps.
//!
//! Age is measured on the cluster's clock, from when a segment's last record was stored, and deletes nothing that a
//! queue in use still owes. A size limit waits for nobody.
//!
//! The last sealed segment outlives its records, because a new primary takes the producer table from it (R6). It goes
//! once the active segment has committed a table of its own, or once every producer in it has expired.
//!
//! An elastic topic's ranges are trimmed oldest first, as if each went on in its children. The last segment of a sealed
//! range goes once no active range still needs its producer table, and the range goes with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use rangelog_peer::{
    NodeId, RangeId, SegmentId,
    messages::{
        ProbeRequest,
        control::{Command, Flag, range_command::Change},
    },
};
use rangelog_protocol::{
    Offset, TopicId,
    topic::{PRODUCER_EXPIRY, TopicSettings},
};
use tokio::time::{Instant, sleep};

use super::{Controller, owed::owed_from};
use crate::{Metadata, Range, SealedSegment, Topic, context::Context, sweep::Patrol};

const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// How soon queues are asked again about a range whose deletion they delay. Each answer costs their coordinator a
/// write.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// Stands for what is owed in a range that no queue reads.
pub(super) const NOTHING_OWED: Offset = Offset(u64::MAX);

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let mut patrol = Patrol::new(context.metadata());
    // By the monotonic clock: a jump of the wall clock must not cost a producer table.
    let mut spent_since = BTreeMap::<RangeId, (SegmentId, Instant)>::new();
    let mut held_at = BTreeMap::<RangeId, Instant>::new();
    loop {
        sleep(context.config.retention_interval).await;
        let metadata = context.metadata();
        let Some(now_ms) = controller.now_ms(&metadata) else { continue };
        held_at.retain(|_, at| at.elapsed() < ASK_AGAIN_AFTER);
        let mut contested = Vec::new();
        let mut commands = Vec::new();
        let mut kept = Vec::new();
        let mut families = BTreeMap::<TopicId, Family>::new();
        for range in patrol.next_ranges(&metadata) {
            let Some(topic) = metadata.topic_by_id(range.topic) else { continue };
            let family = family_of(&mut families, &metadata, topic);
            let has_queues = metadata.queue_homes(topic.id).next().is_some();
            let owed = if has_queues { range.start } else { NOTHING_OWED };
            commands.extend(advance(topic, family, range, now_ms, owed));
            let oldest = || range.sealed.first_beyond(range.start);
            let is_due = || oldest().is_some_and(|it| is_too_old(it.stored_at, &topic.settings, now_ms));
            if has_queues && !held_at.contains_key(&range.id) && is_due() {
                contested.push(range);
            }

            let Some(spent) = range.spent_segment() else { continue };
            let since = spent_since.get(&range.id).filter(|(segment, _)| *segment == spent.segment.id);
            let since = since.map_or_else(Instant::now, |&(_, since)| since);
            spent_since.insert(range.id, (spent.segment.id, since));
            let heirs = if since.elapsed() >= PRODUCER_EXPIRY { Vec::new() } else { heirs(family, range) };
            kept.push((range, heirs));
        }
        if patrol.has_come_round() {
            spent_since.retain(|&id, _| metadata.range(id).is_some_and(|range| range.spent_segment().is_some()));
        }
        let release = async {
            let owed = owed_from(context, &metadata, &contested).await;
            let mut commands = Vec::new();
            for range in &contested {
                let Some(topic) = metadata.topic_by_id(range.topic) else { continue };
                match advance(topic, families.get(&topic.id), range, now_ms, owed[&range.id]) {
                    Some(command) => commands.push(command),
                    None => _ = held_at.insert(range.id, Instant::now()),
                }
            }
            controller.propose(commands).await
        };
        tokio::join!(biased; controller.propose(commands), release, async {
            let written = written(context, &metadata, kept.iter().flat_map(|(_, heirs)| heirs).copied()).await;
            let superseded = kept.iter().filter(|(_, heirs)| heirs.iter().all(|heir| written.contains(heir)));
            controller.propose(superseded.filter_map(|(range, _)| expire(range)).collect()).await
        });
    }
}

fn advance(topic: &Topic, family: Option<&Family>, range: &Range, now_ms: i64, owed: Offset) -> Option<Command> {
    let start = match family {
        Some(family) => family.new_start(topic, range, now_ms, owed),
        None => new_start(range, &topic.settings, 0, now_ms, owed),
    }?;
    let end = range.sealed_end();
    assert!(start <= end, "retention would start range {} at {start}, past its sealed end {end}", range.id);
    let last_expired = range.sealed.before(start).next().map(|sealed| sealed.segment.id);
    Some(range.command(last_expired.unwrap_or_default(), Change::AdvanceStart(start.0)))
}

/// What the retention of an elastic topic's ranges depends on, beyond each range itself.
#[derive(Default)]
pub(super) struct Family {
    /// By number: the most sealed bytes in any one line of the range's descendants.
    newer_bytes: BTreeMap<u32, u64>,
    /// The ranges that have an ancestor with records.
    waiting: BTreeSet<u32>,
    /// The active ranges that may have to take their producer tables from each sealed one.
    heirs: BTreeMap<RangeId, Vec<RangeId>>,
}

/// An elastic topic's family, which is worked out once for each pass.
pub(super) fn family_of<'a>(
    known: &'a mut BTreeMap<TopicId, Family>,
    metadata: &Metadata,
    topic: &Topic,
) -> Option<&'a Family> {
    topic.lineage.is_some().then(|| &*known.entry(topic.id).or_insert_with(|| Family::of(metadata, topic)))
}

/// The active ranges that may have to take their producer tables from a range's last sealed segment.
pub(super) fn heirs(family: Option<&Family>, range: &Range) -> Vec<RangeId> {
    match family.filter(|_| range.active.is_none()) {
        Some(family) => family.heirs.get(&range.id).cloned().unwrap_or_default(),
        None => vec![range.id],
    }
}

impl Family {
    pub fn bytes_after(&self, range: &Range) -> u64 {
        self.newer_bytes.get(&range.number).copied().unwrap_or(0)
    }

    fn of(metadata: &Metadata, topic: &Topic) -> Self {
        let mut family = Self::default();
        let ranges = || topic.lineage.iter().flat_map(|lineage| lineage.iter());
        for (number, kin) in ranges().rev() {
            let Some(range) = metadata.range_of(topic, number) else { continue };
            let bytes = range.sealed.bytes() + family.newer_bytes.get(&number).unwrap_or(&0);
            for parent in &kin.parents {
                let most = family.newer_bytes.entry(parent.number).or_default();
                *most = bytes.max(*most);
            }
            for donor in range.active.iter().flat_map(|_| metadata.donors(range)) {
                family.heirs.entry(donor.id).or_default().push(range.id);
            }
        }
        for (number, kin) in ranges() {
            if family.waiting.contains(&number) || !kin.is_drained && kin.end > Some(Offset(0)) {
                family.waiting.extend(&kin.children);
            }
        }
        family
    }

    fn new_start(&self, topic: &Topic, range: &Range, now_ms: i64, owed: Offset) -> Option<Offset> {
        let kin = topic.lineage.as_ref()?.get(range.number).filter(|_| !self.waiting.contains(&range.number))?;
        // Cursors pass through a range that never had records without losing any. So such a range is removed only when
        // a descendant loses records.
        if kin.end == Some(range.start) && !kin.is_drained {
            let has_had_records = range.start > Offset(0);
            return (has_had_records && is_too_old(kin.sealed_at, &topic.settings, now_ms)).then_some(range.start);
        }
        new_start(range, &topic.settings, self.bytes_after(range), now_ms, owed)
    }
}

fn is_too_old(time_ms: i64, settings: &TopicSettings, now_ms: i64) -> bool {
    is_older(time_ms, settings.age_limit(), now_ms)
}

pub(super) fn is_older(time_ms: i64, limit: Option<Duration>, now_ms: i64) -> bool {
    let age = u64::try_from(now_ms.saturating_sub(time_ms)).map(Duration::from_millis);
    limit.is_some_and(|limit| age.is_ok_and(|age| age > limit))
}

/// A range's new start, if it should advance. `newer_bytes` is the size of its descendants, which counts towards the
/// limit. Queues have yet to finish with the records from `owed` on.
pub(super) fn new_start(
    range: &Range,
    settings: &TopicSettings,
    newer_bytes: u64,
    now_ms: i64,
    owed: Offset,
) -> Option<Offset> {
    let too_old =
        |sealed: &SealedSegment| sealed.end <= owed.max(range.start) && is_too_old(sealed.stored_at, settings, now_ms);
    // A segment goes only if the sealed ones after it fill the limit by themselves.
    let mut spare_bytes =
        settings.size_limit().and_then(|limit| (range.sealed.bytes() + newer_bytes).checked_sub(limit));
    let expired = range.sealed.iter().take_while(|sealed| {
        spare_bytes = spare_bytes.and_then(|spare| spare.checked_sub(sealed.bytes));
        spare_bytes.is_some() || too_old(sealed)
    });
    // Turning tiering off gives up what only the object store has.
    let given_up = settings.tiering.is_none().then(|| range.last_released()).flatten();
    expired.last().into_iter().chain(given_up).map(|sealed| sealed.end).max().filter(|&end| end > range.start)
}

fn expire(range: &Range) -> Option<Command> {
    Some(range.command(range.spent_segment()?.segment.id, Change::Expire(Flag {})))
}

/// Those of `ranges` whose active segments have committed anything.
pub(super) async fn written(
    context: &Context,
    metadata: &Metadata,
    ranges: impl Iterator<Item = RangeId>,
) -> BTreeSet<RangeId> {
    let mut by_primary = BTreeMap::<NodeId, Vec<u64>>::new();
    for active in ranges.filter_map(|id| metadata.active_in(id)).filter(|it| metadata.is_alive(it.primary)) {
        by_primary.entry(active.primary).or_default().push(active.segment.range.0);
    }
    let probes = by_primary.into_iter().map(|(primary, ranges)| {
        context.peers.call(primary, &ProbeRequest { ranges, ..ProbeRequest::default() }, PROBE_TIMEOUT)
    });
    let answers = join_all(probes).await;
    let written = answers.iter().flatten().flat_map(|points| points.watermarks()).filter(|&(range, watermark)| {
        metadata.active(range, watermark.segment).is_some_and(|active| watermark.commit > active.segment.base)
    });
    written.map(|(range, _)| range).collect()
}
