//! Gives the batches of an elastic topic's segment their offsets in their partitions (E2).
//!
//! Invariant: a partition's batch begins where its last one ended, unless a restored batch names a later offset.

use std::collections::BTreeMap;

use rangelog_protocol::{ErrorKind, Offset, Result, elastic::PartitionOffsets};

use super::content::Content;
use crate::frame::{Label, LabelKind};

/// A segment rolls at this many frames, since its index has an entry for each.
const MAX_FRAMES: usize = 1 << 17;

pub(super) struct Labeller {
    /// Where each partition of the range ended when the segment was opened.
    bases: PartitionOffsets,
    /// The end of each partition that has been written to since.
    ends: BTreeMap<u32, Offset>,
    frames: usize,
}

impl Labeller {
    pub fn new(bases: PartitionOffsets) -> Self {
        Self { bases, ends: BTreeMap::new(), frames: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.frames >= MAX_FRAMES
    }

    /// Where the partitions end that have records in the segment.
    pub fn ends(&self) -> PartitionOffsets {
        self.ends.iter().map(|(&partition, &end)| (partition, end)).collect()
    }

    /// A label for each of the batches, which must then be stored. If one is refused, nothing changes.
    pub fn label(&mut self, content: &Content) -> Result<Vec<Label>> {
        let mut moved = BTreeMap::new();
        let mut label = |kind, partition, wanted: Option<Offset>, records: u32| {
            let known = moved.get(&partition).or(self.ends.get(&partition)).copied();
            let absent = || ErrorKind::InvalidArgument.error(format!("the range does not hold partition {partition}"));
            let end = known.or_else(|| self.bases.get(partition)).ok_or_else(absent)?;
            let offset = wanted.unwrap_or(end);
            if offset < end {
                return Err(ErrorKind::Conflict.error(format!("partition {partition} is past offset {offset} already")));
            }
            moved.insert(partition, offset + records.into());
            Ok(Label { kind, partition, offset })
        };
        let labels = match content {
            Content::Unlabelled(_) | Content::Restored(..) | Content::Mirrored(_) => {
                unreachable!("the sequencer has refused it")
            }
            Content::Whole(partition, batch) => vec![label(LabelKind::Whole, *partition, None, batch.span())?],
            Content::Parted(parts) => {
                let kinds = std::iter::repeat_n(LabelKind::Part, parts.len() - 1).chain([LabelKind::LastPart]);
                let labels =
                    parts.iter().zip(kinds).map(|(it, kind)| label(kind, it.partition, it.offset, it.batch.span()));
                labels.collect::<Result<_>>()?
            }
        };
        self.ends.extend(moved);
        self.frames += labels.len();
        Ok(labels)
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::{Batch, Record};

    use super::*;
    use crate::Part;

    #[test]
    fn each_partition_counts_on_from_its_base_and_a_refusal_takes_no_offsets() {
        let mut labeller = Labeller::new([(1, Offset(10)), (3, Offset(0))].into_iter().collect());
        let batch = Batch::of(&[Record::default(), Record::default()], None);
        let mut offsets = |parts: &[(u32, Option<u64>)]| {
            let part = |&(partition, at): &(u32, Option<u64>)| Part {
                partition,
                offset: at.map(Offset),
                range_offset: None,
                batch: batch.clone(),
            };
            let labels = labeller.label(&Content::Parted(parts.iter().map(part).collect()));
            labels.map(|labels| Vec::from_iter(labels.iter().map(|it| it.offset.0))).map_err(|error| error.kind())
        };
        assert_eq!(offsets(&[(1, None), (3, None), (1, None)]), Ok(vec![10, 0, 12]));
        assert_eq!(offsets(&[(1, None), (2, None)]), Err(ErrorKind::InvalidArgument));
        assert_eq!(offsets(&[(3, Some(7)), (3, Some(8))]), Err(ErrorKind::Conflict));
        assert_eq!(offsets(&[(1, None), (3, Some(7))]), Ok(vec![14, 7]));
        assert_eq!(Vec::from_iter(labeller.ends().iter()), [(1, Offset(16)), (3, Offset(9))]);
    }
}
