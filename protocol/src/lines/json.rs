//! A record as one line of JSON. What is [written](Written::to), [`parse`] reads back byte for byte.

use std::io::{self, Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, de::IgnoredAny};
use serde_json::{Value, json};

use crate::{
    Result,
    batch::{Header, Record},
    invalid,
};

const SHAPE: &str =
    r#"write one object per line, like {"key":"k","value":"text","headers":[["h","1"]],"timestamp":1769850000000}"#;

#[derive(Serialize)]
struct Spelled<'a> {
    topic: &'a str,
    range: u32,
    offset: u64,
    timestamp: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_base64: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_base64: Option<String>,
    headers: Vec<(&'a str, Value)>,
    #[serde(flatten)]
    tail: Tail<'a>,
}

/// What follows the record, which depends on how it was read.
#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
#[expect(missing_docs, reason = "the fields are those of the line")]
pub enum Tail<'a> {
    /// A reader can resume after it.
    Consumed { cursor: &'a str },
    /// A queue has leased it.
    Taken { receipt: &'a str, attempt: u32, skipped: u64 },
    /// Nothing.
    Plain {},
}

/// A stored record, to be written.
#[expect(missing_docs, reason = "the fields are those of the line")]
pub struct Written<'a> {
    pub topic: &'a str,
    pub range: u32,
    pub offset: u64,
    pub timestamp: i64,
    pub key: &'a Option<Bytes>,
    pub value: &'a Option<Bytes>,
    pub headers: &'a [Header],
}

impl<'a> Written<'a> {
    /// A record of a batch.
    pub fn of(topic: &'a str, range: u32, offset: u64, record: &'a Record) -> Self {
        let Record { timestamp, key, value, headers } = record;
        Self { topic, range, offset, timestamp: *timestamp, key, value, headers }
    }

    /// Writes it, with its line break.
    pub fn to(self, out: &mut impl Write, tail: Tail) -> io::Result<()> {
        let Self { topic, range, offset, timestamp, key, value, headers } = self;
        let (key, key_base64) = spelled(key);
        let (value, value_base64) = spelled(value);
        let headers = headers.iter().map(|header| match spelled(&header.value) {
            (_, Some(base64)) => (&*header.name, json!({ "base64": base64 })),
            (text, None) => (&*header.name, json!(text)),
        });
        let headers = headers.collect();
        let line = Spelled { topic, range, offset, timestamp, key, key_base64, value, value_base64, headers, tail };
        serde_json::to_writer(&mut *out, &line)?;
        out.write_all(b"\n")
    }
}

/// What a line says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Line {
    /// A missing key differs from an empty one.
    pub key: Option<Bytes>,
    /// So does a missing value.
    pub value: Option<Bytes>,
    /// In their order.
    pub headers: Vec<Header>,
    /// Milliseconds since the Unix epoch, if it gives any.
    pub timestamp: Option<i64>,
    /// The range and the offset that the record had, if it gives them.
    pub place: Option<(u32, u64)>,
}

/// Either text (or null, for missing bytes), or base64.
fn spelled(bytes: &Option<Bytes>) -> (Option<Option<&str>>, Option<String>) {
    match bytes.as_deref().map(str::from_utf8).transpose() {
        Ok(text) => (Some(text), None),
        Err(_) => (None, bytes.as_ref().map(|bytes| BASE64_STANDARD.encode(bytes))),
    }
}

/// Unknown fields are refused, since a misspelt `key` would otherwise send the record to the wrong range.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Parsed {
    #[serde(deserialize_with = "present")]
    value: Option<Option<String>>,
    value_base64: Option<String>,
    key: Option<String>,
    key_base64: Option<String>,
    headers: Option<Vec<(String, Option<HeaderValue>)>>,
    timestamp: Option<i64>,
    // What is written beside a record, and is not part of it.
    topic: IgnoredAny,
    range: Value,
    offset: Value,
    cursor: IgnoredAny,
    receipt: IgnoredAny,
    attempt: IgnoredAny,
    skipped: IgnoredAny,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a header's value must be a string, null or {\"base64\": \"...\"}")]
