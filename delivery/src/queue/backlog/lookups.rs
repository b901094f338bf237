//! What a queue looks up in the metadata and on the clocks.

use rangelog_broker::Log;
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{
    Offset, TopicId,
    group::{DeadLetters, Sharing},
    transaction::Isolation,
};

use crate::{
    coordinator::Context,
    partitions::{partition_of, position_number},
    queue::{TopicRange, range_queue::Terms, rows::Moment},
};

/// Who takes from a backlog, and so whose settings it goes by.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::queue) enum Takers {
    #[default]
    Workers,
    /// They see partitions, so in an elastic topic a range queue serves a partition, under its position's number.
    ShareConsumers,
}

impl Takers {
    /// Attempts are unlimited in a topic that this node has not heard of yet, so no record is given up by mistake.
    pub fn terms(self, cx: &Context, topic: TopicId) -> Terms {
        let of_topic = || cx.metadata.topic_by_id(topic).and_then(|it| it.settings.queue_max_attempts);
        let sharing = self.sharing(cx);
        Terms {
            now: cx.now,
            max_attempts: sharing.map(|it| it.attempts).or_else(of_topic),
            backs_off: sharing.is_none(),
            drops_dead: sharing.is_some_and(|it| it.dead_letters == DeadLetters::Dropped),
        }
    }

    pub fn dead_letters(self, cx: &Context) -> DeadLetters {
        self.sharing(cx).map_or(DeadLetters::Beside, |it| it.dead_letters.clone())
    }

    pub fn isolation(self, cx: &Context) -> Isolation {
        if self.sharing(cx).is_none_or(|it| it.reads_committed) { Isolation::Committed } else { Isolation::Uncommitted }
    }

    /// The numbers of a topic's range queues.
    pub(super) fn numbers(self, topic: &Topic) -> Vec<u32> {
        match self {
            Self::Workers => topic.ranges.numbers().collect(),
            Self::ShareConsumers => (0..topic.partition_count()).map(|it| position_number(topic, it)).collect(),
        }
    }

    /// Whether a topic's range queues come and go as its ranges split and merge.
    pub(super) fn follows_lineage(self, topic: &Topic) -> bool {
        self == Self::Workers && topic.lineage.is_some()
    }

    fn sharing<'a>(self, cx: &Context<'a>) -> Option<&'a Sharing> {
        (self == Self::ShareConsumers).then(|| sharing(cx))
    }
}

pub(in crate::queue) fn sharing<'a>(cx: &Context<'a>) -> &'a Sharing {
    &cx.metadata.group_settings(cx.name()).sharing
}

pub(in crate::queue) fn log_of(metadata: &Metadata, TopicRange { topic, range }: TopicRange) -> Option<Log> {
    let topic = metadata.topic_by_id(topic)?;
    partition_of(range).map_or_else(|| topic.ranges.get(range).map(Log::Range), |it| Log::of_partition(topic, it))
}

/// The records before this offset have been deleted.
pub(in crate::queue) fn start_of(metadata: &Metadata, at: TopicRange) -> Offset {
    let start = match log_of(metadata, at) {
        Some(Log::Partition(topic, number)) => metadata.partition_log(topic, number).map(|log| log.floor()),
        log => log.and_then(|log| log.start(metadata)),
    };
    start.unwrap_or_default()
}

/// A wall clock that the cluster knows to be wrong is corrected, or it would end delays early.
pub(super) fn moment(cx: &Context) -> Moment {
    let me = cx.metadata.member_labelled(cx.runtime.label());
    let skew_ms = me.and_then(|me| cx.metadata.clock_skew_ms(me.id)).unwrap_or(0);
    Moment { now: cx.now, wall_ms: cx.runtime.now_ms().saturating_sub(skew_ms), level: cx.metadata.format_level() }
}
