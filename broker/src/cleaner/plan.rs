//! Decides when a range is cleaned, and which segments become one.

use rangelog_cluster::{Metadata, Purge, Range, SealedSegment, Tombstones};
use rangelog_protocol::{Offset, cleanup::Compaction, topic::TopicSettings};

use super::filter::LastRecords;

/// Bounds the size of the command that offers a replacement.
const MAX_INPUTS: usize = 1024;
/// A labelled segment's index has an entry for each frame, so small frames must not be joined into a large one.
const MAX_JOINED_LABELLED_BYTES: u64 = 16 << 20;
const MAX_MERGED_BYTES: u64 = 64 << 20;
/// A merge of fewer would be due again after every restart.
const MIN_MERGED: usize = 3;
/// Above this size, a segment is rewritten only together with others that add [`MIN_GROWTH`] to it. So each byte is
/// rewritten a few times at most, however many small segments follow.
const CHEAP_BYTES: u64 = 1 << 20;
const MIN_GROWTH: (u64, u64) = (1, 4);
/// A merged segment is as old as its youngest input. The others outlive their retention by one part in this at most.
const AGE_TOLERANCE: u32 = 100;
/// How soon a range is looked at again if a transaction holds back its cleaning. No change of metadata tells of its end.
const HELD_MS: i64 = 1000;

/// What one pass over a range is to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pass {
    /// The dirty records that are old enough to be cleaned. There may be none.
    pub dirty: std::ops::Range<Offset>,
    /// The tombstones that are due, if any are.
    pub purge: Option<Purge>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Due {
    Now(Pass),
    /// Nothing is due before this time of the cluster's clock, unless the range changes.
    At(i64),
    Never,
}

/// Whether a range is to be cleaned. Only sealed segments below its `stable` offset ever are (C1).
pub(super) fn due(metadata: &Metadata, range: &Range, settings: &TopicSettings, stable: Offset, now_ms: i64) -> Due {
    let Some(compaction) = &settings.compaction else { return Due::Never };
    let cleaning = range.cleaning();
    let dirty = Vec::from_iter(range.dirty_segments());
    let cleanable_ms = |sealed: &SealedSegment| {
        sealed.cleanable_ms(compaction).max(if sealed.end > stable { now_ms + HELD_MS } else { 0 })
    };
    let (cleanable, young) = dirty.split_at(dirty.iter().take_while(|it| cleanable_ms(it) <= now_ms).count());
    let expired = cleaning.tombstones.iter().take_while(|it| it.due_ms(compaction) <= now_ms).last();

    let overdue_ms = cleanable.first().map(|oldest| overdue_ms(oldest, settings, compaction));
    let from = range.dirty_from();
    let is_worth_it = || {
        let dirty_bytes = |segments: &[&SealedSegment]| segments.iter().map(|sealed| sealed.bytes).sum::<u64>();
        let inherited = ancestors(metadata, range).into_iter().map(|ancestor| ancestor.sealed.bytes());
        let clean_bytes = range.sealed.bytes() - dirty_bytes(&dirty) + inherited.sum::<u64>();
        compaction.is_dirty_enough(dirty_bytes(cleanable), clean_bytes)
    };
    // A range that has been split or merged gets no dirtier by waiting.
    let is_urgent = from < cleaning.requested_to || range.active.is_none() || overdue_ms <= Some(now_ms);
    if expired.is_some() || !cleanable.is_empty() && (is_urgent || is_worth_it()) {
        let purge = expired.map(Tombstones::as_purge).or(cleaning.expired);
        return Due::Now(Pass { dirty: from..cleanable.last().map_or(from, |last| last.end), purge });
    }
    let next_purge_ms = cleaning.tombstones.first().map(|tombstones| tombstones.due_ms(compaction));
    let next_cleanable_ms = young.first().map(|sealed| cleanable_ms(sealed));
    [overdue_ms, next_purge_ms, next_cleanable_ms].into_iter().flatten().min().map_or(Due::Never, Due::At)
}

