//! Produces plain records: one batch for each range that a request touches, and one answer for them all.

mod plan;

use std::sync::Arc;

use futures::{FutureExt, StreamExt, future::BoxFuture};
use rangelog_access::{Need, Principal};
use rangelog_broker::{Addressee, Numbering, Session};
use rangelog_cluster::Topic;
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::Write,
    api,
    topic::{TopicSettings, check_name},
};
use rangelog_runtime::Flights;
use tonic::{Status, Streaming};

use self::plan::Checked;
use super::{
    Frontend, invalid,
    pipeline::{Intake, RECORDS_PER_WEIGHT},
    positions, range_count,
};
use crate::shared::topic_or_new;

impl Frontend {
    pub(super) async fn admit_stream(
        self,
        who: Principal,
        mut requests: Streaming<api::ProduceRequest>,
        intake: Intake<api::ProduceResponse>,
    ) -> Result<(), Status> {
        let mut session = self.broker.session();
        while let Some(request) = requests.message().await? {
            let request_id = request.request_id;
            let place = intake.reserve(request.records.len() / RECORDS_PER_WEIGHT).await;
            let admitted = self.admit_records(&who, &mut session, request).await;
            place.fill(async move { admitted?.await }.map(move |outcome| {
                outcome.unwrap_or_else(|error: rangelog_protocol::Error| api::ProduceResponse {
                    request_id,
                    error: Some(error.into()),
                    ..Default::default()
                })
            }));
        }
        Ok(())
    }

    /// Fixes the records' places in the session's order, and returns their outcome.
    pub(super) async fn admit_records(
        &self,
        who: &Principal,
        session: &mut Session,
        mut request: api::ProduceRequest,
    ) -> Result<BoxFuture<'static, Result<api::ProduceResponse>>> {
        let name = std::mem::take(&mut request.topic);
        let runtime = self.broker.runtime();
        check_name(&name)?;
        who.check(Need::Topic(Write, &name)).await?;
        let checked = Checked::new(request, runtime.now_ms(), runtime.random())?;
        let topic = self.topic_to_take(who, &name, &checked).await?;
        if topic.lineage.is_some() {
            return admit_by_key(session, &topic, checked).await;
        }
        let (batches, receipt) = checked.divide(&name, range_count(&topic), &topic.settings)?;
        // The batches may have to wait for room, and the request need not be kept meanwhile.
        drop(checked);

        let mut appending = Flights::default();
        let mut outcomes = Vec::with_capacity(batches.len());
        for (range, batch) in batches {
            let mut admitting = std::pin::pin!(session.append(&topic, range, batch, Numbering::Sparse));
            // The room that this batch waits for may be held by the request's earlier ones.
            let outcome = loop {
                tokio::select! {
                    biased;
                    outcome = &mut admitting => break outcome,
                    Some(outcome) = appending.next() => outcomes.push(outcome),
                }
            };
            appending.push(outcome.map(move |outcome| (range, outcome)));
        }
        Ok(Box::pin(async move {
            outcomes.extend(appending.collect::<Vec<_>>().await);
            receipt.complete(outcomes.into_iter().collect())
        }))
    }

    /// A missing topic is created only for a request that it would take.
    async fn topic_to_take(&self, who: &Principal, name: &str, request: &Checked) -> Result<Arc<Topic>> {
        let ranges = self.broker.default_ranges();
        match self.topic_with_range(name, request.range()).await {
            Err(unknown) if unknown.kind() == ErrorKind::UnknownTopic && request.range().unwrap_or(0) < ranges => {
                request.divide(name, ranges, &TopicSettings::default())?;
                Box::pin(topic_or_new(&self.broker, who, name)).await
            }
            found => found,
        }
    }
}

async fn admit_by_key(
    session: &mut Session,
    topic: &Topic,
    request: Checked,
) -> Result<BoxFuture<'static, Result<api::ProduceResponse>>> {
    if request.range().is_some() {
        return Err(invalid(format!("topic {} is elastic, so keys choose the ranges; name none", topic.name)));
    }
    let (request_id, batch) = request.into_batch();
    let placed = session.append_by_key(topic, Addressee::Topic, batch).await;
    let answer = move |placed| api::ProduceResponse {
        request_id,
        positions: positions(&placed),
        duplicate: placed.duplicate,
        error: None,
    };
    Ok(placed.map(move |placed| placed.map(answer)).boxed())
}
