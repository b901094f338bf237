//! The metrics of produces, as this frontend's clients see them.

use rangelog_protocol::batch::Batch;
use rangelog_runtime::Runtime;
use tokio::time::Instant;

use crate::Broker;

pub(crate) struct Meters {
    records: metrics::Counter,
    bytes: metrics::Counter,
    failures: metrics::Counter,
    seconds: metrics::Histogram,
}

impl Meters {
    pub(crate) fn new(runtime: &Runtime) -> Self {
        Self {
            records: runtime.counter("rangelog_produced_records_total"),
            bytes: runtime.counter("rangelog_produced_bytes_total"),
            failures: runtime.counter("rangelog_produce_failures_total"),
            seconds: runtime.histogram("rangelog_produce_seconds"),
        }
    }
}

/// Starts the clock for a batch that has been admitted. What it returns is to be told whether it was stored.
pub(super) fn start(broker: &Broker, batch: &Batch) -> impl FnOnce(bool) + use<> {
    let broker = broker.clone();
    let admitted = Instant::now();
    let records = batch.span();
    let bytes = batch.bytes().len();
    move |is_stored| {
        let meters = &broker.0.produces;
        if !is_stored {
            return meters.failures.increment(1);
        }
        meters.records.increment(records.into());
        meters.bytes.increment(bytes as u64);
        meters.seconds.record(admitted.elapsed());
    }
}
