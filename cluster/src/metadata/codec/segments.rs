//! The stored form of sealed segments, and of those that are to replace them.

use std::sync::Arc;

use bytes::Bytes;
use rangelog_peer::{NodeId, RangeId, RunId, SegmentId, SegmentRef, messages::control as stored};
use rangelog_protocol::Offset;

use super::{from_ids, to_ids};
use crate::metadata::{Holding, Replacement, Rewritten, SealedSegment};

pub(super) fn store_sealed(sealed: &SealedSegment) -> stored::SealedSegment {
    let rewritten = |it: &Rewritten| stored::Rewritten {
        records: it.records,
        records_end: it.records_end.0,
        first_stored_at: it.first_stored_at,
    };
    stored::SealedSegment {
        id: sealed.segment.id.0,
        base: sealed.segment.base.0,
        end: sealed.end.0,
        bytes: sealed.bytes,
        max_timestamp: sealed.max_timestamp,
        stored_at: sealed.stored_at,
        replicas: from_ids(&sealed.replicas),
        holders: from_ids(&sealed.holders),
        revision: sealed.revision,
        producers: sealed.producers.as_deref().cloned(),
        labelled: sealed.is_labelled,
        holdings: sealed.holdings.as_deref().map(store_holdings),
        rewritten: sealed.rewritten.as_deref().map(rewritten),
        object: sealed.object.as_deref().map(|&object| object.into()),
    }
}

pub(super) fn load_sealed(range: RangeId, sealed: stored::SealedSegment) -> SealedSegment {
    let rewritten = |stored::Rewritten { records, records_end, first_stored_at }| {
        Arc::new(Rewritten { records, records_end: Offset(records_end), first_stored_at })
    };
    SealedSegment {
        segment: SegmentRef { range, id: SegmentId(sealed.id), base: Offset(sealed.base) },
        end: Offset(sealed.end),
        bytes: sealed.bytes,
        max_timestamp: sealed.max_timestamp,
        stored_at: sealed.stored_at,
        replicas: to_ids(&sealed.replicas),
        holders: to_ids(&sealed.holders),
        revision: sealed.revision,
        // A copy, since the original would keep the whole snapshot in memory.
        producers: sealed.producers.map(|table| Arc::new(Bytes::copy_from_slice(&table))),
        is_labelled: sealed.labelled,
        holdings: sealed.holdings.as_ref().map(load_holdings),
        rewritten: sealed.rewritten.map(rewritten),
        object: sealed.object.map(|object| Arc::new(object.into())),
    }
}

pub(crate) fn store_offer(replacement: &Replacement) -> stored::Offer {
    stored::Offer {
        output: Some(store_sealed(&replacement.output)),
        inputs: replacement.inputs.iter().map(|input| input.0).collect(),
        purge: replacement.purge.map(Into::into),
    }
}

pub(in crate::metadata) fn load_offer(range: RangeId, writer: NodeId, run: RunId, offer: stored::Offer) -> Replacement {
    Replacement {
        writer,
        run,
        output: load_sealed(range, offer.output.unwrap_or_default()),
        inputs: offer.inputs.into_iter().map(SegmentId).collect(),
        purge: offer.purge.map(Into::into),
    }
}

pub(crate) fn store_holdings(holdings: &[Holding]) -> stored::Holdings {
    let trailing_gaps = Vec::from_iter(holdings.iter().map(|it| it.end.0 - it.records_end.0));
    stored::Holdings {
        partitions: holdings.iter().map(|it| it.partition).collect(),
        firsts: holdings.iter().map(|it| it.first.0).collect(),
        lengths: holdings.iter().map(|it| it.end.0 - it.first.0).collect(),
        records: holdings.iter().map(|it| it.records).collect(),
        trailing_gaps: if trailing_gaps.iter().all(|&gap| gap == 0) { Vec::new() } else { trailing_gaps },
    }
}

pub(in crate::metadata) fn load_holdings(holdings: &stored::Holdings) -> Arc<[Holding]> {
    let columns = holdings.partitions.iter().zip(&holdings.firsts).zip(&holdings.lengths).zip(&holdings.records);
    let trailing_gaps = holdings.trailing_gaps.iter().copied().chain(std::iter::repeat(0));
    let holdings = columns.zip(trailing_gaps).map(|((((&partition, &first), &length), &records), gap)| Holding {
        partition,
        first: Offset(first),
        end: Offset(first + length),
        records,
        records_end: Offset(first + length - gap),
    });
    holdings.collect()
}
