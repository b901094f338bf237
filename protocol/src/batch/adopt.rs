//! What a broker changes in a batch, or refuses it for: an unfinished header, and what its topic's settings ask for.

use bytes::{BufMut, Bytes};

use super::{Batch, Compression, HEADER_LEN, Spacing, UNDATED, at, attribute, builder::with_sequence};
use crate::{Error, ErrorKind, checksum};

/// How many of a batch's records a [`Rejection`] names. A small compressed batch may hold millions.
const MAX_NAMED: usize = 1000;

/// What a topic asks of the batches that Kafka's clients produce. The default asks nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchRules {
    /// The codec in which batches are stored, unless that is left to producers.
    pub codec: Option<Compression>,
    /// The level at which a batch is compressed if it comes in another codec.
    pub level: Option<i32>,
    /// The most that one record of a compressed batch may inflate to.
    pub max_inflated_record_bytes: Option<usize>,
    /// How far before the node's clock a record may be dated.
    pub max_before_ms: Option<i64>,
    /// How far after the node's clock a record may be dated.
    pub max_after_ms: Option<i64>,
    /// Every record must have a key, since the topic is compacted.
    pub needs_keys: bool,
}

impl BatchRules {
    fn is_timely(&self, timestamp: i64, now_ms: i64) -> bool {
        let is_too_old = self.max_before_ms.is_some_and(|most| now_ms.saturating_sub(timestamp) > most);
        let is_too_new = self.max_after_ms.is_some_and(|most| timestamp.saturating_sub(now_ms) > most);
        timestamp == UNDATED || !(is_too_old || is_too_new)
    }
}

/// Why a batch was not adopted.
#[derive(Debug, PartialEq, Eq)]
pub enum Rejection {
    /// The batch as a whole is at fault.
    Invalid(Error),
    /// Records are dated too far from the node's clock. These are the first of them: each one's index and timestamp.
    Untimely(Vec<(u32, i64)>),
    /// Records lack keys. These are the indexes of the first of them.
    Keyless(Vec<u32>),
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        Self::Invalid(error)
    }
}

impl Batch {
    /// As [`Batch::validate`], but the batch is held to `rules`, and a wrong max timestamp is mended (sarama long left
    /// it unset). A batch that needs no change is not copied.
    pub fn adopt(bytes: Bytes, rules: &BatchRules, now_ms: i64) -> Result<Self, Rejection> {
        let mut untimely = Vec::new();
        let mut keyless = Vec::new();
        let mut largest_record = 0;
        let (batch, max_timestamp) = Self::inspect(bytes, Spacing::Consecutive, |record| {
            largest_record = largest_record.max(record.bytes);
            if rules.needs_keys && !record.has_key && keyless.len() < MAX_NAMED {
                keyless.push(record.index);
            }
            if !rules.is_timely(record.timestamp, now_ms) && untimely.len() < MAX_NAMED {
                untimely.push((record.index, record.timestamp));
            }
        })?;
        let found = batch.compression()?;
        if found != Compression::None
            && let Some(most) = rules.max_inflated_record_bytes.filter(|&most| largest_record > most)
        {
            let why = format!(
                "a record inflates to {largest_record} bytes, and the topic's max.decompressed.message.bytes is {most}"
            );
            return Err(ErrorKind::CorruptBatch.error(why).into());
        }
        if !untimely.is_empty() {
            return Err(Rejection::Untimely(untimely));
        }
        if !keyless.is_empty() {
            return Err(Rejection::Keyless(keyless));
        }

        let wanted = rules.codec.unwrap_or(found);
        if max_timestamp == batch.max_timestamp() && wanted == found {
            return Ok(batch);
        }
        let (header, body) = batch.0.split_at(HEADER_LEN);
        let (mut buffer, codec) = if wanted == found {
            (batch.0.to_vec(), found)
        } else {
            let inflated = found.inflate(body)?;
            let plain = inflated.as_deref().unwrap_or(body);
            match wanted.deflate(plain, rules.level) {
                Some(deflated) => ([header, &deflated].concat(), wanted),
                None => ([header, plain].concat(), Compression::None),
            }
        };
        let length = (buffer.len() - at::LEADER_EPOCH) as u32;
        (&mut buffer[at::LENGTH..]).put_u32(length);
        (&mut buffer[at::ATTRIBUTES..]).put_u16(codec as u16 | batch.attributes() & attribute::TRANSACTIONAL);
        (&mut buffer[at::MAX_TIMESTAMP..]).put_i64(max_timestamp);
        Ok(with_sequence(buffer, batch.sequence()))
    }

    /// A copy in which every record has this timestamp. As in Kafka, the header says so and the records are untouched.
    pub fn stamped(&self, timestamp: i64) -> Self {
        let mut buffer = self.0.to_vec();
        (&mut buffer[at::ATTRIBUTES..]).put_u16(self.attributes() | attribute::LOG_APPEND_TIME);
        (&mut buffer[at::MAX_TIMESTAMP..]).put_i64(timestamp);
        with_sequence(buffer, self.sequence())
    }

    /// The timestamp of every record, if the batch was [stamped](Batch::stamped).
    pub fn stamp(&self) -> Option<i64> {
        (self.attributes() & attribute::LOG_APPEND_TIME != 0).then(|| self.max_timestamp())
    }

    /// Whether the batch's own checksum matches.
    pub fn is_intact(&self) -> bool {
        u32::from_be_bytes(self.field(at::CRC)) == checksum(&self.0[at::ATTRIBUTES..])
    }
}
