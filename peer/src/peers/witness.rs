//! The part of the handshake that keeps out a node whose data directory is an old copy.

use rangelog_protocol::Result;

use crate::{NodeId, messages::Testimony};

/// Remembers how far the other nodes had come, and checks what they remember of this one.
///
/// Both ends of a connection testify before its first call, so an old copy is found out before it takes part.
pub trait Witness: Send + Sync {
    /// How far `node` had come when this node last heard from it.
    fn testify(&self, node: NodeId) -> Option<Testimony>;

    /// Takes another node's testimony about this one, and fails if the data directory has not come so far.
    fn hear(&self, testimony: Testimony) -> Result<()>;

    /// Whether this node may now make or answer the call with this method.
    fn permit(&self, method: u16) -> Result<()>;
}
