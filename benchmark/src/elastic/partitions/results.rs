//! The turns of each topic, reduced to medians and set beside those of the fixed topic.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{RECORD_BYTES, Shape};
use crate::{
    cluster::{Cluster, Usage},
    report::{Bound, Figure, Report, Row, Unit, median, spread},
};

const MIN_RATIO: f64 = 0.9;
/// Consumers may fetch a little more than was produced, since a batch that one fetch cuts short comes again.
const MAX_FETCHED_SHARE: f64 = 1.05;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clients {
    Producers,
    Consumers,
    LoneConsumer,
    NativeProducers,
}

impl Clients {
    fn name(self) -> &'static str {
        match self {
            Self::Producers => "Kafka producers",
            Self::Consumers => "Kafka consumers",
            Self::LoneConsumer => "Kafka consumer of one partition",
            Self::NativeProducers => "native producers",
        }
    }
}

/// One turn of one topic.
pub struct Sample {
    pub records: u64,
    pub elapsed: Duration,
    /// The CPU time that all nodes together spent.
    pub cpu: Option<Duration>,
    /// For consumers, the bytes of the batches that they fetched over those that were produced.
    pub fetched_share: Option<f64>,
}

impl Sample {
    fn rate(&self) -> f64 {
        self.records as f64 / self.elapsed.as_secs_f64()
    }
}

pub struct Stopwatch<'a> {
    cluster: &'a Cluster,
    usage: Vec<Option<Usage>>,
    began: Instant,
}

impl<'a> Stopwatch<'a> {
    pub fn start(cluster: &'a Cluster) -> Self {
        Self { cluster, usage: cluster.usage(), began: Instant::now() }
    }

    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn stop(self, records: u64) -> Sample {
        let elapsed = self.elapsed();
        let usages = self.usage.into_iter().zip(self.cluster.usage());
        let cpu = usages.map(|(from, to)| Some(to?.cpu.saturating_sub(from?.cpu))).sum();
        Sample { records, elapsed, cpu, fetched_share: None }
    }
}

/// The samples by clients and kind of batch, and then by topic. Each list is in the order of the turns.
#[derive(Default)]
pub struct Results(BTreeMap<(Clients, &'static str), BTreeMap<Shape, Vec<Sample>>>);

impl Results {
    pub(super) fn add(&mut self, clients: Clients, batches: &'static str, shape: Shape, sample: Sample) {
        self.0.entry((clients, batches)).or_default().entry(shape).or_default().push(sample);
    }

    pub fn report(&self, report: &mut Report) {
        for (&(clients, batches), by_shape) in &self.0 {
            for (&shape, samples) in by_shape {
                let rates = || samples.iter().map(Sample::rate);
                let ratios = Vec::from_iter(rates().zip(&by_shape[&Shape::Fixed]).map(|(rate, it)| rate / it.rate()));
                let ratios = if shape == Shape::Fixed { Vec::new() } else { ratios };
                let ratio = median(Unit::Ratio, ratios.iter().copied());
                let cpu = samples.iter().filter_map(|it| Some(it.cpu?.as_secs_f64() / it.records as f64));
                let fetched =
                    Figure::new(Unit::Ratio, samples.iter().filter_map(|it| it.fetched_share).reduce(f64::max));
                let row = Row::default()
                    .text("clients", clients.name())
                    .text("batches", batches)
                    .text("topic", shape.name())
                    .figure("throughput", median(Unit::BytesPerSecond, rates().map(|it| it * RECORD_BYTES as f64)))
                    .figure("spread", spread(rates()))
                    .figure("over fixed", ratio)
                    .figure("its spread", spread(ratios))
                    .figure("CPU per record", median(Unit::Seconds, cpu))
                    .figure("fetched over produced", fetched);
                report.row("Elastic topics beside a fixed one", row);

                let what = format!("{}, {batches}, {}", clients.name(), shape.name());
                if shape != Shape::Fixed && matches!(clients, Clients::Producers | Clients::Consumers) {
                    report.target(format!("{what}: rate over the fixed topic's"), ratio, Bound::AtLeast(MIN_RATIO));
                }
                if shape != Shape::Fixed && clients == Clients::Consumers {
                    report.target(format!("{what}: fetched over produced"), fetched, Bound::AtMost(MAX_FETCHED_SHARE));
                }
            }
        }
    }
}
