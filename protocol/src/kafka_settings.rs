//! Kafka's topic settings, beyond those that are also Rangelog's own.
//!
//! Promise: one is accepted only with a value that is honoured, or that cannot matter. It is then stored, so that
//! tools read back what they wrote. Any other is refused by name, and none is ever accepted and then contradicted.

use std::{collections::BTreeMap, str::FromStr, time::Duration};

use crate::{
    FormatLevel, Result,
    batch::{BatchRules, Compression, MAX_INFLATED_BYTES},
    cleanup::{CLEANUP_POLICY, CleanupPolicy, DELETE_RETENTION, DIRTY_RATIO, MAX_LAG, MIN_LAG, words_of},
    invalid, majority,
    tiering::{self, is_no_limit},
    units::{age, parse_size},
};

const MAX_MS: u128 = i64::MAX as u128;
const UNLIMITED: &str = "9223372036854775807";
/// The setting that says whose clock dates a record.
pub const TIMESTAMP_TYPE: &str = "message.timestamp.type";
/// The setting by which a topic lets share groups report their dead letters in it.
pub const TAKES_DEAD_LETTERS: &str = "errors.deadletterqueue.group.enable";
const MAX_AFTER: &str = "message.timestamp.after.max.ms";
const MAX_BEFORE: &str = "message.timestamp.before.max.ms";
/// What Kafka had before 4.0 for both of the above.
const MAX_DIFFERENCE: &str = "message.timestamp.difference.max.ms";
const MAX_DECOMPRESSED: &str = "max.decompressed.message.bytes";
const CODEC: &str = "compression.type";
const GZIP_LEVEL: &str = "compression.gzip.level";
const ZSTD_LEVEL: &str = "compression.zstd.level";
const SEGMENT_JITTER: &str = "segment.jitter.ms";
const LOG_APPEND_TIME: &str = "LogAppendTime";

/// One of Kafka's settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KafkaSetting {
    /// Its name.
    pub key: &'static str,
    /// Its value where none is given.
    pub default: &'static str,
    /// The values that are accepted.
    pub takes: Takes,
    /// The level from which every node knows it.
    pub since: FormatLevel,
}

/// The values that a [`KafkaSetting`] accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Takes {
    /// Only the default, for this reason.
    Default(&'static str),
    /// One of these, in any case.
    OneOf(&'static [&'static str]),
    /// A whole number from this one up.
    From(i64),
    /// A whole number from the first to the second.
    Between(i64, i64),
    /// A number from 0 to 1.
    Ratio,
    /// From this many milliseconds up, as a plain number or with a unit.
    Age(u64),
    /// As [`Takes::Age`] from 0, or -1 or -2 for no limit.
    AgeLimit,
    /// A number of bytes, plain or with a unit, or -1 or -2 for no limit.
    SizeLimit,
    /// A [`CleanupPolicy`].
    Policy,
    /// Any text.
    Anything,
}

/// What a setting takes that is either on or off.
pub const SWITCH: Takes = Takes::OneOf(&["true", "false"]);
const CODECS: Takes = Takes::OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]);

const fn setting(key: &'static str, default: &'static str, takes: Takes) -> KafkaSetting {
    KafkaSetting { key, default, takes, since: FormatLevel::ONE }
}

pub(crate) const fn since_level_two(key: &'static str, default: &'static str, takes: Takes) -> KafkaSetting {
    KafkaSetting { key, default, takes, since: FormatLevel::TWO }
}

/// Every such setting, by name.
pub const KAFKA_SETTINGS: &[KafkaSetting] = &[
    setting(CLEANUP_POLICY, "delete", Takes::Policy),
    since_level_two(GZIP_LEVEL, "-1", Takes::Between(-1, 9)),
    since_level_two("compression.lz4.level", "9", Takes::Between(1, 17)),
    setting(CODEC, "producer", CODECS),
    since_level_two(ZSTD_LEVEL, "3", Takes::Between(-131_072, 22)),
    setting(DELETE_RETENTION, "86400000", Takes::Age(0)),
    since_level_two(TAKES_DEAD_LETTERS, "false", SWITCH),
    setting("file.delete.delay.ms", "60000", Takes::From(0)),
    setting("flush.messages", "1", Takes::From(1)),
    setting("flush.ms", "0", Takes::From(0)),
    since_level_two("follower.replication.throttled.replicas", "", Takes::Anything),
    setting("index.interval.bytes", "4096", Takes::From(0)),
    since_level_two("leader.replication.throttled.replicas", "", Takes::Anything),
    setting(tiering::LOCAL_BYTES, "-2", Takes::SizeLimit),
    setting(tiering::LOCAL_AGE, "-2", Takes::AgeLimit),
    setting(MAX_LAG, UNLIMITED, Takes::Age(1)),
    since_level_two(MAX_DECOMPRESSED, "2147483639", Takes::Between(1, 2_147_483_639)),
    setting("message.downconversion.enable", "false", SWITCH),
    setting("message.format.version", "3.0-IV1", Takes::Anything),
    setting(MAX_AFTER, UNLIMITED, Takes::From(0)),
    setting(MAX_BEFORE, UNLIMITED, Takes::From(0)),
    setting(MAX_DIFFERENCE, UNLIMITED, Takes::From(0)),
    setting(TIMESTAMP_TYPE, "CreateTime", Takes::OneOf(&["CreateTime", LOG_APPEND_TIME])),
    setting(DIRTY_RATIO, "0.5", Takes::Ratio),
    setting(MIN_LAG, "0", Takes::Age(0)),
    setting(MIN_INSYNC_REPLICAS, "1", Takes::From(1)),
    setting("preallocate", "false", SWITCH),
    since_level_two("remote.copy.lag.bytes", "-1", Takes::From(-1)),
    since_level_two("remote.copy.lag.ms", "0", Takes::From(-1)),
    since_level_two(tiering::COPY_DISABLE, "false", SWITCH),
    since_level_two(tiering::DELETE_ON_DISABLE, "false", SWITCH),
    setting(tiering::ENABLE, "false", SWITCH),
    setting("segment.index.bytes", "10485760", Takes::From(4)),
    setting(SEGMENT_JITTER, "0", Takes::From(0)),
    setting("unclean.leader.election.enable", "false", Takes::Default("only `rangelog cluster recover` accepts loss")),
];

