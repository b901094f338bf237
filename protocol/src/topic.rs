//! What a topic may be called, and the settings that it carries.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Error, Result,
    batch::BatchRules,
    checksum,
    cleanup::{CleanupPolicy, Compaction},
    elastic::Elasticity,
    invalid,
    kafka_settings::{KAFKA_SETTINGS, KafkaSetting, batch_rules, cleanup_policy, segment_jitter, stamps_records},
    tiering::Tiering,
    units::{age, format_duration, format_size, nearest, parse_size, positive_age, size_within},
};

const MAX_NAME_LEN: usize = 249;
const DEAD_LETTER: &str = ".dead-letter";
/// What is kept of a name that leaves no room for that ending, so that a dash and 32 hex digits fit too.
const DEAD_LETTER_STEM_LEN: usize = MAX_NAME_LEN - DEAD_LETTER.len() - 33;
const MIN_SEGMENT_BYTES: u64 = 64 << 10;

/// The most that `max.message.bytes` may be set to. Every buffer that holds a batch is sized by it.
pub const MAX_BATCH_BYTES: usize = 32 << 20;

/// The highest offset that a log can be told to go on at. It leaves room to grow within Kafka's signed offsets.
pub const MAX_START: u64 = (1 << 62) - 1;

/// How long a range remembers an idempotent producer that has stopped writing to it (R6).
pub const PRODUCER_EXPIRY: Duration = Duration::from_secs(24 * 3600);

/// Checks a name against Kafka's rules, so that both protocols can reach every topic.
pub fn check_name(name: &str) -> Result<()> {
    let fault = if name.is_empty() {
        "it is empty".to_owned()
    } else if name == "." || name == ".." {
        "it names a directory".to_owned()
    } else if let Some(c) = name.chars().find(|c| !c.is_ascii_alphanumeric() && !matches!(c, '.' | '_' | '-')) {
        format!("it contains {c:?}")
    } else if name.len() > MAX_NAME_LEN {
        format!("it is {} characters long", name.len())
    } else {
        return Ok(());
    };
    let shown: String = name.chars().take(60).collect();
    Err(invalid(format!(
        "{shown:?} is not a legal topic name: {fault}; use 1 to {MAX_NAME_LEN} ASCII letters, digits, '.', '_' or '-'"
    )))
}

/// The topic that a queue moves a record of `topic` to, once it has had all its attempts. No two topics share one.
pub fn dead_letter_name(topic: &str) -> String {
    if topic.len() + DEAD_LETTER.len() <= MAX_NAME_LEN {
        return format!("{topic}{DEAD_LETTER}");
    }
    // The hash comes last, so this cannot be the name for a shorter topic either.
    let hash = ring::digest::digest(&ring::digest::SHA256, topic.as_bytes());
    let hash = u128::from_be_bytes(*hash.as_ref().first_chunk().expect("SHA-256 has 32 bytes"));
    format!("{}{DEAD_LETTER}-{hash:032x}", &topic[..topic.floor_char_boundary(DEAD_LETTER_STEM_LEN)])
}

/// The refusal of a record without a key.
pub fn keyless_refusal(topic: &str) -> Error {
    invalid(format!("topic {topic} is compacted, and a record has no key; give each one a key"))
}

/// Whether [`dead_letter_name`] gives this name to some topic.
pub fn is_dead_letter_name(name: &str) -> bool {
    let hash = name.get(DEAD_LETTER_STEM_LEN..).and_then(|rest| rest.strip_prefix(DEAD_LETTER)?.strip_prefix('-'));
    name.ends_with(DEAD_LETTER) || hash.is_some_and(|hash| hash.len() == 32)
}

/// A topic's settings, with defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TopicSettings {
    /// `segment.bytes`: a segment rolls once it holds this much.
    pub segment_bytes: u64,
    /// `segment.ms`: a segment rolls this long after its first record.
    pub segment_age: Duration,
    /// `segment.jitter.ms`: each segment rolls up to this much sooner.
    pub segment_jitter: Duration,
    /// `cleanup.policy`.
    pub cleanup: CleanupPolicy,
    /// Present if that policy compacts.
    pub compaction: Option<Compaction>,
    /// `retention.ms` as it is set, or `None` for no limit. See [`TopicSettings::age_limit`].
    pub retention_age: Option<Duration>,
    /// `retention.bytes` as it is set, or `None` for no limit. See [`TopicSettings::size_limit`].
    pub retention_bytes: Option<u64>,
    /// Present if `remote.storage.enable` is on.
    pub tiering: Option<Tiering>,
    /// `max.message.bytes`: the largest batch that a producer may send.
    pub max_message_bytes: u64,
    /// `queue.max_attempts`: how often a queue hands out a record before it gives up, or `None` for no limit.
    pub queue_max_attempts: Option<u32>,
    /// `message.timestamp.type` is `LogAppendTime`: the time of arrival replaces each record's own timestamp.
    pub stamps_records: bool,
    /// What is asked of the batches that Kafka's clients produce.
    pub batch_rules: BatchRules,
    /// What matters only if the topic is elastic.
    pub elasticity: Elasticity,
}

