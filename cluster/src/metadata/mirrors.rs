//! Mirrors, and the commands that change them. How far one has got is not kept here: that is where its ranges end (M2).
//!
//! Invariant: a topic names a mirror from its creation until that is promoted, and never again (M1).

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use imbl::OrdMap;
use rangelog_peer::{
    RangeId,
    messages::control::{self as stored, MirrorCommand, MirrorPhase, MirrorSource, mirror_command::Change},
};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId};

use super::{Metadata, meaningless_command, to_settings, topic_deleted};

const MAX_MIRRORS: usize = 64;

/// Copies topics from another cluster.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mirror {
    /// Its name.
    pub name: Arc<str>,
    /// Where it copies from, and how it logs in there. The login is dropped at the promotion.
    pub source: MirrorSource,
    /// The id of that cluster.
    pub source_cluster: String,
    /// The topics that it was told to copy, or none for all.
    pub wanted_topics: BTreeSet<String>,
    /// Whether it copies.
    pub phase: MirrorPhase,
    /// It was promoted without being held against its source, so what it lacks is not known.
    pub is_unchecked: bool,
    /// The topics that it has made.
    pub topics: OrdMap<TopicId, Arc<MirrorTopic>>,
}

/// What a mirror knows of the original of one topic.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MirrorTopic {
    /// Its id at the source, or 0 if that has no ids.
    pub source_id: u128,
    /// The source's settings when they were last copied. Only changes are copied, so an operator's own settings stay.
    pub source_settings: BTreeMap<String, String>,
    /// Where the source's partitions ended when the topic was made here.
    pub backlog_ends: Vec<Offset>,
    /// When that was, in milliseconds since the Unix epoch.
    pub made_ms: i64,
    /// Why it cannot go on.
    pub failure: Option<String>,
}

/// Without the login.
impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mirror({}, {:?}, {:?}, ..)", self.name, self.phase, self.topics)
    }
}

impl Metadata {
    /// Every mirror, by name.
    pub fn mirrors(&self) -> impl Iterator<Item = &Arc<Mirror>> {
        self.mirrors.values()
    }

    /// The mirror with this name, or the error for a user who named it.
    pub fn mirror(&self, name: &str) -> Result<&Arc<Mirror>> {
        let unknown =
            || conflict(format!("there is no mirror {name:?}; `rangelog mirror status` lists those that there are"));
        self.mirrors.get(name).ok_or_else(unknown)
    }

    /// The range that a mirror has made last. It changes whenever the mirror gains a topic or a partition.
    pub fn newest_range_of(&self, mirror: &Mirror) -> RangeId {
        mirror.topics.keys().filter_map(|id| self.topics[id].ranges.ids().last()).max().unwrap_or_default()
    }

    pub(super) fn change_mirror(&mut self, MirrorCommand { name, change }: &MirrorCommand) -> Result<()> {
        let change = change.as_ref().ok_or_else(meaningless_command)?;
        let mut mirror = match change {
            Change::Start(start) => self.started(name, start)?,
            _ => Mirror::clone(self.mirror(name)?),
        };
        match change {
            Change::Stop(_) if mirror.phase == MirrorPhase::Promoted => mirror.topics.clear(),
            Change::Promote(_) if mirror.phase == MirrorPhase::Promoted => {}
            _ if mirror.phase == MirrorPhase::Promoted => {
                return Err(conflict(format!("mirror {name} has been promoted")));
            }
            Change::Start(_) => {}
            Change::Adopt(adopt) => self.adopt(&mut mirror, adopt)?,
            Change::Follow(follow) => {
                let topic = mirror.topics.get_mut(&TopicId(follow.topic)).ok_or_else(topic_deleted)?;
                self.alter_topic(follow.alter.as_ref().ok_or_else(meaningless_command)?)?;
                Arc::make_mut(topic).source_settings = from_settings(&follow.source_settings);
            }
            Change::Fail(fail) => {
                let topic = mirror.topics.get_mut(&TopicId(fail.topic)).ok_or_else(topic_deleted)?;
                Arc::make_mut(topic).failure.get_or_insert_with(|| fail.failure.clone());
            }
            Change::Stop(_) => mirror.phase = MirrorPhase::Stopped,
            Change::Promote(promotion) => self.promote(&mut mirror, promotion.newest_range.map(RangeId))?,
        }
        self.store_mirror(mirror);
        Ok(())
    }

    /// Failures are forgotten, so that each is looked into again.
    fn started(&self, name: &str, start: &stored::Mirror) -> Result<Mirror> {
        let mut mirror = Mirror { name: name.into(), phase: MirrorPhase::Running, ..Mirror::from(start) };
        match self.mirrors.get(name) {
            None if self.mirrors.len() >= MAX_MIRRORS => {
                return Err(conflict(format!(
                    "a cluster has at most {MAX_MIRRORS} mirrors; stop those that were promoted"
                )));
            }
            Some(earlier) if earlier.phase != MirrorPhase::Promoted => {
                if earlier.source_cluster != mirror.source_cluster {
                    return Err(conflict(format!("mirror {name} copies from another cluster; choose another name")));
                }
                let mended = |topic: &MirrorTopic| Arc::new(MirrorTopic { failure: None, ..topic.clone() });
                mirror.topics = earlier.topics.iter().map(|(&id, topic)| (id, mended(topic))).collect();
            }
            _ => {}
        }
        Ok(mirror)
    }

