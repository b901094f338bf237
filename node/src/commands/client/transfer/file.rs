//! The file of an exported topic. Each line is JSON:
//!
//! ```text
//! the manifest, which begins {"format":"rangelog-topic","version":2
//! every record, by range and then by offset, as `consume --format json` writes it but without a cursor
//! {"checksum":N}
//! ```
//!
//! In an elastic topic, the line `{"partition":P,"offset":O}` says that the records after it are those of that partition
//! from that offset on. A range that is narrower than a partition has no such lines.
//!
//! The manifest says which records follow, and the checksum chains through every line before it, so a file that is
//! cut short or changed is always refused.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, bail, ensure};
use rangelog_client::Record;
use rangelog_protocol::{checksum, topic::MAX_BATCH_BYTES};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::manifest::{FirstManifest, Manifest};
use crate::commands::json;

const FORMAT: &str = "rangelog-topic";
const VERSION: u64 = 2;
/// JSON may spell one byte as six.
const MAX_LINE_BYTES: u64 = 6 * MAX_BATCH_BYTES as u64 + 4096;

#[derive(Serialize)]
struct Head<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

/// A record's partition in an elastic topic, and its offset there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Label {
    pub partition: u32,
    pub offset: u64,
}

impl Label {
    const BEGINNING: &[u8] = br#"{"partition":"#;
}

fn chain(sum: u32, line: &[u8]) -> u32 {
    checksum([sum, checksum(line)].map(u32::to_le_bytes).as_flattened())
}

pub(super) struct Writer<W> {
    out: W,
    sum: u32,
}

impl<W: Write> Writer<W> {
    pub fn begin(out: W, manifest: &Manifest) -> io::Result<Self> {
        let mut writer = Self { out, sum: 0 };
        let head = Head { format: FORMAT, version: VERSION, manifest };
        writer.line((serde_json::to_string(&head)? + "\n").as_bytes())?;
        Ok(writer)
    }

    /// `line` includes its newline.
    pub fn line(&mut self, line: &[u8]) -> io::Result<()> {
        self.sum = chain(self.sum, line);
        self.out.write_all(line)
    }

    /// Writes the label of the next record.
    pub fn label(&mut self, label: Label) -> io::Result<()> {
        self.line((serde_json::to_string(&label)? + "\n").as_bytes())
    }

    pub fn finish(mut self) -> io::Result<()> {
        writeln!(self.out, "{}", json!({ "checksum": self.sum }))?;
        self.out.flush()
    }
}

pub(super) struct Reader<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    sum: u32,
    next_label: Option<Label>,
}

impl<R: BufRead> Reader<R> {
    pub fn begin(input: R) -> anyhow::Result<(Self, Manifest)> {
        let mut reader = Self { input, line: Vec::new(), number: 0, sum: 0, next_label: None };
        let mut head: Map<String, Value> = serde_json::from_slice(reader.line()?).unwrap_or_default();
        let [format, version] = ["format", "version"].map(|key| head.remove(key).unwrap_or_default());
        ensure!(format == FORMAT, "`topic export` did not write it; for plain records, use `rangelog produce`");
        let manifest = match version.as_u64() {
            Some(1) => serde_json::from_value::<FirstManifest>(head.into()).map(Manifest::from),
            Some(VERSION) => serde_json::from_value(head.into()),
            _ => bail!("it has version {version}, and this release reads up to {VERSION}; use a newer release"),
        };
        Ok((reader, manifest.context("its first line is damaged; use another copy")?))
    }

    /// The next record, with its label if its range has labels.
    pub fn record(&mut self) -> anyhow::Result<(Record, Option<Label>)> {
        if self.line()?.starts_with(Label::BEGINNING) {
            self.next_label = Some(serde_json::from_slice(&self.line).ok().with_context(|| self.damaged())?);
            self.line()?;
        }
        let record = json::parse(&self.line).ok().with_context(|| self.damaged())?;
        let label = self.next_label;
        self.next_label = label.map(|label| Label { offset: label.offset.saturating_add(1), ..label });
        Ok((record, label))
    }

    /// To be called after the last record.
    pub fn finish(mut self) -> anyhow::Result<()> {
        let expected = json!({ "checksum": self.sum });
        let is_whole = serde_json::from_slice::<Value>(self.line()?).is_ok_and(|found| found == expected);
        ensure!(is_whole && self.input.fill_buf()?.is_empty(), "it fails its checksum; use another copy");
        Ok(())
    }

    fn line(&mut self) -> anyhow::Result<&[u8]> {
        self.line.clear();
        self.number += 1;
        (&mut self.input).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)?;
        ensure!(self.line.ends_with(b"\n"), self.damaged());
        self.sum = chain(self.sum, &self.line);
        Ok(&self.line)
    }

    fn damaged(&self) -> String {
        format!("it is damaged or cut short at line {}; use another copy", self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written() -> Vec<u8> {
        let first = json!({
            "topic": "t", "replicas": 1, "settings": {},
            "ranges": [{"start": 0, "end": 0}, {"start": 7, "end": 9}],
            "groups": [{"name": "g", "kind": "native", "positions": [[1, 8]]}],
        });
        let manifest = serde_json::from_value::<FirstManifest>(first).unwrap().into();
        let mut bytes = Vec::new();
        let mut writer = Writer::begin(&mut bytes, &manifest).unwrap();
        writer.line(b"{\"value\":\"a\"}\n").and_then(|()| writer.line(b"{\"value\":\"b\"}\n")).unwrap();
        writer.finish().unwrap();
        bytes
    }

    fn read(bytes: &[u8]) -> anyhow::Result<Vec<Record>> {
        let (mut reader, manifest) = Reader::begin(bytes)?;
        let records = (0..manifest.records()).map(|_| Ok(reader.record()?.0)).collect::<anyhow::Result<_>>()?;
        reader.finish().map(|()| records)
    }

    #[test]
    fn the_manifest_is_spelt_as_its_version_says() {
        let expected = concat!(
            r#"{"format":"rangelog-topic","version":2,"topic":"t","replicas":1,"settings":{},"ranges":["#,
            r#"{"number":0,"start":0,"end":0,"runs":[]},{"number":1,"start":7,"end":9,"runs":[{"start":7,"end":9}]}],"#,
            r#""groups":[{"name":"g","kind":"native","positions":[{"place":{"range":1},"offset":8}]}]}"#,
        );
        assert_eq!(String::from_utf8(written()).unwrap().lines().next(), Some(expected));
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        assert_eq!(read(&written()).unwrap(), [Record::new("a"), Record::new("b")]);
        for bit in 0..written().len() * 8 {
            let mut bytes = written();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&bytes).is_err() && read(&written()[..bit / 8]).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn a_newer_file_is_not_taken_for_a_damaged_one() {
        let error = read(b"{\"format\":\"rangelog-topic\",\"version\":3}\n").unwrap_err();
        assert!(error.to_string().contains("use a newer release"), "{error}");
    }
}
