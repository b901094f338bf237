//! What the control plane's files have in common: an envelope with a checksum, a name and a format level.
//!
//! The envelope is the same at every level, so that any release can tell a newer file from a damaged one:
//! `checksum: u32, magic: [u8; 8], level: u32, length: u64, body`, in little-endian order.

use std::io;

use bytes::{Buf, BufMut};
use rangelog_peer::decode_whole;
use rangelog_protocol::{Error, ErrorKind, FormatLevel, Result, checksum};
use rangelog_runtime::{Runtime, disk::Disk};

use crate::metadata::check_readable;

pub(crate) const RAFT_DIRECTORY: &str = "raft";
const HEADER_LEN: usize = 24;

/// One kind of file.
pub(crate) struct Envelope {
    pub path: &'static str,
    pub magic: [u8; 8],
}

impl Envelope {
    pub fn wrap(&self, level: FormatLevel, body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(HEADER_LEN + body.len());
        bytes.put_u32_le(0);
        bytes.put_slice(&self.magic);
        bytes.put_u32_le(level.0);
        bytes.put_u64_le(body.len() as u64);
        bytes.put_slice(body);
        let sum = checksum(&bytes[4..]);
        bytes[..4].copy_from_slice(&sum.to_le_bytes());
        bytes
    }

    /// The level and the body of the envelope at the start of `bytes`.
    pub fn unwrap<'a>(&self, bytes: &'a [u8]) -> Result<(FormatLevel, &'a [u8])> {
        let (mut header, rest) = bytes.split_at_checked(HEADER_LEN).ok_or_else(|| self.damaged("it is cut short"))?;
        let sum = header.get_u32_le();
        let magic = header.get_u64_le().to_le_bytes();
        let level = FormatLevel(header.get_u32_le());
        let length = header.get_u64_le() as usize;
        let body = rest.get(..length).ok_or_else(|| self.damaged("it is cut short"))?;
        if sum != checksum(&bytes[4..HEADER_LEN + length]) || magic != self.magic {
            return Err(self.damaged("it fails its checksum"));
        }
        check_readable(format_args!("{} in the data directory", self.path), level, FormatLevel::NEWEST)?;
        Ok((level, body))
    }

    pub fn decode<M: prost::Message + Default>(&self, bytes: &[u8]) -> Result<(FormatLevel, M)> {
        let (level, body) = self.unwrap(bytes)?;
        Ok((level, decode_whole(body).map_err(|why| self.damaged(&why.to_string()))?))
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

/// Runs blocking work on the data directory.
pub(crate) async fn on_disk<T: Send + 'static>(
    runtime: &Runtime,
    work: impl FnOnce(&dyn Disk) -> T + Send + 'static,
) -> T {
    let disk = runtime.disk().clone();
    runtime.blocking(move || work(&*disk)).await
}

pub(crate) fn count_syncs(runtime: &Runtime, syncs: u64) {
    runtime.counter("rangelog_disk_syncs_total").increment(syncs);
}

pub(crate) fn report_damage(runtime: &Runtime, file: &Envelope) {
    tracing::error!(file = file.path, "found damage; the file will be written again from memory");
    runtime.counter("rangelog_scrub_repairs_total").increment(1);
}
