//! Keeps long work on records away from the threads that run tasks, where it could delay a heartbeat.

use std::sync::Arc;

use rangelog_protocol::batch::{Batch, Compression};
use rangelog_runtime::Runtime;
use tokio::sync::Semaphore;

/// Batches larger than this are decoded off the async threads, so that they do not keep other tasks waiting.
const IN_PLACE_BYTES: usize = 1 << 20;

/// A batch's inflated size is known only afterwards, so the memory of inflations is bounded by their number.
pub(crate) struct Decoder {
    runtime: Runtime,
    turns: Arc<Semaphore>,
}

impl Decoder {
    pub fn new(runtime: &Runtime, at_once: usize) -> Self {
        Self { runtime: runtime.clone(), turns: Arc::new(Semaphore::new(at_once)) }
    }

    /// Does `work` in place if these batches are small and uncompressed, and otherwise on a blocking thread.
    pub async fn run<T: Send + 'static>(&self, batches: &[Batch], work: impl FnOnce() -> T + Send + 'static) -> T {
        let size: usize = batches.iter().map(|batch| batch.bytes().len()).sum();
        if size <= IN_PLACE_BYTES && batches.iter().all(|batch| batch.compression() == Ok(Compression::None)) {
            return work();
        }
        self.run_in_turn(work).await
    }

    pub async fn run_in_turn<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        // The closure holds the permit, because it goes on running even if its caller is cancelled.
        let turn = self.turns.clone().acquire_owned().await;
        self.runtime.blocking(move || (work(), turn).0).await
    }
}
