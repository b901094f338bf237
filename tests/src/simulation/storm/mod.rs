//! One seed's run: a cluster of a random shape, under load and random faults, and then the checker's verdict.
//!
//! Within its budget of damage a run must lose nothing, and heal by itself. One run in eight is reckless, and has no
//! budget: it may end with ranges unavailable, but no client may ever have been told anything wrong.

mod damage;
mod departure;
mod members;
mod moves;
mod plan;
mod tiering;
mod transactions;
mod upgrade;
mod weather;

use std::{
    hash::{Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

pub use plan::Plan;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_protocol::FormatLevel;
use rangelog_runtime::simulation::ObjectFaults;
use rustc_hash::FxHasher;

use self::{departure::Departure, plan::Only, weather::Weather};
use super::{PATIENCE, Simulation};
use crate::{actors::one_of, keyed::Keyed, workload::Subject};

/// How a run that passed went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// A hash of every message, write and answer.
    pub digest: u64,
    /// The simulated time that it took.
    pub elapsed: Duration,
    /// How many records were acknowledged.
    pub acknowledged: usize,
    /// How many were handed to subscribers.
    pub delivered: usize,
    /// How many times a record was handed to a queue's worker, or accepted in a share group.
    pub jobs: usize,
    /// How many times a member of a consumer group gained a partition.
    pub gains: usize,
    /// How many times a record of the elastic topic was read.
    pub keyed: usize,
    /// How many records were acknowledged to Kafka's producers, and read by its consumers.
    pub kafka: u64,
    /// How many times a reader of the compacted topic came to its end, and had its table judged.
    pub tables: usize,
    /// How many transactions were committed.
    pub commits: usize,
    /// How many segments were opened.
    pub segments: u64,
}

struct Storm {
    sim: Simulation,
    plan: Plan,
    subject: Subject,
    random: StdRng,
    weather: Weather,
    departure: Option<Departure>,
}

/// Runs a seed. A failure says what went wrong, be it a broken promise or a panic.
pub fn run(seed: u64) -> Result<Report, String> {
    run_plan(&Plan::of(seed))
}

/// As [`run`], for any plan.
pub fn run_plan(plan: &Plan) -> Result<Report, String> {
    let panicked = |panic: Box<dyn std::any::Any + Send>| match panic.downcast::<String>() {
        Ok(message) => *message,
        Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    };
    let run = match plan.only {
        None => Storm::run,
        Some(Only::Transactions) => Storm::run_transactions,
        Some(Only::Members) => Storm::run_members,
    };
    let outcome =
        catch_unwind(AssertUnwindSafe(|| run(Storm::new(plan.clone())))).unwrap_or_else(|it| Err(panicked(it)));
    outcome.map_err(|why| format!("seed {} failed ({plan}): {why}", plan.seed))
}

impl Storm {
    fn new(plan: Plan) -> Self {
        let random = StdRng::seed_from_u64(!plan.seed);
        let (sim, subject) = plan.start();
        Self { sim, plan, subject, random, weather: Weather::default(), departure: None }
    }

    fn run(mut self) -> Result<Report, String> {
        let workers = self.plan.has_workers().then(|| self.sim.start_workers(self.plan.replicas));
        let keyed = self.plan.has_keyed().then(|| self.sim.start_keyed(self.plan.replicas));
        keyed.iter().filter(|_| self.plan.upgraded_last.is_some()).for_each(|keyed| keyed.begin_at_old_level(true));
        keyed.iter().filter(|_| self.plan.reckless).for_each(Keyed::allow_gaps);
        let kafka = self.plan.has_kafka().then(|| self.sim.start_kafka(self.plan.replicas));
        let compacted = self.plan.has_compacted().then(|| self.sim.start_compacted(self.plan.replicas));
        let transactional = self.plan.has_transactions().then(|| self.start_transactional());
        let workload = self.sim.start_workload(&self.subject, &self.plan.load);
        let consumers = self.plan.consumers.then(|| self.sim.start_consumers(&self.subject));
        for strike in 0..self.plan.strikes {
            if strike == self.plan.strikes * 2 / 3 {
                self.finish_upgrade();
            }
            self.change_a_release();
            if self.plan.has_tiering() {
                self.tier_topics();
                self.upset_the_store();
            }
            self.pause();
            if self.plan.damages && self.random.random_ratio(1, 5) {
                self.damage();
            } else {
                self.strike();
            }
            if self.plan.has_moves() && self.random.random_ratio(1, 3) {
                self.reassign();
            }
        }
        self.pause();
        self.sim.objects().set_faults(ObjectFaults::default());
        self.calm();
        let verdict = if self.plan.reckless {
            self.pass(Duration::from_secs(4));
            self.read_what_is_left();
            self.sim.stop_workload(workload)
        } else {
            self.recover();
            assert_eq!(self.sim.metadata().format_level(), FormatLevel::NEWEST, "every node runs this release");
            self.sim.stop_workload(workload).and_then(|()| self.sim.audit(&self.subject))
        };
        let stop = |consumers| self.sim.stop_consumers(consumers, !self.plan.reckless);
        let verdict = verdict.and_then(|()| consumers.map_or(Ok(0), stop));
        let delivered = verdict.map_err(|violations| format!("{violations}\n{}", self.sim.describe()))?;
        let jobs = workers.map_or(Ok(0), |workers| self.sim.stop_workers(workers, !self.plan.reckless));
        let jobs = jobs.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        let keyed = keyed.map_or(Ok(0), |keyed| self.sim.stop_keyed(keyed, !self.plan.reckless));
        let keyed = keyed.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        let kafka = kafka.map_or(Ok(0), |clients| self.sim.stop_kafka(clients));
        let kafka = kafka.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        let tables = compacted.map_or(Ok(0), |compacted| self.sim.stop_compacted(compacted, !self.plan.reckless));
        let tables = tables.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        let commits = transactional.map_or(Ok(0), |transactional| self.sim.stop_transactional(transactional));
        let commits = commits.map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        if !self.plan.reckless && (self.plan.has_compacted() || self.plan.merges_soon()) {
            self.sim.run_until_tidy().map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        }
        if !self.plan.reckless && self.plan.has_tiering() {
            self.sim.run_until_tiered().map_err(|why| format!("{why}\n{}", self.sim.describe()))?;
        }

        let mut digest = FxHasher::default();
        (self.sim.digest(), self.subject.history.operations()).hash(&mut digest);
        Ok(Report {
            digest: digest.finish(),
            elapsed: self.sim.now(),
            acknowledged: self.subject.history.acknowledged(),
            delivered,
            jobs,
            gains: 0,
            keyed,
            kafka,
            tables,
            commits,
            segments: self.sim.metadata().next_segment_id().0,
        })
    }

    /// A random duration, as likely to be milliseconds as seconds, since faults do most harm in each other's wake.
    fn span(&mut self, longest: Duration) -> Duration {
        let scale = one_of(&mut self.random, &[1, 1, 4, 32]);
        self.random.random_range(Duration::ZERO..longest / scale)
    }

    fn pause(&mut self) {
        let pause = self.span(Duration::from_secs(2));
        self.pass(pause);
    }

    /// Ends every fault, and waits until the cluster says that it could stand another.
    fn recover(&mut self) {
        self.calm();
        let all_well = |storm @ Self { sim, .. }: &Self| {
            sim.nodes().all(|node| sim.stays_up(node)) && sim.is_healthy() && storm.is_complete() && !storm.is_moving()
        };
        self.wait_until("the cluster had healed", all_well);
    }

    fn wait_until(&mut self, what: &str, goal: impl Fn(&Self) -> bool) {
        let deadline = self.sim.now() + PATIENCE;
        while !goal(self) {
            assert!(self.sim.now() < deadline, "waited in vain until {what}\n{}", self.sim.describe());
            self.pass(Duration::from_millis(20));
        }
    }

    /// Reads every range through every node. A read may fail, but what it does return enters the history.
    fn read_what_is_left(&mut self) {
        let mut reads = Vec::new();
        for node in self.sim.nodes() {
            let witness = self.subject.through(self.sim.client_of(&[node], Duration::from_secs(1)));
            for range in 0..self.subject.ranges {
                let witness = witness.clone();
                let start = self.subject.history.trimmed(range);
                reads.push(self.sim.spawn(async move { witness.read(range, start, usize::MAX, 1 << 16).await }));
            }
        }
        self.wait_until("the last reads had ended", |_| reads.iter().all(|read| read.is_finished()));
    }
}
