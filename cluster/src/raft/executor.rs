//! Runs openraft on a node's [`Runtime`], so that its tasks end with the node and its randomness follows the seed.
//!
//! openraft asks for both through functions without a receiver, so the runtime travels in a task-local.

use std::time::Duration;

use openraft::{AsyncRuntime, TokioRuntime};
use rand::{SeedableRng, rngs::StdRng};
use rangelog_runtime::Runtime;
use tokio::sync::oneshot;

tokio::task_local! {
    static NODE: Runtime;
}

/// Runs `future`, and every task that openraft starts from it, as a part of `runtime`'s node.
pub(super) fn within<F: Future>(runtime: &Runtime, future: F) -> impl Future<Output = F::Output> + use<F> {
    NODE.scope(runtime.clone(), future)
}

#[derive(Debug)]
pub(crate) struct Executor(TokioRuntime);

impl AsyncRuntime for Executor {
    type JoinError = oneshot::error::RecvError;
    type JoinHandle<T: Send + 'static> = oneshot::Receiver<T>;
    type ThreadLocalRng = StdRng;

    type Sleep = <TokioRuntime as AsyncRuntime>::Sleep;
    type Instant = <TokioRuntime as AsyncRuntime>::Instant;
    type TimeoutError = <TokioRuntime as AsyncRuntime>::TimeoutError;
    type Timeout<R, T: Future<Output = R> + Send> = <TokioRuntime as AsyncRuntime>::Timeout<R, T>;
    type Mpsc = <TokioRuntime as AsyncRuntime>::Mpsc;
    type Watch = <TokioRuntime as AsyncRuntime>::Watch;
    type Oneshot = <TokioRuntime as AsyncRuntime>::Oneshot;
    type Mutex<T: Send + 'static> = <TokioRuntime as AsyncRuntime>::Mutex<T>;

    fn spawn<T>(future: T) -> Self::JoinHandle<T::Output>
    where
        T: Future + Send + 'static,
        T::Output: Send + 'static,
    {
        let (done, handle) = oneshot::channel();
        let future = Box::pin(future);
        NODE.with(|node| node.spawn("raft", within(node, async move { _ = done.send(future.await) })));
        handle
    }

    /// A panic fails the whole node by itself, so a task that gave no result counts as cancelled.
    fn is_panic(_: &Self::JoinError) -> bool {
        false
    }

    fn thread_rng() -> StdRng {
        StdRng::seed_from_u64(NODE.with(Runtime::random))
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        TokioRuntime::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        TokioRuntime::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R> + Send>(duration: Duration, future: F) -> Self::Timeout<R, F> {
        TokioRuntime::timeout(duration, future)
    }

    fn timeout_at<R, F: Future<Output = R> + Send>(deadline: Self::Instant, future: F) -> Self::Timeout<R, F> {
        TokioRuntime::timeout_at(deadline, future)
    }

    fn new(threads: usize) -> Self {
        Self(TokioRuntime::new(threads))
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, future: F) -> T {
        self.0.block_on(future)
    }
}
