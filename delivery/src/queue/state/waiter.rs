//! The takes that wait in a queue. Each has two ends: the queue's [`Waiter`], and the caller's [`Ticket`].

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use rangelog_peer::messages::{LeaseRecordsReply, TakeTry};
use rangelog_protocol::{Error, Result, TopicId};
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

#[derive(Default)]
pub(super) struct Waiters {
    pub by_arrival: BTreeMap<Arrival, Waiter>,
    by_topic: BTreeSet<(TopicId, Arrival)>,
    /// The takes that wait for a read to tell whether a topic has a record.
    pub undecided: BTreeSet<Arrival>,
}

impl Waiters {
    pub fn insert(&mut self, arrival: Arrival, waiter: Waiter) {
        self.by_topic.extend(waiter.topics.iter().map(|&topic| (topic, arrival)));
        self.by_arrival.insert(arrival, waiter);
    }

    pub fn refuse(&mut self, arrival: Arrival, error: Error) {
        self.remove(arrival).and_then(|waiter| waiter.claim.serve(|_| waiter.served.send(Err(error))));
    }

    pub fn refuse_all(&mut self, is_refused: impl Fn(&Waiter) -> bool, error: Error) {
        let refused = self.by_arrival.iter().filter(|(_, waiter)| is_refused(waiter)).map(|(&arrival, _)| arrival);
        Vec::from_iter(refused).into_iter().for_each(|arrival| self.refuse(arrival, error.clone()));
    }

    pub fn remove(&mut self, arrival: Arrival) -> Option<Waiter> {
        let waiter = self.by_arrival.remove(&arrival)?;
        waiter.topics.iter().for_each(|&topic| _ = self.by_topic.remove(&(topic, arrival)));
        self.undecided.remove(&arrival);
        Some(waiter)
    }

    /// The oldest take of a topic, of those that arrived at `from` or later.
    pub fn next(&self, topic: TopicId, from: Arrival) -> Option<Arrival> {
        self.by_topic.range((topic, from)..=(topic, Arrival::MAX)).next().map(|&(_, arrival)| arrival)
    }
}
