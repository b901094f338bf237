//! What one frontend acknowledges, every other returns; and each source of the horizon works with the others off.

use std::{sync::Arc, time::Duration};

use rangelog::Backend;
use rangelog_broker::{Addressee, ReadRequest, Session, Sources};
use rangelog_cluster::{NewTopic, Topic};
use rangelog_protocol::{
    ErrorKind, Offset,
    batch::{Batch, Record},
};
use rangelog_tests::simulation::{Setup, Simulation};

const TOPIC: &str = "orders";
const NONE: Sources = Sources { acknowledgements: false, notifications: false, probes: false, reconcile: false };
/// A wait that spans many reconcile intervals.
const LONG: Duration = Duration::from_secs(5);

/// A topic of one range, and the part that each node plays for it.
struct Stage {
    sim: Simulation,
    primary: u32,
    /// Holds no replica, so it can know the commit point only by being told.
    outsider: u32,
}

impl Stage {
    fn new(sources: Sources) -> Self {
        let mut sim = Setup::nodes(4).configure(move |_, settings| settings.broker.sources = sources).start();
        let (primary, outsider) = sim.on(1, |backend| async move {
            let spec = NewTopic { name: TOPIC.into(), replicas: Some(3), ..NewTopic::default() };
            let range = backend.cluster.create_topic(spec).await.unwrap().ranges[0];
            let metadata = backend.cluster.metadata();
            let active = metadata.range(range).unwrap().active.clone().unwrap();
            let outsider = metadata.members().find(|member| !active.replicas.contains(&member.id)).unwrap();
            (metadata.member(active.primary).unwrap().label.0, outsider.label.0)
        });
        Self { sim, primary, outsider }
    }

    fn produce(&mut self, through: u32, value: String) -> u64 {
        self.sim.on(through, |backend| async move {
            let batch = Batch::of([&Record { value: Some(value.into()), ..Record::default() }], None);
            let appended =
                Session::new(&backend.writes).append(&*topic(&backend).await, Addressee::Partition(0), batch).await;
            appended.await.unwrap().offset().unwrap().0
        })
    }

    fn read(&mut self, through: u32, from: u64) -> Result<(Vec<String>, bool), ErrorKind> {
        self.sim.on(through, move |backend| read(backend, from, Duration::ZERO))
    }

    fn horizon(&mut self) -> u64 {
        self.sim.on(self.outsider, |backend| async move {
            backend.reads.horizons.get(topic(&backend).await.ranges[0]).map_or(0, |watermark| watermark.commit.0)
        })
    }
}

async fn topic(backend: &Backend) -> Arc<Topic> {
    backend.topics.get(TOPIC).await.unwrap()
}

/// The values read, and whether the read claimed to have reached the end.
async fn read(backend: Backend, from: u64, wait: Duration) -> Result<(Vec<String>, bool), ErrorKind> {
    let request = ReadRequest {
        isolation: Default::default(),
        topic: topic(&backend).await,
        positions: vec![(0, Offset(from))],
        passes: None,
        max_bytes: 1 << 20,
        wait,
    };
    let read =
        backend.reads.read(request).await.and_then(|mut read| read.ranges.remove(0)).map_err(|error| error.kind())?;
    let records = read.batches.iter().flat_map(|batch| batch.records()).map(|record| record.unwrap().1);
    Ok((records.map(|record| String::from_utf8(record.value.unwrap().into()).unwrap()).collect(), read.at_end))
}

#[test]
fn a_record_acknowledged_through_any_node_is_read_through_every_other_at_once() {
    let mut stage = Stage::new(Sources::default());
    let mut written = Vec::new();
    for (a, b) in (1..=4).flat_map(|a| (1..=4).map(move |b| (a, b))) {
        written.push(format!("from {a} to {b}"));
        assert_eq!(stage.produce(a, format!("from {a} to {b}")) as usize, written.len() - 1);
        assert_eq!(stage.read(b, 0), Ok((written.clone(), true)));
    }
}

