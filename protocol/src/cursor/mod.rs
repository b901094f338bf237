//! A reader's position in every range of a topic, as text that clients keep without looking inside.
//!
//! A cursor is either read exactly as it was written or refused: it never resumes somewhere else.
//!
//! The text is URL-safe base64 of a layout byte, a body, and the CRC-32C of both. A body is the cluster id and then
//! varints: the topic id, the turn, and the positions, which `listed` and `lineal` lay out. If the cursor's passes are
//! above 0, a zero byte and their varint come before the layout byte.

mod lineal;
mod listed;
#[cfg(test)]
mod tests;

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use bytes::{Buf, BufMut};
use prost::encoding::{decode_varint, encode_varint};

use crate::{ClusterId, Error, ErrorKind, Offset, Result, TopicId, checksum, elastic::Frontier};

/// No layout byte may be above 3, so that the text begins with an `A`.
const WITH_PASSES: u8 = 0;
const LISTED: u8 = 1;
const LINEAL: u8 = 2;
const ALONE: u8 = 3;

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
    passes: u64,
    positions: Positions,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Positions {
    /// In a partitioned topic, by number. `None`, as for every range past the last, stands for wherever it starts.
    Listed(Vec<Option<Offset>>),
    /// In an elastic topic. An empty one stands for wherever the topic starts.
    Lineal(Frontier),
    /// In one range of an elastic topic, which was read without regard to its ancestors.
    Alone(u32, Offset),
}

impl Cursor {
    /// A cursor at the start of every range of a partitioned topic.
    pub fn new(cluster: ClusterId, topic: TopicId) -> Self {
        Self { cluster, topic, turn: 0, passes: 0, positions: Positions::Listed(Vec::new()) }
    }

    /// A cursor in an elastic topic: at its start, if the frontier is empty.
    pub fn lineal(cluster: ClusterId, topic: TopicId, frontier: Frontier) -> Self {
        Self { cluster, topic, turn: 0, passes: 0, positions: Positions::Lineal(frontier) }
    }

    /// A cursor that can read only one range of an elastic topic.
    pub fn alone(cluster: ClusterId, topic: TopicId, range: u32, offset: Offset) -> Self {
        Self { cluster, topic, turn: 0, passes: 0, positions: Positions::Alone(range, offset.min(MAX_OFFSET)) }
    }

    /// A cursor at the start of the same topic.
    #[must_use]
    pub fn at_start(&self) -> Self {
        match self.positions {
            Positions::Listed(_) => Self::new(self.cluster, self.topic),
            _ => Self::lineal(self.cluster, self.topic, Frontier::new()),
        }
    }

    /// How many passes of compaction the topic had had when the reader began. The reader cannot have seen a record that
    /// those removed, so it does not need their tombstones (C4).
    pub fn passes(&self) -> u64 {
        self.passes
    }

    /// Sets [`Cursor::passes`].
    pub fn set_passes(&mut self, passes: u64) {
        self.passes = passes;
    }

    /// The ranges that it is in, if it can read all of an elastic topic.
    pub fn frontier(&self) -> Option<&Frontier> {
        if let Positions::Lineal(frontier) = &self.positions { Some(frontier) } else { None }
    }

    /// As [`Cursor::frontier`], for moving the cursor from parents to their children.
    pub fn frontier_mut(&mut self) -> Option<&mut Frontier> {
        if let Positions::Lineal(frontier) = &mut self.positions { Some(frontier) } else { None }
    }

    /// The next offset to read in `range`, or `None` for its start.
    pub fn position(&self, range: u32) -> Option<Offset> {
        match self.positions {
            Positions::Listed(ref list) => list.get(range as usize).copied().flatten(),
            Positions::Lineal(ref frontier) => frontier.get(&range).copied(),
            Positions::Alone(only, offset) => (only == range).then_some(offset),
        }
    }

    /// Makes `offset` the next to read in `range`. In an elastic topic, the cursor must be in that range already.
    pub fn set_position(&mut self, range: u32, offset: Offset) {
        let offset = offset.min(MAX_OFFSET);
        match &mut self.positions {
            Positions::Listed(list) => {
                list.resize(list.len().max(range as usize + 1), None);
                list[range as usize] = Some(offset);
            }
            Positions::Lineal(frontier) => _ = frontier.entry(range).and_modify(|next| *next = offset),
            Positions::Alone(only, next) if *only == range => *next = offset,
            Positions::Alone(..) => {}
        }
    }

