//! What becomes of a topic's old records: Kafka's `cleanup.policy`, and the settings of compaction.

use std::{collections::BTreeMap, str::FromStr, time::Duration};

use crate::{Error, Result, invalid, units::age};

/// The name of the setting.
pub const CLEANUP_POLICY: &str = "cleanup.policy";
/// Stands for Kafka's empty list, since to the cluster an empty value means the default.
pub const NO_CLEANUP: &str = "none";
pub(crate) const DELETE_RETENTION: &str = "delete.retention.ms";
pub(crate) const MIN_LAG: &str = "min.compaction.lag.ms";
pub(crate) const MAX_LAG: &str = "max.compaction.lag.ms";
pub(crate) const DIRTY_RATIO: &str = "min.cleanable.dirty.ratio";

/// Ratios are kept in whole parts of this, so that settings can be compared exactly.
const MILLION: u32 = 1_000_000;

/// The ways in which a topic sheds records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CleanupPolicy {
    /// A record goes once a later one has its key.
    pub compacts: bool,
    /// Records go by `retention.ms` and `retention.bytes`.
    pub deletes: bool,
}

impl Default for CleanupPolicy {
    fn default() -> Self {
        Self { compacts: false, deletes: true }
    }
}

impl FromStr for CleanupPolicy {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self> {
        let mut policy = Self { compacts: false, deletes: false };
        for word in words_of(list) {
            match word {
                "compact" => policy.compacts = true,
                // Release 0.1 stored this word in any case.
                _ if word.eq_ignore_ascii_case("delete") => policy.deletes = true,
                _ => {
                    return Err(invalid(format!(
                        "{list:?} is not accepted: use delete, compact, both of them, or {NO_CLEANUP}"
                    )));
                }
            }
        }
        Ok(policy)
    }
}

/// The words of a policy, each once.
pub fn words_of(list: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for word in list.split(',').map(str::trim).filter(|_| list.trim() != NO_CLEANUP) {
        if !words.contains(&word) {
            words.push(word);
        }
    }
    words
}

/// How a topic is compacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// `delete.retention.ms`: how long a tombstone outlives the older records of its key.
    pub tombstone_age: Duration,
    /// `min.compaction.lag.ms`: a record is left alone for this long.
    pub min_lag: Duration,
    /// `max.compaction.lag.ms`: a record is cleaned after this long, however little there is to gain.
    pub max_lag: Duration,
    dirty_millionths: u32,
}

impl Compaction {
    /// The settings in `overrides`, each of which has been checked by itself. It fails if they contradict each other.
    pub fn from_overrides(overrides: &BTreeMap<String, String>) -> Result<Self> {
        let given = |key| overrides.get(key).map(|value| value.trim());
        let age_or = |key, default| given(key).map_or(Ok(default), age);
        let ratio = given(DIRTY_RATIO).and_then(|ratio| ratio.parse().ok()).unwrap_or(0.5);
        let compaction = Self {
            tombstone_age: age_or(DELETE_RETENTION, Duration::from_secs(86_400))?,
            min_lag: age_or(MIN_LAG, Duration::ZERO)?,
            max_lag: age_or(MAX_LAG, Duration::from_millis(i64::MAX.unsigned_abs()))?,
            dirty_millionths: (ratio * f64::from(MILLION)) as u32,
        };
        if compaction.min_lag > compaction.max_lag {
            return Err(invalid(format!("{MIN_LAG} is above {MAX_LAG}; change one")));
        }
        Ok(compaction)
    }

    /// Whether `dirty_bytes` beside `clean_bytes` reach `min.cleanable.dirty.ratio`.
    pub fn is_dirty_enough(&self, dirty_bytes: u64, clean_bytes: u64) -> bool {
        let all_bytes = u128::from(dirty_bytes) + u128::from(clean_bytes);
        u128::from(dirty_bytes) * u128::from(MILLION) >= all_bytes * u128::from(self.dirty_millionths)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topic::TopicSettings;

    fn with(settings: &[(&str, &str)]) -> Result<TopicSettings> {
        TopicSettings::from_overrides(&settings.iter().map(|&(key, value)| (key.into(), value.into())).collect())
    }

    #[test]
    fn a_policy_is_a_list_in_any_order_and_only_delete_lets_retention_act() {
        for (list, compacts, has_age_limit) in [
            ("DELETE", false, true),
            ("compact", true, false),
            (" delete, compact ", true, true),
            ("none", false, false),
        ] {
            let settings = with(&[(CLEANUP_POLICY, list), ("retention.bytes", "1")]).unwrap();
            assert_eq!(settings.compaction.is_some(), compacts);
            assert_eq!([settings.age_limit().is_some(), settings.size_limit().is_some()], [has_age_limit; 2]);
        }
    }

    #[test]
    fn a_segment_rolls_by_the_longest_lag_and_not_by_a_retention_that_does_not_act() {
        let settings = with(&[(CLEANUP_POLICY, "compact"), ("retention.ms", "1s"), (MAX_LAG, "1m")]).unwrap();
        assert_eq!(settings.roll_age(1), Duration::from_secs(60));
    }

    #[test]
    fn lags_that_contradict_each_other_are_refused_once_they_would_act() {
        assert!(with(&[(MIN_LAG, "2"), (MAX_LAG, "1")]).is_ok());
        let refusal = with(&[(MIN_LAG, "2"), (MAX_LAG, "1"), (CLEANUP_POLICY, "compact")]).unwrap_err();
        assert!(refusal.message().contains("min.compaction.lag.ms is above max.compaction.lag.ms"));
    }
}
