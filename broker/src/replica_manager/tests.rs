//! The replica manager of node 1, with metadata that the test edits and a node 2 to fetch from.

use bytes::BytesMut;
use rangelog_cluster::MetadataBuilder;
use rangelog_peer::{Peers, SegmentId, messages::FenceRequest};
use rangelog_protocol::{
    ErrorKind, Offset,
    batch::{Batch, Record},
};
use rangelog_replication::{Append, CopyStatus, Refusal, StoreConfig, frame::Frame};
use rangelog_runtime::simulation::{Loopback, Machine};

use super::{plan::Sealed, *};

const ME: NodeId = NodeId(1);
const OTHER: NodeId = NodeId(2);
const MOMENT: Duration = Duration::from_millis(100);
const A_WHILE: Duration = Duration::from_secs(10);

/// A control plane that writes down what it is told.
#[derive(Clone, Default)]
struct Desk {
    metadata: watch::Sender<Arc<Metadata>>,
    notes: Arc<Mutex<Notes>>,
}

#[derive(Default)]
struct Notes {
    leaderless: bool,
    seals: Vec<SegmentRef>,
    reports: Vec<(SegmentRef, bool)>,
    disk_full: bool,
}

impl Desk {
    fn leader(&self) -> Result<()> {
        if self.notes.lock().leaderless { Err(ErrorKind::Unavailable.error("no leader")) } else { Ok(()) }
    }
}

impl Control for Desk {
    fn me(&self) -> NodeId {
        ME
    }

    fn subscribe(&self) -> watch::Receiver<Arc<Metadata>> {
        self.metadata.subscribe()
    }

    async fn refresh(&self) -> Result<Arc<Metadata>> {
        self.leader().map(|()| self.metadata.borrow().clone())
    }

    fn request_seal(&self, segments: Vec<SegmentRef>) {
        self.notes.lock().seals.extend(segments);
    }

    async fn report_copies(&self, reports: Vec<CopyChange>) -> Result<()> {
        self.leader()?;
        self.notes.lock().reports.extend(reports.iter().map(|report| (report.segment, report.held)));
        Ok(())
    }

    fn set_disk_full(&self, full: bool) {
        self.notes.lock().disk_full = full;
    }
}

struct Node {
    machine: Machine,
    runtime: Runtime,
    peers: Peers,
    store: Store,
    replica: Replica,
}

impl Node {
    async fn on(machine: Machine) -> Self {
        let runtime = machine.boot();
        let store = Store::open(&runtime, StoreConfig::small()).await.unwrap();
        let peers = Peers::on_loopback(&runtime, 2).await;
        Self {
            replica: Replica::start(&peers, &store, rangelog_replication::Tier::none(&runtime)),
            machine,
            runtime,
            peers,
            store,
        }
    }

    /// Appends `count` records of a KiB each.
    async fn write(&self, segment: SegmentRef, count: u64) -> Result<Offset, Refusal> {
        let batch = Batch::of([&Record { value: Some(vec![7; 1024].into()), ..Record::default() }], None);
        let mut frames = BytesMut::new();
        (0..count).for_each(|number| Frame::encode(&mut frames, segment.id, segment.base + number, None, b"", &batch));
        self.store.append(vec![Append { segment, at: segment.base, frames: frames.freeze() }]).await.remove(0)
    }

    fn segment_files(&self) -> Vec<String> {
        self.machine.disk.files().into_iter().map(|(path, _)| path).filter(|path| path.ends_with(".log")).collect()
    }
}

struct World {
    builder: MetadataBuilder,
    desk: Desk,
    me: Node,
    other: Node,
    /// The first segment of the one range.
    segment: SegmentRef,
}

impl World {
    async fn new() -> Self {
        let network = Loopback::default();
        let mut builder = MetadataBuilder::new(2);
        builder.create_topic("orders", &[OTHER]);
        let segment = builder.metadata().ranges().next().unwrap().active.as_ref().unwrap().segment;
        let me = Node::on(network.machine(1)).await;
        let other = Node::on(network.machine(2)).await;
        let world = Self { builder, desk: Desk::default(), me, other, segment };
        world.publish();
        world
    }

