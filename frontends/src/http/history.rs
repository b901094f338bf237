//! The node's last hour, for the console's charts: differences between readings of its own metrics.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use rangelog_protocol::NodeLabel;
use rangelog_runtime::Runtime;
use serde::Serialize;
use tokio::{sync::watch, time::Instant};

use super::{Observed, recorder};

const INTERVAL: Duration = Duration::from_secs(2);
/// Five minutes of them.
const SAMPLES_KEPT: usize = 150;
/// What is older is kept in samples that are this many times as long, and so are the lags.
const COARSENESS: usize = 5;
const COARSE_SAMPLES_KEPT: usize = 360;

/// What happened between two readings. Rates are per second, and times are seconds, or `None` if nothing was timed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Sample {
    at_ms: i64,
    produced_records: f64,
    stored_records: f64,
    produced_bytes: f64,
    fetched_bytes: f64,
    produce_p50: Option<f64>,
    produce_p99: Option<f64>,
    reconcile_pass: Option<f64>,
    reconcile_cycle: Option<f64>,
}

/// Each list has its oldest first.
#[derive(Default)]
pub(super) struct Samples {
    fine: VecDeque<Sample>,
    coarse: VecDeque<Sample>,
}

impl Samples {
    /// Oldest first: the coarse ones up to where the fine ones begin.
    pub fn all(&self) -> impl Iterator<Item = &Sample> {
        let fine_from = self.fine.front().map_or(i64::MAX, |sample| sample.at_ms);
        self.coarse.iter().filter(move |sample| sample.at_ms < fine_from).chain(&self.fine)
    }
}

pub(super) type History = watch::Receiver<Samples>;

pub(super) fn start(runtime: &Runtime, observed: Arc<dyn Observed>) -> History {
    let (samples, history) = watch::channel(Samples::default());
    let node = runtime.clone();
    runtime.spawn("metrics history", async move {
        let read = || Some(Arc::new((Instant::now(), Reading::parse(&recorder::render()?, node.label()))));
        let Some(mut last) = read() else { return };
        let mut last_coarse = last.clone();
        for tick in 1_usize.. {
            tokio::time::sleep(INTERVAL).await;
            let Some(next) = read() else { return };
            let since = |earlier: &(Instant, Reading)| next.1.since(&earlier.1, next.0 - earlier.0, node.now_ms());
            samples.send_modify(|samples| push(&mut samples.fine, since(&last), SAMPLES_KEPT));
            if tick.is_multiple_of(COARSENESS) {
                samples.send_modify(|samples| push(&mut samples.coarse, since(&last_coarse), COARSE_SAMPLES_KEPT));
                last_coarse = next.clone();
                if let Some(backend) = observed.backend() {
                    backend.delivery.note_lags().await;
                }
            }
            last = next;
        }
    });
    history
}

fn push(samples: &mut VecDeque<Sample>, sample: Sample, kept: usize) {
    samples.drain(..(samples.len() + 1).saturating_sub(kept));
    samples.push_back(sample);
}

/// One node's series by name, each as pairs of a bucket's upper bound and a value. All but buckets have one pair.
struct Reading(BTreeMap<String, Vec<(f64, f64)>>);

impl Reading {
    fn parse(text: &str, node: NodeLabel) -> Self {
        let mut series = BTreeMap::<_, Vec<_>>::new();
        let label = format!("{{node=\"{node}\"");
        for (name, rest) in text.lines().filter_map(|line| line.split_once(&label)) {
            let bound = rest.split('"').nth(1).and_then(|bound| bound.parse().ok()).unwrap_or(f64::INFINITY);
            let value = rest.rsplit(' ').next().and_then(|value| value.parse().ok()).unwrap_or(0.0);
            series.entry(name.to_owned()).or_default().push((bound, value));
        }
        Self(series)
    }

