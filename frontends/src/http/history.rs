//! The node's last minutes, for the dashboard's plots: differences between readings of its own metrics.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use rangelog_protocol::NodeLabel;
use rangelog_runtime::Runtime;
use serde::Serialize;
use tokio::{sync::watch, time::Instant};

use super::recorder;

const INTERVAL: Duration = Duration::from_secs(2);
const SAMPLES_KEPT: usize = 150;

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

/// Oldest first.
pub(super) type History = watch::Receiver<VecDeque<Sample>>;

pub(super) fn start(runtime: &Runtime) -> History {
    let (samples, history) = watch::channel(VecDeque::new());
    let node = runtime.clone();
    runtime.spawn("metrics history", async move {
        let read = || Some((Instant::now(), Reading::parse(&recorder::render()?, node.label())));
        let Some(mut last) = read() else { return };
        loop {
            tokio::time::sleep(INTERVAL).await;
            let Some(next) = read() else { return };
            let sample = next.1.since(&last.1, next.0 - last.0, node.now_ms());
            samples.send_modify(|samples| {
                samples.drain(..(samples.len() + 1).saturating_sub(SAMPLES_KEPT));
                samples.push_back(sample);
            });
            last = next;
        }
    });
    history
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
}
