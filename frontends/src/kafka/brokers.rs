//! The nodes, as Kafka's clients see them, and DescribeCluster.

use std::collections::BTreeMap;

use rangelog_cluster::{Cluster, Member, Metadata};
use rangelog_peer::NodeId;
use rangelog_protocol::{access::Permission, address::HostPort};

use super::{
    Call,
    code::{Code, Refusal},
    names::View,
    operations,
    wire::messages,
};

const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;

/// Where a client reaches one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub id: i32,
    pub host: String,
    pub port: i32,
    pub rack: Option<String>,
    /// It is about to stop, so it should lead nothing. It stays listed: librdkafka would cut its requests short.
    pub is_stopping: bool,
}

impl Endpoint {
    fn of(member: &Member, listener: &str) -> Option<Self> {
        let address = HostPort::parse(member.kafka_addresses.get(listener)?)?;
        Some(Self {
            id: member.label.0 as i32,
            host: address.host.to_owned(),
            port: address.port.into(),
            rack: member.rack.clone(),
            is_stopping: member.draining,
        })
    }
}

/// The nodes that a client can be sent to: those that are alive, and have the listener that it came in by.
pub(super) struct Endpoints {
    me: NodeId,
    nodes: BTreeMap<NodeId, Endpoint>,
}

impl Endpoints {
    pub fn new(call: &Call, metadata: &Metadata) -> Self {
        let me = call.backend.cluster.me();
        let live = metadata.members().filter(|member| member.alive || member.id == me);
        Self { me, nodes: live.filter_map(|it| Some((it.id, Endpoint::of(it, &call.listener)?))).collect() }
    }

    /// `node` if the client can reach it, and otherwise this one, which forwards. `None` until this node has joined.
    pub fn or_this_node(&self, node: Option<NodeId>) -> Option<&Endpoint> {
        node.and_then(|node| self.nodes.get(&node)).or_else(|| self.nodes.get(&self.me))
    }

    /// Whether this node lists what `coordinator` has. Clients ask every node that they can reach, and the first of those
    /// speaks for the others.
    pub fn is_listed_here(&self, coordinator: Option<NodeId>) -> bool {
        let id_of = |node| self.get(node).map(|endpoint| endpoint.id);
        let first = self.nodes.values().map(|endpoint| endpoint.id).min();
        coordinator.and_then(id_of).or(first) == id_of(self.me)
    }

    pub fn controller(&self, cluster: &Cluster) -> i32 {
        self.or_this_node(cluster.leader()).map_or(-1, |endpoint| endpoint.id)
    }

    pub fn get(&self, node: NodeId) -> Option<&Endpoint> {
        self.nodes.get(&node)
    }

    /// The first of `nodes` that the client can reach and that is not stopping, or failing that, that it can reach.
    pub fn first_of(&self, nodes: &[NodeId]) -> Option<NodeId> {
        let reachable = nodes.iter().filter_map(|&node| Some((node, self.get(node)?)));
        reachable.min_by_key(|(_, endpoint)| endpoint.is_stopping).map(|(node, _)| node)
    }

    /// The members that are down, each at the address of one that is not.
    ///
    /// librdkafka keeps sending a transaction's positions to the broker that it first took for the group's coordinator, and
    /// hangs for good if that leaves the list. If only its address changes, it goes on at once, since any node forwards.
    pub fn stand_ins(&self, metadata: &Metadata) -> Vec<Endpoint> {
        let Some(live) = self.nodes.values().min_by_key(|it| (it.is_stopping, it.id)) else { return Vec::new() };
        let down = metadata.members().filter(|member| !member.alive && member.id != self.me);
        down.map(|member| Endpoint { id: member.label.0 as i32, ..live.clone() }).collect()
    }

    /// Every endpoint, by id.
    pub fn all(&self) -> Vec<Endpoint> {
        let mut all: Vec<_> = self.nodes.values().cloned().collect();
        all.sort_by_key(|endpoint| endpoint.id);
        all
    }
}

messages! { Decode:
    struct DescribeClusterRequest {
        with_operations: bool,
        endpoint_type: i8 [1..] = BROKER_ENDPOINTS,
        with_fenced: bool [2..],
    }
}

messages! { Encode:
    struct DescribeClusterResponse {
        throttle_ms: i32,
        refusal: Refusal,
        endpoint_type: i8 [1..] = BROKER_ENDPOINTS,
        cluster_id: String,
        controller: i32 = -1,
        brokers: Vec<DescribedBroker>,
        operations: i32 = operations::OMITTED,
    }
    struct DescribedBroker { id: i32, host: String, port: i32, rack: Option<String>, is_fenced: bool [2..] }
}

pub(super) async fn describe_cluster(call: &Call, request: DescribeClusterRequest) -> DescribeClusterResponse {
    if request.endpoint_type != BROKER_ENDPOINTS {
        let code = match request.endpoint_type {
            CONTROLLER_ENDPOINTS => Code::MismatchedEndpointType,
            _ => Code::UnsupportedEndpointType,
        };
        let refusal = code.because("there are no separate controllers; connect as to brokers");
        return DescribeClusterResponse { refusal, ..Default::default() };
    }
    let metadata = View::fresh(call, Permission::Describe).await.metadata;
    let endpoints = Endpoints::new(call, &metadata);
    let describe = |member: &Member| {
        let Endpoint { id, host, port, rack, .. } = Endpoint::of(member, &call.listener)?;
        let is_fenced = endpoints.get(member.id).is_none();
        (request.with_fenced || !is_fenced).then_some(DescribedBroker { id, host, port, rack, is_fenced })
    };
    let mut brokers: Vec<_> = metadata.members().filter_map(describe).collect();
    brokers.sort_by_key(|broker| broker.id);
    DescribeClusterResponse {
        cluster_id: metadata.cluster_id().map(|id| id.to_string()).unwrap_or_default(),
        controller: endpoints.controller(&call.backend.cluster),
        brokers,
        operations: operations::on_cluster(&call.who, request.with_operations),
        ..Default::default()
    }
}
