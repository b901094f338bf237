//! One record as the browser gets it. Long fields are cut.

use bytes::Bytes;
use rangelog_protocol::{Offset, batch::Record, topic::check_name};
use serde_json::{Value, json};

use crate::http::api::letters::Origin;

/// How much of a record is shown.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    field_bytes: usize,
    header_bytes: usize,
    headers: usize,
}

pub(super) const IN_A_LIST: Extent = Extent { field_bytes: 1024, header_bytes: 128, headers: 16 };
pub(super) const ALONE: Extent = Extent { field_bytes: 256 << 10, header_bytes: 2048, headers: 128 };

pub(super) fn shown(range: u32, offset: Offset, record: &Record, extent: Extent) -> Value {
    let headers = record.headers.iter().take(extent.headers).map(|header| {
        let name = &header.name[..header.name.floor_char_boundary(extent.header_bytes)];
        json!([name, field(header.value.as_ref(), extent.header_bytes)])
    });
    json!({
        "range": range,
        "offset": offset,
        "timestamp": record.timestamp,
        "key": field(record.key.as_ref(), extent.field_bytes),
        "value": field(record.value.as_ref(), extent.field_bytes),
        "headers": Vec::from_iter(headers),
        "more_headers": record.headers.len().saturating_sub(extent.headers),
        "letter_of": Origin::of(record).map(|origin| origin.topic).filter(|topic| check_name(topic).is_ok()),
    })
}

/// The start of a field, as text if it is UTF-8 and otherwise in hexadecimal, with how many bytes were cut.
fn field(bytes: Option<&Bytes>, limit: usize) -> Value {
    let Some(bytes) = bytes else { return Value::Null };
    if let Ok(text) = str::from_utf8(bytes) {
        let (kept, cut) = text.split_at(text.floor_char_boundary(limit));
        return json!({ "text": kept, "cut": cut.len() });
    }
    let (kept, cut) = bytes.split_at(bytes.len().min(limit / 4));
    json!({ "hex": Vec::from_iter(kept.iter().map(|byte| format!("{byte:02x}"))).join(" "), "cut": cut.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_cut_between_characters_and_binary_is_shown_in_hexadecimal() {
        assert_eq!(field(Some(&"aéé".into()), 4), json!({ "text": "aé", "cut": 2 }));
        assert_eq!(field(Some(&Bytes::from_static(b"\xff\x00\x01")), 8), json!({ "hex": "ff 00", "cut": 1 }));
        assert_eq!(field(None, 4), Value::Null);
    }
}
