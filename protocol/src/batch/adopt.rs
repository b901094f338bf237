//! Takes a batch from one of Kafka's clients, some of which count on the broker to finish the header.

use bytes::{BufMut, Bytes};

use super::{Batch, Compression, HEADER_LEN, at, builder::signed};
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

    /// Whether the batch's own checksum matches.
    pub fn is_intact(&self) -> bool {
        u32::from_be_bytes(self.field(at::CRC)) == checksum(&self.0[at::ATTRIBUTES..])
    }
}
