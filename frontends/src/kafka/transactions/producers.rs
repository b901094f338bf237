//! DescribeProducers and WriteTxnMarkers, with which `kafka-transactions` finds and aborts what is open in a partition.

use futures::{StreamExt, stream};
use rangelog_access::Need;
use rangelog_broker::LogProducer;
use rangelog_protocol::{ErrorKind, access::Permission, topic::check_name};

use super::{
    Codes,
    enlist::{NamedTopic, TopicResult, results},
};
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    names::{Name, Partition, View, once_each},
    wire::messages,
};

const PARTITIONS_AT_ONCE: usize = 16;

messages! { Decode:
    struct Marker {
        producer: i64,
        epoch: i16,
        commits: bool,
        topics: Vec<NamedTopic>,
        _coordinator_epoch: i32,
        _transaction_version: i8 [2..],
    }
}

messages! { Encode:
    struct ProducersResponse { throttle_ms: i32, topics: Vec<ProducersOfTopic> }
    struct ProducersOfTopic { name: String, partitions: Vec<ProducersOfPartition> }
    struct ProducersOfPartition { index: i32, refusal: Refusal, producers: Vec<Producer> }
    struct Producer { id: i64, epoch: i32, last_sequence: i32, last_ms: i64, coordinator_epoch: i32, open_from: i64 }

    struct MarkersResponse { markers: Vec<MarkerResult> }
    struct MarkerResult { producer: i64, topics: Vec<TopicResult> }
}

pub(in crate::kafka) async fn describe(call: &Call, asked: Vec<NamedTopic>) -> ProducersResponse {
    let mut view = View::new(call, Permission::Read);
    let mut topics = Vec::new();
    // Once each, or naming a partition over and over would multiply its producers.
    for (NamedTopic { name, partitions }, _) in once_each(asked, |topic| topic.name.clone()) {
        let mut topic = match check_name(&name) {
            Ok(()) => view.topic(Name::Text(&name)).await,
            Err(error) => Err(Code::InvalidTopic.because(error.message())),
        };
        let mut found = Vec::new();
        for (index, _) in once_each(partitions, |&index| index) {
            found.push((index, view.partition(&mut topic, index).await));
        }
        let described = stream::iter(found).map(|(index, partition)| describe_one(call, index, partition));
        topics.push(ProducersOfTopic { name, partitions: described.buffered(PARTITIONS_AT_ONCE).collect().await });
    }
    ProducersResponse { throttle_ms: 0, topics }
}

async fn describe_one(call: &Call, index: i32, partition: Result<Partition, Refusal>) -> ProducersOfPartition {
    let row = |LogProducer { known, open }| Producer {
        id: known.producer,
        epoch: known.epoch,
        last_sequence: known.last_sequence,
        // The clock is read after the answer, so that no write is dated before it was made.
        last_ms: call.backend.runtime.now_ms().saturating_sub_unsigned(known.idle_ms),
        coordinator_epoch: 0,
        open_from: open.map_or(-1, |open| open.first.0 as i64),
    };
    match async { producers_of(call, &partition?).await }.await {
        Ok(found) => {
            ProducersOfPartition { index, producers: found.into_iter().map(row).collect(), ..Default::default() }
        }
        Err(refusal) => ProducersOfPartition { index, refusal, ..Default::default() },
    }
}

async fn producers_of(call: &Call, partition: &Partition) -> Result<Vec<LogProducer>, Refusal> {
    call.backend.reads.producers(partition.log()).await.map_err(|error| match error.kind() {
        ErrorKind::Conflict => Code::UnsupportedVersion.because(error.message()),
        _ => error.into(),
    })
}

pub(in crate::kafka) async fn write_markers(call: &Call, asked: Vec<Marker>) -> MarkersResponse {
    let mut view = View::new(call, Permission::Describe);
    let need = match call.who.may(Need::Cluster(Permission::ClusterAction)) {
        true => Need::Cluster(Permission::ClusterAction),
        false => Need::Cluster(Permission::Alter),
    };
    let allowed = call.who.check(need).await.map_err(|_| Code::ClusterAuthorizationFailed);
    let mut markers = Vec::new();
    for marker in asked {
        let mut codes = Vec::new();
        for NamedTopic { name, partitions } in &marker.topics {
            let mut topic = match allowed {
                Ok(()) => view.topic_needing(Name::Text(name), |_| Need::Login).await,
                Err(code) => Err(code.into()),
            };
            for &index in partitions {
                let aborted = async { abort(call, need, &marker, view.partition(&mut topic, index).await?).await };
                codes.push(aborted.await.err().unwrap_or_default().code);
            }
        }
        markers.push(MarkerResult { producer: marker.producer, topics: results(marker.topics, codes.into_iter()) });
    }
    MarkersResponse { markers }
}

/// Aborts the whole of the transaction that is open in `partition`. A marker there alone, as in Kafka, would tear it.
async fn abort(call: &Call, need: Need<'_>, marker: &Marker, partition: Partition) -> Result<(), Refusal> {
    if marker.commits {
        return Err(Code::InvalidRequest.into());
    }
    let producers = producers_of(call, &partition).await?;
    let Some(open) = producers.into_iter().filter_map(|it| it.open).find(|it| it.writer.producer == marker.producer)
    else {
        return Ok(());
    };
    if marker.epoch < open.epoch {
        return Err(Code::InvalidProducerEpoch.into());
    }
    let id = &open.transaction.id;
    let aborting = call.backend.delivery.abort_transaction(id, Some(open.transaction.number));
    call.who.change(need, format!("abort the transaction of {id:?}"), aborting).await.map_err(|error| {
        match error.kind() {
            ErrorKind::PermissionDenied => Code::ClusterAuthorizationFailed.into(),
            _ => Codes::of_coordinator(false).refusal(&error),
        }
    })
}
