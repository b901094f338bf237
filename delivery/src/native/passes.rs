//! When a group began a topic, counted in the topic's passes of compaction. Its members are failed by that number if they
//! may have missed a tombstone (C4).
//!
//! A group without such a row began before any pass. That holds for one that Kafka's clients have used, or whose positions
//! were restored, since nothing is known of what those have seen.

use rangelog_protocol::{FormatLevel, TopicId};

use super::stored::{self, Row};
use crate::{coordinator::Context, table::Table};

/// The passes that the group's members go by.
pub(super) fn of(table: &Table, topic: TopicId) -> u64 {
    stored::passes(table, topic).map_or(0, |(passes, _)| passes)
}

/// Notes that the group begins the topic, for the first time or again.
pub(super) fn begin(cx: &mut Context, topic: TopicId) {
    put(cx, topic, cx.metadata.passes(topic), true);
}

/// Notes that the group goes on from a reader that began after this many passes.
pub(super) fn inherit(cx: &mut Context, topic: TopicId, passes: u64) {
    put(cx, topic, passes, false);
}

/// Raises the number as far as the group's positions allow. It must have no member in the topic, since that may have been
/// sent records beyond them.
pub(super) fn renew(cx: &mut Context, topic: TopicId) {
    let (passes, is_unread) = stored::passes(cx, topic).unwrap_or_default();
    let renewed = if is_unread {
        passes.max(cx.metadata.passes(topic))
    } else {
        cx.metadata.renewed_passes(topic, passes, |range| cx.position(topic, range))
    };
    put(cx, topic, renewed, is_unread);
}

/// Notes that a member has acknowledged something.
pub(super) fn on_commit(cx: &mut Context, topic: TopicId) {
    if let Some((passes, true)) = stored::passes(cx, topic) {
        put(cx, topic, passes, false);
    }
}

fn put(cx: &mut Context, topic: TopicId, passes: u64, is_unread: bool) {
    if passes == 0 && !is_unread {
        stored::remove_passes(cx, topic);
    } else if cx.metadata.format_level() >= FormatLevel::TWO {
        Row::Passes { topic, passes, is_unread }.put(cx);
    }
}
