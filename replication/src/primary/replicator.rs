//! Decides what to send to each follower.
//!
//! A follower that keeps up gets each round as it is sequenced. One that does not is dropped from the rounds and fed
//! from the primary's own copy, so a slow follower costs one window of memory and delays nobody.

use std::{collections::VecDeque, time::Duration};

use rangelog_peer::RangeId;
use rangelog_protocol::Offset;
use rangelog_runtime::Backoff;
use rustc_hash::FxHashSet;
use tokio::time::Instant;

/// What may be unanswered on one follower's connection.
const WINDOW_BYTES: usize = 16 << 20;
const WINDOW_CALLS: usize = 256;
const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));

/// What one follower is to be sent next of one segment, like Raft's next index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextOffset {
    /// Everything below this offset has been sent.
    At(Offset),
    /// An append was refused or lost, so the follower must be asked where its copy ends.
    Lost,
    /// The follower has been asked, and has not answered yet.
    Asked,
}

/// The traffic to one follower, which all segments share.
#[derive(Default)]
pub(super) struct Replicator {
    calls: usize,
    bytes: usize,
    /// Present while the last call has failed: when to try again, and the wait after another failure.
    retry: Option<(Instant, Backoff)>,
    /// The ranges in which the follower is behind, in the order of their turns.
    lagging: VecDeque<RangeId>,
    is_lagging: FxHashSet<RangeId>,
    /// Frames are being read from the store, to catch the follower up.
    pub reading: bool,
}

impl Replicator {
    pub fn is_failing(&self) -> bool {
        self.retry.is_some()
    }

    pub fn is_idle(&self) -> bool {
        self.calls == 0 && self.lagging.is_empty() && !self.reading
    }

    /// A failing follower gets one call at a time, after its backoff; a healthy one gets a window's worth.
    pub fn may_send(&self, now: Instant) -> bool {
        match self.retry {
            Some((retry_at, _)) => self.calls == 0 && now >= retry_at,
            None => self.calls < WINDOW_CALLS && self.bytes < WINDOW_BYTES,
        }
    }

    pub fn on_sent(&mut self, bytes: usize) {
        self.calls += 1;
        self.bytes += bytes;
    }

    pub fn on_answered(&mut self, bytes: usize, failed: bool, now: Instant) {
        assert!(self.calls > 0 && self.bytes >= bytes, "{bytes} of {} bytes in {} calls", self.bytes, self.calls);
        self.calls -= 1;
        self.bytes -= bytes;
        let mut backoff = self.retry.map_or(RETRY, |(_, backoff)| backoff);
        self.retry = failed.then(|| (now + backoff.fail(), backoff));
    }

    pub fn mark_lagging(&mut self, range: RangeId) {
        if self.is_lagging.insert(range) {
            self.lagging.push_back(range);
        }
    }

    /// The ranges whose turn it is to catch up. Those that stay behind must be marked again, and so go last.
    pub fn take_lagging(&mut self, limit: usize) -> Vec<RangeId> {
        let turn: Vec<RangeId> = self.lagging.drain(..limit.min(self.lagging.len())).collect();
        turn.iter().for_each(|range| _ = self.is_lagging.remove(range));
        turn
    }
}