    fn adopt(&mut self, mirror: &mut Mirror, stored::AdoptTopic { create, topic }: &stored::AdoptTopic) -> Result<()> {
        let (create, topic) = create.as_ref().zip(topic.as_ref()).ok_or_else(meaningless_command)?;
        let id = self.next_topic;
        self.create_topic(create)?;
        mirror.topics.insert(id, Arc::new(topic.into()));
        self.set_writer(id, Some(&mirror.name));
        Ok(())
    }

    fn promote(&mut self, mirror: &mut Mirror, checked: Option<RangeId>) -> Result<()> {
        let has_failed = mirror.topics.values().any(|topic| topic.failure.is_some());
        if checked.is_some_and(|newest| has_failed || newest != self.newest_range_of(mirror)) {
            return Err(conflict("the mirror changed while it was being checked; try again".to_owned()));
        }
        mirror.topics.keys().for_each(|&id| self.set_writer(id, None));
        mirror.phase = MirrorPhase::Promoted;
        mirror.is_unchecked = checked.is_none();
        mirror.source.tls = None;
        mirror.source.sasl = None;
        Ok(())
    }

    fn set_writer(&mut self, topic: TopicId, mirror: Option<&Arc<str>>) {
        Arc::make_mut(self.topics.get_mut(&topic).expect("a mirror's topics exist")).mirror = mirror.cloned();
    }

    /// A mirror that has no topics, and will get none, is forgotten with its login.
    fn store_mirror(&mut self, mirror: Mirror) {
        if mirror.topics.is_empty() && mirror.phase != MirrorPhase::Running {
            self.mirrors.remove(&mirror.name);
        } else {
            self.mirrors.insert(mirror.name.clone(), Arc::new(mirror));
        }
    }

    pub(super) fn forget_mirrored(&mut self, topic: TopicId) {
        let found = self.mirrors().find(|mirror| mirror.topics.contains_key(&topic));
        if let Some(mut mirror) = found.map(|mirror| Mirror::clone(mirror)) {
            mirror.topics.remove(&topic);
            self.store_mirror(mirror);
        }
    }

    /// Its topics must have been loaded.
    pub(super) fn load_mirror(&mut self, stored: &stored::Mirror) {
        let mirror = Mirror::from(stored);
        if mirror.phase != MirrorPhase::Promoted {
            mirror.topics.keys().for_each(|&id| self.set_writer(id, Some(&mirror.name)));
        }
        self.store_mirror(mirror);
    }
}

impl From<&stored::Mirror> for Mirror {
    fn from(stored: &stored::Mirror) -> Self {
        Self {
            name: stored.name.as_str().into(),
            source: stored.source.clone().unwrap_or_default(),
            source_cluster: stored.source_cluster.clone(),
            wanted_topics: stored.wanted_topics.iter().cloned().collect(),
            phase: stored.phase(),
            is_unchecked: stored.is_unchecked,
            topics: stored.topics.iter().map(|topic| (TopicId(topic.id), Arc::new(MirrorTopic::from(topic)))).collect(),
        }
    }
}

impl Mirror {
    pub(super) fn to_stored(&self) -> stored::Mirror {
        stored::Mirror {
            name: self.name.to_string(),
            source: Some(self.source.clone()),
            source_cluster: self.source_cluster.clone(),
            wanted_topics: self.wanted_topics.iter().cloned().collect(),
            phase: self.phase.into(),
            is_unchecked: self.is_unchecked,
            topics: self.topics.iter().map(|(&id, topic)| topic.to_stored(id)).collect(),
        }
    }
}

impl From<&stored::MirrorTopic> for MirrorTopic {
    fn from(stored: &stored::MirrorTopic) -> Self {
        Self {
            source_id: u128::from(stored.source_id_high) << 64 | u128::from(stored.source_id_low),
            source_settings: from_settings(&stored.source_settings),
            backlog_ends: stored.backlog_ends.iter().copied().map(Offset).collect(),
            made_ms: stored.made_ms,
            failure: stored.failure.clone(),
        }
    }
}

impl MirrorTopic {
    pub(crate) fn to_stored(&self, id: TopicId) -> stored::MirrorTopic {
        stored::MirrorTopic {
            id: id.0,
            source_id_high: (self.source_id >> 64) as u64,
            source_id_low: self.source_id as u64,
            source_settings: to_settings(&self.source_settings),
            backlog_ends: self.backlog_ends.iter().map(|end| end.0).collect(),
            made_ms: self.made_ms,
            failure: self.failure.clone(),
        }
    }
}

fn from_settings(settings: &[stored::Setting]) -> BTreeMap<String, String> {
    settings.iter().map(|setting| (setting.key.clone(), setting.value.clone())).collect()
}

fn conflict(message: String) -> Error {
    ErrorKind::Conflict.error(message)
}
