//! The file of an exported topic. Each line is JSON:
//!
//! ```text
//! the manifest, which begins {"format":"rangelog-topic","version":1
//! every record, by range and then by offset, as `consume --format json` writes it but without a cursor
//! {"checksum":N}
//! ```
//!
//! The manifest says which records follow, and the checksum chains through every line before it, so a file that is
//! cut short or changed is always refused.

use std::{
    collections::BTreeMap,
    io::{self, BufRead, Read, Write},
};

use anyhow::{Context, ensure};
use rangelog_client::Record;
use rangelog_protocol::{checksum, topic::MAX_BATCH_BYTES};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::commands::client::json;

const FORMAT: &str = "rangelog-topic";
const VERSION: u64 = 1;
/// JSON may spell one byte as six.
const MAX_LINE_BYTES: u64 = 6 * MAX_BATCH_BYTES as u64 + 4096;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub topic: String,
    pub replicas: u32,
    pub settings: BTreeMap<String, String>,
    /// By number. The file has a record at every offset of each.
    pub ranges: Vec<std::ops::Range<u64>>,
    pub groups: Vec<Group>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Group {
    pub name: String,
    /// As `group list` shows it.
    pub kind: String,
    /// Range numbers, each with the next offset to deliver.
    pub positions: Vec<(u32, u64)>,
}

impl Manifest {
    pub fn records(&self) -> u64 {
        self.ranges.iter().fold(0, |sum, range| sum.saturating_add(range.end.saturating_sub(range.start)))
    }

    /// The range of each record, in the file's order.
    pub fn places(&self) -> impl Iterator<Item = u32> {
        (0..).zip(&self.ranges).flat_map(|(number, range)| range.clone().map(move |_| number))
    }
}

#[derive(Serialize)]
struct Head<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    manifest: &'a Manifest,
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
        let (mut writer, head) = (Self { out, sum: 0 }, Head { format: FORMAT, version: VERSION, manifest });
        writer.line((serde_json::to_string(&head)? + "\n").as_bytes())?;
        Ok(writer)
    }

    /// `line` includes its newline.
    pub fn line(&mut self, line: &[u8]) -> io::Result<()> {
        self.sum = chain(self.sum, line);
        self.out.write_all(line)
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
}

impl<R: BufRead> Reader<R> {
    pub fn begin(input: R) -> anyhow::Result<(Self, Manifest)> {
        let mut reader = Self { input, line: Vec::new(), number: 0, sum: 0 };
        let head: Value = serde_json::from_slice(reader.line()?).unwrap_or_default();
        ensure!(head["format"] == FORMAT, "`topic export` did not write it; for plain records, use `rangelog produce`");
        let version = &head["version"];
        ensure!(*version == VERSION, "it has version {version}, and this release reads {VERSION}; use a newer release");
        Ok((reader, serde_json::from_value(head).context("its first line is damaged; use another copy")?))
    }

    pub fn record(&mut self) -> anyhow::Result<Record> {
        let mut record = json::parse(self.line()?).ok().with_context(|| self.damaged())?;
        // Kafka's clients may store -1 for "none", which ours writes by leaving it out.
        record.timestamp = record.timestamp.filter(|&timestamp| timestamp >= 0);
        Ok(record)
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
        let groups = vec![Group { name: "g".into(), kind: "native".into(), positions: vec![(1, 8)] }];
        let manifest =
            Manifest { topic: "t".into(), replicas: 1, settings: BTreeMap::new(), ranges: vec![0..0, 7..9], groups };
        let mut bytes = Vec::new();
        let mut writer = Writer::begin(&mut bytes, &manifest).unwrap();
        writer.line(b"{\"value\":\"a\"}\n").and_then(|()| writer.line(b"{\"value\":\"b\"}\n")).unwrap();
        writer.finish().unwrap();
        bytes
    }

    fn read(bytes: &[u8]) -> anyhow::Result<Vec<(u32, Record)>> {
        let (mut reader, manifest) = Reader::begin(bytes)?;
        let records = manifest.places().map(|range| Ok((range, reader.record()?))).collect::<anyhow::Result<_>>()?;
        reader.finish().map(|()| records)
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        assert_eq!(read(&written()).unwrap(), [(1, Record::new("a")), (1, Record::new("b"))]);
        for bit in 0..written().len() * 8 {
            let mut bytes = written();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&bytes).is_err() && read(&written()[..bit / 8]).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn a_newer_file_is_not_taken_for_a_damaged_one() {
        let error = read(b"{\"format\":\"rangelog-topic\",\"version\":2}\n").unwrap_err();
        assert!(error.to_string().contains("use a newer release"), "{error}");
    }
}
