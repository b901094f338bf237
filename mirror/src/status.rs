//! Says how far behind a mirror is. The source is asked each time, so a lag of 0 is never an old one.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use rangelog_cluster::{Metadata, Mirror};
use rangelog_peer::messages::control::{MirrorPhase, MirrorProblemsRequest};
use rangelog_protocol::{
    Offset, Result,
    api::{MirrorState, MirrorStatus, MirrorTopic},
};
use tokio::time::timeout;

use crate::{
    Mirrors, conflict,
    positions::Ends,
    source::{Edge, Source, Survey},
    topics::{RECREATED, is_recreated, survey, topics_of},
};

/// A status is wanted most when the source is gone.
const PATIENCE: Duration = Duration::from_secs(6);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const PROBLEMS_SHOWN: usize = 8;

impl Mirrors {
    /// A mirror's state, its lag, and what is in its way.
    pub async fn status(&self, name: &str) -> Result<MirrorStatus> {
        let metadata = self.cluster.refresh().await?;
        let mirror = metadata.mirror(name)?;
        let mut topics = Vec::from_iter(topics_of(&metadata, mirror).map(|(topic, original)| MirrorTopic {
            name: topic.name.clone(),
            partitions: topic.ranges.made(),
            lag: (mirror.phase == MirrorPhase::Promoted && !mirror.is_unchecked).then_some(0),
            error: original.failure.clone(),
        }));
        let mut problems = BTreeSet::new();
        let mut is_known = true;
        if mirror.phase != MirrorPhase::Promoted {
            let measuring = async {
                let mut source = Source::new(&self.runtime, &mirror.source).await?;
                let survey = survey(&mut source, &metadata, mirror).await?;
                Ok(measure(&mut source, &survey, &metadata, mirror, &self.ends(&metadata, mirror).await).await)
            };
            let late = |_| Err(conflict("the source, or a range here, has not answered in time"));
            let (measured, noted) = tokio::join!(biased; timeout(PATIENCE, measuring), self.problems(&metadata, name));
            problems = noted;
            match measured.unwrap_or_else(late) {
                Ok(measured) => topics = measured,
                Err(error) => {
                    is_known = false;
                    problems.insert(error.to_string());
                }
            }
        }
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        let state = match mirror.phase {
            MirrorPhase::Running if mirror.topics.values().any(|topic| topic.failure.is_some()) => MirrorState::Failed,
            MirrorPhase::Running => MirrorState::Running,
            MirrorPhase::Stopped => MirrorState::Stopped,
            MirrorPhase::Promoted => MirrorState::Promoted,
        };
        Ok(MirrorStatus {
            name: name.to_owned(),
            state: state.into(),
            addresses: mirror.source.addresses.clone(),
            lag: total_lag(&topics).filter(|_| is_known),
            topics,
            problems: problems.into_iter().take(PROBLEMS_SHOWN).collect(),
        })
    }

    async fn problems(&self, metadata: &Metadata, name: &str) -> BTreeSet<String> {
        let request = MirrorProblemsRequest { name: name.to_owned() };
        let asked = metadata.members().filter(|member| !self.cluster.is_silent(member.id));
        let calls = Vec::from_iter(asked.map(|member| self.peers.call(member.id, &request, CALL_TIMEOUT)));
        join_all(calls).await.into_iter().flatten().flat_map(|reply| reply.problems).collect()
    }
}

pub(crate) fn total_lag(topics: &[MirrorTopic]) -> Option<u64> {
    topics.iter().try_fold(0_u64, |sum, topic| Some(sum.saturating_add(topic.lag?)))
}

/// Every topic that the mirror has or is to have. `ends` were taken before, so a lag is never too low.
pub(crate) async fn measure(
    source: &mut Source,
    survey: &Survey,
    metadata: &Metadata,
    mirror: &Mirror,
    ends: &Ends,
) -> Vec<MirrorTopic> {
    let partitions = Vec::from_iter(survey.topics.values().flatten().flat_map(|topic| &topic.partitions));
    let mut stable = source.offsets(&partitions, Edge::Stable).await.into_iter();
    let describe = |name: &String| {
        let found = survey.topic(name);
        let stable = Vec::from_iter(stable.by_ref().take(found.as_ref().map_or(0, |topic| topic.partitions.len())));
        let original = metadata.topic(name).and_then(|topic| mirror.topics.get(&topic.id));
        let lag = match (original, found) {
            (Some(original), _) if let Some(failure) = &original.failure => Err(conflict(failure)),
            (_, Err(error)) => Err(error),
            (Some(original), Ok(found)) if is_recreated(original, found) => Err(conflict(RECREATED)),
            (Some(_), Ok(_)) => lag(stable, &ends[name]),
            (None, Ok(_)) => Err(conflict("it has not been made here yet")),
        };
        MirrorTopic {
            name: name.clone(),
            partitions: ends.get(name).map_or(0, |ends| ends.len() as u32),
            error: lag.as_ref().err().map(ToString::to_string),
            lag: lag.ok(),
        }
    };
    BTreeSet::from_iter(survey.topics.keys().chain(ends.keys())).into_iter().map(describe).collect()
}

/// A partition that has no range yet lacks everything.
fn lag(stable: Vec<Result<Offset>>, ends: &[Result<Offset>]) -> Result<u64> {
    stable.into_iter().enumerate().try_fold(0_u64, |sum, (number, stable)| {
        let end = ends.get(number).cloned().unwrap_or(Ok(Offset(0)))?;
        let behind = stable?
            .0
            .checked_sub(end.0)
            .ok_or_else(|| conflict(format!("partition {number} ends sooner at the source")))?;
        Ok(sum.saturating_add(behind))
    })
}
