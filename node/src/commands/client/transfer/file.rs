//! The file of an exported topic. Each line is JSON:
//!
//! ```text
//! the manifest, which begins {"format":"rangelog-topic","version":2
//! records, as `consume --format json` writes them but without a cursor
//! the manifest again, if the export went on past the ends in the first
//! {"checksum":N}
//! ```
//!
//! A range's records are in order, and follow all those of its ancestors. Their offsets may have gaps.
//!
//! In an elastic topic, the line `{"partition":P,"offset":O}` says where the next record is in its partition. Those
//! after it in its range are as far from it there as they are in the range. A range that is narrower than a partition
//! has no such lines.
//!
//! The checksum chains through every line before it, so a file that is cut short or changed is always refused.

use std::io::{self, BufRead, Read, Write};

use anyhow::{Context, bail, ensure};
use rangelog_client::{PartitionOffset, SavedRecord};
use rangelog_protocol::{checksum, lines, topic::MAX_BATCH_BYTES};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::manifest::{FirstManifest, Manifest};
use crate::commands::client::lines::record;

const FORMAT: &str = "rangelog-topic";
const VERSION: u64 = 2;
const MANIFEST_BEGINNING: &[u8] = br#"{"format":"#;
const LABEL_BEGINNING: &[u8] = br#"{"partition":"#;
const CHECKSUM_BEGINNING: &[u8] = br#"{"checksum":"#;
/// JSON may spell one byte as six.
pub(super) const MAX_LINE_BYTES: u64 = 6 * MAX_BATCH_BYTES as u64 + 4096;

#[derive(Serialize)]
struct Head<'a> {
    format: &'a str,
    version: u64,
    #[serde(flatten)]
    manifest: &'a Manifest,
}

/// A record's partition in an elastic topic, and its offset there.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Label {
    partition: u32,
    offset: u64,
}

/// The record that the last label was for.
#[derive(Clone, Copy)]
struct Labelled {
    range: u32,
    offset: u64,
    in_partition: PartitionOffset,
}

impl Labelled {
    /// What the label says of a later record.
    fn locate(self, range: u32, offset: u64) -> Option<PartitionOffset> {
        let distance = offset.checked_sub(self.offset).filter(|_| range == self.range)?;
        Some(PartitionOffset { offset: self.in_partition.offset.checked_add(distance)?, ..self.in_partition })
    }
}

fn chain(sum: u32, line: &[u8]) -> u32 {
    checksum([sum, checksum(line)].map(u32::to_le_bytes).as_flattened())
}

pub(super) struct Writer<W> {
    out: W,
    sum: u32,
    labelled: Option<Labelled>,
}

impl<W: Write> Writer<W> {
    pub fn begin(out: W, manifest: &Manifest) -> io::Result<Self> {
        let mut writer = Self { out, sum: 0, labelled: None };
        writer.manifest(manifest).map(|()| writer)
    }

    /// Writes a manifest, which takes the place of any earlier one.
    pub fn manifest(&mut self, manifest: &Manifest) -> io::Result<()> {
        self.json(&Head { format: FORMAT, version: VERSION, manifest })
    }

    /// Says where the next record, which has this range and offset, is in its partition.
    pub fn label(&mut self, range: u32, offset: u64, in_partition: PartitionOffset) -> io::Result<()> {
        if self.labelled.and_then(|labelled| labelled.locate(range, offset)) == Some(in_partition) {
            return Ok(());
        }
        self.labelled = Some(Labelled { range, offset, in_partition });
        self.json(&Label { partition: in_partition.partition, offset: in_partition.offset })
    }

    /// `line` includes its newline.
    pub fn line(&mut self, line: &[u8]) -> io::Result<()> {
        self.sum = chain(self.sum, line);
        self.out.write_all(line)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.json(&json!({ "checksum": self.sum }))?;
        self.out.flush()
    }

    fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.line((serde_json::to_string(value)? + "\n").as_bytes())
    }
}

pub(super) struct Reader<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    sum: u32,
    labelled: Option<Labelled>,
    /// The last one so far.
    pub manifest: Manifest,
}

impl<R: BufRead> Reader<R> {
    pub fn begin(input: R) -> anyhow::Result<Self> {
        let mut reader =
            Self { input, line: Vec::new(), number: 0, sum: 0, labelled: None, manifest: Manifest::default() };
        reader.line()?;
        reader.manifest = reader.parse_manifest()?;
        Ok(reader)
    }

    /// The next record, and its range. `None` says that the file has ended, and was whole.
    pub fn next(&mut self) -> anyhow::Result<Option<(u32, SavedRecord)>> {
        let mut label = None;
        loop {
            let sum = self.sum;
            self.line()?;
            if self.line.starts_with(LABEL_BEGINNING) {
                label = Some(serde_json::from_slice(&self.line).ok().with_context(|| self.damaged())?);
            } else if self.line.starts_with(MANIFEST_BEGINNING) {
                self.manifest = self.parse_manifest()?;
            } else if self.line.starts_with(CHECKSUM_BEGINNING) {
                let is_whole =
                    serde_json::from_slice::<Value>(&self.line).is_ok_and(|it| it == json!({ "checksum": sum }));
                ensure!(is_whole && self.input.fill_buf()?.is_empty(), "it fails its checksum; use another copy");
                return Ok(None);
            } else {
                return self.parse_record(label).with_context(|| self.damaged()).map(Some);
            }
        }
    }

