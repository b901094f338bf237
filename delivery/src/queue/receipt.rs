//! A lease as the text that its worker holds.
//!
//! ```text
//! base64url( version u8 | length and LeaseRef | the queue's name | CRC-32C of all that, little-endian )
//! ```
//!
//! The checksum only catches accidents. What makes a receipt unforgeable is its nonce, which the coordinator drew at
//! random.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use prost::Message;
use rangelog_peer::messages::LeaseRef;
use rangelog_protocol::{ErrorKind, Result, checksum};

const VERSION: u8 = 1;
/// Above the longest that is ever written.
const MAX_TEXT_BYTES: usize = 512;

pub(super) fn write(group: &str, lease: &LeaseRef) -> String {
    let mut bytes = Vec::with_capacity(64 + group.len());
    bytes.push(VERSION);
    lease.encode_length_delimited(&mut bytes).expect("a vector grows as needed");
    bytes.extend(group.as_bytes());
    bytes.extend(checksum(&bytes).to_le_bytes());
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

/// The queue that a call's receipts are of. A call whose receipts are not all of one queue is refused when it is made.
pub fn queue_of(receipts: &[String]) -> Result<String> {
    let none = || ErrorKind::InvalidArgument.error("the call names no receipts; give at least one");
    Ok(read(receipts.first().ok_or_else(none)?)?.0)
}

/// The queue's name, and the lease.
pub(super) fn read(text: &str) -> Result<(String, LeaseRef)> {
    parse(text).ok_or_else(|| {
        let shown: String = text.chars().take(80).collect();
        ErrorKind::InvalidReceipt.error(format!("{shown:?} is not a receipt; give the whole text that a take returned"))
    })
}

fn parse(text: &str) -> Option<(String, LeaseRef)> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode((text.len() <= MAX_TEXT_BYTES).then_some(text)?).ok()?;
    let (body, _) = bytes.split_last_chunk().filter(|(body, sum)| checksum(body).to_le_bytes() == **sum)?;
    let mut rest = body.strip_prefix(&[VERSION])?;
    let lease = LeaseRef::decode_length_delimited(&mut rest).ok()?;
    Some((str::from_utf8(rest).ok()?.to_owned(), lease))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: LeaseRef = LeaseRef { topic: u64::MAX, range: u32::MAX, offset: u64::MAX, key: Some(7), nonce: 9 };

    #[test]
    fn the_longest_receipt_reads_back_and_cannot_be_taken_for_a_flag() {
        let group = "€".repeat(85);
        let text = write(&group, &LEASE);
        assert!(text.starts_with('A'));
        assert_eq!(read(&text), Ok((group, LEASE)));
    }

    #[test]
    fn a_receipt_that_is_cut_or_changed_anywhere_is_refused() {
        let text = write("mail", &LEASE);
        for at in 0..text.len() {
            let other = if &text[at..=at] == "x" { "y" } else { "x" };
            for damaged in [&text[..at], &[&text[..at], other, &text[at + 1..]].concat()] {
                assert_eq!(read(damaged).map_err(|error| error.kind()), Err(ErrorKind::InvalidReceipt), "{damaged}");
            }
        }
    }
}
