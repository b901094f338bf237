//! The public gRPC API: the messages and stubs of `rangelog.proto`, and how errors travel over it.

mod codec;
mod status;

pub use generated::*;
pub use status::{is_from_node, is_tls_required, tls_required};

use crate::topic::MAX_BATCH_BYTES;

#[allow(missing_docs, clippy::all, rustdoc::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rangelog.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/server/rangelog.v1.rs"));
}

/// The encoded descriptors of the API, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/public.descriptors"));

/// The largest request that a node takes: the largest batch, and room for what surrounds it.
pub const MAX_REQUEST_BYTES: usize = MAX_BATCH_BYTES + (1 << 20);
