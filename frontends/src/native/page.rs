//! Decides what a read answers. Its cursor moves past exactly the records that the answer holds.

use rangelog_broker::RangeRead;
use rangelog_protocol::{
    ErrorKind, Offset, Result, api,
    batch::{Batch, Header, Record, Records},
    cursor::Cursor,
};

/// What the broker read of one range, starting at `from`.
pub(super) struct Part<R> {
    pub range: u32,
    pub from: Offset,
    pub read: R,
}

pub(crate) struct Page {
    /// Stands before the records of `parts`.
    cursor: Cursor,
    /// The ranges that have batches, in serving order.
    parts: Vec<Part<RangeRead>>,
    at_end: bool,
    /// Some range ends where it does only because a transaction is open.
    pub is_held: bool,
}

impl Page {
    /// A range that is only unavailable does not hold back the records of the others. Any other failure is reported at
    /// once, or a busy topic would hide it for ever.
    pub(super) fn new(cursor: Cursor, parts: impl Iterator<Item = Part<Result<RangeRead>>>) -> Result<Self> {
        let mut page = Self { cursor, parts: Vec::new(), at_end: true, is_held: false };
        let mut setback = None;
        let mut has_moved = false;
        for Part { range, from, read } in parts {
            page.cursor.set_position(range, from);
            has_moved |= read.as_ref().is_ok_and(|read| read.next > from);
            page.at_end &= read.as_ref().is_ok_and(|read| read.at_end);
            page.is_held |= read.as_ref().is_ok_and(|read| read.is_held);
            match read {
                Ok(read) if read.batches.is_empty() => page.cursor.set_position(range, read.next),
                Ok(read) => page.parts.push(Part { range, from, read }),
                Err(error) if error.kind().is_transient() => _ = setback.get_or_insert(error),
                Err(error) => return Err(error),
            }
        }
        if page.parts.is_empty() && !page.at_end && !has_moved {
            // A client would ask again at once, and never time out.
            return Err(setback.unwrap_or_else(|| ErrorKind::Unavailable.error("a range's end cannot be confirmed")));
        }
        Ok(page)
    }

    /// The answer to a read whose user stayed over its quota until the deadline.
    pub(super) fn throttled(cursor: Cursor) -> Self {
        Self { cursor, parts: Vec::new(), at_end: false, is_held: false }
    }

    /// The same page, of a topic that turned out to have more ranges: not at the end. If it is empty, only its cursor
    /// is of use, which may have passed gaps.
    pub(super) fn with_ranges_unread(self) -> Result<Self, Cursor> {
        if self.parts.is_empty() { Err(self.cursor) } else { Ok(Self { at_end: false, ..self }) }
    }

    pub(crate) fn batches(&self) -> Vec<Batch> {
        self.parts.iter().flat_map(|part| &part.read.batches).cloned().collect()
    }

    pub(crate) fn into_batches(mut self) -> api::ReadBatchesResponse {
        let ranges = self.parts.into_iter().map(|Part { range, from, read }| {
            self.cursor.served(range, read.next);
            let batches = read.batches.iter().map(|batch| batch.bytes().clone()).collect();
            api::RangeBatches { range, offset: from.0, batches }
        });
        api::ReadBatchesResponse { ranges: ranges.collect(), cursor: self.cursor.to_string(), at_end: self.at_end }
    }

    /// Shows each record to `visit`, with the cursor after it, for as long as that says to go on. Gives the cursor
    /// after the last that was shown, and whether that is at the end.
    pub(crate) fn walk(&self, mut visit: impl FnMut(u32, Offset, &Record, &Cursor) -> bool) -> Result<(Cursor, bool)> {
        let mut cursor = self.cursor.clone();
        let mut goes_on = true;
        for &Part { range, from, ref read } in &self.parts {
            for record in Records::new(read.batches.iter().cloned(), from) {
                if !goes_on {
                    return Ok((cursor, false));
                }
                let (offset, record) = record.map_err(|error| error.context(format_args!("range {range}")))?;
                cursor.served(range, offset + 1);
                goes_on = visit(range, offset, &record, &cursor);
            }
            cursor.served(range, read.next);
        }
        Ok((cursor, self.at_end))
    }

