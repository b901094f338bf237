//! The standard health service. A node is serving exactly when it is ready.

use std::time::Duration;

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use rangelog_protocol::api::{
    admin_server, groups_server, log_server, queues_server, subscriptions_server, users_server,
};
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server::Health,
};

use super::{Answer, Frontend};

const SERVICES: &[&str] = &[
    "",
    log_server::SERVICE_NAME,
    subscriptions_server::SERVICE_NAME,
    groups_server::SERVICE_NAME,
    queues_server::SERVICE_NAME,
    admin_server::SERVICE_NAME,
    users_server::SERVICE_NAME,
];
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

impl Frontend {
    fn health(&self, service: &str) -> ServingStatus {
        if !SERVICES.contains(&service) {
            ServingStatus::ServiceUnknown
        } else if self.backend.cluster.readiness().and(self.authenticator.readiness()).is_ok()
            && !self.draining.is_cancelled()
        {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }
}

#[tonic::async_trait]
impl Health for Frontend {
    async fn check(&self, request: Request<HealthCheckRequest>) -> Answer<HealthCheckResponse> {
        match self.health(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("no such service; leave the name empty")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Answer<Self::WatchStream> {
        let watching = (self.clone(), request.into_inner().service, None);
        let changes = stream::unfold(watching, async |(frontend, service, told)| {
            loop {
                let status = frontend.health(&service);
                if told != Some(status) {
                    let response = HealthCheckResponse { status: status.into() };
                    return Some((Ok(response), (frontend, service, Some(status))));
                }
                if frontend.draining.is_cancelled() {
                    return None;
                }
                frontend.draining.run_until_cancelled(tokio::time::sleep(WATCH_INTERVAL)).await;
            }
        });
        Ok(Response::new(changes.boxed()))
    }
}
