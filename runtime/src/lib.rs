//! Everything that a node takes from the world: disk, network, object store, wall clock, randomness and tasks.
//!
//! The rest of Rangelog reaches these only through a [`Runtime`], so that a whole cluster can run in one thread from
//! a seed. Monotonic time is `tokio::time`, which a simulation pauses. For the same reason, no code may depend on the
//! iteration order of a randomly seeded hash map.

mod acceptor;
mod backoff;
mod coalesce;
pub mod disk;
mod flights;
mod memory;
pub mod network;
pub mod objects;
mod sabotage;
#[cfg(feature = "simulation")]
pub mod simulation;
mod strangers;
mod tasks;
pub mod tls;
mod warning_limiter;
mod watchdog;

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

pub use acceptor::{Accepted, Acceptor};
pub use backoff::Backoff;
pub use coalesce::Coalescer;
pub use flights::Flights;
pub use memory::tune_allocator;
use parking_lot::Mutex;
use rand::{RngExt, rngs::StdRng};
use rangelog_protocol::{FormatLevel, NodeLabel};
pub use sabotage::Sabotage;
pub use strangers::ConnectionSlot;
pub use warning_limiter::WarningLimiter;
pub use watchdog::Watchdog;

use crate::{disk::Disk, network::Network, objects::ObjectStore, tasks::Tasks};

/// A node's clocks.
trait Clock: Send + Sync {
    /// The wall clock, in milliseconds since the Unix epoch. It may jump, so it dates records and never times anything.
    fn now_ms(&self) -> i64;

    /// How long this run has lasted. It never jumps.
    fn uptime(&self) -> Duration;
}

struct SystemClock {
    started: Instant,
}

impl Clock for SystemClock {
    fn now_ms(&self) -> i64 {
        SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as i64)
    }

    fn uptime(&self) -> Duration {
        self.started.elapsed()
    }
}

/// One run of one node's view of the world. Clones share it.
#[derive(Clone)]
pub struct Runtime(Arc<Parts>);

struct Parts {
    label: NodeLabel,
    disk: Arc<dyn Disk>,
    network: Arc<dyn Network>,
    objects: Arc<dyn ObjectStore>,
    clock: Arc<dyn Clock>,
    random: Mutex<StdRng>,
    tasks: Tasks,
    format_level: AtomicU32,
    max_format_level: FormatLevel,
    sabotage: Option<Sabotage>,
}

impl Runtime {
    /// The real network and clock, over `disk` and `objects`.
    pub fn real(label: NodeLabel, disk: Arc<dyn Disk>, objects: Arc<dyn ObjectStore>) -> Self {
        Self(Arc::new(Parts {
            label,
            disk,
            network: Arc::new(network::Tcp),
            objects,
            clock: Arc::new(SystemClock { started: Instant::now() }),
            random: Mutex::new(rand::make_rng()),
            tasks: Tasks::default(),
            format_level: AtomicU32::new(FormatLevel::ONE.0),
            max_format_level: FormatLevel::NEWEST,
            sabotage: None,
        }))
    }

    /// The label of the node that this runtime serves.
    pub fn label(&self) -> NodeLabel {
        self.0.label
    }

    /// The newest format that this node may write to its disk or send: the cluster's level, as far as it has heard.
    pub fn format_level(&self) -> FormatLevel {
        FormatLevel(self.0.format_level.load(Ordering::Acquire))
    }

    /// Raises [`Runtime::format_level`]. The data directory must already turn older releases away.
    pub fn raise_format_level(&self, level: FormatLevel) {
        assert!(level <= self.max_format_level(), "this node cannot read level {level}");
        self.0.format_level.fetch_max(level.0, Ordering::Release);
    }

    /// The newest format that this node reads. A simulated node may stand for an older release.
    pub fn max_format_level(&self) -> FormatLevel {
        self.0.max_format_level
    }

    /// The node's data directory. Its calls block, so make them inside [`Runtime::blocking`].
    pub fn disk(&self) -> &Arc<dyn Disk> {
        &self.0.disk
    }

    /// Runs disk work where it cannot stall other tasks. Dropping the future may or may not cancel the work.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if let Some(delay) = self.0.disk.simulated_delay() {
            tokio::time::sleep(delay).await;
            return work();
        }
        self.0.tasks.blocking(work).await
    }

    /// The network.
    pub fn network(&self) -> &Arc<dyn Network> {
        &self.0.network
    }

    /// The object store.
    pub fn objects(&self) -> &Arc<dyn ObjectStore> {
        &self.0.objects
    }

    /// The wall clock, in milliseconds since the Unix epoch.
    pub fn now_ms(&self) -> i64 {
        self.0.clock.now_ms()
    }

    /// How long this run has lasted.
    pub fn uptime(&self) -> Duration {
        self.0.clock.uptime()
    }

    /// A random number.
    pub fn random(&self) -> u64 {
        self.0.random.lock().random()
    }

    /// Between half of `duration` and all of it, so that nodes do not retry in step.
    pub fn jitter(&self, duration: Duration) -> Duration {
        duration.mul_f64(self.0.random.lock().random_range(0.5..=1.0))
    }

    /// Runs `task` until it ends or the node stops. If it panics, the node fails: see [`Runtime::failed`].
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        self.0.tasks.spawn(self.label(), name, Box::pin(task));
    }

    /// Declares that the node cannot go on. The first reason is kept.
    pub fn fail(&self, reason: impl Into<String>) {
        self.0.tasks.fail(reason.into());
    }

    /// Waits until the node cannot go on, and says why.
    pub async fn failed(&self) -> String {
        self.0.tasks.failed().await
    }

    /// Ends every task, and waits for them and for disk work in progress.
    pub async fn stop(&self) {
        self.0.tasks.stop().await;
    }

    /// A counter of this node. Metrics are labelled by node because several may share a process.
    pub fn counter(&self, name: &'static str) -> metrics::Counter {
        metrics::counter!(name, "node" => self.label().to_string())
    }

    /// A gauge of this node.
    pub fn gauge(&self, name: &'static str) -> metrics::Gauge {
        metrics::gauge!(name, "node" => self.label().to_string())
    }

    /// A histogram of this node.
    pub fn histogram(&self, name: &'static str) -> metrics::Histogram {
        metrics::histogram!(name, "node" => self.label().to_string())
    }
}
