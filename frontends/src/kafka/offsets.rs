//! ListOffsets and DeleteRecords. An end is always a confirmed one (R9).

use futures::{StreamExt, stream};
use rangelog_access::Need;
use rangelog_broker::{Log, SinceTime};
use rangelog_peer::RangeId;
use rangelog_protocol::{Error, FormatLevel, Offset, access::Permission, transaction::Isolation};

use super::{
    Call,
    code::{Code, Refusal},
    names::{Name, Partition, View},
    transactions::isolation,
    wire::messages,
};
use crate::{Backend, shared};

/// What a client may ask for in place of a time.
pub(super) const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const NEWEST_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;

/// Questions that are asked together share their probes. A search reads batches, so fewer searches run at once.
pub(super) const ENDS_AT_ONCE: usize = 4096;
const SEARCHES_AT_ONCE: usize = 16;

messages! { Decode:
    struct ListOffsetsRequest {
        _replica_id: i32,
        isolation_level: i8 [2..],
        topics: Vec<AskedTopic>,
        _timeout_ms: i32 [10..],
    }
    struct AskedTopic { name: String, partitions: Vec<AskedPartition> }
    struct AskedPartition { index: i32, _leader_epoch: i32 [4..], timestamp: i64, max_offsets: i32 [..=0] }

    struct DeleteRecordsRequest { topics: Vec<CutTopic>, _timeout_ms: i32 }
    struct CutTopic { name: String, partitions: Vec<CutPartition> }
    struct CutPartition { index: i32, offset: i64 }
}

messages! { Encode:
    struct ListOffsetsResponse { throttle_ms: i32 [2..], topics: Vec<ListedTopic> }
    struct ListedTopic { name: String, partitions: Vec<ListedPartition> }
    struct ListedPartition {
        index: i32,
        error: Code,
        offsets: Vec<i64> [..=0],
        timestamp: i64 [1..] = -1,
        offset: i64 [1..] = -1,
        leader_epoch: i32 [4..] = -1,
    }

    struct DeleteRecordsResponse { throttle_ms: i32, topics: Vec<TrimmedTopic> }
    struct TrimmedTopic { name: String, partitions: Vec<TrimmedPartition> }
    struct TrimmedPartition { index: i32, log_start: i64, error: Code }
}

pub(super) async fn list(call: &Call, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let times = || request.topics.iter().flat_map(|topic| &topic.partitions).map(|asked| asked.timestamp);
    let mut view = View::new(call, Permission::Describe);
    if times().any(|time| [EARLIEST, EARLIEST_LOCAL].contains(&time)) {
        // A start that is stale only makes a client ask again, so this goes on without a leader too.
        _ = view.refresh().await;
    }
    let mut questions = Vec::new();
    for AskedTopic { name, partitions } in &request.topics {
        let mut topic = view.topic(Name::Text(name)).await;
        for asked in partitions {
            questions.push((asked, view.partition(&mut topic, asked.index).await));
        }
    }
    let timed = Vec::from_iter(questions.iter().filter_map(|(asked, partition)| by_time(asked, partition)));
    let mut found_by_time = call.backend.reads.records_since(&timed).await.into_iter();
    assert_eq!(found_by_time.len(), timed.len(), "each search by time must have one outcome");
    let is_slow = |time| time >= 0 || time == NEWEST_TIMESTAMP;
    let searches = questions.iter().any(|(asked, it)| is_slow(asked.timestamp) && by_time(asked, it).is_none());
    let mut rows = Vec::with_capacity(questions.len());
    for questions in questions.chunks(if searches { SEARCHES_AT_ONCE } else { ENDS_AT_ONCE }) {
        let answers = questions.iter().map(|(asked, partition)| {
            let found = by_time(asked, partition).and_then(|_| found_by_time.next());
            list_one(call, isolation(request.isolation_level), asked, partition, found)
        });
        rows.extend(futures::future::join_all(answers).await);
    }
    let mut rows = rows.into_iter();
    let listed = |topic: &AskedTopic| ListedTopic {
        name: topic.name.clone(),
        partitions: rows.by_ref().take(topic.partitions.len()).collect(),
    };
    ListOffsetsResponse { throttle_ms: 0, topics: request.topics.iter().map(listed).collect() }
}

