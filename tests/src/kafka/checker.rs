//! Judges the answers to a Kafka consumer, in a topic whose record number `n` belongs at offset `n`.

use rangelog_protocol::{
    Offset,
    batch::{Batch, Records},
};

use super::{Offsets, connection::FetchedPartition};

/// The errors that Kafka's consumers answer by trying again, without moving or telling their application.
const RETRIED: [i16; 4] = [3, 6, 7, 56];

/// What a consumer knew when it sent a fetch.
pub(super) struct Asked {
    pub positions: Offsets,
    /// How far each partition's records had been acknowledged.
    pub acknowledged: Offsets,
    pub max_bytes: u32,
}

pub(super) fn check_fetch(asked: &Asked, partitions: &[FetchedPartition]) -> Result<(), String> {
    let sizes = Vec::from_iter(partitions.iter().flat_map(|it| &it.batches).map(|batch| batch.bytes().len()));
    if sizes.len() > 1 && sizes.iter().sum::<usize>() > asked.max_bytes as usize {
        return Err(format!("a fetch of {} bytes was given batches of {sizes:?}", asked.max_bytes));
    }
    partitions.iter().try_for_each(|FetchedPartition { index, error, end, batches }| {
        let partition = *index as usize;
        let from = asked.positions[partition];
        let broken = |what: String| format!("a fetch of partition {partition} from offset {from} {what}");
        if *error != 0 {
            return RETRIED.contains(error).then_some(()).ok_or_else(|| broken(format!("failed with error {error}")));
        }
        let next = check_records(from, batches).map_err(broken)?;
        match *end as u64 {
            end if end < next => Err(broken(format!("went on to {next}, past its high watermark of {end}"))),
            // Nothing else tells a consumer that it has caught up.
            end if end == from => check_end(partition, end, asked.acknowledged[partition]),
            _ => Ok(()),
        }
    })
}

/// Checks that the records follow on from `from` with the right values, and gives the offset after the last.
fn check_records(from: u64, batches: &[Batch]) -> Result<u64, String> {
    if batches.iter().any(|batch| batch.end_offset().0 <= from || !batch.is_intact()) {
        return Err("was given a batch with nothing new, or a damaged one".to_owned());
    }
    Records::new(batches.iter().cloned(), Offset(from)).try_fold(from, |next, record| {
        let (Offset(offset), record) = record.map_err(|error| error.to_string())?;
        match record.value.unwrap_or_default() {
            _ if offset != next => Err(format!("skipped from offset {next} to {offset}")),
            number if number != offset.to_string() => Err(format!("found record {number:?} at offset {offset}")),
            _ => Ok(next + 1),
        }
    })
}

/// An end must lie past every record that was acknowledged before it was asked for (R9).
pub(super) fn check_end(partition: usize, end: u64, acknowledged: u64) -> Result<(), String> {
    let stale =
        || format!("partition {partition} was said to end at {end}, after {acknowledged} had been acknowledged");
    (end >= acknowledged).then_some(()).ok_or_else(stale)
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::batch::{BatchBuilder, Record};

    use super::*;

    fn batch(base: u64, number: u64) -> Batch {
        let mut builder = BatchBuilder::with_capacity(0);
        builder.push(&Record { value: Some(number.to_string().into()), ..Record::default() });
        builder.finish_spanning(Offset(base), 1, Default::default(), None)
    }

    #[test]
    fn each_broken_promise_is_named() {
        let asked = Asked { positions: [5; _], acknowledged: [7; _], max_bytes: 150 };
        let verdict = |error, end, batches| check_fetch(&asked, &[FetchedPartition { index: 0, error, end, batches }]);
        assert_eq!(verdict(0, 6, vec![batch(5, 5)]), Ok(()));
        assert_eq!(verdict(6, -1, vec![]), Ok(()));
        for (error, end, batches, fault) in [
            (1, -1, vec![], "failed with error 1"),
            (0, 5, vec![], "said to end at 5"),
            (0, 5, vec![batch(5, 5)], "past its high watermark"),
            (0, 7, vec![batch(4, 4)], "nothing new"),
            (0, 7, vec![batch(6, 6)], "skipped from offset 5"),
            (0, 7, vec![batch(5, 4)], "found record"),
            (0, 8, vec![batch(5, 5), batch(6, 6), batch(7, 7)], "a fetch of 150 bytes"),
        ] {
            assert!(verdict(error, end, batches).is_err_and(|why| why.contains(fault)), "{fault}");
        }
    }
}
