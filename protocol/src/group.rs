//! A group's settings. The names are Kafka's, but for `share.key.ordered` and `share.dead.letter`.

use std::{collections::BTreeMap, str::FromStr, time::Duration};

use crate::{
    Result, invalid,
    kafka_settings::{KafkaSetting, SWITCH, Takes, since_level_two as setting},
    topic::check_name,
    units::{age, nearest, parse_duration},
};

/// Kafka's clients keep each of these times in 32 bits, and nothing is gained by waiting longer.
const MAX_TIME: Duration = Duration::from_secs(86_400);
/// A topic's name is the longest value that makes sense.
const MAX_VALUE_BYTES: usize = 255;

const START: &str = "share.auto.offset.reset";
const DEAD_LETTER: &str = "share.dead.letter";
const DEAD_LETTER_TOPIC: &str = "errors.deadletterqueue.topic.name";
const COPIES_RECORD: &str = "errors.deadletterqueue.copy.record.enable";
const ATTEMPTS: &str = "share.delivery.count.limit";
const ISOLATION: &str = "share.isolation.level";
const KEY_ORDERED: &str = "share.key.ordered";
const MAX_LEASES: &str = "share.partition.max.record.locks";
const LEASE: &str = "share.record.lock.duration.ms";
const RENEWS: &str = "share.renew.acknowledge.enable";

/// Every setting of a group, by name.
pub const GROUP_SETTINGS: &[KafkaSetting] = &[
    // Kafka waits this long between two assignments. Here none waits, so any value is honoured.
    setting("consumer.assignment.interval.ms", "1000", Takes::Age(0)),
    setting("consumer.heartbeat.interval.ms", "5000", Takes::Age(10)),
    setting("consumer.session.timeout.ms", "45000", Takes::Age(100)),
    setting(COPIES_RECORD, "false", SWITCH),
    setting(DEAD_LETTER_TOPIC, "", Takes::Anything),
    setting("share.assignment.interval.ms", "1000", Takes::Age(0)),
    setting(START, "latest", Takes::Anything),
    setting(DEAD_LETTER, "false", SWITCH),
    setting(ATTEMPTS, "5", Takes::Between(1, i16::MAX as i64)),
    setting("share.heartbeat.interval.ms", "5000", Takes::Age(10)),
    setting(ISOLATION, "read_uncommitted", Takes::OneOf(&["read_uncommitted", "read_committed"])),
    setting(KEY_ORDERED, "false", SWITCH),
    setting(MAX_LEASES, "2000", Takes::Between(1, 100_000)),
    setting(LEASE, "30000", Takes::Age(100)),
    setting(RENEWS, "true", SWITCH),
    setting("share.session.timeout.ms", "45000", Takes::Age(100)),
];

/// How the members of one group are treated. A group has settings whether or not it exists.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupSettings {
    /// What has been set, as it was written.
    pub overrides: BTreeMap<String, String>,
    /// For members with `group.protocol=consumer`.
    pub consumer: Liveness,
    /// For the members of a share group.
    pub share: Liveness,
    /// How a share group hands out records.
    pub sharing: Sharing,
}

/// How a member shows that it is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Liveness {
    /// How often it is asked to send a heartbeat.
    pub heartbeat_interval: Duration,
    /// How long after its last heartbeat it is removed.
    pub session_timeout: Duration,
}

/// How a share group hands out records.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sharing {
    /// Where it begins a topic.
    pub start: ShareStart,
    /// How long a member has a record to itself.
    pub lease: Duration,
    /// Whether a member may renew a lease.
    pub allows_renewal: bool,
    /// How often a record is delivered at most.
    pub attempts: u32,
    /// The most records of one partition that are leased at once.
    pub max_leases: usize,
    /// Whether records of open and of aborted transactions are withheld.
    pub reads_committed: bool,
    /// Whether a key's records are delivered in order, one at a time.
    pub is_key_ordered: bool,
    /// What becomes of a record that is rejected, or has had all its attempts.
    pub dead_letters: DeadLetters,
}

/// Where a share group begins a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShareStart {
    /// At the oldest record.
    Earliest,
    /// After the newest record.
    Latest,
    /// At the first record that is no older than this.
    Ago(Duration),
}

