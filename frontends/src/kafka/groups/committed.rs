//! OffsetFetch.
//!
//! Promise: "nothing is committed" makes a client reset its position, so it is said only on the word of the group's
//! coordinator or of fresh metadata. Any doubt is an error that the client retries. An error is given for the group and
//! in every row, since some clients read only the one and some only the other.

use std::collections::{BTreeMap, BTreeSet};

use rangelog_cluster::Metadata;
use rangelog_delivery::{COPIED_EPOCH, inherited_positions, position_number};
use rangelog_peer::messages::{ClassicPosition, ClassicPositionsReply, ClassicPositionsRequest, ClassicRange};
use rangelog_protocol::{Offset, TopicId, access::Permission};
use rangelog_runtime::Sabotage;

use super::{Codes, RESPONSE_BYTES, is_absent, name_of};
use crate::kafka::{
    Call,
    code::Code,
    names::View,
    wire::{Uuid, messages},
};

/// About what a row takes in memory, beside its metadata.
const ROW_BYTES: usize = 64;

messages! { Decode:
    struct OffsetFetchRequest {
        group: String [..=7],
        topics: Option<Vec<WantedTopic>> [..=7],
        groups: Vec<WantedGroup> [8..],
        require_stable: bool [7..],
    }
    struct WantedGroup { group: String, _member: String [9..], _epoch: i32 [9..], topics: Option<Vec<WantedTopic>> }
    struct WantedTopic { name: String [..=9], id: Uuid [10..], partitions: Vec<i32> }
}

messages! { Encode:
    struct OffsetFetchResponse {
        throttle_ms: i32 [3..],
        topics: Vec<FetchedTopic> [..=7],
        error: Code [2..=7],
        groups: Vec<FetchedGroup> [8..],
    }
    struct FetchedGroup { group: String, topics: Vec<FetchedTopic>, error: Code }
    struct FetchedTopic { name: String [..=9], id: Uuid [10..], partitions: Vec<FetchedPartition> }
    struct FetchedPartition { index: i32, offset: i64 = -1, leader_epoch: i32 [5..] = -1, metadata: String, error: Code }
}

pub(in crate::kafka) async fn fetch(call: &Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    // A topic may have been deleted and made again, and positions go by its id.
    let mut view = View::fresh(call, Permission::Describe).await;
    let is_stable = request.require_stable && !call.backend.runtime.sabotaged(Sabotage::IgnorePendingPositions);
    if call.version < 8 {
        let wanted = request.topics.as_deref();
        let found = fetch_group(call, &mut view, &request.group, wanted, is_stable).await;
        let (topics, error) = answer(found, wanted, call.version, request.require_stable);
        return OffsetFetchResponse { topics, error, ..Default::default() };
    }
    let mut groups = Vec::new();
    let mut bytes = 0;
    for WantedGroup { group, topics: wanted, .. } in request.groups {
        let found = match bytes {
            ..RESPONSE_BYTES => fetch_group(call, &mut view, &group, wanted.as_deref(), is_stable).await,
            _ => Err(Code::CoordinatorLoadInProgress),
        };
        let partitions = found.iter().flatten().flat_map(|topic| &topic.partitions);
        bytes += partitions.map(|row| ROW_BYTES + row.metadata.len()).sum::<usize>();
        let (topics, error) = answer(found, wanted.as_deref(), call.version, request.require_stable);
        groups.push(FetchedGroup { group, topics, error });
    }
    OffsetFetchResponse { groups, ..Default::default() }
}

/// A group's rows, and its own code.
fn answer(
    found: Result<Vec<FetchedTopic>, Code>,
    wanted: Option<&[WantedTopic]>,
    version: i16,
    is_stable: bool,
) -> (Vec<FetchedTopic>, Code) {
    let (for_group, for_rows) = match found {
        Ok(topics) => return (topics, Code::None),
        // `NotCoordinator` sends a client to another node, but librdkafka never asks again after that alone, and its
        // partitions stall. It speaks version 7 or later, and does ask again after either of these other two codes.
        Err(code @ Code::NotCoordinator) if is_stable => (code, Code::UnstableOffsetCommit),
        Err(code @ Code::NotCoordinator) if version >= 7 => (Code::CoordinatorLoadInProgress, code),
        Err(code) => (code, code),
    };
    let failed = |index| Some(FetchedPartition { index, error: for_rows, ..Default::default() });
    (wanted.into_iter().flatten().map(|topic| rows(topic, failed)).collect(), for_group)
}

