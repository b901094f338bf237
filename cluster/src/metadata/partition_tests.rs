//! Partitions through any history of seals, splits, merges and retention (E2).

use proptest::prelude::*;
use rangelog_peer::{
    RangeId,
    messages::control::{Abandon, Command, RangeCommand, command::Kind, range_command::Change},
};
use rangelog_protocol::{Offset, elastic::PartitionOffsets};

use super::{
    Metadata, MetadataBuilder, command,
    tests::{commit, create_elastic_in, reshaping, seal, seeded},
};

const PARTITIONS: u32 = 64;

fn labelled(ranges: u32) -> Metadata {
    let mut metadata = MetadataBuilder::new(3).0;
    metadata.begin_labelling(0);
    create_elastic_in(metadata, ranges)
}

/// If `command` is a seal with records, gives them all to the partition that `pick` chooses. Returns that, and their end.
fn label(metadata: &Metadata, command: &mut Command, pick: u8) -> Option<(u32, Offset)> {
    let Some(Kind::Range(RangeCommand { range, change: Some(Change::Seal(seal)), .. })) = &mut command.kind else {
        return None;
    };
    let active = metadata.range(RangeId(*range))?.active.as_ref().filter(|active| active.segment.base.0 < seal.end)?;
    let bases = active.partition_bases.as_ref()?;
    let (partition, base) = bases.iter().nth(usize::from(pick) % bases.iter().len())?;
    let end = base + (seal.end - active.segment.base.0);
    seal.partition_ends = Some((&PartitionOffsets::from_iter([(partition, end)])).into());
    Some((partition, end))
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn a_partitions_segments_have_each_offset_from_its_floor_to_its_end(
        steps in prop::collection::vec((any::<(u8, u8, u8)>(), any::<u8>()), 0..120),
    ) {
        let mut metadata = labelled(1);
        let mut ends = [Offset(0); PARTITIONS as usize];
        for (step, pick) in steps {
            let mut command = reshaping(&metadata, step);
            let written = label(&metadata, &mut command, pick);
            if let (Ok(()), Some((partition, end))) = (commit(&mut metadata, command), written) {
                ends[partition as usize] = end;
            }
        }
        let topic = metadata.topic("t").unwrap();
        prop_assume!(topic.ranges.numbers().all(|number| metadata.labels(topic, number)));
        let loaded = Metadata::from_stored(metadata.to_stored()).unwrap();
        prop_assert_eq!((&loaded.ranges, &loaded.partition_floors), (&metadata.ranges, &metadata.partition_floors));
        for (partition, end) in (0..).zip(ends) {
            let log = metadata.partition_log(topic.id, partition).unwrap();
            let mut next = log.floor();
            for slice in log.slices_from(Offset(0)) {
                prop_assert_eq!(slice.from, next);
                next = slice.end.unwrap_or(next);
            }
            prop_assert_eq!(next, end);
        }
    }
}

#[test]
fn a_seal_must_say_where_its_partitions_end_and_after_a_loss_none_of_their_offsets_is_used_again() {
    let mut metadata = labelled(1);
    let mut sealing = seal(&metadata, RangeId(1), 5);
    assert!(commit(&mut metadata, sealing.clone()).unwrap_err().message().contains("leaves out its partitions"));

    commit(&mut metadata, command(Kind::Abandon(Abandon { nodes: vec![], log_lost: true }))).unwrap();
    label(&metadata, &mut sealing, 3);
    commit(&mut metadata, sealing).unwrap();
    let bases = metadata.range(RangeId(1)).unwrap().active.clone().unwrap().partition_bases.unwrap();
    assert_eq!([2, 3].map(|partition| bases.get(partition).unwrap().0), [1 << 32, (1 << 32) + 5]);
}