enum HeaderValue {
    Text(String),
    Encoded { base64: String },
}

/// Tells a null from a field that is left out.
fn present<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// Reads one line, without its line break.
pub fn parse(line: &[u8]) -> Result<Line> {
    let misshapen = |why: &str| invalid(format!("{why}; {SHAPE}"));
    let line = str::from_utf8(line).map_err(|_| invalid("it is not UTF-8; put other bytes in value_base64"))?;
    if !line.trim_start().starts_with('{') {
        return Err(misshapen("it is not a JSON object"));
    }
    let parsed: Parsed = serde_json::from_str(line).map_err(|error| misshapen(&fault(&error)))?;
    if parsed.value.is_none() && parsed.value_base64.is_none() {
        return Err(misshapen("it has no \"value\""));
    }
    let range = parsed.range.as_u64().and_then(|range| range.try_into().ok());
    let mut record = Line {
        key: bytes("key", parsed.key, parsed.key_base64)?,
        value: bytes("value", parsed.value.flatten(), parsed.value_base64)?,
        headers: Vec::new(),
        timestamp: parsed.timestamp,
        place: range.zip(parsed.offset.as_u64()),
    };
    for (name, value) in parsed.headers.unwrap_or_default() {
        let value = match value {
            Some(HeaderValue::Text(text)) => Some(text.into()),
            Some(HeaderValue::Encoded { base64 }) => Some(decoded("a header's base64", &base64)?),
            None => None,
        };
        record.headers.push(Header { name, value });
    }
    Ok(record)
}

/// The parser counts lines from the one it was given, and may quote input of any length, control characters included.
fn fault(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let what = text.rsplit_once(" at line ").map_or(&*text, |(what, _)| what);
    format!("{} at column {}", what.chars().filter(|c| !c.is_control()).take(200).collect::<String>(), error.column())
}

fn bytes(field: &str, text: Option<String>, base64: Option<String>) -> Result<Option<Bytes>> {
    match (text, base64) {
        (Some(_), Some(_)) => Err(invalid(format!("it has both {field} and {field}_base64; keep one"))),
        (None, Some(base64)) => decoded(&format!("{field}_base64"), &base64).map(Some),
        (text, None) => Ok(text.map(Bytes::from)),
    }
}

fn decoded(field: &str, base64: &str) -> Result<Bytes> {
    BASE64_STANDARD
        .decode(base64)
        .map(Bytes::from)
        .map_err(|_| invalid(format!("{field} is not standard, padded base64")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_empty_and_binary_fields_are_told_apart() {
        let record = parse(br#"{"key":"","value":null,"headers":[["a",null],["a",{"base64":"/w=="}]]}"#).unwrap();
        assert_eq!((record.key, record.value), (Some(Bytes::new()), None));
        let values: Vec<_> = record.headers.into_iter().map(|header| header.value).collect();
        assert_eq!(values, [None, Some(Bytes::from_static(b"\xff"))]);
        assert_eq!(parse(br#"{"value":null,"value_base64":"/w=="}"#).unwrap().value.unwrap(), &b"\xff"[..]);
    }

    #[test]
    fn a_line_that_could_be_misread_is_refused_with_its_fault() {
        for (line, fault) in [
            (&br#"{"key":"k"}"#[..], "no \"value\""),
            (br#"{"value":"v","Key":"k"}"#, "unknown field `Key`"),
            (br#"{"value":42}"#, "expected a string at column 11"),
            (br#"{"value":"a","value":"b"}"#, "duplicate field"),
            (br#"{"value":"a","value_base64":"YQ=="}"#, "keep one"),
            (br#"{"value_base64":"!"}"#, "value_base64 is not"),
            (br#"{"value":"a"} {"value":"b"}"#, "trailing characters"),
            (br#"["a"]"#, "not a JSON object"),
            (b"{\"value\":\"\xff\"}", "not UTF-8"),
        ] {
            let message = parse(line).unwrap_err().to_string();
            assert!(message.contains(fault), "{message}");
        }
    }
}