/// When a segment's first record may have waited for `max.compaction.lag.ms`. It is dated by its last.
fn overdue_ms(sealed: &SealedSegment, settings: &TopicSettings, compaction: &Compaction) -> i64 {
    let left = compaction.max_lag - settings.longest_roll_age();
    sealed.first_stored_at().saturating_add(left.as_millis().try_into().unwrap_or(i64::MAX))
}

/// The last sealed record of a range, and of each of its partitions.
pub(super) fn last_records(metadata: &Metadata, range: &Range) -> LastRecords {
    let last = range.sealed.before(range.sealed_end()).find(|sealed| sealed.records() > 0);
    let topic = metadata.topic_by_id(range.topic);
    let kin = topic.and_then(|topic| topic.lineage.as_ref()?.get(range.number));
    let partitions = topic.zip(kin).map(|(topic, kin)| topic.settings.elasticity.partitions.overlapping(kin.span));
    let logs = partitions.into_iter().flatten().filter_map(|partition| metadata.partition_log(range.topic, partition));
    LastRecords {
        range_end: last.map(SealedSegment::records_end).unwrap_or_default(),
        partition_ends: logs.filter_map(|log| Some((log.number(), log.sealed_records_end()?))).collect(),
        shift: kin.map_or(0, |kin| kin.shift),
    }
}

/// A range's ancestors, oldest first.
pub(super) fn ancestors<'a>(metadata: &'a Metadata, range: &Range) -> Vec<&'a Range> {
    let Some(topic) = metadata.topic_by_id(range.topic) else { return Vec::new() };
    let numbers = topic.lineage.iter().flat_map(|lineage| lineage.ancestors([range.number]));
    numbers.filter_map(|number| metadata.range_of(topic, number)).map(|ancestor| &**ancestor).collect()
}

/// Whether a pass takes `next` into the output that has `bytes` of `inputs`.
pub(super) fn may_join(settings: &TopicSettings, inputs: &[&SealedSegment], bytes: u64, next: &SealedSegment) -> bool {
    let limit = size_limit(settings, next);
    // Most of what has never been cleaned is expected to go.
    let fits = bytes < limit / 2 && (next.rewritten.is_none() && !next.is_labelled || bytes + next.bytes <= limit);
    let last = inputs.last().expect("a replacement has an input");
    // An output without records has no age to keep.
    fits && inputs.len() < MAX_INPUTS && last.adjoins(next) && (bytes == 0 || settings.age_limit().is_none())
}

fn size_limit(settings: &TopicSettings, input: &SealedSegment) -> u64 {
    settings.segment_bytes.min(if input.is_labelled { MAX_JOINED_LABELLED_BYTES } else { u64::MAX })
}

/// The small segments around `anchor` that are worth merging into one, oldest first. There may be none.
pub(super) fn to_merge<'a>(
    range: &'a Range,
    settings: &TopicSettings,
    anchor: &'a SealedSegment,
) -> Vec<&'a SealedSegment> {
    let mut window = Window::of(range, settings, anchor);
    let older = Vec::from_iter(range.sealed.before(anchor.segment.base).take_while(|sealed| window.take(sealed)));
    let newer = range.sealed.after(|sealed| sealed.end <= anchor.end).take_while(|sealed| window.take(sealed));
    let all = Vec::from_iter(older.into_iter().rev().chain([anchor]).chain(newer));

    let mut chosen = &all[..];
    while let Some((at, largest)) = chosen.iter().enumerate().max_by_key(|(_, sealed)| sealed.bytes) {
        let others = chosen.iter().map(|sealed| sealed.bytes).sum::<u64>() - largest.bytes;
        if largest.bytes <= CHEAP_BYTES || others * MIN_GROWTH.1 >= largest.bytes * MIN_GROWTH.0 {
            break;
        }
        chosen = if largest.end <= anchor.end { &chosen[at + 1..] } else { &chosen[..at] };
    }
    if chosen.len() >= MIN_MERGED { chosen.to_vec() } else { Vec::new() }
}

