//! Creating, changing and deleting topics.

use std::{collections::BTreeMap, sync::Arc};

use rangelog_peer::messages::control::{self as wire, command::Kind};
use rangelog_protocol::{ErrorKind, FormatLevel, Result, TopicId, tiering, topic::check_name};

use super::Cluster;
use crate::{
    NewTopic, Topic, TopicChange,
    metadata::{InternalTopic, check_first_width, check_settings, command, to_settings},
    tier::sharing,
};

impl Cluster {
    /// Creates a topic.
    pub async fn create_topic(&self, spec: NewTopic) -> Result<Arc<Topic>> {
        check_name(&spec.name)?;
        let create = spec.to_command();
        check_settings(&create.settings)?;
        check_first_width(&create)?;
        self.check_tiering(&spec.settings).await?;
        self.propose_once(Kind::CreateTopic(create)).await?;
        self.changed_topic(&spec.name)
    }

    /// An internal topic, which is created with this many ranges unless it exists. It keeps its records for ever.
    pub async fn create_internal_topic(&self, which: InternalTopic, ranges: u32) -> Result<Arc<Topic>> {
        // Records that coordinators trim are freed a segment at a time, so the segments are small.
        let settings = [("retention.ms", "-1"), ("segment.bytes", "32MiB")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        let settings = to_settings(&settings.into());
        let create = wire::CreateTopic { name: which.name().to_owned(), ranges, settings, ..Default::default() };
        let metadata = match self.propose_once(Kind::CreateTopic(create)).await {
            Err(error) if error.kind() == ErrorKind::TopicExists => self.refresh().await?,
            created => created.map(|()| self.metadata())?,
        };
        let topic = metadata.internal_topic(which).cloned();
        topic.ok_or_else(|| ErrorKind::Unavailable.error("its creation is not applied yet"))
    }

    /// Changes a topic. Its segments follow a new replica count in the background.
    pub async fn alter_topic(&self, name: &str, change: TopicChange) -> Result<Arc<Topic>> {
        check_name(name)?;
        let alter = change.to_command(name);
        check_settings(&alter.settings)?;
        if let Some(topic) = self.metadata().topic(name).filter(|_| change.ranges.is_some()) {
            self.check_writable(topic).await?;
        }
        self.check_tiering(&change.settings).await?;
        self.propose_once(Kind::AlterTopic(alter)).await?;
        self.changed_topic(name)
    }

    /// Sets [`Topic::has_transactions`]. No transaction may write to the topic before this has returned.
    pub async fn admit_transactions(&self, topic: TopicId) -> Result<()> {
        self.context.propose(vec![command(Kind::AdmitTransactions(topic.0))]).await
    }

    /// Deletes a topic and its records.
    pub async fn delete_topic(&self, name: &str) -> Result<()> {
        check_name(name)?;
        self.propose_once(Kind::DeleteTopic(wire::DeleteTopic { name: name.to_owned() })).await
    }

    /// Refuses to turn tiering on where it could not work.
    async fn check_tiering(&self, settings: &BTreeMap<String, String>) -> Result<()> {
        if !tiering::is_on(settings, tiering::ENABLE) {
            return Ok(());
        }
        self.refresh().await?.require_level(FormatLevel::TWO, "tiered storage")?;
        sharing::refuse_unshared(&self.context).await
    }

    fn changed_topic(&self, name: &str) -> Result<Arc<Topic>> {
        let why = || format!("topic {name:?} was deleted right after this change");
        self.metadata().topic(name).cloned().ok_or_else(|| ErrorKind::UnknownTopic.error(why()))
    }
}
