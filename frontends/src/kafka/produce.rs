//! Produce. Batches are checked and passed on as they are, and every `acks` waits for a majority.

use bytes::Bytes;
use futures::future::BoxFuture;
use rangelog_broker::{Addressee, Appended, Appends};
use rangelog_delivery::{Instance, Producing};
use rangelog_peer::Transaction;
use rangelog_protocol::{
    ErrorKind, Offset,
    access::Permission,
    batch::{Batch, Compression, Rejection, Sequence},
    topic::keyless_refusal,
};

use super::{
    Call,
    code::{Code, MAX_EXPLAINED, Refusal},
    gaps::Numbered,
    names::{Name, Partition, View},
    transactions::Codes,
    wire::{Uuid, messages},
};

messages! { Decode:
    struct ProduceRequest {
        transactional_id: Option<String> [3..],
        acks: i16,
        _timeout_ms: i32,
        topics: Vec<TopicData>,
    }
    struct TopicData { name: String [..=12], id: Uuid [13..], partitions: Vec<PartitionData> }
    struct PartitionData { index: i32, records: Bytes }
}

messages! { Encode:
    struct ProduceResponse { topics: Vec<TopicResult>, throttle_ms: i32 [1..] }
    struct TopicResult { name: String [..=12], id: Uuid [13..], partitions: Vec<PartitionResult> }
    struct PartitionResult {
        index: i32,
        error: Code,
        base_offset: i64 = -1,
        append_time: i64 [2..] = -1,
        log_start: i64 [5..] = -1,
        record_errors: Vec<RecordError> [8..],
        message: Option<String> [8..],
    }
    struct RecordError { index: i32, message: Option<String> }
}

impl ProduceRequest {
    /// How many rows its response has.
    pub fn weight(&self) -> usize {
        self.topics.iter().map(|topic| topic.partitions.len().max(1)).sum()
    }

    fn check(&self, version: i16, is_redirected: bool) -> Result<(), Refusal> {
        if version < 3 {
            Err(Code::UnsupportedVersion.because("the formats before Kafka 0.11's are not stored; upgrade the client"))
        } else if !(-1..=1).contains(&self.acks) {
            Err(Code::InvalidRequiredAcks.because("acks is 0, 1 or all"))
        } else if is_redirected {
            Err(Code::NotLeaderOrFollower.because("this node is stopping"))
        } else {
            Ok(())
        }
    }
}

impl ProduceResponse {
    pub fn first_failure(&self) -> Option<String> {
        let failed = self.topics.iter().flat_map(|topic| &topic.partitions).find(|row| row.error != Code::None)?;
        Some(failed.message.clone().unwrap_or_else(|| format!("{:?}", failed.error)))
    }
}

/// Returns once each batch is queued behind its range's earlier ones, with a future that waits for their outcomes.
pub(super) async fn admit(
    call: &mut Call,
    request: ProduceRequest,
    is_redirected: bool,
) -> BoxFuture<'static, ProduceResponse> {
    let cluster = call.backend.cluster.clone();
    let version = call.version;
    let mut view = View::new(call, Permission::Write);
    let allowed = request.check(version, is_redirected);
    let mut response = ProduceResponse::default();
    let mut checked = Vec::new();
    let mut refusals = 0;
    // A recent client takes a new epoch when a partition does not know it (KIP-360).
    call.session.let_resume(!call.drain.is_recent_client());
    for TopicData { name, id, partitions } in request.topics {
        let mut topic = view.topic(if version < 13 { Name::Text(&name) } else { Name::Id(id) }).await;
        topic = allowed.clone().and(topic);
        let mut rows = Vec::with_capacity(partitions.len());
        for PartitionData { index, records } in partitions {
            let mut record_errors = Vec::new();
            let outcome = match view.partition(&mut topic, index).await {
                Ok(partition) => {
                    let checked = check_batch(call, &partition, records.clone(), &mut record_errors).await;
                    checked.map(|batch| (partition, batch))
                }
                Err(refusal) => Err(refusal),
            };
            checked.push(outcome.map_err(|refusal| {
                let batch = Batch::from_trusted(records).ok();
                // A client that resumes never resends a batch that is wrong in itself, so no gap is kept for one.
                let is_final =
                    matches!(refusal.code, Code::MessageTooLarge | Code::InvalidRecord | Code::InvalidTimestamp);
                if let Some(sequence) = batch.as_ref().and_then(Batch::sequence).filter(|_| !is_final) {
                    call.session.note_failure(index as u32, sequence);
                }
                let numbered = batch.and_then(|batch| Numbered::of(index, &batch));
                let refusal = call.gaps.explain(numbered, refusal);
                refusals += 1;
                if refusals <= MAX_EXPLAINED { refusal } else { refusal.code.into() }
            }));
            if refusals > MAX_EXPLAINED {
                record_errors = Vec::new();
            }
            rows.push(PartitionResult { index, record_errors, ..Default::default() });
        }
        response.topics.push(TopicResult { name, id, partitions: rows });
    }

    let transactional = Vec::from_iter(checked.iter().flatten().filter(|(_, batch)| batch.is_transactional()));
    let transaction = match transactional.is_empty() {
        true => Ok(None),
        false => Box::pin(enlist(call, request.transactional_id.as_deref(), &transactional)).await,
    };

    let mut appends = Appends::default();
    for checked in checked {
        let (partition, batch) = match checked {
            Ok(checked) => checked,
            Err(refusal) => {
                appends.push_refused((None, Err(refusal)));
                continue;
            }
        };
        let numbered = Numbered::of(partition.number as i32, &batch);
        let transaction = match if batch.is_transactional() { transaction.clone() } else { Ok(None) } {
            Ok(transaction) => transaction,
            Err(refusal) => {
                batch.sequence().inspect(|&sequence| call.session.note_failure(partition.number, sequence));
                appends.push_refused((None, Err(call.gaps.explain(numbered, refusal))));
                continue;
            }
        };
        let gaps = call.gaps.clone();
        let topic = partition.topic.clone();
        let to = Addressee::Partition(partition.number);
        let conclude = move |appended: Result<Appended, _>| {
            (Some(partition), appended.map_err(|error| gaps.explain(numbered, Refusal::of_partition(error))))
        };
        appends.push(&mut call.session, transaction, &topic, to, batch, conclude).await;
    }

    Box::pin(async move {
        let mut outcomes = appends.finish().await;
        let metadata = cluster.metadata();
        for row in response.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
            let (partition, outcome) = outcomes.next().expect("a row with no outcome would read as an acknowledgement");
            row.log_start = partition.map_or(-1, |partition| partition.log_start(&metadata));
            match outcome.map_err(|refusal| refusal.for_client(version >= 4)) {
                Ok(appended) => {
                    row.base_offset = appended.offset().map_or(-1, |offset| offset.0 as i64);
                    row.append_time = appended.stamp.unwrap_or(-1);
                }
                Err(Refusal { code, message }) => {
                    row.error = code;
                    row.message = message;
                }
            }
        }
        response
    })
}

