//! Hands out the records of one response, and knows at every step which cursor would resume there.

use std::collections::VecDeque;

use bytes::Bytes;
use rangelog_protocol::{
    Error, Offset, Result, api,
    batch::{Batch, Record, Records},
    cursor::Cursor,
};

use crate::StoredRecord;

pub(super) struct Page {
    unread: VecDeque<Unread>,
    /// The cursor after the whole page.
    pub(super) end: Cursor,
    pub(super) at_end: bool,
}

/// What is left of one range.
pub(crate) struct Unread {
    pub range: u32,
    records: Records<std::vec::IntoIter<Batch>>,
    /// Kept, so that the next call fails again where it would otherwise skip.
    failure: Option<Error>,
}

impl Page {
    pub(super) fn new(response: api::ReadBatchesResponse) -> Result<Self> {
        let unread = response.ranges.into_iter().map(|it| Unread::new(it.range, it.offset, it.batches));
        Ok(Self { unread: unread.collect::<Result<_>>()?, end: response.cursor.parse()?, at_end: response.at_end })
    }

    pub(super) fn next(&mut self) -> Result<Option<StoredRecord>> {
        while let Some(unread) = self.unread.front_mut() {
            if let Some(record) = unread.next_record()? {
                return Ok(Some(record));
            }
            self.unread.pop_front();
        }
        Ok(None)
    }

    /// The cursor just after the last record handed out.
    pub(super) fn cursor(&self) -> Cursor {
        let mut cursor = self.end.clone();
        self.unread.iter().for_each(|unread| cursor.set_position(unread.range, unread.records.position()));
        cursor
    }
}

impl Unread {
    /// The records of `batches` from `offset` on.
    pub fn new(range: u32, offset: u64, batches: Vec<Bytes>) -> Result<Self> {
        let batches = batches.into_iter().map(Batch::from_trusted).collect::<Result<Vec<_>>>()?;
        Ok(Self { range, records: Records::new(batches, Offset(offset)), failure: None })
    }

    pub fn next_record(&mut self) -> Result<Option<StoredRecord>> {
        let range = self.range;
        match self.records.next() {
            Some(Ok((Offset(offset), Record { timestamp, key, value, headers }))) => {
                Ok(Some(StoredRecord { range, offset, timestamp, key, value, headers }))
            }
            Some(Err(error)) => Err(self.failure.insert(error.context(format_args!("range {range}"))).clone()),
            None => self.failure.clone().map_or(Ok(None), Err),
        }
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::{ClusterId, TopicId};

    use super::*;

    fn batch(base: u64, records: usize) -> Vec<u8> {
        let mut bytes = Batch::of(&vec![Record::default(); records], None).bytes().to_vec();
        bytes[..8].copy_from_slice(&base.to_be_bytes());
        bytes
    }

    /// Range 0 is read from offset 11 to 13, and range 1 from 0 to 2.
    fn page(second: Vec<u8>) -> Page {
        let mut end = Cursor::new(ClusterId(1), TopicId(1));
        end.served(0, Offset(13));
        end.served(1, Offset(2));
        let ranges = vec![
            api::RangeBatches { range: 0, offset: 11, batches: vec![batch(10, 3).into()] },
            api::RangeBatches { range: 1, offset: 0, batches: vec![second.into()] },
        ];
        Page::new(api::ReadBatchesResponse { ranges, cursor: end.to_string(), at_end: true }).unwrap()
    }

    fn positions(page: &Page) -> [u64; 2] {
        [0, 1].map(|range| page.cursor().position(range).unwrap().0)
    }

    #[test]
    fn after_each_record_the_cursor_resumes_just_past_it_in_every_range() {
        let mut page = page(batch(0, 2));
        assert_eq!(positions(&page), [11, 0]);
        for (place, resume) in [((0, 11), [12, 0]), ((0, 12), [13, 0]), ((1, 0), [13, 1]), ((1, 1), [13, 2])] {
            let record = page.next().unwrap().unwrap();
            assert_eq!(((record.range, record.offset), positions(&page)), (place, resume));
        }
        assert_eq!(page.next(), Ok(None));
    }

    #[test]
    fn a_record_that_cannot_be_decoded_names_its_place_and_is_never_skipped() {
        let mut damaged = batch(0, 2);
        *damaged.last_mut().unwrap() = 0x7e; // The second record now claims headers that it lacks.
        let mut page = page(damaged);
        for _ in 0..3 {
            page.next().unwrap();
        }
        for _ in 0..2 {
            assert!(page.next().unwrap_err().message().contains("range 1: cannot decode the record at offset 1"));
            assert_eq!(positions(&page), [13, 1]);
        }
    }
}