/// The one setting whose limit, and whose true default, depend on the topic: a majority of its replicas.
pub const MIN_INSYNC_REPLICAS: &str = "min.insync.replicas";

impl KafkaSetting {
    /// The setting with this name.
    pub fn named(key: &str) -> Option<&'static Self> {
        KAFKA_SETTINGS.iter().find(|setting| setting.key == key)
    }

    /// The level from which every node takes `value` alike. An empty value asks for the default.
    pub fn level_of(&self, value: &str) -> FormatLevel {
        let value = value.trim();
        let is_new = match self.takes {
            _ if value.is_empty() || value.eq_ignore_ascii_case(self.default) => false,
            Takes::Policy => true,
            Takes::Age(_) | Takes::AgeLimit | Takes::SizeLimit => value.parse::<i64>().is_err(),
            _ => [MAX_AFTER, MAX_BEFORE, MAX_DIFFERENCE, tiering::ENABLE].contains(&self.key),
        };
        if is_new { FormatLevel::TWO } else { self.since }
    }

    /// A value that has been accepted, as Kafka's clients expect it.
    pub fn plain(&self, value: &str) -> String {
        match self.takes {
            Takes::Age(_) | Takes::AgeLimit if let Ok(age) = age(value) => age.as_millis().to_string(),
            Takes::SizeLimit if let Ok(bytes) = parse_size(value) => bytes.to_string(),
            Takes::Policy => words_of(value).join(","),
            _ => value.to_owned(),
        }
    }

    pub(crate) fn check(&self, value: &str) -> Result<()> {
        let remedy = match self.takes {
            Takes::Default(why) if !value.eq_ignore_ascii_case(self.default) => format!("{why}; use {}", self.default),
            Takes::OneOf(words) if !words.iter().any(|word| value.eq_ignore_ascii_case(word)) => {
                format!("use one of {}", words.join(", "))
            }
            Takes::From(least) if !value.parse().is_ok_and(|number: i64| number >= least) => {
                format!("use a whole number from {least}")
            }
            Takes::Between(least, most) if !value.parse().is_ok_and(|number| (least..=most).contains(&number)) => {
                format!("use a whole number from {least} to {most}")
            }
            Takes::Age(least) if !age(value).is_ok_and(|age| (least.into()..=MAX_MS).contains(&age.as_millis())) => {
                format!("use a whole number of milliseconds from {least}, or a duration like 5s or 7d")
            }
            Takes::AgeLimit if !is_no_limit(value) && !age(value).is_ok_and(|age| age.as_millis() <= MAX_MS) => {
                "use a whole number of milliseconds, a duration like 5s or 7d, or -2".to_owned()
            }
            Takes::SizeLimit if !is_no_limit(value) && !parse_size(value).is_ok_and(|it| i64::try_from(it).is_ok()) => {
                "use a whole number of bytes, a size like 512MiB, or -2".to_owned()
            }
            Takes::Policy => return value.parse::<CleanupPolicy>().map(drop),
            Takes::Ratio if !value.parse().is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio)) => {
                "use a number from 0 to 1".to_owned()
            }
            _ => return Ok(()),
        };
        Err(invalid(format!("{value:?} is not accepted: {remedy}")))
    }
}

/// Refuses a `min.insync.replicas` that promises more than a topic of this many replicas gives.
///
/// As in Kafka, a number above the topic's replicas asks for all of them, which with one or two is a majority. Nodes
/// of level 1 refuse such a number, and all nodes must apply a command alike.
pub fn check_quorum(overrides: &BTreeMap<String, String>, replicas: u32, level: FormatLevel) -> Result<()> {
    let most = majority(replicas as usize);
    let syncs_all = most == replicas as usize && level >= FormatLevel::TWO;
    match parsed::<usize>(overrides, MIN_INSYNC_REPLICAS) {
        Some(wanted) if wanted > most && !syncs_all => Err(invalid(format!(
            "topic setting {MIN_INSYNC_REPLICAS:?}: {wanted} is not accepted: a write is acknowledged once a majority \
             has synced it, which is {most} of {replicas}; use at most {most}, or more replicas"
        ))),
        _ => Ok(()),
    }
}

