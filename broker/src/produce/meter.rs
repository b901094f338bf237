//! The metrics of produces, as this frontend's clients see them.

use std::sync::Arc;

use rangelog_protocol::Result;
use rangelog_runtime::Runtime;
use tokio::time::Instant;

use super::{Appended, WritePath};

pub(super) struct Meters {
    records: metrics::Counter,
    bytes: metrics::Counter,
    failures: metrics::Counter,
    seconds: metrics::Histogram,
}

impl Meters {
    pub fn new(runtime: &Runtime) -> Self {
        Self {
            records: runtime.counter("rangelog_produced_records_total"),
            bytes: runtime.counter("rangelog_produced_bytes_total"),
            failures: runtime.counter("rangelog_produce_failures_total"),
            seconds: runtime.histogram("rangelog_produce_seconds"),
        }
    }
}

/// Starts timing an admitted batch. The caller passes the batch's outcome to the closure, which records the metrics.
pub(super) fn start(writes: &Arc<WritePath>, records: u32, bytes: usize) -> impl FnOnce(&Result<Appended>) + use<> {
    let writes = writes.clone();
    let admitted = Instant::now();
    move |outcome| {
        let meters = &writes.meters;
        if outcome.is_err() {
            return meters.failures.increment(1);
        }
        meters.records.increment(records.into());
        meters.bytes.increment(bytes as u64);
        meters.seconds.record(admitted.elapsed());
    }
}
