//! What a queue looks up in the metadata and on the clocks.

use rangelog_cluster::{Metadata, Range};
use rangelog_protocol::{Offset, TopicId};

use crate::{
    coordinator::Context,
    queue::{TopicRange, range_queue::Terms, rows::Moment},
};

/// Attempts are unlimited in a topic that this node has not heard of yet, so no record is given up by mistake.
pub(in crate::queue) fn terms(cx: &Context, topic: TopicId) -> Terms {
    Terms { now: cx.now, max_attempts: cx.metadata.topic_by_id(topic).and_then(|it| it.settings.queue_max_attempts) }
}

pub(in crate::queue) fn range_of(metadata: &Metadata, TopicRange { topic, range }: TopicRange) -> Option<&Range> {
    metadata.range_of(metadata.topic_by_id(topic)?, range).map(|range| &**range)
}

pub(in crate::queue) fn start_of(metadata: &Metadata, at: TopicRange) -> Offset {
    range_of(metadata, at).map(|range| range.start).unwrap_or_default()
}

/// A wall clock that the cluster knows to be wrong is corrected, or it would end delays early.
pub(super) fn moment(cx: &Context) -> Moment {
    let me = cx.metadata.member_labelled(cx.runtime.label());
    let skew_ms = me.and_then(|me| cx.metadata.clock_skew_ms(me.id)).unwrap_or(0);
    Moment { now: cx.now, wall_ms: cx.runtime.now_ms().saturating_sub(skew_ms), level: cx.metadata.format_level() }
}
