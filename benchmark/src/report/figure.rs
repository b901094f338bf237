//! A measured number with its unit.

use std::{fmt, time::Duration};

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Count,
    Number,
    Ratio,
    Seconds,
    Bytes,
    BytesPerSecond,
    /// CPU time over time, shown as a percentage of one core.
    Cores,
}

impl Unit {
    /// What a JSON key ends in.
    pub(super) fn suffix(self) -> &'static str {
        match self {
            Self::Count | Self::Number | Self::Ratio => "",
            Self::Seconds => "_seconds",
            Self::Bytes => "_bytes",
            Self::BytesPerSecond => "_bytes_per_second",
            Self::Cores => "_cores",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    pub unit: Unit,
    /// `None` if it was not measured.
    pub value: Option<f64>,
    /// The measurement was stopped early, so the true value is higher.
    pub is_cut_off: bool,
}

impl Figure {
    pub fn new(unit: Unit, value: impl Into<Option<f64>>) -> Self {
        Self { unit, value: value.into().filter(|value| value.is_finite()), is_cut_off: false }
    }

    pub fn bytes(bytes: impl Into<Option<u64>>) -> Self {
        Self::new(Unit::Bytes, bytes.into().map(|bytes| bytes as f64))
    }

    pub fn cut_off(self, is_cut_off: bool) -> Self {
        Self { is_cut_off, ..self }
    }

    /// How many times `other` this is. Nothing can be said of a ratio to a figure that was cut off.
    pub fn over(self, other: Self) -> Self {
        let ratio = self.value.zip(other.value).filter(|_| !other.is_cut_off).map(|(this, other)| this / other);
        Self::new(Unit::Ratio, ratio).cut_off(self.is_cut_off)
    }

    pub(super) fn to_json(self) -> Value {
        match self.unit {
            Unit::Count | Unit::Bytes | Unit::BytesPerSecond => json!(self.value.map(|value| value.round() as i64)),
            _ => json!(self.value),
        }
    }
}

impl From<Option<Duration>> for Figure {
    fn from(duration: Option<Duration>) -> Self {
        Self::new(Unit::Seconds, duration.map(|duration| duration.as_secs_f64()))
    }
}

impl From<u64> for Figure {
    fn from(count: u64) -> Self {
        Self::new(Unit::Count, count as f64)
    }
}

impl From<u32> for Figure {
    fn from(count: u32) -> Self {
        u64::from(count).into()
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const TIMES: [(f64, &str); 3] = [(1.0, " s"), (1e-3, " ms"), (1e-6, " µs")];
        const SIZES: [(f64, &str); 4] =
            [(1_073_741_824.0, " GiB"), (1_048_576.0, " MiB"), (1024.0, " KiB"), (1.0, " B")];

        let Some(value) = self.value else { return f.write_str("-") };
        let text = match self.unit {
            Unit::Count => grouped(value),
            Unit::Number => three_digits(value),
            Unit::Ratio => three_digits(value) + "×",
            Unit::Seconds => scaled(value, &TIMES),
            Unit::Bytes => scaled(value, &SIZES),
            Unit::BytesPerSecond => scaled(value, &SIZES) + "/s",
            Unit::Cores => grouped(value * 100.0) + "%",
        };
        write!(f, "{}{text}", if self.is_cut_off { "> " } else { "" })
    }
}

/// `value` in the largest of `units` that it reaches.
fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    let (scale, name) = units.iter().find(|(scale, _)| value.abs() >= *scale).unwrap_or(&units[units.len() - 1]);
    three_digits(value / scale) + name
}

fn three_digits(value: f64) -> String {
    let decimals = match value.abs() {
        100.0.. => return grouped(value),
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

fn grouped(value: f64) -> String {
    let sign = if value < 0.0 { "-" } else { "" };
    format!("{sign}{}", indicatif::HumanCount(value.abs().round() as u64))
}
