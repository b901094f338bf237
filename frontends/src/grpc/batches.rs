//! The fast path: batches that a client has made are validated and passed on, and its routes are kept up to date.

use std::{future::ready, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, stream::BoxStream};
use rangelog_access::{Need, Principal};
use rangelog_broker::{Addressee, Appended, Numbering, Placed};
use rangelog_cluster::{Cluster, Metadata, Topic};
use rangelog_protocol::{
    Error, NodeLabel, Result,
    access::Permission::Write,
    api,
    batch::{Batch, Compression},
    elastic::Kin,
};
use tokio::time::Instant;
use tonic::{Status, Streaming};

use super::{
    Frontend, check_range, cluster_id, key_span,
    pipeline::{Intake, RECORDS_PER_WEIGHT},
    positions,
};

const RESULTS_PER_RESPONSE: usize = 1024;

/// The least time between two looks at a stream's routes, each of which costs as much as the topic has ranges.
const ROUTES_INTERVAL: Duration = Duration::from_millis(250);

/// `None` answers a message that had no batches.
type Answer = Option<Answered>;

pub(super) struct Answered {
    result: api::BatchResult,
    /// The range that it was sent to had been sealed.
    went_elsewhere: bool,
}

impl From<api::BatchResult> for Answered {
    fn from(result: api::BatchResult) -> Self {
        Self { result, went_elsewhere: false }
    }
}

impl Frontend {
    pub(super) async fn admit_batches(
        self,
        who: Principal,
        first: api::ProduceBatchesRequest,
        mut requests: Streaming<api::ProduceBatchesRequest>,
        intake: Intake<Answer>,
    ) -> Result<(), Status> {
        let name = first.topic;
        let mut batches = first.batches;
        let mut session = self.broker.session();
        loop {
            let allowed = who.check_now(Need::Topic(Write, &name));
            let topic = self.topic_with_range(&name, batches.iter().map(|batch| batch.range).max()).await;
            let topic = allowed.clone().and(topic);
            if batches.is_empty() && allowed.is_ok() {
                intake.reserve(1).await.fill(ready(None));
            }
            for api::RangeBatch { request_id, range, batch, keyless_hash } in batches {
                let failed = move |error: Error| {
                    Answered::from(api::BatchResult { request_id, error: Some(error.into()), ..Default::default() })
                };
                match (topic.as_ref().map_err(Clone::clone), self.validate(batch).await) {
                    (Ok(topic), Ok(batch)) if topic.lineage.is_none() => {
                        let place = intake.reserve(1).await;
                        let appended = session.append(topic, range, batch, Numbering::Consecutive).await;
                        place.fill(appended.map(move |it| Some(it.map_or_else(failed, |it| stored(request_id, it)))));
                    }
                    (Ok(topic), Ok(batch)) => {
                        let place = intake.reserve(batch.span() as usize / RECORDS_PER_WEIGHT).await;
                        let placed = match check_range(&name, range, topic.ranges.made()) {
                            Ok(_) => session.append_by_key(topic, Addressee::Range(range, keyless_hash), batch).await,
                            Err(error) => ready(Err(error)).boxed(),
                        };
                        place.fill(
                            placed.map(move |it| Some(it.map_or_else(failed, |it| routed(request_id, range, &it)))),
                        );
                    }
                    (Err(error), _) | (_, Err(error)) => intake.reserve(1).await.fill(ready(Some(failed(error)))),
                }
            }
            // Each batch has had its own answer, so the client knows that none of them was stored.
            allowed?;
            let Some(next) = requests.message().await? else { return Ok(()) };
            batches = next.batches;
        }
    }

    /// Inflating may take long enough to delay heartbeats, so it is kept off the threads that run tasks.
    pub(super) async fn validate(&self, bytes: Bytes) -> Result<Batch> {
        let unchecked = Batch::from_trusted(bytes.clone())?;
        match unchecked.compression()? {
            Compression::None => Batch::validate(bytes),
            _ => self.broker.decoding(&[unchecked], || Batch::validate(bytes)).await,
        }
    }

