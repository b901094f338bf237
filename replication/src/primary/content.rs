//! What one request asks a range to store, all of it or none.

use std::slice;

use rangelog_peer::messages::{ForwardRequest, ForwardedPart};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{self, Batch, Sequence},
};

use crate::frame;

/// Validated records for one range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    /// A batch for a segment without labels.
    Unlabelled(Batch),
    /// The same, which a restore puts at this offset of the range.
    Restored(Offset, Batch),
    /// A batch that was sent to this partition of an elastic topic.
    Whole(u32, Batch),
    /// A batch that has been parted by partition. There is at least one part, and all have the batch's sequence.
    Parted(Vec<Part>),
    /// What a mirror has made of its source's batches: at least one, each beginning where the one before it ends. They
    /// are stored only if the range ends where they begin (M2), and a seal may keep only the first few. They are never
    /// forwarded.
    Mirrored(Vec<Batch>),
}

/// One partition's records of a batch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    /// The partition.
    pub partition: u32,
    /// Where to store them there, if not at its end.
    pub offset: Option<Offset>,
    /// Where to store them in the range, if not at its end.
    pub range_offset: Option<Offset>,
    /// The records.
    pub batch: Batch,
}

impl Content {
    /// Each batch that is to be stored, in order.
    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.placed_batches().map(|(_, batch)| batch)
    }

    /// The same, each with the offset in the range that a restore has chosen for it.
    pub(super) fn placed_batches(&self) -> impl Iterator<Item = (Option<Offset>, &Batch)> {
        let (offset, whole, parts) = match self {
            Self::Unlabelled(batch) | Self::Whole(_, batch) => (None, slice::from_ref(batch), &[][..]),
            Self::Restored(offset, batch) => (Some(*offset), slice::from_ref(batch), &[][..]),
            Self::Mirrored(batches) => (None, &batches[..], &[][..]),
            Self::Parted(parts) => (None, &[][..], &parts[..]),
        };
        whole.iter().map(move |batch| (offset, batch)).chain(parts.iter().map(|part| (part.range_offset, &part.batch)))
    }

    /// Each batch, with its partition if the segment is labelled.
    pub(super) fn by_partition(&self) -> impl Iterator<Item = (Option<u32>, &Batch)> {
        let partition = move |index: usize| match self {
            Self::Unlabelled(_) | Self::Restored(..) | Self::Mirrored(_) => None,
            Self::Whole(partition, _) => Some(*partition),
            Self::Parted(parts) => Some(parts[index].partition),
        };
        self.batches().enumerate().map(move |(index, batch)| (partition(index), batch))
    }

    /// The first batch.
    pub fn head(&self) -> &Batch {
        self.batches().next().expect("there is at least one part")
    }

    /// `None` unless its producer is idempotent.
    pub fn sequence(&self) -> Option<Sequence> {
        self.head().sequence()
    }

    /// How many offsets its batches take up. Only a restored batch has fewer records than that.
    pub fn records(&self) -> u32 {
        self.batches().map(Batch::span).fold(0, u32::saturating_add)
    }

    /// The most that its frames take up, but for a producer table and the tags of a transaction.
    pub fn bytes(&self) -> usize {
        let bytes = |(offset, batch): (Option<Offset>, &Batch)| {
            let filler = offset.map_or(0, |_| frame::HEADER_LEN + batch::HEADER_LEN);
            filler + frame::HEADER_LEN + frame::LABEL_LEN + batch.bytes().len()
        };
        self.placed_batches().map(bytes).sum()
    }

    /// Whether it is for a mirror's topic.
    pub fn is_mirrored(&self) -> bool {
        matches!(self, Self::Mirrored(_))
    }

    /// Whether it is for a labelled segment.
    pub fn is_labelled(&self) -> bool {
        matches!(self, Self::Whole(..) | Self::Parted(_))
    }

    /// A copy in which every record has this timestamp.
    #[must_use]
    pub fn stamped(&self, timestamp: i64) -> Self {
        self.map(|batch| batch.stamped(timestamp))
    }

    /// A copy that belongs to its producer's transaction.
    #[must_use]
    pub fn in_transaction(&self) -> Self {
        self.map(Batch::in_transaction)
    }

    fn map(&self, change: impl Fn(&Batch) -> Batch) -> Self {
        match self {
            Self::Unlabelled(batch) => Self::Unlabelled(change(batch)),
            Self::Restored(offset, batch) => Self::Restored(*offset, change(batch)),
            Self::Whole(partition, batch) => Self::Whole(*partition, change(batch)),
            Self::Mirrored(batches) => Self::Mirrored(batches.iter().map(change).collect()),
            Self::Parted(parts) => {
                Self::Parted(parts.iter().map(|part| Part { batch: change(&part.batch), ..*part }).collect())
            }
        }
    }

    /// A request that forwards it. The caller fills in the range and the segment.
    pub fn to_request(&self) -> ForwardRequest {
        let forwarded = |part: &Part| ForwardedPart {
            partition: part.partition,
            offset: part.offset.map(|offset| offset.0),
            range_offset: part.range_offset.map(|offset| offset.0),
            batch: part.batch.bytes().clone(),
        };
        let empty = ForwardRequest::default();
        match self {
            Self::Unlabelled(batch) => ForwardRequest { batch: batch.bytes().clone(), ..empty },
            Self::Restored(offset, batch) => {
                ForwardRequest { batch: batch.bytes().clone(), range_offset: Some(offset.0), ..empty }
            }
            Self::Whole(to, batch) => ForwardRequest { batch: batch.bytes().clone(), partition: Some(*to), ..empty },
            Self::Parted(parts) => ForwardRequest { parts: parts.iter().map(forwarded).collect(), ..empty },
            Self::Mirrored(_) => unreachable!("a range is mirrored by its own primary"),
        }
    }

    /// What a frontend has forwarded.
    pub fn from_request(request: ForwardRequest) -> Result<Self> {
        let part = |ForwardedPart { partition, offset, range_offset, batch }| {
            let batch = Batch::from_trusted(batch)?;
            Ok(Part { partition, offset: offset.map(Offset), range_offset: range_offset.map(Offset), batch })
        };
        match (request.partition, request.parts.is_empty()) {
            (None, true) => Batch::from_trusted(request.batch).map(|batch| match request.range_offset {
                Some(offset) => Self::Restored(Offset(offset), batch),
                None => Self::Unlabelled(batch),
            }),
            (Some(partition), true) => Batch::from_trusted(request.batch).map(|batch| Self::Whole(partition, batch)),
            (None, false) => request.parts.into_iter().map(part).collect::<Result<_>>().map(Self::Parted),
            (Some(_), false) => Err(ErrorKind::InvalidArgument.error("a batch is either whole or parted")),
        }
    }
}
