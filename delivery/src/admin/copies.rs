//! The positions that a mirror copies from its source.
//!
//! Promise: a copy never takes a group back before what one of its members has committed here, and is never dropped in
//! silence. Only a copy that says so goes back over an earlier one, so a late one from a deposed leader does no harm.

use std::collections::BTreeSet;

use rangelog_peer::messages::{ClassicPosition, CopyPositionsRequest, Empty};
use rangelog_protocol::{ErrorKind, Result, TopicId};

use crate::{
    Delivery, GroupKind,
    coordinator::{Context, Kind},
    forward::Route,
    table::{Commit, POSITION_BYTES},
};

/// Stands for the leader epoch of a copied position. The source's epochs mean nothing here, and no client commits this.
pub const COPIED_EPOCH: i32 = i32::MIN;

impl Delivery {
    /// Gives a group these positions, and makes it if need be. It fails if that would move a group in a topic
    /// which its members here are reading.
    pub async fn copy_positions(&self, request: &CopyPositionsRequest) -> Result<()> {
        self.forward(&request.group, request, Route { create: true, ..Route::READ }).await.map(drop)
    }
}

/// The coordinator's side.
pub(super) async fn copy(delivery: Delivery, request: CopyPositionsRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let write = |kind: &mut dyn Kind, cx: &mut Context| write(kind, cx, &request);
    let written = match group.with_present(write) {
        Err(error) if error.kind() == ErrorKind::UnknownGroup && !request.positions.is_empty() => {
            group.with_kind(GroupKind::Classic.stored(), true, write)
        }
        written => written,
    };
    group.answer(written.flatten()).await.map(|()| Empty {})
}

fn write(kind: &mut dyn Kind, cx: &mut Context, request: &CopyPositionsRequest) -> Result<()> {
    if GroupKind::of(cx).is_some_and(GroupKind::leases_records) {
        return Err(ErrorKind::Conflict.error("a queue or a share group has its name here"));
    }
    let is_mirrored =
        |topic| !cx.is_deleted(topic) && cx.metadata.topic_by_id(topic).is_none_or(|topic| topic.mirror.is_some());
    let copies = request.positions.iter().map(|ClassicPosition { topic, range, offset, metadata, .. }| {
        let copy =
            Commit { offset: offset.unwrap_or(-1), metadata: metadata.clone(), leader_epoch: Some(COPIED_EPOCH) };
        (TopicId(*topic), *range, copy)
    });
    let copies = copies.filter(|(topic, range, copy)| {
        cx.commit(*topic, *range).is_none_or(|held| replaces(copy, &held, request.may_go_back))
    });
    let named = BTreeSet::from_iter(request.positions.iter().map(|it| (TopicId(it.topic), it.range)));
    let gone = cx.commits().filter(|(topic, range, held)| {
        held.leader_epoch == Some(COPIED_EPOCH)
            && request.whole_topics.contains(&topic.0)
            && !named.contains(&(*topic, *range))
    });
    let changes = copies
        .map(|(topic, range, copy)| (topic, range, Some(copy)))
        .chain(gone.map(|(topic, range, _)| (topic, range, None)));
    let changes = Vec::from_iter(changes.filter(|&(topic, ..)| is_mirrored(topic)));

    let members = kind.members(cx.metadata);
    let in_use = BTreeSet::from_iter(members.iter().flat_map(|member| &member.ranges).map(|&(topic, _)| topic));
    if changes.iter().any(|(topic, ..)| in_use.contains(topic)) {
        return Err(ErrorKind::Conflict
            .error("it stands elsewhere at the source, and has members here that read the copy; stop them"));
    }
    for (topic, range, copy) in changes {
        match copy {
            Some(copy) => {
                if cx.commit(topic, range).is_none() {
                    cx.check_room(POSITION_BYTES + copy.metadata.as_ref().map_or(0, String::len))?;
                }
                cx.set_commit(topic, range, &copy);
            }
            None if cx.positions_from(topic, 0).eq([range]) => cx.remove_topic(topic),
            None => cx.remove_position(topic, range),
        }
        kind.on_reset(cx, topic, range);
    }
    Ok(())
}

fn replaces(copy: &Commit, held: &Commit, may_go_back: bool) -> bool {
    let was_copied = held.leader_epoch == Some(COPIED_EPOCH);
    copy.offset > held.offset || was_copied && copy != held && (may_go_back || copy.offset == held.offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_goes_back_only_if_it_may_and_only_over_another_copy() {
        let at = |offset, leader_epoch| Commit { offset, metadata: None, leader_epoch };
        let replaced = |offset, held_epoch| {
            [false, true].map(|may_go_back| replaces(&at(offset, Some(COPIED_EPOCH)), &at(5, held_epoch), may_go_back))
        };
        assert_eq!([replaced(6, None), replaced(6, Some(COPIED_EPOCH))], [[true; 2]; 2]);
        assert_eq!([replaced(4, None), replaced(4, Some(COPIED_EPOCH))], [[false; 2], [false, true]]);
    }
}
