//! Turns the lines of `produce`'s input into records, in bounded memory however the input goes on.
//!
//! A line ends at LF, CRLF or the end of the input, and a byte-order mark is not part of the first. All other bytes
//! are kept.

#[cfg(test)]
mod tests;

use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, ensure};
use bytes::Bytes;
use rangelog_client::Record;
use rangelog_protocol::{topic::MAX_BATCH_BYTES, units::format_size};

use super::Format;
use crate::commands::json;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const BUFFER_BYTES: usize = 256 << 10;

/// JSON may spell one byte as six.
const JSON_GROWTH: usize = 6;

pub(super) struct Input<R> {
    reader: BufReader<R>,
    format: Format,
    max_line_bytes: usize,
    line: Vec<u8>,
    /// The number of the line read last, counting from 1.
    number: u64,
}

impl<R: Read> Input<R> {
    pub(super) fn new(reader: R, format: Format) -> Self {
        let max_line_bytes = MAX_BATCH_BYTES * if format == Format::Json { JSON_GROWTH } else { 1 };
        let reader = BufReader::with_capacity(BUFFER_BYTES, reader);
        Self { reader, format, max_line_bytes, line: Vec::new(), number: 0 }
    }

    /// Whether the next record can be had without waiting for more input.
    pub(super) fn has_more_at_hand(&self) -> bool {
        let buffered = self.reader.buffer();
        let next_line = if self.format == Format::Json { buffered.trim_ascii_start() } else { buffered };
        next_line.contains(&b'\n')
    }

    /// The next record, with the number of its line.
    pub(super) fn next(&mut self) -> anyhow::Result<Option<(u64, Record)>> {
        let record = self.record().with_context(|| format!("line {}", self.number))?;
        Ok(record.map(|record| (self.number, record)))
    }

    fn record(&mut self) -> anyhow::Result<Option<Record>> {
        let format = self.format;
        while let Some(line) = self.line()? {
            match format {
                Format::Lines => return Ok(Some(Record::new(Bytes::copy_from_slice(line)))),
                Format::Json if line.trim_ascii().is_empty() => {}
                Format::Json => return json::parse(line).map(Some),
            }
        }
        Ok(None)
    }

    fn line(&mut self) -> anyhow::Result<Option<&[u8]>> {
        self.line.clear();
        self.number += 1;
        let limit = self.max_line_bytes as u64;
        (&mut self.reader).take(limit + 1).read_until(b'\n', &mut self.line).context("cannot read it")?;
        ensure!(
            self.line.len() as u64 <= limit,
            "it goes on for more than {}, which no topic takes; put each record on a line of its own",
            format_size(limit)
        );
        let mut line = &self.line[..];
        ensure!(self.number > 1 || !is_utf16(line), "the input is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`");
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
