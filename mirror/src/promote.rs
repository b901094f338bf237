//! Makes a mirror's topics writable (M3).
//!
//! Nothing here can keep a producer from the source. What can be seen is that the source's ends and positions stand
//! still, and that no group there is about to move on. A promotion waits a while for that, and is refused without it.

use std::{collections::BTreeMap, time::Duration};

use rangelog_peer::{RangeId, messages::control::MirrorPhase};
use rangelog_protocol::{Error, Offset, Result};
use rangelog_runtime::Sabotage;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Mirrors, conflict,
    positions::{Copied, Ends, Readers, readers},
    source::{Edge, Partition, Position, Source},
    topics::{survey, topics_of},
};

/// For how long the source must have taken no record.
const QUIET: Duration = Duration::from_secs(2);
/// It outlasts a failover here, and the copying of what was written just before.
const PATIENCE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// How long a promotion that accepts a loss tries for the groups' last positions.
const LAST_CALL: Duration = Duration::from_secs(5);
/// Where Kafka keeps its groups.
const GROUPS_TOPIC: &str = "__consumer_offsets";

/// What a look has found the mirror to have all of.
struct Reached {
    newest_range: RangeId,
    ends: Vec<Offset>,
    positions: BTreeMap<String, Vec<Position>>,
}

impl Reached {
    fn check_same(&self, later: &Self) -> Result<()> {
        if (self.newest_range, &self.ends) != (later.newest_range, &later.ends) {
            return Err(still_written());
        }
        // A consumer that assigns partitions to itself is no member, and shows only by its commits.
        let mut groups = self.positions.keys().chain(later.positions.keys());
        groups
            .find(|&group| self.positions.get(group) != later.positions.get(group))
            .map_or(Ok(()), |group| Err(still_read(group)))
    }
}

impl Mirrors {
    /// Promotes a mirror that has all of its source, or with `accept_loss` any. It may be repeated.
    pub async fn promote(&self, name: &str, accept_loss: bool) -> Result<()> {
        let metadata = self.cluster.refresh().await?;
        let mirror = metadata.mirror(name)?;
        if mirror.phase == MirrorPhase::Promoted {
            return Ok(());
        } else if mirror.topics.is_empty() {
            return Err(conflict(format!("mirror {name} has no topics; `rangelog mirror stop {name}` removes it")));
        }
        let source = Source::new(&self.runtime, &mirror.source).await;
        let checked = if accept_loss {
            _ = timeout(LAST_CALL, async { self.take_what_is_left(&mut source?, name).await }).await;
            None
        } else {
            let refused = |error: Error| match error.kind().is_transient() {
                true => error,
                false => error
                    .context(format_args!("mirror {name} was not promoted"))
                    .adding("--accept-loss goes ahead regardless"),
            };
            Some(self.await_end(&mut source?, name).await.map_err(refused)?)
        };
        self.cluster.promote_mirror(name, checked).await
    }

