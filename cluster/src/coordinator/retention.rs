//! Advances each range's start past the segments that its topic no longer keeps.
//!
//! The last sealed segment outlives its records, because a new primary takes the producer table from it (R6). It goes
//! once the active segment has committed a table of its own, or once every producer in it has expired.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use rangelog_protocol::{
    NodeId, Offset, RangeId, SegmentId,
    peer::{
        ProbeRequest,
        control::{Command, Mark, range_command::Change},
    },
    topic::{PRODUCER_EXPIRY, TopicSettings},
};
use tokio::time::{Instant, sleep};

use super::Coordinator;
use crate::{Metadata, Range, SealedSegment, context::Context};

const RANGES_PER_PASS: usize = 4096;
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);

pub(super) async fn run(coordinator: &Coordinator) {
    let (context, mut next) = (&coordinator.context, RangeId(0));
    // By the monotonic clock: a jump of the wall clock must not cost a producer table.
    let mut spent_since = BTreeMap::<RangeId, (SegmentId, Instant)>::new();
    loop {
        sleep(context.config.retention_interval).await;
        let (metadata, now_ms) = (context.metadata(), context.runtime.now_ms());
        let (mut commands, mut probes) = (Vec::new(), BTreeMap::<NodeId, Vec<u64>>::new());
        for range in metadata.ranges_from(next).take(RANGES_PER_PASS) {
            next = RangeId(range.id.0 + 1);
            let Some(topic) = metadata.topic_by_id(range.topic) else { continue };
            if let Some(start) = new_start(range, &topic.settings, now_ms) {
                commands.push(range.command(SegmentId(0), Change::AdvanceStart(start.0)));
            }
            let (Some(spent), Some(active)) = (spent(range), &range.active) else { continue };
            let since = spent_since.get(&range.id).filter(|(segment, _)| *segment == spent.segment.id);
            let since = since.map_or_else(Instant::now, |&(_, since)| since);
            spent_since.insert(range.id, (spent.segment.id, since));
            if since.elapsed() >= PRODUCER_EXPIRY {
                commands.extend(expire(range));
            } else if metadata.is_alive(active.primary) {
                probes.entry(active.primary).or_default().push(range.id.0);
            }
        }
        if metadata.ranges_from(next).next().is_none() {
            next = RangeId(0);
            spent_since.retain(|&id, _| metadata.range(id).is_some_and(|range| spent(range).is_some()));
        }
        let probes = probes.into_iter().map(|(primary, ranges)| superseded(context, &metadata, primary, ranges));
        tokio::join!(biased; coordinator.propose(commands), async {
            coordinator.propose(join_all(probes).await.concat()).await
        });
    }
}

/// Where a range should start, if that is later than where it does.
pub(super) fn new_start(range: &Range, settings: &TopicSettings, now_ms: i64) -> Option<Offset> {
    let too_old = |sealed: &SealedSegment| {
        // Records without a time, or dated in the future, age from their seal.
        let newest =
            if sealed.max_timestamp < 0 { sealed.sealed_at } else { sealed.max_timestamp.min(sealed.sealed_at) };
        let age = u64::try_from(now_ms.saturating_sub(newest)).map(Duration::from_millis);
        settings.retention_age.is_some_and(|limit| age.is_ok_and(|age| age > limit))
    };
    // A segment goes only if the sealed ones after it fill the limit by themselves.
    let mut spare_bytes = settings
        .retention_bytes
        .and_then(|limit| range.sealed.iter().map(|sealed| sealed.bytes).sum::<u64>().checked_sub(limit));
    let expired = range.sealed.iter().take_while(|sealed| {
        spare_bytes = spare_bytes.and_then(|spare| spare.checked_sub(sealed.bytes));
        spare_bytes.is_some() || too_old(sealed)
    });
    expired.last().map(|sealed| sealed.end).filter(|&end| end > range.start)
}

/// The segment that is kept only for its producer table.
fn spent(range: &Range) -> Option<&SealedSegment> {
    range.sealed.back().map(|last| &**last).filter(|last| last.end <= range.start)
}

fn expire(range: &Range) -> Option<Command> {
    Some(range.command(spent(range)?.segment.id, Change::Expire(Mark {})))
}

/// Commands that drop the spent segments of those `ranges` whose active segments have committed anything.
async fn superseded(context: &Context, metadata: &Metadata, primary: NodeId, ranges: Vec<u64>) -> Vec<Command> {
    let request = ProbeRequest { ranges, ..ProbeRequest::default() };
    let points = context.peers.call(primary, &request, PROBE_TIMEOUT).await.unwrap_or_default();
    let written = points.marks().filter(|&(range, mark)| {
        metadata.active(range, mark.segment).is_some_and(|active| mark.commit > active.segment.base)
    });
    written.filter_map(|(range, _)| expire(metadata.range(range)?)).collect()
}
