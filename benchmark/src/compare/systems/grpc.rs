//! Rangelog over gRPC, by the calls that client libraries use. The library itself would re-batch the records.

use std::ops::Range;

use anyhow::{Context, Result, bail};
use futures::channel::mpsc;
use rangelog_client::{Client, TopicOptions};
use rangelog_protocol::{
    Error,
    api::{self, log_client::LogClient},
};
use tonic::{Streaming, transport::Endpoint};

use super::{Route, encode};
use crate::{
    cluster::Cluster,
    compare::generator::{Connection, Log, Until},
    ledger::Values,
    topic::fresh_name,
};

pub struct Topic {
    client: Client,
    name: String,
    /// The ranges that are in use: each one's number, and the address that its writes go to.
    ranges: Vec<(u32, String)>,
}

impl Topic {
    pub async fn create(cluster: &Cluster, ranges: u32, route: Route) -> Result<Self> {
        let client = cluster.client()?;
        let name = fresh_name();
        client.create_topic(&name, TopicOptions::new().ranges(ranges)).await.context("cannot create a topic")?;
        let mut nodes = Vec::new();
        let mut primaries = Vec::new();
        for node in &cluster.nodes {
            let routes = node.routes(&name).await?;
            nodes.push((routes.node, node.grpc.clone()));
            primaries = routes.primaries;
        }
        let ranges = (0..).zip(primaries).map(|(range, primary)| Some((range, route.choose(&nodes, &primary?)?)));
        Ok(Self { client, name, ranges: ranges.collect::<Option<_>>().context("a range has no primary")? })
    }

    /// Leaves out the ranges whose writes go to `address`, and numbers the rest from 0. Says how many are left.
    pub fn avoid(&mut self, address: &str) -> u32 {
        self.ranges.retain(|(_, frontend)| frontend != address);
        self.ranges.len() as u32
    }
}

impl Log for Topic {
    type Connection = Stream;

    fn name(&self) -> &str {
        &self.name
    }

    async fn connect(&self, range: u32) -> Result<Stream> {
        const FRAME_BYTES: u32 = 256 << 10;

        let &(range, ref frontend) = &self.ranges[range as usize];
        let endpoint = Endpoint::from_shared(format!("http://{frontend}"))?.max_frame_size(FRAME_BYTES);
        let (requests, queue) = mpsc::unbounded();
        requests.unbounded_send(api::ProduceBatchesRequest { topic: self.name.clone(), batches: Vec::new() })?;
        let mut responses = LogClient::new(endpoint.connect().await?).produce_batches(queue).await?.into_inner();
        responses.message().await?;
        Ok(Stream { range, requests, responses, results: Vec::new() })
    }

    async fn read(&self, range: u32, until: Until, found: &mut dyn FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let reader = self.client.reader(&self.name).range(self.ranges[range as usize].0);
        let mut reader = reader.follow(until == Until::Dropped).open().await?;
        while let Some(record) = reader.next().await? {
            found(record.offset, record.value.as_deref().unwrap_or_default())?;
        }
        Ok(())
    }

    async fn delete(self) -> Result<()> {
        Ok(self.client.delete_topic(&self.name).await?)
    }
}

pub struct Stream {
    range: u32,
    /// This queue needs no bound, since the generator limits the batches in flight.
    requests: mpsc::UnboundedSender<api::ProduceBatchesRequest>,
    responses: Streaming<api::ProduceBatchesResponse>,
    results: Vec<api::BatchResult>,
}

impl Connection for Stream {
    async fn send(&mut self, ids: Range<u64>, values: &Values) -> Result<()> {
        let batch =
            api::RangeBatch { request_id: ids.start, range: self.range, batch: encode(ids, values), keyless_hash: 0 };
        Ok(self.requests.unbounded_send(api::ProduceBatchesRequest { topic: String::new(), batches: vec![batch] })?)
    }

    async fn receive(&mut self, records: u32, stored: &mut dyn FnMut(u64, u64)) -> Result<()> {
        loop {
            match self.results.pop() {
                Some(api::BatchResult { error: Some(error), .. }) => bail!(Error::from(error)),
                Some(api::BatchResult { offset, request_id, .. }) => {
                    (0..records.into()).for_each(|index: u64| stored(offset + index, request_id + index));
                    return Ok(());
                }
                None => self.results = self.responses.message().await?.context("the stream has ended")?.results,
            }
        }
    }
}
