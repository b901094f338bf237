//! Lets tail readers at the same offset share one fetch, and one copy of what it brings.
//!
//! A commit wakes every tail reader of its range at once, and they all want the same bytes. Whatever was fetched from
//! an offset is committed, and so is a true answer for any of them.

use std::sync::Arc;

use futures::{FutureExt, channel::oneshot, future::Shared};
use parking_lot::Mutex;
use rangelog_peer::SegmentId;
use rangelog_protocol::{ErrorKind, Offset, Result};
use rustc_hash::FxHashMap;

use super::{
    ReadPath,
    span::{Fetched, Span},
};

type SharedFetch = Shared<oneshot::Receiver<Result<Arc<Fetched>>>>;

/// Where a fetch begins, which partition it selects and from where, the magnitude of its size, and whether it keeps to a
/// stable offset.
type Key = (SegmentId, Offset, Option<(u32, Offset)>, u32, bool);

/// The fetches under way.
#[derive(Default)]
pub(super) struct SharedFetches(Mutex<FxHashMap<Key, SharedFetch>>);

impl ReadPath {
    /// As [`ReadPath::fetch`]. The fetch is a task, so that a tail reader that stalls
    /// keeps none of the node's room for reads.
    pub(super) fn fetch_shared(
        self: &Arc<Self>,
        span: Span,
        max_bytes: usize,
    ) -> impl Future<Output = Result<Arc<Fetched>>> + use<> {
        let magnitude = max_bytes.max(1).ilog2();
        let selected = span.selection.as_ref().map(|selection| (selection.partition, selection.from));
        let key = (span.segment.id, span.from, selected, magnitude, span.stable.is_some());
        let mut fetches = self.shared_fetches.0.lock();
        let fetched = fetches.entry(key).or_insert_with(|| {
            let reads = self.clone();
            let (reply, fetched) = oneshot::channel();
            self.runtime.spawn("shared fetch", async move {
                let fetched = reads.fetch(&span, 1 << magnitude).await;
                if let Some(pause) = fetched.as_ref().ok().map(|it| it.pause).filter(|pause| !pause.is_zero()) {
                    tokio::time::sleep(pause).await;
                }
                reads.shared_fetches.0.lock().remove(&key);
                _ = reply.send(fetched.map(|fetched| Arc::new(fetched.records_only())));
            });
            fetched.shared()
        });
        let stopping = |_| Err(ErrorKind::Unavailable.error("the node is stopping"));
        fetched.clone().map(move |fetched| fetched.unwrap_or_else(stopping))
    }
}
