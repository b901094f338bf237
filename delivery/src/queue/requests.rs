//! A frontend's side of a queue's calls: it checks them, takes them to the coordinator, and sees them through a
//! failover.

use std::{collections::BTreeSet, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use prost::Message;
use rangelog_peer::messages::{
    AbandonTakeRequest, LeaseRecordsReply, LeaseRecordsRequest, LeaseRef, RecordOnLease, SettleLeasesRequest, TakeTry,
    settle_leases_request::{Acked, Nacked, Verdict},
};
use rangelog_protocol::{Error, ErrorKind, Result, api, topic::check_name, units::format_duration};
use rangelog_runtime::Backoff;
use tokio::time::Instant;

use super::receipt;
use crate::{Delivery, check_group_name, forward::Route, millis};

const MAX_TOPICS: usize = 64;
/// The most records of a take, and the most receipts of one call.
const MAX_RECORDS: usize = 1000;
const MAX_WAIT_MS: u32 = 60_000;
const DEFAULT_LEASE_MS: u32 = 30_000;
/// The longest lease, and the longest delay.
const LONGEST_MS: u32 = 12 * 3_600_000;
/// How long past its wait a take is tried again.
const PATIENCE: Duration = Duration::from_secs(5);

impl Delivery {
    /// Leases records of the first topic that has any. Dropping the future gives back what it was about to return.
    pub async fn take(&self, request: api::TakeRequest) -> Result<api::TakeResponse> {
        let api::TakeRequest { group, topics, max_records, wait_ms, lease_ms, ordered, ack, take_id, retries, .. } =
            request;
        check_group_name(&group)?;
        check_count("records", max_records.max(1) as usize, MAX_RECORDS)?;
        let topics = distinct(topics)?;
        let lease_ms = lease_or_default(lease_ms)?;
        let acknowledged = if ack.is_empty() { Vec::new() } else { leases_of(&ack, Some(&group))?.1 };
        let id = if take_id == 0 { self.0.runtime.random() } else { take_id };
        let mut take = TakeTry::first(id, retries);

        let deadline = Instant::now() + millis(wait_ms.min(MAX_WAIT_MS));
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(500));
        let mut request =
            LeaseRecordsRequest { group, topics, max_records, wait_ms, lease_ms, ordered, acknowledged, take: None };
        loop {
            request.wait_ms = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as u32;
            request.take = Some(take);
            match Try::start(self, &request).outcome().await {
                Ok(reply) => return response(request, reply),
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown && Instant::now() < deadline + PATIENCE => {}
                Err(error) if error.kind() == ErrorKind::Unavailable && take.is_retry() => {
                    return Err(ErrorKind::OutcomeUnknown.error(error.message()));
                }
                Err(error) => return Err(error),
            }
            take.number += 1;
            backoff.wait().await;
        }
    }

    /// For a take that must wait before it begins: makes its acknowledgements now, removes them from `take`, and
    /// gives back what its earlier tries were served. It returns the receipts that were refused.
    pub async fn settle_ahead_of(&self, take: &mut api::TakeRequest) -> Result<Vec<api::RefusedReceipt>> {
        check_group_name(&take.group)?;
        if let Some(number) = TakeTry::first(take.take_id, take.retries).number.checked_sub(1) {
            // There may be no such queue yet. Any other failure only leaves those leases to the take, or to run out.
            _ = self.abandon(take.group.clone(), TakeTry { id: take.take_id, number }).await;
        }
        let receipts = std::mem::take(&mut take.ack);
        if receipts.is_empty() {
            return Ok(Vec::new());
        }
        leases_of(&receipts, Some(&take.group))?;
        Ok(self.settle(&receipts, Verdict::Ack(Acked {}), take.retries > 0).await?.refused)
    }

    /// Finishes with records.
    pub async fn ack(&self, request: api::AckRequest) -> Result<api::SettleResponse> {
        self.settle(&request.receipts, Verdict::Ack(Acked {}), request.retry).await
    }

    /// Gives records back as failed.
    pub async fn nack(&self, request: api::NackRequest) -> Result<api::SettleResponse> {
        let delay_ms = request.delay_ms.map(|delay| check_length("delay", delay)).transpose()?;
        self.settle(&request.receipts, Verdict::Nack(Nacked { delay_ms }), request.retry).await
    }

    /// Makes leases run from now.
    pub async fn extend(&self, request: api::ExtendRequest) -> Result<api::SettleResponse> {
        self.settle(&request.receipts, Verdict::ExtendMs(lease_or_default(request.lease_ms)?), false).await
    }

    /// Gives back whatever any try of a take was served.
    pub async fn cancel_take(&self, request: api::CancelTakeRequest) -> Result<()> {
        self.abandon(request.group, TakeTry { id: request.take_id, number: u64::MAX }).await
    }

    async fn abandon(&self, group: String, take: TakeTry) -> Result<()> {
        let request = AbandonTakeRequest { group, take: Some(take) };
        self.forward(&request.group, &request, Route::READ).await.map(drop)
    }

    async fn settle(&self, receipts: &[String], verdict: Verdict, is_retry: bool) -> Result<api::SettleResponse> {
        let (group, leases) = leases_of(receipts, None)?;
        let mut request = SettleLeasesRequest { group, leases, is_retry, verdict: Some(verdict) };
        let reply = match self.forward(&request.group, &request, Route { repeatable: false, ..Route::READ }).await {
            Err(doubt) if doubt.kind() == ErrorKind::OutcomeUnknown => {
                request.is_retry = true;
                let again = self.forward(&request.group, &request, Route::READ).await;
                again.map_err(|error| if error.kind().is_transient() { doubt } else { error })?
            }
            outcome => outcome?,
        };
        Ok(api::SettleResponse { refused: refusals(&request.leases, reply.refused) })
    }
}

