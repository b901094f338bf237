//! Fencing a copy, and making it whole below an end.
//!
//! Invariant: nothing here loses a good byte. Frames from another replica go after the copy's end, or over damage with
//! the very bytes that belong there, and the only cut is to an end that Raft has committed (R5). Each step is decided
//! and queued under one lock, so any number of callers may work on a copy at once, and stop at any point.

use bytes::Bytes;
use rangelog_peer::SegmentRef;
use rangelog_protocol::{ErrorKind, Offset, Result};
use rangelog_runtime::Sabotage;

use super::{
    Store,
    copy::{Boundary, Health, Slice, Summary},
    read::{SCAN_BYTES, absent},
    room::Purpose,
};

/// What stands between a copy and being whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Nothing,
    /// This many bytes were verified, and there is more to look at.
    AnotherStep(usize),
    /// The frames from this boundary on, from another replica.
    Frames(Boundary),
}

impl Store {
    /// Durably refuses these segments' primaries, and reports on each copy once its writes in flight are synced.
    pub(crate) fn fence(&self, segments: Vec<SegmentRef>) -> impl Future<Output = Result<Vec<Summary>>> + Send + use<> {
        let forgetful = self.0.runtime.sabotaged(Sabotage::NoFenceOnEmptyReplica);
        let synced = self.0.queue(|state| {
            for &segment in &segments {
                if !forgetful || state.copies.summary(segment).is_some() {
                    state.fence(segment);
                }
            }
        });
        let store = self.0.clone();
        async move {
            synced.await?;
            // A copy that was deleted meanwhile is of a closed segment, and is reported as unknown.
            let health = if forgetful { Health::Sound } else { Health::Unknown };
            let gone = |segment| Summary { health, ..Summary::empty(segment) };
            let mut copies = Vec::new();
            let synced = store.queue(|state| {
                copies.extend(segments.iter().map(|&segment| state.live_summary(segment).unwrap_or(gone(segment))));
            });
            // Damage may have been found since, and what is reported must still be so after a crash.
            if copies.iter().any(|copy| copy.damage.is_some()) {
                synced.await?;
            }
            Ok(copies)
        }
    }

    /// Takes the next step that a fenced copy can take by itself towards holding everything below `end`.
    pub(crate) async fn need(&self, segment: SegmentRef, end: Offset) -> Result<Need> {
        let (summary, queued) =
            self.0.state.lock().live(segment).map(|copy| (copy.summary, copy.queued)).ok_or_else(|| absent(segment))?;
        if queued != summary.end {
            return self.0.queue(|_| ()).await.map(|()| Need::AnotherStep(0));
        }
        if let Some(sealed) = summary.sealed.filter(|&sealed| sealed < end) {
            return Err(ErrorKind::Conflict.error(format!("segment {} has been sealed at {sealed}", segment.id)));
        }
        match summary.damage {
            Some(at) if at.offset < end => {
                let slice = self.scan(segment, at, SCAN_BYTES, &mut 0).await?.below(end);
                if slice.frames.is_empty() {
                    return Ok(Need::Frames(at));
                }
                self.cleared(segment, &slice);
                Ok(Need::AnotherStep(slice.bytes.len()))
            }
            _ if summary.end.offset < end => Ok(Need::Frames(summary.end)),
            _ if summary.sealed == Some(end) && !summary.is_final() => self.trim(segment, summary, end).await,
            _ => Ok(Need::Nothing),
        }
    }

    /// Stores frames that [`Need::Frames`] asked for, unless another caller has already.
    pub(crate) async fn supply(&self, segment: SegmentRef, at: Boundary, frames: &Bytes) -> Result<()> {
        let slice = Slice::whole(segment, at, frames).ok_or_else(|| super::not_frames(segment, at.offset))?;
        let mut outcome = Ok(());
        let mut patches = false;
        let synced = self.0.queue(|state| {
            let Some(copy) = state.live(segment) else { return };
            patches = copy.summary.damage == Some(at);
            let limit = patches.then_some(copy.summary.end.offset);
            let slice = limit.into_iter().chain(copy.summary.sealed).fold(slice, Slice::below);
            if (patches || copy.queued == at) && !slice.frames.is_empty() {
                outcome = self.0.write(state, segment, slice, Purpose::Drain);
            }
        });
        outcome?;
        synced.await?;
        if patches {
            // The damage stays on record until the patch has been read back from the file.
            let intake = self.0.state.lock().intake;
            self.0.flushed(intake).await;
            let slice = self.verify(segment, at, frames.len()).await?;
            self.cleared(segment, &slice);
        }
        Ok(())
    }

    /// Moves the mark of damage past frames that have been read back and found good.
    fn cleared(&self, segment: SegmentRef, slice: &Slice) {
        if let Some(copy) = self.0.state.lock().live(segment)
            && copy.summary.damage == Some(slice.from)
        {
            copy.summary.damage = Some(slice.to).filter(|&next| next < copy.summary.end);
        }
    }

    /// Cuts a copy that is good up to the sealed `end` to just that.
    async fn trim(&self, segment: SegmentRef, summary: Summary, end: Offset) -> Result<Need> {
        let mut at = summary.intact();
        if at.offset > end {
            at = self.boundary_before(segment, end).await?;
        }
        while at.offset < end {
            match self.verify(segment, at, SCAN_BYTES).await {
                Err(error) if error.kind() == ErrorKind::Damaged => return Ok(Need::AnotherStep(0)),
                slice => at = slice?.below(end).to,
            }
        }
        if at.offset != end {
            let why = format!("segment {} was sealed inside a batch, at {end}", segment.id);
            return Err(ErrorKind::Internal.error(why));
        }
        let mut state = self.0.state.lock();
        let Some(copy) = state.live(segment).filter(|it| it.summary == summary && it.queued == summary.end) else {
            return Ok(Need::AnotherStep(0));
        };
        assert_eq!(summary.sealed, Some(at.offset), "{segment:?} may be cut only to its sealed end (R5)");
        copy.has_dead_bytes |= at < summary.end;
        copy.queued = at;
        copy.summary = Summary { end: at, damage: None, health: Health::Sound, ..summary };
        if summary.health == Health::Unknown {
            tracing::info!(segment = %segment.id, "repaired a damaged copy");
            self.0.repairs.increment(1);
        }
        // Queues nothing, but ends the writer's rest, so that a checkpoint follows.
        self.0.queued.notify_one();
        Ok(Need::Nothing)
    }
}
