//! The shapes of load that every system is given.

use std::fmt;

/// Connection N writes to range N modulo `ranges`, and keeps `in_flight` batches unanswered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workload {
    pub name: &'static str,
    pub record_bytes: usize,
    pub batch: u32,
    pub connections: u32,
    pub in_flight: u32,
    pub ranges: u32,
    /// Batches a second on each connection. Without it, a batch leaves whenever one is answered.
    pub rate: Option<u32>,
    /// Reader N waits at the tail of range N modulo `ranges`.
    pub readers: u32,
}

pub const BULK: Workload = Workload::new("bulk", [1024, 256], [6, 5], 6);
pub const BATCHED: Workload = Workload::new("batched", [256, 100], [16, 1], 6);
pub const SINGLE: Workload = Workload::new("single", [100, 1], [128, 1], 6);
pub const WIDE: Workload = Workload::new("wide", [1024, 4], [240, 1], 240);
pub const NARROW: Workload = Workload { name: "wide, on 6 ranges", ranges: 6, ..WIDE };
pub const LATENCY: Workload = Workload::new("latency", [100, 1], [1, 1], 1);
pub const PACED: Workload = Workload { name: "latency at 500/s", rate: Some(500), ..LATENCY };
/// Its rate is set from what Kafka reaches in the same run.
pub const DELIVERY: Workload =
    Workload { name: "batched, at half of Kafka's rate", readers: BATCHED.ranges, ..BATCHED };

impl Workload {
    const fn new(
        name: &'static str,
        [bytes, batch]: [u32; 2],
        [connections, in_flight]: [u32; 2],
        ranges: u32,
    ) -> Self {
        Self { name, record_bytes: bytes as usize, batch, connections, in_flight, ranges, rate: None, readers: 0 }
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, record_bytes, batch, connections, in_flight, ranges, .. } = self;
        let [many_connections, many_ranges] = [connections, ranges].map(|&count| if count == 1 { "" } else { "s" });
        write!(f, "{name} is {record_bytes} B × {batch} a batch, {connections} connection{many_connections}")?;
        write!(f, " × {in_flight} in flight, {ranges} range{many_ranges}")?;
        if self.readers > 0 { write!(f, ", {} readers at the tail of one range each", self.readers) } else { Ok(()) }
    }
}
