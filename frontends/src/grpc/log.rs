//! The `Log` service: the calls that write and read records.

use futures::{StreamExt, stream::BoxStream};
use rangelog_protocol::api::{self, log_server::Log};
use tonic::{Request, Response, Status, Streaming};

use super::{Frontend, batches::routes, pipeline::pipeline, selected_ranges};

type Answer<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl Log for Frontend {
    async fn produce(&self, request: Request<api::ProduceRequest>) -> Answer<api::ProduceResponse> {
        let outcome = self.admit_records(&mut self.broker.session(), request.into_inner()).await?;
        Ok(Response::new(outcome.await?))
    }

    type ProduceStreamStream = BoxStream<'static, Result<api::ProduceResponse, Status>>;

    async fn produce_stream(
        &self,
        request: Request<Streaming<api::ProduceRequest>>,
    ) -> Answer<Self::ProduceStreamStream> {
        let (frontend, requests) = (self.clone(), request.into_inner());
        let (task, answers) = pipeline(self.draining.child_token(), |intake| frontend.admit_stream(requests, intake));
        self.broker.runtime().spawn("produce stream", task);
        Ok(Response::new(answers.boxed()))
    }

    type ProduceBatchesStream = BoxStream<'static, Result<api::ProduceBatchesResponse, Status>>;

    async fn produce_batches(
        &self,
        request: Request<Streaming<api::ProduceBatchesRequest>>,
    ) -> Answer<Self::ProduceBatchesStream> {
        let mut requests = request.into_inner();
        let first = requests.message().await?.unwrap_or_default();
        rangelog_protocol::topic::check_name(&first.topic)?;
        let (frontend, topic) = (self.clone(), first.topic.clone());
        let (task, results) =
            pipeline(self.draining.child_token(), |intake| frontend.admit_batches(first, requests, intake));
        self.broker.runtime().spawn("batch stream", task);
        Ok(Response::new(self.batch_responses(topic, results)))
    }

    async fn read(&self, request: Request<api::ReadRequest>) -> Answer<api::ReadResponse> {
        Ok(Response::new(self.read_records(request.into_inner()).await?))
    }

    async fn read_batches(&self, request: Request<api::ReadRequest>) -> Answer<api::ReadBatchesResponse> {
        Ok(Response::new(self.fetch(request.get_ref()).await?.into_batches()))
    }

    async fn get_offsets(&self, request: Request<api::GetOffsetsRequest>) -> Answer<api::GetOffsetsResponse> {
        let api::GetOffsetsRequest { topic, range } = request.into_inner();
        self.catch_up().await;
        let (metadata, topic) = (self.broker.cluster().metadata(), self.topic_with_range(&topic, range).await?);
        let numbers = selected_ranges(&topic, range)?;
        let ends = self.broker.end_offsets(&topic, &numbers).await;
        let ranges = numbers.into_iter().zip(ends).map(|(range, end)| {
            Ok(api::RangeOffsets { range, start: metadata.start_of(&topic, range).0, end: end?.0 })
        });
        Ok(Response::new(api::GetOffsetsResponse { ranges: ranges.collect::<Result<_, Status>>()? }))
    }

    async fn get_routes(&self, request: Request<api::GetRoutesRequest>) -> Answer<api::Routes> {
        let api::GetRoutesRequest { topic, create } = request.into_inner();
        // A producer that starts after ranges were added must route its keys by the new number.
        self.catch_up().await;
        let topic = if create { self.broker.topic_for_produce(&topic).await } else { self.broker.topic(&topic).await }?;
        Ok(Response::new(routes(self.broker.runtime().label(), &self.broker.cluster().metadata(), &topic)?))
    }
}
