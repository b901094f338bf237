//! What has been fetched from the object store, or is on its way, within a limit of bytes.
//!
//! Each piece is fetched by a task of its own, so it arrives although its readers have stopped waiting. The task ends
//! early once the piece has been dropped and nobody waits for it.

use std::{hash::Hash, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::Runtime;
use rustc_hash::FxBuildHasher;
use tokio::{sync::watch, time::Instant};

/// What an entry is charged beyond its contents, which bounds how many there can be.
const ENTRY_BYTES: usize = 512;

pub(super) struct Cache<K, V> {
    runtime: Runtime,
    limit: usize,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    entries: LruCache<K, Entry<V>, FxBuildHasher>,
    bytes: usize,
    /// The part of those that was fetched ahead, and has yet to be read.
    ahead_bytes: usize,
}

struct Entry<V> {
    fetch: Fetch<V>,
    bytes: usize,
    used: Instant,
    /// Until it is first read: how many pieces were being fetched ahead when it was.
    lead: Option<usize>,
}

/// A piece that has been asked for.
#[derive(Clone)]
pub(super) struct Fetch<V>(watch::Receiver<Option<Result<V>>>);

impl<V: Clone> Fetch<V> {
    pub async fn outcome(mut self) -> Result<V> {
        let outcome = self.0.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        outcome.unwrap_or_else(|| Err(ErrorKind::Unavailable.error("the node is stopping")))
    }

    fn has_failed(&self) -> bool {
        matches!(*self.0.borrow(), Some(Err(_)))
    }
}

impl<K: Copy + Eq + Hash, V: Clone + Send + Sync + 'static> Cache<K, V> {
    pub fn new(runtime: &Runtime, limit: usize) -> Self {
        let state = State { entries: LruCache::unbounded_with_hasher(FxBuildHasher), bytes: 0, ahead_bytes: 0 };
        Self { runtime: runtime.clone(), limit, state: Mutex::new(state) }
    }

    /// A piece of this size, which is loaded unless it is here or on its way. A failure is given out once.
    pub fn fetch<F>(&self, key: K, bytes: usize, load: impl FnOnce() -> F) -> Fetch<V>
    where
        F: Future<Output = Result<V>> + Send + 'static,
    {
        let mut state = self.state.lock();
        let fetch = state.remove(&key).map_or_else(|| self.start(load()), |entry| entry.fetch);
        if !fetch.has_failed() {
            state.insert(key, fetch.clone(), bytes, None, self.limit);
        }
        fetch
    }

    /// As [`Cache::fetch`], for a piece that nobody needs yet. Such pieces take at most half of the room.
    pub fn fetch_ahead<F>(&self, key: K, bytes: usize, lead: usize, load: impl FnOnce() -> F)
    where
        F: Future<Output = Result<V>> + Send + 'static,
    {
        let mut state = self.state.lock();
        if !state.entries.contains(&key) && state.ahead_bytes + bytes <= self.limit / 2 {
            state.insert(key, self.start(load()), bytes, Some(lead), self.limit);
        }
    }

    /// The lead with which a piece was fetched ahead, or 0 if it is not here. `None` if it has been read before.
    pub fn lead_of(&self, key: &K) -> Option<usize> {
        self.state.lock().entries.peek(key).map_or(Some(0), |entry| entry.lead)
    }

    pub fn remove(&self, key: &K) {
        self.state.lock().remove(key);
    }

    pub fn drop_unused(&self, period: Duration) {
        let mut state = self.state.lock();
        while let Some((&key, _)) = state.entries.peek_lru().filter(|(_, entry)| entry.used.elapsed() >= period) {
            state.remove(&key);
        }
    }

    fn start(&self, load: impl Future<Output = Result<V>> + Send + 'static) -> Fetch<V> {
        let (sender, receiver) = watch::channel(None);
        self.runtime.spawn("tier fetch", async move {
            tokio::select! {
                biased;
                outcome = load => drop(sender.send(Some(outcome))),
                () = sender.closed() => {}
            }
        });
        Fetch(receiver)
    }
}

impl<K: Copy + Eq + Hash, V> State<K, V> {
    /// The new entry stays, even if it is larger than the limit.
    fn insert(&mut self, key: K, fetch: Fetch<V>, bytes: usize, lead: Option<usize>, limit: usize) {
        let bytes = bytes + ENTRY_BYTES;
        while let Some((&oldest, _)) = self.entries.peek_lru().filter(|_| self.bytes + bytes > limit) {
            self.remove(&oldest);
        }
        self.bytes += bytes;
        self.ahead_bytes += lead.map_or(0, |_| bytes);
        self.entries.put(key, Entry { fetch, bytes, used: Instant::now(), lead });
    }

    fn remove(&mut self, key: &K) -> Option<Entry<V>> {
        let entry = self.entries.pop(key)?;
        self.bytes -= entry.bytes;
        self.ahead_bytes -= entry.lead.map_or(0, |_| entry.bytes);
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use rangelog_protocol::NodeLabel;
    use rangelog_runtime::simulation::Machine;

    use super::*;

    const PIECE: usize = 10_000;

    fn cache_of(pieces: usize) -> Cache<u32, u32> {
        Cache::new(&Machine::new(NodeLabel(1), 1).boot(), pieces * (PIECE + ENTRY_BYTES))
    }

    async fn read(cache: &Cache<u32, u32>, key: u32, loaded: u32) -> Result<u32> {
        cache.fetch(key, PIECE, || ready(Ok(loaded))).outcome().await
    }

    #[tokio::test(start_paused = true)]
    async fn the_piece_that_has_gone_unused_longest_makes_room() {
        let cache = cache_of(2);
        for (key, loaded, found) in [(1, 10, 10), (2, 20, 20), (1, 11, 10), (3, 30, 30), (1, 12, 10), (2, 21, 21)] {
            assert_eq!(read(&cache, key, loaded).await, Ok(found));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn pieces_that_are_fetched_ahead_leave_half_of_the_room_to_those_that_are_being_read() {
        let cache = cache_of(4);
        (1..=4).for_each(|key| cache.fetch_ahead(key, PIECE, 4, || ready(Ok(0))));
        assert_eq!([1, 2, 3].map(|key| cache.lead_of(&key)), [Some(4), Some(4), Some(0)]);

        assert_eq!(read(&cache, 1, 10).await, Ok(0));
        cache.fetch_ahead(3, PIECE, 8, || ready(Ok(0)));
        assert_eq!([1, 3].map(|key| cache.lead_of(&key)), [None, Some(8)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_reaches_a_reader_that_comes_back_for_it_and_is_then_forgotten() {
        let cache = cache_of(2);
        let failure = ErrorKind::Damaged.error("it is missing");
        drop(cache.fetch(1, PIECE, || ready(Err(failure.clone()))));
        tokio::task::yield_now().await;
        assert_eq!([read(&cache, 1, 10).await, read(&cache, 1, 10).await], [Err(failure), Ok(10)]);
    }
}
