//! One active segment, as its primary sees it: what may be appended, and when it must end.
//!
//! Invariant: a segment never returns to [`Phase::Appending`]. That is why its primary's own seal needs no fence.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::{Bytes, BytesMut};
use rangelog_peer::{
    HighWatermark, NodeId, Nodes, OpenTransaction, SegmentRef,
    messages::{SegmentTransactionsReply, SegmentTransactionsRequest},
};
use rangelog_protocol::{
    ErrorKind, Offset,
    elastic::{KeySpan, PartitionOffsets},
};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::time::Instant;

use super::{
    committer::{Committer, Waiter},
    content::Content,
    labeller::Labeller,
    producers::{ProducerTable, Verdict},
    quorum::Quorum,
    replicator::NextOffset,
    request::{Committed, Produce, Request},
    sequencer::{Extent, Sequencer},
};

/// A segment that the metadata has made this run the primary of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    /// The active segment.
    pub segment: SegmentRef,
    /// Its replicas, this node among them.
    pub replicas: Nodes,
    /// The range's last sealed segment, from which the producer table is rebuilt.
    pub predecessor: Option<Predecessor>,
    /// Where the table comes from instead, in a range that a split or a merge has made and that has no records yet.
    pub inheritance: Option<Inheritance>,
    /// Present if the segment is labelled: the offset at which each partition begins in it.
    pub partition_bases: Option<PartitionOffsets>,
    /// The segment rolls at this size.
    pub max_bytes: u64,
    /// The segment rolls this long after its first record.
    pub max_age: Duration,
    /// The segment is to be sealed now.
    pub retiring: bool,
    /// Transactions may be open, so the stable offset is not known until the producer table is.
    pub has_transactions: bool,
    /// The range takes mirrored batches and no others. Once it is false it stays so (M1).
    pub is_mirror: bool,
}

impl Assignment {
    pub(super) fn has_earlier_producers(&self) -> bool {
        self.predecessor.is_some() || self.inheritance.is_some()
    }
}

/// The producer tables that a new range of an elastic topic starts with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inheritance {
    /// The range's span.
    pub span: KeySpan,
    /// Its nearest ancestors that have had records, newest first: each one's number and span, and its last segment.
    pub donors: Vec<((u32, KeySpan), Predecessor)>,
}

/// A sealed segment, and where to read it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Predecessor {
    /// The segment.
    pub segment: SegmentRef,
    /// Its sealed end.
    pub end: Offset,
    /// The nodes that hold it, best first.
    pub sources: Vec<NodeId>,
    /// Its producer table as of that end, if the metadata keeps this in place of the segment.
    pub table: Option<Arc<Bytes>>,
    /// It has replaced other segments, so its last frame has the table as of its end, and nothing is replayed (X4).
    pub is_rewritten: bool,
}

/// A segment that its primary has stopped for good, with everything committed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finished {
    /// The segment.
    pub segment: SegmentRef,
    /// What it holds.
    pub extent: Extent,
    /// If it is labelled: where the partitions end that have records in it.
    pub partition_ends: PartitionOffsets,
    /// The replicas that have synced all of it: a majority at least.
    pub holders: Vec<NodeId>,
    /// When its last record was stored, if it has any.
    pub last_append: Option<Instant>,
}

/// A replica that has not acknowledged all that is committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lag {
    /// The active segment.
    pub segment: SegmentRef,
    /// The replica.
    pub replica: NodeId,
    /// What it has acknowledged.
    pub synced: Offset,
    /// The commit point.
    pub commit: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Appending,
    /// Stopped, and waiting for what was sequenced to be committed.
    Draining,
    /// Its own seal has been proposed.
    Sealing,
    /// Fenced, or without a majority. Only a full seal can tell where the segment ends.
    Deposed(&'static str),
}

pub(super) struct ActiveSegment {
    pub assignment: Assignment,
    pub phase: Phase,
    pub sequencer: Sequencer,
    pub quorum: Quorum,
    pub committer: Committer,
    /// `None` until it is known which transactions are open.
    pub watermark: Option<HighWatermark>,
    /// One for each follower.
    pub next_offsets: Vec<(NodeId, NextOffset)>,
    /// Requests that wait for the producer table or for the next segment, oldest first.
    pub parked: VecDeque<Request>,
    /// A frontend has asked about a producer, so the table is rebuilt even if no request waits for it.
    pub is_table_wanted: bool,
    pub rebuilding_table: bool,
    pub awaits_rebuild: bool,
    /// When it is next looked at although nothing happens to it, as the pipeline's agenda has it.
    pub next_look: Option<Instant>,
    first_append: Option<Instant>,
    last_append: Option<Instant>,
}

