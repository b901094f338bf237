//! The write path of a frontend: admit a batch, send it to the range's primary, and see it through.
//!
//! Every client's batch goes through [`Session::append`]. Promises: a session's batches for one log are stored in the
//! order in which they were given; a batch is sent again only where that cannot store it twice; and an error other than
//! `OutcomeUnknown` means that it was not stored.

mod appends;
mod by_key;
mod forwarded;
mod local;
mod meter;
mod recall;
mod restore;
mod resumption;
mod send_queue;
mod session;
mod submission;
mod succession;
mod trace;
mod traffic;
mod transactions;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rangelog_cluster::Cluster;
use rangelog_peer::Peers;
use rangelog_protocol::{
    Offset, Result,
    batch::{Batch, BatchRules, Rejection},
};
use rangelog_replication::Primary;
use rangelog_runtime::Runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::{appends::Appends, by_key::Placed, session::Session};
use self::{meter::Meters, recall::Recall, traffic::Traffic};
use crate::{decoder::Decoder, horizon::Horizons, probe::Prober};

/// The most bytes of unanswered batches, over all of a node's clients. Past this, they are made to wait.
const NODE_BYTES: usize = 64 << 20;
/// What a batch is charged beyond its size, which also bounds how many there can be.
const BATCH_OVERHEAD: usize = 2048;
const INFLATIONS_AT_ONCE: usize = 4;
/// How long a batch waits for its range to have a working primary. It outlasts any one failover.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a client sent a batch to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// An elastic topic, whose keys choose the ranges. Sequence numbers count requests, and may have gaps.
    Topic,
    /// One range's part of a request to a partitioned topic. Sequence numbers count requests here too.
    Part(u32),
    /// A range. In an elastic topic it need not be active any more, and its span has the batch's keys.
    Range {
        /// Its number.
        number: u32,
        /// What stands for the hash of a record without a key, in an elastic topic.
        keyless: u32,
    },
    /// A partition, as Kafka's clients know it, whatever the batch's keys.
    Partition(u32),
}

impl Addressee {
    /// The number of the range or the partition, if one is addressed.
    fn number(self) -> Option<u32> {
        match self {
            Self::Topic => None,
            Self::Part(number) | Self::Range { number, .. } | Self::Partition(number) => Some(number),
        }
    }
}

/// A batch that is stored.
#[derive(Clone, Debug)]
pub struct Appended {
    /// Where its records are.
    pub placement: Placement,
    /// It had been stored before, and was not stored again.
    pub duplicate: bool,
    /// The timestamp that its records were given, if the topic gives them one and the batch is no duplicate.
    pub stamp: Option<i64>,
}

/// Where a batch's records are.
#[derive(Clone, Debug)]
pub enum Placement {
    /// In the range or the partition that it was sent to, from this offset on.
    At(Offset),
    /// Wherever their keys belong.
    ByKey(Placed),
}

impl Appended {
    /// The offset of the first record, unless the batch was placed by key.
    pub fn offset(&self) -> Option<Offset> {
        if let Placement::At(offset) = self.placement { Some(offset) } else { None }
    }
}

/// Appends to any log, wherever its primary is.
pub struct WritePath {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
    primary: Primary,
    horizons: Arc<Horizons>,
    recall: Recall,
    traffic: Arc<Traffic>,
    room: Arc<Semaphore>,
    decoder: Decoder,
    meters: Meters,
}

impl WritePath {
    /// Also starts to take the batches that other frontends forward to `primary`.
    pub(crate) fn start(
        runtime: &Runtime,
        peers: &Peers,
        cluster: &Cluster,
        primary: Primary,
        prober: Arc<Prober>,
    ) -> Arc<Self> {
        forwarded::accept(peers, &primary);
        Arc::new(Self {
            runtime: runtime.clone(),
            peers: peers.clone(),
            cluster: cluster.clone(),
            horizons: prober.horizons.clone(),
            recall: Recall::new(runtime, peers, cluster, &primary, prober),
            primary,
            traffic: Traffic::serve(peers),
            room: Arc::new(Semaphore::new(NODE_BYTES)),
            decoder: Decoder::new(runtime, INFLATIONS_AT_ONCE),
            meters: Meters::new(runtime),
        })
    }

    /// [`Batch::validate`], where it cannot hold up other tasks.
    pub async fn validate(&self, bytes: Bytes) -> Result<Batch> {
        self.decoder.run(&[Batch::from_trusted(bytes.clone())?], || Batch::validate(bytes)).await
    }

    /// [`Batch::adopt`], where it cannot hold up other tasks.
    pub async fn adopt(&self, unchecked: &Batch, rules: BatchRules, now_ms: i64) -> Result<Batch, Rejection> {
        let bytes = unchecked.bytes().clone();
        let adopt = move || Batch::adopt(bytes, &rules, now_ms);
        match rules.codec {
            Some(_) => self.decoder.run_in_turn(adopt).await,
            None => self.decoder.run(std::slice::from_ref(unchecked), adopt).await,
        }
    }
}

/// Waits for room for a batch, in `room` of `capacity` bytes. One that could never fit takes all of it.
async fn reserve(room: &Arc<Semaphore>, capacity: usize, bytes: usize) -> OwnedSemaphorePermit {
    let charge = (bytes + BATCH_OVERHEAD).min(capacity);
    room.clone().acquire_many_owned(charge as u32).await.expect("it is never closed")
}
