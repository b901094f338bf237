//! OffsetForLeaderEpoch, by which a consumer asks whether the records before its position are still the same.
//!
//! They always are, since readers see only what cannot be lost. So every epoch ends where the partition does now. Our
//! own epochs are all -1, but a position that was copied from Kafka has one of Kafka's. A client that is told that its
//! epoch is unknown resets its position, so the answer repeats the epoch that was asked for.

use futures::{StreamExt, stream};
use rangelog_protocol::access::Permission;

use super::{
    Call,
    code::{Code, Refusal},
    names::{Name, Partition, View},
    offsets::{ENDS_AT_ONCE, LATEST, look_up},
    wire::messages,
};
use crate::Backend;

messages! { Decode:
    struct EpochsRequest { _replica_id: i32 [3..], topics: Vec<AskedTopic> }
    struct AskedTopic { name: String, partitions: Vec<AskedEpoch> }
    struct AskedEpoch { index: i32, _current_epoch: i32, epoch: i32 }
}

messages! { Encode:
    struct EpochsResponse { throttle_ms: i32, topics: Vec<TopicEnds> }
    struct TopicEnds { name: String, partitions: Vec<EpochEnd> }
    struct EpochEnd { error: Code, index: i32, epoch: i32 = -1, end: i64 = -1 }
}

pub(super) async fn find_ends(call: &Call, request: EpochsRequest) -> EpochsResponse {
    let mut view = View::new(call, Permission::Describe);
    let mut topics = Vec::new();
    for AskedTopic { name, partitions } in request.topics {
        let mut topic = view.topic(Name::Text(&name)).await;
        let mut questions = Vec::new();
        for asked in partitions {
            questions.push((view.partition(&mut topic, asked.index).await, asked));
        }
        let ends = stream::iter(questions).map(|(partition, asked)| end_of(&call.backend, partition, asked));
        topics.push(TopicEnds { name, partitions: ends.buffered(ENDS_AT_ONCE).collect().await });
    }
    EpochsResponse { throttle_ms: 0, topics }
}

async fn end_of(backend: &Backend, partition: Result<Partition, Refusal>, asked: AskedEpoch) -> EpochEnd {
    let row = EpochEnd { index: asked.index, ..Default::default() };
    match async { look_up(backend, &partition?, LATEST).await }.await {
        Ok(Some((end, _))) if asked.epoch >= 0 => EpochEnd { epoch: asked.epoch, end, ..row },
        Ok(_) => row,
        Err(refusal) => EpochEnd { error: refusal.for_client(false).code, ..row },
    }
}
