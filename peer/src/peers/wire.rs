//! The framing of a peer connection.
//!
//! ```text
//! length u32 | call id u32 | method u16 | protobuf body        (little-endian; the length counts only the body)
//! ```
//!
//! The caller opens with [`MAGIC`] and a `Hello`. An answer repeats its call's id, and has [`REPLY`] or [`FAILURE`]
//! for a method. Answers may come in any order.

use std::io::{self, IoSlice};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;
use rangelog_protocol::{Error, ErrorKind, Result, topic::MAX_BATCH_BYTES};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Undecodable, decode_whole, messages::Failure};

pub(super) const MAGIC: [u8; 8] = *b"RANGELOG";

pub(super) const HELLO: u16 = 0;
const REPLY: u16 = u16::MAX;
const FAILURE: u16 = u16::MAX - 1;

const HEADER_LEN: usize = 10;
/// Room for a full round that ends in the largest batch.
pub(super) const MAX_BODY_LEN: usize = 2 * MAX_BATCH_BYTES;
const READ_AHEAD: usize = 16 << 10;

pub(super) struct Packet {
    pub id: u32,
    pub method: u16,
    pub body: Bytes,
}

impl Packet {
    pub fn encode(id: u32, method: u16, body: &impl Message) -> Bytes {
        let len = body.encoded_len();
        let mut out = Vec::with_capacity(HEADER_LEN + len);
        out.put_u32_le(len as u32);
        out.put_u32_le(id);
        out.put_u16_le(method);
        body.encode_raw(&mut out);
        out.into()
    }

    pub fn encode_answer(id: u32, answer: Result<impl Message>) -> Bytes {
        match answer {
            Ok(reply) => Self::encode(id, REPLY, &reply),
            Err(error) => Self::encode(id, FAILURE, &Failure::from(error)),
        }
    }

    /// Reads back what `encode` wrote.
    pub fn parse(mut encoded: Bytes) -> Self {
        encoded.advance(size_of::<u32>());
        Self { id: encoded.get_u32_le(), method: encoded.get_u16_le(), body: encoded }
    }

    /// A call or its answer, of which nothing may be unknown (U2).
    pub fn decode<M: Message + Default>(self) -> Result<M> {
        decode_whole(self.unless_failure()?).map_err(unreadable)
    }

    /// A message of the handshake, to which a newer release may have added.
    pub fn decode_greeting<M: Message + Default>(self) -> Result<M> {
        M::decode(self.unless_failure()?).map_err(unreadable)
    }

    fn unless_failure(self) -> Result<Bytes> {
        match self.method {
            FAILURE => Err(Failure::decode(self.body).map_or_else(unreadable, Error::from)),
            _ => Ok(self.body),
        }
    }
}

fn unreadable(why: impl Into<Undecodable>) -> Error {
    ErrorKind::Internal.error(format!("a peer's message cannot be read: {}", why.into()))
}

pub(super) struct PacketReader<R> {
    stream: R,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> PacketReader<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, buffer: BytesMut::new() }
    }

    /// The next packet, whose body may be at most `limit` long. Safe to cancel.
    pub async fn next(&mut self, limit: usize) -> io::Result<Packet> {
        loop {
            let body_len = self.buffer.first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize);
            if body_len > limit {
                return Err(io::Error::other(format!("a message of {body_len} bytes exceeds the limit of {limit}")));
            }
            let missing = (HEADER_LEN + body_len).saturating_sub(self.buffer.len());
            if missing == 0 {
                return Ok(Packet::parse(self.buffer.split_to(HEADER_LEN + body_len).freeze()));
            }
            if self.buffer.capacity() - self.buffer.len() < missing {
                // A fresh buffer, so that one large message does not set the size of all later ones.
                let mut grown = BytesMut::with_capacity(self.buffer.len() + missing.max(READ_AHEAD));
                grown.put_slice(&self.buffer);
                self.buffer = grown;
            }
            if self.stream.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection was closed"));
            }
        }
    }
}

/// Writes all of `packets`, with as few system calls as the stream allows.
pub(super) async fn write_all<'a>(
    stream: &mut (impl AsyncWrite + Unpin),
    packets: impl Iterator<Item = &'a Bytes>,
) -> io::Result<()> {
    let mut slices: Vec<IoSlice<'_>> = packets.map(|packet| IoSlice::new(packet)).collect();
    let mut left = &mut slices[..];
    while !left.is_empty() {
        match stream.write_vectored(left).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut left, written),
        }
    }
    stream.flush().await
}
