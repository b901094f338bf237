//! Replaces adjacent sealed segments with one that covers the same offsets (X1, X2).
//!
//! The output is **staged**, which gives it a new id and its replicas. One run of one node writes it, and then
//! **offers** it in place of its inputs. The other replicas fetch it as they would any sealed segment.
//!
//! Invariant: the inputs go only in the command that puts the output in their place, and only when it has as many copies
//! as they had. That includes one in the object store. Until then no reader knows of the output, so it can be discarded at any point.

use std::sync::Arc;

use rangelog_peer::{
    NodeId, Nodes, RangeId, RunId, SegmentId, SegmentRef,
    messages::control::{Offer, Stage},
};
use rangelog_protocol::{ErrorKind, Result};

use super::{Metadata, Purge, Range, SealedSegment, codec::load_offer, to_ids};

/// A segment that is to take the place of sealed ones. A range has at most one at a time.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Replacement {
    /// The node that writes it.
    pub writer: NodeId,
    /// The only run of that node that may (R2).
    pub run: RunId,
    /// The new segment. Until it has been written, only its name and its replicas are known.
    pub output: SealedSegment,
    /// The segments that it replaces, in order. There are none until it has been written.
    pub inputs: Vec<SegmentId>,
    /// The tombstones that it leaves out.
    pub purge: Option<Purge>,
}

impl Replacement {
    /// Whether its writer has offered it.
    pub fn is_written(&self) -> bool {
        !self.inputs.is_empty()
    }
}

impl Range {
    pub(super) fn replacement_mut(&mut self, output: SegmentId) -> Option<&mut Replacement> {
        self.replacement.as_mut().filter(|it| it.output.segment.id == output).map(Arc::make_mut)
    }

    pub(super) fn offer(&mut self, output: SegmentId, offer: &Offer) -> Result<()> {
        let Some(staged) = self.replacement_mut(output).filter(|it| !it.is_written()) else { return Ok(()) };
        let written = load_offer(staged.output.segment.range, staged.writer, staged.run, offer.clone());
        if written.output.segment != staged.output.segment || written.output.rewritten.is_none() {
            return Err(ErrorKind::Internal.error(format!("another segment was offered as segment {output}")));
        }
        *staged = written;
        Ok(())
    }

    /// The inputs of a written replacement, if all are still there and it covers exactly their offsets.
    fn inputs_of(&self, replacement: &Replacement) -> Option<Vec<&SealedSegment>> {
        let inputs: Vec<_> = replacement.inputs.iter().map(|&id| self.sealed_segment(id)).collect::<Option<_>>()?;
        let output = &replacement.output;
        let is_covered = inputs.first()?.segment.base == output.segment.base
            && inputs.last()?.end == output.end
            && inputs.is_sorted_by(|input, next| input.adjoins(next));
        // A segment that has expired is kept only for its producer table, and may have been vacated.
        (is_covered && output.end > self.start).then_some(inputs)
    }
}

impl Metadata {
    /// The segment that is being made to replace some of a range's sealed ones.
    pub fn replacement_in(&self, range: RangeId) -> Option<&Replacement> {
        self.range(range)?.replacement.as_deref()
    }

    /// The replacement that has this output, until that is swapped in or discarded.
    pub fn replacement_by(&self, output: SegmentRef) -> Option<&Replacement> {
        self.replacement_in(output.range).filter(|replacement| replacement.output.segment == output)
    }

    /// Whether any range has lost a sealed segment between `since` and this snapshot, as a replacement makes it do.
    pub fn has_lost_segments(&self, since: &Metadata) -> bool {
        self.changed_ranges(since).into_iter().filter_map(|id| since.range(id).zip(self.range(id))).any(|(was, is)| {
            is.sealed.changed_since(&was.sealed).any(|sealed| is.sealed_segment(sealed.segment.id).is_none())
        })
    }

    /// Whether a range's written replacement cannot be swapped in until its writer has uploaded it.
    pub fn awaits_upload(&self, range: &Range, replacement: &Replacement) -> bool {
        let mut inputs = replacement.inputs.iter().filter_map(|&input| range.sealed_segment(input));
        replacement.output.object.is_none() && self.is_tiered(range.topic) && inputs.any(|it| it.object.is_some())
    }

    /// How many copies a segment needs before it may take the place of `input`.
    pub(crate) fn copies_to_replace(&self, range: &Range, input: &SealedSegment) -> usize {
        self.copies_of(input).clamp(1, self.replicas_of(range) as usize)
    }

    /// A copy on a dead member counts, since that may come back.
    pub(crate) fn copies_of(&self, sealed: &SealedSegment) -> usize {
        sealed.holders.iter().filter(|&&holder| self.member(holder).is_some()).count()
    }

    pub(super) fn stage(&mut self, range: &mut Range, first: SegmentId, stage: &Stage) {
        let Some(first) = range.sealed_segment(first).filter(|_| range.replacement.is_none()) else { return };
        let segment = self.name_segment(range.id, first.segment.base);
        let output = SealedSegment {
            segment,
            end: segment.base,
            bytes: 0,
            max_timestamp: -1,
            stored_at: first.stored_at,
            replicas: to_ids(&stage.replicas),
            holders: Nodes::default(),
            revision: 0,
            producers: None,
            is_labelled: first.is_labelled,
            holdings: None,
            rewritten: None,
            object: None,
        };
        let writer = NodeId(stage.writer);
        let run = RunId(stage.run);
        range.replacement = Some(Arc::new(Replacement { writer, run, output, inputs: Vec::new(), purge: None }));
    }

    /// Swaps a written replacement in if it has its copies, and discards it if it has lost an input or its object.
    pub(super) fn settle_replacement(&mut self, range: &mut Range) {
        let Some(replacement) = range.replacement.take_if(|it| it.is_written()) else { return };
        let Some(inputs) = range.inputs_of(&replacement) else { return };
        let copies = self.copies_of(&replacement.output);
        let is_short = inputs.iter().any(|input| copies < self.copies_to_replace(range, input));
        if is_short || self.awaits_upload(range, &replacement) {
            range.replacement = Some(replacement);
            return;
        }
        // The output's object has stayed on the list of uploads, so that discarding the output could not leak it (S2).
        if replacement.output.object.as_ref().is_some_and(|object| !self.adopt_upload(object.id)) {
            return;
        }
        replacement.inputs.iter().for_each(|&input| self.drop_sealed(range, Some(input)));
        self.loads.count_sealed(&replacement.output, 1);
        range.sealed.insert(replacement.output.clone());
        replacement.purge.into_iter().for_each(|purge| range.note_purge(purge));
    }
}
