//! Decides which of a topic's settings at the source it gets here.
//!
//! Promise: a setting that cannot be honoured is named, and never makes the copy delete what the source would keep.

use std::{collections::BTreeMap, time::Duration};

use rangelog_protocol::{
    Error, ErrorKind, FormatLevel, Result,
    cleanup::CLEANUP_POLICY,
    elastic::Elasticity,
    kafka_settings::check_quorum,
    tiering,
    topic::{MAX_BATCH_BYTES, TopicSettings},
};

use crate::source::Setting;

/// A source is taken to keep its tombstones at least this long, or any first copy would be given up.
pub(crate) const LEAST_TOMBSTONE_AGE: Duration = Duration::from_secs(60);

/// As a topic here allows.
const MAX_VALUE_LEN: usize = 64;

/// These decide what is deleted, so they are copied whenever they differ, whoever the source says has chosen them.
const DELETING: [(&str, &str); 3] =
    [("retention.ms", "604800000"), ("retention.bytes", "-1"), (CLEANUP_POLICY, "delete")];

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Translation {
    pub taken: BTreeMap<String, String>,
    /// Each is a setting with its value, and why it is left out.
    pub refused: Vec<String>,
}

impl Translation {
    /// Whether a tombstone could be removed before it is copied, without the mirror noticing.
    pub fn has_brief_tombstones(&self) -> bool {
        TopicSettings::from_overrides(&self.taken)
            .is_ok_and(|it| it.compaction.is_some_and(|it| it.tombstone_age < LEAST_TOMBSTONE_AGE))
    }
}

/// What the whole source cluster has set counts too: a topic that its brokers keep for a month is kept for a month.
pub(crate) fn translate(settings: &[Setting], replicas: u32) -> Translation {
    let mut translation = Translation::default();
    for Setting { key, value, .. } in settings.iter().filter(|setting| is_chosen(setting) && !is_about_brokers(setting))
    {
        let mut more = translation.taken.clone();
        more.insert(key.clone(), value.clone());
        match check(key, value, &more, replicas) {
            Ok(()) => translation.taken = more,
            Err(error) => {
                let substitute = substitute(key);
                let instead = substitute.as_ref().map_or("its default".to_owned(), |value| format!("{value:?}"));
                translation.refused.push(format!("{key}={value} is replaced by {instead}: {error}"));
                translation.taken.extend(substitute.map(|value| (key.clone(), value)));
            }
        }
    }
    // A policy that is not understood may well be one that keeps everything.
    if settings.iter().any(|it| it.key == CLEANUP_POLICY && is_chosen(it))
        && !translation.taken.contains_key(CLEANUP_POLICY)
    {
        translation.taken.extend(["retention.ms", "retention.bytes"].map(|key| (key.to_owned(), "-1".to_owned())));
    }
    translation
}

/// The settings to give a topic that had been given `earlier`. An empty value restores the default.
pub(crate) fn changes(earlier: &BTreeMap<String, String>, now: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let removed = earlier.keys().filter(|&key| !now.contains_key(key)).map(|key| (key.clone(), String::new()));
    let changed = now.iter().filter(|&(key, value)| earlier.get(key) != Some(value));
    removed.chain(changed.map(|(key, value)| (key.clone(), value.clone()))).collect()
}

fn is_chosen(Setting { key, value, is_default }: &Setting) -> bool {
    !is_default || DELETING.iter().any(|(deleting, usual)| key == deleting && value != usual)
}

/// Throttles name the source's brokers, and the settings of tiering say what those keep on their disks.
fn is_about_brokers(Setting { key, value, .. }: &Setting) -> bool {
    let tunes_tiering = key.starts_with("local.retention.") || key.starts_with("remote.");
    key.ends_with(".throttled.replicas") || tunes_tiering && (key.as_str(), value.as_str()) != (tiering::ENABLE, "true")
}

fn check(key: &str, value: &str, all: &BTreeMap<String, String>, replicas: u32) -> Result<()> {
    let refuse = |why: &str| Err(ErrorKind::InvalidArgument.error(why));
    if key == tiering::ENABLE {
        return refuse("all of the topic is stored on the nodes, unless you turn on tiering here");
    } else if Elasticity::default().entries().iter().any(|&(elastic, _)| elastic == key) {
        return refuse("the copy of an elastic topic is a partitioned one");
    } else if !TopicSettings::has(key) {
        return refuse("Rangelog has no such setting");
    } else if value.len() > MAX_VALUE_LEN || value.trim().is_empty() {
        return refuse("Rangelog has no such value");
    }
    let prefix = format!("topic setting {key:?}: ");
    let bare = |error: Error| error.kind().error(error.message().trim_start_matches(&prefix));
    TopicSettings::from_overrides(all).and_then(|_| check_quorum(all, replicas, FormatLevel::TWO)).map_err(bare)
}

/// What stands in for a value that is refused, where the default would delete or refuse more.
fn substitute(key: &str) -> Option<String> {
    match key {
        "retention.ms" => Some("-1".to_owned()),
        "max.message.bytes" => Some(MAX_BATCH_BYTES.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `KEY=VALUE`, with a `?` in front if the source calls it a default.
    fn translated(settings: &[&str]) -> (Vec<String>, Vec<String>) {
        let setting = |text: &&str| {
            let (key, value) = text.trim_start_matches('?').split_once('=').unwrap();
            Setting { key: key.to_owned(), value: value.to_owned(), is_default: text.starts_with('?') }
        };
        let Translation { taken, refused } = translate(&Vec::from_iter(settings.iter().map(setting)), 3);
        let key = |refusal: String| refusal.split('=').next().unwrap().to_owned();
        (taken.iter().map(|(key, value)| format!("{key}={value}")).collect(), refused.into_iter().map(key).collect())
    }

    #[test]
    fn what_was_chosen_is_copied_and_so_is_any_retention_that_differs() {
        let settings = [
            "cleanup.policy=compact",
            "?segment.bytes=1073741824",
            "?retention.ms=-1",
            "?retention.bytes=-1",
            "leader.replication.throttled.replicas=0:1",
        ];
        assert_eq!(translated(&settings), (vec!["cleanup.policy=compact".into(), "retention.ms=-1".into()], vec![]));
    }

    #[test]
    fn what_is_not_honoured_is_named_and_deletes_nothing() {
        let unhonoured = ["min.insync.replicas", "unclean.leader.election.enable", "remote.storage.enable", "vendor.x"];
        let settings = [
            "min.insync.replicas=3",
            "unclean.leader.election.enable=true",
            "remote.storage.enable=true",
            "vendor.x=1",
            "local.retention.ms=1",
        ];
        assert_eq!(translated(&settings), (vec![], unhonoured.map(String::from).into()));
        assert_eq!(translated(&["retention.ms=-5"]).0, ["retention.ms=-1"]);
        assert_eq!(translated(&["cleanup.policy=", "retention.ms=1"]).0, ["retention.bytes=-1", "retention.ms=-1"]);
    }

    #[test]
    fn only_what_has_changed_at_the_source_is_changed_here() {
        let map =
            |pairs: &[(&str, &str)]| pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        let (earlier, now) = (map(&[("a", "1"), ("b", "1"), ("c", "1")]), map(&[("a", "1"), ("b", "2"), ("d", "1")]));
        assert_eq!(changes(&earlier, &now), map(&[("b", "2"), ("c", ""), ("d", "1")]));
    }
}
