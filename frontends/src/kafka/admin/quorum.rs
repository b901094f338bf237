//! DescribeQuorum. Kafka's metadata partition stands for the control plane's Raft log, and an offset for an index in it.

use rangelog_access::Need;
use rangelog_cluster::{Member, Metadata};
use rangelog_peer::{
    NodeId,
    messages::control::{LogProgress, QuorumReply},
};
use rangelog_protocol::{access::Permission, address::HostPort};

use crate::kafka::{
    Call,
    code::{Code, Refusal},
    wire::{Uuid, messages},
};

const METADATA_TOPIC: &str = "__cluster_metadata";
const LISTENER: &str = "PEER";

messages! { Decode:
    struct DescribeQuorumRequest { topics: Vec<AskedTopic> }
    struct AskedTopic { name: String, partitions: Vec<AskedPartition> }
    struct AskedPartition { index: i32 }
}

messages! { Encode:
    struct DescribeQuorumResponse {
        error: Code,
        message: Option<String> [2..],
        topics: Vec<TopicQuorums>,
        nodes: Vec<Node> [2..],
    }
    struct TopicQuorums { name: String, partitions: Vec<Quorum> }
    struct Quorum {
        index: i32,
        error: Code,
        message: Option<String> [2..],
        leader: i32,
        leader_epoch: i32,
        high_watermark: i64,
        voters: Vec<Replica>,
        observers: Vec<Replica>,
    }
    struct Replica { id: i32, directory: Uuid [2..], end: i64, fetched_at_ms: i64 [1..], caught_up_at_ms: i64 [1..] }
    struct Node { id: i32, listeners: Vec<Listener> }
    struct Listener { name: String, host: String, port: u16 }
}

pub(in crate::kafka) async fn describe(call: &Call, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let refused = |Refusal { code, message }| DescribeQuorumResponse { error: code, message, ..Default::default() };
    answer(call, request).await.unwrap_or_else(refused)
}

async fn answer(call: &Call, request: DescribeQuorumRequest) -> Result<DescribeQuorumResponse, Refusal> {
    call.who.check(Need::Cluster(Permission::Describe)).await.map_err(Refusal::on_cluster)?;
    let is_the_log = |topic: &AskedTopic| {
        topic.name == METADATA_TOPIC && matches!(topic.partitions[..], [AskedPartition { index: 0 }])
    };
    if !matches!(&request.topics[..], [topic] if is_the_log(topic)) {
        let unknown =
            |it: AskedPartition| Quorum { index: it.index, error: Code::UnknownTopicOrPartition, ..Default::default() };
        let refuse = |it: AskedTopic| TopicQuorums {
            name: it.name,
            partitions: it.partitions.into_iter().map(unknown).collect(),
        };
        let topics = request.topics.into_iter().map(refuse).collect();
        return Ok(DescribeQuorumResponse { topics, ..Default::default() });
    }
    let cluster = &call.backend.cluster;
    let reply = cluster.quorum().await.map_err(Refusal::on_cluster)?;
    let metadata = cluster.metadata();
    let voters = reply.nodes.iter().filter(|it| it.is_voter).filter_map(|it| metadata.member(NodeId(it.node)));
    let mut nodes = Vec::from_iter(voters.map(node));
    nodes.sort_by_key(|node| node.id);
    let partitions = vec![quorum(&metadata, &reply, call.backend.runtime.now_ms())];
    let topics = vec![TopicQuorums { name: METADATA_TOPIC.to_owned(), partitions }];
    Ok(DescribeQuorumResponse { topics, nodes, ..Default::default() })
}

fn quorum(metadata: &Metadata, reply: &QuorumReply, now_ms: i64) -> Quorum {
    let id = |node| metadata.label_of(NodeId(node)).map_or(-1, |label| label.0 as i32);
    let replica = |progress: &LogProgress| {
        let fetched_at_ms = progress.silent_ms.map_or(-1, |silent_ms| now_ms.saturating_sub_unsigned(silent_ms));
        Replica {
            id: id(progress.node),
            // A node's identity is made with its data directory, as Kafka's directory id is.
            directory: Uuid(progress.node.into()),
            end: progress.end as i64,
            fetched_at_ms,
            caught_up_at_ms: if progress.end >= reply.committed_end { fetched_at_ms } else { -1 },
        }
    };
    let mut nodes = Vec::from_iter(&reply.nodes);
    nodes.sort_by_key(|progress| id(progress.node));
    let replicas = |are_voters| nodes.iter().filter(|it| it.is_voter == are_voters).map(|it| replica(it)).collect();
    Quorum {
        leader: id(reply.leader),
        leader_epoch: reply.term.try_into().unwrap_or(i32::MAX),
        high_watermark: reply.committed_end as i64,
        voters: replicas(true),
        observers: replicas(false),
        ..Default::default()
    }
}

fn node(member: &Member) -> Node {
    let listener = |HostPort { host, port }| Listener { name: LISTENER.to_owned(), host: host.to_owned(), port };
    Node { id: member.label.0 as i32, listeners: Vec::from_iter(HostPort::parse(&member.peer_address).map(listener)) }
}
