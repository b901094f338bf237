//! Takes values off the front of a message.

use bytes::{Buf, Bytes};

use super::{Layout, MAX_STRING_BYTES, OrNull, Uuid};

/// The elements of all of one request's arrays: enough to name every topic and range that a cluster can have. An
/// element may take one byte on the wire and a hundred in memory, so the frame's size alone is too weak a limit.
pub(crate) const MAX_ELEMENTS: usize = 256 << 10;

/// Why some bytes are not a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

const CUT_OFF: Malformed = Malformed("it ends before its last field");

/// A value that can be read.
pub trait Decode: Sized {
    /// Takes one off the front.
    fn decode(reader: &mut Reader) -> Result<Self, Malformed>;
}

/// What is left of a message.
pub struct Reader {
    /// It may change after a header.
    pub layout: Layout,
    rest: Bytes,
    elements_left: usize,
}

impl Reader {
    /// A reader of one request.
    pub fn new(bytes: Bytes, layout: Layout) -> Self {
        Self { layout, rest: bytes, elements_left: MAX_ELEMENTS }
    }

    /// A reader of a response, which may list every replica of a large cluster.
    pub fn of_response(bytes: Bytes, layout: Layout) -> Self {
        Self { elements_left: 16 * MAX_ELEMENTS, ..Self::new(bytes, layout) }
    }

    /// The next value.
    pub fn read<T: Decode>(&mut self) -> Result<T, Malformed> {
        T::decode(self)
    }

    /// Passes over the end of a struct.
    #[inline]
    pub fn skip_tagged_fields(&mut self) -> Result<(), Malformed> {
        if self.layout.flexible {
            for _ in 0..self.varint()? {
                let _tag = self.varint()?;
                let size = self.varint()?;
                self.take(size)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, size: usize) -> Result<Bytes, Malformed> {
        if size <= self.rest.len() { Ok(self.rest.split_to(size)) } else { Err(CUT_OFF) }
    }

    fn varint(&mut self) -> Result<usize, Malformed> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let byte = self.rest.try_get_u8().map_err(|_| CUT_OFF)?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Malformed("a varint is longer than five bytes"))
    }

    /// The length of a string, an array or some bytes, which is a `Fixed` in versions that are not flexible.
    fn length<Fixed: Decode + Into<i32>>(&mut self) -> Result<Option<usize>, Malformed> {
        let length = if self.layout.flexible {
            self.varint()?.checked_sub(1)
        } else {
            usize::try_from(self.read::<Fixed>()?.into()).ok()
        };
        if length.is_some_and(|length| length > self.rest.len()) { Err(CUT_OFF) } else { Ok(length) }
    }
}

macro_rules! numbers {
    ($($type:ty => $get:ident),*) => {$(
        impl Decode for $type {
            #[inline]
            fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
                reader.rest.$get().map_err(|_| CUT_OFF)
            }
        }
    )*};
}

numbers!(i8 => try_get_i8, i16 => try_get_i16, i32 => try_get_i32, i64 => try_get_i64, f64 => try_get_f64);

/// For a request whose answer does not depend on it.
impl Decode for () {
    fn decode(_: &mut Reader) -> Result<Self, Malformed> {
        Ok(())
    }
}

impl Decode for bool {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        Ok(reader.read::<i8>()? != 0)
    }
}

impl Decode for Uuid {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.rest.try_get_u128().map(Self).map_err(|_| CUT_OFF)
    }
}

impl Decode for Option<String> {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let Some(length) = reader.length::<i16>()? else { return Ok(None) };
        if length > MAX_STRING_BYTES {
            return Err(Malformed("a string is longer than 32,767 bytes"));
        }
        Ok(Some(String::from_utf8_lossy(&reader.take(length)?).into_owned()))
    }
}

impl<T: Decode> Decode for Option<Vec<T>> {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        let Some(count) = reader.length::<i32>()? else { return Ok(None) };
        let left = reader.elements_left.checked_sub(count);
        reader.elements_left = left.ok_or(Malformed("its arrays have more than 262,144 elements"))?;
        (0..count).map(|_| reader.read()).collect::<Result<_, _>>().map(Some)
    }
}

// Some clients write null for what is empty, even where the protocol has no null.

impl Decode for String {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.read().map(Option::<Self>::unwrap_or_default)
    }
}

/// The bytes share the request's buffer: copy those that outlive it.
impl Decode for Bytes {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.length::<i32>()?.map_or(Ok(Self::new()), |length| reader.take(length))
    }
}

impl<T: Decode> Decode for Vec<T> {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.read().map(Option::<Self>::unwrap_or_default)
    }
}

impl<T: Decode> Decode for OrNull<T> {
    fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        (reader.read::<i8>()? >= 0).then(|| reader.read()).transpose().map(Self)
    }
}
