//! The `Log` service: the calls that write and read records.

use std::pin::pin;

use futures::{StreamExt, stream::BoxStream};
use rangelog_access::Need;
use rangelog_broker::Session;
use rangelog_protocol::{
    access::Permission::{Describe, Read, Write},
    api::{self, log_server::Log},
};
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Frontend, batches::routes, opened, pipeline::pipeline, selected_ranges, throttled};
use crate::shared::topic_or_new;

#[tonic::async_trait]
impl Log for Frontend {
    async fn produce(&self, request: Request<api::ProduceRequest>) -> Answer<api::ProduceResponse> {
        let (who, request) = opened(request);
        let outcome = self.backend.admit_records(&who, &mut Session::new(&self.backend.writes), request).await?;
        Ok(Response::new(outcome.await?))
    }

    async fn produce_runs(&self, request: Request<api::ProduceRunsRequest>) -> Answer<api::ProduceRunsResponse> {
        let (who, request) = opened(request);
        self.store_runs(&who, request).await?;
        Ok(Response::new(api::ProduceRunsResponse {}))
    }

    type ProduceStreamStream = BoxStream<'static, Result<api::ProduceResponse, Status>>;

    async fn produce_stream(
        &self,
        request: Request<Streaming<api::ProduceRequest>>,
    ) -> Answer<Self::ProduceStreamStream> {
        let frontend = self.clone();
        let (who, requests) = opened(request);
        let (task, answers) =
            pipeline(self.draining.child_token(), |intake| frontend.admit_stream(who, requests, intake));
        self.backend.runtime.spawn("produce stream", task);
        Ok(Response::new(answers.boxed()))
    }

    type ProduceBatchesStream = BoxStream<'static, Result<api::ProduceBatchesResponse, Status>>;

    async fn produce_batches(
        &self,
        request: Request<Streaming<api::ProduceBatchesRequest>>,
    ) -> Answer<Self::ProduceBatchesStream> {
        let notices = throttled::Notices::of(&request);
        let (who, mut requests) = opened(request);
        let first = requests.message().await?.unwrap_or_default();
        rangelog_protocol::topic::check_name(&first.topic)?;
        who.check(Need::Topic(Write, &first.topic)).await?;
        let frontend = self.clone();
        let topic = first.topic.clone();
        let (task, results) =
            pipeline(self.draining.child_token(), |intake| frontend.admit_batches(who, first, requests, intake));
        self.backend.runtime.spawn("batch stream", task);
        Ok(Response::new(notices.among(self.batch_responses(topic, results))))
    }

    async fn read(&self, request: Request<api::ReadRequest>) -> Answer<api::ReadResponse> {
        let turn = throttled::read_turn(&request);
        let (who, request) = opened(request);
        let reading = pin!(self.read_records(&who, &turn, &request));
        Ok(who.while_allowed(&[Need::Topic(Read, &request.topic)], reading).await?)
    }

    async fn read_batches(&self, request: Request<api::ReadRequest>) -> Answer<api::ReadBatchesResponse> {
        let turn = throttled::read_turn(&request);
        let (who, request) = opened(request);
        let reading = pin!(self.read_stored(&who, &turn, &request));
        Ok(who.while_allowed(&[Need::Topic(Read, &request.topic)], reading).await?)
    }

    async fn get_offsets(&self, request: Request<api::GetOffsetsRequest>) -> Answer<api::GetOffsetsResponse> {
        let (who, api::GetOffsetsRequest { topic, range }) = opened(request);
        who.check(Need::Topic(Describe, &topic)).await?;
        self.backend.catch_up().await;
        let metadata = self.backend.cluster.metadata();
        let topic = self.backend.topic_with_range(&topic, range).await?;
        let numbers = selected_ranges(&topic, range)?;
        let ends = self.backend.reads.end_offsets(&topic, &numbers).await;
        let ranges = numbers.into_iter().zip(ends).map(|(range, end)| {
            Ok(api::RangeOffsets { range, start: metadata.start_of(&topic, range).0, end: end?.0 })
        });
        Ok(Response::new(api::GetOffsetsResponse { ranges: ranges.collect::<Result<_, Status>>()? }))
    }

    async fn get_routes(&self, request: Request<api::GetRoutesRequest>) -> Answer<api::Routes> {
        let (who, api::GetRoutesRequest { topic, create }) = opened(request);
        who.check(Need::Topic(if create { Write } else { Describe }, &topic)).await?;
        // A producer that starts after ranges were added must route its keys by the new number.
        self.backend.catch_up().await;
        let topic = if create {
            topic_or_new(&self.backend.topics, &who, &topic).await
        } else {
            self.backend.topics.get(&topic).await
        }?;
        Ok(Response::new(routes(self.backend.runtime.label(), &self.backend.cluster.metadata(), &topic)?))
    }
}
