//! Checks the settings in a command on a topic, and merges them into those that the topic has.

use std::collections::BTreeMap;

use rangelog_peer::messages::control::{CreateTopic, Setting};
use rangelog_protocol::{
    ErrorKind, FormatLevel, Result,
    elastic::{Elasticity, KeySpan, Partitions},
    kafka_settings::KafkaSetting,
    topic::TopicSettings,
};

use super::model::MAX_RANGES_PER_TOPIC;

const MAX_SETTING_LEN: usize = 64;
/// Kafka's tool lists every replica of a throttled move in one setting. This is the longest that it can send.
const MAX_REPLICA_LIST_LEN: usize = i16::MAX as usize;

/// Refuses elastic settings on a partitioned topic. It cannot become elastic later, so the mistake must show now.
pub(super) fn check_kind(overrides: &BTreeMap<String, String>, is_elastic: bool) -> Result<()> {
    let mut keys = Elasticity::default().entries().into_iter().map(|(key, _)| key);
    keys.find(|&key| !is_elastic && overrides.contains_key(key)).map_or(Ok(()), |key| {
        let why = format!("topic setting {key:?} is only for a topic that is created with --elastic");
        Err(ErrorKind::InvalidArgument.error(why))
    })
}

/// The settings that an elastic topic's first range count implies, so that those ranges are neither merged for being
/// idle nor too narrow for Kafka's clients to read.
pub(super) fn implied_settings(create: &CreateTopic) -> BTreeMap<String, String> {
    let defaults = Elasticity::default();
    let ranges = create.ranges;
    let bounds = [
        ("split.min_ranges", defaults.min_ranges, ranges),
        ("split.max_ranges", defaults.max_ranges, ranges),
        (Elasticity::PARTITIONS, defaults.partitions.count(), ranges.min(Partitions::MAX).next_power_of_two()),
    ];
    let passed = bounds.into_iter().filter(|&(_, default, _)| create.elastic && ranges > default);
    passed.map(|(key, _, value)| (key.to_owned(), value.to_string())).collect()
}

pub(super) fn settings_with(
    mut overrides: BTreeMap<String, String>,
    changes: &[Setting],
) -> Result<(BTreeMap<String, String>, TopicSettings)> {
    for Setting { key, value } in changes {
        let longest = if key.ends_with(".throttled.replicas") { MAX_REPLICA_LIST_LEN } else { MAX_SETTING_LEN };
        if key.len() > MAX_SETTING_LEN || value.len() > longest {
            let key: String = key.chars().take(MAX_SETTING_LEN).collect();
            let why = format!("topic setting {key:?}: a key or a value has at most {longest} bytes");
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        match value.trim() {
            "" if TopicSettings::has(key) => overrides.remove(key),
            value => overrides.insert(key.clone(), value.to_owned()),
        };
    }
    TopicSettings::from_overrides(&overrides).map(|settings| (overrides, settings))
}

/// The level from which every node takes these settings alike.
pub(super) fn level_of_settings(settings: &[Setting]) -> FormatLevel {
    let levels = settings.iter().filter_map(|Setting { key, value }| match &**key {
        Elasticity::WITHIN_PARTITIONS => Some(FormatLevel::TWO),
        _ => Some(KafkaSetting::named(key)?.level_of(value)),
    });
    levels.max().unwrap_or(FormatLevel::ONE)
}

/// Refuses an elastic topic whose first ranges Kafka's clients could not read. Like the same check of a split, it is made
/// before the command is proposed, since release 0.1 would apply it.
pub(crate) fn check_first_width(create: &CreateTopic) -> Result<()> {
    let (_, settings) = settings_with(implied_settings(create), &create.settings)?;
    let narrowest = KeySpan::cover(create.ranges.min(MAX_RANGES_PER_TOPIC)).next().filter(|_| create.elastic);
    narrowest.map_or(Ok(()), |span| settings.elasticity.check_width(span))
}

/// Refuses bad settings before they are proposed, so that they never reach the log.
pub(crate) fn check_settings(settings: &[Setting]) -> Result<()> {
    // `split.min_ranges` must not exceed `split.max_ranges`, but the topic may already have a high enough maximum.
    let unbounded = [("split.max_ranges".to_owned(), u32::MAX.to_string())];
    settings_with(unbounded.into(), settings).map(drop)
}

#[cfg(test)]
mod tests {
    use rangelog_peer::messages::control::{AlterTopic, command::Kind};

    use super::*;
    use crate::metadata::{command, level_of};

    #[test]
    fn a_setting_that_the_first_release_refuses_is_proposed_only_from_the_second_level() {
        for (key, value, level) in [
            ("retention.ms", "1d", FormatLevel::ONE),
            ("message.timestamp.after.max.ms", "9223372036854775807", FormatLevel::ONE),
            ("message.timestamp.after.max.ms", "", FormatLevel::ONE),
            ("message.timestamp.after.max.ms", "3600000", FormatLevel::TWO),
            ("message.timestamp.before.max.ms", "9223372036854775807", FormatLevel::ONE),
            ("message.timestamp.before.max.ms", "3600000", FormatLevel::TWO),
            ("message.timestamp.difference.max.ms", "3600000", FormatLevel::TWO),
            ("max.decompressed.message.bytes", "1000", FormatLevel::TWO),
            ("cleanup.policy", "delete", FormatLevel::ONE),
            ("cleanup.policy", "compact", FormatLevel::TWO),
            ("delete.retention.ms", "1000", FormatLevel::ONE),
            ("delete.retention.ms", "1s", FormatLevel::TWO),
            ("compression.gzip.level", "-1", FormatLevel::TWO),
            ("leader.replication.throttled.replicas", "", FormatLevel::TWO),
        ] {
            let settings = vec![Setting { key: key.to_owned(), value: value.to_owned() }];
            let create = Kind::CreateTopic(CreateTopic { settings: settings.clone(), ..CreateTopic::default() });
            let alter = Kind::AlterTopic(AlterTopic { settings, ..AlterTopic::default() });
            assert_eq!([create, alter].map(|kind| level_of(&command(kind))), [level; 2], "{key}={value}");
        }
    }
}
