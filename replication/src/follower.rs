//! This node in its role as a follower: it stores other primaries' rounds, and tells them when they are fenced.
//!
//! Invariant: nothing is acknowledged or confirmed for a segment that is fenced here, or that the metadata has closed.
//! Because the metadata refuses too, a fence marker may be deleted (R7). The metadata is consulted after the store,
//! because a marker is deleted only after the metadata has changed.

use std::sync::Arc;

use futures::future::ready;
use rangelog_peer::{
    Peers, SegmentRef, messages,
    messages::{
        AppendOutcome, AppendReply, AppendRequest, ConfirmReply, ConfirmRequest, Empty, append_outcome::Outcome,
    },
};
use rangelog_protocol::{ErrorKind, Offset, Result};

use crate::{Append, Refusal, Store};

/// Whether durably applied metadata says that a segment will never take another append.
type IsClosed = Arc<dyn Fn(SegmentRef) -> bool + Send + Sync>;

pub(crate) fn serve(peers: &Peers, store: &Store, is_closed: IsClosed) {
    peers.handle({
        let store = store.clone();
        let is_closed = is_closed.clone();
        move |_, request| append(&store, is_closed.clone(), request)
    });

    let store = store.clone();
    peers.handle(move |_, request: ConfirmRequest| {
        let segments = request.segments.into_iter().map(SegmentRef::from);
        let fenced = segments.filter(|&segment| store.is_fenced(segment) || is_closed(segment));
        ready(Ok(ConfirmReply { fenced: fenced.map(|segment| segment.id.0).collect() }))
    });
}

fn append(
    store: &Store,
    is_closed: IsClosed,
    request: AppendRequest,
) -> impl Future<Output = Result<AppendReply>> + use<> {
    let appends = request.appends.into_iter().map(|append| {
        let segment = messages::named(append.segment)?;
        Ok((segment, Append { segment, at: Offset(append.at), frames: append.frames }))
    });
    let queued = appends.collect::<Result<(Vec<_>, Vec<_>)>>().map(|(named, appends)| (named, store.append(appends)));
    async move {
        let (segments, written) = queued?;
        let outcomes = segments.into_iter().zip(written.await).map(|(segment, outcome)| match outcome {
            _ if is_closed(segment) => Outcome::Fenced(Empty {}),
            Ok(end) => Outcome::Synced(end.0),
            Err(Refusal::EndsAt(end)) => Outcome::EndsAt(end.0),
            Err(Refusal::Fenced) => Outcome::Fenced(Empty {}),
            Err(Refusal::Failed(error)) => Outcome::Failure(error.into()),
        });
        Ok(AppendReply { outcomes: outcomes.map(|outcome| AppendOutcome { outcome: Some(outcome) }).collect() })
    }
}

/// Reads a follower's reply back into what its store said.
pub(crate) fn outcomes(reply: AppendReply) -> Vec<Result<Offset, Refusal>> {
    let outcomes = reply.outcomes.into_iter().map(|outcome| match outcome.outcome {
        Some(Outcome::Synced(end)) => Ok(Offset(end)),
        Some(Outcome::EndsAt(end)) => Err(Refusal::EndsAt(Offset(end))),
        Some(Outcome::Fenced(Empty {})) => Err(Refusal::Fenced),
        Some(Outcome::Failure(failure)) => Err(Refusal::Failed(failure.into())),
        None => Err(Refusal::Failed(ErrorKind::Internal.error("the follower's answer is of an unknown kind"))),
    });
    outcomes.collect()
}
