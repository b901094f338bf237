//! How nodes name what they keep in the object store.

use rangelog_protocol::{ClusterId, id};

use crate::messages::control::StoredKind;

id!(
    /// Unique in the cluster and never reused (S1). Each attempt to store an object has its own.
    ObjectId(u64), "{:016x}"
);

/// What an object holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    /// A sealed segment's frames, and then their index.
    Segment,
    /// A topic's settings and tiered segments, for a restore.
    Manifest,
    /// A few bytes, by which a node knows that its store is the one with the cluster's objects.
    Landmark,
}

impl ObjectKind {
    /// Where a cluster keeps the objects of this kind.
    pub fn directory(self, cluster: ClusterId) -> String {
        match self {
            Self::Segment => format!("{cluster}/segments"),
            Self::Manifest => format!("{cluster}/manifests"),
            Self::Landmark => format!("{cluster}/landmarks"),
        }
    }

    /// The name of an object of this kind.
    pub fn name(self, cluster: ClusterId, object: ObjectId) -> String {
        format!("{}/{object}", self.directory(cluster))
    }
}

impl From<ObjectKind> for StoredKind {
    fn from(kind: ObjectKind) -> Self {
        match kind {
            ObjectKind::Segment => Self::Segment,
            ObjectKind::Manifest => Self::Manifest,
            ObjectKind::Landmark => Self::Landmark,
        }
    }
}

impl From<StoredKind> for ObjectKind {
    fn from(kind: StoredKind) -> Self {
        match kind {
            StoredKind::Segment => Self::Segment,
            StoredKind::Manifest => Self::Manifest,
            StoredKind::Landmark => Self::Landmark,
        }
    }
}

/// The object that holds a sealed segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentObject {
    /// Its id.
    pub id: ObjectId,
    /// The size of the frames, which is where the index begins.
    pub frames_len: u64,
    /// The size of the index.
    pub index_len: u32,
    /// The index's checksum. The index names the segment that the frames belong to, so no other object passes for this one.
    pub index_checksum: u32,
}

impl SegmentObject {
    /// Its size.
    pub fn size(&self) -> u64 {
        self.frames_len + u64::from(self.index_len)
    }
}
