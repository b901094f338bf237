//! Watches the frontend in this process through the seams that any node has: its metrics and its tracing spans.
//!
//! A metrics recorder keeps the samples that Prometheus would put into coarse buckets, and a tracing layer reads the
//! thread's CPU clock whenever it enters or leaves the reconcile span.

use std::{
    cell::Cell,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Result, anyhow};
use metrics::{Counter, Gauge, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use parking_lot::Mutex;
use rangelog_broker::RECONCILE_SPAN;
use rustix::time::{ClockId, clock_gettime};
use tracing::{Subscriber, span::Id};
use tracing_subscriber::{Layer, filter::filter_fn, layer::Context, prelude::*};

const MAX_SAMPLES: usize = 1 << 22;

/// Durations, in the order in which they were measured.
#[derive(Default)]
pub struct Series(Mutex<Vec<Duration>>);

impl Series {
    pub fn push(&self, sample: Duration) {
        let mut samples = self.0.lock();
        if samples.len() < MAX_SAMPLES {
            samples.push(sample);
        }
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    pub fn take(&self) -> Vec<Duration> {
        std::mem::take(&mut self.0.lock())
    }
}

impl HistogramFn for Series {
    fn record(&self, seconds: f64) {
        self.push(Duration::from_secs_f64(seconds));
    }
}

#[derive(Clone, Default)]
pub struct Instruments {
    pub pass: Arc<Series>,
    pub cycle: Arc<Series>,
    pub probing: Arc<Series>,
    pub mailbox_delay: Arc<Series>,
    pub probed_ranges: Arc<AtomicU64>,
    pub cpu_nanoseconds: Arc<AtomicU64>,
    /// Whether a pass was stopped before its end, which happens only to the baseline.
    pub was_cut_off: Arc<AtomicBool>,
}

impl Instruments {
    /// Installs instruments for the whole process, so only one node may run in it at a time.
    pub fn install() -> Result<Self> {
        let instruments = Self::default();
        metrics::set_global_recorder(instruments.clone()).map_err(|_| anyhow!("a metrics recorder is in place"))?;
        let only_reconcile = filter_fn(|span| span.is_span() && span.name() == RECONCILE_SPAN);
        tracing_subscriber::registry().with(only_reconcile).with(instruments.clone()).try_init()?;
        Ok(instruments)
    }

    pub fn reset(&self) {
        [&self.pass, &self.cycle, &self.probing, &self.mailbox_delay].into_iter().for_each(|series| _ = series.take());
        [&self.probed_ranges, &self.cpu_nanoseconds].into_iter().for_each(|counter| counter.store(0, Relaxed));
    }
}

impl Recorder for Instruments {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        match key.name() {
            "rangelog_reconcile_probed_ranges_total" => Counter::from_arc(self.probed_ranges.clone()),
            _ => Counter::noop(),
        }
    }

    fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::noop()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        let series = match key.name() {
            "rangelog_reconcile_pass_seconds" => &self.pass,
            "rangelog_reconcile_cycle_seconds" => &self.cycle,
            "rangelog_reconcile_cycle_probing_seconds" => &self.probing,
            "rangelog_broker_mailbox_delay_seconds" => &self.mailbox_delay,
            _ => return Histogram::noop(),
        };
        Histogram::from_arc(series.clone())
    }
}

thread_local! {
    /// The thread's CPU time when it entered the span. The span is never entered within itself.
    static ENTERED: Cell<u64> = const { Cell::new(0) };
}

impl<S: Subscriber> Layer<S> for Instruments {
    fn on_enter(&self, _: &Id, _: Context<'_, S>) {
        ENTERED.set(thread_cpu_nanoseconds());
    }

    fn on_exit(&self, _: &Id, _: Context<'_, S>) {
        self.cpu_nanoseconds.fetch_add(thread_cpu_nanoseconds() - ENTERED.get(), Relaxed);
    }
}

fn thread_cpu_nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