/// If single records are at fault, they are put in `record_errors`.
async fn check_batch(
    call: &Call,
    partition: &Partition,
    records: Bytes,
    record_errors: &mut Vec<RecordError>,
) -> Result<Batch, Refusal> {
    let unchecked = Batch::from_trusted(records.clone())?;
    let codec = unchecked.compression();
    let rules = partition.topic.settings.batch_rules;
    if codec == Ok(Compression::Zstd) && call.version < 7 {
        return Err(Code::UnsupportedCompressionType.because("zstd needs version 7 of Produce"));
    }
    if unchecked.base_offset() != Offset(0) {
        return Err(Code::InvalidRecord.because("a producer's batch must have the base offset 0"));
    }
    // The session sees only the size after the topic's codec, and the limit holds for the size before it too.
    if rules.codec.is_some() && records.len() as u64 > partition.topic.settings.max_message_bytes {
        return Err(Code::MessageTooLarge.because("the batch is larger than the topic's max.message.bytes"));
    }
    let now_ms = call.backend.runtime.now_ms();
    let adopted = call.backend.writes.adopt(&unchecked, rules, now_ms).await;
    adopted.map_err(|rejection| match rejection {
        // A batch that was damaged in transit may arrive whole next time, and clients retry only `CorruptMessage`.
        Rejection::Invalid(error) if error.kind() == ErrorKind::CorruptBatch && !unchecked.is_intact() => {
            Code::CorruptMessage.because(error.message())
        }
        Rejection::Invalid(error) => error.into(),
        Rejection::Untimely(records) => {
            record_errors.extend(records.into_iter().map(|(index, timestamp)| untimely(index, timestamp, now_ms)));
            Code::InvalidTimestamp.because("the batch has records that are dated outside the topic's limits")
        }
        Rejection::Keyless(indexes) => {
            let why = keyless_refusal(&partition.topic.name).to_string();
            let keyless = |index: u32| RecordError { index: index as i32, message: Some(why.clone()) };
            record_errors.extend(indexes.into_iter().map(keyless));
            Code::InvalidRecord.because(&why)
        }
    })
}

fn untimely(index: u32, timestamp: i64, now_ms: i64) -> RecordError {
    let side = if timestamp < now_ms { "before" } else { "after" };
    let distance_ms = timestamp.abs_diff(now_ms);
    let why =
        format!("the record is dated {distance_ms} ms {side} the node's clock; see message.timestamp.{side}.max.ms");
    RecordError { index: index as i32, message: Some(why) }
}

/// Checks each transactional batch with its coordinator (T2), and gives the transaction of those that may be stored.
async fn enlist(
    call: &Call,
    id: Option<&str>,
    batches: &[&(Partition, Batch)],
) -> Result<Option<Transaction>, Refusal> {
    let sequences = Vec::from_iter(batches.iter().filter_map(|(_, batch)| batch.sequence()));
    let Some(&Sequence { producer, epoch, .. }) = sequences.first() else { return Ok(None) };
    if sequences.iter().any(|it| (it.producer, it.epoch) != (producer, epoch)) {
        return Err(Code::InvalidRecord.because("a request's transactional batches must be of one producer and epoch"));
    }
    let unnamed =
        || Code::TransactionalIdAuthorizationFailed.because("a transactional batch needs its transactional id");
    let id = id.ok_or_else(unnamed)?;
    // This code makes a client send the batch again, and keeps its sequence.
    let codes = Codes { unreachable: Code::NotLeaderOrFollower, ..Codes::of_write(call.version >= 11) };
    let by = Producing { id, instance: Instance { producer, epoch }, may_add: call.version >= 12 };
    let partitions = Vec::from_iter(batches.iter().map(|(partition, _)| (&*partition.topic, partition.number)));
    let enlisting = async { call.transaction(Permission::Write, id).await?.enlist_partitions(by, &partitions).await };
    enlisting.await.map(Some).map_err(|error| codes.refusal(&error))
}
