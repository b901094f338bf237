//! Bounds the bytes that a node's reads are fetching at once.
//!
//! Each source has room of its own, so a peer or an object store that hangs holds up only the reads that wait for it.

use std::sync::Arc;

use parking_lot::Mutex;
use rangelog_peer::NodeId;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const SOURCE_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct ReadRoom(Mutex<FxHashMap<Option<NodeId>, Arc<Semaphore>>>);

impl ReadRoom {
    /// `source` is `None` for the object store.
    pub(super) async fn take(&self, source: Option<NodeId>, bytes: usize) -> OwnedSemaphorePermit {
        let room = self.0.lock().entry(source).or_insert_with(|| Arc::new(Semaphore::new(SOURCE_BYTES))).clone();
        room.acquire_many_owned(bytes.min(SOURCE_BYTES) as u32).await.expect("it is never closed")
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_source_that_is_full_makes_only_its_own_reads_wait() {
        let room = ReadRoom::default();
        let take = |source, bytes| room.take(Some(NodeId(source)), bytes).now_or_never();
        let hung = take(2, usize::MAX);
        assert_eq!([hung.is_some(), take(2, 1).is_some(), take(1, SOURCE_BYTES).is_some()], [true, false, true]);
    }
}