    fn parse_manifest(&self) -> anyhow::Result<Manifest> {
        let mut head: Map<String, Value> = serde_json::from_slice(&self.line).unwrap_or_default();
        let [format, version] = ["format", "version"].map(|key| head.remove(key).unwrap_or_default());
        ensure!(format == FORMAT || self.number == 1, self.damaged());
        ensure!(format == FORMAT, "`topic export` did not write it; for plain records, use `rangelog produce`");
        let manifest = match version.as_u64() {
            Some(1) => serde_json::from_value::<FirstManifest>(head.into()).map(Manifest::from),
            Some(VERSION) => serde_json::from_value(head.into()),
            _ => bail!("it has version {version}, and this release reads up to {VERSION}; use a newer release"),
        };
        manifest.with_context(|| self.damaged())
    }

    fn parse_record(&mut self, label: Option<Label>) -> Option<(u32, SavedRecord)> {
        let line = lines::parse(&self.line).ok()?;
        let (range, offset) = line.place?;
        if let Some(label) = label {
            let in_partition = PartitionOffset { partition: label.partition, offset: label.offset };
            self.labelled = Some(Labelled { range, offset, in_partition });
        }
        let in_partition = self.labelled.and_then(|labelled| labelled.locate(range, offset));
        Some((range, SavedRecord { offset, in_partition, record: record(line) }))
    }

    fn line(&mut self) -> anyhow::Result<()> {
        self.line.clear();
        self.number += 1;
        (&mut self.input).take(MAX_LINE_BYTES).read_until(b'\n', &mut self.line)?;
        ensure!(self.line.ends_with(b"\n"), self.damaged());
        self.sum = chain(self.sum, &self.line);
        Ok(())
    }

    fn damaged(&self) -> String {
        format!("it is damaged or cut short at line {}; use another copy", self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The range, the offset, and the offset in partition 3.
    const PLACES: [(u32, u64, Option<u64>); 5] =
        [(0, 7, Some(2)), (0, 10, Some(5)), (0, 11, Some(9)), (1, 12, None), (0, 13, Some(11))];

    fn manifest(end: u64) -> Manifest {
        let first = json!({
            "topic": "t", "replicas": 1, "settings": {},
            "ranges": [{"start": 7, "end": end}, {"start": 0, "end": 13}],
            "groups": [{"name": "g", "kind": "native", "positions": [[1, 8]]}],
        });
        serde_json::from_value::<FirstManifest>(first).unwrap().into()
    }

    fn written() -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut writer = Writer::begin(&mut bytes, &manifest(12)).unwrap();
        for (range, offset, in_partition) in PLACES {
            if let Some(in_partition) = in_partition {
                writer.label(range, offset, PartitionOffset { partition: 3, offset: in_partition }).unwrap();
            }
            writer.json(&json!({ "range": range, "offset": offset, "value": null })).unwrap();
        }
        writer.manifest(&manifest(14)).and_then(|()| writer.finish()).unwrap();
        bytes
    }

    fn read(bytes: &[u8]) -> anyhow::Result<(Vec<(u32, SavedRecord)>, Manifest)> {
        let mut reader = Reader::begin(bytes)?;
        let records = std::iter::from_fn(|| reader.next().transpose()).collect::<anyhow::Result<_>>()?;
        Ok((records, reader.manifest))
    }

    #[test]
    fn the_manifest_is_spelt_as_its_version_says() {
        let expected = concat!(
            r#"{"format":"rangelog-topic","version":2,"topic":"t","replicas":1,"settings":{},"ranges":["#,
            r#"{"number":0,"start":7,"end":12},{"number":1,"start":0,"end":13}],"#,
            r#""groups":[{"name":"g","kind":"native","positions":[{"place":{"range":1},"offset":8}]}]}"#,
        );
        assert_eq!(String::from_utf8(written()).unwrap().lines().next(), Some(expected));
    }

    #[test]
    fn a_label_holds_across_gaps_but_only_in_its_range_and_the_last_manifest_counts() {
        let (records, last) = read(&written()).unwrap();
        let place = |(range, it): &(u32, SavedRecord)| (*range, it.offset, it.in_partition.map(|it| it.offset));
        assert_eq!(Vec::from_iter(records.iter().map(place)), PLACES);
        assert_eq!(last, manifest(14));
        assert_eq!(written().split(|&byte| byte == b'\n').filter(|it| it.starts_with(LABEL_BEGINNING)).count(), 2);
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_refused() {
        let sound = written();
        for bit in 0..sound.len() * 8 {
            let mut bytes = sound.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&bytes).is_err() && read(&sound[..bit / 8]).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn a_newer_file_is_not_taken_for_a_damaged_one() {
        let error = read(b"{\"format\":\"rangelog-topic\",\"version\":3}\n").unwrap_err();
        assert!(error.to_string().contains("use a newer release"), "{error}");
    }
}