    /// `ranges`, which are sorted, in the order that the next read serves them.
    pub fn serving_order(&self, ranges: impl IntoIterator<Item = u32>) -> Vec<u32> {
        let mut ranges = Vec::from_iter(ranges);
        let first = ranges.partition_point(|&range| range < self.turn);
        ranges.rotate_left(first);
        ranges
    }

    /// Records that `range` was read up to `next`, and sends it to the back of the serving order.
    pub fn served(&mut self, range: u32, next: Offset) {
        self.set_position(range, next);
        self.turn = range + 1;
    }

    /// Checks that the cursor was made for the topic called `name`, which has this id and has had this many ranges.
    pub fn check(&self, cluster: ClusterId, topic: TopicId, name: &str, ranges: usize) -> Result<()> {
        let named = match &self.positions {
            Positions::Listed(list) => list.len(),
            Positions::Lineal(frontier) => frontier.last_key_value().map_or(0, |(&last, _)| last as usize + 1),
            Positions::Alone(only, _) => *only as usize + 1,
        };
        if self.cluster != cluster {
            Err(invalid(format_args!("belongs to cluster {}, and this is cluster {cluster}", self.cluster)))
        } else if self.topic != topic {
            Err(invalid(format_args!("belongs to another topic than {name:?}, or to a deleted one of that name")))
        } else if named > ranges {
            Err(invalid(format_args!("names {named} ranges, and topic {name:?} has {ranges}")))
        } else {
            Ok(())
        }
    }

    /// Checks that the cursor can have been made for a topic that has had this many passes of compaction.
    pub fn check_passes(&self, passes: u64) -> Result<()> {
        if self.passes > passes {
            return Err(invalid(format_args!(
                "is from after {} passes of compaction, of {passes} so far",
                self.passes
            )));
        }
        Ok(())
    }

    /// Checks that the cursor can read one `range`, or else all, of a topic that is elastic or not.
    pub fn check_scope(&self, is_elastic: bool, range: Option<u32>) -> Result<()> {
        match (&self.positions, range) {
            (Positions::Listed(_), _) if !is_elastic => Ok(()),
            (Positions::Alone(only, _), None) => {
                Err(invalid(format_args!("is of range {only} alone; name that range")))
            }
            (_, Some(range)) if self.position(range).is_none() => Err(invalid(format_args!("is not in range {range}"))),
            (Positions::Lineal(_) | Positions::Alone(..), _) if is_elastic => Ok(()),
            _ => Err(invalid("is of another kind of topic")),
        }
    }

    fn decode_with_passes(mut bytes: &[u8]) -> Option<Self> {
        let passes = decode_varint(&mut bytes).ok().filter(|&passes| passes > 0)?;
        let layout = bytes.try_get_u8().ok().filter(|layout| (LISTED..=ALONE).contains(layout))?;
        Some(Self { passes, ..Self::decode_body(layout, bytes)? })
    }

    fn decode_body(layout: u8, mut body: &[u8]) -> Option<Self> {
        let cluster = ClusterId(body.try_get_u64().ok()?);
        let topic = TopicId(decode_varint(&mut body).ok()?);
        let turn = decode_varint(&mut body).ok()?.try_into().ok()?;
        let positions = match layout {
            LISTED => Positions::Listed(listed::decode(body)?),
            LINEAL => Positions::Lineal(lineal::decode(body)?),
            _ => match Vec::from_iter(lineal::decode(body)?)[..] {
                [(only, offset)] => Positions::Alone(only, offset),
                _ => return None,
            },
        };
        Some(Self { cluster, topic, turn, passes: 0, positions })
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = Vec::with_capacity(64);
        if self.passes > 0 {
            bytes.put_u8(WITH_PASSES);
            encode_varint(self.passes, &mut bytes);
        }
        bytes.put_u8(match self.positions {
            Positions::Listed(_) => LISTED,
            Positions::Lineal(_) => LINEAL,
            Positions::Alone(..) => ALONE,
        });
        bytes.put_u64(self.cluster.0);
        encode_varint(self.topic.0, &mut bytes);
        encode_varint(self.turn.into(), &mut bytes);
        match self.positions {
            Positions::Listed(ref list) => listed::encode(list, &mut bytes),
            Positions::Lineal(ref frontier) => lineal::encode(frontier, &mut bytes),
            Positions::Alone(only, offset) => lineal::encode(&[(only, offset)].into(), &mut bytes),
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
            Some((&WITH_PASSES, rest)) => Self::decode_with_passes(rest).ok_or_else(damaged),
            Some((layout @ LISTED..=ALONE, body)) => Self::decode_body(*layout, body).ok_or_else(damaged),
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
