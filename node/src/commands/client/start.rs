//! Reads `--from`: `start`, `end`, a time, or a cursor.

use std::time::SystemTime;

use anyhow::{Context, bail};
use rangelog_client::Start;

/// A smaller number would be a time before 1973. It is more likely an offset, a date or a count of seconds.
const EARLIEST_NUMBER: i64 = 100_000_000_000;

pub(super) fn parse(text: &str) -> anyhow::Result<Start> {
    parse_at(text.trim(), epoch_ms(SystemTime::now()).unwrap_or(0))
}

fn parse_at(text: &str, now_ms: i64) -> anyhow::Result<Start> {
    match text {
        "start" => Ok(Start::Beginning),
        "end" => Ok(Start::End),
        "beginning" | "earliest" | "oldest" => bail!("write start"),
        "latest" | "newest" | "now" => bail!("write end"),
        _ if text.parse().is_ok_and(|number: i64| (1..EARLIEST_NUMBER).contains(&number)) => bail!(
            "a plain number is milliseconds since 1970, and this one is too small for that; write a date like \
             2026-01-31, or name an offset with --range and --offset"
        ),
        // A cursor never begins with a digit.
        _ if text.starts_with(|c: char| c.is_ascii_digit()) => time(text, now_ms).map(Start::Time).context(
            "not a time; write it like 2026-01-31T09:00:00Z, 2026-01-31, 15m (that long ago), or milliseconds since 1970",
        ),
        _ => Ok(Start::Cursor(text.to_owned())),
    }
}

fn time(text: &str, now_ms: i64) -> Option<i64> {
    let ago = || now_ms.checked_sub(humantime::parse_duration(text).ok()?.as_millis().try_into().ok()?);
    text.parse().ok().or_else(|| date(text)).or_else(ago)
}

/// RFC 3339, with the time of day and the zone optional. Without a zone it is UTC.
fn date(text: &str) -> Option<i64> {
    let (local, east_minutes) = match text.rfind(['+', '-']).filter(|&sign| sign > "2026-01-31".len()) {
        Some(sign) => {
            let (hours, minutes) = text[sign + 1..].split_once(':')?;
            let minutes = i64::from(hours.parse::<u8>().ok()?) * 60 + i64::from(minutes.parse::<u8>().ok()?);
            (&text[..sign], if text[sign..].starts_with('-') { -minutes } else { minutes })
        }
        None => (text.trim_end_matches('Z'), 0),
    };
    let parse = |rest| humantime::parse_rfc3339_weak(&format!("{local}{rest}")).ok();
    Some(epoch_ms(["", ":00", "T00:00:00"].into_iter().find_map(parse)?)? - east_minutes * 60_000)
}

fn epoch_ms(time: SystemTime) -> Option<i64> {
    time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOON: i64 = 1_798_200_000_000;

    #[test]
    fn every_spelling_of_one_time_means_the_same() {
        for text in [
            "1798200000000",
            "2026-12-25T12:00:00Z",
            "2026-12-25T12:00:00.000Z",
            "2026-12-25 12:00",
            "2026-12-25T17:30:00+05:30",
            "2026-12-25T04:00:00-08:00",
            "1h 30m",
        ] {
            assert_eq!(parse_at(text, NOON + 90 * 60_000).ok(), Some(Start::Time(NOON)), "{text}");
        }
        assert_eq!(parse_at("2026-12-25", 0).ok(), Some(Start::Time(NOON - 12 * 3_600_000)));
    }

    #[test]
    fn a_time_that_could_mean_several_things_is_refused() {
        for text in [
            "3",
            "20261226",
            "1798200000",
            "beginning",
            "01/02/2026",
            "2026-13-01",
            "12:00",
            "2026-12-25T12:00:00+5",
            "2026-12-25T12:00:00é",
        ] {
            assert!(parse_at(text, NOON).is_err(), "{text}");
        }
    }
}
