//! One record as the browser gets it. Long fields are cut.

use bytes::Bytes;
use rangelog_protocol::{Offset, batch::Record};
use serde_json::{Value, json};

const FIELD_BYTES: usize = 1024;
const HEADER_BYTES: usize = 128;
const HEADERS_SHOWN: usize = 16;

pub(super) fn shown(range: u32, offset: Offset, record: &Record) -> Value {
    let headers = record.headers.iter().take(HEADERS_SHOWN).map(|header| {
        let name = &header.name[..header.name.floor_char_boundary(HEADER_BYTES)];
        json!([name, field(header.value.as_ref(), HEADER_BYTES)])
    });
    json!({
        "range": range,
        "offset": offset,
        "timestamp": record.timestamp,
        "key": field(record.key.as_ref(), FIELD_BYTES),
        "value": field(record.value.as_ref(), FIELD_BYTES),
        "headers": Vec::from_iter(headers),
        "more_headers": record.headers.len().saturating_sub(HEADERS_SHOWN),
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
