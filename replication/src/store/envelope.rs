//! The wrapping of the catalog, of indexes and of segment files' headers. It never changes, so that any release can
//! tell a newer file from a damaged one.
//!
//! ```text
//! checksum u32 | magic 8 bytes | version u32 | length u32 | body        (little-endian; the checksum covers the rest)
//! ```

use bytes::{Buf, BufMut};
use rangelog_protocol::checksum;

use crate::frame::fill_in_checksum;

pub(super) const HEADER_LEN: usize = 20;

/// One kind of file, at the version that this release writes.
pub(super) struct Format {
    pub magic: [u8; 8],
    pub version: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unreadable {
    Damaged,
    Newer(u32),
    /// The envelope is intact, and its body is nothing that this release writes.
    Undecodable,
}

impl Format {
    pub fn wrap(&self, body: &[u8]) -> Vec<u8> {
        let mut out = Vec::with_capacity(HEADER_LEN + body.len());
        out.put_u32_le(0);
        out.put_slice(&self.magic);
        out.put_u32_le(self.version);
        out.put_u32_le(body.len() as u32);
        out.put_slice(body);
        fill_in_checksum(&mut out);
        out
    }

    /// The body of the envelope at the front of `bytes`.
    pub fn unwrap<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], Unreadable> {
        let mut header = bytes.get(..HEADER_LEN).ok_or(Unreadable::Damaged)?;
        let crc = header.get_u32_le();
        let magic = header.get_u64().to_be_bytes();
        let version = header.get_u32_le();
        let whole = bytes.get(..HEADER_LEN + header.get_u32_le() as usize).ok_or(Unreadable::Damaged)?;
        if magic != self.magic || checksum(&whole[4..]) != crc {
            return Err(Unreadable::Damaged);
        }
        if version > self.version {
            return Err(Unreadable::Newer(version));
        }
        Ok(&whole[HEADER_LEN..])
    }
}
