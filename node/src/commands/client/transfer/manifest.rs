//! What an exported file says of its topic, apart from the records. These types are a stored format.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use anyhow::{anyhow, ensure};
use rangelog_client::{GroupPosition, Place, RangeDescription};
use rangelog_protocol::elastic::{KeySpan, Partitions};
use serde::{Deserialize, Serialize};

use crate::commands::text::counted;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    pub topic: String,
    pub replicas: u32,
    pub settings: BTreeMap<String, String>,
    /// By number, and so each after its parents.
    pub ranges: Vec<SavedRange>,
    /// An elastic topic's partitions, by number.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub partitions: Vec<Range<u64>>,
    pub groups: Vec<Group>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SavedRange {
    pub number: u32,
    pub start: u64,
    pub end: u64,
    /// Present if the topic is elastic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lineage: Option<SavedLineage>,
    /// Present if compaction had removed tombstones: the offset after the last.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purged_to: Option<u64>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SavedLineage {
    pub span: [u32; 2],
    /// Parents that retention has removed are listed here, but have no range in the file.
    pub parents: Vec<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Group {
    pub name: String,
    /// As `group list` shows it.
    pub kind: String,
    pub positions: Vec<SavedPosition>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub settings: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SavedPosition {
    pub place: SavedPlace,
    pub offset: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leader_epoch: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum SavedPlace {
    Range(u32),
    /// A partition that Kafka's clients see in an elastic topic.
    Partition(u32),
}

impl Manifest {
    /// What a file with this many records holds, for a person.
    pub fn contents(&self, records: u64) -> String {
        let groups = counted(self.groups.len() as u64, "group");
        format!("{} and the positions of {groups}", counted(records, "record"))
    }

    pub fn range(&self, number: u32) -> Option<&SavedRange> {
        self.ranges.binary_search_by_key(&number, |range| range.number).ok().map(|at| &self.ranges[at])
    }

    /// Takes in the ends and the new ranges of a later look at the topic.
    pub fn extend(&mut self, later: Vec<SavedRange>) -> anyhow::Result<()> {
        let numbers = Vec::from_iter(later.iter().map(|range| range.number));
        for range in later {
            match self.ranges.binary_search_by_key(&range.number, |known| known.number) {
                Ok(at) => {
                    let known = &mut self.ranges[at];
                    known.end = known.end.max(range.end);
                    known.purged_to = known.purged_to.max(range.purged_to);
                }
                Err(at) => {
                    let mut parents = range.lineage.iter().flat_map(|lineage| &lineage.parents);
                    let is_whole = range.start == 0 && parents.all(|parent| numbers.binary_search(parent).is_ok());
                    ensure!(is_whole, "records were deleted before they could be exported; try again");
                    self.ranges.insert(at, range);
                }
            }
        }
        Ok(())
    }

    /// Moves back the positions that lie past the file's ends. Those of Kafka's clients may, if they read uncommitted
    /// records, and in the copy they would skip new ones.
    pub fn clamp_positions(&mut self) {
        let mut groups = std::mem::take(&mut self.groups);
        for position in groups.iter_mut().flat_map(|group| &mut group.positions) {
            let end = match position.place {
                SavedPlace::Range(number) => self.range(number).map(|range| range.end),
                SavedPlace::Partition(number) => self.partitions.get(number as usize).map(|offsets| offsets.end),
            };
            position.offset = end.map_or(position.offset, |end| position.offset.min(end as i64));
        }
        self.groups = groups;
    }

    pub fn is_elastic(&self) -> bool {
        self.ranges.iter().any(|range| range.lineage.is_some())
    }

    /// Whether the file says where a range's records are in their partitions, as it does if the range holds whole ones.
    pub fn is_labelled(&self, range: &SavedRange) -> bool {
        let partitions = Partitions::new(self.partitions.len() as u32);
        partitions.zip(range.lineage.as_ref()).is_some_and(|(partitions, it)| partitions.are_whole_in(it.span()))
    }
}

impl SavedRange {
    /// A topic's ranges, as far as a reader of committed records can go. It does not get to the children of a range
    /// that an open transaction holds back, whose records would follow a hole in their keys' history.
    pub fn all_of(ranges: &[RangeDescription]) -> anyhow::Result<Vec<Self>> {
        let mut held = BTreeSet::new();
        let saved = |range: &RangeDescription| {
            let saved = Self::of(range)?;
            let is_out_of_reach = saved.lineage.iter().flat_map(|it| &it.parents).any(|parent| held.contains(parent));
            if is_out_of_reach || range.stable < range.end {
                held.insert(range.range);
            }
            Ok(if is_out_of_reach { Self { end: saved.start, ..saved } } else { saved })
        };
        ranges.iter().map(saved).collect()
    }

    /// A range up to its stable offset. Fails if that is not known.
    pub fn of(range: &RangeDescription) -> anyhow::Result<Self> {
        let end = range.stable.ok_or_else(|| anyhow!(range.error.clone().unwrap_or_default()))?;
        let lineage = range.lineage.as_ref().map(|it| SavedLineage { span: it.span, parents: it.parents.clone() });
        let purged_to = range.cleaning.as_ref().map(|cleaning| cleaning.purged_to).filter(|&end| end > 0);
        Ok(Self { number: range.range, start: range.start, end, lineage, purged_to })
    }
}

impl SavedLineage {
    pub fn span(&self) -> KeySpan {
        KeySpan::between(self.span[0], self.span[1])
    }
}

impl From<GroupPosition> for SavedPosition {
    fn from(GroupPosition { place, offset, metadata, leader_epoch, .. }: GroupPosition) -> Self {
        let place = match place {
            Place::Range(number) => SavedPlace::Range(number),
            Place::Partition(number) => SavedPlace::Partition(number),
        };
        Self { place, offset, metadata, leader_epoch }
    }
}

/// The manifest of release 0.1, which knew only partitioned topics without gaps, and positions without metadata.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FirstManifest {
    topic: String,
    replicas: u32,
    settings: BTreeMap<String, String>,
    ranges: Vec<Range<u64>>,
    groups: Vec<FirstGroup>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FirstGroup {
    name: String,
    kind: String,
    positions: Vec<(u32, i64)>,
}

impl From<FirstManifest> for Manifest {
    fn from(FirstManifest { topic, replicas, settings, ranges, groups }: FirstManifest) -> Self {
        let range = |(number, offsets): (u32, Range<u64>)| SavedRange {
            purged_to: None,
            number,
            start: offsets.start,
            end: offsets.end,
            lineage: None,
        };
        let position = |(range, offset)| SavedPosition {
            place: SavedPlace::Range(range),
            offset,
            metadata: None,
            leader_epoch: None,
        };
        let group = |FirstGroup { name, kind, positions }| Group {
            name,
            kind,
            positions: positions.into_iter().map(position).collect(),
            settings: BTreeMap::new(),
        };
        let ranges = (0..).zip(ranges).map(range).collect();
        let groups = groups.into_iter().map(group).collect();
        Self { topic, replicas, settings, ranges, partitions: Vec::new(), groups }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(number: u32, offsets: Range<u64>, parents: &[u32]) -> SavedRange {
        let lineage = Some(SavedLineage { span: [0, u32::MAX], parents: parents.to_vec() });
        SavedRange { number, start: offsets.start, end: offsets.end, lineage, purged_to: None }
    }

    fn extended(later: Vec<SavedRange>) -> Option<Vec<SavedRange>> {
        let mut manifest = Manifest { ranges: vec![range(0, 2..5, &[])], ..Manifest::default() };
        manifest.extend(later).ok().map(|()| manifest.ranges)
    }

    #[test]
    fn a_later_look_moves_ends_and_adds_children_but_leaves_the_start_of_what_was_copied() {
        let expected = vec![range(0, 2..9, &[]), range(1, 0..3, &[0])];
        assert_eq!(extended(vec![range(0, 4..9, &[]), range(1, 0..3, &[0])]), Some(expected));
    }

    #[test]
    fn a_later_look_is_refused_if_retention_has_left_a_hole_before_a_new_range() {
        assert_eq!(extended(vec![range(1, 0..3, &[0])]), None);
        assert_eq!(extended(vec![range(0, 5..5, &[]), range(1, 2..3, &[0])]), None);
    }
}
