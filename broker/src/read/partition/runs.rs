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

/// Offsets that follow one another both in a range and in a partition. Some may have no record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first offset in the range.
    pub range_offset: Offset,
    /// The partition.
    pub partition: u32,
    /// The first offset in the partition.
    pub offset: Offset,
    /// How many offsets there are.
    pub span: u64,
}

impl Run {
    /// Whether `later` has the same partition, and is as far away there as it is in the range.
    fn goes_on_with(&self, later: &Self) -> bool {
        self.partition == later.partition && self.offset + (later.range_offset.0 - self.range_offset.0) == later.offset
    }
}

impl ReadPath {
    /// Some of the runs of a range from `from` on. If there is a record at `from`, the first run has it. The range must
    /// hold whole partitions.
    pub async fn runs(&self, topic: &Topic, number: u32, from: Offset) -> Result<Vec<Run>> {
        self.across_replacements(|| self.try_runs(topic, number, from), Result::is_err).await
    }

    async fn try_runs(&self, topic: &Topic, number: u32, from: Offset) -> Result<Vec<Run>> {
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
                Location::Stored(span) => span,
                Location::BeforeStart(_) | Location::AtHorizon(_) => return Ok(Vec::new()),
                Location::MetadataIsStale => return Err(ErrorKind::Unavailable.error("it has just rolled")),
            };
            let frames = self.replica.read(span.segment, span.from, span.until, READ_BYTES, &span.sources).await?;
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
        match runs.last_mut().filter(|last| last.goes_on_with(&run)) {
            Some(last) => last.span = run.offset.0 + run.span - last.offset.0,
            None => runs.push(run),
        }
        runs.len() < MAX_RUNS
    };
    for Frame { label, batch, .. } in frames {
        if let Some(label) = label {
            let range_offset = from.max(batch.base_offset());
            let offset = label.offset + (range_offset.0 - batch.base_offset().0);
            add(Run { range_offset, partition: label.partition, offset, span: batch.end_offset().0 - range_offset.0 });
            continue;
        }
        for placed in sieve.place(std::slice::from_ref(batch), from) {
            let (partition, offset, _) = placed?;
            if !add(Run { range_offset: Offset(offset.0 - sieve.shift), partition, offset, span: 1 }) {
                return Ok(runs);
            }
        }
    }
    Ok(runs)
}
