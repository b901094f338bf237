//! Reads of the segments that the object store has.
//!
//! An object is a segment's frames, as they are in its file, and then its index. It is fetched in **blocks**, which
//! begin and end with frames, and a reader that goes from one to the next has more and more of them fetched ahead.
//!
//! Promises (S3): every frame returned has just passed its checksum. An object that is missing or damaged is an error,
//! and never an empty read. No read waits long for the store: the fetch goes on, and the reader comes back for it.

mod cache;
mod object;
mod upload;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use rangelog_peer::{ObjectId, SegmentObject, SegmentRef};
use rangelog_protocol::{Error, ErrorKind, Result, checksum};
use rangelog_runtime::{
    Runtime, WarningLimiter,
    objects::{ObjectError, foreign_store, has_object},
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use self::cache::{Cache, Fetch};
pub(crate) use self::object::Object;
use crate::store::Index;

/// A request for several logs is answered only when each has been read, so this is what one cold log can cost the others.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_WHILE_FAILING: Duration = Duration::from_millis(20);
const REQUESTS_AT_ONCE: usize = 32;
const MAX_BLOCK_BYTES: usize = 2 << 20;
/// A smaller cache has smaller blocks, so that it has room for this many.
const MIN_BLOCKS: usize = 48;
const MAX_BLOCKS_AHEAD: usize = 12;
/// What has gone unused for this long is dropped, so that an idle node has no cache.
const IDLE: Duration = Duration::from_secs(30);

/// A sealed segment that the object store has.
#[derive(Clone, Debug)]
pub struct TieredSegment {
    /// Its object.
    pub object: SegmentObject,
    /// That object's name.
    pub name: String,
    /// The name of an object that only the cluster's own store has.
    pub landmark: Option<String>,
    /// No node has a copy any more.
    pub is_released: bool,
    /// The segment that follows it in its range.
    pub next: Option<SegmentRef>,
}

/// What the newest metadata says of a segment, if that is tiered.
pub type FindTiered = Arc<dyn Fn(SegmentRef) -> Option<TieredSegment> + Send + Sync>;

/// This node's reader of the object store. Clones share its cache.
#[derive(Clone)]
pub struct Tier(Arc<Inner>);

struct Inner {
    runtime: Runtime,
    find: FindTiered,
    block_bytes: u64,
    indexes: Cache<ObjectId, Arc<Index>>,
    /// By object and number. Block `n` has the spans of the index that begin in the `n`th `block_bytes` of the object.
    blocks: Cache<(ObjectId, u64), Bytes>,
    requests: Semaphore,
    /// The last request failed, or is overdue.
    is_failing: AtomicBool,
    warnings: WarningLimiter,
}

impl Tier {
    /// A reader that holds at most about `cache_bytes`.
    pub fn start(runtime: &Runtime, cache_bytes: usize, find: FindTiered) -> Self {
        let for_blocks = cache_bytes / 4 * 3;
        let tier = Self(Arc::new(Inner {
            runtime: runtime.clone(),
            find,
            block_bytes: (for_blocks / MIN_BLOCKS).clamp(1, MAX_BLOCK_BYTES) as u64,
            indexes: Cache::new(runtime, cache_bytes - for_blocks),
            blocks: Cache::new(runtime, for_blocks),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            is_failing: AtomicBool::new(false),
            warnings: WarningLimiter::default(),
        }));
        let inner = tier.0.clone();
        runtime.spawn("tier cache", async move {
            loop {
                sleep(IDLE).await;
                inner.indexes.drop_unused(IDLE);
                inner.blocks.drop_unused(IDLE);
            }
        });
        tier
    }

    /// A reader that finds nothing, for a node that has no metadata.
    pub fn none(runtime: &Runtime) -> Self {
        Self::start(runtime, 0, Arc::new(|_| None))
    }

    pub(crate) fn find(&self, segment: SegmentRef) -> Option<TieredSegment> {
        (self.0.find)(segment)
    }

    pub(crate) async fn open(&self, tiered: TieredSegment) -> Result<Object> {
        let index = self.wait_for(self.index(&tiered)).await?;
        Ok(Object { tier: self.clone(), tiered, index })
    }

    fn index(&self, tiered: &TieredSegment) -> Fetch<Arc<Index>> {
        let SegmentObject { id, frames_len, index_len, index_checksum } = tiered.object;
        // An index takes about twice as much memory as its encoding.
        let bytes = size_of::<Index>() + 2 * index_len as usize;
        self.0.indexes.fetch(id, bytes, || {
            let tier = self.clone();
            let tiered = tiered.clone();
            async move {
                let encoded = tier.download(&tiered, frames_len..tiered.object.size()).await?;
                let index = (checksum(&encoded) == index_checksum).then(|| Index::decode(&encoded)).flatten();
                index.map(Arc::new).ok_or_else(|| tier.damaged(&tiered, "in its index"))
            }
        })
    }

    /// The block in which the span at `position` begins, and the position at which the block does.
    async fn block(&self, object: &Object, position: u64, reads_on: bool) -> Result<(u64, Bytes)> {
        let number = position / self.0.block_bytes;
        let key = (object.tiered.object.id, number);
        let extent = self.extent(&object.index, number);
        let was_ahead = self.0.blocks.lead_of(&key);
        let bytes = (extent.end - extent.start) as usize;
        let fetch = self.0.blocks.fetch(key, bytes, || self.clone().load_block(object.tiered.clone(), number));
        if reads_on && let Some(lead) = was_ahead {
            // A long span leaves the next blocks empty. Nobody will ask for those, so they must not keep their room.
            let is_empty =
                |&it: &u64| it * self.0.block_bytes < extent.end && self.extent(&object.index, it).is_empty();
            let emptied = (number + 1..).take_while(is_empty).inspect(|&it| self.0.blocks.remove(&(key.0, it)));
            let last = emptied.last().unwrap_or(number);
            self.fetch_ahead(object.tiered.clone(), last, (2 * lead).clamp(1, MAX_BLOCKS_AHEAD));
        }
        Ok((extent.start, self.wait_for(fetch).await?))
    }

    /// Has the `lead` blocks after this one fetched, also where they lie in the segments that follow.
    fn fetch_ahead(&self, mut tiered: TieredSegment, mut number: u64, lead: usize) {
        for _ in 0..lead {
            number += 1;
            if number * self.0.block_bytes >= tiered.object.frames_len {
                let Some(next) = tiered.next.and_then(|it| self.find(it)).filter(|it| it.is_released) else { return };
                tiered = next;
                number = 0;
            }
            let bytes = self.0.block_bytes.min(tiered.object.frames_len - number * self.0.block_bytes) as usize;
            let load = || self.clone().load_block(tiered.clone(), number);
            self.0.blocks.fetch_ahead((tiered.object.id, number), bytes, lead, load);
        }
    }

    async fn load_block(self, tiered: TieredSegment, number: u64) -> Result<Bytes> {
        let index = self.index(&tiered).outcome().await?;
        let extent = self.extent(&index, number);
        if extent.is_empty() { Ok(Bytes::new()) } else { self.download(&tiered, extent).await }
    }

    fn extent(&self, index: &Index, block: u64) -> std::ops::Range<u64> {
        index.first_span_from(block * self.0.block_bytes)..index.first_span_from((block + 1) * self.0.block_bytes)
    }

    /// Drops a block in which damage was found, since that may have come about on the way here.
    fn distrust(&self, tiered: &TieredSegment, position: u64) {
        self.0.blocks.remove(&(tiered.object.id, position / self.0.block_bytes));
    }

    async fn download(&self, tiered: &TieredSegment, extent: std::ops::Range<u64>) -> Result<Bytes> {
        let Inner { runtime, requests, is_failing, .. } = &*self.0;
        let _turn = requests.acquire().await;
        let store = &**runtime.objects();
        let mut outcome = store.get(&tiered.name, Some(extent.clone())).await;
        // Damage may be skipped by a reader, so a wrong tier.url must not pass for it.
        if let (Err(ObjectError::Missing(_)), Some(landmark)) = (&outcome, &tiered.landmark) {
            let foreign = || ObjectError::Refused(foreign_store(store));
            outcome =
                has_object(store, landmark).await.and_then(|has| has.then_some(()).ok_or_else(foreign)).and(outcome);
        }
        is_failing.store(matches!(outcome, Err(ObjectError::Unavailable(_))), Relaxed);
        let bytes = outcome.map_err(|error| self.failed(error.into()))?;
        runtime.counter("rangelog_tier_downloaded_bytes_total").increment(bytes.len() as u64);
        let is_whole = bytes.len() as u64 == extent.end - extent.start;
        if is_whole { Ok(bytes) } else { Err(self.damaged(tiered, "at its end, which is cut off")) }
    }

    async fn wait_for<T: Clone>(&self, fetch: Fetch<T>) -> Result<T> {
        let patience = if self.0.is_failing.load(Relaxed) { PATIENCE_WHILE_FAILING } else { PATIENCE };
        timeout(patience, fetch.outcome()).await.unwrap_or_else(|_| {
            self.0.is_failing.store(true, Relaxed);
            let store = self.0.runtime.objects();
            Err(ErrorKind::Unavailable.error(format!("the object store {store} has yet to send the records")))
        })
    }

    fn damaged(&self, tiered: &TieredSegment, place: &str) -> Error {
        let store = self.0.runtime.objects();
        let why = format!("object {} in the object store {store} is damaged {place}", tiered.name);
        self.failed(ErrorKind::Damaged.error(why))
    }

    fn failed(&self, error: Error) -> Error {
        self.0.runtime.counter("rangelog_tier_failures_total").increment(1);
        if self.0.warnings.is_due() {
            tracing::warn!(%error, "cannot read a tiered segment");
        }
        error
    }
}