    fn since(&self, earlier: &Self, elapsed: Duration, at_ms: i64) -> Sample {
        let rises = |name: &str| {
            let before = |index| earlier.0.get(name).and_then(|pairs| pairs.get(index)).map_or(0.0, |&(_, it)| it);
            let pairs = self.0.get(name).into_iter().flatten().enumerate();
            Vec::from_iter(pairs.map(|(index, &(bound, value)): (usize, _)| (bound, value - before(index))))
        };
        let rise = |name: &str| rises(name).first().map_or(0.0, |&(_, rise)| rise);
        let rate = |name| rise(name) / elapsed.as_secs_f64();
        let mean = |name| {
            let count = rise(&format!("{name}_count"));
            (count > 0.0).then(|| rise(&format!("{name}_sum")) / count)
        };
        let produces = rises("rangelog_produce_seconds_bucket");
        Sample {
            at_ms,
            produced_records: rate("rangelog_produced_records_total"),
            stored_records: rate("rangelog_stored_records_total"),
            produced_bytes: rate("rangelog_produced_bytes_total"),
            fetched_bytes: rate("rangelog_fetched_bytes_total"),
            produce_p50: quantile(&produces, 0.5),
            produce_p99: quantile(&produces, 0.99),
            reconcile_pass: mean("rangelog_reconcile_pass_seconds"),
            reconcile_cycle: mean("rangelog_reconcile_cycle_seconds"),
        }
    }
}

/// Interpolates within cumulative buckets, as Prometheus does.
fn quantile(buckets: &[(f64, f64)], share: f64) -> Option<f64> {
    let rank = buckets.last().filter(|&&(_, all)| all > 0.0)?.1 * share;
    let index = buckets.iter().position(|&(_, count)| count >= rank)?;
    let (low, below) = index.checked_sub(1).map_or((0.0, 0.0), |it| buckets[it]);
    let (high, upto) = buckets[index];
    Some(if high.is_finite() { low + (high - low) * (rank - below) / (upto - below) } else { low })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(records: u32, [quick, slow]: [u32; 2]) -> Reading {
        let text = format!(
            "rangelog_produced_records_total{{node=\"11\"}} 99999\n\
             rangelog_produced_records_total{{node=\"1\"}} {records}\n\
             rangelog_produce_seconds_bucket{{node=\"1\",le=\"1\"}} {quick}\n\
             rangelog_produce_seconds_bucket{{node=\"1\",le=\"3\"}} {slow}\n\
             rangelog_produce_seconds_bucket{{node=\"1\",le=\"+Inf\"}} {slow}\n"
        );
        Reading::parse(&text, NodeLabel(1))
    }

    #[test]
    fn a_sample_tells_only_of_this_node_and_of_the_time_between_two_readings() {
        let sample = reading(700, [1000, 1100]).since(&reading(100, [1000, 1000]), INTERVAL, 0);
        assert_eq!((sample.produced_records, sample.produce_p50, sample.reconcile_pass), (300.0, Some(2.0), None));
        assert_eq!(reading(700, [5, 5]).since(&reading(700, [5, 5]), INTERVAL, 0).produce_p99, None);
    }

    #[test]
    fn an_hour_is_covered_once_and_its_last_minutes_finely() {
        let mut samples = Samples::default();
        for tick in 1..=5000 {
            let sample = reading(0, [0, 0]).since(&reading(0, [0, 0]), INTERVAL, tick as i64 * 2000);
            push(&mut samples.fine, sample, SAMPLES_KEPT);
            if tick % COARSENESS == 0 {
                push(&mut samples.coarse, sample, COARSE_SAMPLES_KEPT);
            }
        }
        let times = Vec::from_iter(samples.all().map(|sample| sample.at_ms / 1000));
        assert!(times.is_sorted_by(|earlier, later| earlier < later));
        assert_eq!((times[0], times[times.len() - 2], times.len()), (10_000 - 3590, 9998, 480));
    }
}
