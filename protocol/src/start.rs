//! Reads a place in a topic as people write it: `start`, `end`, a time, a cursor or an offset.

use std::time::SystemTime;

use crate::{
    Result,
    api::{Edge, read_request::From, reset_group_request::To},
    invalid,
};

/// A smaller number would be a time before 1973. It is more likely an offset, a date or a count of seconds.
const EARLIEST_NUMBER: i64 = 100_000_000_000;

/// Where a read begins.
pub fn parse_from(text: &str, now_ms: i64) -> Result<From> {
    match text.trim() {
        "start" => Ok(From::Edge(Edge::Start.into())),
        "end" => Ok(From::Edge(Edge::End.into())),
        "beginning" | "earliest" | "oldest" => Err(invalid("write start")),
        "latest" | "newest" | "now" => Err(invalid("write end")),
        // A cursor never begins with a digit.
        text if text.starts_with(|c: char| c.is_ascii_digit()) => parse_time(text, now_ms).map(From::Timestamp),
        word if word.bytes().all(|it| it.is_ascii_lowercase()) => {
            Err(invalid("write start, end, a cursor, or a time like 2026-01-31T09:00:00Z or 15m (that long ago)"))
        }
        cursor => Ok(From::Cursor(cursor.to_owned())),
    }
}

/// Where a group is reset to. Here a plain number is an offset.
pub fn parse_to(text: &str, now_ms: i64) -> Result<To> {
    match (text.trim().parse(), parse_from(text, now_ms)) {
        (Ok(offset), _) => Ok(To::Offset(offset)),
        (_, Ok(From::Edge(edge))) => Ok(To::Edge(edge)),
        (_, Ok(From::Timestamp(timestamp))) => Ok(To::Timestamp(timestamp)),
        _ => Err(invalid(
            "write start, end, an offset, or a time like 2026-01-31T09:00:00Z, 2026-01-31 or 15m (that long ago)",
        )),
    }
}

/// In milliseconds since 1970.
pub fn parse_time(text: &str, now_ms: i64) -> Result<i64> {
    let text = text.trim();
    if text.parse().is_ok_and(|number: i64| (1..EARLIEST_NUMBER).contains(&number)) {
        return Err(invalid(
            "a plain number is milliseconds since 1970, and this one is too small for that; write a date like \
             2026-01-31, or name an offset with --range and --offset",
        ));
    }
    let forms = "2026-01-31T09:00:00Z, 2026-01-31, 15m (that long ago), or milliseconds since 1970";
    time(text, now_ms).ok_or_else(|| invalid(format!("not a time; write it like {forms}")))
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
            assert_eq!(parse_from(text, NOON + 90 * 60_000).ok(), Some(From::Timestamp(NOON)), "{text}");
        }
        assert_eq!(parse_from("2026-12-25", 0).ok(), Some(From::Timestamp(NOON - 12 * 3_600_000)));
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
            assert!(parse_from(text, NOON).is_err(), "{text}");
        }
    }

    #[test]
    fn a_reset_takes_a_plain_number_for_an_offset_and_refuses_a_misspelt_word() {
        assert_eq!(parse_to("1000", 0), Ok(To::Offset(1000)));
        assert_eq!(parse_to("1970-01-02", 0), Ok(To::Timestamp(86_400_000)));
        assert!(["begin", "-1", "1.5", ""].into_iter().all(|text| parse_to(text, 0).is_err()));
    }
}