impl ActiveSegment {
    /// `earlier` is the range's last segment that this node was primary of, whose producer table may still be good.
    pub fn new(assignment: Assignment, me: NodeId, earlier: Option<&mut ActiveSegment>) -> Self {
        let base = assignment.segment.base;
        let inherited = earlier.filter(|earlier| earlier.ends_where_starts(&assignment));
        let producers = inherited.and_then(|earlier| earlier.sequencer.producers.take());
        let followers = assignment.replicas.iter().filter(|&&replica| replica != me);
        let may_have_open = assignment.has_transactions && assignment.has_earlier_producers();
        let mut active = Self {
            watermark: None,
            phase: Phase::Appending,
            sequencer: Sequencer::new(assignment.segment, assignment.partition_bases.clone(), producers),
            quorum: Quorum::new(&assignment.replicas, base),
            committer: Committer::default(),
            next_offsets: followers.map(|&follower| (follower, NextOffset::At(base))).collect(),
            parked: VecDeque::new(),
            is_table_wanted: false,
            rebuilding_table: false,
            awaits_rebuild: false,
            next_look: None,
            first_append: None,
            last_append: None,
            assignment,
        };
        if active.update_watermark().is_none() && !may_have_open {
            active.watermark = Some(HighWatermark::plain(active.segment().id, base));
        }
        active
    }

    /// Whether all that was sequenced here, and nothing else, comes before `next`. Equal offsets do not prove it: this
    /// segment's tail may have been cut, and another primary have written as many records in its place.
    fn ends_where_starts(&self, next: &Assignment) -> bool {
        let sealed_as_written = |it: &Predecessor| it.segment == self.segment() && it.end == self.end();
        self.end() == next.segment.base
            && (self.first_append.is_none() || next.predecessor.as_ref().is_some_and(sealed_as_written))
    }

    pub fn segment(&self) -> SegmentRef {
        self.assignment.segment
    }

    /// The offset after the last record sequenced.
    pub fn end(&self) -> Offset {
        self.sequencer.extent.end
    }

    /// Called when the commit point has moved, or the producer table has been rebuilt.
    pub fn update_watermark(&mut self) -> Option<HighWatermark> {
        let id = self.segment().id;
        if let Sequencer { producers: Some(table), closing, .. } = &mut self.sequencer {
            let watermark = closing.advance(&table.transactions, id, self.quorum.commit());
            let earlier = self.watermark.replace(watermark).unwrap_or_default();
            assert!(
                earlier.stable <= watermark.stable,
                "the stable offset fell from {earlier:?} to {watermark:?} (T4)"
            );
        }
        self.watermark
    }

    /// The transactions that are open as of the commit point.
    pub fn open_transactions(&self) -> impl Iterator<Item = &OpenTransaction> {
        self.sequencer.producers.iter().flat_map(|table| self.sequencer.closing.open(&table.transactions))
    }

    /// `None` until the producer table has been rebuilt.
    pub fn describe_transactions(
        &self,
        request: &SegmentTransactionsRequest,
        now: Instant,
    ) -> Option<SegmentTransactionsReply> {
        let watermark = self.watermark?;
        let table = self.sequencer.producers.as_ref()?;
        let aborted = self.sequencer.closing.aborted(&table.transactions);
        Some(SegmentTransactionsReply {
            commit: watermark.commit.0,
            stability: watermark.stability(),
            open: self.open_transactions().map(Into::into).collect(),
            aborted: aborted.iter().skip(request.known_aborts as usize).map(Into::into).collect(),
            producers: if request.wants_producers { table.describe(now) } else { Vec::new() },
        })
    }

    pub fn lags(&self) -> impl Iterator<Item = Lag> {
        let commit = self.quorum.commit();
        self.assignment.replicas.iter().filter_map(move |&replica| {
            let synced = self.quorum.synced(replica).filter(|&synced| synced < commit)?;
            Some(Lag { segment: self.segment(), replica, synced, commit })
        })
    }

    /// Forgets expired producers, and gives up the room that only a busy segment needs.
    pub fn tidy(&mut self, now: Instant) {
        self.parked.shrink_to_fit();
        self.committer.shrink();
        self.sequencer.producers.iter_mut().for_each(|table| table.expire(now));
    }