/// The offsets of the fewest segments around `anchor` that could be merged, if it has enough small neighbours.
pub(super) fn least_merge(
    range: &Range,
    settings: &TopicSettings,
    anchor: &SealedSegment,
) -> Option<std::ops::Range<Offset>> {
    let mut window = Window::of(range, settings, anchor);
    let mut take = |sealed: &&SealedSegment| window.count < MIN_MERGED && window.take(sealed);
    range.sealed.after(|sealed| sealed.end <= anchor.end).take_while(&mut take).for_each(drop);
    range.sealed.before(anchor.segment.base).take_while(&mut take).for_each(drop);
    (window.count == MIN_MERGED).then_some(window.offsets)
}

/// Whether a segment is small enough to be merged with others.
pub(super) fn is_small(settings: &TopicSettings, sealed: &SealedSegment) -> bool {
    sealed.bytes <= size_limit(settings, sealed).min(MAX_MERGED_BYTES) / 2
}

/// Adjacent segments that could be one.
struct Window<'a> {
    range: &'a Range,
    settings: &'a TopicSettings,
    anchor: &'a SealedSegment,
    offsets: std::ops::Range<Offset>,
    /// When the segments that have records were stored.
    times: Option<(i64, i64)>,
    bytes: u64,
    count: usize,
}

impl<'a> Window<'a> {
    fn of(range: &'a Range, settings: &'a TopicSettings, anchor: &'a SealedSegment) -> Self {
        let offsets = anchor.segment.base..anchor.end;
        Self { range, settings, anchor, offsets, times: times_of(anchor), bytes: anchor.bytes, count: 1 }
    }

    /// Takes in a segment at either end, if it fits.
    fn take(&mut self, sealed: &SealedSegment) -> bool {
        let Self { range, settings, anchor, .. } = *self;
        let offsets = self.offsets.start.min(sealed.segment.base)..self.offsets.end.max(sealed.end);
        let times = self.times.into_iter().chain(times_of(sealed)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        // The newest input dates the output, even if it has no records.
        let newest_ms = anchor.stored_at.max(sealed.stored_at);
        let times = times.map(|(first_ms, last_ms)| (first_ms, last_ms.max(newest_ms)));
        let is_dirty = |sealed: &SealedSegment| sealed.end > range.cleaning().cleaned_to;
        let fits = (sealed.end == self.offsets.start || sealed.segment.base == self.offsets.end)
            && sealed.is_labelled == anchor.is_labelled
            && sealed.end.min(anchor.end) > range.start
            && is_small(settings, sealed)
            && self.bytes + sealed.bytes <= size_limit(settings, anchor).min(MAX_MERGED_BYTES)
            && self.count < MAX_INPUTS
            // Dirty bytes are counted by whole segments.
            && is_dirty(sealed) == is_dirty(anchor)
            && times.is_none_or(|(first_ms, last_ms)| last_ms.abs_diff(first_ms) <= tolerance_ms(settings, is_dirty(anchor)));
        if fits {
            *self = Self { offsets, times, bytes: self.bytes + sealed.bytes, count: self.count + 1, ..*self };
        }
        fits
    }
}

fn times_of(sealed: &SealedSegment) -> Option<(i64, i64)> {
    (sealed.records() > 0).then(|| (sealed.first_stored_at(), sealed.stored_at))
}

/// How much younger a merge may make a record. In a compacted topic, it must not put off the record's deletion (C5)
/// or its cleaning.
fn tolerance_ms(settings: &TopicSettings, is_dirty: bool) -> u64 {
    match (settings.compaction, settings.age_limit()) {
        (Some(compaction), limit) if limit.is_some() || is_dirty && !compaction.min_lag.is_zero() => 0,
        (_, Some(limit)) => (limit / AGE_TOLERANCE).as_millis() as u64,
        (_, None) => u64::MAX,
    }
}
