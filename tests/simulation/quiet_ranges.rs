//! A reader that names only the ranges which have changed, as a Kafka fetch session does, misses nothing.

use std::{collections::BTreeMap, time::Duration};

use rangelog::Backend;
use rangelog_broker::{Gather, Log, Quiet, Sources, Wanted};
use rangelog_client::TopicOptions;
use rangelog_peer::RangeId;
use rangelog_protocol::Offset;
use rangelog_tests::{
    simulation::{Host, Setup, Simulation, Task},
    workload::Subject,
};

use crate::support::{SECOND, ms};

const RANGES: u32 = 24;
const NODES: u32 = 4;
const FOR_EVER: Duration = Duration::from_secs(200);

struct Reader {
    quiet: Quiet,
    positions: BTreeMap<RangeId, Offset>,
    /// How many ranges the last gather looked at, and which of them failed.
    looked_at: usize,
    failed: Vec<RangeId>,
}

impl Reader {
    async fn gather(mut self, backend: Backend, wait: Duration) -> Self {
        self.quiet.take_due();
        let active = self.positions.iter().filter(|(range, _)| !self.quiet.contains(**range));
        let wanted = |(&range, &from)| Wanted { log: Log::Range(range), from, max_bytes: 1 << 20 };
        let ranges = Vec::from_iter(active.clone().map(|(&range, _)| range));
        let logs = Vec::from_iter(active.map(wanted));
        let request = Gather {
            isolation: Default::default(),
            logs: &logs,
            quiet: Some(&mut self.quiet),
            min_bytes: 1,
            max_bytes: 1 << 20,
            wait,
        };
        let gathered = backend.reads.gather(request).await;
        self.looked_at = gathered.logs.len() + gathered.woken.len();
        self.failed.clear();
        for (range, found) in ranges.into_iter().zip(gathered.logs).chain(gathered.woken) {
            match found {
                Ok(found) => self.positions.extend(found.batches.last().map(|last| (range, last.end_offset()))),
                Err(_) => self.failed.push(range),
            }
        }
        self
    }
}

struct Stage {
    sim: Simulation,
    topic: Subject,
    /// The reader's node, which does not lead the control plane.
    node: Host,
}

impl Stage {
    /// The reconcile cycle is off, since it would make up for a notification that is never sent.
    fn new(seed: u64) -> (Self, Reader) {
        let sources = Sources { reconcile: false, ..Sources::default() };
        let setup = Setup::nodes(NODES).seed(seed).configure(move |_, settings| settings.broker.sources = sources);
        let mut sim = setup.start();
        let topic = sim.create_topic("orders", TopicOptions::new().ranges(RANGES).set("segment.bytes", "64KiB"));
        sim.run_for(SECOND);
        let node = sim.others(&[sim.leader().unwrap()])[0];
        let positions = (0..RANGES).map(|range| (sim.range(&topic, range).id, Offset(0))).collect();
        let reader =
            Reader { quiet: Quiet::new(&sim.backend(node).reads), positions, looked_at: 0, failed: Vec::new() };
        let mut stage = Self { sim, topic, node };
        let reader = stage.gather(reader);
        (stage, reader)
    }

    fn wait_for_records(&self, reader: Reader) -> Task<Reader> {
        self.sim.spawn_on(self.node, |backend| reader.gather(backend, FOR_EVER))
    }

    fn gather(&mut self, reader: Reader) -> Reader {
        self.sim.on(self.node, |backend| reader.gather(backend, Duration::ZERO))
    }

    /// Writes to `range` through its primary while the reader waits, and sees that the reader has the record at once.
    #[track_caller]
    fn wake(&mut self, reader: Reader, range: u32) -> Reader {
        let waiting = self.wait_for_records(reader);
        self.sim.run_for(SECOND);
        let offset = self.sim.produce_through(&[self.sim.primary(&self.topic, range)], &self.topic, range).unwrap();
        self.sim.run_for(ms(50));
        assert!(waiting.is_finished(), "a record in range {range} did not end the wait");
        let reader = self.sim.wait(waiting);
        assert!(reader.positions[&self.sim.range(&self.topic, range).id] > Offset(offset));
        reader
    }

    /// Gathers until the reader has all records, and every range is quiet.
    fn catch_up(&mut self, mut reader: Reader) -> Reader {
        for _ in 0..10 {
            reader = self.gather(reader);
            if reader.positions.keys().all(|&range| reader.quiet.contains(range)) {
                return reader;
            }
        }
        panic!("some ranges never went quiet");
    }
}

#[test]
fn an_idle_gather_looks_at_one_range_of_each_primary_and_any_record_wakes_it() {
    let (mut stage, mut reader) = Stage::new(1);
    assert_eq!(reader.looked_at, RANGES as usize);
    reader = stage.gather(reader);
    assert_eq!(reader.looked_at, NODES as usize);
    for range in (0..RANGES).rev() {
        reader = stage.wake(reader, range);
        assert!(reader.looked_at <= NODES as usize + 2, "it looked at {}", reader.looked_at);
    }
}

#[test]
fn quiet_ranges_still_wake_their_reader_after_rolls_and_failovers() {
    for seed in 1..=3 {
        let (mut stage, mut reader) = Stage::new(seed);
        for range in [3, 11, 20] {
            stage.sim.fill(&stage.topic, range, 100).unwrap();
        }
        stage.sim.run_for(SECOND);
        reader = stage.catch_up(reader);

        // The reader waits through the failover, with no gather in between to put things right.
        let victim = stage.sim.others(&[stage.node])[seed as usize - 1];
        let orphan = (0..RANGES).rfind(|&range| stage.sim.primary(&stage.topic, range) == victim).unwrap();
        let waiting = stage.wait_for_records(reader);
        stage.sim.run_for(SECOND);
        stage.sim.crash(victim);
        stage.sim.run_for(10 * SECOND);
        stage.sim.produce_through(&[stage.sim.primary(&stage.topic, orphan)], &stage.topic, orphan).unwrap();
        stage.sim.run_for(ms(50));
        assert!(waiting.is_finished(), "seed {seed}");

        reader = stage.sim.wait(waiting);
        reader = stage.catch_up(reader);
        for range in [3, 11, 20, orphan] {
            reader = stage.wake(reader, range);
        }
    }
}

#[test]
fn every_range_of_a_primary_that_is_out_of_reach_fails_rather_than_stay_quiet() {
    let (mut stage, mut reader) = Stage::new(1);
    let silent = stage.sim.others(&[stage.node, stage.sim.leader().unwrap()])[0];
    let led = (0..RANGES).filter(|&range| stage.sim.primary(&stage.topic, range) == silent);
    let led = Vec::from_iter(led.map(|range| stage.sim.range(&stage.topic, range).id));
    stage.sim.sever(stage.node, silent);
    reader = stage.gather(reader);
    assert_eq!(reader.failed.len(), 1, "the sample fails first");
    reader = stage.gather(reader);
    assert_eq!(reader.failed, led);

    stage.sim.heal();
    stage.sim.run_for(5 * SECOND);
    assert_eq!(stage.catch_up(reader).failed, []);
}

#[test]
fn a_node_that_is_cut_off_from_all_others_keeps_no_range_quiet() {
    let (mut stage, reader) = Stage::new(1);
    stage.sim.isolate(stage.node);
    stage.sim.run_for(10 * SECOND);
    assert_eq!(stage.gather(reader).failed.len(), RANGES as usize);
}
