//! Kafka's encoding. A message is declared once, as a struct whose fields name the versions that carry them.
//!
//! Promise: decoding allocates for bytes that are present, never for a length or a count that they only claim.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use bytes::Bytes;
pub(super) use reader::{Decode, Malformed, Reader};
pub(super) use writer::{Encode, Writer};

/// The longest string, in any version.
const MAX_STRING_BYTES: usize = i16::MAX as usize;

/// How one message is laid out.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub version: i16,
    /// Lengths are varints, and each struct ends in tagged fields.
    pub flexible: bool,
}

/// Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Uuid(pub u128);

/// Record batches, back to back. Large ones reach the socket without being copied.
#[derive(Clone, Debug, Default)]
pub(super) struct Records(pub Vec<Bytes>);

/// A struct that may be null.
#[derive(Clone, Debug, Default)]
pub(super) struct OrNull<T>(pub Option<T>);

/// Declares the structs of a request (`Decode:`) or of a response (`Encode:`), with fields in their order on the wire.
///
/// `name: Type [3..] = default` is carried from version 3 on, and is `default` before. `Option` means nullable.
/// A field that nothing reads has a name that starts with `_`.
///
/// A request's tagged fields are skipped. A response's follow a semicolon, by rising tag, as in `; 0 => name: Type`.
/// Each is an `Option<Type>`, and is written if it is `Some` and the version is flexible.
macro_rules! messages {
    ($direction:ident: $($(#[$meta:meta])* struct $name:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty $([$versions:expr])? $(= $default:expr)?),* $(,)?
        $(; $($tag:literal => $tagged:ident: $tagged_type:ty),+ $(,)?)?
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug)]
        pub(in crate::kafka) struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
            $($(pub $tagged: Option<$tagged_type>,)+)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $crate::kafka::wire::messages!(@default $($default)?),)*
                    $($($tagged: None,)+)?
                }
            }
        }

        $crate::kafka::wire::messages!(@$direction $name $($field $([$versions])?)*; $($($tag $tagged)+)?);
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@carried $codec:ident) => { true };
    (@carried $codec:ident $versions:expr) => { ($versions).contains(&$codec.layout.version) };
    (@Decode $name:ident $($field:ident $([$versions:expr])?)*;) => {
        impl $crate::kafka::wire::Decode for $name {
            fn decode(reader: &mut $crate::kafka::wire::Reader) -> Result<Self, $crate::kafka::wire::Malformed> {
                let mut message = Self::default();
                $(if $crate::kafka::wire::messages!(@carried reader $($versions)?) {
                    message.$field = reader.read()?;
                })*
                reader.skip_tagged_fields().map(|()| message)
            }
        }
    };
    (@Encode $name:ident $($field:ident $([$versions:expr])?)*; $($tag:literal $tagged:ident)*) => {
        impl $crate::kafka::wire::Encode for $name {
            fn encode(&self, writer: &mut $crate::kafka::wire::Writer) {
                $(if $crate::kafka::wire::messages!(@carried writer $($versions)?) {
                    writer.write(&self.$field);
                })*
                writer.tagged_fields(&[$(($tag, self.$tagged.as_ref().map(|value| value as _))),*]);
            }
        }
    };
}

pub(super) use messages;
