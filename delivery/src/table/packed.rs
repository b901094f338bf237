//! A table that is not in use, in one allocation.
//!
//! Each row is three lengths, then the part of its key that it does not share with the row before, and then its value.
//! A position so takes about eight bytes. This is never stored or sent.

use bytes::Bytes;
use prost::{decode_length_delimiter, encode_length_delimiter};

use super::{Table, charge};

pub(crate) struct PackedTable(Box<[u8]>);

impl PackedTable {
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    pub fn unpack(&self) -> Table {
        let mut table = Table::default();
        let mut rest = &self.0[..];
        let mut key = Vec::new();
        while !rest.is_empty() {
            let [shared, own, value] = [(); 3].map(|()| decode_length_delimiter(&mut rest).expect("it was packed so"));
            key.truncate(shared);
            key.extend(&rest[..own]);
            let value = &rest[own..own + value];
            rest = &rest[own + value.len()..];
            table.bytes += charge(&key, value);
            table.rows.insert(Bytes::copy_from_slice(&key), Bytes::copy_from_slice(value));
        }
        table
    }
}

impl Table {
    pub(crate) fn pack(&self) -> PackedTable {
        assert!(self.changes.is_empty(), "the coordinator would never hear of these changes");
        let mut packed = Vec::with_capacity(self.logged_bytes());
        let mut previous = &[][..];
        for (key, value) in &self.rows {
            let shared = key.iter().zip(previous).take_while(|(a, b)| a == b).count();
            for length in [shared, key.len() - shared, value.len()] {
                encode_length_delimiter(length, &mut packed).expect("a vector grows as needed");
            }
            packed.extend(&key[shared..]);
            packed.extend(value);
            previous = key;
        }
        PackedTable(packed[..].into())
    }
}
