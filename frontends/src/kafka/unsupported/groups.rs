//! Streams groups, and the requests by which Kafka's brokers keep a share group's state among themselves.
//!
//! A way into a streams group is refused as by a Kafka that has them turned off. To a question, there is no such group.

use super::{NoRows, Refused};
use crate::kafka::{
    Call,
    code::Code,
    operations,
    wire::{Uuid, messages},
};

const NO_STREAMS_GROUPS: &str = "the streams group protocol is not supported; set group.protocol=classic";
const REFUSED: Code = Code::UnsupportedVersion;
const NULL_STRUCT: i8 = -1;

messages! { Encode:
    struct StreamsHeartbeatResponse {
        throttle_ms: i32,
        error: Code = REFUSED,
        message: String = NO_STREAMS_GROUPS.to_owned(),
        member: String,
        epoch: i32,
        heartbeat_interval_ms: i32,
        short_recovery_lag: i32 [..=0],
        task_offset_interval_ms: i32,
        recovery_lag: i64 [1..],
        statuses: NoRows,
        active_tasks: Option<NoRows>,
        standby_tasks: Option<NoRows>,
        warmup_tasks: Option<NoRows>,
        wants_topology: bool [1..],
        endpoints_epoch: i32,
        endpoints: Option<NoRows>,
    }

    struct DescribeStreamsResponse { throttle_ms: i32, groups: Vec<AbsentStreamsGroup> }
    struct AbsentStreamsGroup {
        error: Code = Code::GroupIdNotFound,
        message: Option<String>,
        group: String,
        state: String,
        epoch: i32,
        assignment_epoch: i32,
        topology: i8 = NULL_STRUCT,
        members: NoRows,
        operations: i32 = operations::OMITTED,
        description: i8 [1..] = NULL_STRUCT,
        description_status: i8 [1..],
        assignor: Option<String> [1..],
    }
}

pub(in crate::kafka) async fn update_topology(_: &Call, _: ()) -> Refused {
    Refused { message: NO_STREAMS_GROUPS.to_owned(), ..Default::default() }
}

pub(in crate::kafka) async fn describe_streams(_: &Call, groups: Vec<String>) -> DescribeStreamsResponse {
    let groups = groups.into_iter().map(|group| AbsentStreamsGroup { group, ..Default::default() });
    DescribeStreamsResponse { throttle_ms: 0, groups: groups.collect() }
}

/// Kafka's brokers keep a share group's state with five requests that differ only in the fields of a partition.
macro_rules! share_state_requests {
    ($($module:ident { $($asked:tt)* } => { $($answered:tt)* })*) => {$(
        pub(in crate::kafka) mod $module {
            use super::*;

            messages! { Decode:
                struct Request { _group: String, topics: Vec<Topic> }
                struct Topic { id: Uuid, partitions: Vec<Partition> }
                struct Partition { index: i32, $($asked)* }
            }

            messages! { Encode:
                struct Response { topics: Vec<RefusedTopic> }
                struct RefusedTopic { id: Uuid, partitions: Vec<Row> }
                struct Row { index: i32, error: Code = REFUSED, message: Option<String>, $($answered)* }
            }

            pub(in crate::kafka) async fn refuse(_: &Call, request: Request) -> Response {
                let row = |partition: Partition| Row { index: partition.index, ..Default::default() };
                let refuse = |Topic { id, partitions }| RefusedTopic {
                    id,
                    partitions: partitions.into_iter().map(row).collect(),
                };
                Response { topics: request.topics.into_iter().map(refuse).collect() }
            }
        }
    )*};
}

messages! { Decode:
    struct StateBatch { _first: i64, _last: i64, _state: i8, _deliveries: i16 }
}

share_state_requests! {
    initialize_state { _epoch: i32, _start: i64 } => {}
    read_state { _leader_epoch: i32 } => { epoch: i32, start: i64, batches: NoRows }
    write_state { _epoch: i32, _leader_epoch: i32, _start: i64, _completed: i32 [1..], _batches: Vec<StateBatch> } => {}
    delete_state {} => {}
    summarize_state { _leader_epoch: i32 } => { epoch: i32, leader_epoch: i32, start: i64, completed: i32 [1..] }
}
