//! The kinds of value that settings take, each read from text and written back as text.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf, str::FromStr, time::Duration};

use rangelog_protocol::{
    Error, NodeLabel, Result,
    address::{HostPort, is_wildcard},
    units::{format_duration, format_size, parse_duration, parse_size},
};

use super::{LogFormat, invalid};

const MAX_RACK_LEN: usize = 64;

/// A way of writing values of type `T`, with its bounds.
pub(super) trait Kind<T> {
    fn parse(&self, text: &str) -> Result<T>;

    /// Text that `parse` reads as `value`.
    fn format(&self, value: &T) -> String;

    /// What `parse` accepts, for a person.
    fn accepts(&self) -> String;

    fn refuse(&self, text: &str, fault: &str) -> Error {
        invalid(format!("{text:?} {fault}; use {}", self.accepts()))
    }
}

/// A duration, from the first number of milliseconds to the second.
pub(super) struct Time(pub u64, pub u64);

impl Kind<Duration> for Time {
    fn parse(&self, text: &str) -> Result<Duration> {
        let time = parse_duration(text)?;
        let bounds = Duration::from_millis(self.0)..=Duration::from_millis(self.1);
        bounds.contains(&time).then_some(time).ok_or_else(|| self.refuse(text, "is out of bounds"))
    }

    fn format(&self, time: &Duration) -> String {
        format_duration(*time)
    }

    fn accepts(&self) -> String {
        let [least, most] = [self.0, self.1].map(|ms| format_duration(Duration::from_millis(ms)));
        format!("{least} to {most}")
    }
}

/// A number of bytes, within bounds.
pub(super) struct Size(pub u64, pub u64);

impl<T: Copy + TryFrom<u64> + TryInto<u64>> Kind<T> for Size {
    fn parse(&self, text: &str) -> Result<T> {
        let size = Some(parse_size(text)?).filter(|size| (self.0..=self.1).contains(size));
        size.and_then(|size| size.try_into().ok()).ok_or_else(|| Kind::<T>::refuse(self, text, "is out of bounds"))
    }

    fn format(&self, size: &T) -> String {
        format_size((*size).try_into().unwrap_or(u64::MAX))
    }

    fn accepts(&self) -> String {
        format!("{} to {}", format_size(self.0), format_size(self.1))
    }
}

/// A whole number, within bounds.
pub(super) struct Count(pub u64, pub u64);

impl<T: TryFrom<u64> + ToString> Kind<T> for Count {
    fn parse(&self, text: &str) -> Result<T> {
        let refuse = |fault| Kind::<T>::refuse(self, text, fault);
        let number: i128 = text.parse().map_err(|_| refuse("is not a whole number"))?;
        let count = u64::try_from(number).ok().filter(|count| (self.0..=self.1).contains(count));
        count.and_then(|count| count.try_into().ok()).ok_or_else(|| refuse("is out of bounds"))
    }

    fn format(&self, count: &T) -> String {
        count.to_string()
    }

    fn accepts(&self) -> String {
        format!("{} to {}", self.0, self.1)
    }
}

/// A node's label must fit Kafka's signed broker id.
const LABELS: Count = Count(0, i32::MAX as u64);

/// A node's own label. It may be given as a host name such as `rangelog-2`, so that all nodes can share their settings.
pub(super) struct OwnLabel;

impl Kind<NodeLabel> for OwnLabel {
    fn parse(&self, text: &str) -> Result<NodeLabel> {
        if !text.starts_with(|c: char| c.is_ascii_alphabetic()) {
            return LABELS.parse(text).map(NodeLabel);
        }
        let host = text.split('.').next().unwrap_or_default();
        let (_, number) = host.rsplit_once('-').unwrap_or_default();
        LABELS.parse(number).map(NodeLabel).map_err(|_| self.refuse(text, "does not end in a node's number"))
    }

    fn format(&self, label: &NodeLabel) -> String {
        label.to_string()
    }

    fn accepts(&self) -> String {
        format!("{}, or a host name like rangelog-2", Kind::<u32>::accepts(&LABELS))
    }
}

pub(super) struct LogFormats;

impl Kind<LogFormat> for LogFormats {
    fn parse(&self, text: &str) -> Result<LogFormat> {
        let known =
            [LogFormat::Text, LogFormat::Json].into_iter().find(|it| self.format(it).eq_ignore_ascii_case(text));
        known.ok_or_else(|| self.refuse(text, "is not a format"))
    }

    fn format(&self, format: &LogFormat) -> String {
        match format {
            LogFormat::Text => "text",
            LogFormat::Json => "json",
        }
        .to_owned()
    }

    fn accepts(&self) -> String {
        "text or json".to_owned()
    }
}

pub(super) struct Switch;

impl Kind<bool> for Switch {
    fn parse(&self, text: &str) -> Result<bool> {
        match text.to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err(self.refuse(text, "is neither true nor false")),
        }
    }

    fn format(&self, on: &bool) -> String {
        on.to_string()
    }

    fn accepts(&self) -> String {
        "true or false".to_owned()
    }
}

