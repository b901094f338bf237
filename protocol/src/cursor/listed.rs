//! Layout 1: a position for each range by number, with equal neighbours folded into runs.

use std::iter;

use prost::encoding::{decode_varint, encode_varint};

use super::{MAX_OFFSET, MAX_RANGES};
use crate::Offset;

pub(super) fn encode(positions: &[Option<Offset>], out: &mut Vec<u8>) {
    for run in positions.chunk_by(|a, b| a == b) {
        let position = run[0].map_or(0, |offset| offset.0 + 1);
        encode_varint(position << 1 | u64::from(run.len() > 1), out);
        if run.len() > 1 {
            encode_varint(run.len() as u64, out);
        }
    }
}

pub(super) fn decode(mut body: &[u8]) -> Option<Vec<Option<Offset>>> {
    let mut positions = Vec::new();
    while !body.is_empty() {
        let token = decode_varint(&mut body).ok()?;
        let run = if token & 1 == 1 { decode_varint(&mut body).ok()?.try_into().ok()? } else { 1 };
        let position = (token >> 1).checked_sub(1).map(Offset);
        if run > MAX_RANGES - positions.len() || position > Some(MAX_OFFSET) {
            return None;
        }
        positions.extend(iter::repeat_n(position, run));
    }
    Some(positions)
}
