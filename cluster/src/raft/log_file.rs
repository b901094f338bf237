//! The file that holds Raft's log and vote. Every call blocks.
//!
//! Invariant: a torn write is never mistaken for damage, nor damage for a torn write. Records are synced first; only
//! then does the head, which says where they end, take them in, and only once that is synced are they acknowledged.
//! So whatever lies past the end was never acknowledged, and any fault before it is damage.
//!
//! The file is two copies of the head, each in a block of its own, and then the records, each of which is
//! `length: u32, checksum: u32, body`.

use std::{io, sync::Arc};

use bytes::{Buf, BufMut};
use prost::Message;
use rangelog_peer::{
    decode_whole,
    messages::control::{LogId, LogRecord, log_record::Step},
};
use rangelog_protocol::{ErrorKind, FormatLevel, Result, checksum};
use rangelog_runtime::disk::{Disk, File};

use crate::files::{Envelope, RAFT_DIRECTORY};

pub(super) const FILE: Envelope = Envelope { path: "raft/log", magic: *b"RLRAFTLG" };
const BLOCK_LEN: usize = 4096;
pub(super) const RECORDS_AT: usize = 2 * BLOCK_LEN;

#[derive(Clone, Copy)]
pub(super) struct Head {
    end: u64,
    pub committed: Option<LogId>,
}

impl Head {
    fn encode(&self) -> Vec<u8> {
        let mut body = self.end.to_le_bytes().to_vec();
        body.extend(self.committed.iter().flat_map(Message::encode_length_delimited_to_vec));
        // The file's layout is that of the first level. Each entry states its own.
        let mut block = FILE.wrap(FormatLevel::ONE, &body);
        assert!(block.len() <= BLOCK_LEN, "a head of {} bytes does not fit its block", block.len());
        block.resize(BLOCK_LEN, 0);
        block.repeat(2)
    }

    fn decode(block: &[u8]) -> Result<Self> {
        let (_, mut body) = FILE.unwrap(block)?;
        let bad = || FILE.damaged("its head cannot be decoded");
        let end = body.try_get_u64_le().map_err(|_| bad())?;
        let committed = body.has_remaining().then(|| LogId::decode_length_delimited(body)).transpose();
        Ok(Self { end, committed: committed.map_err(|_| bad())? })
    }
}

#[derive(Clone)]
pub(super) struct LogFile {
    file: Arc<dyn File>,
    pub head: Head,
}

impl LogFile {
    /// Atomically puts a file with `steps` in the place of any other.
    pub fn create(disk: &dyn Disk, steps: Vec<Step>, committed: Option<LogId>) -> io::Result<Self> {
        let records = encode(steps);
        let head = Head { end: (RECORDS_AT + records.len()) as u64, committed };
        disk.replace(FILE.path, &[head.encode(), records].concat())?;
        Ok(Self { file: disk.open(FILE.path)?, head })
    }

    /// Reads all that may have been acknowledged, and makes sure that it is durable.
    pub fn open(disk: &dyn Disk) -> Result<(Self, Vec<Step>)> {
        let failed = |error| FILE.failed(error);
        let bytes = disk.read_whole(FILE.path).map_err(failed)?.ok_or_else(|| FILE.damaged("it is missing"))?;
        let heads = bytes.get(..RECORDS_AT).ok_or_else(|| FILE.damaged("it is cut short"))?;
        let head = match (Head::decode(&heads[..BLOCK_LEN]), Head::decode(&heads[BLOCK_LEN..])) {
            (Err(error), _) | (_, Err(error)) if error.kind() != ErrorKind::Damaged => return Err(error),
            // If they differ, the write that changed one of them was never acknowledged, so either will do.
            (first, second) => first.or(second)?,
        };
        let steps = decode(bytes.get(RECORDS_AT..head.end as usize).ok_or_else(|| FILE.damaged("it is cut short"))?)?;
        let mut log = Self { file: disk.open(FILE.path).map_err(failed)?, head };
        // The last run may have died before its syncs, which leaves in the cache what the disk lacks.
        log.append(Vec::new(), head.committed).and_then(|()| disk.sync_dir(RAFT_DIRECTORY)).map_err(failed)?;
        Ok((log, steps))
    }

    /// Checks all that a start would read, and both copies of the head. Returns the file's size.
    ///
    /// During a write it may report `Damaged` falsely.
    pub fn verify(disk: &dyn Disk) -> Result<u64> {
        let bytes = disk.read_afresh(FILE.path).map_err(|error| FILE.failed(error))?.unwrap_or_default();
        let cut_short = || FILE.damaged("it is cut short");
        let (first, second) = bytes.get(..RECORDS_AT).ok_or_else(cut_short)?.split_at(BLOCK_LEN);
        let head = Head::decode(first).and(Head::decode(second))?;
        decode(bytes.get(RECORDS_AT..head.end as usize).ok_or_else(cut_short)?)?;
        Ok(bytes.len() as u64)
    }

    /// Durably adds `steps`, and notes the last committed entry.
    pub fn append(&mut self, steps: Vec<Step>, committed: Option<LogId>) -> io::Result<()> {
        let records = encode(steps);
        if !records.is_empty() {
            self.file.write_at(&records, self.head.end)?;
            self.file.sync()?;
        }
        self.head = Head { end: self.head.end + records.len() as u64, committed };
        self.file.write_at(&self.head.encode(), 0)?;
        self.file.sync()
    }
}

fn encode(steps: Vec<Step>) -> Vec<u8> {
    let mut records = Vec::new();
    for step in steps {
        let body = LogRecord { step: Some(step) }.encode_to_vec();
        records.put_u32_le(body.len() as u32);
        records.put_u32_le(checksum(&body));
        records.put_slice(&body);
    }
    records
}

fn decode(mut records: &[u8]) -> Result<Vec<Step>> {
    fn next(records: &mut &[u8]) -> Option<Step> {
        let length = records.try_get_u32_le().ok()?;
        let sum = records.try_get_u32_le().ok()?;
        let body = records.split_off(..length as usize).filter(|body| checksum(body) == sum)?;
        decode_whole::<LogRecord>(body).ok()?.step
    }
    let mut steps = Vec::new();
    while !records.is_empty() {
        let damaged = || FILE.damaged("a record fails its checksum, or is of an unknown kind");
        steps.push(next(&mut records).ok_or_else(damaged)?);
    }
    Ok(steps)
}
