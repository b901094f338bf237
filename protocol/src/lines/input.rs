//! Turns lines into records, in bounded memory however the input goes on.
//!
//! A line ends at LF, CRLF or the end of the input, and a byte-order mark is not part of the first. All other bytes
//! are kept.

use std::io::{BufRead, BufReader, Read};

use bytes::Bytes;

use super::{Line, json};
use crate::{Result, invalid, topic::MAX_BATCH_BYTES, units::format_size};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const BUFFER_BYTES: usize = 256 << 10;

/// JSON may spell one byte as six.
const JSON_GROWTH: usize = 6;

/// What a line is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A record's value.
    Lines,
    /// A JSON object, with key, value, headers and timestamp.
    Json,
}

/// The lines that a reader has yet to give.
pub struct Input<R> {
    reader: BufReader<R>,
    format: Format,
    max_line_bytes: usize,
    line: Vec<u8>,
    /// The number of the line read last, counting from 1.
    number: u64,
}

impl<R: Read> Input<R> {
    /// Begins at the first line.
    pub fn new(reader: R, format: Format) -> Self {
        let max_line_bytes = MAX_BATCH_BYTES * if format == Format::Json { JSON_GROWTH } else { 1 };
        let reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        Self { reader, format, max_line_bytes, line: Vec::new(), number: 0 }
    }

    /// Whether the next record can be had without waiting for more input.
    pub fn has_more_at_hand(&self) -> bool {
        let buffered = self.reader.buffer();
        let next_line = if self.format == Format::Json { buffered.trim_ascii_start() } else { buffered };
        next_line.contains(&b'\n')
    }

    /// The next record, with the number of its line.
    pub fn next_record(&mut self) -> Result<Option<(u64, Line)>> {
        let record = self.record().map_err(|error| error.context(format_args!("line {}", self.number)))?;
        Ok(record.map(|record| (self.number, record)))
    }

    fn record(&mut self) -> Result<Option<Line>> {
        let format = self.format;
        while let Some(line) = self.line()? {
            match format {
                Format::Lines => {
                    return Ok(Some(Line { value: Some(Bytes::copy_from_slice(line)), ..Line::default() }));
                }
                Format::Json if line.trim_ascii().is_empty() => {}
                Format::Json => return json::parse(line).map(Some),
            }
        }
        Ok(None)
    }

    fn line(&mut self) -> Result<Option<&[u8]>> {
        self.line.clear();
        self.number += 1;
        let limit = self.max_line_bytes as u64;
        let read = (&mut self.reader).take(limit + 1).read_until(b'\n', &mut self.line);
        if read.map_err(|error| invalid(format!("cannot read it: {error}")))? as u64 > limit {
            let limit = format_size(limit);
            return Err(invalid(format!(
                "it goes on for more than {limit}, which no topic takes; put each record on a line of its own"
            )));
        }
        let mut line = &self.line[..];
        if self.number == 1 && is_utf16(line) {
            return Err(invalid("the input is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`"));
        }
        // Files that were joined may have a mark each, and in JSON it cannot be data.
        if self.number == 1 || self.format == Format::Json {
            line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        }
        Ok((!line.is_empty()).then(|| line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line)))
    }
}

/// A UTF-16 mark and then an ASCII character. The mark alone could be the start of binary data.
fn is_utf16(first_line: &[u8]) -> bool {
    matches!(first_line, [0xff, 0xfe, b'\t'..=b'~', 0, ..] | [0xfe, 0xff, 0, b'\t'..=b'~', ..])
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    fn values(input: &[u8], format: Format) -> Result<Vec<Vec<u8>>, String> {
        let mut input = Input::new(input, format);
        let mut values = Vec::new();
        while let Some((_, record)) = input.next_record().map_err(|error| format!("{error:#}"))? {
            values.push(record.value.unwrap().to_vec());
        }
        Ok(values)
    }

    #[test]
    fn line_endings_and_a_byte_order_mark_are_not_data() {
        for input in ["a\n\nb\n", "a\r\n\r\nb\r\n", "a\n\nb", "\u{feff}a\r\n\nb"] {
            assert_eq!(values(input.as_bytes(), Format::Lines).unwrap(), [&b"a"[..], b"", b"b"], "{input:?}");
        }
        assert_eq!(values(BYTE_ORDER_MARK, Format::Lines), Ok(Vec::new()));
    }

    #[test]
    fn every_other_byte_is_kept() {
        let lines = [&b"\xff\xfe\0 a\rb\t"[..], "\u{feff}c".as_bytes()];
        assert_eq!(values(&lines.join(&b'\n'), Format::Lines).unwrap(), lines);
    }

    #[test]
    fn blank_json_lines_are_skipped_and_still_counted() {
        let input = "\u{feff}{\"value\":\"a\"}\r\n\r\n \t\n\u{feff}{\"value\":\"b\"}";
        assert_eq!(values(input.as_bytes(), Format::Json).unwrap(), [b"a", b"b"]);
        assert!(values(format!("{input}\n{{").as_bytes(), Format::Json).unwrap_err().starts_with("line 5: "));
    }

    #[test]
    fn utf16_is_refused_rather_than_stored_as_garbage() {
        for input in [b"\xff\xfea\0\n\0", b"\xfe\xff\0a\0\n"] {
            assert!(values(input, Format::Lines).unwrap_err().contains("iconv"));
        }
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        let mut input = Input { max_line_bytes: 1024, ..Input::new(io::repeat(b'x').take(1 << 20), Format::Lines) };
        assert!(format!("{:#}", input.next_record().unwrap_err()).contains("line 1: it goes on for more than 1KiB"));
        assert_eq!(input.line.len(), 1025);
    }

    #[test]
    fn a_record_is_not_held_back_for_a_line_that_is_blank_or_unfinished() {
        for (rest, at_hand) in [("\n \n", false), ("{\"value\":", false), ("\n{\"value\":\"b\"}\n", true)] {
            let mut input = Input::new(io::Cursor::new(format!("{{\"value\":\"a\"}}\n{rest}")), Format::Json);
            input.next_record().unwrap();
            assert_eq!(input.has_more_at_hand(), at_hand, "{rest:?}");
        }
    }
}
