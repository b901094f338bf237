//! Builds a message, as pieces for one vectored write.

use bytes::{BufMut, Bytes, BytesMut};

use super::{Layout, MAX_STRING_BYTES, OrNull, Records, Uuid};

/// Smaller batches are cheaper to copy than to hand to the kernel one by one.
const SHARED_FROM_BYTES: usize = 8 << 10;

/// A value that can be written.
pub trait Encode {
    /// Adds it at the end.
    fn encode(&self, writer: &mut Writer);
}

/// A frame, as far as it has been written.
pub struct Writer {
    /// It may change after a header.
    pub layout: Layout,
    /// What comes before `open`, each as the bytes that were written here and then the bytes that were shared.
    closed: Vec<(BytesMut, Bytes)>,
    open: BytesMut,
}

impl Writer {
    /// Starts a frame, with room for its length.
    pub fn new(layout: Layout) -> Self {
        let mut open = BytesMut::with_capacity(128);
        open.put_i32(0);
        Self { layout, closed: Vec::new(), open }
    }

    /// Adds a value.
    pub fn write(&mut self, value: &impl Encode) {
        value.encode(self);
    }

    /// Ends a struct.
    pub fn no_tagged_fields(&mut self) {
        self.tagged_fields(&[]);
    }

    /// Ends a struct with those of these fields that have a value. Their tags must rise.
    #[inline]
    pub fn tagged_fields(&mut self, fields: &[(usize, Option<&dyn Encode>)]) {
        if !self.layout.flexible {
            return;
        }
        let present = fields.iter().filter_map(|&(tag, value)| Some((tag, value?)));
        self.varint(present.clone().count());
        for (tag, value) in present {
            // A value's size comes before it, so it is written as a frame of its own first.
            let mut field = Self::new(self.layout);
            value.encode(&mut field);
            let bytes = &field.finish().concat()[size_of::<i32>()..];
            self.varint(tag);
            self.varint(bytes.len());
            self.open.put_slice(bytes);
        }
    }

    /// The frame, in pieces that are never empty.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.closed.push((self.open, Bytes::new()));
        let size: usize = self.closed.iter().map(|(written, shared)| written.len() + shared.len()).sum();
        self.closed[0].0[..4].copy_from_slice(&(size as u32 - 4).to_be_bytes());
        let pieces = self.closed.into_iter().flat_map(|(written, shared)| [written.freeze(), shared]);
        pieces.filter(|piece| !piece.is_empty()).collect()
    }

    /// The length of a string, an array or some bytes, which takes `width` bytes in versions that are not flexible.
    fn length(&mut self, length: Option<usize>, width: usize) {
        if !self.layout.flexible {
            return self.open.put_int(length.map_or(-1, |length| length as i64), width);
        }
        self.varint(length.map_or(0, |length| length + 1));
    }

    fn varint(&mut self, mut rest: usize) {
        while rest >= 0x80 {
            self.open.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.open.put_u8(rest as u8);
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Encode for $type {
            #[inline]
            fn encode(&self, writer: &mut Writer) {
                writer.open.put_slice(&self.to_be_bytes());
            }
        }
    )*};
}

numbers!(i8, i16, i32, i64, u16, f64);

impl Encode for bool {
    fn encode(&self, writer: &mut Writer) {
        writer.open.put_u8(u8::from(*self));
    }
}

impl Encode for Uuid {
    fn encode(&self, writer: &mut Writer) {
        writer.open.put_u128(self.0);
    }
}

/// A message that quotes a client's longest string is cut short, since its length would not fit.
impl Encode for String {
    fn encode(&self, writer: &mut Writer) {
        let text = &self[..self.floor_char_boundary(MAX_STRING_BYTES)];
        writer.length(Some(text.len()), 2);
        writer.open.put_slice(text.as_bytes());
    }
}

impl Encode for Bytes {
    fn encode(&self, writer: &mut Writer) {
        writer.length(Some(self.len()), 4);
        writer.open.put_slice(self);
    }
}

impl Encode for Records {
    fn encode(&self, writer: &mut Writer) {
        writer.length(Some(self.0.iter().map(Bytes::len).sum()), 4);
        for batch in &self.0 {
            if batch.len() < SHARED_FROM_BYTES {
                writer.open.put_slice(batch);
            } else {
                writer.closed.push((writer.open.split(), batch.clone()));
            }
        }
    }
}

impl<T: Encode> Encode for Vec<T> {
    fn encode(&self, writer: &mut Writer) {
        writer.length(Some(self.len()), 4);
        self.iter().for_each(|element| writer.write(element));
    }
}

impl<T: Encode> Encode for OrNull<T> {
    fn encode(&self, writer: &mut Writer) {
        writer.open.put_i8(if self.0.is_some() { 1 } else { -1 });
        self.0.iter().for_each(|value| writer.write(value));
    }
}

/// What can be null, and how wide its length is.
pub trait Nullable: Encode {
    /// In bytes, where the version is not flexible.
    const WIDTH: usize = 4;
}

impl Nullable for String {
    const WIDTH: usize = 2;
}

impl<T: Encode> Nullable for Vec<T> {}

impl<T: Nullable> Encode for Option<T> {
    fn encode(&self, writer: &mut Writer) {
        match self {
            Some(value) => writer.write(value),
            None => writer.length(None, T::WIDTH),
        }
    }
}
