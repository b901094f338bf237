//! Work queues, which hand single records to competing workers under a lease.
//!
//! Promises: no record is skipped, and none comes again once its acknowledgement has been answered. A record, or in an
//! ordered queue a key, is with one worker at a time. Leases are stored before they are answered, so all of this holds
//! across a failover; a take and the acknowledgements that it carries share one round with every other worker's.
//!
//! `requests` is the frontend's side of a call and `answers` the coordinator's. On the coordinator, `state` matches
//! waiting takes with the `stock`, which is a `range_queue` for each range. The `feeder` and `dead_letter` tasks do the
//! I/O. `state::retention` keeps what is owed from being deleted.

mod answers;
mod claim;
mod dead_letter;
mod feeder;
mod range_queue;
mod receipt;
mod requests;
mod rows;
mod state;
mod stock;

pub use receipt::queue_of;
use std::time::Duration;

pub(crate) use answers::serve;
pub(crate) use feeder::Prefetched;
use rangelog_protocol::TopicId;
pub(crate) use rows::check;
pub(crate) use state::Queue;

/// A range, by its topic and number.
type Place = (TopicId, u32);

fn millis(milliseconds: u32) -> Duration {
    Duration::from_millis(milliseconds.into())
}
