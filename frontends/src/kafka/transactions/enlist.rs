//! AddPartitionsToTxn and AddOffsetsToTxn, by which older clients say beforehand what a transaction will write to.

use rangelog_access::Need;
use rangelog_delivery::{Instance, Producing};
use rangelog_protocol::access::Permission;

use super::Codes;
use crate::kafka::{
    Call,
    code::Code,
    names::{Name, View},
    wire::messages,
};

messages! { Decode:
    struct AddPartitionsRequest {
        /// Only Kafka's brokers send this form.
        batched: Vec<Addition> [4..],
        id: String [..=3],
        producer: i64 [..=3],
        epoch: i16 [..=3],
        topics: Vec<NamedTopic> [..=3],
    }
    struct Addition { id: String, producer: i64, epoch: i16, verifies_only: bool, topics: Vec<NamedTopic> }
    struct NamedTopic { name: String, partitions: Vec<i32> }

    struct AddOffsetsRequest { id: String, producer: i64, epoch: i16, group: String }
}

messages! { Encode:
    struct AddPartitionsResponse {
        throttle_ms: i32,
        error: Code [4..],
        batched: Vec<AdditionResult> [4..],
        topics: Vec<TopicResult> [..=3],
    }
    struct AdditionResult { id: String, topics: Vec<TopicResult> }
    struct TopicResult { name: String, partitions: Vec<PartitionResult> }
    struct PartitionResult { index: i32, error: Code }

    struct AddOffsetsResponse { throttle_ms: i32, error: Code }
}

/// The rows of a response, with the codes in the order of the request's partitions.
pub(super) fn results(topics: Vec<NamedTopic>, mut codes: impl Iterator<Item = Code>) -> Vec<TopicResult> {
    let result = |NamedTopic { name, partitions }| {
        let partitions = partitions.into_iter().zip(&mut codes).map(|(index, error)| PartitionResult { index, error });
        TopicResult { name, partitions: partitions.collect() }
    };
    topics.into_iter().map(result).collect()
}

pub(in crate::kafka) async fn add_partitions(call: &mut Call, request: AddPartitionsRequest) -> AddPartitionsResponse {
    let AddPartitionsRequest { batched, id, producer, epoch, topics } = request;
    if call.version < 4 {
        let topics = add(call, Addition { id, producer, epoch, verifies_only: false, topics }).await;
        return AddPartitionsResponse { topics, ..Default::default() };
    }
    if call.who.check(Need::Cluster(Permission::ClusterAction)).await.is_err() {
        return AddPartitionsResponse { error: Code::ClusterAuthorizationFailed, ..Default::default() };
    }
    let mut response = AddPartitionsResponse::default();
    for addition in batched {
        response.batched.push(AdditionResult { id: addition.id.clone(), topics: add(call, addition).await });
    }
    response
}

/// Adds all of the partitions, or none.
async fn add(call: &mut Call, Addition { id, producer, epoch, verifies_only, topics }: Addition) -> Vec<TopicResult> {
    let codes = Codes::of_coordinator(call.version >= 2);
    let mut view = View::new(call, Permission::Write);
    let mut found = Vec::new();
    for NamedTopic { name, partitions } in &topics {
        let mut topic = view.topic(Name::Text(name)).await;
        for &index in partitions {
            found.push(view.partition(&mut topic, index).await.map_err(|refusal| match refusal.code {
                code @ (Code::UnknownTopicOrPartition | Code::TopicAuthorizationFailed) => code,
                _ => codes.unreachable,
            }));
        }
    }
    let enlisted = match call.transaction(Permission::Write, &id).await {
        Ok(_) if found.iter().any(Result::is_err) => {
            return results(topics, found.into_iter().map(|it| it.err().unwrap_or(Code::OperationNotAttempted)));
        }
        Ok(delivery) => {
            let by = Producing { id: &id, instance: Instance { producer, epoch }, may_add: !verifies_only };
            let partitions = Vec::from_iter(found.iter().flatten().map(|it| (&*it.topic, it.number)));
            delivery.enlist_partitions(by, &partitions).await
        }
        Err(refusal) => Err(refusal),
    };
    let noted = enlisted.map(|transaction| call.transactions.note(producer, transaction.number));
    results(topics, std::iter::repeat(noted.map_or_else(|error| codes.code(&error), |()| Code::None)))
}

pub(in crate::kafka) async fn add_offsets(call: &mut Call, request: AddOffsetsRequest) -> AddOffsetsResponse {
    AddOffsetsResponse { throttle_ms: 0, error: add_group(call, request).await.err().unwrap_or_default() }
}

async fn add_group(
    call: &mut Call,
    AddOffsetsRequest { id, producer, epoch, group }: AddOffsetsRequest,
) -> Result<(), Code> {
    let codes = Codes::of_coordinator(call.version >= 2);
    let delivery = call.transaction(Permission::Write, &id).await.map_err(|error| codes.code(&error))?;
    call.who.check(Need::Group(Permission::Read, &group)).await.map_err(|_| Code::GroupAuthorizationFailed)?;
    let by = Producing { id: &id, instance: Instance { producer, epoch }, may_add: true };
    let enlisted = delivery.enlist_group(by, &group).await.map_err(|error| codes.code(&error))?;
    call.transactions.note(producer, enlisted.transaction.unwrap_or_default().number);
    Ok(())
}
