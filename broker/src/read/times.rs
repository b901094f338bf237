//! Finds records by their timestamps, which need not rise.

use rangelog_cluster::Metadata;
use rangelog_protocol::{Mark, Offset, RangeId, Result};

use super::{
    PATIENCE,
    locate::{Location, Span, locate},
};
use crate::{Broker, topics::deleted};

impl Broker {
    /// The offset and the timestamp of the first record whose timestamp is at or after `timestamp`.
    pub async fn first_record_since(&self, range: RangeId, timestamp: i64) -> Result<Option<(Offset, i64)>> {
        Ok(self.seek_time(range, timestamp).await?.0)
    }

    /// The offset and the timestamp of the first record that has the range's highest timestamp.
    pub async fn newest_record(&self, range: RangeId) -> Result<Option<(Offset, i64)>> {
        let end = self.end(range).await?;
        let metadata = self.fresh_metadata(PATIENCE).await?;
        // A bisection of time, since the index answers no other question. No record is newer than `ceiling`.
        let (mut newest, mut ceiling) = (self.seek(&metadata, range, end, 0).await?, i64::MAX);
        while let Some((_, floor)) = newest.filter(|&(_, floor)| floor < ceiling) {
            let middle = ceiling - (ceiling - floor) / 2;
            match self.seek(&metadata, range, end, middle).await? {
                None => ceiling = middle - 1,
                newer => newest = newer,
            }
        }
        Ok(newest)
    }

    /// Also gives the end that it looked up to.
    pub(super) async fn seek_time(&self, range: RangeId, timestamp: i64) -> Result<(Option<(Offset, i64)>, Offset)> {
        let end = self.end(range).await?;
        // Fresh, so that it knows the segment that the probe named (R8).
        let metadata = self.fresh_metadata(PATIENCE).await?;
        let start = metadata.range(range).map(|range| range.start).unwrap_or_default();
        Ok((self.seek(&metadata, range, end, timestamp).await?, end.commit.max(start)))
    }

    async fn seek(&self, metadata: &Metadata, range: RangeId, end: Mark, time: i64) -> Result<Option<(Offset, i64)>> {
        let range = metadata.range(range).ok_or_else(deleted)?;
        let too_old = range.sealed.iter().take_while(|sealed| sealed.max_timestamp < time);
        let mut next = too_old.last().map_or(range.start, |sealed| sealed.end.max(range.start));
        while let Location::Stored(span) = locate(metadata, range, end, next) {
            let Span { segment, from, until, ref sources } = span;
            let Some(base) = self.0.replica.seek_time(segment, from, until, time, sources).await? else {
                next = until;
                continue;
            };
            for frame in self.fetch(&Span { from: base.max(from), ..span }, 1).await?.0 {
                for record in frame.batch.records()? {
                    let (offset, record) = record?;
                    if offset >= from && record.timestamp >= time {
                        return Ok(Some((offset, record.timestamp)));
                    }
                }
                // Its late records all lie before the range's start.
                next = frame.batch.end_offset();
            }
        }
        Ok(None)
    }
}