/// The path of what the word says: a file or a directory.
pub(super) struct PathOf(pub &'static str);

impl Kind<PathBuf> for PathOf {
    fn parse(&self, text: &str) -> Result<PathBuf> {
        match text {
            "" => Err(self.refuse(text, "is empty")),
            // No shell expands it in a file, and a node must not quietly start afresh in a directory named "~".
            _ if text.starts_with('~') => Err(invalid(format!("{text:?} starts with '~'; write the path in full"))),
            _ => Ok(text.into()),
        }
    }

    fn format(&self, path: &PathBuf) -> String {
        path.display().to_string()
    }

    fn accepts(&self) -> String {
        format!("a {}'s path", self.0)
    }
}

pub(super) struct Rack;

impl Kind<String> for Rack {
    fn parse(&self, text: &str) -> Result<String> {
        let is_name = text.chars().count() <= MAX_RACK_LEN && !text.contains(char::is_control);
        is_name.then(|| text.to_owned()).ok_or_else(|| self.refuse(text, "is not a rack's name"))
    }

    fn format(&self, name: &String) -> String {
        name.clone()
    }

    fn accepts(&self) -> String {
        format!("up to {MAX_RACK_LEN} printable characters")
    }
}

/// A `HOST:PORT`.
pub(super) enum Address {
    /// One to bind, so a wildcard host and port 0 make sense.
    Listening,
    /// One that others are to connect to.
    Reachable,
}

impl Kind<String> for Address {
    fn parse(&self, text: &str) -> Result<String> {
        match (HostPort::parse(text).map(|address| address.port), self) {
            (None, _) => Err(self.refuse(text, "is not an address")),
            (Some(0), Self::Reachable) => Err(invalid(format!("nobody can connect to {text:?}; name its port"))),
            (Some(_), Self::Reachable) if is_wildcard(text) => Err(invalid(format!(
                "{text:?} is a wildcard, which leads whoever connects to their own machine; \
                 use a name or an address by which others reach that node"
            ))),
            (Some(_), _) => Ok(text.to_owned()),
        }
    }

    fn format(&self, address: &String) -> String {
        address.clone()
    }

    fn accepts(&self) -> String {
        "HOST:PORT".to_owned()
    }
}

/// Another kind of value, or none: that is written as the given word, or as nothing.
pub(super) struct Optional<K>(pub K, pub &'static str);

impl<T, K: Kind<T>> Kind<Option<T>> for Optional<K> {
    fn parse(&self, text: &str) -> Result<Option<T>> {
        (!text.is_empty() && text != self.1).then(|| self.0.parse(text)).transpose()
    }

    fn format(&self, value: &Option<T>) -> String {
        value.as_ref().map_or_else(|| self.1.to_owned(), |value| self.0.format(value))
    }

    fn accepts(&self) -> String {
        if self.1.is_empty() { self.0.accepts() } else { format!("{} or {}", self.0.accepts(), self.1) }
    }
}

/// Labels with their peer addresses.
pub(super) struct Founders;

impl Kind<BTreeMap<NodeLabel, String>> for Founders {
    fn parse(&self, text: &str) -> Result<BTreeMap<NodeLabel, String>> {
        let mut founders = BTreeMap::new();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (label, address) = entry.split_once('=').ok_or_else(|| self.refuse(entry, "has no node id"))?;
            let label = NodeLabel(LABELS.parse(label.trim())?);
            let address = Address::Reachable.parse(address.trim())?;
            if founders.values().any(|other| *other == address) {
                return Err(invalid(format!("{address} is named twice; give each node its own peer address")));
            }
            if founders.insert(label, address).is_some() {
                return Err(invalid(format!("node {label} is named twice; give each node its own id")));
            }
        }
        Ok(founders)
    }

    fn format(&self, founders: &BTreeMap<NodeLabel, String>) -> String {
        founders.iter().map(|(label, address)| format!("{label}={address}")).collect::<Vec<_>>().join(",")
    }

    fn accepts(&self) -> String {
        "ID=HOST:PORT,ID=HOST:PORT,...".to_owned()
    }
}

/// A type that parses and prints itself, with the words that say what it accepts.
pub(super) struct Parsed(pub &'static str);

impl<T: FromStr<Err = Error> + Display> Kind<T> for Parsed {
    fn parse(&self, text: &str) -> Result<T> {
        text.parse()
    }

    fn format(&self, value: &T) -> String {
        value.to_string()
    }

    fn accepts(&self) -> String {
        self.0.to_owned()
    }
}

/// Text that is compared with a token's, exactly as it is.
pub(super) struct Exact;

impl Kind<String> for Exact {
    fn parse(&self, text: &str) -> Result<String> {
        Ok(text.to_owned())
    }

    fn format(&self, text: &String) -> String {
        text.clone()
    }

    fn accepts(&self) -> String {
        "text".to_owned()
    }
}

/// Several texts like [`Exact`], with commas between them.
pub(super) struct AnyOf;

impl Kind<Vec<String>> for AnyOf {
    fn parse(&self, text: &str) -> Result<Vec<String>> {
        Ok(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned).collect())
    }

    fn format(&self, items: &Vec<String>) -> String {
        items.join(",")
    }

    fn accepts(&self) -> String {
        "NAME,...".to_owned()
    }
}
