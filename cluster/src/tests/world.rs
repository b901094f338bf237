//! A cluster that a test can start, kill, cut and write to. Nodes are named by their labels.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use rangelog_peer::{NodeId, Peers, SegmentRef, messages::Health};
use rangelog_protocol::{NodeLabel, Offset, Result};
use rangelog_runtime::{
    Runtime,
    simulation::{Loopback, Machine, SimDisk},
};
use tokio::time::{Instant, sleep};

use super::{
    stand_in::{self, Copies},
    wire::{Cuts, Wire},
};
use crate::{ActiveSegment, Cluster, ClusterConfig, Identity, Metadata, NewTopic, Range};

const LABELS: std::ops::RangeInclusive<u32> = 1..=9;

struct Running {
    runtime: Runtime,
    peers: Peers,
    cluster: Cluster,
}

pub struct World {
    pub config: ClusterConfig,
    pub machines: BTreeMap<u32, Machine>,
    /// What follows the label in each node's address.
    pub ports: BTreeMap<u32, u32>,
    pub copies: Arc<Mutex<Copies>>,
    running: BTreeMap<u32, Running>,
    cuts: Cuts,
}

impl World {
    /// A world in which nodes 1 to `founders` are told to found a cluster. None has been started.
    pub fn new(founders: u32) -> Self {
        Self::seeded(founders, 0)
    }

    pub fn seeded(founders: u32, seed: u64) -> Self {
        let network = Loopback::default();
        let cuts = Cuts::default();
        let machine = |label: u32| {
            let mut machine = Machine::new(NodeLabel(label), seed * 100 + u64::from(label));
            machine.network = Arc::new(Wire { label, network: network.clone(), cuts: cuts.clone() });
            (label, machine)
        };
        let founders = (1..=founders).map(|label| (NodeLabel(label), format!("{label}:0"))).collect();
        let config = ClusterConfig { founders, repair_grace: Duration::from_secs(10), ..ClusterConfig::default() };
        let machines = LABELS.map(machine).collect();
        Self { config, machines, ports: BTreeMap::new(), copies: Arc::default(), running: BTreeMap::new(), cuts }
    }

    /// A running cluster of that many founders.
    pub async fn of(founders: u32) -> Self {
        Self::new(founders).founded().await
    }

    /// The same, with a topic `t`.
    pub async fn with_ranges(founders: u32, ranges: u32, replicas: u32) -> Self {
        let world = Self::of(founders).await;
        world.create("t", ranges, replicas).await;
        world
    }

    pub async fn founded(mut self) -> Self {
        self.start_all(1..=self.config.founders.len() as u32).await;
        self.ready().await;
        self
    }

    pub async fn try_start(&mut self, label: u32) -> Result<()> {
        let runtime = self.machines[&label].boot();
        let peer_address = format!("{label}:{}", self.ports.get(&label).unwrap_or(&0));
        let listener = runtime.network().listen(&peer_address).await.unwrap();
        let started = async {
            let identity = Identity::open(&runtime).await?;
            let peers =
                Peers::start_over(&runtime, runtime.network().clone(), identity.node, listener, identity.witness());
            let config = ClusterConfig { peer_address, ..self.config.clone() };
            let cluster = Cluster::start(&runtime, &peers, identity, config).await?;
            stand_in::start(&runtime, &peers, &cluster, &self.copies);
            Ok(Running { runtime: runtime.clone(), peers, cluster })
        };
        match started.await {
            Ok(running) => assert!(self.running.insert(label, running).is_none(), "it is running already"),
            Err(error) => return runtime.stop().map(|()| Err(error)).await,
        }
        Ok(())
    }

    pub async fn start(&mut self, label: u32) {
        self.try_start(label).await.unwrap();
    }

    pub async fn start_all(&mut self, labels: impl IntoIterator<Item = u32>) {
        for label in labels {
            self.start(label).await;
        }
    }

    /// Starts a node, and waits until the cluster is whole.
    pub async fn bring_in(&mut self, label: u32) {
        self.start(label).await;
        self.whole().await;
    }

    /// Cuts a node's power.
    pub async fn kill(&mut self, label: u32) {
        self.running.remove(&label).unwrap().runtime.stop().await;
        self.disk(label).power_cut();
    }

    pub async fn wipe(&mut self, label: u32) {
        self.kill(label).await;
        self.disk(label).wipe();
    }

    pub fn cut(&self, from: u32, to: u32) {
        self.cuts.send_modify(|cuts| _ = cuts.insert((from, to)));
    }

    pub fn isolate(&self, label: u32) {
        self.cuts.send_modify(|cuts| cuts.extend(LABELS.flat_map(|other| [(label, other), (other, label)])));
    }

    pub fn heal(&self) {
        self.cuts.send_modify(|cuts| cuts.clear());
    }

