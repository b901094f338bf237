//! Repeats of one measurement, reduced to a median and a spread.

use super::{generator::Run, workload::Workload};
use crate::report::{Figure, Row, Unit, median, spread};

/// The repeats of one workload on one system.
pub struct Runs {
    pub workload: Workload,
    pub runs: Vec<Run>,
}

impl Runs {
    pub fn records_per_second(&self) -> Figure {
        median(Unit::Count, self.rates())
    }

    pub fn throughput(&self) -> Figure {
        median(Unit::BytesPerSecond, self.rates().map(|rate| rate * self.workload.record_bytes as f64))
    }

    pub fn latency(&self, quantile: f64) -> Figure {
        median(Unit::Seconds, self.runs.iter().filter_map(|run| Some(run.latency.quantile(quantile)?.as_secs_f64())))
    }

    pub fn delivery(&self, quantile: f64) -> Figure {
        median(Unit::Seconds, self.runs.iter().filter_map(|run| Some(run.delivery.quantile(quantile)?.as_secs_f64())))
    }

    /// The CPU time that all nodes together spent on a record.
    pub fn cpu_per_record(&self) -> Figure {
        let per_record = |run: &Run| {
            let spent = run.usage.iter().map(|usage| usage.map(|(from, to)| (to.cpu - from.cpu).as_secs_f64()));
            Some(spent.sum::<Option<f64>>()? / run.records as f64)
        };
        median(Unit::Seconds, self.runs.iter().filter_map(per_record))
    }

    /// The most memory that any node used, in any of the repeats.
    pub fn peak_memory(&self) -> Figure {
        let usages = self.runs.iter().flat_map(|run| run.usage.iter().flatten());
        Figure::bytes(usages.map(|(_, to)| to.peak_resident_bytes).max())
    }

    pub fn to_row(&self, system: &str) -> Row {
        let generator = |run: &Run| Some(run.generator_cpu?.div_duration_f64(run.elapsed));
        let records_per_gb = 1e9 / self.workload.record_bytes as f64;
        self.heading(system)
            .figure("records/s", self.records_per_second())
            .figure("spread", spread(self.rates()))
            .figure("throughput", self.throughput())
            .figure("p50", self.latency(0.5))
            .figure("p99", self.latency(0.99))
            .figure("CPU per record", self.cpu_per_record())
            .figure("CPU per GB", Figure::new(Unit::Seconds, self.cpu_per_record().value.map(|it| it * records_per_gb)))
            .figure("peak memory", self.peak_memory())
            .figure("generator CPU", median(Unit::Cores, self.runs.iter().filter_map(generator)))
    }

    pub fn to_delivery_row(&self, system: &str) -> Row {
        self.heading(system).figure("p50", self.delivery(0.5)).figure("p99", self.delivery(0.99))
    }

    fn heading(&self, system: &str) -> Row {
        Row::default().text("workload", self.workload.name).text("system", system)
    }

    fn rates(&self) -> impl Iterator<Item = f64> {
        self.runs.iter().map(|run| run.records as f64 / run.elapsed.as_secs_f64())
    }
}
