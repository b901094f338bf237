//! Owns a node's tasks, so that they end together and none can die unnoticed.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, resume_unwind},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::Poll,
};

use futures::{FutureExt, future::BoxFuture};
use rangelog_protocol::NodeLabel;
use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;
use tracing::{Instrument, Span};

#[derive(Default)]
pub(crate) struct Tasks {
    running: TaskTracker,
    stop: Arc<Stop>,
    failure: watch::Sender<Option<String>>,
    /// Names the node in the log. All tasks share it, since a span would be much of what a small task costs.
    span: OnceLock<Span>,
}

/// A `CancellationToken` would take several locks at every poll of every task. This reads one flag.
#[derive(Default)]
struct Stop {
    is_wanted: AtomicBool,
    wake: Notify,
}

impl Tasks {
    /// The task is boxed, or each async layer below would keep room of its own for it, which triples its size. That also
    /// spares the build a copy of the executor's code for each kind of task.
    pub(crate) fn spawn(&self, node: NodeLabel, name: &'static str, task: BoxFuture<'static, ()>) {
        let stop = self.stop.clone();
        let failure = self.failure.clone();
        let mut task = AssertUnwindSafe(task).catch_unwind();
        let supervised = async move {
            let mut woken = pin!(stop.wake.notified());
            let mut is_armed = false;
            let outcome = poll_fn(|context| {
                // A task's waker never changes. It is registered before the flag is read, so no stop is missed.
                if !std::mem::replace(&mut is_armed, true) {
                    _ = woken.as_mut().poll(context);
                }
                if stop.is_wanted.load(Ordering::SeqCst) { Poll::Ready(Ok(())) } else { task.poll_unpin(context) }
            });
            if outcome.await.is_err() {
                keep_first(&failure, format!("the {name} task panicked; this is a bug in Rangelog"));
            }
        };
        let span = self.span.get_or_init(|| tracing::info_span!(parent: None, "node", id = node.0));
        self.running.spawn(supervised.instrument(span.clone()));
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
        self.stop.is_wanted.store(true, Ordering::SeqCst);
        self.stop.wake.notify_waiters();
        self.running.close();
        self.running.wait().await;
    }
}

fn keep_first(failure: &watch::Sender<Option<String>>, reason: String) {
    failure.send_modify(|kept| _ = kept.get_or_insert(reason));
}
