//! Reads a run of records in either direction, however large they are.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use rangelog_broker::{RangeRead, ReadPath};
use rangelog_cluster::Topic;
use rangelog_protocol::{
    Offset, Result,
    batch::{Batch, Records},
};
use serde_json::Value;

use super::shown::{IN_A_LIST, shown};

const READ_BYTES: usize = 256 << 10;
/// Once one answer has read this much, each scan stops at its first chance.
const ANSWER_BYTES: usize = 16 << 20;

/// Every record at some consecutive offsets.
pub(super) struct Scanned {
    /// Oldest first.
    pub records: VecDeque<Value>,
    pub offsets: Range<Offset>,
    /// The scan stopped early, because the answer had read too many bytes.
    pub is_cut_short: bool,
}

/// The reads of one answer.
pub(super) struct Scanner<'a> {
    reads: &'a ReadPath,
    topic: &'a Arc<Topic>,
    bytes_read: usize,
}

impl<'a> Scanner<'a> {
    pub fn new(reads: &'a ReadPath, topic: &'a Arc<Topic>) -> Self {
        Self { reads, topic, bytes_read: 0 }
    }

    /// The first `count` records from an offset on.
    pub async fn forwards(&mut self, range: u32, from: Offset, count: usize) -> Result<Scanned> {
        let mut scanned = Scanned { records: VecDeque::new(), offsets: from..from, is_cut_short: false };
        while scanned.records.len() < count && !scanned.is_cut_short {
            let at = scanned.offsets.end;
            let room = count - scanned.records.len();
            let RangeRead { batches, next, at_end, .. } = self.read(range, at).await?;
            let records = self.decode(range, batches, at..next, Keep::First(room)).await?;
            let is_full = records.len() == room;
            scanned.offsets.end = records.back().filter(|_| is_full).map_or(next, |(last, _)| Offset(last.0 + 1));
            scanned.records.extend(records.into_iter().map(|(_, record)| record));
            if is_full || at_end || next == at {
                break;
            }
            scanned.is_cut_short = self.is_spent();
        }
        Ok(scanned)
    }

    /// The last `count` records among some offsets.
    ///
    /// A log is read only forwards, and the sizes of its records are not known beforehand. So this steps back in
    /// windows that double, and what it has when it stops always reaches up to the newest.
    pub async fn backwards(&mut self, range: u32, among: Range<Offset>, count: usize) -> Result<Scanned> {
        let mut scanned = Scanned { records: VecDeque::new(), offsets: among.end..among.end, is_cut_short: false };
        let mut width = 1_u64;
        while scanned.records.len() < count && scanned.offsets.start > among.start {
            let until = scanned.offsets.start;
            let room = count - scanned.records.len();
            let from = Offset(until.0.saturating_sub(width)).max(among.start);
            let Some((first, records)) = self.window(range, among.start, from..until, room, width == 1).await? else {
                scanned.is_cut_short = true;
                break;
            };
            assert!(first < until, "a window that ends at {until} began at {first}");
            // The records that are still wanted are expected to lie as far apart as these did.
            let spacing = (until.0 - first.0).checked_div(records.len() as u64).unwrap_or(u64::MAX);
            let most = spacing.saturating_mul((room - records.len()) as u64);
            width = width.saturating_mul(2).min(most).max(2);
            scanned.offsets.start = first;
            records.into_iter().rev().for_each(|(_, record)| scanned.records.push_front(record));
        }
        Ok(scanned)
    }

    /// The last `count` records of a window, and the offset from which none is missing. The window's first batch may
    /// begin before it, and counts back to `floor`. `None` if the answer has read too much, unless the window `is_owed`.
    async fn window(
        &mut self,
        range: u32,
        floor: Offset,
        window: Range<Offset>,
        count: usize,
        is_owed: bool,
    ) -> Result<Option<(Offset, Decoded)>> {
        let mut records = Decoded::new();
        let mut at = window.start;
        while at < window.end {
            if self.is_spent() && !is_owed {
                return Ok(None);
            }
            let RangeRead { batches, next, .. } = self.read(range, at).await?;
            if next == at {
                return Ok(None);
            }
            let from = if at == window.start { floor } else { at };
            records.extend(self.decode(range, batches, from..window.end, Keep::Last(count)).await?);
            records.drain(..records.len().saturating_sub(count));
            at = next;
        }
        let oldest = records.front().map_or(window.start, |&(offset, _)| offset);
        Ok(Some((if records.len() == count { oldest } else { oldest.min(window.start) }, records)))
    }

    fn is_spent(&self) -> bool {
        self.bytes_read >= ANSWER_BYTES
    }

    async fn read(&mut self, range: u32, from: Offset) -> Result<RangeRead> {
        let read = self.reads.read_range(self.topic, range, from, READ_BYTES).await?;
        self.bytes_read += read.batches.iter().map(|batch| batch.bytes().len()).sum::<usize>();
        Ok(read)
    }

    async fn decode(&self, range: u32, batches: Vec<Batch>, among: Range<Offset>, keep: Keep) -> Result<Decoded> {
        self.reads.memory.decode(&batches.clone(), move || decode(range, &batches, among, keep)).await
    }
}

type Decoded = VecDeque<(Offset, Value)>;

#[derive(Clone, Copy)]
enum Keep {
    First(usize),
    Last(usize),
}

fn decode(range: u32, batches: &[Batch], among: Range<Offset>, keep: Keep) -> Result<Decoded> {
    let mut kept = VecDeque::new();
    for record in Records::new(batches.iter().cloned(), among.start) {
        let (offset, record) = record?;
        match keep {
            _ if offset >= among.end => break,
            Keep::First(count) if kept.len() == count => break,
            Keep::Last(count) if kept.len() == count => drop(kept.pop_front()),
            _ => {}
        }
        kept.push_back((offset, record));
    }
    Ok(kept.into_iter().map(|(offset, record)| (offset, shown(range, offset, &record, IN_A_LIST))).collect())
}
