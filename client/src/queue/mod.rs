//! Work queues: taking records under a lease, and saying what became of them.

mod streams;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rangelog_protocol::{Error, ErrorKind, Result, api, batch::Header};
use tokio::{runtime::Handle, time::Instant};
use tonic::Status;

pub(crate) use self::streams::IdleStreams;
use crate::{Client, StoredRecord, connection::attempt};

/// The longest that one call waits. A longer wait is made of several.
const LONGEST_CALL: Duration = Duration::from_secs(60);

/// A worker's handle on a queue. Workers may share one, or its clones.
///
/// ```no_run
/// # use std::time::Duration;
/// # async fn example(client: rangelog_client::Client) -> rangelog_client::Result<()> {
/// let queue = client.queue("mailers", ["urgent", "newsletters"]).lease(Duration::from_secs(60));
/// while let Some(job) = queue.take(Duration::from_secs(5)).await? {
///     println!("attempt {} at {:?}", job.attempt, job.record.value);
///     client.ack(&job.receipt).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Queue {
    client: Client,
    group: String,
    topics: Vec<String>,
    lease: Option<Duration>,
    ordered: Option<bool>,
    /// Skipped records that were reported to a take with no job, and wait for the next job.
    untold: Arc<AtomicU64>,
}

/// A record that this worker holds until it acknowledges it, gives it back, or lets the lease run out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The topic that it is from.
    pub topic: String,
    /// The record and its place.
    pub record: StoredRecord,
    /// 1 the first time that the record is handed out.
    pub attempt: u32,
    /// Stands for the lease, through any client and any node.
    pub receipt: String,
    /// How many records were deleted before the queue had finished with them, since a worker was last told: by a size
    /// limit, by a trim, or while the queue was abandoned. Of the jobs of one take, only the first has this.
    pub skipped: u64,
}

/// The outcome of [`Queue::ack_and_take`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Taken {
    /// All of one topic. Empty if the wait ran out.
    pub jobs: Vec<Job>,
    /// The receipts that were not acknowledged.
    pub refused: Vec<RefusedReceipt>,
    /// As [`Job::skipped`], also when there is no job.
    pub skipped: u64,
}

/// A receipt that had no effect, among others that had.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RefusedReceipt {
    /// Its place among the receipts that were given.
    pub index: usize,
    /// Why, which is [`ErrorKind::LeaseExpired`].
    pub error: Error,
}

impl Client {
    /// The queue `group`, served from the first of `topics` that has a record. Its first take creates it.
    pub fn queue(&self, group: impl Into<String>, topics: impl IntoIterator<Item = impl Into<String>>) -> Queue {
        let topics = topics.into_iter().map(Into::into).collect();
        Queue { client: self.clone(), group: group.into(), topics, lease: None, ordered: None, untold: Arc::default() }
    }

    /// Finishes with a record. Once this has succeeded, it never comes again.
    pub async fn ack(&self, receipt: &str) -> Result<()> {
        only(self.ack_all([receipt]).await?)
    }

    /// Finishes with up to 1,000 records of one queue, and gives the receipts that were refused.
    pub async fn ack_all(&self, receipts: impl IntoIterator<Item = impl Into<String>>) -> Result<Vec<RefusedReceipt>> {
        let receipts = &Vec::from_iter(receipts.into_iter().map(Into::into));
        let tries = &Tries::default();
        let called = self.change(|to| async move {
            let request = api::AckRequest { receipts: receipts.clone(), retry: tries.count() > 0 };
            tries.make(to.queues().ack(request)).await
        });
        Ok(refusals(called.await.result?.refused))
    }

    /// Gives a record back as failed. It comes again after `delay`, or by default after a pause that grows with each
    /// attempt; or, if that was its last attempt, it goes to the dead-letter topic.
    pub async fn nack(&self, receipt: &str, delay: Option<Duration>) -> Result<()> {
        let delay_ms = delay.map(millis);
        let tries = &Tries::default();
        let called = self.change(|to| async move {
            let request = api::NackRequest { receipts: vec![receipt.to_owned()], retry: tries.count() > 0, delay_ms };
            tries.make(to.queues().nack(request)).await
        });
        only(refusals(called.await.result?.refused))
    }

    /// Makes a lease last for `lease` from now. The receipt stays valid.
    pub async fn extend(&self, receipt: &str, lease: Duration) -> Result<()> {
        let request = api::ExtendRequest { receipts: vec![receipt.to_owned()], lease_ms: lease_ms(lease)? };
        only(refusals(self.change(attempt!(queues.extend(request))).await.result?.refused))
    }
}

