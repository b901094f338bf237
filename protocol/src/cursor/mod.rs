//! A reader's place in every range of a topic, as text that clients keep without looking inside.
//!
//! A cursor is either read exactly as it was written or refused: it never resumes somewhere else.
//!
//! The text is URL-safe base64 of a layout byte, a body, and the CRC-32C of both. The body of layout 1 is the cluster
//! id and then varints: the topic id, the turn, and the positions by range number, with equal neighbours folded into
//! runs. A topic whose ranges split and merge needs lineage in place of that list, and so takes another layout byte.

#[cfg(test)]
mod tests;

use std::{fmt, iter, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use prost::encoding::{decode_varint, encode_varint};

use crate::{ClusterId, Error, ErrorKind, Offset, Result, TopicId, checksum};

const LAYOUT: u8 = 1;

/// More than any topic has. It bounds what a few bytes of runs can make a node allocate.
const MAX_RANGES: usize = 1 << 18;

/// Higher than any log reaches, and low enough to leave room for the bits that the encoding adds.
const MAX_OFFSET: Offset = Offset(1 << 62);

/// Where a reader stands in a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    cluster: ClusterId,
    topic: TopicId,
    /// The range that the next read serves first.
    turn: u32,
    /// By range number. `None`, as for every range past the last, stands for wherever the range starts.
    positions: Vec<Option<Offset>>,
}

impl Cursor {
    /// A cursor at the start of every range.
    pub fn new(cluster: ClusterId, topic: TopicId) -> Self {
        Self { cluster, topic, turn: 0, positions: Vec::new() }
    }

    /// A cursor at the start of every range of the same topic.
    #[must_use]
    pub fn at_start(&self) -> Self {
        Self::new(self.cluster, self.topic)
    }

    /// The next offset to read in `range`, or `None` for its start.
    pub fn position(&self, range: u32) -> Option<Offset> {
        self.positions.get(range as usize).copied().flatten()
    }

    /// Makes `offset` the next to read in `range`.
    pub fn set_position(&mut self, range: u32, offset: Offset) {
        let index = range as usize;
        if self.positions.len() <= index {
            self.positions.resize(index + 1, None);
        }
        self.positions[index] = Some(offset.min(MAX_OFFSET));
    }

    /// The numbers of a topic's `ranges`, in the order that the next read serves them.
    pub fn serving_order(&self, ranges: u32) -> impl Iterator<Item = u32> + use<> {
        let turn = self.turn.min(ranges);
        (turn..ranges).chain(0..turn)
    }

    /// Records that `range` was read up to `next`, and sends it to the back of the serving order.
    pub fn served(&mut self, range: u32, next: Offset) {
        self.set_position(range, next);
        self.turn = range + 1;
    }

    /// Checks that the cursor was made for the topic called `name`, which has this id and this many ranges.
    pub fn check(&self, cluster: ClusterId, topic: TopicId, name: &str, ranges: usize) -> Result<()> {
        if self.cluster != cluster {
            Err(invalid(format_args!("belongs to cluster {}, and this is cluster {cluster}", self.cluster)))
        } else if self.topic != topic {
            Err(invalid(format_args!("belongs to another topic than {name:?}, or to a deleted one of that name")))
        } else if self.positions.len() > ranges {
            Err(invalid(format_args!("names {} ranges, and topic {name:?} has {ranges}", self.positions.len())))
        } else {
            Ok(())
        }
    }

    fn decode_body(mut body: &[u8]) -> Option<Self> {
        let cluster = ClusterId(body.try_get_u64().ok()?);
        let topic = TopicId(decode_varint(&mut body).ok()?);
        let turn = decode_varint(&mut body).ok()?.try_into().ok()?;
        let mut positions = Vec::new();
        while !body.is_empty() {
            let token = decode_varint(&mut body).ok()?;
            let run = if token & 1 == 1 { decode_varint(&mut body).ok()?.try_into().ok()? } else { 1 };
            let position = (token >> 1).checked_sub(1).map(Offset);
            if run > MAX_RANGES - positions.len() || position > Some(MAX_OFFSET) {
                return None;
            }
            positions.extend(iter::repeat_n(position, run));
        }
        Some(Self { cluster, topic, turn, positions })
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = Vec::with_capacity(64);
        bytes.put_u8(LAYOUT);
        bytes.put_u64(self.cluster.0);
        encode_varint(self.topic.0, &mut bytes);
        encode_varint(self.turn.into(), &mut bytes);
        for run in self.positions.chunk_by(|a, b| a == b) {
            let position = run[0].map_or(0, |offset| offset.0 + 1);
            encode_varint(position << 1 | u64::from(run.len() > 1), &mut bytes);
            if run.len() > 1 {
                encode_varint(run.len() as u64, &mut bytes);
            }
        }
        bytes.put_u32(checksum(&bytes));
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let damaged = || invalid("is damaged or cut short");
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.trim()).map_err(|_| damaged())?;
        let (covered, crc) = bytes.split_last_chunk().ok_or_else(damaged)?;
        match covered.split_first() {
            _ if u32::from_be_bytes(*crc) != checksum(covered) => Err(damaged()),
            Some((&LAYOUT, body)) => Self::decode_body(body).ok_or_else(damaged),
            Some(_) => Err(invalid("was made by a newer release of Rangelog")),
            None => Err(damaged()),
        }
    }
}

fn invalid(fault: impl fmt::Display) -> Error {
    ErrorKind::InvalidCursor.error(format!(
        "the cursor {fault}; pass one exactly as a read of this topic returned it, or read from the start, the end or \
         a time"
    ))
}
