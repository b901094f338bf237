//! What a lineage keeps of one range.

use super::KeySpan;
use crate::Offset;

/// One range of a [`Lineage`](super::Lineage), with its parents and its children.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Kin {
    /// The keys that it takes, or took.
    pub span: KeySpan,
    /// One if it came from a split, and two if from a merge. They stay here after they have been forgotten.
    pub parents: Vec<Parent>,
    /// Two after a split, and one after a merge.
    pub children: Vec<u32>,
    /// The offset after its last record, once it is sealed.
    pub end: Option<Offset>,
    /// The leader's wall clock when it was sealed.
    pub sealed_at: i64,
    /// It is sealed, and its start has reached its end.
    pub is_drained: bool,
    /// Added to the offset of one of its unlabelled records, it gives the record's offset in its partition. That lies
    /// after all that the range's ancestors have.
    pub shift: u64,
    /// An operator asked for the split that made it.
    pub is_by_hand: bool,
}

/// A range that a reader must finish before it starts another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parent {
    /// Its number.
    pub number: u32,
    /// The offset after its last record.
    pub end: Offset,
}
