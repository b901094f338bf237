//! The positions that a mirror copies from its source.
//!
//! Promise: a copy never takes a group back before what one of its members has committed here. Until the promotion it
//! takes no group back at all, so copies may arrive in any order, and a late one from a deposed leader does no harm.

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
    /// Gives a group these positions, and makes it if need be. A group that has members here is left alone.
    pub async fn copy_positions(&self, request: &CopyPositionsRequest) -> Result<()> {
        self.forward(&request.group, request, Route { create: true, ..Route::READ }).await.map(drop)
    }
}

/// The coordinator's side.
pub(super) async fn copy(delivery: Delivery, request: CopyPositionsRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let write = |kind: &mut dyn Kind, cx: &mut Context| write(kind, cx, &request);
    let written = match group.with_idle(write) {
        Err(error) if error.kind() == ErrorKind::UnknownGroup => {
            group.with_kind(GroupKind::Classic.stored(), true, write)
        }
        Err(error) if error.kind() == ErrorKind::Conflict => Ok(Ok(())),
        written => written,
    };
    group.answer(written.flatten()).await.map(|()| Empty {})
}

fn write(kind: &mut dyn Kind, cx: &mut Context, request: &CopyPositionsRequest) -> Result<()> {
    if GroupKind::of(cx).is_some_and(GroupKind::leases_records) {
        return Err(ErrorKind::Conflict.error("a queue or a share group has its name here"));
    }
    for ClassicPosition { topic, range, offset, metadata, .. } in &request.positions {
        let topic = TopicId(*topic);
        let copy =
            Commit { offset: offset.unwrap_or(-1), metadata: metadata.clone(), leader_epoch: Some(COPIED_EPOCH) };
        let is_promoted = cx.metadata.topic_by_id(topic).is_some_and(|topic| topic.mirror.is_none());
        let held = cx.commit(topic, *range);
        if is_promoted
            || cx.is_deleted(topic)
            || held.as_ref().is_some_and(|held| !replaces(&copy, held, request.is_final))
        {
            continue;
        }
        if held.is_none() {
            cx.check_room(POSITION_BYTES + metadata.as_ref().map_or(0, String::len))?;
        }
        cx.set_commit(topic, *range, &copy);
        kind.on_reset(cx, topic, *range);
    }
    Ok(())
}

fn replaces(copy: &Commit, held: &Commit, is_final: bool) -> bool {
    let was_copied = held.leader_epoch == Some(COPIED_EPOCH);
    copy.offset > held.offset || was_copied && copy != held && (is_final || copy.offset == held.offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_final_copy_goes_back_and_only_over_another_copy() {
        let at = |offset, leader_epoch| Commit { offset, metadata: None, leader_epoch };
        let replaced = |offset, held_epoch| {
            [false, true].map(|is_final| replaces(&at(offset, Some(COPIED_EPOCH)), &at(5, held_epoch), is_final))
        };
        assert_eq!([replaced(6, None), replaced(6, Some(COPIED_EPOCH))], [[true; 2]; 2]);
        assert_eq!([replaced(4, None), replaced(4, Some(COPIED_EPOCH))], [[false; 2], [false, true]]);
    }
}
