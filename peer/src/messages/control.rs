//! The messages and the stored formats of the control plane.

use rangelog_protocol::{
    Error, Offset, access, api, elastic,
    quota::{QuotaChange, QuotaEntity, Rate},
};

#[allow(missing_docs, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/rangelog.control.v1.rs"));
}

pub use generated::*;

impl From<&elastic::PartitionOffsets> for PartitionOffsets {
    fn from(offsets: &elastic::PartitionOffsets) -> Self {
        let (partitions, offsets) = offsets.iter().map(|(partition, offset)| (partition, offset.0)).unzip();
        Self { partitions, offsets }
    }
}

impl From<&PartitionOffsets> for elastic::PartitionOffsets {
    fn from(stored: &PartitionOffsets) -> Self {
        stored.partitions.iter().copied().zip(stored.offsets.iter().copied().map(Offset)).collect()
    }
}

impl From<crate::SegmentObject> for SegmentObject {
    fn from(crate::SegmentObject { id, frames_len, index_len, index_checksum }: crate::SegmentObject) -> Self {
        Self { id: id.0, frames_len, index_len, index_checksum }
    }
}

impl From<SegmentObject> for crate::SegmentObject {
    fn from(SegmentObject { id, frames_len, index_len, index_checksum }: SegmentObject) -> Self {
        Self { id: crate::ObjectId(id), frames_len, index_len, index_checksum }
    }
}

impl From<&access::Grant> for Grant {
    fn from(grant: &access::Grant) -> Self {
        let api::Grant { permission, scope, name, prefix, acl } = grant.into();
        let acl = acl.map(|api::Acl { operation, deny, host }| Acl { operation, deny, host });
        Self { permission, scope, name, prefix, acl }
    }
}

impl TryFrom<Grant> for access::Grant {
    type Error = Error;

    fn try_from(Grant { permission, scope, name, prefix, acl }: Grant) -> Result<Self, Error> {
        let acl = acl.map(|Acl { operation, deny, host }| api::Acl { operation, deny, host });
        api::Grant { permission, scope, name, prefix, acl }.try_into()
    }
}

/// A stored rate of 0 stands for its removal.
impl From<&QuotaChange> for Quota {
    fn from(change: &QuotaChange) -> Self {
        let value = |rate| change.of(rate).map(|value| value.unwrap_or(0));
        Self {
            user: change.entity().user().map(str::to_owned),
            producer_byte_rate: value(Rate::Producer),
            consumer_byte_rate: value(Rate::Consumer),
        }
    }
}

impl TryFrom<&Quota> for QuotaChange {
    type Error = Error;

    fn try_from(quota: &Quota) -> Result<Self, Error> {
        let rates = [(Rate::Producer, quota.producer_byte_rate), (Rate::Consumer, quota.consumer_byte_rate)];
        let named = rates.into_iter().filter_map(|(rate, value)| Some((rate, Some(value?).filter(|&it| it > 0))));
        Self::new(QuotaEntity::named(quota.user.clone()), named)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_quota_tells_a_removed_rate_from_one_that_is_left_alone() {
        for rates in [vec![(Rate::Producer, Some(5))], vec![(Rate::Producer, None), (Rate::Consumer, Some(1))]] {
            let change = QuotaChange::new(QuotaEntity::named(None), rates).unwrap();
            assert_eq!(QuotaChange::try_from(&Quota::from(&change)), Ok(change));
        }
    }
}