#[test]
fn with_every_source_off_the_horizon_stands_still_and_no_read_claims_the_end() {
    let mut stage = Stage::new(NONE);
    let reader = stage.sim.spawn_on(stage.outsider, |backend| read(backend, 0, 2 * LONG));
    stage.produce(stage.outsider, "unheard".into());
    stage.sim.run_for(LONG);
    assert_eq!(stage.read(stage.outsider, 0), Ok((vec![], false)));
    assert_eq!((stage.horizon(), reader.is_finished()), (0, false));
}

#[test]
fn acknowledgements_alone_advance_the_horizon() {
    let mut stage = Stage::new(Sources { acknowledgements: true, ..NONE });
    stage.produce(stage.primary, "elsewhere".into());
    assert_eq!(stage.horizon(), 0);
    stage.produce(stage.outsider, "here".into());
    assert_eq!(stage.horizon(), 2);
}

#[test]
fn notifications_alone_advance_the_horizon_while_a_reader_waits() {
    let mut stage = Stage::new(Sources { notifications: true, ..NONE });
    let reader = stage.sim.spawn_on(stage.outsider, |backend| read(backend, 0, 10 * LONG));
    stage.sim.run_for(LONG);
    stage.produce(stage.primary, "awaited".into());
    stage.sim.run_for(Duration::from_millis(50));
    assert!(reader.is_finished());
    assert_eq!(stage.sim.wait(reader), Ok((vec!["awaited".into()], false)));

    // The first of these finds the reader gone, which ends the watch.
    (0..2).for_each(|_| _ = stage.produce(stage.primary, "unawaited".into()));
    stage.sim.run_for(LONG);
    let heard = stage.horizon();
    stage.produce(stage.primary, "unheard".into());
    stage.sim.run_for(LONG);
    assert_eq!(stage.horizon(), heard);
}

#[test]
fn probes_on_demand_alone_advance_the_horizon() {
    let mut stage = Stage::new(Sources { probes: true, ..NONE });
    stage.produce(stage.primary, "asked for".into());
    stage.sim.run_for(LONG);
    assert_eq!(stage.horizon(), 0);
    assert_eq!(stage.read(stage.outsider, 0), Ok((vec!["asked for".into()], true)));
    assert_eq!(stage.horizon(), 1);
}

#[test]
fn the_reconcile_cycle_alone_advances_the_horizon_and_wakes_a_reader() {
    let mut stage = Stage::new(Sources { reconcile: true, ..NONE });
    stage.produce(stage.primary, "nobody asked".into());
    stage.sim.run_for(LONG);
    assert_eq!(stage.horizon(), 1);

    let reader = stage.sim.spawn_on(stage.outsider, |backend| read(backend, 1, 10 * LONG));
    stage.sim.run_for(LONG);
    stage.produce(stage.primary, "its notification is lost".into());
    stage.sim.run_for(LONG);
    assert!(reader.is_finished());
    assert_eq!(stage.sim.wait(reader), Ok((vec!["its notification is lost".into()], false)));
}

#[test]
fn an_offset_is_out_of_range_only_past_the_true_end_however_far_behind_the_horizon_is() {
    let mut stage = Stage::new(Sources { probes: true, ..NONE });
    (0..3).for_each(|n| _ = stage.produce(stage.primary, n.to_string()));
    assert_eq!(stage.read(stage.outsider, 2), Ok((vec!["2".into()], true)));
    assert_eq!(stage.read(stage.outsider, 3), Ok((vec![], true)));
    assert_eq!(stage.read(stage.outsider, 4), Err(ErrorKind::OffsetOutOfRange));
}

#[test]
fn a_waiting_reader_is_notified_by_the_next_primary_after_a_failover() {
    let mut stage = Stage::new(Sources { notifications: true, ..NONE });
    let reader = stage.sim.spawn_on(stage.outsider, |backend| read(backend, 0, 10 * LONG));
    stage.sim.run_for(LONG);
    stage.sim.crash(stage.primary);
    stage.sim.run_for(LONG);
    stage.produce(stage.outsider, "after the failover".into());
    stage.sim.run_for(Duration::from_millis(50));
    assert!(reader.is_finished());
    assert_eq!(stage.sim.wait(reader), Ok((vec!["after the failover".into()], false)));
}
