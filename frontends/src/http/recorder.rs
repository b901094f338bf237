//! The process's one metrics recorder. Nodes that share a process share it, and are told apart by a `node` label.

use std::{sync::LazyLock, time::Duration};

use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use rangelog_runtime::Runtime;

/// A histogram keeps each sample until the next upkeep, so this bounds its memory when nothing scrapes.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

/// From a mailbox's delay, which is microseconds, to a reconcile cycle, which may be minutes.
const SECONDS: [f64; 26] = [
    1e-6, 2.5e-6, 5e-6, 1e-5, 2.5e-5, 5e-5, 1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0,
];

/// `None` if the program that runs this node has installed a recorder of its own.
static RECORDER: LazyLock<Option<PrometheusHandle>> = LazyLock::new(|| {
    let counts: Vec<f64> = (0..=13).map(|power| 4_f64.powi(power)).collect();
    PrometheusBuilder::new()
        .set_buckets(&counts)
        .and_then(|builder| builder.set_buckets_for_metric(Matcher::Suffix("_seconds".to_owned()), &SECONDS))
        .expect("neither list of buckets is empty")
        .install_recorder()
        .ok()
});

/// Installs the recorder unless that is done, and keeps it up while `runtime` runs.
pub(super) fn start(runtime: &Runtime) {
    let Some(recorder) = RECORDER.as_ref() else { return };
    super::catalog::announce(runtime);
    runtime.spawn("metrics upkeep", async move {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            recorder.run_upkeep();
        }
    });
}

/// Every metric of the process, in Prometheus's text format.
pub(super) fn render() -> Option<String> {
    RECORDER.as_ref().map(PrometheusHandle::render)
}
