//! The calls that nodes make on each other. They are private to a cluster: clients never see them.

use rangelog_protocol::{Error, ErrorKind, Offset};

use crate::{RangeId, SegmentId, SegmentRef};

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rangelog.peer.v1.rs"));
}

pub use generated::*;

/// The connection that a call travels on. Each lane has its own, so that one kind of traffic never queues behind
/// another; calls on one lane reach their handlers in the order in which they were made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// Raft and heartbeats, which bulk traffic must not be able to delay into a failover.
    Control = 0,
    /// Small questions with quick answers: probes, notifications, fences.
    Query = 1,
    /// Rounds, from a primary to its followers.
    Replication = 2,
    /// Batches, from a frontend to a primary.
    Forward = 3,
    /// Stored data, for readers and for repair.
    Fetch = 4,
    /// Requests to a group's coordinator that it answers promptly.
    Group = 5,
    /// Requests that a group's coordinator may keep waiting. However many there are, they take no room from other
    /// calls.
    Parked = 6,
}

/// A request, with the number that names it on the wire and the type of its answer.
pub trait Call: prost::Message + Default + 'static {
    /// Never reused for another call.
    const METHOD: u16;
    /// The connection that it travels on.
    const LANE: Lane;
    /// Its answer.
    type Reply: prost::Message + Default + 'static;
}

macro_rules! calls {
    ($($method:literal: $request:ident -> $reply:ident on $lane:ident;)*) => {$(
        impl $crate::messages::Call for $crate::messages::$request {
            const METHOD: u16 = $method;
            const LANE: $crate::messages::Lane = $crate::messages::Lane::$lane;
            type Reply = $crate::messages::$reply;
        }
    )*};
}

mod classic;
pub mod control;
mod copies;
mod data;
mod groups;
mod queues;

impl From<SegmentRef> for Segment {
    fn from(segment: SegmentRef) -> Self {
        Self { range: segment.range.0, id: segment.id.0, base: segment.base.0 }
    }
}

impl From<Segment> for SegmentRef {
    fn from(segment: Segment) -> Self {
        Self { range: RangeId(segment.range), id: SegmentId(segment.id), base: Offset(segment.base) }
    }
}

/// The segment that a request must name.
pub fn named(segment: Option<Segment>) -> Result<SegmentRef, Error> {
    segment.map(SegmentRef::from).ok_or_else(|| ErrorKind::InvalidArgument.error("the peer's call names no segment"))
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: error.kind().name().to_owned(), message: error.message().to_owned() }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        ErrorKind::from_name(&failure.kind).error(failure.message)
    }
}