/// The range and the time, for a question that can be answered together with others of its kind.
fn by_time(asked: &AskedPartition, partition: &Result<Partition, Refusal>) -> Option<(RangeId, i64)> {
    Some((partition.as_ref().ok()?.range()?, asked.timestamp)).filter(|_| asked.timestamp >= 0)
}

/// Whether this version of the request gives `time` a meaning.
fn is_defined(time: i64, version: i16) -> bool {
    match time {
        EARLIEST.. => true,
        NEWEST_TIMESTAMP => version >= 7,
        EARLIEST_LOCAL => version >= 8,
        LATEST_TIERED => version >= 9,
        EARLIEST_PENDING_UPLOAD => version >= 11,
        _ => false,
    }
}

async fn list_one(
    call: &Call,
    isolation: Isolation,
    asked: &AskedPartition,
    partition: &Result<Partition, Refusal>,
    found_by_time: Option<Result<SinceTime, Error>>,
) -> ListedPartition {
    let found = match (partition, found_by_time) {
        _ if !is_defined(asked.timestamp, call.version) => Err(Code::UnsupportedVersion.into()),
        (Err(refusal), _) => Err(refusal.clone()),
        (_, Some(Ok(found))) => Ok(found.record.map(|(offset, timestamp)| (offset.0 as i64, timestamp))),
        (_, Some(Err(error))) => Err(error.into()),
        (Ok(partition), None) if asked.timestamp == LATEST => {
            end_of(&call.backend, partition, isolation).await.map(|end| Some((end.0 as i64, -1)))
        }
        (Ok(partition), None) => look_up(&call.backend, partition, asked.timestamp).await,
    };
    let found = match (found, partition) {
        (Ok(Some((offset, timestamp))), Ok(partition)) if timestamp >= 0 && isolation == Isolation::Committed => {
            let is_stable = is_stable(&call.backend, partition, Offset(offset as u64)).await;
            is_stable.map(|is_stable| is_stable.then_some((offset, timestamp)))
        }
        (found, _) => found,
    };
    let row = ListedPartition { index: asked.index, ..Default::default() };
    match found {
        Ok(Some((offset, timestamp))) => ListedPartition {
            offsets: (asked.max_offsets > 0).then_some(offset).into_iter().collect(),
            offset,
            timestamp,
            ..row
        },
        Ok(None) => row,
        Err(refusal) => ListedPartition { error: refusal.for_client(false).code, ..row },
    }
}

/// An offset, and the timestamp of its record or -1.
pub(super) async fn look_up(
    backend: &Backend,
    partition: &Partition,
    time: i64,
) -> Result<Option<(i64, i64)>, Refusal> {
    let record = match (time, partition.log()) {
        (LATEST, _) => Some((end_of(backend, partition, Isolation::Uncommitted).await?, -1)),
        (EARLIEST, log) => Some((log.start(&backend.cluster.metadata()).ok_or(Code::UnknownTopicOrPartition)?, -1)),
        (EARLIEST_LOCAL | LATEST_TIERED | EARLIEST_PENDING_UPLOAD, log) => {
            let bounds = log.tier_bounds(&backend.cluster.metadata()).ok_or(Code::UnknownTopicOrPartition)?;
            let offset = match time {
                EARLIEST_LOCAL => Some(bounds.local_start),
                LATEST_TIERED => bounds.tiered_end.map(|end| Offset(end.0 - 1)),
                _ => bounds.tiered_end,
            };
            offset.map(|offset| (offset, -1))
        }
        (NEWEST_TIMESTAMP, Log::Range(range)) => backend.reads.newest_record(range).await?,
        (NEWEST_TIMESTAMP, Log::Partition(topic, number)) => {
            backend.reads.newest_partition_record(topic, number).await?
        }
        (0.., Log::Partition(topic, number)) => backend.reads.partition_record_since(topic, number, time).await?,
        _ => return Err(Code::UnsupportedVersion.into()),
    };
    Ok(record.map(|(offset, timestamp)| (offset.0 as i64, timestamp)))
}

