//! Owns a node's tasks, so that they end together and none can die unnoticed.

use std::panic::{AssertUnwindSafe, resume_unwind};

use futures::FutureExt;
use rangelog_protocol::NodeLabel;
use tokio::sync::watch;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::Instrument;

#[derive(Default)]
pub(crate) struct Tasks {
    running: TaskTracker,
    stop: CancellationToken,
    failure: watch::Sender<Option<String>>,
}

impl Tasks {
    pub(crate) fn spawn(&self, node: NodeLabel, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        // A token of its own, so that polling this task never contends with the others.
        let (stop, failure) = (self.stop.child_token(), self.failure.clone());
        // Each async layer below would otherwise keep room of its own for the task, which triples its size.
        let task = Box::pin(task);
        let supervised = async move {
            if let Some(Err(_)) = stop.run_until_cancelled(AssertUnwindSafe(task).catch_unwind()).await {
                keep_first(&failure, format!("the {name} task panicked; this is a bug in Rangelog"));
            }
        };
        self.running.spawn(supervised.instrument(tracing::info_span!(parent: None, "node", id = node.0)));
    }

    pub(crate) async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match self.running.spawn_blocking(work).await {
            Ok(value) => value,
            Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
            // The executor is shutting down, and is about to drop the caller too.
            Err(_) => std::future::pending().await,
        }
    }

    pub(crate) fn fail(&self, reason: String) {
        keep_first(&self.failure, reason);
    }

    pub(crate) async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        let reason = failure.wait_for(Option::is_some).await.expect("the sender is ours");
        reason.clone().unwrap_or_default()
    }

    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        self.running.close();
        self.running.wait().await;
    }
}

fn keep_first(failure: &watch::Sender<Option<String>>, reason: String) {
    failure.send_modify(|kept| _ = kept.get_or_insert(reason));
}
