//! The fast path: batches that a client has made are validated and passed on, and its routes are kept up to date.

use std::{future::ready, sync::Arc, time::Duration};

use futures::{FutureExt, Stream, StreamExt, stream::BoxStream};
use rangelog_access::{Need, Principal};
use rangelog_broker::{Addressee, Appended, Placement, Session};
use rangelog_cluster::{Cluster, Metadata, Topic};
use rangelog_protocol::{NodeLabel, Result, access::Permission::Write, api, elastic::Kin};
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
    /// The batch's range had been sealed, so its records went to other ranges.
    went_elsewhere: bool,
}

impl Frontend {
    pub(super) async fn admit_batches(
        self,
        who: Principal,
        first: api::ProduceBatchesRequest,
        mut requests: Streaming<api::ProduceBatchesRequest>,
        intake: Intake<Answer>,
    ) -> Result<(), Status> {
        let api::ProduceBatchesRequest { topic: name, mut batches } = first;
        let mut session = Session::new(&self.backend.writes);
        loop {
            let allowed = who.check_now(Need::Topic(Write, &name));
            let topic = self.backend.topic_with_range(&name, batches.iter().map(|batch| batch.range).max()).await;
            let topic = allowed.clone().and(topic);
            if batches.is_empty() && allowed.is_ok() {
                intake.reserve(1).await.fill(ready(None));
            }
            for api::RangeBatch { request_id, range, batch, keyless_hash } in batches {
                let checked = match (&topic, self.backend.writes.validate(batch).await) {
                    (Ok(topic), Ok(batch)) => check_range(&name, range, topic.ranges.made()).map(|_| (topic, batch)),
                    (Err(error), _) => Err(error.clone()),
                    (_, Err(error)) => Err(error),
                };
                // Only records that are placed by key may each have a position in the answer.
                let positions = checked.iter().filter(|(topic, _)| topic.lineage.is_some()).map(|(_, it)| it.span());
                let slot = intake.reserve(positions.sum::<u32>() as usize / RECORDS_PER_WEIGHT).await;
                let to = Addressee::Range { number: range, keyless: keyless_hash };
                let appended = match checked {
                    Ok((topic, batch)) => session.append(topic, to, batch).await,
                    Err(error) => ready(Err(error)).boxed(),
                };
                slot.fill(appended.map(move |appended| Some(answered(request_id, range, appended))));
            }
            // Each batch has had its own answer, so the client knows that none of them was stored.
            allowed?;
            let Some(next) = requests.message().await? else { return Ok(()) };
            batches = next.batches;
        }
    }

    pub(super) fn batch_responses(
        &self,
        topic: String,
        answers: impl Stream<Item = Result<Answer, Status>> + Send + 'static,
    ) -> BoxStream<'static, Result<api::ProduceBatchesResponse, Status>> {
        let cluster = self.backend.cluster.clone();
        let mut news = RouteNews { node: self.backend.runtime.label(), cluster, topic, told: None, looked: None };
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

fn answered(request_id: u64, range: u32, appended: Result<Appended>) -> Answered {
    let duplicate = appended.as_ref().is_ok_and(|appended| appended.duplicate);
    let mut result = api::BatchResult { request_id, duplicate, ..Default::default() };
    match appended.map(|appended| appended.placement) {
        Ok(Placement::At(offset)) => result.offset = offset.0,
        Ok(Placement::ByKey(placed)) => {
            let positions = positions(&placed);
            let first = positions[0].offset;
            if positions.iter().zip(first..).all(|(position, offset)| *position == api::Position { range, offset }) {
                result.offset = first;
            } else {
                result.positions = positions;
            }
        }
        Err(error) => result.error = Some(error.into()),
    }
    Answered { went_elsewhere: result.positions.iter().any(|position| position.range != range), result }
}

/// What one stream has been told of its topic's routes.
struct RouteNews {
    node: NodeLabel,
    cluster: Cluster,
    topic: String,
    told: Option<api::Routes>,
    /// When the routes were last worked out, and from which version of the metadata.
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
        needs_keys: topic.settings.batch_rules.needs_keys,
    })
}
