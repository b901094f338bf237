//! Faults that do not pass: wiped disks, flipped bits and lost files.

use std::time::Duration;

use rand::{
    RngExt,
    seq::{IndexedRandom, IteratorRandom},
};
use rangelog_protocol::majority;

use super::{Storm, departure::HAS_LEFT};
use crate::simulation::{CLIENTS, Host, Simulation};

const MOST_VOTERS: usize = 5;

/// How long a node that is cut off needs to finish its last round, and to note in the journal that it was synced.
const SETTLING: Duration = Duration::from_millis(400);

/// A byte of a segment file as it was damaged, which only the scrubber or a read will come upon.
struct Rot {
    node: Host,
    path: String,
    position: u64,
    byte: Option<u8>,
}

impl Rot {
    fn byte_now(&self, sim: &Simulation) -> Option<u8> {
        let mut byte = [0];
        sim.disk(self.node).inspect().open(&self.path).and_then(|file| file.read_at(&mut byte, self.position)).ok()?;
        Some(byte[0])
    }
}

impl Storm {
    /// Damages a minority of a healthy cluster, harasses it meanwhile, and waits until all is repaired.
    pub(super) fn damage(&mut self) {
        if self.plan.reckless {
            let node = self.random.random_range(self.sim.nodes());
            self.harm(node);
            return;
        }
        self.recover();
        let copies = (self.plan.replicas as usize).min(MOST_VOTERS);
        let count = self.random.random_range(1..=copies - majority(copies));
        let mut rot = Vec::new();
        self.weather.is_damaged = true;
        self.harass();
        for node in self.sim.nodes().sample(&mut self.random, count) {
            rot.extend(self.harm(node));
            self.harass();
        }
        self.recover();
        let is_mended = |storm: &Self| rot.iter().all(|it| it.byte_now(&storm.sim) != it.byte);
        self.wait_until("the scrubber had mended the damage", is_mended);
        self.recover();
        self.weather.is_damaged = false;
    }

    fn harass(&mut self) {
        for _ in 0..self.random.random_range(0..=2) {
            self.strike();
            self.pause();
        }
    }

    fn harm(&mut self, node: Host) -> Option<Rot> {
        let disk = self.sim.disk(node).clone();
        let files = disk.files().into_iter().filter(|(_, size)| *size > 0);
        let (segments, others): (Vec<_>, Vec<_>) = files.partition(|(path, _)| path.starts_with("segments/"));
        let files = match self.random.random_range(0..8) {
            0..3 => segments,
            3..6 => others,
            _ => Vec::new(),
        };
        let Some((path, _)) = files.choose(&mut self.random).cloned() else {
            self.sim.wipe(node);
            return None;
        };
        let vanishes = self.random.random_ratio(1, 6);
        if self.plan.reckless && path == "journal" {
            self.settle(node);
        }
        // A node reads these files only as it starts, so without a crash the damage would outlast the wait for repair.
        if vanishes || !path.starts_with("segments/") {
            self.sim.crash(node);
        }
        let size = disk.inspect().open(&path).and_then(|file| file.size()).ok().filter(|size| *size > 0)?;
        if vanishes {
            tracing::info!(node, path, "lost file");
            disk.lose_file(&path);
            return None;
        }
        let position = self.random.random_range(0..size);
        tracing::info!(node, path, position, "bit flip");
        disk.flip_bit(&path, position);
        let rot = Rot { node, path, position, byte: None };
        rot.path.ends_with(".log").then(|| Rot { byte: rot.byte_now(&self.sim), ..rot })
    }

    /// Lets a node note that its last round was synced. Until then, damage to that round looks like a torn write (R4),
    /// and on every copy it would lose a record in silence, which even a reckless run must not cause.
    fn settle(&mut self, node: Host) {
        self.calm();
        self.sim.isolate(node);
        self.sim.sever(node, CLIENTS);
        self.sim.run_for(SETTLING);
        self.sim.heal();
    }

    /// Does what the message of a node that has left, or has a damaged Raft store or identity, tells its operator to.
    pub(super) fn wipe_if_told_to(&mut self, node: Host, why: &str) -> bool {
        let told = self.plan.damages && why.contains("move the directory aside") || why.contains(HAS_LEFT);
        if told {
            self.sim.wipe(node);
        }
        told
    }
}