impl Default for TopicSettings {
    fn default() -> Self {
        Self {
            segment_bytes: 256 << 20,
            segment_age: Duration::from_secs(6 * 3600),
            segment_jitter: Duration::ZERO,
            cleanup: CleanupPolicy::default(),
            compaction: None,
            retention_age: Some(Duration::from_secs(7 * 86_400)),
            retention_bytes: None,
            tiering: None,
            max_message_bytes: 8 << 20,
            queue_max_attempts: Some(5),
            stamps_records: false,
            batch_rules: BatchRules::default(),
            elasticity: Elasticity::default(),
        }
    }
}

impl TopicSettings {
    /// The defaults, changed by `overrides`. Values take units, or Kafka's plain milliseconds and bytes.
    pub fn from_overrides(overrides: &BTreeMap<String, String>) -> Result<Self> {
        let mut settings = Self {
            segment_jitter: segment_jitter(overrides),
            cleanup: cleanup_policy(overrides),
            stamps_records: stamps_records(overrides),
            batch_rules: batch_rules(overrides),
            ..Self::default()
        };
        for (key, value) in overrides {
            settings.set(key, value.trim()).map_err(|error| error.context(format_args!("topic setting {key:?}")))?;
        }
        settings.compaction = settings.cleanup.compacts.then(|| Compaction::from_overrides(overrides)).transpose()?;
        settings.tiering = Tiering::from_overrides(overrides, &settings)?;
        let Elasticity { min_ranges, max_ranges, .. } = settings.elasticity;
        if min_ranges > max_ranges {
            let why = format!("split.min_ranges, {min_ranges}, is above split.max_ranges, {max_ranges}; change one");
            return Err(invalid(why));
        }
        Ok(settings)
    }

    /// With the defaults that follow from a topic's name: dead letters are kept for ever, whoever made their topic.
    pub fn for_topic(self, name: &str, overrides: &BTreeMap<String, String>) -> Self {
        let is_kept = is_dead_letter_name(name) && !overrides.contains_key("retention.ms");
        Self { retention_age: self.retention_age.filter(|_| !is_kept), ..self }
    }

    /// The age at which retention deletes records, if it does.
    pub fn age_limit(&self) -> Option<Duration> {
        self.retention_age.filter(|_| self.cleanup.deletes)
    }

    /// The size that retention cuts each range back to, if it does.
    pub fn size_limit(&self) -> Option<u64> {
        self.retention_bytes.filter(|_| self.cleanup.deletes)
    }

    /// The longest that a segment stays open after its first record. Retention and compaction act only on sealed
    /// segments, so it is no longer than either may wait.
    pub fn longest_roll_age(&self) -> Duration {
        let max_lag = self.compaction.map(|compaction| compaction.max_lag);
        self.age_limit().into_iter().chain(max_lag).fold(self.segment_age, Duration::min)
    }

    /// How long after its first record this segment rolls.
    pub fn roll_age(&self, segment_id: u64) -> Duration {
        let longest = self.longest_roll_age();
        // The jitter follows from the id, so that it stays the same whenever the topic's settings are read again.
        let fraction = f64::from(checksum(&segment_id.to_le_bytes())) / 2_f64.powi(32);
        longest.saturating_sub(self.segment_jitter.min(longest).mul_f64(fraction))
    }

    /// Every setting of a partitioned topic with its value, as [`TopicSettings::from_overrides`] reads them.
    pub fn entries(&self) -> Vec<(&'static str, String)> {
        let unlimited = || "-1".to_owned();
        vec![
            ("max.message.bytes", format_size(self.max_message_bytes)),
            ("queue.max_attempts", self.queue_max_attempts.map_or_else(unlimited, |most| most.to_string())),
            ("retention.bytes", self.retention_bytes.map_or_else(unlimited, format_size)),
            ("retention.ms", self.retention_age.map_or_else(unlimited, format_duration)),
            ("segment.bytes", format_size(self.segment_bytes)),
            ("segment.ms", format_duration(self.segment_age)),
        ]
    }

