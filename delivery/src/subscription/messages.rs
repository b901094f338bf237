//! What a subscriber asks for, says and is told, whichever protocol carries it.

use std::sync::Arc;

use rangelog_cluster::Topic;
use rangelog_protocol::{Error, Offset, cursor::Cursor, transaction::Isolation};

use super::{Credit, Pushed, Window};

/// A request to follow a topic.
#[derive(Debug)]
pub struct Subscribe {
    /// The topic.
    pub topic: Arc<Topic>,
    /// Where to begin. A group heeds it only if it is new to the topic.
    pub start: Cursor,
    /// Which of the topic's ranges.
    pub target: Target,
    /// How much may be sent and not yet credited.
    pub window: Window,
    /// Which records to send.
    pub isolation: Isolation,
    /// Whether to send batches as they are stored, in place of records.
    pub wants_batches: bool,
    /// Whether to send [`Event::CaughtUp`].
    pub reports_end: bool,
}

/// The ranges that a subscription follows.
#[derive(Debug)]
pub enum Target {
    /// All of them, those that are added later too.
    All,
    /// The one with this number.
    Range(u32),
    /// Those that a group assigns.
    Group(Joining),
}

/// A request to be a member of a native group.
#[derive(Debug)]
pub struct Joining {
    /// The group's name.
    pub group: String,
    /// Where the subscriber runs.
    pub host: String,
    /// The name that the same subscriber had on a stream that broke.
    pub replaces: Option<String>,
    /// How far that stream had come, in the ranges that are taken over from it.
    pub resume: Vec<HeldOffset>,
    /// Whether the subscription's start goes on from an earlier reader, and is not a new beginning.
    pub has_cursor: bool,
}

/// An offset in a range, with the grant under which a member holds that range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldOffset {
    /// The range's number.
    pub range: u32,
    /// Higher each time that the group gives out a range.
    pub grant: u64,
    /// The first offset that is not included.
    pub offset: Offset,
}

/// What a subscriber says. The parts take effect in this order.
#[derive(Debug, Default)]
pub struct Command {
    /// Room for more records.
    pub credit: Credit,
    /// The records below these offsets have been handled.
    pub acknowledge: Vec<HeldOffset>,
    /// These recalled ranges may go to other members.
    pub release: Vec<HeldOffset>,
}

/// What a subscriber is told.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// The first event.
    Opened {
        /// The subscription's name in its group.
        member: Option<String>,
        /// The ranges that were taken over from the member that it replaces.
        resumed: Vec<u32>,
    },
    /// The next records of one range.
    Pushed(Pushed),
    /// Every record that was acknowledged to its producer before the subscription opened has been sent.
    CaughtUp,
    /// The member holds a range, whose records follow from here.
    Assigned(HeldOffset),
    /// Nothing from here on will be sent, and the range is wanted back.
    Recalled(HeldOffset),
    /// The member no longer holds a range, whose position it left here.
    Revoked(HeldOffset),
    /// This position is durable.
    Committed(HeldOffset),
    /// This acknowledgement was not stored.
    Refused(HeldOffset, Error),
    /// These offsets of this range were deleted before the group came to them.
    Skipped(u32, std::ops::Range<Offset>),
    /// Outside a group, the subscription has gone on from some ranges of an elastic topic to others.
    Moved {
        /// The ranges that have been sent to their ends.
        left: Vec<u32>,
        /// The ranges that follow, and from where.
        entered: Vec<(u32, Offset)>,
    },
}
