//! Decodes requests in bounded memory.
//!
//! A limit on bytes is not enough: an empty record is two bytes on the wire and over a hundred once decoded. So the
//! parts of a request are counted before any is allocated.

use std::marker::PhantomData;

use bytes::Buf;
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use tonic::{
    Status,
    codec::{BufferSettings, Codec, DecodeBuf, Decoder},
};
use tonic_prost::ProstEncoder;

use crate::{Result, invalid};

/// The most strings, byte strings and messages in a request, down to the deepest level at which any repeats.
const MAX_PARTS: usize = 500_000;

/// Headers repeat within records, which repeat within a request. Nothing repeats deeper.
const REPEATING_LEVELS: u32 = 2;

/// Buffers grow to fit a message. The usual 8 KiB each way would be most of what an idle subscription costs.
fn buffers() -> BufferSettings {
    BufferSettings::new(256, 32 << 10)
}

/// Protobuf, for a server that answers with `T` and is asked with `U`.
#[derive(Default)]
pub(super) struct BoundedCodec<T, U>(PhantomData<(T, U)>);

impl<T: Message + 'static, U: Message + Default + 'static> Codec for BoundedCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(buffers())
    }

    fn decoder(&mut self) -> Self {
        Self(PhantomData)
    }
}

impl<T, U: Message + Default> Decoder for BoundedCodec<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        Ok(Some(decode(buffer.copy_to_bytes(buffer.remaining()))?))
    }

    fn buffer_settings(&self) -> BufferSettings {
        buffers()
    }
}

fn decode<U: Message + Default>(encoded: bytes::Bytes) -> Result<U> {
    // A part takes at least two bytes, so most requests are too short to need counting.
    if encoded.len() > 2 * MAX_PARTS && count_parts(&encoded, REPEATING_LEVELS) > MAX_PARTS {
        return Err(invalid(format!(
            "the request has more than {MAX_PARTS} records, keys, values and headers; divide it into smaller ones"
        )));
    }
    U::decode(encoded).map_err(|error| invalid(format!("the request is malformed: {error}")))
}

/// Counts length-delimited fields. It stops at a malformed one, as decoding would.
fn count_parts(mut message: &[u8], levels: u32) -> usize {
    let mut parts = 0;
    while let Ok((tag, wire_type)) = decode_key(&mut message) {
        if wire_type == WireType::LengthDelimited {
            let len = decode_varint(&mut message).ok().and_then(|len| usize::try_from(len).ok());
            let Some(part) = len.and_then(|len| message.split_off(..len)) else { break };
            parts += 1 + if levels > 1 { count_parts(part, levels - 1) } else { 0 };
        } else if skip_field(wire_type, tag, &mut message, DecodeContext::default()).is_err() {
            break;
        }
    }
    parts
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ErrorKind,
        api::{Header, ProduceRequest, Record},
    };

    fn decoded(records: Vec<Record>) -> Result<usize, ErrorKind> {
        let encoded = ProduceRequest { records, ..Default::default() }.encode_to_vec();
        decode::<ProduceRequest>(encoded.into()).map(|request| request.records.len()).map_err(|error| error.kind())
    }

    #[test]
    fn a_flood_of_empty_records_or_headers_is_refused_before_it_is_decoded() {
        assert_eq!(decoded(vec![Record::default(); MAX_PARTS + 1]), Err(ErrorKind::InvalidArgument));
        let headers = vec![Header::default(); MAX_PARTS];
        assert_eq!(decoded(vec![Record { headers, ..Default::default() }]), Err(ErrorKind::InvalidArgument));
    }

    #[test]
    fn a_value_that_looks_like_many_fields_counts_as_one() {
        let value = Some(b"\x12\x00".repeat(2 * MAX_PARTS).into());
        assert_eq!(decoded(vec![Record { value, ..Default::default() }]), Ok(1));
    }
}
