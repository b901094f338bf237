//! Delivery: following a topic, sharing its records among consumers, and resuming where they stopped.
//!
//! A group lives in one range of an internal topic, and that range's primary is its coordinator. So a group's state is
//! batched, replicated, fenced and failed over like any record. `coordinator` keeps that state, as one `table` per
//! group, and `forward` takes a request to the coordinator from any node. The `native`, `consumers` and `queue` kinds of
//! group build on the two, and the coordinator knows them only through the `registry`.
//!
//! A `transaction`'s coordinator is the same code on a second internal topic. The positions that it sends to a group are
//! `pending` there until it ends.

mod admin;
mod assignment;
mod consumers;
mod coordinator;
mod forward;
mod kinds;
mod native;
mod partitions;
mod pending;
mod queue;
mod registry;
mod removals;
mod subscription;
mod table;
mod transaction;

use std::{sync::Arc, time::Duration};

pub use admin::{
    COPIED_EPOCH, GroupDescription, GroupRange, GroupSummary, Lag, LagHistory, MAX_METADATA_LEN, MAX_RANKED_GROUPS,
    Ranking, Reset, ResetRange, ResetTo, StoredPosition,
};
pub use assignment::{AWAY_EPOCH, JOINING_EPOCH, LEAVING_EPOCH};
pub use consumers::{Assignor, whole_match};
pub use coordinator::MemberInfo;
pub use forward::check_group_name;
pub use kinds::GroupKind;
pub use partitions::{inherited_positions, position_number};
pub use queue::{LETTER_HEADERS, ShareOffset, queue_of};
use rangelog_broker::{Broker, ReadPath, Topics, WritePath};
use rangelog_cluster::{Cluster, InternalTopic};
use rangelog_peer::Peers;
use rangelog_runtime::Runtime;
pub use subscription::{Command, Credit, Event, HeldOffset, Joining, Pushed, Subscribe, Subscription, Target, Window};
use tokio::sync::watch;
pub use transaction::{Instance, Producing};

use crate::{coordinator::Coordinator, queue::QueueIo, registry::Registry};

/// One node's part in delivery: a frontend for every group, and the coordinator of some. Clones share it.
#[derive(Clone)]
pub struct Delivery(Arc<Inner>);

struct Inner {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    topics: Topics,
    reads: Arc<ReadPath>,
    writes: Arc<WritePath>,
    coordinator: Arc<Coordinator>,
    transactions: Arc<Coordinator>,
    timestamps: admin::Timestamps,
    noted_lags: admin::NotedLags,
    /// Changes every second while this node has been out of touch with its cluster for longer than an election takes.
    cut_off: watch::Sender<()>,
}

impl Delivery {
    /// Starts to answer other nodes' calls, and to coordinate the groups of the ranges that this node leads.
    pub fn start(runtime: &Runtime, peers: &Peers, cluster: &Cluster, broker: Broker) -> Self {
        let queue_io = Arc::new(QueueIo {
            runtime: runtime.clone(),
            cluster: cluster.clone(),
            broker: broker.clone(),
            prefetched_bytes: Default::default(),
        });
        let delivery = Self(Arc::new_cyclic(|delivery| Inner {
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            coordinator: Coordinator::new(
                runtime,
                cluster,
                &broker,
                InternalTopic::Groups,
                Arc::new(Registry { queue_io }),
            ),
            transactions: Coordinator::new(
                runtime,
                cluster,
                &broker,
                InternalTopic::Transactions,
                Arc::new(transaction::Registry(delivery.clone())),
            ),
            writes: broker.writes,
            topics: broker.topics,
            reads: broker.reads,
            timestamps: Default::default(),
            noted_lags: Default::default(),
            cut_off: watch::Sender::default(),
        }));
        admin::serve(&delivery);
        consumers::serve(&delivery);
        native::serve(&delivery);
        queue::serve(&delivery);
        delivery.handle(pending::settle);
        transaction::serve(&delivery);
        runtime.spawn("group coordination", delivery.0.coordinator.clone().follow_metadata());
        runtime.spawn("subscribers' lookout", delivery.clone().watch_readiness());
        delivery
    }
}

fn millis(count: u32) -> Duration {
    Duration::from_millis(count.into())
}
