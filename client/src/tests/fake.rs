//! Three nodes in memory, over real HTTP/2, that share one topic of one range and fail as a test tells them to.

use std::{collections::BTreeMap, future::pending, io, sync::Arc};

use futures::{StreamExt, stream::BoxStream};
use parking_lot::{Mutex, MutexGuard};
use rangelog_protocol::{
    ErrorKind, Result,
    api::{
        self,
        log_server::{Log, LogServer},
    },
    batch::Batch,
};
use tokio::io::{DuplexStream, duplex};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status, Streaming, transport::Server};

use crate::Client;

type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// It stores batches and answers pings, but answers no batch.
    Mute,
    /// It refuses every batch.
    Refusing(ErrorKind),
}

#[derive(Default)]
pub struct State {
    pub primary: u32,
    pub faults: BTreeMap<u32, Fault>,
    /// Each stored batch, with its offset and the node that took it.
    pub log: Vec<(u64, Batch, u32)>,
}

#[derive(Clone, Default)]
pub struct Fake {
    state: Arc<Mutex<State>>,
    frozen: [CancellationToken; 3],
    killed: [CancellationToken; 3],
}

impl Fake {
    /// A client whose addresses say nothing of who is behind them: the first is node 2, and the last is node 0.
    pub fn client(&self) -> Client {
        let fake = self.clone();
        let connect = move |address: String| std::future::ready(fake.connect(u32::from(b'c' - address.as_bytes()[0])));
        Client::builder(["a:1", "b:1", "c:1"]).connector(connect).seed(1).build().unwrap()
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// The node's connections stay open, and carry nothing.
    pub fn freeze(&self, node: u32) {
        self.frozen[node as usize].cancel();
    }

    pub fn kill(&self, node: u32) {
        self.killed[node as usize].cancel();
    }

    pub fn values(&self) -> Vec<String> {
        let records = Vec::from_iter(self.state().log.iter().flat_map(|(_, batch, _)| batch.records()));
        records.into_iter().map(|it| String::from_utf8(it.unwrap().1.value.unwrap().into()).unwrap()).collect()
    }

    fn connect(&self, id: u32) -> io::Result<DuplexStream> {
        let frozen = self.frozen[id as usize].clone();
        let killed = self.killed[id as usize].clone();
        if killed.is_cancelled() {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let (client, mut near) = duplex(1 << 16);
        let (mut far, server) = duplex(1 << 16);
        tokio::spawn(killed.run_until_cancelled_owned(async move {
            if frozen.run_until_cancelled(tokio::io::copy_bidirectional(&mut near, &mut far)).await.is_none() {
                pending::<()>().await;
            }
        }));
        let service = LogServer::new(Node { id, fake: self.clone() });
        tokio::spawn(Server::builder().serve_with_incoming(service, tokio_stream::once(io::Result::Ok(server))));
        Ok(client)
    }
}

#[derive(Clone)]
struct Node {
    id: u32,
    fake: Fake,
}

impl Node {
    fn routes(&self) -> api::Routes {
        let primaries = vec![self.fake.state().primary.into()];
        api::Routes { node: self.id, primaries, max_batch_bytes: 1000, ..Default::default() }
    }

    fn answer(&self, request: api::ProduceBatchesRequest) -> api::ProduceBatchesResponse {
        let fault = self.fake.state().faults.get(&self.id).copied();
        let results = request.batches.into_iter().filter_map(|api::RangeBatch { request_id, batch, .. }| {
            let stored = match fault {
                Some(Fault::Refusing(kind)) => Err(kind.error("refused")),
                _ => self.store(Batch::validate(batch).unwrap()),
            };
            let offset = stored.clone().unwrap_or(0);
            let error = stored.err().map(Into::into);
            (fault != Some(Fault::Mute)).then_some(api::BatchResult { request_id, offset, error, ..Default::default() })
        });
        api::ProduceBatchesResponse { results: results.collect(), routes: Some(self.routes()), throttled: false }
    }

    /// Kafka's rule, for one producer.
    fn store(&self, batch: Batch) -> Result<u64> {
        let log = &mut self.fake.state().log;
        let sequence = batch.sequence().unwrap();
        if let Some((offset, ..)) = log.iter().rev().take(5).find(|(_, stored, _)| stored.sequence() == Some(sequence))
        {
            return Ok(*offset);
        }
        let last =
            log.last().map(|(offset, last, _)| (offset + u64::from(last.span()), last.sequence().unwrap(), last));
        let expected = last.filter(|it| it.1.epoch == sequence.epoch).map_or(0, |it| it.1.first + it.2.span() as i32);
        if sequence.first != expected {
            return Err(ErrorKind::OutOfSequence.error("a gap"));
        }
        let offset = last.map_or(0, |it| it.0);
        log.push((offset, batch, self.id));
        Ok(offset)
    }
}

fn unused<T>() -> Answer<T> {
    Err(Status::unimplemented("producers do not call this"))
}

#[tonic::async_trait]
impl Log for Node {
    type ProduceBatchesStream = BoxStream<'static, Result<api::ProduceBatchesResponse, Status>>;
    type ProduceStreamStream = BoxStream<'static, Result<api::ProduceResponse, Status>>;

    async fn get_routes(&self, _: Request<api::GetRoutesRequest>) -> Answer<api::Routes> {
        Ok(Response::new(self.routes()))
    }

    async fn produce_batches(
        &self,
        requests: Request<Streaming<api::ProduceBatchesRequest>>,
    ) -> Answer<Self::ProduceBatchesStream> {
        let node = self.clone();
        Ok(Response::new(requests.into_inner().map(move |request| Ok(node.answer(request?))).boxed()))
    }

    async fn produce(&self, _: Request<api::ProduceRequest>) -> Answer<api::ProduceResponse> {
        unused()
    }

    async fn produce_stream(&self, _: Request<Streaming<api::ProduceRequest>>) -> Answer<Self::ProduceStreamStream> {
        unused()
    }

    async fn produce_runs(&self, _: Request<api::ProduceRunsRequest>) -> Answer<api::ProduceRunsResponse> {
        unused()
    }

    async fn read(&self, _: Request<api::ReadRequest>) -> Answer<api::ReadResponse> {
        unused()
    }

    async fn read_batches(&self, _: Request<api::ReadRequest>) -> Answer<api::ReadBatchesResponse> {
        unused()
    }

    async fn get_offsets(&self, _: Request<api::GetOffsetsRequest>) -> Answer<api::GetOffsetsResponse> {
        unused()
    }
}
