//! Acknowledgements that were refused or never answered, in ranges that the member no longer holds.
//!
//! Their records may be committed all the same. The answer may have been lost with its stream, after the acknowledgement
//! had finished a sealed range; or the records came again, and were acknowledged then. The group's positions tell.

use std::collections::BTreeMap;

use rangelog_protocol::{Error, ErrorKind, Result};

use crate::Client;

/// Doubts about further ranges are not looked into, and count as failures.
const MAX_RANGES: usize = 65_536;

#[derive(Clone, Default)]
pub(super) struct Doubts {
    by_range: BTreeMap<u32, Doubt>,
    /// A failure that no position can make up for.
    failure: Option<Error>,
}

#[derive(Clone)]
struct Doubt {
    /// The position that would cover every acknowledgement in question.
    offset: u64,
    error: Error,
}

impl Doubts {
    /// Notes that the records of `range` below `offset` were acknowledged, and may not be committed.
    pub fn add(&mut self, range: u32, offset: u64, error: Error) {
        let is_full = self.by_range.len() >= MAX_RANGES;
        match self.by_range.get_mut(&range) {
            Some(doubt) => {
                doubt.offset = doubt.offset.max(offset);
                if error.kind() == ErrorKind::RangeLost {
                    doubt.error = error;
                }
            }
            None if is_full => self.fail(error),
            None => _ = self.by_range.insert(range, Doubt { offset, error }),
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    pub fn extend(&mut self, other: Self) {
        other.by_range.into_iter().for_each(|(range, doubt)| self.add(range, doubt.offset, doubt.error));
        other.failure.into_iter().for_each(|error| self.fail(error));
    }

    pub fn is_empty(&self) -> bool {
        self.by_range.is_empty() && self.failure.is_none()
    }

    /// Fails if an acknowledgement is known to have been refused, whatever has become of its records since.
    pub fn check_refusals(&self) -> Result<()> {
        let mut errors = self.by_range.values().map(|doubt| &doubt.error);
        errors.find(|error| error.kind() == ErrorKind::RangeLost).cloned().map_or(Ok(()), Err)
    }

    /// Fails unless the group confirms that none of the records will come again.
    pub async fn resolve(mut self, client: &Client, group: &str, topic: &str) -> Result<()> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        if let Err(error) = self.drop_settled(client, group, topic).await {
            tracing::debug!(%error, "cannot find out what became of some acknowledgements");
        }
        self.by_range.into_values().next().map_or(Ok(()), |doubt| Err(doubt.error))
    }

    async fn drop_settled(&mut self, client: &Client, group: &str, topic: &str) -> Result<()> {
        let ranges = client.describe_group(group).await?.ranges.into_iter().filter(|it| it.topic == topic);
        let positions = BTreeMap::from_iter(ranges.map(|it| (it.range, it.committed)));
        self.by_range.retain(|range, doubt| match positions.get(range) {
            Some(&position) => position < Some(doubt.offset),
            // Retention has removed the range if a later one is listed. Otherwise the node has yet to hear of it.
            None => positions.range(range..).next().is_none(),
        });
        Ok(())
    }
}