/// Whether the time of arrival replaces each record's own timestamp.
pub(crate) fn stamps_records(overrides: &BTreeMap<String, String>) -> bool {
    overrides.get(TIMESTAMP_TYPE).is_some_and(|kind| kind.trim().eq_ignore_ascii_case(LOG_APPEND_TIME))
}

pub(crate) fn segment_jitter(overrides: &BTreeMap<String, String>) -> Duration {
    Duration::from_millis(parsed(overrides, SEGMENT_JITTER).unwrap_or(0))
}

pub(crate) fn batch_rules(overrides: &BTreeMap<String, String>) -> BatchRules {
    let codec = overrides.get(CODEC).map(|name| name.trim()).and_then(|name| {
        if name.eq_ignore_ascii_case("uncompressed") { Some(Compression::None) } else { name.parse().ok() }
    });
    let level = match codec {
        Some(Compression::Gzip) => parsed(overrides, GZIP_LEVEL),
        Some(Compression::Zstd) => parsed(overrides, ZSTD_LEVEL),
        _ => None,
    };
    // A timestamp that is about to be replaced cannot be wrong.
    let limit_ms = |key| parsed(overrides, key).filter(|&ms: &i64| ms < i64::MAX && !stamps_records(overrides));
    BatchRules {
        codec,
        level,
        max_inflated_record_bytes: parsed(overrides, MAX_DECOMPRESSED).filter(|&bytes| bytes < MAX_INFLATED_BYTES),
        max_before_ms: limit_ms(MAX_BEFORE).or(limit_ms(MAX_DIFFERENCE)),
        max_after_ms: limit_ms(MAX_AFTER).or(limit_ms(MAX_DIFFERENCE)),
        needs_keys: cleanup_policy(overrides).compacts,
    }
}

pub(crate) fn cleanup_policy(overrides: &BTreeMap<String, String>) -> CleanupPolicy {
    parsed(overrides, CLEANUP_POLICY).unwrap_or_default()
}

fn parsed<T: FromStr>(overrides: &BTreeMap<String, String>, key: &str) -> Option<T> {
    overrides.get(key)?.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topic::TopicSettings;

    fn one(key: &str, value: &str) -> BTreeMap<String, String> {
        [(key.to_owned(), value.to_owned())].into()
    }

    #[test]
    fn every_default_is_accepted_and_changes_nothing() {
        for KafkaSetting { key, default, .. } in KAFKA_SETTINGS {
            assert_eq!(TopicSettings::from_overrides(&one(key, default)), Ok(TopicSettings::default()));
        }
    }

    #[test]
    fn a_value_that_would_be_ignored_is_refused_by_name() {
        for (key, value) in [
            ("cleanup.policy", "compacted"),
            ("cleanup.policy", "compact,"),
            ("delete.retention.ms", "-1"),
            ("max.compaction.lag.ms", "0s"),
            ("message.timestamp.before.max.ms", "-1"),
            ("max.decompressed.message.bytes", "0"),
            ("compression.lz4.level", "18"),
            ("compression.type", "brotli"),
            ("flush.ms", "soon"),
        ] {
            assert!(TopicSettings::from_overrides(&one(key, value)).unwrap_err().message().contains(key));
        }
    }

    #[test]
    fn min_insync_replicas_is_accepted_where_a_majority_gives_what_it_asks() {
        for (wanted, replicas, allowed) in [
            ("1", 1, [true, true]),
            ("2", 1, [false, true]),
            ("3", 2, [false, true]),
            ("2", 3, [true, true]),
            ("3", 3, [false, false]),
            ("4", 3, [false, false]),
        ] {
            let is_allowed = |level| check_quorum(&one(MIN_INSYNC_REPLICAS, wanted), replicas, level).is_ok();
            assert_eq!([FormatLevel::ONE, FormatLevel::TWO].map(is_allowed), allowed, "{wanted} of {replicas}");
        }
    }

    #[test]
    fn the_older_limit_on_timestamps_holds_on_each_side_that_has_none_of_its_own() {
        let limits = |key, value| {
            let rules = batch_rules(&one(MAX_DIFFERENCE, "10").into_iter().chain(one(key, value)).collect());
            [rules.max_before_ms, rules.max_after_ms]
        };
        assert_eq!(limits(MAX_BEFORE, "20"), [Some(20), Some(10)]);
        assert_eq!(limits(MAX_AFTER, "0"), [Some(10), Some(0)]);
        assert_eq!(limits(MAX_AFTER, UNLIMITED), [Some(10), Some(10)]);
        assert_eq!(limits(TIMESTAMP_TYPE, LOG_APPEND_TIME), [None, None]);
    }
}