    pub fn next_offset(&mut self, follower: NodeId) -> Option<&mut NextOffset> {
        self.next_offsets.iter_mut().find(|(node, _)| *node == follower).map(|(_, next)| next)
    }

    /// Sequences a request into `out`, answers it, or parks it. Whatever happens to it affects no other request.
    pub fn admit(&mut self, request: Request, out: &mut BytesMut, now: Instant) {
        if !self.assignment.has_earlier_producers() {
            self.sequencer.producers.get_or_insert_with(ProducerTable::default);
        }
        let is_open = self.phase == Phase::Appending && !self.is_due_to_roll(now);
        if !is_open || self.sequencer.producers.is_none() || !self.parked.is_empty() {
            return self.parked.push_back(request);
        }
        let Request { produce, answer, .. } = request;
        let end_before = self.end();
        let Produce { content, numbering, transaction, .. } = produce;
        if content.is_mirrored() != self.assignment.is_mirror {
            return answer.send(Err(ErrorKind::Unavailable.error("the topic's mirror is being promoted")));
        }
        let (location, verdict) = match self.sequencer.sequence(&content, numbering, transaction.as_ref(), out, now) {
            Ok(sequenced) => sequenced,
            Err(refusal) => return answer.send(Err(refusal)),
        };
        let duplicate = verdict != Verdict::New;
        if location.end <= self.quorum.commit() {
            let earlier = if let Verdict::Earlier(pieces) = verdict { pieces } else { Vec::new() };
            let watermark = self.watermark.expect("it is known once the producer table is");
            return answer.send(Ok(Committed { earlier, ..Committed::at(location, duplicate, watermark) }));
        }
        if !duplicate && matches!(content, Content::Parted(_)) {
            self.quorum.keep_together(end_before..location.end);
        }
        self.first_append.get_or_insert(now);
        self.last_append = Some(now);
        self.committer.wait(Waiter { location, duplicate, answer }, now);
    }

    /// Outside a simulation, this changes nothing.
    pub fn sabotage(&mut self, runtime: &Runtime, Produce { content, transaction, .. }: &mut Produce) {
        let Some((table, transaction)) = self.sequencer.producers.as_mut().zip(transaction.as_mut()) else { return };
        if runtime.sabotaged(Sabotage::LateBatchOpens) && !content.head().is_marker() {
            table.transactions.forget_closed();
        }
        if runtime.sabotaged(Sabotage::LateMarkerCloses) && content.head().is_marker() {
            let open = table.transactions.open().find(|open| open.transaction.id == transaction.id);
            transaction.number = open.map_or(transaction.number, |open| open.transaction.number);
        }
    }

    pub fn is_due_to_roll(&self, now: Instant) -> bool {
        self.assignment.retiring
            || self.sequencer.extent.bytes >= self.assignment.max_bytes
            || self.sequencer.producers.as_ref().is_some_and(|table| table.transactions.is_full())
            || self.sequencer.labeller.as_deref().is_some_and(Labeller::is_full)
            || self.too_old_at().is_some_and(|at| now >= at)
    }

    pub fn too_old_at(&self) -> Option<Instant> {
        self.first_append?.checked_add(self.assignment.max_age)
    }

    /// The seal to propose, once the segment is draining and everything is committed.
    pub fn finished(&self) -> Option<Finished> {
        if self.phase != Phase::Draining || self.quorum.commit() != self.end() {
            return None;
        }
        Some(Finished {
            segment: self.segment(),
            extent: self.sequencer.extent,
            partition_ends: self.sequencer.labeller.as_deref().map(Labeller::ends).unwrap_or_default(),
            holders: self.quorum.holders_of_commit(),
            last_append: self.last_append,
        })
    }

    /// Gives up on what is not committed. A seal may yet keep it, so its producers are told that nobody knows.
    pub fn depose(&mut self, why: &'static str) {
        self.phase = Phase::Deposed(why);
        let unknown = format!("the primary stopped before a majority had synced the batch, because {why}");
        self.committer.fail_all(&ErrorKind::OutcomeUnknown.error(unknown));
    }

    pub fn is_idle(&self) -> bool {
        self.phase == Phase::Appending
            && self.watermark.is_some()
            && self.parked.is_empty()
            && self.committer.stalled_since.is_none()
    }
}
