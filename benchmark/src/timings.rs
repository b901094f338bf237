//! A distribution of durations, to three digits, in constant memory.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Anything longer counts as this long.
const LONGEST: Duration = Duration::from_secs(7200);

#[derive(Clone)]
pub struct Timings(Histogram<u64>);

impl Default for Timings {
    fn default() -> Self {
        Self(Histogram::new_with_max(LONGEST.as_nanos() as u64, 3).expect("the bounds are valid"))
    }
}

impl Timings {
    pub fn record(&mut self, duration: Duration) {
        self.0.saturating_record(duration.min(LONGEST).as_nanos() as u64);
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// Gives `None` if there are no samples, so that an empty measurement does not pass for a time of zero.
    pub fn quantile(&self, quantile: f64) -> Option<Duration> {
        (!self.0.is_empty()).then(|| Duration::from_nanos(self.0.value_at_quantile(quantile)))
    }

    pub fn p50(&self) -> Option<Duration> {
        self.quantile(0.5)
    }

    pub fn p99(&self) -> Option<Duration> {
        self.quantile(0.99)
    }

    pub fn max(&self) -> Option<Duration> {
        self.quantile(1.0)
    }
}

impl FromIterator<Duration> for Timings {
    fn from_iter<I: IntoIterator<Item = Duration>>(durations: I) -> Self {
        let mut timings = Self::default();
        durations.into_iter().for_each(|duration| timings.record(duration));
        timings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_good_to_three_digits_and_absent_without_samples() {
        let timings: Timings = (1..=1000).map(Duration::from_millis).collect();
        let millis = [timings.p50(), timings.p99(), timings.max()].map(|it| it.unwrap().as_millis());
        assert_eq!(millis, [500, 990, 1000]);
        assert_eq!(Timings::default().p99(), None);
    }
}