    fn start(&self) {
        self.start_with(ReplicaManagerConfig::default());
    }

    fn start_with(&self, config: ReplicaManagerConfig) {
        start(&self.me.runtime, self.desk.clone(), &self.me.store, &self.me.replica, config);
    }

    fn publish(&self) {
        self.desk.metadata.send_replace(self.builder.metadata());
    }

    fn seal(&mut self, end: u64) {
        self.builder.seal(self.segment.range, Offset(end), OTHER);
        self.publish();
    }

    async fn restart(&mut self) {
        self.me.runtime.stop().await;
        self.me = Node::on(self.me.machine.clone()).await;
    }

    fn copy(&self) -> Option<(u64, bool)> {
        self.me.store.status(self.segment).map(|copy| (copy.intact_end.0, copy.is_final))
    }

    fn take_seals(&self) -> Vec<SegmentRef> {
        mem::take(&mut self.desk.notes.lock().seals)
    }
}

#[test]
fn a_sealed_copy_is_claimed_disclaimed_kept_or_deleted_as_the_two_lists_say() {
    let copy = |end, is_final| {
        Some(CopyStatus { intact_end: Offset(end), intact_bytes: 1, damaged: false, fenced: true, is_final })
    };
    let short = copy(4, false);
    let long = copy(12, false);
    let whole = copy(9, true);
    let wanted =
        Sealed { end: Offset(9), bytes: 1, revision: 3, is_replica: true, is_holder: false, has_holders: true };
    let unwanted = Sealed { is_replica: false, ..wanted };
    let leaving = Sealed { is_holder: true, ..unwanted };
    for (sealed, copy, duty) in [
        (wanted, whole, Duty::Claim { revision: 3 }),
        (wanted, short, Duty::Finish { sealed: wanted, disclaim: false }),
        (wanted, None, Duty::Finish { sealed: wanted, disclaim: false }),
        (leaving, whole, Duty::Nothing),
        (leaving, long, Duty::Finish { sealed: leaving, disclaim: false }),
        (leaving, short, Duty::Finish { sealed: leaving, disclaim: true }),
        (leaving, None, Duty::Finish { sealed: leaving, disclaim: true }),
        (unwanted, whole, Duty::Delete),
        (unwanted, None, Duty::Nothing),
        (Sealed { has_holders: false, ..unwanted }, short, Duty::Nothing),
    ] {
        assert_eq!(plan::decide(Fate::Sealed(sealed), copy, false), duty, "{sealed:?} with {copy:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_copy_is_cut_to_its_sealed_end_and_not_before() {
    let mut world = World::new().await;
    world.start();
    world.me.write(world.segment, 9).await.unwrap();
    sleep(A_WHILE).await;
    assert_eq!(world.copy(), Some((9, false)));
    world.seal(6);
    sleep(MOMENT).await;
    assert_eq!(world.copy(), Some((6, true)));
    assert_eq!(world.desk.notes.lock().reports, []);
}

#[tokio::test(start_paused = true)]
async fn a_follower_a_little_short_at_a_roll_catches_up_at_once_whatever_the_rate() {
    let mut world = World::new().await;
    world.start_with(ReplicaManagerConfig { repair_bytes_per_second: 1, ..ReplicaManagerConfig::default() });
    world.me.write(world.segment, 6).await.unwrap();
    world.other.write(world.segment, 9).await.unwrap();
    world.seal(9);
    sleep(MOMENT).await;
    assert_eq!(world.copy(), Some((9, true)));
}

#[tokio::test(start_paused = true)]
async fn a_missing_copy_is_disclaimed_and_fetched_at_the_rate_allowed() {
    let mut world = World::new().await;
    world.other.write(world.segment, 2000).await.unwrap();
    world.seal(2000);
    world.start_with(ReplicaManagerConfig { repair_bytes_per_second: 512 << 10, ..ReplicaManagerConfig::default() });
    sleep(Duration::from_millis(2500)).await;
    assert!(matches!(world.copy(), Some((1000..1600, false))), "{:?}", world.copy());
    assert_eq!(world.desk.notes.lock().reports[0], (world.segment, false));
    sleep(A_WHILE).await;
    assert_eq!(world.copy(), Some((2000, true)));
}

#[tokio::test(start_paused = true)]
async fn damage_that_nobody_reads_is_found_reported_and_mended_once_a_source_can_be_had() {
    let mut world = World::new().await;
    world.me.write(world.segment, 9).await.unwrap();
    world.seal(9);
    world.start();
    sleep(A_WHILE).await;
    world.desk.notes.lock().leaderless = true;
    world.me.machine.disk.flip_bit(&world.me.segment_files()[0], 3000);
    sleep(A_WHILE).await;
    assert_eq!(world.copy(), Some((2, false)));

    world.desk.notes.lock().leaderless = false;
    sleep(A_WHILE).await;
    assert_eq!(world.desk.notes.lock().reports[0], (world.segment, false));
    world.other.write(world.segment, 9).await.unwrap();
    sleep(A_WHILE).await;
    assert_eq!(world.copy(), Some((9, true)));
}

#[tokio::test(start_paused = true)]
async fn a_segment_left_fenced_is_asked_to_be_sealed_until_it_is_and_then_its_marker_goes() {
    let mut world = World::new().await;
    world.start();
    world.other.peers.call(ME, &FenceRequest { segments: vec![world.segment.into()] }, MOMENT).await.unwrap();
    sleep(A_WHILE).await;
    assert!(world.take_seals().len() > 10);
    world.seal(0);
    sleep(A_WHILE).await;
    assert_eq!((world.take_seals(), world.copy()), (vec![], None));
}

#[tokio::test(start_paused = true)]
async fn a_copy_outlives_metadata_that_is_too_old_to_mention_it() {
    let mut world = World::new().await;
    world.desk.metadata.send_replace(MetadataBuilder::new(2).metadata());
    world.me.write(world.segment, 3).await.unwrap();
    world.start();
    sleep(A_WHILE).await;
    assert_eq!(world.copy(), Some((3, false)));

    world.builder.delete_topic("orders");
    world.publish();
    sleep(A_WHILE).await;
    assert_eq!(world.copy(), None);
}

#[tokio::test(start_paused = true)]
async fn a_topic_deleted_while_the_node_was_down_frees_its_disk() {
    let mut world = World::new().await;
    world.me.write(world.segment, 3).await.unwrap();
    world.builder.delete_topic("orders");
    world.publish();
    world.restart().await;
    assert_eq!(world.me.segment_files().len(), 1);
    world.start();
    sleep(MOMENT).await;
    assert_eq!((world.copy(), world.me.segment_files()), (None, vec![]));
}

#[tokio::test(start_paused = true)]
async fn after_a_lost_journal_old_segments_are_sealed_and_only_fresh_metadata_clears_new_ones() {
    let mut world = World::new().await;
    let later = SegmentRef { id: SegmentId(world.segment.id.0 + 1), ..world.segment };
    world.me.machine.disk.lose_file("journal");
    world.restart().await;
    world.desk.notes.lock().leaderless = true;
    world.start();
    sleep(A_WHILE).await;
    world.me.write(later, 1).await.unwrap_err();

    world.desk.notes.lock().leaderless = false;
    sleep(2 * MOMENT).await;
    assert_eq!(world.take_seals(), [world.segment]);
    assert_eq!(world.me.write(world.segment, 1).await, Err(Refusal::Fenced));
    world.me.write(later, 1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_full_disk_is_announced_and_so_is_its_recovery() {
    let world = World::new().await;
    world.start();
    for (capacity, full) in [(1 << 20, true), (1 << 30, false)] {
        world.me.machine.disk.set_capacity(capacity);
        sleep(A_WHILE).await;
        assert_eq!(world.desk.notes.lock().disk_full, full);
    }
}
