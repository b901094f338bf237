//! Decides how much a subscriber may be sent.
//!
//! Invariant: nothing is sent while the window is used up, and what is sent overdraws it by one record at most, or by
//! one batch where batches are sent whole.

use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Batch, Record, Records},
    units::format_size,
};

const DEFAULT: Credit = Credit { records: 10_000, bytes: 1 << 20 };
const LARGEST: Credit = Credit { records: 1_000_000, bytes: 64 << 20 };
/// Decoded records stop here, well below what gRPC libraries accept in a message.
const MESSAGE_BYTES: u64 = 1 << 20;
/// What a record and each of its headers is charged beyond its bytes, which is about what it takes in memory.
const PART_BYTES: usize = 64;

/// An amount of a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// In records.
    pub records: u64,
    /// In bytes.
    pub bytes: u64,
}

/// Consecutive records of one range.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Pushed {
    /// The range's number.
    pub range: u32,
    /// The grant under which a member holds it.
    pub grant: u64,
    /// Where they begin, which may be inside the first batch.
    pub from: Offset,
    /// Where the next ones will.
    pub next: Offset,
    /// Empty unless batches were asked for.
    pub batches: Vec<Batch>,
    /// Empty if batches were asked for.
    pub records: Vec<(Offset, Record)>,
    /// What they take of the window.
    pub cost: Credit,
}

/// The limits on what may have been sent and not yet credited, and how much has.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    size: Credit,
    used: Credit,
}

impl Window {
    /// A window of this many records and bytes, or of the defaults.
    pub fn new(records: Option<u32>, bytes: Option<u32>) -> Result<Self> {
        let size = Credit {
            records: records.map_or(DEFAULT.records, u64::from),
            bytes: bytes.map_or(DEFAULT.bytes, u64::from),
        };
        let why = if !(1..=LARGEST.records).contains(&size.records) {
            format!("a window cannot be {} records; use 1 to {}", size.records, LARGEST.records)
        } else if !(1..=LARGEST.bytes).contains(&size.bytes) {
            format!("a window cannot be {} bytes; use 1 to {}", size.bytes, format_size(LARGEST.bytes))
        } else {
            return Ok(Self { size, used: Credit::default() });
        };
        Err(ErrorKind::InvalidArgument.error(why))
    }

    pub(super) fn is_open(&self) -> bool {
        self.has_room_after(Credit::default())
    }

    /// Half the window, so that one fetch can be on its way while the last is being handled.
    pub(super) fn fetch_bytes(&self) -> usize {
        self.size.bytes.div_ceil(2) as usize
    }

    /// The same, with room for no more than `bytes`.
    pub(super) fn narrowed_to(mut self, bytes: usize) -> Self {
        self.size.bytes = self.size.bytes.min(self.used.bytes.saturating_add(bytes as u64));
        self
    }

    pub(super) fn charge(&mut self, cost: Credit) {
        assert!(self.is_open(), "records were sent although the window was used up: {self:?}");
        self.used = Credit { records: self.used.records + cost.records, bytes: self.used.bytes + cost.bytes };
    }

    pub(super) fn credit(&mut self, Credit { records, bytes }: Credit) {
        self.used =
            Credit { records: self.used.records.saturating_sub(records), bytes: self.used.bytes.saturating_sub(bytes) };
    }

    /// As many whole batches as there is room for.
    pub(super) fn cut_batches(&self, batches: &[Batch], from: Offset) -> Pushed {
        let mut pushed = Pushed { from, next: from, ..Pushed::default() };
        for batch in batches {
            if !self.has_room_after(pushed.cost) {
                break;
            }
            // A batch with gaps would have to be inflated to tell how many of its records lie before `from`.
            pushed.cost.records += (batch.end_offset().0 - batch.base_offset().max(from).0).min(batch.count().into());
            pushed.cost.bytes += batch.bytes().len() as u64;
            pushed.next = batch.end_offset();
            pushed.batches.push(batch.clone());
        }
        pushed
    }

