//! What quotas there are, whose they can be, and which values they take. The names are Kafka's.

use std::{collections::BTreeMap, fmt, str::FromStr};

use crate::{Error, Result, api, invalid};

/// Enough for a certificate's distinguished name.
const MAX_NAME_BYTES: usize = 1024;
/// Kafka's clients keep a rate in a signed number.
const MAX_RATE: u64 = i64::MAX as u64;
/// What is quoted of an unknown rate's name, which a client may make as long as a request.
const MAX_QUOTED_BYTES: usize = 64;

/// What a quota limits, in bytes a second through each node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Rate {
    /// `producer_byte_rate`: the requests that carry records to a node.
    Producer,
    /// `consumer_byte_rate`: the records that a node sends to readers, subscribers and workers.
    Consumer,
}

impl Rate {
    /// Every rate that is enforced.
    pub const ALL: &[Self] = &[Self::Producer, Self::Consumer];

    /// Its name in commands, in the API and in Kafka's protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Producer => "producer_byte_rate",
            Self::Consumer => "consumer_byte_rate",
        }
    }
}

impl FromStr for Rate {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.iter().copied().find(|rate| rate.name() == name).ok_or_else(|| {
            let name = &name[..name.floor_char_boundary(MAX_QUOTED_BYTES)];
            invalid(format!("{name:?} is not a quota that is enforced; use producer_byte_rate or consumer_byte_rate"))
        })
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Whose a quota is.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum QuotaEntity {
    /// Each user that has no such rate of its own. Users do not share it.
    Default,
    /// The user of this name, who need not exist.
    User(String),
}

impl QuotaEntity {
    /// The default is the entity without a name, as in Kafka.
    pub fn named(user: Option<String>) -> Self {
        user.map_or(Self::Default, Self::User)
    }

    /// The user's name, unless this is the default.
    pub fn user(&self) -> Option<&str> {
        match self {
            Self::Default => None,
            Self::User(name) => Some(name),
        }
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("the default user"),
            Self::User(name) => write!(f, "user {name:?}"),
        }
    }
}

/// The rates of one entity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Quota {
    /// See [`Rate::Producer`].
    pub producer_byte_rate: Option<u64>,
    /// See [`Rate::Consumer`].
    pub consumer_byte_rate: Option<u64>,
}

impl Quota {
    /// One rate, if it is set.
    pub fn get(self, rate: Rate) -> Option<u64> {
        match rate {
            Rate::Producer => self.producer_byte_rate,
            Rate::Consumer => self.consumer_byte_rate,
        }
    }

    /// The same, with one rate set or removed.
    #[must_use]
    pub fn with(self, rate: Rate, value: Option<u64>) -> Self {
        match rate {
            Rate::Producer => Self { producer_byte_rate: value, ..self },
            Rate::Consumer => Self { consumer_byte_rate: value, ..self },
        }
    }

    /// The rates that are set.
    pub fn rates(self) -> impl Iterator<Item = (Rate, u64)> {
        Rate::ALL.iter().filter_map(move |&rate| Some((rate, self.get(rate)?)))
    }
}

/// A change to one entity's quota that has been checked. Rates that it does not name stay as they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaChange {
    entity: QuotaEntity,
    /// `None` removes a rate.
    rates: BTreeMap<Rate, Option<u64>>,
}

impl QuotaChange {
    /// Sets each rate that has a value, and removes each that has none.
    pub fn new(entity: QuotaEntity, changes: impl IntoIterator<Item = (Rate, Option<u64>)>) -> Result<Self> {
        let is_legal = |name: &str| (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
        if !entity.user().is_none_or(is_legal) {
            return Err(invalid(format!("a user's name is 1 to {MAX_NAME_BYTES} bytes, with no control characters")));
        }
        let mut rates = BTreeMap::new();
        for (rate, value) in changes {
            if value.is_some_and(|value| !(1..=MAX_RATE).contains(&value)) {
                return Err(invalid(format!("{rate} is 1 to {MAX_RATE} bytes a second; delete it to lift the limit")));
            }
            if rates.insert(rate, value).is_some() {
                return Err(invalid(format!("{rate} is named twice")));
            }
        }
        Ok(Self { entity, rates })
    }

    /// Whose quota it changes.
    pub fn entity(&self) -> &QuotaEntity {
        &self.entity
    }

    /// What becomes of a rate: nothing, its removal, or a new value.
    pub fn of(&self, rate: Rate) -> Option<Option<u64>> {
        self.rates.get(&rate).copied()
    }

    /// What it makes of `quota`.
    pub fn applied_to(&self, quota: Quota) -> Quota {
        self.rates.iter().fold(quota, |quota, (&rate, &value)| quota.with(rate, value))
    }
}

impl fmt::Display for QuotaChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "alter the quota of {}:", self.entity)?;
        self.rates.iter().try_for_each(|(rate, value)| match value {
            Some(value) => write!(f, " {rate}={value}"),
            None => write!(f, " {rate}=none"),
        })
    }
}

impl TryFrom<api::AlterQuotaRequest> for QuotaChange {
    type Error = Error;

    fn try_from(api::AlterQuotaRequest { user, default, set, remove }: api::AlterQuotaRequest) -> Result<Self> {
        let entity = match (user.is_empty(), default) {
            (true, true) => QuotaEntity::Default,
            (false, false) => QuotaEntity::User(user),
            _ => return Err(invalid("a quota is for a user or is the default; name one of the two")),
        };
        let set = set.iter().map(|(name, &value)| Ok((name.parse()?, Some(value))));
        let removed = remove.iter().map(|name| Ok((name.parse()?, None)));
        Self::new(entity, set.chain(removed).collect::<Result<Vec<_>>>()?)
    }
}

impl From<&QuotaChange> for api::AlterQuotaRequest {
    fn from(QuotaChange { entity, rates }: &QuotaChange) -> Self {
        Self {
            user: entity.user().unwrap_or_default().to_owned(),
            default: *entity == QuotaEntity::Default,
            set: rates.iter().filter_map(|(rate, &value)| Some((rate.to_string(), value?))).collect(),
            remove: rates.iter().filter(|(_, value)| value.is_none()).map(|(rate, _)| rate.to_string()).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(user: &str) -> QuotaEntity {
        QuotaEntity::User(user.to_owned())
    }

    #[test]
    fn a_change_is_the_same_after_the_api_and_after_the_log() {
        for entity in [QuotaEntity::Default, of("CN=billing,O=Example Ltd")] {
            for rates in [vec![(Rate::Producer, Some(5))], vec![(Rate::Producer, None), (Rate::Consumer, Some(1))]] {
                let change = QuotaChange::new(entity.clone(), rates).unwrap();
                assert_eq!(QuotaChange::try_from(api::AlterQuotaRequest::from(&change)).as_ref(), Ok(&change));
            }
        }
    }

    #[test]
    fn a_rate_of_zero_and_a_missing_name_are_refused_rather_than_taken_for_a_removal_and_the_default() {
        assert!(QuotaChange::new(of("a"), [(Rate::Producer, Some(0))]).is_err());
        assert!(QuotaChange::new(of(""), []).is_err());
        assert!(QuotaChange::try_from(api::AlterQuotaRequest::default()).is_err());
    }
}