async fn fetch_group(
    call: &Call,
    view: &mut View,
    group: &str,
    wanted: Option<&[WantedTopic]>,
    is_stable: bool,
) -> Result<Vec<FetchedTopic>, Code> {
    call.group(Permission::Describe, group).await.map_err(|error| Codes::MEMBER.of_error(&error))?;
    let Some(wanted) = wanted else { return fetch_all(call, view, group, is_stable).await };
    let mut ids = Vec::new();
    let mut ranges = Vec::new();
    let mut all = false;
    for topic in wanted {
        let found = view.topic(name_of(call.version, &topic.name, topic.id)).await;
        let id = match found.map_err(|refusal| Codes::MEMBER.unresolved(&refusal)) {
            Ok(found) => {
                all |= found.lineage.is_some();
                Ok(found.id.0)
            }
            // A name that is no topic's merely has no positions.
            Err(Code::UnknownTopicOrPartition) => Err(Code::None),
            Err(code @ (Code::UnknownTopicId | Code::TopicAuthorizationFailed)) => Err(code),
            Err(code) => return Err(code),
        };
        let numbers = topic.partitions.iter().filter_map(|&index| u32::try_from(index).ok());
        ranges.extend(numbers.filter_map(|range| Some(ClassicRange { topic: id.ok()?, range })));
        ids.push(id);
    }
    let asked = BTreeSet::from_iter(ranges.iter().map(|it| (it.topic, it.range)));
    let (stored, pending) =
        positions(call, ClassicPositionsRequest { group: group.to_owned(), all, ranges }, is_stable).await?;
    let mut found = Vec::new();
    for of_topic in stored.chunk_by(|a, b| a.topic == b.topic) {
        let is_asked = |range| asked.contains(&(of_topic[0].topic, range));
        found.extend(by_partition(call, &view.metadata, of_topic, is_asked).await?);
    }
    let found = BTreeMap::from_iter(found.iter().map(|it| ((it.topic, it.range as i32), it)));

    let mut given = BTreeSet::new();
    let topics = wanted.iter().zip(ids).map(|(topic, id)| {
        let error = id.err().unwrap_or_default();
        rows(topic, |index| match id.ok().and_then(|id| found.get_key_value(&(id, index))) {
            _ if id.is_ok_and(|id| pending.has(&view.metadata, id, index as u32)) => Some(unstable(index)),
            // Once only, or naming a partition over and over would multiply its metadata.
            Some((key, position)) => given.insert(key).then(|| row(position)),
            None => Some(FetchedPartition { index, error, ..Default::default() }),
        })
    });
    Ok(topics.collect())
}

async fn fetch_all(call: &Call, view: &mut View, group: &str, is_stable: bool) -> Result<Vec<FetchedTopic>, Code> {
    let request = ClassicPositionsRequest { group: group.to_owned(), all: true, ranges: Vec::new() };
    let mut topics = Vec::new();
    let (stored, pending) = positions(call, request, is_stable).await?;
    for positions in stored.chunk_by(|a, b| a.topic == b.topic) {
        let Some(topic) = view.metadata.topic_by_id(TopicId(positions[0].topic)) else {
            // It has been deleted, unless this node's metadata is old.
            view.refresh().await.map_err(|_| Codes::MEMBER.unreachable)?;
            continue;
        };
        if !call.who.sees_topic(&topic.name) {
            continue;
        }
        let found = by_partition(call, &view.metadata, positions, |_| true).await?;
        let is_pending = |it: &ClassicPosition| pending.has(&view.metadata, it.topic, it.range);
        let partitions =
            found.iter().map(|it| if is_pending(it) { unstable(it.range as i32) } else { row(it) }).collect();
        topics.push(FetchedTopic { name: topic.name.clone(), id: view.id_of(topic.id), partitions });
    }
    Ok(topics)
}