async fn end_of(backend: &Backend, partition: &Partition, isolation: Isolation) -> Result<Offset, Refusal> {
    let reads = &backend.reads;
    Ok(match partition.log() {
        Log::Range(_) => reads.visible_ends(&partition.topic, &[partition.number], isolation).await.swap_remove(0)?,
        Log::Partition(topic, number) => {
            reads.visible_partition_ends(topic, &[number], isolation).await?.get(number).expect("it was asked for")
        }
    })
}

/// Whether a record that a search has just found lies below the stable offset. The search has refreshed the horizon.
async fn is_stable(backend: &Backend, partition: &Partition, offset: Offset) -> Result<bool, Refusal> {
    Ok(match partition.range().and_then(|range| backend.reads.horizons.get(range)) {
        Some(horizon) if offset < horizon.stable => true,
        _ => offset < end_of(backend, partition, Isolation::Committed).await?,
    })
}

pub(super) async fn delete_records(call: &Call, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let mut view = View::new(call, Permission::Delete);
    let mut topics = Vec::new();
    for CutTopic { name, partitions } in request.topics {
        let mut topic = view.topic(Name::Text(&name)).await;
        let mut cuts = Vec::new();
        for cut in partitions {
            cuts.push((view.partition(&mut topic, cut.index).await, cut));
        }
        let trims = stream::iter(cuts).map(|(partition, CutPartition { index, offset })| async move {
            match trim(call, partition, offset).await {
                Ok(log_start) => TrimmedPartition { index, log_start, error: Code::None },
                Err(refusal) => TrimmedPartition { index, log_start: -1, error: refusal.code },
            }
        });
        let mut partitions: Vec<TrimmedPartition> = trims.buffered(SEARCHES_AT_ONCE).collect().await;
        let has_trimmed = partitions.iter().any(|row| row.error == Code::None);
        // Native readers go by ranges, and must lose the records too. Told to try again, the client repeats all of it.
        if let Some(topic) = topic.ok().filter(|topic| topic.lineage.is_some() && has_trimmed)
            && let Err(error) = call.backend.reads.trim_to_partition_starts(topic.id).await
        {
            let code = Refusal::from(error).code;
            partitions.iter_mut().filter(|row| row.error == Code::None).for_each(|row| row.error = code);
        }
        topics.push(TrimmedTopic { name, partitions });
    }
    DeleteRecordsResponse { throttle_ms: 0, topics }
}

async fn trim(call: &Call, partition: Result<Partition, Refusal>, offset: i64) -> Result<i64, Refusal> {
    let backend = &call.backend;
    let partition = partition?;
    let cleanup = partition.topic.settings.cleanup;
    if cleanup.compacts && !cleanup.deletes {
        return Err(Code::PolicyViolation.because("the topic is compacted, and its cleanup.policy lacks delete"));
    }
    let start = match offset {
        LATEST => end_of(backend, &partition, Isolation::Uncommitted).await?,
        _ => Offset(offset.try_into().map_err(|_| Code::OffsetOutOfRange)?),
    };
    match partition.log() {
        Log::Range(_) => shared::trim(&backend.reads, &call.who, &partition.topic, partition.number, start).await?,
        Log::Partition(topic, number) => {
            let name = &partition.topic.name;
            let level = backend.cluster.metadata().require_level(FormatLevel::TWO, "deleting a partition's records");
            level.map_err(|error| Code::PolicyViolation.because(error.message()))?;
            let starts = [(number, start)].into_iter().collect();
            let what = format!("trim partition {number} of topic {name:?} to offset {start}");
            let trimming = backend.reads.advance_partition_starts(topic, &starts);
            call.who.change(Need::Topic(Permission::Delete, name), what, trimming).await?;
        }
    }
    Ok(partition.log_start(&backend.cluster.metadata()))
}
