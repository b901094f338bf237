//! Wraps what the control plane stores in a checksum, a name and a format number.
//!
//! The layout is the same in every format, so that any release can tell a newer file from a damaged one:
//! `checksum: u32, magic: [u8; 8], format: u32, length: u64, body`, in little-endian order.

use std::io;

use bytes::{Buf, BufMut};
use rangelog_protocol::{Error, ErrorKind, Result, checksum};

use crate::metadata::FORMAT;

const HEADER_LEN: usize = 24;

/// One kind of file.
pub(crate) struct Envelope {
    pub path: &'static str,
    pub magic: [u8; 8],
}

impl Envelope {
    pub fn wrap(&self, body: &[u8]) -> Vec<u8> {
        self.wrap_as(FORMAT, body)
    }

    pub fn wrap_as(&self, format: u32, body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN + body.len());
        bytes.put_u32_le(0);
        bytes.put_slice(&self.magic);
        bytes.put_u32_le(format);
        bytes.put_u64_le(body.len() as u64);
        bytes.put_slice(body);
        let sum = checksum(&bytes[4..]);
        bytes[..4].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    /// The body of the envelope at the start of `bytes`.
    pub fn unwrap<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let (mut header, rest) = bytes.split_at_checked(HEADER_LEN).ok_or_else(|| self.damaged("it is cut short"))?;
        let (sum, magic) = (header.get_u32_le(), header.get_u64_le().to_le_bytes());
        let (format, length) = (header.get_u32_le(), header.get_u64_le() as usize);
        let body = rest.get(..length).ok_or_else(|| self.damaged("it is cut short"))?;
        if sum != checksum(&bytes[4..HEADER_LEN + length]) || magic != self.magic {
            return Err(self.damaged("it fails its checksum"));
        }
        if format > FORMAT {
            return Err(newer(self.path, format));
        }
        Ok(body)
    }

    pub fn decode<M: prost::Message + Default>(&self, bytes: &[u8]) -> Result<M> {
        M::decode(self.unwrap(bytes)?).map_err(|_| self.damaged("it cannot be decoded"))
    }

    pub fn damaged(&self, how: &str) -> Error {
        ErrorKind::Damaged.error(format!(
            "{} in the data directory is damaged: {how}. The node will not vote or serve from it. To rejoin, move the \
             directory aside and start with the same flags: the node then replaces its old self, and copies its \
             segments from the others. A cluster's only node needs a backup of the directory instead",
            self.path
        ))
    }

    pub fn failed(&self, error: io::Error) -> Error {
        ErrorKind::Internal.error(format!("cannot use {} in the data directory: {error}; check the disk", self.path))
    }
}

pub(crate) fn newer(what: &str, format: u32) -> Error {
    ErrorKind::InvalidArgument.error(format!(
        "{what} has format {format}, and this release reads up to {FORMAT}; run the newer release that wrote it"
    ))
}
