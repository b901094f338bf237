//! Starts a mirror, once its source has been reached and looked over. Until then nothing changes.

use std::collections::BTreeSet;

use rangelog_peer::messages::control::MirrorSource;
use rangelog_protocol::{
    ErrorKind, FormatLevel, Result, address::HostPort, api::StartMirrorResponse, topic::check_name,
};

use crate::{Mirrors, conflict, preflight::not_honoured, source::Source, topics::clash};

const MAX_ADDRESSES: usize = 32;
const MAX_WANTED_TOPICS: usize = 10_000;
/// The login is part of every snapshot of the metadata. This has room for a JDK's whole truststore.
const MAX_LOGIN_BYTES: usize = 512 << 10;

/// A mirror to start.
pub struct NewMirror {
    /// It follows the rules for a topic's name.
    pub name: String,
    /// Where it copies from.
    pub source: MirrorSource,
    /// The topics to copy, or none for all.
    pub topics: Vec<String>,
    /// Only say what would be done.
    pub dry_run: bool,
}

impl NewMirror {
    fn check(&self) -> Result<()> {
        let invalid = |why: String| Err(ErrorKind::InvalidArgument.error(why));
        check_name(&self.name).map_err(|error| error.context("a mirror is named like a topic"))?;
        self.topics.iter().try_for_each(|topic| check_name(topic))?;
        let addresses = &self.source.addresses;
        let tls = self.source.tls.iter().flat_map(|tls| tls.authorities.iter().chain(&tls.chain).chain([&tls.key]));
        let sasl = self.source.sasl.iter().map(|sasl| sasl.user.len() + sasl.password.len());
        if !(1..=MAX_ADDRESSES).contains(&addresses.len()) || addresses.iter().any(|it| HostPort::parse(it).is_none()) {
            return invalid(format!("give 1 to {MAX_ADDRESSES} addresses of the source, each as HOST:PORT"));
        } else if self.topics.len() > MAX_WANTED_TOPICS {
            return invalid(format!("name at most {MAX_WANTED_TOPICS} topics, or none to copy all"));
        } else if tls.map(|der| der.len()).chain(sasl).sum::<usize>() > MAX_LOGIN_BYTES {
            return invalid(
                "the login and its certificates exceed 512 KiB; trust only the source's authority".to_owned(),
            );
        }
        Ok(())
    }
}

impl Mirrors {
    /// Starts a mirror, or has one that exists go on in this way. Its topics exist when this returns.
    pub async fn start(&self, new: NewMirror) -> Result<StartMirrorResponse> {
        new.check()?;
        let NewMirror { name, source: origin, topics: wanted, dry_run } = new;
        let metadata = self.cluster.refresh().await?;
        metadata.require_level(FormatLevel::TWO, "a mirror")?;
        let mut source = Source::new(&self.runtime, &origin).await?;
        let mut survey = source.survey((!wanted.is_empty()).then(|| wanted.clone())).await?;
        if metadata.cluster_id().is_some_and(|own| own.to_string() == survey.cluster) {
            return Err(conflict("the source is this cluster; give the address of the other one"));
        }
        for topic in &wanted {
            if survey.topic(topic)?.is_internal {
                return Err(conflict(format!("topic {topic} is Kafka's own; groups' positions are copied without it")));
            }
        }
        survey.topics.retain(|_, topic| !topic.as_ref().is_ok_and(|topic| topic.is_internal));
        let mut local = survey.topics.keys().filter_map(|topic| metadata.topic(topic));
        if let Some(topic) = local.find(|topic| topic.mirror.as_deref() != Some(&name)) {
            return Err(clash(&topic.name));
        }
        let not_honoured = not_honoured(&mut source, &survey, &metadata, &self.topics).await?;
        if !dry_run {
            self.cluster.start_mirror(&name, origin, survey.cluster, wanted).await?;
            let followed = self.follow_topics(&mut source, &name).await;
            followed.map_err(|error| error.context(format_args!("mirror {name} has started, and keeps trying")))?;
        }
        let own =
            metadata.topics().filter(|topic| topic.mirror.as_deref() == Some(&name)).map(|topic| topic.name.clone());
        let topics = BTreeSet::from_iter(survey.topics.into_keys().chain(own));
        Ok(StartMirrorResponse { topics: topics.into_iter().collect(), not_honoured })
    }
}