impl Queue {
    /// How long each record is this worker's. The default is 30 seconds, and the most 12 hours.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease: Some(lease), ..self }
    }

    /// Whether each key is served to one worker at a time, in order. A queue's first take decides it for good, and a
    /// later one that says otherwise fails.
    pub fn ordered(self, ordered: bool) -> Self {
        Self { ordered: Some(ordered), ..self }
    }

    /// The next record, or `None` if there is none within `wait`. It waits longer while the user is over its quota.
    /// Dropping the future loses nothing.
    pub async fn take(&self, wait: Duration) -> Result<Option<Job>> {
        Ok(self.take_up_to(1, wait).await?.pop())
    }

    /// As [`Queue::take`], for up to `most` records of one topic. It returns as soon as there is one.
    pub async fn take_up_to(&self, most: u32, wait: Duration) -> Result<Vec<Job>> {
        let taken = self.ack_and_take(None::<String>, most, wait).await?;
        if taken.jobs.is_empty() {
            self.untold.fetch_add(taken.skipped, Relaxed);
        }
        Ok(taken.jobs)
    }

    /// Acknowledges records of this queue and takes the next ones, in one round trip. If it fails or is dropped, the
    /// records may or may not have been acknowledged.
    pub async fn ack_and_take(
        &self,
        receipts: impl IntoIterator<Item = impl Into<String>>,
        most: u32,
        wait: Duration,
    ) -> Result<Taken> {
        if most == 0 {
            return Err(ErrorKind::InvalidArgument.error("a take cannot be for 0 records; ask for at least 1"));
        }
        let mut request = api::TakeRequest {
            group: self.group.clone(),
            topics: self.topics.clone(),
            max_records: most,
            lease_ms: self.lease.map(lease_ms).transpose()?.unwrap_or_default(),
            ordered: self.ordered,
            ack: receipts.into_iter().map(Into::into).collect(),
            report_throttling: true,
            ..Default::default()
        };
        // A call that fails at the end of its wait must leave time to try another node.
        let longest_call = LONGEST_CALL.min(self.client.timeout() / 2);
        let began = Instant::now();
        let mut taken = Taken::default();
        loop {
            request.take_id = self.client.random().max(1);
            let response = self.call(&request, wait.saturating_sub(began.elapsed()).min(longest_call)).await?;
            let api::TakeResponse { topic, records, refused, skipped, throttled } = response;
            self.untold.fetch_add(skipped, Relaxed);
            taken.refused.extend(refusals(refused));
            taken.jobs.extend(records.into_iter().map(|leased| job(&topic, leased)));
            if !taken.jobs.is_empty() || (began.elapsed() >= wait && !throttled) {
                taken.skipped = self.untold.swap(0, Relaxed);
                if let Some(first) = taken.jobs.first_mut() {
                    first.skipped = taken.skipped;
                }
                return Ok(taken);
            }
            request.ack.clear();
        }
    }

    async fn call(&self, request: &api::TakeRequest, wait: Duration) -> Result<api::TakeResponse> {
        let deadline = Instant::now() + wait;
        let tries = &Tries::default();
        let mut unanswered = Unanswered(Some((self, request.take_id)));
        let called = self.client.slow_change(wait, |to| async move {
            let wait_ms = millis(deadline.saturating_duration_since(Instant::now()));
            tries.make(to.take(api::TakeRequest { wait_ms, retries: tries.count(), ..request.clone() })).await
        });
        let called = called.await;
        unanswered.0.take_if(|_| called.result.is_ok() || !called.in_doubt);
        called.result
    }
}

/// Counts the tries of one call that may have had an effect. Only after such a try is a used receipt accepted.
#[derive(Default)]
struct Tries(AtomicU32);

impl Tries {
    fn count(&self) -> u32 {
        self.0.load(Relaxed)
    }

    async fn make<T>(&self, attempt: impl Future<Output = Result<T, Status>>) -> Result<T, Status> {
        self.0.fetch_add(1, Relaxed);
        attempt.await.inspect_err(|status| {
            self.0.fetch_sub(u32::from(Error::from(status.clone()).kind() == ErrorKind::Unavailable), Relaxed);
        })
    }
}

/// Cancels a take whose answer may be on its way, so that its records need not wait for their leases to run out.
struct Unanswered<'a>(Option<(&'a Queue, u64)>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let (Some((queue, take_id)), Ok(runtime)) = (self.0, Handle::try_current()) else { return };
        let client = queue.client.clone();
        let request = api::CancelTakeRequest { group: queue.group.clone(), take_id };
        runtime.spawn(async move { _ = client.change(attempt!(queues.cancel_take(request))).await });
    }
}

fn job(topic: &str, api::LeasedRecord { record, attempt, receipt }: api::LeasedRecord) -> Job {
    let api::StoredRecord { range, offset, timestamp, key, value, headers } = record.unwrap_or_default();
    let headers = headers.into_iter().map(|api::Header { name, value }| Header { name, value }).collect();
    let record = StoredRecord { range, offset, timestamp, key, value, headers };
    Job { topic: topic.to_owned(), record, attempt, receipt, skipped: 0 }
}

fn refusals(refused: Vec<api::RefusedReceipt>) -> Vec<RefusedReceipt> {
    let refusal = |it: api::RefusedReceipt| RefusedReceipt {
        index: it.index as usize,
        error: it.error.unwrap_or_default().into(),
    };
    refused.into_iter().map(refusal).collect()
}

fn only(mut refused: Vec<RefusedReceipt>) -> Result<()> {
    refused.pop().map_or(Ok(()), |refusal| Err(refusal.error))
}

fn lease_ms(lease: Duration) -> Result<u32> {
    let zero = || ErrorKind::InvalidArgument.error("a lease cannot be 0; use at least 1ms");
    Some(millis(lease)).filter(|&millis| millis > 0).ok_or_else(zero)
}

/// Rounded up. What is too long for this is too long for a node, which says so.
fn millis(duration: Duration) -> u32 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u32::MAX)
}
