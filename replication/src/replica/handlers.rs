//! Answers other nodes' calls on this node's copies.

use futures::{StreamExt, stream};
use rangelog_peer::{
    NodeId, Peers, SegmentRef, messages,
    messages::{
        CopyOutcome, CopyReply, CopyReport, CopyRequest, FenceReply, FenceRequest, FetchReply, FetchRequest,
        LastTableRequest, SeekTimeRequest, SoughtReply, TallyReply, TallyRequest, named,
    },
};
use rangelog_protocol::{Offset, Result};

use super::{Completion, Replica, search_locally};
use crate::store::{Health, PartitionSpan, Read, Store, Summary};

/// How many of one request's segments are copied at a time. They share syncs, and each holds one fetch in memory.
const CONCURRENT_COPIES: usize = 64;

pub(super) fn register(peers: &Peers, replica: &Replica) {
    let store = replica.store.clone();
    peers.handle(move |_, request: FenceRequest| {
        let fenced = store.fence(request.segments.into_iter().map(SegmentRef::from).collect());
        async move { Ok(FenceReply { copies: fenced.await?.iter().map(report).collect() }) }
    });

    let copier = replica.clone();
    peers.handle(move |_, request| copy(copier.clone(), request));

    let store = replica.store.clone();
    peers.handle(move |_, request| fetch(store.clone(), request));

    let store = replica.store.clone();
    peers.handle(move |_, request| last_table(store.clone(), request));

    let store = replica.store.clone();
    peers.handle(move |_, request| seek_time(store.clone(), request));

    let store = replica.store.clone();
    peers.handle(move |_, request| tally(store.clone(), request));
}

async fn fetch(store: Store, request: FetchRequest) -> Result<FetchReply> {
    let segment = named(request.segment)?;
    let [from, until] = [request.from, request.until].map(Offset);
    let max_bytes = request.max_bytes.try_into().unwrap_or(usize::MAX);
    let read = Read { segment, from, until, max_bytes, is_patient: request.is_patient };
    let found = match request.partition {
        Some(partition) => store.read_partition(PartitionSpan { segment, partition, from, until }, max_bytes).await,
        None => store.read_as(read).await.map(|(slice, pause)| (slice.bytes, pause)),
    };
    Ok(match found {
        Ok((frames, pause)) => FetchReply { frames, failure: None, pause_micros: pause.as_micros() as u32 },
        Err(error) => FetchReply { failure: Some(error.into()), ..FetchReply::default() },
    })
}

async fn last_table(store: Store, request: LastTableRequest) -> Result<SoughtReply> {
    Ok(sought(store.last_table(named(request.segment)?, Offset(request.end)).await.map(Some)))
}

async fn seek_time(store: Store, request: SeekTimeRequest) -> Result<SoughtReply> {
    Ok(sought(search_locally(&store, named(request.segment)?, &request).await))
}

async fn tally(store: Store, request: TallyRequest) -> Result<TallyReply> {
    Ok(match store.tally(named(request.segment)?, Offset(request.end)).await {
        Ok(tally) => {
            let (partitions, ends) = tally.ends.iter().map(|(partition, end)| (partition, end.0)).unzip();
            let torn_from = tally.torn_from.map(|at| messages::Boundary { offset: at.offset.0, bytes: at.position });
            TallyReply { partitions, ends, torn_from, failure: None }
        }
        Err(error) => TallyReply { failure: Some(error.into()), ..TallyReply::default() },
    })
}

/// An unknown copy reports only the part that it can still serve.
fn report(copy: &Summary) -> CopyReport {
    let health = match copy.health {
        Health::Sound => messages::Health::Sound,
        Health::Doubtful => messages::Health::Doubtful,
        Health::Unknown => messages::Health::Unknown,
    };
    let end = copy.intact();
    CopyReport { health: health.into(), end: end.offset.0, bytes: end.position, max_timestamp: copy.max_timestamp }
}

async fn copy(replica: Replica, request: CopyRequest) -> Result<CopyReply> {
    let segments = request.orders.iter().map(|order| named(order.segment)).collect::<Result<Vec<_>>>()?;
    // This node has seen no fence if it is outside the replica set, or was out of reach when the others were fenced.
    replica.store.fence(segments.clone()).await?;
    let copies = segments.into_iter().zip(request.orders).map(|(segment, order)| {
        let replica = replica.clone();
        let sources = order.sources.into_iter().map(NodeId).collect::<Vec<_>>();
        async move {
            while replica.complete(segment, Offset(order.end), &sources).await? != Completion::Done {}
            Result::<()>::Ok(())
        }
    });
    let outcomes = stream::iter(copies).buffered(CONCURRENT_COPIES);
    Ok(CopyReply {
        outcomes: outcomes.map(|copied| CopyOutcome { failure: copied.err().map(Into::into) }).collect().await,
    })
}

fn sought(found: Result<Option<Offset>>) -> SoughtReply {
    match found {
        Ok(offset) => SoughtReply { offset: offset.map(|offset| offset.0), failure: None },
        Err(error) => SoughtReply { offset: None, failure: Some(error.into()) },
    }
}
