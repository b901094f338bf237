//! The simulated world: turmoil's network and time, a disk that can lose power, and a clock that can jump.

mod disk;
mod loopback;
mod objects;

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering},
    },
    time::Duration,
};

pub use disk::{Counts, SimDisk, Snapshot};
use futures::future::BoxFuture;
pub use loopback::Loopback;
pub use objects::{ObjectFaults, SimObjects};
use parking_lot::Mutex;
use rand::{SeedableRng, rngs::StdRng};
use rangelog_protocol::{FormatLevel, NodeLabel};
use tokio::time::Instant;
use turmoil::net::{TcpListener, TcpStream};

use crate::{
    Clock, Parts, Runtime, Sabotage,
    network::{Listener, Network, Stream},
    tasks::Tasks,
};

/// What the wall clock shows when a simulation starts.
pub const EPOCH_MS: i64 = 1_800_000_000_000;

/// What a simulated node keeps from one run to the next, and the handles by which a test does harm to it.
#[derive(Clone)]
pub struct Machine {
    /// The label of the node on this machine.
    pub label: NodeLabel,
    /// Its disk.
    pub disk: SimDisk,
    /// Its network: turmoil's, unless a test puts another in its place.
    pub network: Arc<dyn Network>,
    /// Its object store, which is its own unless a test gives several machines the same one.
    pub objects: SimObjects,
    /// The safeguard that its runs leave out.
    pub sabotage: Option<Sabotage>,
    /// The newest format that its runs read. A lower one stands for an older release.
    pub max_format_level: FormatLevel,
    jumps: Arc<Jumps>,
    seeds: Arc<Mutex<StdRng>>,
}

impl Machine {
    /// A machine with an empty disk. All that is random about it follows from `seed`.
    pub fn new(label: NodeLabel, seed: u64) -> Self {
        Self {
            label,
            disk: SimDisk::new(seed),
            network: Arc::new(Turmoil),
            objects: SimObjects::new(seed),
            sabotage: None,
            max_format_level: FormatLevel::NEWEST,
            jumps: Arc::default(),
            seeds: Arc::new(Mutex::new(StdRng::seed_from_u64(seed))),
        }
    }

    /// Moves the wall clock, forwards or back.
    pub fn jump_clock(&self, by_ms: i64) {
        self.jumps.skew_ms.fetch_add(by_ms, Ordering::Relaxed);
    }

    /// Moves the wall clock and the uptime on together, as if that time had passed. Timers do not notice.
    pub fn skip_time(&self, ms: u64) {
        self.jump_clock(ms as i64);
        self.jumps.skipped_ms.fetch_add(ms, Ordering::Relaxed);
    }

    /// The runtime of a new run. Call it on a turmoil host or, if no network is needed, in any tokio test.
    pub fn boot(&self) -> Runtime {
        self.boot_at(turmoil::sim_elapsed().unwrap_or_default())
    }

    /// As [`Machine::boot`], in a simulation that keeps its own time and has run for `elapsed`.
    pub fn boot_at(&self, elapsed: Duration) -> Runtime {
        let booted_ms = EPOCH_MS + elapsed.as_millis() as i64;
        Runtime(Arc::new(Parts {
            label: self.label,
            disk: self.disk.mount(),
            network: self.network.clone(),
            objects: Arc::new(self.objects.clone()),
            clock: Arc::new(SimClock { booted: Instant::now(), booted_ms, jumps: self.jumps.clone() }),
            random: Mutex::new(StdRng::from_rng(&mut *self.seeds.lock())),
            tasks: Tasks::default(),
            format_level: AtomicU32::new(FormatLevel::ONE.0),
            max_format_level: self.max_format_level,
            sabotage: self.sabotage,
        }))
    }
}

#[derive(Default)]
struct Jumps {
    skew_ms: AtomicI64,
    skipped_ms: AtomicU64,
}

struct SimClock {
    booted: Instant,
    booted_ms: i64,
    jumps: Arc<Jumps>,
}

impl Clock for SimClock {
    fn now_ms(&self) -> i64 {
        self.booted_ms + self.booted.elapsed().as_millis() as i64 + self.jumps.skew_ms.load(Ordering::Relaxed)
    }

    fn uptime(&self) -> Duration {
        self.booted.elapsed() + Duration::from_millis(self.jumps.skipped_ms.load(Ordering::Relaxed))
    }
}

struct Turmoil;

impl Network for Turmoil {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move { Ok(Box::new(TcpStream::connect(address).await?) as _) })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move { Ok(Box::new(TcpListener::bind(address).await?) as _) })
    }
}

impl Listener for TcpListener {
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        Box::pin(async move { TcpListener::accept(self).await.map(|(stream, from)| (Box::new(stream) as _, from)) })
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }
}
