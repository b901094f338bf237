//! The `Queues` service: the calls that lease records to workers, and settle what becomes of them.

use std::pin::pin;

use prost::Message;
use rangelog_access::{Need, Principal};
use rangelog_delivery::queue_of;
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::Read,
    api::{self, queues_server::Queues},
};
use tonic::{Request, Response};

use super::{Answer, Frontend, answers, opened, shutting_down};

#[tonic::async_trait]
impl Queues for Frontend {
    async fn take(&self, request: Request<api::TakeRequest>) -> Answer<api::TakeResponse> {
        let (who, request) = opened(request);
        let (group, topics) = (request.group.clone(), request.topics.clone());
        // R10: one forbidden topic fails the take before anything is claimed.
        let needs = Vec::from_iter(topics.iter().map(|it| Need::Topic(Read, it)).chain([Need::Group(Read, &group)]));
        let taking = pin!(self.delivery.take(request));
        let taken = self.draining.run_until_cancelled(who.while_allowed(&needs, taking)).await;
        // The acknowledgements that it carried may have been made.
        let taken = taken.ok_or_else(|| ErrorKind::OutcomeUnknown.error(shutting_down().message()))??;
        let memory = self.broker.read_memory().for_answer(taken.encoded_len()).await;
        Ok(answers::charged(taken, memory))
    }

    async fn ack(&self, request: Request<api::AckRequest>) -> Answer<api::SettleResponse> {
        let (who, request) = opened(request);
        may_settle(&who, &request.receipts).await?;
        Ok(Response::new(self.delivery.ack(request).await?))
    }

    async fn nack(&self, request: Request<api::NackRequest>) -> Answer<api::SettleResponse> {
        let (who, request) = opened(request);
        may_settle(&who, &request.receipts).await?;
        Ok(Response::new(self.delivery.nack(request).await?))
    }

    async fn extend(&self, request: Request<api::ExtendRequest>) -> Answer<api::SettleResponse> {
        let (who, request) = opened(request);
        may_settle(&who, &request.receipts).await?;
        Ok(Response::new(self.delivery.extend(request).await?))
    }

    async fn cancel_take(&self, request: Request<api::CancelTakeRequest>) -> Answer<api::CancelTakeResponse> {
        let (who, request) = opened(request);
        who.check(Need::Group(Read, &request.group)).await?;
        self.delivery.cancel_take(request).await?;
        Ok(Response::new(api::CancelTakeResponse {}))
    }
}

async fn may_settle(who: &Principal, receipts: &[String]) -> Result<()> {
    who.check(Need::Group(Read, &queue_of(receipts)?)).await
}
