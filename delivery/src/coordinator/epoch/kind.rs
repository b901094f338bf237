//! What a coordinator needs of the code that uses it. It knows a kind of group only by a number and by these traits.

use std::{any::Any, time::Duration};

use rangelog_cluster::Metadata;
use rangelog_protocol::{Result, TopicId};

use super::context::Context;
use crate::table::Table;

/// A member of a group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MemberInfo {
    /// Unique in its group.
    pub id: String,
    /// Where it runs.
    pub host: String,
    /// The ranges that it holds, by number.
    pub ranges: Vec<(TopicId, u32)>,
}

/// What a coordinator keeps in memory for one group. It is dropped with the epoch, so all that must last is in the
/// table.
///
/// Every method, and `Drop`, runs under a lock that the group shares with others: none may block, or use a `Group`.
pub(crate) trait Kind: Any + Send {
    /// The number that tables of this kind are stored with.
    fn number() -> u8
    where
        Self: Sized;

    /// Whether anyone is using the group, so that it may not be deleted, be reset or change its kind.
    fn is_busy(&self) -> bool;

    /// Whether the table says all there is to say, and no timer matters. The group may then be packed, and may expire.
    fn is_at_rest(&self) -> bool {
        false
    }

    fn members(&self, metadata: &Metadata) -> Vec<MemberInfo>;

    /// The earliest time given to [`Context::wake_at`] has come. The later ones are forgotten.
    fn on_timer(&mut self, _: &mut Context) {}

    /// One of the table's topics was altered, or was deleted and has left the table.
    fn on_topics_changed(&mut self, _: &mut Context) {}

    /// An operator has moved the position of this range.
    fn on_reset(&mut self, _: &mut Context, _: TopicId, _: u32) {}

    /// A transaction that had sent positions in this topic has ended.
    fn on_settled(&mut self, _: &mut Context, _: TopicId) {}

    /// An operator has moved all the positions in this topic: to begin it again, or else to restore them.
    fn on_topic_reset(&mut self, _: &mut Context, _: TopicId, _begins_again: bool) {}
}

/// All the kinds of group that one coordinator keeps.
pub(crate) trait Kinds: Send + Sync {
    /// Refuses a table that has any row that this release cannot read whole (U2).
    fn check(&self, table: &Table) -> Result<()>;

    /// Builds a group's state from its table's entries. A new group has no entries.
    fn restore(&self, kind: u8, cx: &mut Context) -> Result<Box<dyn Kind>>;

    /// The state of a group whose table has passed [`Kinds::check`], if the group is at rest.
    fn at_rest(&self, table: &Table) -> Option<Box<dyn Kind>>;

    /// Whether a group may become one of another kind. It would keep its topics and positions.
    fn check_change(&self, group: &str, present: u8, is_busy: bool, wanted: u8) -> Result<()>;

    /// The kind to give a table that has lost its own, in a loss that an operator accepted.
    fn fallback(&self) -> u8;

    /// How long a group that is at rest and has no positions is kept.
    fn empty_retention(&self) -> Duration;
}
