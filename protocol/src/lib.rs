//! The vocabulary that every part of Rangelog shares: ids, errors, record formats and wire messages.
//!
//! Nothing here touches a clock, a socket or a file.

pub mod access;
pub mod api;
pub mod batch;
pub mod cursor;
pub mod elastic;
mod error;
mod format;
pub mod frame;
mod ids;
pub mod kafka_settings;
pub mod peer;
pub mod quota;
pub mod routing;
pub mod topic;
pub mod units;

pub use error::{Error, ErrorKind, Result};
pub use format::{FormatLevel, Undecodable, VERSION, decode_whole};
pub use ids::{
    ClusterId, HighWatermark, NodeId, NodeLabel, Offset, RangeId, RunId, SegmentId, SegmentRef, TopicId, majority,
};

/// The CRC-32C of `bytes`: the one checksum of every Rangelog format.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}