    /// As many records as there is room for. One that cannot be decoded is an error only once it is the first.
    pub(super) fn cut_records(&self, batches: &[Batch], from: Offset) -> Result<Pushed> {
        let mut pushed = Pushed { from, ..Pushed::default() };
        let mut records = Records::new(batches.iter().cloned(), from).kept();
        while self.has_room_after(pushed.cost) && pushed.cost.bytes < MESSAGE_BYTES {
            match records.next() {
                Some(Ok((offset, record))) => {
                    pushed.cost =
                        Credit { records: pushed.cost.records + 1, bytes: pushed.cost.bytes + charge(&record) };
                    pushed.records.push((offset, record));
                }
                Some(Err(error)) if pushed.records.is_empty() => return Err(error),
                _ => break,
            }
        }
        Ok(Pushed { next: records.position(), ..pushed })
    }

    fn has_room_after(&self, cost: Credit) -> bool {
        self.used.records + cost.records < self.size.records && self.used.bytes + cost.bytes < self.size.bytes
    }
}

fn charge(record: &Record) -> u64 {
    (PART_BYTES * (1 + record.headers.len()) + record.content_len()) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three records of 36 bytes, which are charged 100 each.
    fn bytes_at(base: u64) -> Vec<u8> {
        let record = Record { value: Some(vec![0; 36].into()), ..Record::default() };
        let mut bytes = Batch::of(&vec![record; 3], None).bytes().to_vec();
        bytes[..8].copy_from_slice(&base.to_be_bytes());
        bytes
    }

    fn batches() -> [Batch; 2] {
        [0, 3].map(|base| Batch::from_trusted(bytes_at(base).into()).unwrap())
    }

    fn offsets(pushed: &Pushed) -> Vec<u64> {
        pushed.records.iter().map(|(offset, _)| offset.0).collect()
    }

    #[test]
    fn whichever_limit_comes_first_closes_the_window_until_it_is_credited() {
        for (records, bytes, sent) in [(3, 1000, &[1, 2, 3][..]), (10, 150, &[1, 2]), (10, 1, &[1])] {
            let mut window = Window::new(Some(records), Some(bytes)).unwrap();
            let pushed = window.cut_records(&batches(), Offset(1)).unwrap();
            assert_eq!((&offsets(&pushed)[..], pushed.next), (sent, Offset(1 + sent.len() as u64)));
            window.charge(pushed.cost);
            assert!(!window.is_open());
            window.credit(pushed.cost);
            assert!(window.is_open());
        }
    }

    #[test]
    fn credit_beyond_the_window_does_not_widen_it() {
        let mut window = Window::new(Some(2), None).unwrap();
        window.credit(Credit { records: u64::MAX, bytes: u64::MAX });
        assert_eq!(offsets(&window.cut_records(&batches(), Offset(0)).unwrap()), [0, 1]);
    }

    #[test]
    fn a_batch_goes_whole_and_is_charged_for_the_records_that_are_wanted() {
        let pushed = Window::new(Some(1), None).unwrap().cut_batches(&batches(), Offset(1));
        assert_eq!((pushed.batches.len(), pushed.cost.records, pushed.next), (1, 2, Offset(3)));
    }

    #[test]
    fn a_gap_in_a_batch_takes_nothing_of_the_window() {
        let mut sparse = bytes_at(0);
        sparse[23..27].copy_from_slice(&999_u32.to_be_bytes()); // The last offset's delta.
        let batches = [sparse, bytes_at(1000)].map(|bytes| Batch::from_trusted(bytes.into()).unwrap());
        let pushed = Window::new(Some(4), None).unwrap().cut_batches(&batches, Offset(0));
        assert_eq!((pushed.cost.records, pushed.next), (6, Offset(1003)));
    }

    #[test]
    fn the_records_before_one_that_cannot_be_decoded_are_sent_and_then_it_is_named() {
        let mut damaged = bytes_at(0);
        *damaged.last_mut().unwrap() = 0x7e; // The third record now claims headers that it lacks.
        let window = Window::new(None, None).unwrap();
        let batches = [Batch::from_trusted(damaged.into()).unwrap()];
        let pushed = window.cut_records(&batches, Offset(0)).unwrap();
        assert_eq!(offsets(&pushed), [0, 1]);
        assert!(window.cut_records(&batches, pushed.next).unwrap_err().message().contains("at offset 2"));
    }
}
