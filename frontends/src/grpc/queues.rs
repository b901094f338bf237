//! The `Queues` service: the calls that lease records to workers, and settle what becomes of them.

use rangelog_protocol::{
    ErrorKind,
    api::{self, queues_server::Queues},
};
use tonic::{Request, Response, Status};

use super::{Frontend, shutting_down};

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Queues for Frontend {
    async fn take(&self, request: Request<api::TakeRequest>) -> Answer<api::TakeResponse> {
        let taken = self.draining.run_until_cancelled(self.delivery.take(request.into_inner())).await;
        // The acknowledgements that it carried may have been made.
        Ok(Response::new(taken.ok_or_else(|| ErrorKind::OutcomeUnknown.error(shutting_down().message()))??))
    }

    async fn ack(&self, request: Request<api::AckRequest>) -> Answer<api::SettleResponse> {
        Ok(Response::new(self.delivery.ack(request.into_inner()).await?))
    }

    async fn nack(&self, request: Request<api::NackRequest>) -> Answer<api::SettleResponse> {
        Ok(Response::new(self.delivery.nack(request.into_inner()).await?))
    }

    async fn extend(&self, request: Request<api::ExtendRequest>) -> Answer<api::SettleResponse> {
        Ok(Response::new(self.delivery.extend(request.into_inner()).await?))
    }

    async fn cancel_take(&self, request: Request<api::CancelTakeRequest>) -> Answer<api::CancelTakeResponse> {
        self.delivery.cancel_take(request.into_inner()).await?;
        Ok(Response::new(api::CancelTakeResponse {}))
    }
}
