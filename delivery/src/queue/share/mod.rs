//! Share groups (KIP-932): a queue's backlog, served to Kafka's share consumers.
//!
//! A queue's promises hold. Kafka keeps a partition's share state on its leader and forgets who holds what when that
//! fails. Here all of a group's state is on its coordinator, which any node forwards to, and leases are stored too.
//!
//! `requests` is the frontend's side of a call and `answers` the coordinator's. There, `state` keeps the `members` and
//! matches waiting `fetches` with the backlog.

mod answers;
mod fetches;
mod members;
mod requests;
mod state;

pub(super) use answers::serve;
pub use requests::ShareOffset;
pub(crate) use state::Share;
