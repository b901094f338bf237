//! Walks over all ranges in pieces, so that a million of them hold up nothing else.

use std::{collections::VecDeque, sync::Arc};

use rangelog_peer::RangeId;

use crate::{Metadata, Range};

/// How many ranges and segments one piece has, which is a few milliseconds of work.
pub(crate) const PIECE: usize = 4096;

/// A walk that visits each range once, and can be asked for again while it is under way.
#[derive(Default)]
pub struct Sweep {
    left: VecDeque<std::ops::Range<RangeId>>,
}

impl Sweep {
    /// Has every range visited once more. It goes on from where it is, so restarts cannot keep it from any range.
    pub fn restart(&mut self, metadata: &Metadata) {
        let here = self.left.front().map_or(RangeId(0), |left| left.start);
        self.left = [here..metadata.next_range_id(), RangeId(0)..here].into();
    }

    /// Whether it has come to its end.
    pub fn is_over(&self) -> bool {
        self.left.is_empty()
    }

    /// The next ranges.
    pub fn next_piece<'a>(&mut self, metadata: &'a Metadata) -> Vec<&'a Range> {
        let mut piece = Vec::new();
        let mut size = 0;
        while let Some(left) = self.left.pop_front() {
            for range in metadata.ranges_from(left.start).take_while(|range| range.id < left.end) {
                if size >= PIECE {
                    self.left.push_front(range.id..left.end);
                    return piece;
                }
                size += 1 + range.sealed.len();
                piece.push(&**range);
            }
        }
        piece
    }

    /// Visits every range, and lets other tasks run between the pieces.
    pub async fn visit_all<'a>(metadata: &'a Metadata, mut visit: impl FnMut(&'a Range)) {
        let mut sweep = Self::default();
        sweep.restart(metadata);
        loop {
            sweep.next_piece(metadata).into_iter().for_each(&mut visit);
            if sweep.is_over() {
                return;
            }
            tokio::task::yield_now().await;
        }
    }
}

/// For a loop that acts on both changes and the passing of time.
pub(crate) struct Patrol {
    seen: Arc<Metadata>,
    next: RangeId,
}

impl Patrol {
    pub fn new(metadata: Arc<Metadata>) -> Self {
        Self { seen: metadata, next: RangeId(0) }
    }

    /// The ranges that have changed since the last call, and the next few of the rest, by id.
    pub fn next_ranges<'a>(&mut self, metadata: &'a Arc<Metadata>) -> Vec<&'a Range> {
        let mut in_turn = metadata.ranges_from(self.next).map(Arc::as_ref);
        let mut ranges = Vec::from_iter(in_turn.by_ref().take(PIECE));
        self.next = in_turn.next().map_or(RangeId(0), |range| range.id);
        let changed = metadata.changed_ranges(&self.seen);
        self.seen = metadata.clone();
        ranges.extend(changed.into_iter().filter_map(|id| metadata.range(id)).map(Arc::as_ref));
        ranges.sort_by_key(|range| range.id);
        ranges.dedup_by_key(|range| range.id);
        ranges
    }

    /// Whether the last call reached the last range.
    pub fn has_come_round(&self) -> bool {
        self.next == RangeId(0)
    }
}

#[cfg(test)]
mod tests {
    use rangelog_peer::NodeId;
    use rangelog_protocol::Offset;

    use super::*;
    use crate::MetadataBuilder;

    fn ids(ranges: Vec<&Range>) -> Vec<u64> {
        ranges.iter().map(|range| range.id.0).collect()
    }

    #[test]
    fn a_sweep_that_is_restarted_goes_on_and_then_comes_round_to_where_it_was() {
        let mut builder = MetadataBuilder::new(1);
        builder.create_topic("orders", &[NodeId(1); PIECE + 10]);
        let metadata = builder.metadata();
        let mut sweep = Sweep::default();
        sweep.restart(&metadata);
        assert_eq!(ids(sweep.next_piece(&metadata)), Vec::from_iter(1..=PIECE as u64));

        sweep.restart(&metadata);
        let visited = [ids(sweep.next_piece(&metadata)), ids(sweep.next_piece(&metadata))].concat();
        assert_eq!(visited, Vec::from_iter((PIECE as u64 + 1..=PIECE as u64 + 10).chain(1..=PIECE as u64)));
        assert!(sweep.is_over());
    }

    #[test]
    fn a_patrol_comes_to_a_changed_range_before_its_turn() {
        let mut builder = MetadataBuilder::new(1);
        let last = builder.create_topic("orders", &[NodeId(1); 3 * PIECE]).ranges[3 * PIECE as u32 - 1];
        let mut patrol = Patrol::new(builder.metadata());
        builder.seal(last, Offset(1), NodeId(1));
        let visited = ids(patrol.next_ranges(&builder.metadata()));
        assert_eq!(visited, Vec::from_iter((1..=PIECE as u64).chain([last.0])));
    }
}
