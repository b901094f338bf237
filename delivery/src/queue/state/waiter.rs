//! The two ends of a take that waits: the queue's, and the caller's.

use std::{sync::Arc, time::Duration};

use rangelog_peer::messages::{LeaseRecordsReply, TakeTry};
use rangelog_protocol::{Result, TopicId};
use tokio::sync::oneshot;

use crate::queue::claim::Claim;

/// Takes are numbered as they arrive.
pub(in crate::queue) type Arrival = u64;

pub(super) struct Waiter {
    pub take: TakeTry,
    pub topics: Vec<TopicId>,
    /// How many of the topics have had their ends confirmed since it arrived.
    pub confirmed: usize,
    pub max_records: usize,
    pub lease: Duration,
    pub claim: Arc<Claim>,
    pub served: oneshot::Sender<Result<LeaseRecordsReply>>,
    pub found_nothing: Option<oneshot::Sender<()>>,
}

/// A waiting take's end of its [`Waiter`].
pub(in crate::queue) struct Ticket {
    pub arrival: Arrival,
    pub claim: Arc<Claim>,
    /// Sent to only under the claim.
    pub served: oneshot::Receiver<Result<LeaseRecordsReply>>,
    /// Sent to once all of its topics have been found empty.
    pub found_nothing: oneshot::Receiver<()>,
    /// Those of its acknowledgements that were refused.
    pub refused: Vec<u32>,
}