    pub(super) fn batch_responses(
        &self,
        topic: String,
        answers: impl Stream<Item = Result<Answer, Status>> + Send + 'static,
    ) -> BoxStream<'static, Result<api::ProduceBatchesResponse, Status>> {
        let node = self.broker.runtime().label();
        let cluster = self.broker.cluster().clone();
        let mut news = RouteNews { node, cluster, topic, told: None, looked: None };
        let responses = answers.ready_chunks(RESULTS_PER_RESPONSE).flat_map(move |mut answers| {
            // Only the last item of the stream can be an error.
            let failure = answers.pop_if(|answer| answer.is_err()).and_then(Result::err);
            // A client whose batch went to other ranges is using old routes, at a cost.
            let asked = answers.iter().flatten().any(|answer| answer.as_ref().is_none_or(|it| it.went_elsewhere));
            let response = (!answers.is_empty()).then(|| api::ProduceBatchesResponse {
                results: answers.into_iter().flatten().flatten().map(|answered| answered.result).collect(),
                routes: news.next(asked),
                throttled: false,
            });
            futures::stream::iter(response.map(Ok).into_iter().chain(failure.map(Err)))
        });
        responses.boxed()
    }
}

fn stored(request_id: u64, Appended { offset, duplicate, .. }: Appended) -> Answered {
    api::BatchResult { request_id, offset: offset.0, duplicate, ..Default::default() }.into()
}

fn routed(request_id: u64, range: u32, placed: &Placed) -> Answered {
    let result = api::BatchResult { request_id, duplicate: placed.duplicate, ..Default::default() };
    let positions = positions(placed);
    let first = positions[0].offset;
    if positions.iter().zip(first..).all(|(position, offset)| *position == api::Position { range, offset }) {
        return api::BatchResult { offset: first, ..result }.into();
    }
    let went_elsewhere = positions.iter().any(|position| position.range != range);
    Answered { result: api::BatchResult { positions, ..result }, went_elsewhere }
}

/// What one stream has been told of its topic's routes.
struct RouteNews {
    node: NodeLabel,
    cluster: Cluster,
    topic: String,
    told: Option<api::Routes>,
    /// When they were last worked out, and from which version of the metadata.
    looked: Option<(Instant, u64)>,
}

impl RouteNews {
    /// The routes, if they were `asked` for or have changed.
    fn next(&mut self, asked: bool) -> Option<api::Routes> {
        let now = Instant::now();
        if !asked && self.looked.is_some_and(|(at, _)| now < at + ROUTES_INTERVAL) {
            return None;
        }
        let metadata = self.cluster.metadata();
        let seen = self.looked.replace((now, metadata.index())).map(|(_, index)| index);
        if !asked && seen == Some(metadata.index()) {
            return None;
        }
        let routes = routes(self.node, &metadata, metadata.topic(&self.topic)?).ok()?;
        (asked || self.told.as_ref() != Some(&routes)).then(|| self.told.insert(routes).clone())
    }
}

pub(super) fn routes(node: NodeLabel, metadata: &Metadata, topic: &Arc<Topic>) -> Result<api::Routes> {
    let primary = |number| Some(metadata.member(metadata.range_of(topic, number)?.active.as_ref()?.primary)?.label.0);
    let listed = topic.ranges.numbers().filter(|_| topic.lineage.is_none());
    let spans = topic.lineage.iter().flat_map(|lineage| lineage.active());
    let span =
        |(range, kin): (u32, &Kin)| api::SpanRoute { range, span: Some(key_span(kin.span)), primary: primary(range) };
    Ok(api::Routes {
        cluster_id: cluster_id(metadata)?.to_string(),
        node: node.0,
        topic_id: topic.id.0,
        primaries: listed.map(|number| primary(number).map_or(-1, i64::from)).collect(),
        spans: spans.map(span).collect(),
        max_batch_bytes: topic.settings.max_message_bytes as u32,
    })
}