/// What becomes of the records that a group gives up on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeadLetters {
    /// They stay in their topic, and the group passes on.
    Dropped,
    /// They are copied to their topic's own dead-letter topic, as a queue's are.
    Beside,
    /// They are reported in this topic, as in KIP-1191.
    Reported {
        /// Its name.
        topic: String,
        /// Whether a report has the record's key and value.
        copies_record: bool,
    },
}

impl GroupSettings {
    /// The settings with these changes made. An empty value stands for the default.
    pub fn altered<'a>(&self, changes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut overrides = self.overrides.clone();
        for (key, value) in changes {
            let setting = named(key)?;
            match value.trim() {
                "" => overrides.remove(key),
                value => {
                    check(setting, value).map_err(|error| error.context(format_args!("group setting {key:?}")))?;
                    overrides.insert(key.to_owned(), value.to_owned())
                }
            };
        }
        Self::of(overrides)
    }

    /// Every setting with its value, as Kafka's clients expect it.
    pub fn values(&self) -> impl Iterator<Item = (&'static KafkaSetting, String)> {
        GROUP_SETTINGS.iter().map(|setting| (setting, setting.plain(value_in(&self.overrides, setting.key))))
    }

    /// Each of `overrides` has been checked by itself.
    fn of(overrides: BTreeMap<String, String>) -> Result<Self> {
        let value = |key: &str| value_in(&overrides, key);
        let is_on = |key| value(key).eq_ignore_ascii_case("true");
        let liveness = |kind| {
            let [interval, timeout] = ["heartbeat.interval.ms", "session.timeout.ms"].map(|it| format!("{kind}.{it}"));
            let (heartbeat_interval, session_timeout) = (age(value(&interval))?, age(value(&timeout))?);
            if heartbeat_interval >= session_timeout {
                let (often, long) = (heartbeat_interval.as_millis(), session_timeout.as_millis());
                return Err(invalid(format!("{interval}, {often}, is not below {timeout}, {long}; change one")));
            }
            Ok(Liveness { heartbeat_interval, session_timeout })
        };
        let dead_letters = match (value(DEAD_LETTER_TOPIC), is_on(DEAD_LETTER)) {
            ("", false) => DeadLetters::Dropped,
            ("", true) => DeadLetters::Beside,
            (topic, false) => DeadLetters::Reported { topic: topic.to_owned(), copies_record: is_on(COPIES_RECORD) },
            (_, true) => return Err(invalid(format!("{DEAD_LETTER} and {DEAD_LETTER_TOPIC} are both set; use one"))),
        };
        let count = |key| value(key).parse::<u32>().expect("the value has been checked");
        let sharing = Sharing {
            start: value(START).parse()?,
            lease: age(value(LEASE))?,
            allows_renewal: is_on(RENEWS),
            attempts: count(ATTEMPTS),
            max_leases: count(MAX_LEASES) as usize,
            reads_committed: value(ISOLATION).eq_ignore_ascii_case("read_committed"),
            is_key_ordered: is_on(KEY_ORDERED),
            dead_letters,
        };
        Ok(Self { consumer: liveness("consumer")?, share: liveness("share")?, sharing, overrides })
    }
}

impl Default for GroupSettings {
    fn default() -> Self {
        Self::of(BTreeMap::new()).expect("the defaults agree")
    }
}

impl FromStr for ShareStart {
    type Err = crate::Error;

    fn from_str(text: &str) -> Result<Self> {
        let start = match &*text.to_ascii_lowercase() {
            "earliest" => Some(Self::Earliest),
            "latest" => Some(Self::Latest),
            other => other.strip_prefix("by_duration:").and_then(iso_duration).map(Self::Ago),
        };
        start.ok_or_else(|| invalid(format!("{text:?} is not accepted: use earliest, latest or by_duration:PT2H30M")))
    }
}

