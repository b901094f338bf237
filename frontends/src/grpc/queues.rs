//! The `Queues` service: the calls that lease records to workers, and settle what becomes of them.

use std::{pin::pin, time::Duration};

use prost::Message;
use rangelog_access::{Need, Principal, ReadTurn};
use rangelog_broker::Grant;
use rangelog_delivery::{Delivery, queue_of};
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::Read,
    api::{self, queues_server::Queues},
};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};
use tonic::{Request, Response, Streaming};

use super::{
    Answer, Frontend, answers,
    answers::{Encoded, Ending},
    opened, shutting_down, throttled,
};
use crate::native::{MAX_WAIT, giving_up};

/// A stream of takes must not keep a connection open that is otherwise idle.
const IDLE_STREAM: Duration = Duration::from_secs(10);

#[tonic::async_trait]
impl Queues for Frontend {
    type TakeEachStream = Ending<api::TakeResponse>;

    async fn take(&self, request: Request<api::TakeRequest>) -> Answer<api::TakeResponse> {
        let turn = throttled::read_turn(&request);
        let (who, request) = opened(request);
        let (taken, memory) = self.take_for(&who, &turn, request).await?;
        Ok(answers::charged(taken, memory))
    }

    async fn take_each(&self, request: Request<Streaming<api::TakeRequest>>) -> Answer<Self::TakeEachStream> {
        let turn = throttled::read_turn(&request);
        let (who, requests) = opened(request);
        let frontend = self.clone();
        Ok(answers::streamed(&self.backend.runtime, "takes", async move |out| {
            tokio::select! {
                biased;
                ended = frontend.serve_takes(&who, &turn, requests, &out) => ended,
                () = out.closed() => Ok(()),
            }
        }))
    }

    async fn ack(&self, request: Request<api::AckRequest>) -> Answer<api::SettleResponse> {
        let (who, request) = opened(request);
        may_settle(&who, &request.receipts).await?;
        Ok(Response::new(self.backend.delivery.ack(request).await?))
    }

    async fn nack(&self, request: Request<api::NackRequest>) -> Answer<api::SettleResponse> {
        let (who, request) = opened(request);
        may_settle(&who, &request.receipts).await?;
        Ok(Response::new(self.backend.delivery.nack(request).await?))
    }

    async fn extend(&self, request: Request<api::ExtendRequest>) -> Answer<api::SettleResponse> {
        let (who, request) = opened(request);
        may_settle(&who, &request.receipts).await?;
        Ok(Response::new(self.backend.delivery.extend(request).await?))
    }

    async fn cancel_take(&self, request: Request<api::CancelTakeRequest>) -> Answer<api::CancelTakeResponse> {
        let (who, request) = opened(request);
        who.check(Need::Group(Read, &request.group)).await?;
        self.backend.delivery.cancel_take(request).await?;
        Ok(Response::new(api::CancelTakeResponse {}))
    }
}

impl Frontend {
    async fn serve_takes(
        &self,
        who: &Principal,
        turn: &ReadTurn,
        mut requests: Streaming<api::TakeRequest>,
        out: &mpsc::Sender<Box<Encoded>>,
    ) -> Result<()> {
        loop {
            let next = self.draining.run_until_cancelled(timeout(IDLE_STREAM, requests.message())).await;
            let Some(request) = next.ok_or_else(shutting_down)?.unwrap_or(Ok(None))? else { return Ok(()) };
            let (taken, memory) = self.take_for(who, turn, request).await?;
            _ = out.send(Box::new(Encoded::new(&taken, memory))).await;
        }
    }

    /// The answer, and its part of the node's memory for readers.
    async fn take_for(
        &self,
        who: &Principal,
        turn: &ReadTurn,
        request: api::TakeRequest,
    ) -> Result<(api::TakeResponse, Grant)> {
        let group = request.group.clone();
        let topics = request.topics.clone();
        // R10: one forbidden topic fails the take before anything is claimed.
        let needs = Vec::from_iter(topics.iter().map(|it| Need::Topic(Read, it)).chain([Need::Group(Read, &group)]));
        let taking = pin!(take_in_turn(&self.backend.delivery, who, turn, request));
        let taken = self.draining.run_until_cancelled(who.while_allowed(&needs, taking)).await;
        // The acknowledgements that the take carried may have been made.
        let taken = taken.ok_or_else(|| ErrorKind::OutcomeUnknown.error(shutting_down().message()))??;
        let memory = self.backend.reads.memory.for_answer(taken.encoded_len()).await;
        turn.charge(who, || taken.records.iter().map(Message::encoded_len).sum());
        Ok((taken, memory))
    }
}

/// A throttled take first acknowledges, then waits, and only then leases, so that no lease runs out during the wait.
async fn take_in_turn(
    delivery: &Delivery,
    who: &Principal,
    turn: &ReadTurn,
    mut request: api::TakeRequest,
) -> Result<api::TakeResponse> {
    if turn.allowance(who).is_ok() {
        return delivery.take(request).await;
    }
    let deadline = Instant::now() + Duration::from_millis(request.wait_ms.into()).min(MAX_WAIT);
    let refused = Box::pin(delivery.settle_ahead_of(&mut request)).await?;
    if turn.wait(who, request.report_throttling.then(|| giving_up(deadline))).await.is_none() {
        return Ok(api::TakeResponse { refused, throttled: true, ..Default::default() });
    }
    request.wait_ms = deadline.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000) as u32;
    Ok(api::TakeResponse { refused, ..Box::pin(delivery.take(request)).await? })
}

async fn may_settle(who: &Principal, receipts: &[String]) -> Result<()> {
    who.check(Need::Group(Read, &queue_of(receipts)?)).await
}