    /// Decodes one record, and more while they fit the limits, and gives their size in memory. `max_bytes` limits that
    /// size, since it may be far more than they took in a batch.
    pub(crate) fn to_records(&self, max_bytes: usize, max_records: u32) -> Result<(api::ReadResponse, usize)> {
        let mut cursor = self.cursor.clone();
        let mut records = Vec::new();
        let mut bytes = 0;
        for &Part { range, from, ref read } in &self.parts {
            for record in Records::new(read.batches.iter().cloned(), from).kept() {
                let (offset, record) = record.map_err(|error| error.context(format_args!("range {range}")))?;
                let size = decoded_size(&record);
                if !records.is_empty() && (bytes + size > max_bytes || records.len() == max_records as usize) {
                    return Ok((api::ReadResponse { records, cursor: cursor.to_string(), at_end: false }, bytes));
                }
                bytes += size;
                cursor.served(range, offset + 1);
                records.push(stored(range, offset, record));
            }
            cursor.served(range, read.next);
        }
        Ok((api::ReadResponse { records, cursor: cursor.to_string(), at_end: self.at_end }, bytes))
    }
}

fn decoded_size(record: &Record) -> usize {
    size_of::<api::StoredRecord>() + record.headers.len() * size_of::<api::Header>() + record.content_len()
}

pub(crate) fn stored(
    range: u32,
    Offset(offset): Offset,
    Record { timestamp, key, value, headers }: Record,
) -> api::StoredRecord {
    let headers = headers.into_iter().map(|Header { name, value }| api::Header { name, value }).collect();
    api::StoredRecord { range, offset, timestamp, key, value, headers }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::{ClusterId, TopicId};

    use super::*;

    /// A range of three records in one batch, read to its end.
    fn three(range: u32, from: u64) -> Part<Result<RangeRead>> {
        let batches = if from < 3 { vec![Batch::of(&vec![Record::default(); 3], None)] } else { Vec::new() };
        Part {
            range,
            from: Offset(from),
            read: Ok(RangeRead { is_held: false, batches, next: Offset(3), at_end: true }),
        }
    }

    fn failed(range: u32, kind: ErrorKind) -> Part<Result<RangeRead>> {
        Part { range, from: Offset(7), read: Err(kind.error("why")) }
    }

    fn start() -> Cursor {
        Cursor::new(ClusterId(1), TopicId(1))
    }

    #[test]
    fn small_reads_take_turns_among_ranges_and_return_each_record_once() {
        let mut cursor = start();
        let mut seen = Vec::new();
        loop {
            let part = |range| three(range, cursor.position(range).unwrap_or_default().0);
            let parts = cursor.serving_order(0..2).into_iter().map(part);
            let response = Page::new(cursor.clone(), parts).unwrap().to_records(1 << 20, 2).unwrap().0;
            seen.extend(response.records.iter().map(|record| (record.range, record.offset)));
            cursor = response.cursor.parse().unwrap();
            if response.at_end {
                break;
            }
        }
        assert_eq!(seen, [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (1, 2)]);
    }

    #[test]
    fn a_record_larger_than_the_limit_is_returned_alone() {
        let response = Page::new(start(), [three(0, 0)].into_iter()).unwrap().to_records(1, 0).unwrap().0;
        assert_eq!((response.records.len(), response.at_end), (1, false));
    }

    #[test]
    fn an_unavailable_range_keeps_its_place_and_delays_no_other() {
        let page = Page::new(start(), [failed(0, ErrorKind::Unavailable), three(1, 0)].into_iter());
        let response = page.unwrap().into_batches();
        assert_eq!((response.ranges.len(), response.at_end), (1, false));
        assert_eq!(response.cursor.parse::<Cursor>().unwrap().position(0), Some(Offset(7)));
    }

    #[test]
    fn a_failure_is_never_an_empty_answer_and_a_lasting_one_is_never_hidden() {
        let kind = |parts: [_; 2]| Page::new(start(), parts.into_iter()).err().map(|error| error.kind());
        assert_eq!(kind([three(0, 3), failed(1, ErrorKind::Unavailable)]), Some(ErrorKind::Unavailable));
        assert_eq!(kind([three(0, 0), failed(1, ErrorKind::Damaged)]), Some(ErrorKind::Damaged));
    }
}
