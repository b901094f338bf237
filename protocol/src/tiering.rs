//! The settings of a topic whose sealed segments go to the object store.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    Result, invalid,
    topic::TopicSettings,
    units::{age, format_duration, format_size, parse_size},
};

/// The setting that makes a topic tiered.
pub const ENABLE: &str = "remote.storage.enable";
pub(crate) const LOCAL_AGE: &str = "local.retention.ms";
pub(crate) const LOCAL_BYTES: &str = "local.retention.bytes";
pub(crate) const COPY_DISABLE: &str = "remote.log.copy.disable";
pub(crate) const DELETE_ON_DISABLE: &str = "remote.log.delete.on.disable";

/// How long a tiered topic keeps the local copies of segments that the object store has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tiering {
    /// `local.retention.ms`, or `None` if age removes no local copy.
    pub local_age: Option<Duration>,
    /// `local.retention.bytes`, or `None` if size removes no local copy.
    pub local_bytes: Option<u64>,
    /// Whether new segments are uploaded, which `remote.log.copy.disable` stops.
    pub uploads: bool,
}

impl Tiering {
    /// `None` unless the topic is tiered. As in Kafka, a local limit must lie within the topic's own.
    pub(crate) fn from_overrides(overrides: &BTreeMap<String, String>, topic: &TopicSettings) -> Result<Option<Self>> {
        if !is_on(overrides, ENABLE) {
            return Ok(None);
        }
        let limit = |key| overrides.get(key).map(|value| value.trim()).filter(|value| !is_no_limit(value));
        let local_age = limit(LOCAL_AGE).map(age).transpose()?;
        let local_bytes = limit(LOCAL_BYTES).map(parse_size).transpose()?;
        check_within(LOCAL_AGE, local_age, topic.age_limit(), format_duration)?;
        check_within(LOCAL_BYTES, local_bytes, topic.size_limit(), format_size)?;
        Ok(Some(Self { local_age, local_bytes, uploads: !is_on(overrides, COPY_DISABLE) }))
    }

    /// Refuses to end a topic's tiering, unless its new settings agree to lose what only the object store has.
    pub fn check_end(overrides: &BTreeMap<String, String>) -> Result<()> {
        if is_on(overrides, DELETE_ON_DISABLE) {
            return Ok(());
        }
        Err(invalid(format!(
            "turning {ENABLE} off deletes the records that only the object store has; set {DELETE_ON_DISABLE}=true \
             to agree to that, or keep them and stop the uploads with {COPY_DISABLE}=true"
        )))
    }
}

/// Whether these settings turn a switch on.
pub fn is_on(settings: &BTreeMap<String, String>, key: &str) -> bool {
    settings.get(key).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

/// -1 stands for no limit, and -2 for the topic's own. Either way, a local copy stays for as long as its segment.
pub(crate) fn is_no_limit(value: &str) -> bool {
    matches!(value.parse(), Ok(-2..=-1))
}

fn check_within<T: Ord>(key: &str, local: Option<T>, whole: Option<T>, show: fn(T) -> String) -> Result<()> {
    let Some((local, whole)) = local.zip(whole).filter(|(local, whole)| local > whole) else { return Ok(()) };
    let whole_key = key.trim_start_matches("local.");
    Err(invalid(format!("{key}, {}, is above {whole_key}, {}; change one", show(local), show(whole))))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tiering(settings: &[(&str, &str)]) -> Result<Option<Tiering>> {
        let overrides = settings.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect();
        TopicSettings::from_overrides(&overrides).map(|settings| settings.tiering)
    }

    #[test]
    fn local_limits_take_units_and_kafkas_numbers_and_count_only_in_a_tiered_topic() {
        let limits = |age, bytes| {
            let tiering = tiering(&[(ENABLE, "TRUE"), (LOCAL_AGE, age), (LOCAL_BYTES, bytes)]).unwrap().unwrap();
            (tiering.local_age, tiering.local_bytes)
        };
        assert_eq!(limits("1m", "1KiB"), (Some(Duration::from_secs(60)), Some(1024)));
        assert_eq!(limits("60000", "1024"), limits("1m", "1KiB"));
        assert_eq!(limits("-1", "-2"), (None, None));
        assert_eq!(tiering(&[(LOCAL_AGE, "30d")]), Ok(None));
    }

    #[test]
    fn a_local_limit_that_is_wrong_or_above_the_topics_is_refused_by_name() {
        let refusal = |key, value| tiering(&[(ENABLE, "true"), ("retention.bytes", "1GiB"), (key, value)]).unwrap_err();
        assert!(refusal(LOCAL_AGE, "8d").message().contains("local.retention.ms, 8d, is above retention.ms, 7d"));
        assert!(refusal(LOCAL_BYTES, "2GiB").message().contains("is above retention.bytes, 1GiB"));
        assert!(refusal(LOCAL_AGE, "-3").message().contains(LOCAL_AGE));
        assert!(refusal(LOCAL_BYTES, "1GB").message().contains(LOCAL_BYTES));
    }
}
