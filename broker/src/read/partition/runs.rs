//! Says where the records of a range are in their partitions, for a backup.

use rangelog_cluster::Topic;
use rangelog_protocol::{ErrorKind, Offset, Result};
use rangelog_replication::frame::Frame;

use crate::{
    read::{
        PATIENCE, ReadPath,
        locate::{Location, locate},
        sieve::Sieve,
    },
    topics::{deleted, in_range, range_id},
};

const READ_BYTES: usize = 1 << 20;
const MAX_RUNS: usize = 65_536;

/// Records that follow one another both in a range and in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The partition.
    pub partition: u32,
    /// The first record's offset in the partition.
    pub offset: Offset,
    /// How many there are.
    pub records: u32,
}

impl ReadPath {
    /// The runs of a range's records from `from` on: at least one. The range must hold whole partitions.
    pub async fn runs(&self, topic: &Topic, number: u32, from: Offset) -> Result<Vec<Run>> {
        let id = range_id(topic, number)?;
        let partitions = topic.settings.elasticity.partitions;
        let kin = topic.lineage.as_ref().and_then(|lineage| lineage.get(number));
        let kin = kin.filter(|kin| partitions.are_whole_in(kin.span));
        let read = async {
            let kin = kin
                .ok_or_else(|| ErrorKind::InvalidArgument.error("it holds no whole partitions of an elastic topic"))?;
            let end = self.end(id).await?;
            let metadata = self.fresh_metadata(PATIENCE).await?;
            let span = match locate(&metadata, metadata.range(id).ok_or_else(deleted)?, end, from) {
                Location::Stored(span) if span.from == from => span,
                _ => return Err(ErrorKind::OffsetOutOfRange.error(format!("there is no record at offset {from}"))),
            };
            let frames = self.replica.read(span.segment, from, span.until, READ_BYTES, &span.sources).await?;
            let batches = Vec::from_iter(frames.iter().map(|frame| frame.batch.clone()));
            let sieve = Sieve::of(partitions, kin);
            self.memory.decode(&batches, move || runs_of(&frames, sieve, from)).await
        };
        read.await.map_err(|error| in_range(error, &self.cluster.metadata(), id))
    }
}

fn runs_of(frames: &[Frame], sieve: Sieve, from: Offset) -> Result<Vec<Run>> {
    let mut runs = Vec::<Run>::new();
    let mut add = |run: Run| {
        match runs.last_mut().filter(|it| it.partition == run.partition && it.offset + it.records.into() == run.offset)
        {
            Some(last) => last.records += run.records,
            None => runs.push(run),
        }
        runs.len() < MAX_RUNS
    };
    for Frame { label, batch, .. } in frames {
        if let Some(label) = label {
            let skipped = from.0.saturating_sub(batch.base_offset().0);
            let records = batch.span() - skipped as u32;
            add(Run { partition: label.partition, offset: label.offset + skipped, records });
            continue;
        }
        for placed in sieve.place(std::slice::from_ref(batch), from) {
            let (partition, offset, _) = placed?;
            if !add(Run { partition, offset, records: 1 }) {
                return Ok(runs);
            }
        }
    }
    Ok(runs)
}
