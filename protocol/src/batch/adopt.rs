//! What a broker changes in a batch: a header that its producer left unfinished, and what its topic's settings ask for.

use bytes::{BufMut, Bytes};

use super::{Batch, Compression, HEADER_LEN, at, attribute, builder::signed};
use crate::{Result, checksum};

impl Batch {
    /// As [`Batch::validate`], but a wrong max timestamp is mended (sarama long left it unset), and the records are
    /// compressed with `wanted` if that is given. A batch that needs neither is not copied.
    pub fn adopt(bytes: Bytes, wanted: Option<Compression>) -> Result<Self> {
        let (batch, max_timestamp) = Self::inspect(bytes)?;
        let found = batch.compression()?;
        let wanted = wanted.unwrap_or(found);
        if max_timestamp == batch.max_timestamp() && wanted == found {
            return Ok(batch);
        }
        let (header, body) = batch.0.split_at(HEADER_LEN);
        let (mut buffer, codec) = if wanted == found {
            (batch.0.to_vec(), found)
        } else {
            let inflated = found.inflate(body)?;
            let plain = inflated.as_deref().unwrap_or(body);
            match wanted.deflate(plain) {
                Some(deflated) => ([header, &deflated].concat(), wanted),
                None => ([header, plain].concat(), Compression::None),
            }
        };
        let length = (buffer.len() - at::LEADER_EPOCH) as u32;
        (&mut buffer[at::LENGTH..]).put_u32(length);
        (&mut buffer[at::ATTRIBUTES..]).put_u16(codec as u16);
        (&mut buffer[at::MAX_TIMESTAMP..]).put_i64(max_timestamp);
        Ok(signed(buffer, batch.sequence()))
    }

    /// A copy in which every record has this timestamp. As in Kafka, the header says so and the records are untouched.
    pub fn stamped(&self, timestamp: i64) -> Self {
        let mut buffer = self.0.to_vec();
        let attributes = u16::from_be_bytes(self.field(at::ATTRIBUTES)) | attribute::LOG_APPEND_TIME;
        (&mut buffer[at::ATTRIBUTES..]).put_u16(attributes);
        (&mut buffer[at::MAX_TIMESTAMP..]).put_i64(timestamp);
        signed(buffer, self.sequence())
    }

    /// The timestamp of every record, if the batch was [stamped](Batch::stamped).
    pub fn stamp(&self) -> Option<i64> {
        let attributes = u16::from_be_bytes(self.field(at::ATTRIBUTES));
        (attributes & attribute::LOG_APPEND_TIME != 0).then(|| self.max_timestamp())
    }

    /// Whether the batch's own checksum matches.
    pub fn is_intact(&self) -> bool {
        u32::from_be_bytes(self.field(at::CRC)) == checksum(&self.0[at::ATTRIBUTES..])
    }
}