    /// Whether a topic can have a setting of this name.
    pub fn has(key: &str) -> bool {
        Self::keys().any(|known| known == key)
    }

    fn keys() -> impl Iterator<Item = &'static str> {
        let own = Self::default().entries().into_iter().chain(Elasticity::default().entries());
        own.map(|(key, _)| key).chain(KAFKA_SETTINGS.iter().map(|it| it.key))
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let limit = (value != "-1").then_some(value);
        match key {
            "segment.bytes" => self.segment_bytes = size_within(value, MIN_SEGMENT_BYTES, 4 << 30)?,
            "segment.ms" => self.segment_age = positive_age(value)?,
            "retention.ms" => self.retention_age = limit.map(age).transpose()?,
            "retention.bytes" => self.retention_bytes = limit.map(parse_size).transpose()?,
            "max.message.bytes" => self.max_message_bytes = size_within(value, 128, MAX_BATCH_BYTES as u64)?,
            "queue.max_attempts" => self.queue_max_attempts = limit.map(attempts).transpose()?,
            _ if let Some(setting) = KafkaSetting::named(key) => setting.check(value)?,
            _ if self.elasticity.set(key, value)? => {}
            _ => {
                let known = nearest(key, Self::keys()).unwrap_or_default();
                return Err(invalid(format!("no such setting; did you mean {known}?")));
            }
        }
        Ok(())
    }
}

fn attempts(value: &str) -> Result<u32> {
    let wrong = || invalid(format!("{value:?} is not a number of attempts; use 1 or more, or -1"));
    value.parse().ok().filter(|&attempts| attempts > 0).ok_or_else(wrong)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::ErrorKind;

    fn with(key: &str, value: &str) -> Result<TopicSettings> {
        TopicSettings::from_overrides(&[(key.to_owned(), value.to_owned())].into())
    }

    #[test]
    fn names_follow_kafkas_rules() {
        for legal in ["a", "Orders.v2_eu-west", "...", &"x".repeat(249)] {
            assert_eq!(check_name(legal), Ok(()));
        }
        for illegal in ["", ".", "..", "a b", "a/b", "é", "a\n", &"x".repeat(250)] {
            assert_eq!(check_name(illegal).map_err(|error| error.kind()), Err(ErrorKind::InvalidArgument));
        }
    }

    #[test]
    fn a_dead_letter_topic_has_a_legal_name_and_no_retention_by_default() {
        for length in [1, 237, 238, 249] {
            let name = dead_letter_name(&"x".repeat(length));
            assert_eq!(check_name(&name), Ok(()));
            assert_eq!(TopicSettings::default().for_topic(&name, &BTreeMap::new()).retention_age, None);
        }
        assert!(TopicSettings::default().for_topic("dead-letter", &BTreeMap::new()).retention_age.is_some());
    }

    #[test]
    fn settings_take_units_and_kafkas_plain_numbers() {
        assert_eq!(with("retention.ms", "60000"), with("retention.ms", "1m"));
        assert_eq!(with("segment.bytes", "1048576").unwrap().segment_bytes, 1 << 20);
        assert_eq!(with("retention.ms", "-1").unwrap().retention_age, None);
    }

    #[test]
    fn jitter_spreads_the_rolls_of_segments_that_were_opened_together() {
        let minutes = |jitter_ms| {
            let settings = with("segment.jitter.ms", jitter_ms).unwrap();
            BTreeSet::from_iter((1..=1000).map(|id| settings.roll_age(id).as_secs() / 60))
        };
        assert_eq!(minutes("0"), [360].into());
        assert_eq!(minutes("600000"), (350..360).collect());
        assert_eq!(minutes("9223372036854775807"), minutes("21600000"));
    }

    #[test]
    fn a_bad_setting_is_named_with_its_remedy() {
        let message = |key, value| with(key, value).unwrap_err().to_string();
        assert!(message("retension.ms", "1d").contains("did you mean retention.ms?"));
        assert!(message("segment.bytes", "1KiB").contains("use 64KiB to 4GiB"));
        assert!(message("segment.ms", "0").contains("at least 1ms"));
        assert!(message("kafka.partitions", "48").contains("a power of two"));
        assert!(message("split.min_ranges", "65").contains("above split.max_ranges"));
        assert!(message("queue.max_attempts", "0").contains("use 1 or more"));
    }
}