/// Days, hours, minutes and seconds, as in `p1dt2h3m4.5s`. Before the `t`, an `m` would mean months.
fn iso_duration(text: &str) -> Option<Duration> {
    let rest = text.strip_prefix('p')?;
    let (days, time) = rest.split_once('t').unwrap_or((rest, ""));
    let has_only = |part: &str, units| part.chars().all(|it| it.is_ascii_digit() || str::contains(units, it));
    let is_legal = has_only(days, "d") && has_only(time, "hms.") && !time.contains("ms");
    parse_duration(&[days, time].concat()).ok().filter(|_| is_legal)
}

fn named(key: &str) -> Result<&'static KafkaSetting> {
    GROUP_SETTINGS.iter().find(|setting| setting.key == key).ok_or_else(|| {
        let key = &key[..key.floor_char_boundary(MAX_VALUE_BYTES)];
        let nearest = nearest(key, GROUP_SETTINGS.iter().map(|setting| setting.key)).unwrap_or_default();
        invalid(format!("there is no group setting {key:?}; the nearest is {nearest}"))
    })
}

fn check(setting: &KafkaSetting, value: &str) -> Result<()> {
    if value.len() > MAX_VALUE_BYTES {
        return Err(invalid(format!("a value has at most {MAX_VALUE_BYTES} bytes")));
    }
    setting.check(value)?;
    match (setting.key, setting.takes) {
        (START, _) => value.parse::<ShareStart>().map(drop),
        (DEAD_LETTER_TOPIC, _) if value.starts_with("__") => Err(invalid("such a name is for Kafka's internal topics")),
        (DEAD_LETTER_TOPIC, _) => check_name(value),
        (_, Takes::Age(_)) if age(value)? > MAX_TIME => Err(invalid(format!("{value:?} is too long; use at most 1d"))),
        _ => Ok(()),
    }
}

fn value_in<'a>(overrides: &'a BTreeMap<String, String>, key: &str) -> &'a str {
    overrides.get(key).map_or(named(key).expect("the key is one of ours").default, String::as_str)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(changes: &[(&str, &str)]) -> Result<GroupSettings> {
        GroupSettings::default().altered(changes.iter().copied())
    }

    #[test]
    fn the_defaults_are_kafkas_and_an_empty_value_brings_one_back() {
        let defaults = GroupSettings::default();
        let Sharing { start, lease, attempts, dead_letters, .. } = defaults.sharing.clone();
        assert_eq!((start, lease.as_secs(), attempts, dead_letters), (ShareStart::Latest, 30, 5, DeadLetters::Dropped));
        let changed = with(&[(LEASE, " 2s "), (KEY_ORDERED, "TRUE")]).unwrap();
        assert_eq!((changed.sharing.lease.as_secs(), changed.sharing.is_key_ordered), (2, true));
        assert!(changed.values().any(|(setting, value)| setting.key == LEASE && value == "2000"));
        assert_eq!(changed.altered([(LEASE, ""), (KEY_ORDERED, "")]), Ok(defaults));
    }

    #[test]
    fn a_start_by_duration_is_written_as_in_java() {
        for (text, ms) in [("PT2H30M", 9_000_000), ("P1D", 86_400_000), ("p1dt1.5s", 86_401_500), ("PT0S", 0)] {
            assert_eq!(format!("by_duration:{text}").parse(), Ok(ShareStart::Ago(Duration::from_millis(ms))));
        }
        for text in ["", "P", "2h", "P1M", "PT1D", "PT-1H", "PT5MS", "PT5"] {
            assert!(format!("by_duration:{text}").parse::<ShareStart>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_refusal_names_the_setting() {
        for (changes, named) in [
            (&[("share.key.orderd", "true")][..], KEY_ORDERED),
            (&[(KEY_ORDERED, "yes")], KEY_ORDERED),
            (&[(LEASE, "2d")], LEASE),
            (&[(START, "none")], START),
            (&[(DEAD_LETTER_TOPIC, "a b")], DEAD_LETTER_TOPIC),
            (&[(DEAD_LETTER_TOPIC, "dlq"), (DEAD_LETTER, "true")], DEAD_LETTER),
            (&[("consumer.session.timeout.ms", "5000")], "consumer.heartbeat.interval.ms"),
        ] {
            assert!(with(changes).unwrap_err().message().contains(named), "{changes:?}");
        }
    }
}
