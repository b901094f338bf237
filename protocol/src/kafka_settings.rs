//! Kafka's topic settings, beyond those that are also Rangelog's own.
//!
//! Promise: one is accepted only with a value that is honoured, or that cannot matter. It is then stored, so that
//! tools read back what they wrote. Any other is refused by name, and none is ever accepted and then contradicted.

use std::collections::BTreeMap;

use crate::{ErrorKind, FormatLevel, Result, batch::Compression, majority};

const UNLIMITED: &str = "9223372036854775807";
/// The setting that says whose clock dates a record.
pub const TIMESTAMP_TYPE: &str = "message.timestamp.type";
/// The setting that says how far in the future a record may be dated.
pub const MAX_TIMESTAMP_LEAD: &str = "message.timestamp.after.max.ms";
pub(crate) const LOG_APPEND_TIME: &str = "LogAppendTime";

/// One of Kafka's settings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KafkaSetting {
    /// Its name.
    pub key: &'static str,
    /// Its value where a topic gives none.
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
    /// Any text.
    Anything,
}

const SWITCH: Takes = Takes::OneOf(&["true", "false"]);
const CODECS: Takes = Takes::OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]);
const ANY_TIME: Takes = Takes::Default("records may be of any age");

const fn setting(key: &'static str, default: &'static str, takes: Takes) -> KafkaSetting {
    KafkaSetting { key, default, takes, since: FormatLevel::ONE }
}

const fn since_level_two(key: &'static str, default: &'static str, takes: Takes) -> KafkaSetting {
    KafkaSetting { key, default, takes, since: FormatLevel::TWO }
}

/// Every such setting, by name.
pub const KAFKA_SETTINGS: &[KafkaSetting] = &[
    setting("cleanup.policy", "delete", Takes::Default("compaction is not supported")),
    since_level_two("compression.gzip.level", "-1", Takes::Between(-1, 9)),
    since_level_two("compression.lz4.level", "9", Takes::Between(1, 17)),
    setting("compression.type", "producer", CODECS),
    since_level_two("compression.zstd.level", "3", Takes::Between(-131_072, 22)),
    setting("delete.retention.ms", "86400000", Takes::From(0)),
    since_level_two("errors.deadletterqueue.group.enable", "false", SWITCH),
    setting("file.delete.delay.ms", "60000", Takes::From(0)),
    setting("flush.messages", "1", Takes::From(1)),
    setting("flush.ms", "0", Takes::From(0)),
    since_level_two("follower.replication.throttled.replicas", "", Takes::Anything),
    setting("index.interval.bytes", "4096", Takes::From(0)),
    since_level_two("leader.replication.throttled.replicas", "", Takes::Anything),
    setting("local.retention.bytes", "-2", Takes::From(-2)),
    setting("local.retention.ms", "-2", Takes::From(-2)),
    setting("max.compaction.lag.ms", UNLIMITED, Takes::From(1)),
    since_level_two("max.decompressed.message.bytes", "2147483639", Takes::Default("every topic has the same limit")),
    setting("message.downconversion.enable", "false", SWITCH),
    setting("message.format.version", "3.0-IV1", Takes::Anything),
    setting(MAX_TIMESTAMP_LEAD, UNLIMITED, Takes::From(0)),
    setting("message.timestamp.before.max.ms", UNLIMITED, ANY_TIME),
    setting("message.timestamp.difference.max.ms", UNLIMITED, ANY_TIME),
    setting(TIMESTAMP_TYPE, "CreateTime", Takes::OneOf(&["CreateTime", LOG_APPEND_TIME])),
    setting("min.cleanable.dirty.ratio", "0.5", Takes::Ratio),
    setting("min.compaction.lag.ms", "0", Takes::From(0)),
    setting(MIN_INSYNC_REPLICAS, "1", Takes::From(1)),
    setting("preallocate", "false", SWITCH),
    since_level_two("remote.copy.lag.bytes", "-1", Takes::From(-1)),
    since_level_two("remote.copy.lag.ms", "0", Takes::From(-1)),
    since_level_two("remote.log.copy.disable", "false", SWITCH),
    since_level_two("remote.log.delete.on.disable", "false", SWITCH),
    setting("remote.storage.enable", "false", Takes::Default("there is no tiered storage")),
    setting("segment.index.bytes", "10485760", Takes::From(4)),
    setting("segment.jitter.ms", "0", Takes::From(0)),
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
        let is_limit = self.key == MAX_TIMESTAMP_LEAD && !["", UNLIMITED].contains(&value.trim());
        if is_limit { FormatLevel::TWO } else { self.since }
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
            Takes::Ratio if !value.parse().is_ok_and(|ratio: f64| (0.0..=1.0).contains(&ratio)) => {
                "use a number from 0 to 1".to_owned()
            }
            _ => return Ok(()),
        };
        Err(ErrorKind::InvalidArgument.error(format!("{value:?} is not accepted: {remedy}")))
    }
}

/// Refuses a `min.insync.replicas` that promises more than a topic of this many replicas gives.
pub fn check_quorum(overrides: &BTreeMap<String, String>, replicas: u32) -> Result<()> {
    let most = majority(replicas as usize);
    match overrides.get(MIN_INSYNC_REPLICAS).and_then(|wanted| wanted.trim().parse::<usize>().ok()) {
        Some(wanted) if wanted > most => Err(ErrorKind::InvalidArgument.error(format!(
            "topic setting {MIN_INSYNC_REPLICAS:?}: {wanted} is not accepted: a write is acknowledged once a majority \
             has synced it, which is {most} of {replicas}; use at most {most}, or more replicas"
        ))),
        _ => Ok(()),
    }
}

/// The codec that `compression.type` asks for, unless it leaves the choice to producers.
pub fn wanted_compression(overrides: &BTreeMap<String, String>) -> Option<Compression> {
    let name = overrides.get("compression.type")?;
    if name.eq_ignore_ascii_case("uncompressed") { Some(Compression::None) } else { name.parse().ok() }
}

/// How many milliseconds ahead of the node's clock a record may be dated, if the topic says.
pub fn max_timestamp_lead_ms(overrides: &BTreeMap<String, String>) -> Option<i64> {
    overrides.get(MAX_TIMESTAMP_LEAD)?.parse().ok()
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
            ("cleanup.policy", "compact"),
            ("cleanup.policy", "delete,compact"),
            ("message.timestamp.before.max.ms", "3600000"),
            ("max.decompressed.message.bytes", "1000"),
            ("compression.lz4.level", "18"),
            ("compression.type", "brotli"),
            ("flush.ms", "soon"),
        ] {
            assert!(TopicSettings::from_overrides(&one(key, value)).unwrap_err().message().contains(key));
        }
    }

    #[test]
    fn min_insync_replicas_goes_up_to_a_majority() {
        let allowed = |wanted, replicas| check_quorum(&one(MIN_INSYNC_REPLICAS, wanted), replicas).is_ok();
        assert_eq!([allowed("1", 1), allowed("2", 1), allowed("2", 3), allowed("3", 3)], [true, false, true, false]);
    }
}
