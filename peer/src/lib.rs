//! What the nodes of a cluster say to each other, and the connections that carry it. No client sees any of it.
//!
//! These formats change only with a [`FormatLevel`](rangelog_protocol::FormatLevel), since two releases share a cluster
//! during an upgrade.

mod decode;
mod ids;
pub mod messages;
mod nodes;
mod objects;
mod peers;
mod transactions;

pub use decode::{Undecodable, decode_whole};
pub use ids::{HighWatermark, NodeId, Piece, RangeId, RunId, SegmentId, SegmentRef};
pub use nodes::Nodes;
pub use objects::{ObjectId, ObjectKind, SegmentObject};
pub use peers::{Peers, Seeker, Witness};
pub use transactions::{AbortedTransaction, OpenTransaction, Transaction, Writer};
