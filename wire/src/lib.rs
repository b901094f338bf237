//! Kafka's encoding. A message is declared once, as a struct whose fields name the versions that carry them.
//!
//! Promise: decoding allocates for bytes that are present, never for a length or a count that they only claim.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use bytes::Bytes;
pub use reader::{Decode, Malformed, Reader};
pub use writer::{Encode, Nullable, Writer};

/// The longest string, in any version.
const MAX_STRING_BYTES: usize = i16::MAX as usize;

/// How one message is laid out.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The version of its request.
    pub version: i16,
    /// Lengths are varints, and each struct ends in tagged fields.
    pub flexible: bool,
}

/// Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Uuid(pub u128);

/// Record batches, back to back. Large ones reach the socket without being copied.
#[derive(Clone, Debug, Default)]
pub struct Records(pub Vec<Bytes>);

/// A struct that may be null.
#[derive(Clone, Debug, Default)]
pub struct OrNull<T>(pub Option<T>);

/// Declares the structs of a message that is read (`Decode:`) or written (`Encode:`), with fields in their order on the
/// wire.
///
/// `name: Type [3..] = default` is carried from version 3 on, and is `default` before. `Option` means nullable.
/// A field that nothing reads has a name that starts with `_`.
///
/// Tagged fields are skipped in reading. Those to write follow a semicolon, by rising tag, as in `; 0 => name: Type`.
/// Each is an `Option<Type>`, and is written if it is `Some` and the version is flexible.
#[macro_export]
macro_rules! messages {
    ($direction:ident: $($(#[$meta:meta])* struct $name:ident {
        $($(#[$field_meta:meta])* $field:ident: $type:ty $([$versions:expr])? $(= $default:expr)?),* $(,)?
        $(; $($tag:literal => $tagged:ident: $tagged_type:ty),+ $(,)?)?
    })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug)]
        pub(crate) struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
            $($(pub $tagged: Option<$tagged_type>,)+)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $crate::messages!(@default $($default)?),)*
                    $($($tagged: None,)+)?
                }
            }
        }

        $crate::messages!(@$direction $name $($field $([$versions])?)*; $($($tag $tagged)+)?);
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
    (@carried $codec:ident) => { true };
    (@carried $codec:ident $versions:expr) => { ($versions).contains(&$codec.layout.version) };
    (@Decode $name:ident $($field:ident $([$versions:expr])?)*;) => {
        impl $crate::Decode for $name {
            fn decode(reader: &mut $crate::Reader) -> Result<Self, $crate::Malformed> {
                let mut message = Self::default();
                $(if $crate::messages!(@carried reader $($versions)?) {
                    message.$field = reader.read()?;
                })*
                reader.skip_tagged_fields().map(|()| message)
            }
        }
    };
    (@Encode $name:ident $($field:ident $([$versions:expr])?)*; $($tag:literal $tagged:ident)*) => {
        impl $crate::Encode for $name {
            fn encode(&self, writer: &mut $crate::Writer) {
                $(if $crate::messages!(@carried writer $($versions)?) {
                    writer.write(&self.$field);
                })*
                writer.tagged_fields(&[$(($tag, self.$tagged.as_ref().map(|value| value as _))),*]);
            }
        }
    };
}
