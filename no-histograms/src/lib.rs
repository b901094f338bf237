//! Histograms that keep nothing, for openraft's statistics.
//!
//! openraft fills them even without its feature `runtime-stats`, which alone could show them. The crate that it asks for
//! builds 25 MiB of tables on first use, which is more than all the rest of an idle node.

use std::marker::PhantomData;

/// It drops every sample.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram<T = ()>(PhantomData<T>);

impl<T> Histogram<T> {
    /// An empty one.
    pub fn new() -> Self {
        Self(PhantomData)
    }

    /// Drops a sample.
    pub fn record(&mut self, _value: u64) {}

    /// Drops several.
    pub fn record_n(&mut self, _value: u64, _count: u64) {}

    /// Those of no samples.
    pub fn percentile_stats(&self) -> PercentileStats {
        PercentileStats::default()
    }
}

/// A count of samples, and their percentiles.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names are those that openraft reads")]
pub struct PercentileStats {
    pub samples: u64,
    pub p0_1: u64,
    pub p1: u64,
    pub p5: u64,
    pub p10: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub p99_9: u64,
}

impl std::fmt::Display for PercentileStats {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("not kept")
    }
}

/// A chart of nothing.
#[derive(Default)]
pub struct AsciiChart;

impl AsciiChart {
    /// An empty one.
    pub fn new() -> Self {
        Self
    }

    /// Leaves it as it is.
    pub fn add(self, _name: &str, _histogram: Histogram) -> Self {
        self
    }

    /// Its text.
    pub fn detailed(&self) -> &'static str {
        ""
    }
}