/// A group's positions in one topic, with those in an elastic one put as Kafka's clients see them. One that
/// has to be worked out is left out unless it `is_asked` for.
async fn by_partition(
    call: &Call,
    metadata: &Metadata,
    positions: &[ClassicPosition],
    is_asked: impl Fn(u32) -> bool,
) -> Result<Vec<ClassicPosition>, Code> {
    let topic = metadata.topic_by_id(TopicId(positions[0].topic)).filter(|topic| topic.lineage.is_some());
    let Some(topic) = topic else { return Ok(positions.to_vec()) };
    let stored = |number| positions.binary_search_by_key(&number, |it| it.range).ok().map(|at| &positions[at]);
    let offset_of = |position: &ClassicPosition| position.offset?.try_into().ok().map(Offset);
    let own = |partition| stored(position_number(topic, partition));
    let others = (0..topic.partition_count()).filter(|&partition| is_asked(partition) && own(partition).is_none());
    let in_range = |range| offset_of(stored(range)?);
    let backend = &call.backend;
    let inherited = inherited_positions(&backend.reads, &backend.cluster.metadata(), topic, others, in_range).await;
    let inherited = inherited.map_err(|_| Code::CoordinatorLoadInProgress)?;

    let position = |partition| {
        let none = ClassicPosition { topic: topic.id.0, ..Default::default() };
        let (position, offset) = match own(partition) {
            Some(own) => (own.clone(), offset_of(own)),
            None => (none, Some(inherited.get(partition)?)),
        };
        let log = metadata.partition_log(topic.id, partition)?;
        let offset = offset.map(|offset| log.past_last_gap(offset).0 as i64).or(position.offset);
        Some(ClassicPosition { range: partition, offset, ..position })
    };
    Ok((0..topic.partition_count()).filter_map(position).collect())
}

/// The stored positions, and those that a fetch must wait for if it `is_stable` (T6).
async fn positions(
    call: &Call,
    request: ClassicPositionsRequest,
    is_stable: bool,
) -> Result<(Vec<ClassicPosition>, Pending), Code> {
    let reply = match call.backend.delivery.classic_positions(request).await {
        Err(error) if is_absent(&error) => ClassicPositionsReply::default(),
        found => found.map_err(|error| Codes::MEMBER.of_error(&error))?,
    };
    let pending = reply.pending.into_iter().filter(|_| is_stable).map(|it| (it.topic, it.range));
    Ok((reply.positions, Pending(pending.collect())))
}

/// Topics' ids, and the numbers that pending positions are kept under.
struct Pending(BTreeSet<(u64, u32)>);

impl Pending {
    fn has(&self, metadata: &Metadata, topic: u64, partition: u32) -> bool {
        let topic = metadata.topic_by_id(TopicId(topic)).filter(|topic| partition < topic.partition_count());
        topic.is_some_and(|topic| self.0.contains(&(topic.id.0, position_number(topic, partition))))
    }
}

fn unstable(index: i32) -> FetchedPartition {
    FetchedPartition { index, error: Code::UnstableOffsetCommit, ..Default::default() }
}

fn rows(topic: &WantedTopic, row: impl FnMut(i32) -> Option<FetchedPartition>) -> FetchedTopic {
    let partitions = topic.partitions.iter().copied().filter_map(row).collect();
    FetchedTopic { name: topic.name.clone(), id: topic.id, partitions }
}

fn row(position: &ClassicPosition) -> FetchedPartition {
    FetchedPartition {
        index: position.range as i32,
        offset: position.offset.unwrap_or(-1),
        leader_epoch: position.leader_epoch.filter(|&epoch| epoch != COPIED_EPOCH).unwrap_or(-1),
        metadata: position.metadata.clone().unwrap_or_default(),
        error: Code::None,
    }
}