/// One try of a take. If it is dropped with its outcome unknown, it gives back whatever it was served.
struct Try<'a> {
    delivery: &'a Delivery,
    request: &'a LeaseRecordsRequest,
    call: Option<BoxFuture<'static, Result<LeaseRecordsReply>>>,
    is_in_doubt: bool,
}

impl<'a> Try<'a> {
    fn start(delivery: &'a Delivery, request: &'a LeaseRecordsRequest) -> Self {
        let route = Route { create: true, repeatable: false, wait: millis(request.wait_ms), ..Route::READ };
        let forwarder = delivery.clone();
        let sent = request.clone();
        let call = async move { forwarder.forward(&sent.group, &sent, route).await };
        Self { delivery, request, call: Some(call.boxed()), is_in_doubt: true }
    }

    async fn outcome(mut self) -> Result<LeaseRecordsReply> {
        let outcome = self.call.as_mut().expect("it is asked for once").await;
        self.call = None;
        self.is_in_doubt = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutcomeUnknown);
        outcome
    }
}

impl Drop for Try<'_> {
    fn drop(&mut self) {
        if !self.is_in_doubt {
            return;
        }
        let delivery = self.delivery.clone();
        let call = self.call.take();
        let group = self.request.group.clone();
        let take = self.request.take.unwrap_or_default();
        // If this fails, the leases run out instead.
        self.delivery.0.runtime.spawn("abandoned take", async move {
            _ = delivery.abandon(group.clone(), take).await;
            // The take travels on another lane, and so may have arrived second.
            if let Some(call) = call
                && call.await.is_ok_and(|reply| !reply.records.is_empty())
            {
                _ = delivery.abandon(group, take).await;
            }
        });
    }
}

fn response(mut request: LeaseRecordsRequest, reply: LeaseRecordsReply) -> Result<api::TakeResponse> {
    let malformed = || ErrorKind::Internal.error("the queue's coordinator sent a malformed record");
    let leased = |RecordOnLease { lease, attempt, record }| {
        let record = Some(api::StoredRecord::decode(record).map_err(|_| malformed())?);
        let receipt = receipt::write(&request.group, &lease.ok_or_else(malformed)?);
        Ok(api::LeasedRecord { record, attempt, receipt })
    };
    let records: Vec<_> = reply.records.into_iter().map(leased).collect::<Result<_>>()?;
    let topic = request.topics.get_mut(reply.topic as usize).filter(|_| !records.is_empty()).map(std::mem::take);
    let refused = refusals(&request.acknowledged, reply.refused);
    let skipped = reply.skipped;
    Ok(api::TakeResponse { topic: topic.unwrap_or_default(), records, refused, skipped, throttled: false })
}

fn refusals(leases: &[LeaseRef], refused: Vec<u32>) -> Vec<api::RefusedReceipt> {
    let refusal = |index: u32| {
        let LeaseRef { range, offset, .. } = leases.get(index as usize)?;
        let error = ErrorKind::LeaseExpired.error(format!(
            "the lease on offset {offset} of range {range} has expired, or its receipt has been used; unless the record \
             was acknowledged it comes again, so take a longer lease or extend it in time"
        ));
        Some(api::RefusedReceipt { index, error: Some(error.into()) })
    };
    refused.into_iter().filter_map(refusal).collect()
}

/// The queue that receipts are of, which must be `expected` if that is given, and their leases.
fn leases_of(receipts: &[String], expected: Option<&str>) -> Result<(String, Vec<LeaseRef>)> {
    check_count("receipts", receipts.len(), MAX_RECORDS)?;
    let mut queue = expected.map(str::to_owned);
    let mut leases = Vec::new();
    for text in receipts {
        let (group, lease) = receipt::read(text)?;
        if let Some(queue) = queue.as_ref().filter(|&queue| *queue != group) {
            let why = format!("a receipt is of queue {group:?}, not {queue:?}; make one call for each queue");
            return Err(ErrorKind::InvalidReceipt.error(why));
        }
        queue = Some(group);
        leases.push(lease);
    }
    Ok((queue.unwrap_or_default(), leases))
}

fn distinct(mut topics: Vec<String>) -> Result<Vec<String>> {
    check_count("topics", topics.len(), MAX_TOPICS)?;
    topics.iter().try_for_each(|topic| check_name(topic))?;
    let mut seen = BTreeSet::new();
    topics.retain(|topic| seen.insert(topic.clone()));
    Ok(topics)
}

fn lease_or_default(lease_ms: u32) -> Result<u32> {
    check_length("lease", if lease_ms == 0 { DEFAULT_LEASE_MS } else { lease_ms })
}

fn check_length(what: &str, length_ms: u32) -> Result<u32> {
    let too_long = || invalid(format!("the {what} is too long; use at most {}", format_duration(millis(LONGEST_MS))));
    Some(length_ms).filter(|&length| length <= LONGEST_MS).ok_or_else(too_long)
}

fn check_count(what: &str, count: usize, most: usize) -> Result<()> {
    let wrong = || invalid(format!("one call cannot be for {count} {what}; use 1 to {most}"));
    (1..=most).contains(&count).then_some(()).ok_or_else(wrong)
}

fn invalid(message: String) -> Error {
    ErrorKind::InvalidArgument.error(message)
}
