//! Takes the batches that other frontends forward to this node's primary.

use rangelog_peer::{
    Peers, RangeId, SegmentId,
    messages::{ForwardReply, ForwardRequest},
};
use rangelog_replication::{Committed, Content, Numbering, Primary, Produce};

use super::trace;

pub(super) fn accept(peers: &Peers, primary: &Primary) {
    let primary = primary.clone();
    peers.handle(move |frontend, mut request: ForwardRequest| {
        let transaction = request.transaction.take().map(Into::into);
        let range = RangeId(request.range);
        let segment = SegmentId(request.segment);
        let numbering = match (request.remainder, request.sparse) {
            (true, _) => Numbering::Remainder,
            (false, true) => Numbering::Sparse,
            (false, false) => Numbering::Consecutive,
        };
        let queued = Content::from_request(request).map(|content| {
            let span = trace::receiving(content.head(), range, frontend);
            trace::within(span, primary.append(Produce { range, segment, content, numbering, transaction }))
        });
        async move {
            let Committed { offset, is_parted, duplicate, watermark, earlier } = queued?.await?;
            Ok(ForwardReply {
                offset: offset.0,
                parted: is_parted,
                duplicate,
                segment: watermark.segment.0,
                commit: watermark.commit.0,
                stability: watermark.stability(),
                earlier: earlier.into_iter().map(Into::into).collect(),
            })
        }
    });
}
