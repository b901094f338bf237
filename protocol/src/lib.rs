//! What clients and nodes both know: ids, errors, record batches, topics' settings and the public gRPC API.
//!
//! What only nodes say to each other is in `rangelog-peer`. Nothing here touches a clock, a socket or a file.

pub mod access;
pub mod address;
pub mod api;
pub mod batch;
pub mod cleanup;
pub mod cursor;
pub mod elastic;
mod error;
mod format;
pub mod group;
mod ids;
pub mod kafka_settings;
pub mod lines;
pub mod quota;
pub mod routing;
pub mod start;
pub mod tiering;
pub mod topic;
pub mod transaction;
pub mod units;

pub use error::{Error, ErrorKind, Result};
pub use format::{FormatLevel, VERSION};
pub use ids::{ClusterId, NodeLabel, Offset, TopicId, majority};

/// The CRC-32C of `bytes`: the one checksum of every Rangelog format.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}
