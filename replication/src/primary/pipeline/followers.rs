//! Carries rounds to followers, and catches up those that have missed some from the primary's own copy.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use rangelog_peer::{
    NodeId, SegmentRef,
    messages::{AppendRequest, SegmentAppend},
};
use rangelog_protocol::{Offset, Result};
use tokio::time::Instant;

use super::{Event, Outcomes, Pipeline, if_active};
use crate::{
    Refusal, Store, follower,
    primary::{active::Phase, replicator::NextOffset},
};

const APPEND_TIMEOUT: Duration = Duration::from_secs(2);
/// What one turn of catching up covers.
const CATCH_UP_RANGES: usize = 1024;
const CATCH_UP_BYTES: usize = 2 << 20;

/// The frames of a segment from `at` to `end`. With none, it asks a follower whether its copy ends there.
#[derive(Clone)]
pub(super) struct Stretch {
    pub segment: SegmentRef,
    pub at: Offset,
    pub end: Offset,
    pub frames: Bytes,
}

/// What is remembered of a call to a follower until it is answered.
pub(super) struct Sent {
    bytes: usize,
    /// Each segment, and whether its append had no frames and only asked where the follower's copy ends.
    appends: Vec<(SegmentRef, bool)>,
}

impl Pipeline {
    /// Sends each follower, in one message, the parts of the round that it is ready for.
    pub(super) fn replicate(&mut self, round: &[Stretch], now: Instant) {
        let mut messages: BTreeMap<NodeId, Vec<Stretch>> = BTreeMap::new();
        for stretch in round {
            let Some(active) = if_active(&mut self.ranges, stretch.segment) else { continue };
            for (follower, next) in &mut active.next_offsets {
                let replicator = self.replicators.entry(*follower).or_default();
                if *next == NextOffset::At(stretch.at) && replicator.may_send(now) {
                    *next = NextOffset::At(stretch.end);
                    messages.entry(*follower).or_default().push(stretch.clone());
                } else {
                    replicator.mark_lagging(stretch.segment.range);
                }
            }
        }
        messages.into_iter().for_each(|(follower, stretches)| self.send(follower, stretches));
    }

    fn send(&mut self, follower: NodeId, stretches: Vec<Stretch>) {
        if stretches.is_empty() {
            return;
        }
        let sent = Sent {
            bytes: stretches.iter().map(|stretch| stretch.frames.len()).sum(),
            appends: stretches.iter().map(|stretch| (stretch.segment, stretch.frames.is_empty())).collect(),
        };
        self.replicators.entry(follower).or_default().on_sent(sent.bytes);
        let append = |it: Stretch| SegmentAppend { segment: Some(it.segment.into()), at: it.at.0, frames: it.frames };
        let request = AppendRequest { appends: stretches.into_iter().map(append).collect() };
        let reply = self.context.peers.call(follower, &request, APPEND_TIMEOUT);
        self.events.push(Box::pin(reply.map(move |it| Event::Replicated(follower, sent, it.map(follower::outcomes)))));
    }

    pub(super) fn on_replicated(&mut self, follower: NodeId, sent: Sent, outcomes: Result<Outcomes>, now: Instant) {
        let outcomes = outcomes.inspect_err(|error| tracing::debug!(%follower, %error, "an append failed"));
        let mut outcomes = outcomes.unwrap_or_default().into_iter();
        let mut failed = false;
        for (segment, asked) in sent.appends {
            let outcome = outcomes.next();
            failed |= matches!(outcome, None | Some(Err(Refusal::Failed(_))));
            let Some(active) = if_active(&mut self.ranges, segment) else { continue };
            let plausible = active.quorum.synced(follower).unwrap_or_default()..=active.end();
            let Some(next) = active.next_offset(follower) else { continue };
            match outcome {
                Some(Ok(end)) if asked => *next = NextOffset::At(end),
                Some(Ok(_)) => {}
                Some(Err(Refusal::Fenced)) => self.depose(segment, "it was fenced"),
                // A refusal says where to go on, but is never an acknowledgement (R3).
                Some(Err(Refusal::EndsAt(end))) if asked && plausible.contains(&end) => *next = NextOffset::At(end),
                Some(Err(Refusal::EndsAt(_))) if asked => self.depose(segment, "a replica lost what it had synced"),
                // The answer to the question under way will say what became of this append too.
                _ if *next == NextOffset::Asked && !asked => {}
                _ => *next = NextOffset::Lost,
            }
            if asked || !matches!(outcome, Some(Ok(_))) {
                self.replicators.entry(follower).or_default().mark_lagging(segment.range);
            }
            if let Some(Ok(end)) = outcome {
                self.on_synced(segment, follower, end, now);
            }
        }
        self.replicators.entry(follower).or_default().on_answered(sent.bytes, failed, now);
    }

