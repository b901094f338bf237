//! Layouts 2 and 3: for each range of a frontier, how many numbers were skipped to reach it, and its position.

use prost::encoding::{decode_varint, encode_varint};

use super::{MAX_OFFSET, MAX_RANGES};
use crate::{Offset, elastic::Frontier};

pub(super) fn encode(frontier: &Frontier, out: &mut Vec<u8>) {
    let mut due = 0;
    for (&number, offset) in frontier {
        encode_varint((number - due).into(), out);
        encode_varint(offset.0, out);
        due = number.saturating_add(1);
    }
}

pub(super) fn decode(mut body: &[u8]) -> Option<Frontier> {
    let mut frontier = Frontier::new();
    let mut due = 0_u32;
    while !body.is_empty() {
        let number = due.checked_add(decode_varint(&mut body).ok()?.try_into().ok()?)?;
        let offset = Offset(decode_varint(&mut body).ok()?);
        if frontier.len() == MAX_RANGES || offset > MAX_OFFSET {
            return None;
        }
        frontier.insert(number, offset);
        due = number.checked_add(1)?;
    }
    Some(frontier)
}
