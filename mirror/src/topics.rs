//! Makes a mirror's topics as its source has them, and follows their partitions and settings.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use futures::{StreamExt, stream};
use rangelog_cluster::{Metadata, Mirror, MirrorTopic, NewTopic, Topic, TopicChange};
use rangelog_protocol::{Offset, Result};

use crate::{
    Mirrors, conflict,
    settings::{changes, translate},
    source::{Edge, Resource, Setting, Source, SourceTopic, Survey},
};

/// Changes that are proposed together share one Raft append.
const CHANGES_AT_ONCE: usize = 32;
const MAX_REPLICAS: u32 = 9;

/// What is to be done about one of the source's topics.
enum Step<'a> {
    Nothing,
    Adopt(NewTopic, MirrorTopic),
    Follow(&'a Topic, TopicChange, BTreeMap<String, String>),
    Fail(&'a Topic),
}

/// Why a topic cannot go on, if the source's topic of its name has another id.
pub(crate) const RECREATED: &str = "the source's topic has been deleted and created again";

/// Looks at all that a mirror copies or is to copy. Kafka's internal topics are left out.
pub(crate) async fn survey(source: &mut Source, metadata: &Metadata, mirror: &Mirror) -> Result<Survey> {
    let names =
        BTreeSet::from_iter(topics_of(metadata, mirror).map(|(topic, _)| &topic.name).chain(&mirror.wanted_topics));
    let names = (!mirror.wanted_topics.is_empty()).then(|| names.into_iter().cloned().collect());
    let mut survey = source.survey(names).await?;
    check_cluster(&survey, mirror)?;
    survey.topics.retain(|_, topic| !topic.as_ref().is_ok_and(|topic| topic.is_internal));
    Ok(survey)
}

pub(crate) fn check_cluster(survey: &Survey, mirror: &Mirror) -> Result<()> {
    if survey.cluster == mirror.source_cluster {
        return Ok(());
    }
    Err(conflict(format!(
        "the source is cluster {:?}, but its addresses now lead to {:?}",
        mirror.source_cluster, survey.cluster
    )))
}

pub(crate) fn topics_of<'a>(
    metadata: &'a Metadata,
    mirror: &'a Mirror,
) -> impl Iterator<Item = (&'a Arc<Topic>, &'a Arc<MirrorTopic>)> {
    mirror.topics.iter().filter_map(|(&id, original)| Some((metadata.topic_by_id(id)?, original)))
}

/// A topic is no less safe here than it was, as far as the nodes allow.
pub(crate) fn replicas_for(metadata: &Metadata, topic: &SourceTopic) -> u32 {
    let staying = metadata.members().filter(|member| !member.leaving).count() as u32;
    topic.replicas.min(staying).min(MAX_REPLICAS).max(metadata.default_replicas())
}

pub(crate) fn clash(name: &str) -> rangelog_protocol::Error {
    conflict(format!("topic {name} exists here already; delete it, or name the other topics with --topic"))
}

impl Mirrors {
    /// Does all that can be done, and then fails if anything could not.
    pub(crate) async fn follow_topics(&self, source: &mut Source, name: &str) -> Result<Survey> {
        let metadata = self.cluster.refresh().await?;
        let mirror = metadata.mirror(name)?;
        let survey = survey(source, &metadata, mirror).await?;
        let names = Vec::from_iter(survey.topics.keys().map(String::as_str));
        let settings = source.settings(None, Resource::Topic, &names).await?;
        let mut steps = Vec::new();
        for (name, settings) in names.into_iter().zip(settings) {
            let settings = settings.map_err(|error| error.context(format_args!("topic {name}")));
            steps.push(async { plan(source, &metadata, mirror, name, survey.topic(name)?, &settings?).await }.await);
        }
        let taken = Vec::from_iter(steps.into_iter().map(async |step| self.take(name, step?).await));
        let outcomes: Vec<_> = stream::iter(taken).buffered(CHANGES_AT_ONCE).collect().await;
        outcomes.into_iter().collect::<Result<()>>().map(|()| survey)
    }

    async fn take(&self, mirror: &str, step: Step<'_>) -> Result<()> {
        match step {
            Step::Nothing => Ok(()),
            Step::Fail(topic) => self.fail(mirror, topic, RECREATED.to_owned()).await,
            Step::Adopt(spec, original) => {
                let original = MirrorTopic { made_ms: self.runtime.now_ms(), ..original };
                let adopted = self.cluster.adopt_topic(mirror, &spec, &original).await;
                // The leader and the node that starts a mirror both make its topics.
                let is_ours = |topic: &Arc<Topic>| topic.mirror.as_deref() == Some(mirror);
                if adopted.is_err() && self.cluster.refresh().await?.topic(&spec.name).is_some_and(is_ours) {
                    return Ok(());
                }
                adopted.map_err(|error| error.context(format_args!("cannot create topic {}", spec.name)))
            }
            Step::Follow(topic, change, source_settings) => {
                let followed = self.cluster.follow_topic(mirror, topic, &change, &source_settings).await;
                followed.map_err(|error| error.context(format_args!("cannot change topic {}", topic.name)))
            }
        }
    }

    /// Stops copying a topic that can no longer be the same as its source (M2).
    pub(crate) async fn fail(&self, mirror: &str, topic: &Topic, why: String) -> Result<()> {
        tracing::error!(mirror, topic = topic.name, "the topic cannot be mirrored any further: {why}");
        self.cluster
            .fail_topic(mirror, topic.id, format!("{why}; delete the topic here to have it copied afresh"))
            .await
    }
}

async fn plan<'a>(
    source: &mut Source,
    metadata: &'a Metadata,
    mirror: &Mirror,
    name: &str,
    found: &SourceTopic,
    settings: &[Setting],
) -> Result<Step<'a>> {
    let count = found.partitions.len() as u32;
    let Some(topic) = metadata.topic(name) else {
        let partitions = Vec::from_iter(&found.partitions);
        let starts =
            source.all_offsets(&partitions, Edge::Start).await?.into_iter().map(|Offset(start)| start).collect();
        let backlog_ends = source.all_offsets(&partitions, Edge::End).await?;
        let replicas = replicas_for(metadata, found);
        let settings = translate(settings, replicas).taken;
        let original = MirrorTopic {
            source_id: found.id,
            source_settings: settings.clone(),
            backlog_ends,
            ..MirrorTopic::default()
        };
        let spec = NewTopic {
            name: name.to_owned(),
            ranges: Some(count),
            replicas: Some(replicas),
            settings,
            starts,
            ..NewTopic::default()
        };
        return Ok(Step::Adopt(spec, original));
    };
    let original = mirror.topics.get(&topic.id).ok_or_else(|| clash(name))?;
    if original.failure.is_some() {
        return Ok(Step::Nothing);
    } else if is_recreated(original, found) {
        return Ok(Step::Fail(topic));
    }
    let source_settings = translate(settings, topic.replicas).taken;
    let change = TopicChange {
        ranges: (count > topic.ranges.made()).then_some(count),
        settings: changes(&original.source_settings, &source_settings),
        ..TopicChange::default()
    };
    Ok(if change == TopicChange::default() { Step::Nothing } else { Step::Follow(topic, change, source_settings) })
}

/// A topic gets its first id when its cluster is upgraded to have them.
pub(crate) fn is_recreated(original: &MirrorTopic, found: &SourceTopic) -> bool {
    original.source_id != 0 && found.id != 0 && original.source_id != found.id
}
