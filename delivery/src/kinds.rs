//! The kinds of group, and what the coordinator needs of each.

use std::{any::Any, fmt};

use rangelog_cluster::Metadata;
use rangelog_protocol::{Error, ErrorKind, Result, TopicId};

use crate::{
    classic::Classic,
    coordinator::Context,
    native::{self, Native},
    queue,
    table::Table,
};

/// How a group shares out records. The numbers are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GroupKind {
    /// The coordinator assigns whole ranges to subscriptions.
    Native = 1,
    /// Kafka clients assign ranges among themselves. It has the same positions as a native group.
    Classic = 2,
    /// Workers compete for single records.
    Queue = 3,
}

impl GroupKind {
    pub(crate) fn from_number(number: u32) -> Result<Self> {
        [Self::Native, Self::Classic, Self::Queue].into_iter().find(|&kind| kind as u32 == number).ok_or_else(too_new)
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Classic => "kafka",
            Self::Queue => "queue",
        })
    }
}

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
    fn kind() -> GroupKind
    where
        Self: Sized;

    /// The state that goes with the table's entries. A new group has none.
    fn restore(cx: &mut Context) -> Result<Self>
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
}

type Restore = fn(&mut Context) -> Result<Box<dyn Kind>>;

/// The state of a group whose table says that it is of this kind.
pub(crate) fn restore(kind: GroupKind, cx: &mut Context) -> Result<Box<dyn Kind>> {
    fn known<K: Kind>() -> (GroupKind, Restore) {
        (K::kind(), |cx| Ok(Box::new(K::restore(cx)?)))
    }
    let kinds = [
        // One line for each kind.
        known::<Classic>(),
        known::<Native>(),
        known::<queue::Queue>(),
    ];
    kinds.into_iter().find(|&(known, _)| known == kind).ok_or_else(too_new)?.1(cx)
}

/// Refuses a table that has any row that this release cannot read whole (U2).
pub(crate) fn check(table: &Table) -> Result<()> {
    table.check()?;
    match table.kind() {
        Some(GroupKind::Native) => native::check(table),
        Some(GroupKind::Classic) => Classic::read(table).map(drop),
        Some(GroupKind::Queue) => queue::check(table),
        None => Ok(()),
    }
}

/// The state of a group whose table has passed [`check`], if it is at rest.
///
/// A queue never is: it must tell its next worker what it has lost, however long that takes.
pub(crate) fn at_rest(table: &Table) -> Option<(GroupKind, Box<dyn Kind>)> {
    let kind = table.kind()?;
    let state: Box<dyn Kind> = match kind {
        GroupKind::Native => Box::new(Native::at_rest(table)?),
        GroupKind::Classic => Box::new(Classic::read(table).expect("the table has been checked")),
        GroupKind::Queue => return None,
    };
    state.is_at_rest().then_some((kind, state))
}

fn too_new() -> Error {
    ErrorKind::Unavailable.error("the group is of a kind that only a newer release knows; upgrade this node")
}
