//! An operator's changes that a range's next seal carries out: asking for one, and waiting until it has been.

use std::{sync::Arc, time::Duration};

use rangelog_peer::messages::control::{Fate, Reshape, command::Kind, range_command::Change};
use rangelog_protocol::{ErrorKind, FormatLevel, Offset, Result, TopicId, topic::MAX_START};
use tokio::time::timeout;

use super::Cluster;
use crate::{Metadata, metadata::topic_deleted};

/// How long the seal is waited for. It outlasts a failover of the range.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// What a split or a merge did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Succession {
    /// The ranges that it sealed.
    pub parents: Vec<u32>,
    /// Those that it opened.
    pub children: Vec<u32>,
}

impl Cluster {
    /// Splits a range of an elastic topic in two.
    pub async fn split(&self, topic: &str, range: u32) -> Result<Succession> {
        self.reshape(topic, range, Fate::SplitByHand).await
    }

    /// Merges a range of an elastic topic with its other half.
    pub async fn merge(&self, topic: &str, range: u32) -> Result<Succession> {
        self.reshape(topic, range, Fate::Merge).await
    }

    /// Makes a range go on at `end`, unless it is there already. The offsets before it are left without records.
    pub async fn advance_end(&self, name: &str, number: u32, end: Offset) -> Result<()> {
        if end.0 > MAX_START {
            return Err(ErrorKind::InvalidArgument.error("a range's end must be below 2^62"));
        }
        let mut changes = self.subscribe();
        let fresh = self.refresh().await?;
        fresh.require_level(FormatLevel::TWO, "leaving a gap in a range's offsets")?;
        self.check_writable(fresh.existing(name)?).await?;
        // The command names a segment, so it is proposed again if that segment is sealed first.
        let advanced = async {
            loop {
                let metadata = changes.borrow_and_update().clone();
                let range = metadata.range_of(metadata.existing(name)?, number);
                let sealed = || ErrorKind::UnknownRange.error(format!("topic {name} has no active range {number}"));
                let (range, active) =
                    range.and_then(|range| Some((range, range.active.as_ref()?))).ok_or_else(sealed)?;
                if active.segment.base >= end {
                    return Ok(());
                }
                if active.next_base < end {
                    let command = range.command(active.segment.id, Change::AdvanceEnd(end.0));
                    self.propose_once(command.kind.expect("it was just made")).await?;
                }
                _ = changes.changed().await;
            }
        };
        timeout(PATIENCE, advanced).await.unwrap_or_else(|_| Err(slow()))
    }

    async fn reshape(&self, name: &str, range: u32, fate: Fate) -> Result<Succession> {
        let topic = self.refresh().await?.existing(name)?.clone();
        let parent = topic.lineage.as_ref().and_then(|lineage| lineage.get(range)).filter(|kin| kin.end.is_none());
        if let Some([half, _]) = parent.filter(|_| fate == Fate::SplitByHand).and_then(|kin| kin.span.halves()) {
            topic.settings.elasticity.check_width(half).map_err(|error| error.in_range(name, range))?;
        }
        self.propose_once(Kind::Reshape(Reshape { topic: topic.id.0, range, fate: fate.into() })).await?;
        let mut changes = self.subscribe();
        let mut found = None;
        let is_settled = |metadata: &Arc<Metadata>| {
            found = outcome(metadata, topic.id, range);
            found.is_some()
        };
        _ = timeout(PATIENCE, changes.wait_for(is_settled)).await;
        found.unwrap_or_else(|| Err(slow())).map_err(|error| error.in_range(name, range))
    }
}

pub(super) fn slow() -> rangelog_protocol::Error {
    ErrorKind::OutcomeUnknown.error("it cannot be sealed yet; `rangelog topic describe` shows when it is")
}

/// `None` while the range waits for its seal.
fn outcome(metadata: &Metadata, topic: TopicId, number: u32) -> Option<Result<Succession>> {
    let Some((topic, lineage)) = metadata.topic_by_id(topic).and_then(|it| Some((it, it.lineage.as_ref()?))) else {
        return Some(Err(topic_deleted()));
    };
    if let Some(active) = metadata.range_of(topic, number).and_then(|range| range.active.as_ref()) {
        let why = "the merge was called off, because one half could not be sealed in time; try again";
        return (active.fate == Fate::Roll).then(|| Err(ErrorKind::Unavailable.error(why)));
    }
    let children = Vec::from_iter(lineage.iter().filter(|(_, kin)| kin.parents.iter().any(|it| it.number == number)));
    let parents = children.first().into_iter().flat_map(|(_, kin)| &kin.parents).map(|parent| parent.number).collect();
    Some(Ok(Succession { parents, children: children.into_iter().map(|(child, _)| child).collect() }))
}