    pub fn node(&self, label: u32) -> &Cluster {
        &self.running[&label].cluster
    }

    pub fn peers(&self, label: u32) -> &Peers {
        &self.running[&label].peers
    }

    pub fn disk(&self, label: u32) -> &SimDisk {
        &self.machines[&label].disk
    }

    pub fn labels(&self) -> Vec<u32> {
        self.running.keys().copied().collect()
    }

    /// Why a node has failed, if it has.
    pub fn failure(&self, label: u32) -> Option<String> {
        self.running[&label].runtime.failed().now_or_never()
    }

    pub fn reason(&self, label: u32) -> String {
        self.node(label).readiness().err().map(|error| error.to_string()).unwrap_or_default()
    }

    /// The latest metadata that any running node has.
    pub fn metadata(&self) -> Arc<Metadata> {
        self.running.values().map(|it| it.cluster.metadata()).max_by_key(|metadata| metadata.index()).unwrap()
    }

    pub fn label(&self, node: NodeId) -> u32 {
        self.metadata().label_of(node).unwrap().0
    }

    pub fn leader(&self) -> u32 {
        *self.running.iter().find(|(_, it)| it.cluster.leader() == Some(it.cluster.me())).unwrap().0
    }

    pub fn follower(&self) -> u32 {
        self.labels().into_iter().find(|&label| label != self.leader()).unwrap()
    }

    /// Waits for `condition`, and says how long that took on the paused clock.
    pub async fn until(&self, what: &str, condition: impl Fn() -> bool) -> Duration {
        let started = Instant::now();
        while !condition() {
            let state = || self.labels().into_iter().map(|n| (n, self.reason(n), self.failure(n))).collect::<Vec<_>>();
            assert!(started.elapsed() < Duration::from_secs(40), "never: {what}; {:#?}", state());
            sleep(Duration::from_millis(10)).await;
        }
        started.elapsed()
    }

    pub async fn ready(&self) -> Duration {
        self.until("all are ready", || self.running.values().all(|it| it.cluster.readiness().is_ok())).await
    }

    /// Waits until every node is ready, and nothing is under-replicated.
    pub async fn whole(&self) -> Duration {
        self.ready().await + self.until("all is replicated", || self.metadata().under_replicated() == 0).await
    }

    pub async fn create(&self, name: &str, ranges: u32, replicas: u32) {
        let spec = NewTopic { ranges: Some(ranges), replicas: Some(replicas), ..named(name) };
        self.node(self.leader()).create_topic(spec).await.unwrap();
    }

    pub fn range(&self, topic: &str, number: usize) -> Arc<Range> {
        let metadata = self.metadata();
        metadata.range(metadata.topic(topic).unwrap().ranges[number as u32]).unwrap().clone()
    }

    pub fn active(&self) -> Vec<ActiveSegment> {
        self.metadata().ranges().filter_map(|range| range.active.clone()).collect()
    }

    pub fn led_by(&self, label: u32) -> Vec<ActiveSegment> {
        self.active().into_iter().filter(|active| self.label(active.primary) == label).collect()
    }

    /// Gives each of a segment's replicas, primary first, that many records.
    pub fn write(&self, active: &ActiveSegment, records: &[u64]) {
        for (&node, &records) in active.replicas.iter().zip(records) {
            self.set_copy(node, active.segment, records, Health::Sound);
        }
    }

    pub fn set_copy(&self, node: NodeId, segment: SegmentRef, records: u64, health: Health) {
        self.copies.lock().ends.insert((node, segment.id), (segment.base + records, health));
    }

    /// Writes ten records to every range, and has its primary seal them.
    pub async fn roll(&self) {
        let seal = |active: ActiveSegment| {
            self.write(&active, &[10; 9]);
            stand_in::seal(active.segment, active.segment.base + 10, active.replicas.to_vec())
        };
        let leader = self.node(self.leader());
        leader.refresh().await.unwrap();
        leader.seal(self.active().into_iter().map(seal).collect()).await.unwrap();
    }

    /// Waits until a segment is sealed, and gives its end.
    pub async fn sealed(&self, segment: SegmentRef) -> Offset {
        self.until("it is sealed", || self.metadata().is_closed(segment)).await;
        self.metadata().range(segment.range).unwrap().sealed_segment(segment.id).map_or(segment.base, |at| at.end)
    }

    /// Checks that every holder that the metadata names really has its segment.
    pub fn check_holders(&self) {
        for sealed in self.metadata().ranges().flat_map(|range| range.sealed.iter()) {
            for &holder in &sealed.holders {
                assert!(self.copies.lock().end(holder, sealed.segment).0 >= sealed.end, "{holder} lacks {sealed:?}");
            }
        }
    }
}

pub fn named(name: &str) -> NewTopic {
    NewTopic { name: name.to_owned(), ..NewTopic::default() }
}

pub async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}
