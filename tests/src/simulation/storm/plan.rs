//! What a seed decides before its run begins.

use std::{fmt, time::Duration};

use clap::ValueEnum;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_broker::CleanerConfig;
use rangelog_client::TopicOptions;
use rangelog_runtime::Sabotage;

use super::weather::Fault;
use crate::{
    actors::{milliseconds, one_of},
    simulation::{Host, Release, Setup, Simulation},
    workload::{Load, Subject},
};

/// Nodes and replicas. Seeds take them in turn, so any run of this many seeds has them all.
const SHAPES: [(u32, u32); 11] =
    [(3, 3), (1, 1), (5, 5), (2, 2), (4, 3), (3, 3), (3, 1), (5, 3), (3, 2), (3, 3), (6, 5)];

/// The same for storms of one workload, which are kept small so that thousands can be run.
const SMALL_SHAPES: [(u32, u32); 7] = [(3, 3), (3, 3), (1, 1), (3, 3), (3, 1), (3, 3), (4, 3)];

/// The one workload of a short storm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Only {
    Transactions,
    Members,
}

/// The cluster, the load and the kinds of fault of one seed.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(super) seed: u64,
    /// How many nodes found the cluster.
    pub nodes: u32,
    /// How many copies a segment has.
    pub replicas: u32,
    /// Whether disks are wiped and bits are flipped.
    pub damages: bool,
    /// Whether that happens without regard to what the cluster can survive.
    pub reckless: bool,
    /// Whether a group and a lone subscriber follow the topic.
    pub consumers: bool,
    /// If the cluster begins on the last release and is upgraded during the run, the node that is upgraded last.
    pub upgraded_last: Option<Host>,
    /// A safeguard that the nodes leave out, to show that the storm would notice.
    pub sabotage: Option<Sabotage>,
    pub(super) only: Option<Only>,
    ranges: u32,
    pub(super) load: Load,
    pub(super) strikes: u32,
    /// The kinds of fault to cause. Leaving some out lets the others pile up, which finds more than mixing all of them.
    pub(super) faults: Vec<Fault>,
}

impl Plan {
    /// The plan of a seed.
    pub fn of(seed: u64) -> Self {
        let random = &mut StdRng::seed_from_u64(seed);
        let (nodes, replicas) = SHAPES[(seed % SHAPES.len() as u64) as usize];
        let reckless = seed % 8 == 7;
        let damages = reckless || (replicas >= 3 && random.random());
        let mut faults: Vec<_> = Fault::value_variants().iter().copied().filter(|_| random.random()).collect();
        faults.retain(|fault| *fault != Fault::AlterReplicas || !damages);
        faults.push(one_of(random, &[Fault::Crash, Fault::PowerCut, Fault::Partition]));
        let load = Load {
            seed,
            producers: random.random_range(1..=4),
            pace: milliseconds(random, &[30, 60, 120]),
            record_bytes: one_of(random, &[256, 2048, 8192]),
            trims: random.random_ratio(1, 4),
        };
        let ranges = random.random_range(1..=3);
        let strikes = random.random_range(8..=20);
        // Groups have three copies, so the damage that five can stand is beyond their budget.
        let consumers = random.random() && !(damages && replicas > 3);
        let upgraded_last = (seed % 7 % 3 == 2).then(|| random.random_range(1..=nodes));
        Self {
            seed,
            nodes,
            replicas,
            damages,
            reckless,
            consumers,
            upgraded_last,
            sabotage: None,
            only: None,
            ranges,
            load,
            strikes,
            faults,
        }
    }

    /// The plan of a seed for a short storm, whose only workload is transactions.
    pub fn of_transactions(seed: u64) -> Self {
        use Fault::{Crash, Delay, Freeze, OneWayCut, Partition, PowerCut, Reset, SlowDisk, Terminate, TornWrite};
        let random = &mut StdRng::seed_from_u64(seed);
        let (nodes, replicas) = SMALL_SHAPES[(seed % SMALL_SHAPES.len() as u64) as usize];
        let mut faults = vec![Crash, PowerCut, Freeze, Partition];
        faults.retain(|_| random.random());
        faults.push(one_of(random, &[Crash, PowerCut, Freeze, Partition]));
        faults.push(one_of(random, &[TornWrite, SlowDisk, Terminate, OneWayCut, Delay, Reset]));
        Self {
            nodes,
            replicas,
            damages: false,
            reckless: false,
            consumers: false,
            upgraded_last: None,
            only: Some(Only::Transactions),
            ranges: 1,
            strikes: random.random_range(4..=6),
            faults,
            ..Self::of(seed)
        }
    }

    /// The same for one whose only workload is the members of Kafka's newer groups.
    pub fn of_members(seed: u64) -> Self {
        Self { only: Some(Only::Members), ..Self::of_transactions(seed) }
    }

    /// Whether a queue has workers. It has three copies, so the damage that five can stand is beyond its budget.
    pub fn has_workers(&self) -> bool {
        self.seed % 5 == 4 && !(self.damages && self.replicas > 3)
    }

    /// Whether Kafka's clients use a topic of their own. Their checker allows for no loss.
    pub fn has_kafka(&self) -> bool {
        self.seed.is_multiple_of(2) && !self.reckless
    }

    /// Whether an elastic topic is split and merged under producers and readers. Its group has three copies too.
    pub fn has_keyed(&self) -> bool {
        self.seed % 3 == 2 && !(self.damages && self.replicas > 3)
    }

