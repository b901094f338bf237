//! Quotas, by user name. They stand apart from the users, since one who logs in by certificate or token may have no
//! entry there.

use imbl::OrdMap;
use rangelog_peer::messages::control as stored;
use rangelog_protocol::{
    ErrorKind, FormatLevel, Result,
    quota::{Quota, QuotaChange, QuotaEntity, Rate},
};

use super::Metadata;

/// The users that have a quota of their own.
const MAX_QUOTAS: usize = 10_000;

/// Every quota of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quotas {
    default: Quota,
    /// Each has at least one rate.
    users: OrdMap<String, Quota>,
}

impl Quotas {
    /// The bytes a second that a user is held to: its own rate, or else the default.
    pub fn limit(&self, user: &str, rate: Rate) -> Option<u64> {
        self.users.get(user).and_then(|quota| quota.get(rate)).or(self.default.get(rate))
    }

    /// What has been set for exactly this entity.
    pub fn of(&self, entity: &QuotaEntity) -> Quota {
        entity.user().map_or(self.default, |user| self.users.get(user).copied().unwrap_or_default())
    }

    /// The entities that have any rate: the default first, and then the users by name.
    pub fn iter(&self) -> impl Iterator<Item = (QuotaEntity, Quota)> {
        let default = (self.default != Quota::default()).then_some((QuotaEntity::Default, self.default));
        default.into_iter().chain(self.users.iter().map(|(user, &quota)| (QuotaEntity::User(user.clone()), quota)))
    }

    pub(super) fn alter(&mut self, change: &QuotaChange) -> Result<()> {
        let quota = change.applied_to(self.of(change.entity()));
        match change.entity().user() {
            None => self.default = quota,
            Some(user) if quota == Quota::default() => _ = self.users.remove(user),
            Some(user) if self.users.len() >= MAX_QUOTAS && !self.users.contains_key(user) => {
                let why =
                    format!("at most {MAX_QUOTAS} users have quotas of their own; delete some, or use the default");
                return Err(ErrorKind::Conflict.error(why));
            }
            Some(user) => _ = self.users.insert(user.to_owned(), quota),
        }
        Ok(())
    }

    pub(super) fn to_stored(&self) -> Vec<stored::Quota> {
        let stored = |(entity, quota): (QuotaEntity, Quota)| stored::Quota {
            user: entity.user().map(str::to_owned),
            producer_byte_rate: quota.producer_byte_rate,
            consumer_byte_rate: quota.consumer_byte_rate,
        };
        self.iter().map(stored).collect()
    }

    pub(super) fn from_stored(stored: &[stored::Quota]) -> Result<Self> {
        let mut quotas = Self::default();
        stored.iter().try_for_each(|quota| quotas.alter(&quota.try_into()?))?;
        Ok(quotas)
    }
}

impl Metadata {
    /// The quotas.
    pub fn quotas(&self) -> &Quotas {
        &self.quotas
    }

    /// Fails with the error that this change to a quota would get.
    pub fn could_alter_quota(&self, change: &QuotaChange) -> Result<()> {
        self.require_level(FormatLevel::TWO, "a quota")?;
        self.quotas.clone().alter(change)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(quotas: &mut Quotas, user: Option<&str>, rate: Rate, value: Option<u64>) -> Result<()> {
        quotas.alter(&QuotaChange::new(QuotaEntity::named(user.map(str::to_owned)), [(rate, value)])?)
    }

    #[test]
    fn each_rate_is_the_users_own_or_else_the_default_and_survives_a_snapshot() {
        let mut quotas = Quotas::default();
        set(&mut quotas, None, Rate::Producer, Some(10)).unwrap();
        set(&mut quotas, None, Rate::Consumer, Some(20)).unwrap();
        set(&mut quotas, Some("a"), Rate::Producer, Some(99)).unwrap();
        let limits = |user| [Rate::Producer, Rate::Consumer].map(|rate| quotas.limit(user, rate));
        assert_eq!([limits("a"), limits("b")], [[Some(99), Some(20)], [Some(10), Some(20)]]);
        assert_eq!(Quotas::from_stored(&quotas.to_stored()), Ok(quotas));
    }

    #[test]
    fn a_full_table_takes_changes_and_has_room_again_once_a_user_has_no_rate() {
        let mut quotas = Quotas::default();
        (0..MAX_QUOTAS).for_each(|n| set(&mut quotas, Some(&n.to_string()), Rate::Producer, Some(1)).unwrap());
        assert_eq!(set(&mut quotas, Some("a"), Rate::Producer, Some(1)).unwrap_err().kind(), ErrorKind::Conflict);
        set(&mut quotas, Some("0"), Rate::Consumer, Some(1)).unwrap();
        set(&mut quotas, Some("1"), Rate::Producer, None).unwrap();
        set(&mut quotas, Some("a"), Rate::Producer, Some(1)).unwrap();
    }
}
