//! Requests in Kafka's flexible encoding, as values that can be kept and sent again.

use std::io;

use bytes::{Buf, BufMut, Bytes};

use super::Connection;

/// Kafka's error code.
pub type Code = i16;

/// A request, and how to find a `T` in its answer.
#[derive(Clone)]
pub struct Request<T> {
    key: i16,
    version: i16,
    body: Bytes,
    parse: fn(Answer) -> Result<T, Code>,
}

impl Connection {
    /// Sends a request, and waits for its answer.
    pub async fn call<T>(&mut self, request: &Request<T>) -> io::Result<Result<T, Code>> {
        self.send(request.key, request.version, &request.body).await?;
        let mut answer = Answer(self.receive().await?);
        answer.end();
        Ok((request.parse)(answer))
    }
}

/// The fields of a request so far.
pub(super) struct Body(Vec<u8>);

impl Body {
    /// It begins with the end of the header.
    pub fn new() -> Self {
        Self(Vec::new()).end()
    }

    pub fn flag(self, value: bool) -> Self {
        self.raw(&[value.into()])
    }

    pub fn i16(self, value: i16) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn i32(self, value: i32) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn i64(self, value: i64) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn uuid(self, value: u128) -> Self {
        self.raw(&value.to_be_bytes())
    }

    pub fn bytes(self, value: impl AsRef<[u8]>) -> Self {
        self.count(value.as_ref().len()).raw(value.as_ref())
    }

    pub fn null(self) -> Self {
        self.raw(&[0])
    }

    /// Begins an array.
    pub fn count(mut self, count: usize) -> Self {
        let mut rest = count + 1;
        while rest >= 0x80 {
            self.0.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.raw(&[rest as u8])
    }

    /// Begins an array of one topic, and in it an array of one partition.
    pub fn only(self, topic: &str, partition: u32) -> Self {
        self.count(1).bytes(topic).count(1).i32(partition as i32)
    }

    /// Ends a structure, with no tagged fields.
    pub fn end(self) -> Self {
        self.raw(&[0])
    }

    pub fn request<T>(self, key: i16, version: i16, parse: fn(Answer) -> Result<T, Code>) -> Request<T> {
        Request { key, version, body: self.end().0.into(), parse }
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.put_slice(bytes);
        self
    }
}

/// The fields of an answer that have yet to be read.
pub(super) struct Answer(pub Bytes);

impl Answer {
    pub fn skip(&mut self, len: usize) -> &mut Self {
        self.0.advance(len);
        self
    }

    pub fn skip_throttle_time(&mut self) -> &mut Self {
        self.skip(4)
    }

    /// Goes to the first field after the number of the only topic's only partition.
    pub fn only(&mut self) -> &mut Self {
        assert_eq!((self.count(), self.bytes().is_empty(), self.count()), (1, false, 1), "one partition was named");
        self.skip(4)
    }

    /// Reads an error code.
    pub fn check(&mut self) -> Result<(), Code> {
        match self.0.get_i16() {
            0 => Ok(()),
            code => Err(code),
        }
    }

    pub fn bytes(&mut self) -> Bytes {
        let len = self.count();
        self.0.split_to(len)
    }

    /// The length of an array. One that is null is empty.
    pub fn count(&mut self) -> usize {
        self.varint().saturating_sub(1)
    }

    /// Passes over the tagged fields that end a structure.
    pub fn end(&mut self) {
        for _ in 0..self.varint() {
            let (_tag, len) = (self.varint(), self.varint());
            self.skip(len);
        }
    }

    fn varint(&mut self) -> usize {
        let byte = usize::from(self.0.get_u8());
        if byte < 0x80 { byte } else { (byte & 0x7f) | (self.varint() << 7) }
    }
}
