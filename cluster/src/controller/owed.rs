//! Asks the coordinators of queues what they still owe their workers, which age must not delete.
//!
//! A coordinator that does not answer may owe everything. That delays retention only in the topics that its queues
//! read.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use rangelog_peer::{
    RangeId,
    messages::{OwedRange, OwedRequest},
};
use rangelog_protocol::Offset;

use crate::{InternalTopic, Metadata, Range, context::Context};

const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// For each of `ranges` that a queue in use reads, an offset before which every such queue has finished.
pub(super) async fn owed_from(context: &Context, metadata: &Metadata, ranges: &[&Range]) -> BTreeMap<RangeId, Offset> {
    let mut by_home = BTreeMap::<u32, Vec<&Range>>::new();
    for &range in ranges {
        metadata.queue_homes(range.topic).for_each(|home| by_home.entry(home).or_default().push(range));
    }
    let answers = join_all(by_home.iter().map(|(&home, ranges)| ask(context, metadata, home, ranges))).await;
    let mut owed = BTreeMap::<RangeId, Offset>::new();
    for (ranges, answer) in by_home.values().zip(answers) {
        for (index, range) in ranges.iter().enumerate() {
            let from = answer.as_ref().and_then(|offsets| offsets.get(index)).map_or(range.start, |&it| Offset(it));
            owed.entry(range.id).and_modify(|least| *least = from.min(*least)).or_insert(from);
        }
    }
    owed
}

async fn ask(context: &Context, metadata: &Metadata, home: u32, ranges: &[&Range]) -> Option<Vec<u64>> {
    let coordinator =
        metadata.range_of(metadata.internal_topic(InternalTopic::Groups)?, home)?.active.as_ref()?.primary;
    let ranges = ranges.iter().map(|range| OwedRange { topic: range.topic.0, range: range.number }).collect();
    let reply = context.peers.call(coordinator, &OwedRequest { home, ranges }, ANSWER_TIMEOUT).await;
    reply.ok().map(|reply| reply.offsets)
}