    /// Whether a compacted topic is written and read.
    pub fn has_compacted(&self) -> bool {
        self.seed % 3 == 1
    }

    /// Whether transactions are written and read. They need the newest format level, and may lose nothing.
    pub fn has_transactions(&self) -> bool {
        let may_lose = self.reckless || self.damages && self.replicas > 3;
        self.only.is_none() && self.seed % 5 % 2 == 1 && !may_lose && self.upgraded_last.is_none()
    }

    /// Whether small segments are merged in the midst of the faults that leave them, and not only some seconds later.
    pub fn merges_soon(&self) -> bool {
        self.seed % 13 % 3 == 2 || self.only.is_some() && self.seed.is_multiple_of(2)
    }

    /// Whether all topics are tiered, in an object store that has faults too.
    pub fn has_tiering(&self) -> bool {
        self.only.is_none() && self.seed % 17 % 3 == 1
    }

    /// Whether ranges are reassigned between the faults.
    pub fn has_moves(&self) -> bool {
        self.seed % 4 == 1
    }

    /// The healthy cluster and the empty topic with which the run begins.
    pub(super) fn start(&self) -> (Simulation, Subject) {
        let random = &mut StdRng::seed_from_u64(self.seed.rotate_left(32));
        let journal_bytes = one_of(random, &[32 << 10, 64 << 10, 256 << 10]);
        let bypass_bytes = one_of(random, &[1, 1024, usize::MAX]);
        let accumulate = milliseconds(random, &[0, 0, 5]);
        let repair_grace = milliseconds(random, &[500, 2000, 60_000]);
        let snapshot_entries = one_of(random, &[8, 40, 1024]);
        let racks = one_of(random, &[None, None, Some(2), Some(3)]);
        let tick = milliseconds(random, if self.only.is_some() { &[4, 5, 8] } else { &[2, 4, 4, 4] });
        let setup = Setup::nodes(self.nodes).seed(self.seed).tick(tick).sabotage(self.sabotage);
        let cleaner = self.cleaner();
        let mut sim = setup
            .release(if self.upgraded_last.is_some() { Release::Old } else { Release::New })
            .configure(move |node, settings| {
                settings.rack = racks.map(|racks| format!("rack{}", node % racks));
                settings.store.journal_bytes = journal_bytes;
                settings.store.memory_bytes = journal_bytes / 4;
                settings.store.bypass_bytes = bypass_bytes;
                settings.broker.accumulate.interval = accumulate;
                settings.broker.cleaner = cleaner.clone();
                settings.broker.tier_cache_bytes = 1 << 20;
                settings.cluster.object_delete_delay = Duration::from_secs(3);
                settings.cluster.repair_grace = repair_grace;
                settings.cluster.snapshot_entries = snapshot_entries;
            })
            .boot();
        // A transaction takes dozens of round trips, so a short storm on a slow network would see few.
        let latencies: &[u64] = if self.only.is_some() { &[0, 3] } else { &[0, 3, 15] };
        sim.network().set_latency(Duration::ZERO..=milliseconds(random, latencies));
        for node in sim.nodes() {
            sim.disk(node).set_latency(Duration::ZERO..=milliseconds(random, &[1, 1, 4, 12]));
        }
        sim.run_until_healthy();

        let options = TopicOptions::new().ranges(self.ranges).replicas(self.replicas).set("retention.ms", "-1");
        let options = options.set("segment.bytes", "64KiB").set("segment.ms", one_of(random, &["300ms", "2s", "1h"]));
        let subject = sim.create_topic("storm", options.set("max.message.bytes", (journal_bytes / 3).to_string()));
        (sim, subject)
    }

    fn cleaner(&self) -> CleanerConfig {
        let random = &mut StdRng::seed_from_u64(self.seed.rotate_left(16));
        let usual = CleanerConfig::default();
        CleanerConfig {
            interval: milliseconds(random, &[50, 300, 1000]),
            // With room for only a few keys, passes end inside segments and batches.
            memory_bytes: one_of(random, &[128, 256, usual.memory_bytes]),
            merge_delay: if self.merges_soon() { milliseconds(random, &[0, 300, 1500]) } else { usual.merge_delay },
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { nodes, replicas, faults, .. } = self;
        let merges = if self.merges_soon() { "early merges, " } else { "" };
        if let Some(only) = self.only {
            return write!(f, "{nodes} nodes, {replicas} replicas, only {only:?}, {merges}{faults:?}");
        }
        let damage = match (self.reckless, self.damages) {
            (true, _) => "reckless damage",
            (false, true) => "damage within budget",
            (false, false) => "no damage",
        };
        let consumers = if self.consumers { "consumers, " } else { "" };
        let keyed = if self.has_keyed() { "an elastic topic, " } else { "" };
        let kafka = if self.has_kafka() { "Kafka's clients, " } else { "" };
        let compacted = if self.has_compacted() { "a compacted topic, " } else { "" };
        let transactions = if self.has_transactions() { "transactions, " } else { "" };
        let moves = if self.has_moves() { "reassignments, " } else { "" };
        let tiering = if self.has_tiering() { "tiering, " } else { "" };
        let upgrade = if self.upgraded_last.is_some() { "an upgrade, " } else { "" };
        write!(f, "{nodes} nodes, {replicas} replicas, {consumers}{keyed}{kafka}{compacted}{merges}")?;
        write!(f, "{transactions}{moves}{tiering}{upgrade}{damage}, {faults:?}")
    }
}