    /// Gives each follower that is behind, and has room, its next turn.
    pub(super) fn catch_up(&mut self, now: Instant) {
        let me = self.context.peers.me();
        let mut questions = Vec::new();
        for (&follower, replicator) in &mut self.replicators {
            if replicator.reading || !replicator.may_send(now) {
                continue;
            }
            let mut asks = Vec::new();
            let mut wanted = Vec::new();
            for range in replicator.take_lagging(CATCH_UP_RANGES) {
                let Some(active) = self.ranges.get_mut(&range) else { continue };
                if matches!(active.phase, Phase::Deposed(_)) {
                    continue;
                }
                let segment = active.segment();
                let end = active.end();
                let on_disk = active.quorum.synced(me).unwrap_or_default();
                match active.next_offset(follower) {
                    Some(next @ NextOffset::Lost) => {
                        *next = NextOffset::Asked;
                        asks.push(Stretch { segment, at: end, end, frames: Bytes::new() });
                    }
                    Some(&mut NextOffset::At(at)) if at < on_disk => wanted.push((segment, at, on_disk)),
                    Some(&mut NextOffset::At(at)) if at < end => replicator.mark_lagging(range),
                    _ => {}
                }
            }
            questions.push((follower, asks));
            if !wanted.is_empty() {
                replicator.reading = true;
                let read = read_stretches(self.context.store.clone(), wanted);
                self.events.push(read.map(move |stretches| Event::ReadForCatchUp(follower, stretches)).boxed());
            }
        }
        questions.into_iter().for_each(|(follower, asks)| self.send(follower, asks));
    }

    pub(super) fn on_read_for_catch_up(&mut self, follower: NodeId, read: Vec<(SegmentRef, Result<Stretch>)>) {
        let mut stretches = Vec::new();
        for (segment, stretch) in read {
            self.replicators.entry(follower).or_default().mark_lagging(segment.range);
            let Some(active) = if_active(&mut self.ranges, segment) else { continue };
            let Some(next) = active.next_offset(follower) else { continue };
            match stretch {
                Ok(stretch) if *next == NextOffset::At(stretch.at) && !stretch.frames.is_empty() => {
                    *next = NextOffset::At(stretch.end);
                    stretches.push(stretch);
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!(segment = %segment.id, %error, "the primary cannot read its own copy");
                    self.depose(segment, "it could not read its own copy");
                }
            }
        }
        self.replicators.entry(follower).or_default().reading = false;
        self.send(follower, stretches);
    }
}

/// Reads the stretches until the turn's bytes are used up. The rest come back empty and first, to be next in line.
async fn read_stretches(store: Store, wanted: Vec<(SegmentRef, Offset, Offset)>) -> Vec<(SegmentRef, Result<Stretch>)> {
    let mut skipped = Vec::new();
    let mut read = Vec::new();
    let mut room = CATCH_UP_BYTES;
    for (segment, at, until) in wanted {
        if room == 0 {
            skipped.push((segment, Ok(Stretch { segment, at, end: at, frames: Bytes::new() })));
            continue;
        }
        let stretch = store.read_slice(segment, at..until, room).await.map(|slice| {
            room = room.saturating_sub(slice.bytes.len());
            Stretch { segment, at, end: slice.to.offset, frames: slice.bytes }
        });
        read.push((segment, stretch));
    }
    skipped.append(&mut read);
    skipped
}