    /// Waits for two looks, some time apart, that find the mirror at the same ends of its source.
    async fn await_end(&self, source: &mut Source, name: &str) -> Result<RangeId> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let looks = async {
                let first = self.look(source, name).await?;
                sleep(QUIET).await;
                let second = self.look(source, name).await?;
                first.check_same(&second).map(|()| second.newest_range)
            };
            let outcome = looks.await;
            let is_hopeless = self.cluster.metadata().mirror(name)?.topics.values().any(|it| it.failure.is_some());
            if outcome.is_ok() || is_hopeless || Instant::now() >= deadline {
                return outcome;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// Checks that the mirror has every topic, partition and record of its source, and takes the positions.
    async fn look(&self, source: &mut Source, name: &str) -> Result<Reached> {
        let survey = self.follow_topics(source, name).await?;
        let metadata = self.cluster.metadata();
        let mirror = metadata.mirror(name)?;
        let ends = self.ends(&metadata, mirror).await;
        let mut partitions = Vec::new();
        for (topic, original) in topics_of(&metadata, mirror) {
            if let Some(failure) = &original.failure {
                return Err(conflict(format!("topic {}: {failure}", topic.name)));
            }
            partitions.extend(
                &survey
                    .topic(&topic.name)
                    .map_err(|error| error.adding("if it is to be left behind, delete it here"))?
                    .partitions,
            );
        }
        // The positions come first, so that none that is read can lie past the ends that are checked.
        check_coordinators(source).await?;
        let readers = readers(source, &survey, &metadata, mirror, true).await;
        let stable = source.all_offsets(&partitions, Edge::Stable).await?;
        let source_ends = source.all_offsets(&partitions, Edge::End).await?;
        if !self.runtime.sabotaged(Sabotage::PromoteBehind) {
            let checked = check_ends(&partitions, &stable, &source_ends, &ends);
            let is_stopped = mirror.phase == MirrorPhase::Stopped;
            checked.map_err(|error| {
                if is_stopped {
                    error.adding("it is stopped, so first run `rangelog mirror start` again")
                } else {
                    error
                }
            })?;
        }
        check_members(source, &readers, &ends).await?;
        let groups = readers.groups.iter().filter(|(_, positions)| !positions.is_empty());
        let positions = groups.map(|(group, positions)| {
            let mut positions = positions.clone();
            positions.sort_unstable();
            (group.name.clone(), positions)
        });
        let positions = positions.collect();
        if !self.runtime.sabotaged(Sabotage::PromoteWithOldPositions) {
            let mut copied = Copied::new();
            self.copy_positions(source, readers, &ends, &mut copied).await?;
            self.remove_deleted(source, &survey, mirror, &copied, &ends).await?;
        }
        Ok(Reached { newest_range: metadata.newest_range_of(mirror), ends: source_ends, positions })
    }

    async fn take_what_is_left(&self, source: &mut Source, name: &str) -> Result<()> {
        let metadata = self.cluster.metadata();
        let mirror = metadata.mirror(name)?;
        let survey = survey(source, &metadata, mirror).await?;
        let readers = readers(source, &survey, &metadata, mirror, false).await;
        self.copy_positions(source, readers, &self.ends(&metadata, mirror).await, &mut Copied::new()).await
    }
}

/// No broker lists the groups of a partition that has no leader, and none says that any are missing.
async fn check_coordinators(source: &mut Source) -> Result<()> {
    let survey = source.survey(Some(vec![GROUPS_TOPIC.to_owned()])).await?;
    let mut partitions = survey.topics.values().flatten().flat_map(|topic| &topic.partitions);
    if partitions.any(|partition| partition.leader.is_none()) {
        return Err(conflict("some of the source's groups have no coordinator"));
    }
    Ok(())
}

fn check_ends(partitions: &[&Partition], stable: &[Offset], source_ends: &[Offset], ends: &Ends) -> Result<()> {
    let mut behind = 0_u64;
    for ((&Partition { topic, number, .. }, stable), source_end) in partitions.iter().zip(stable).zip(source_ends) {
        let end = ends[&**topic].get(*number as usize).cloned().ok_or_else(still_written)??;
        if stable < source_end {
            return Err(conflict("the source has an open transaction; let it end").in_range(topic, *number));
        } else if *source_end < end {
            return Err(
                conflict(format!("the source ends at {source_end}, and the mirror at {end}")).in_range(topic, *number)
            );
        }
        behind = behind.saturating_add(source_end.0 - end.0);
    }
    match behind {
        0 => Ok(()),
        _ => Err(conflict(format!(
            "its lag is {behind}; stop the source's producers, and wait until `rangelog mirror status` shows 0"
        ))),
    }
}

/// What such a group reads at the source from now on, it would read here again.
async fn check_members(source: &mut Source, readers: &Readers, ends: &Ends) -> Result<()> {
    for (group, positions) in readers.groups.iter().filter(|(group, _)| group.has_members) {
        let assigned = source.assigned(group).await?;
        let uncommitted = assigned
            .iter()
            .flat_map(|(topic, numbers)| numbers.iter().map(move |&number| ((topic, number as usize), Offset(0))));
        let committed = positions.iter().map(|it| ((&it.topic, it.partition as usize), it.offset));
        let is_behind = |((topic, number), offset): ((&String, usize), Offset)| {
            ends.get(topic)
                .and_then(|ends| ends.get(number))
                .is_some_and(|end| end.as_ref().is_ok_and(|&end| offset < end))
        };
        let mut standing = BTreeMap::from_iter(uncommitted);
        standing.extend(committed);
        if standing.into_iter().any(is_behind) {
            return Err(still_read(&group.name));
        }
    }
    Ok(())
}

fn still_read(group: &str) -> Error {
    conflict(format!("group {group:?} is still reading at the source; stop its consumers"))
}

fn still_written() -> Error {
    conflict("the source is still being written; stop its producers")
}
