//! Durations and sizes as people write them: `250ms`, `7d`, `64KiB`.

use std::time::Duration;

use crate::{Result, invalid};

const SIZE_UNITS: [(&str, u64); 5] = [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)];
const TIME_UNITS: [(&str, u128); 5] = [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)];

/// Reads a duration with its unit, such as `250ms`, `5s` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    humantime::parse_duration(text.trim())
        .map_err(|_| invalid(format!("{text:?} is not a duration; write it like 250ms, 5s or 7d")))
}

/// Reads a size: a plain number of bytes, or one with a binary unit such as `64KiB` or `1GiB`.
pub fn parse_size(text: &str) -> Result<u64> {
    let trimmed = text.trim();
    let (digits, unit) = trimmed.split_at(trimmed.find(|c: char| !c.is_ascii_digit()).unwrap_or(trimmed.len()));
    let scale = match unit.trim_start() {
        "" => Some(1),
        unit => SIZE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|&(_, scale)| scale),
    };
    let bytes = digits.parse::<u64>().ok().zip(scale).and_then(|(number, scale)| number.checked_mul(scale));
    bytes.ok_or_else(|| invalid(format!("{text:?} is not a size; write it like 4096, 64KiB or 1GiB")))
}

/// A duration with its unit, or Kafka's plain milliseconds.
pub(crate) fn age(value: &str) -> Result<Duration> {
    value.parse().map(Duration::from_millis).or_else(|_| parse_duration(value))
}

pub(crate) fn positive_age(value: &str) -> Result<Duration> {
    let too_short = || invalid(format!("{value:?} is too short; use at least 1ms"));
    Some(age(value)?).filter(|age| age.as_millis() > 0).ok_or_else(too_short)
}

pub(crate) fn size_within(value: &str, least: u64, most: u64) -> Result<u64> {
    let why = || format!("{value:?} is out of bounds; use {} to {}", format_size(least), format_size(most));
    Some(parse_size(value)?).filter(|size| (least..=most).contains(size)).ok_or_else(|| invalid(why()))
}

/// Writes whole milliseconds in the largest unit that holds them exactly.
pub fn format_duration(duration: Duration) -> String {
    let ms = duration.as_millis();
    let (name, scale) = TIME_UNITS.into_iter().find(|&(_, by)| ms >= by && ms.is_multiple_of(by)).unwrap_or(("ms", 1));
    format!("{}{name}", ms / scale)
}

/// Writes a size in the largest unit that holds it exactly.
pub fn format_size(bytes: u64) -> String {
    let (name, scale) =
        SIZE_UNITS.into_iter().find(|&(_, by)| bytes >= by && bytes.is_multiple_of(by)).unwrap_or(("B", 1));
    format!("{}{name}", bytes / scale)
}

/// The candidate nearest to a mistyped `name`.
pub fn nearest<'a>(name: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    candidates.into_iter().min_by_key(|candidate| strsim::damerau_levenshtein(name, candidate))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_durations_read_back_as_they_are_written() {
        for (text, bytes) in [("0B", 0), ("1025B", 1025), ("64KiB", 65_536), ("3GiB", 3 << 30)] {
            assert_eq!((parse_size(text), format_size(bytes).as_str()), (Ok(bytes), text));
        }
        for (text, ms) in [("0ms", 0), ("250ms", 250), ("90s", 90_000), ("7d", 604_800_000)] {
            let duration = Duration::from_millis(ms);
            assert_eq!((parse_duration(text), format_duration(duration).as_str()), (Ok(duration), text));
        }
    }

    #[test]
    fn a_size_that_is_ambiguous_or_overflows_is_refused() {
        for text in ["", "KiB", "1.5GiB", "64KB", "-1", "99999999999TiB"] {
            assert!(parse_size(text).is_err(), "{text:?}");
        }
    }
}
