//! The one way in which stored and sent messages are read.

use bytes::Buf;
use prost::{DecodeError, Message};

/// Why [`decode_whole`] refused a message.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Undecodable {
    /// It is not protobuf, or a field has the wrong type.
    #[error(transparent)]
    Malformed(#[from] DecodeError),
    /// A newer release must have written it.
    #[error("it has a field that this release does not know")]
    UnknownField,
}

/// Decodes a message that a node wrote, and refuses one with a field that this release does not know (U2).
///
/// Protobuf would drop that field, and two nodes would then apply one log differently. Nodes encode each message in its
/// shortest form, so a dropped field shows as a difference in length.
pub fn decode_whole<M: Message + Default>(bytes: impl Buf) -> Result<M, Undecodable> {
    let length = bytes.remaining();
    let message = M::decode(bytes)?;
    if message.encoded_len() == length { Ok(message) } else { Err(Undecodable::UnknownField) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::messages::control::{Command, Commands, command::Kind};

    #[test]
    fn an_unknown_field_is_refused_at_any_depth() {
        const UNKNOWN: [u8; 3] = [0xf8, 0x7f, 0x01];
        let command = Command { request: 7, kind: Some(Kind::Decommission(3)) };
        let entry = Commands { format: 1, commands: vec![command.clone()] };
        assert_eq!(decode_whole(&*entry.encode_to_vec()), Ok(entry.clone()));

        let on_top = [&entry.encode_to_vec()[..], &UNKNOWN].concat();
        let longer_command = [&command.encode_to_vec()[..], &UNKNOWN].concat();
        let nested = [&[0x08, 0x01, 0x12, longer_command.len() as u8][..], &longer_command].concat();
        for bytes in [on_top, nested] {
            assert_eq!(Commands::decode(&*bytes), Ok(entry.clone()), "protobuf alone drops the field");
            assert_eq!(decode_whole::<Commands>(&*bytes), Err(Undecodable::UnknownField));
        }
    }
}
