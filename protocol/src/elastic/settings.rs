//! The topic settings that matter only to an elastic topic.

use std::time::Duration;

use super::{KeySpan, Partitions};
use crate::{
    ErrorKind, Result,
    units::{format_duration, format_size, positive_age, size_within},
};

/// When an elastic topic's ranges split and merge by themselves, and how Kafka's clients see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Elasticity {
    /// `split.bytes_per_second`: a range that takes more is hot. With `None`, nothing splits or merges by itself.
    pub hot_bytes_per_second: Option<u64>,
    /// `split.after.ms`: how long a range must stay hot.
    pub split_after: Duration,
    /// `merge.after.ms`: how long two halves must stay cold.
    pub merge_after: Duration,
    /// `split.min_ranges`: no merge leaves fewer by itself.
    pub min_ranges: u32,
    /// `split.max_ranges`: no split makes more by itself.
    pub max_ranges: u32,
    /// `split.within_partitions`: an operator may make ranges narrower than a partition, which Kafka's clients cannot read.
    pub splits_within_partitions: bool,
    /// `kafka.partitions`, which never changes.
    pub partitions: Partitions,
}

impl Default for Elasticity {
    fn default() -> Self {
        Self {
            hot_bytes_per_second: Some(16 << 20),
            split_after: Duration::from_secs(3),
            merge_after: Duration::from_secs(30),
            min_ranges: 1,
            max_ranges: 64,
            splits_within_partitions: false,
            partitions: Partitions::new(64).expect("it is a power of two"),
        }
    }
}

impl Elasticity {
    /// The name of the setting that never changes.
    pub const PARTITIONS: &str = "kafka.partitions";
    /// The name of the setting that allows ranges which Kafka's clients cannot read.
    pub const WITHIN_PARTITIONS: &str = "split.within_partitions";

    /// Every setting with its value, as a topic's overrides spell them.
    pub fn entries(&self) -> [(&'static str, String); 7] {
        [
            (Self::PARTITIONS, self.partitions.count().to_string()),
            ("merge.after.ms", format_duration(self.merge_after)),
            ("split.after.ms", format_duration(self.split_after)),
            ("split.bytes_per_second", self.hot_bytes_per_second.map_or_else(|| "-1".to_owned(), format_size)),
            ("split.max_ranges", self.max_ranges.to_string()),
            ("split.min_ranges", self.min_ranges.to_string()),
            (Self::WITHIN_PARTITIONS, self.splits_within_partitions.to_string()),
        ]
    }

    /// Refuses a range with this span, if Kafka's clients could not read it and the topic has not asked for that.
    pub fn check_width(&self, span: KeySpan) -> Result<()> {
        if self.splits_within_partitions || self.partitions.are_whole_in(span) {
            return Ok(());
        }
        Err(ErrorKind::Conflict.error(format!(
            "that would make a range narrower than one of the topic's {} partitions, and Kafka's clients could not read \
             it; if none will, set {}=true",
            self.partitions.count(),
            Self::WITHIN_PARTITIONS
        )))
    }

    /// Says whether `key` is one of these settings.
    pub(crate) fn set(&mut self, key: &str, value: &str) -> Result<bool> {
        let invalid = |wanted: &str| ErrorKind::InvalidArgument.error(format!("{value:?} is not {wanted}"));
        let count =
            || value.parse().ok().filter(|&n| n > 0).ok_or_else(|| invalid("a number of ranges; use 1 or more"));
        match key {
            "split.bytes_per_second" => {
                self.hot_bytes_per_second = (value != "-1").then(|| size_within(value, 1, 1 << 40)).transpose()?;
            }
            "split.after.ms" => self.split_after = positive_age(value)?,
            "merge.after.ms" => self.merge_after = positive_age(value)?,
            "split.min_ranges" => self.min_ranges = count()?,
            "split.max_ranges" => self.max_ranges = count()?,
            Self::WITHIN_PARTITIONS => {
                self.splits_within_partitions = value.to_lowercase().parse().map_err(|_| invalid("true or false"))?;
            }
            Self::PARTITIONS => {
                let wrong = || invalid(&format!("a power of two from 1 to {}", Partitions::MAX));
                self.partitions = value.parse().ok().and_then(Partitions::new).ok_or_else(wrong)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
