//! Users, with the hashes of their passwords and their grants.
//!
//! Invariant: a cluster that has had an administrator with a password keeps one.

#[cfg(test)]
mod tests;
mod user;

use std::{net::IpAddr, sync::Arc};

use rangelog_peer::messages::control::{Secret, UserCommand, user_command::Change};
use rangelog_protocol::{
    Error, ErrorKind, FormatLevel, Result,
    access::{EVERYONE, Verdict, Wanted, check_user_name},
};

pub use self::user::User;
use self::user::loaded;
use super::{Metadata, meaningless_command};
use crate::credential::{Credential, Hash};

const MAX_USERS: usize = 10_000;

impl Metadata {
    /// The user with this name.
    pub fn user(&self, name: &str) -> Option<&Arc<User>> {
        self.users.get(name)
    }

    /// Every user, by name.
    pub fn users(&self) -> impl Iterator<Item = &Arc<User>> {
        self.users.values()
    }

    /// What the grants of `name`, which need not be a user's, and those of everyone say to a client at `from`. No ACL
    /// denies an administrator, as none does a super user of Kafka.
    pub fn judge(&self, name: &str, from: IpAddr, wanted: Wanted<'_>) -> Verdict {
        let own = self.user(name);
        if own.is_some_and(|user| user.is_administrator) {
            return Verdict::Allowed;
        }
        wanted.judge(own.into_iter().chain(self.user(EVERYONE)).flat_map(|user| &user.grants), from)
    }

    /// Whether a user was added, changed or deleted between `since` and this snapshot.
    pub fn has_changed_users(&self, since: &Metadata) -> bool {
        since.users.diff(&self.users).next().is_some()
    }

    /// A secret that all nodes share and no client is told. It is for making up the salts of users who do not exist.
    pub fn decoy_key(&self) -> &[u8] {
        &self.decoy_key
    }

    /// Whether anyone could manage users with a password.
    pub fn has_administrator(&self) -> bool {
        self.users().any(|user| user.is_administrator_with_password())
    }

    pub(super) fn change_user(&mut self, command: &UserCommand) -> Result<()> {
        let UserCommand { name, change, decoy_key, spares_administrators } = command;
        check_user_name(name)?;
        let user = match change.as_ref().ok_or_else(meaningless_command)? {
            Change::AddFirstAdministrator(_) if self.has_administrator() => return Ok(()),
            change => self.changed_user(name, change)?.checked()?,
        };
        // The proposing node has checked this too, but the user may have become an administrator since.
        let alters = |before: &Arc<User>| before.credentials != user.credentials || !user.is_administrator;
        if *spares_administrators && self.user(name).is_some_and(|before| before.is_administrator && alters(before)) {
            return Err(ErrorKind::PermissionDenied.error("only an administrator may change an administrator"));
        }
        let is_last = || !self.users().any(|other| other.name != *name && other.is_administrator_with_password());
        if !user.is_administrator_with_password() && self.has_administrator() && is_last() {
            return Err(conflict(format!("user {name} is the last administrator with a password; add another first")));
        }
        if user.is_vacant() {
            self.users.remove(name);
            return Ok(());
        }
        if self.users.len() >= MAX_USERS && !self.users.contains_key(name) {
            return Err(conflict(format!("a cluster has at most {MAX_USERS} users; delete some")));
        }
        self.users.insert(name.clone(), Arc::new(user));
        if self.decoy_key.is_empty() {
            self.decoy_key = decoy_key[..].into();
        }
        Ok(())
    }

    /// What `change` makes of a user. One that is deleted becomes vacant.
    fn changed_user(&self, name: &str, change: &Change) -> Result<User> {
        let vacant = || User { name: name.to_owned(), is_implicit: true, ..User::default() };
        let unknown = || ErrorKind::UnknownUser.error(format!("there is no user {name}; see `rangelog user list`"));
        let existing = || self.user(name).map(|user| User::clone(user)).ok_or_else(unknown);
        let named = || existing().unwrap_or_else(|_| vacant());
        // ACLs may come before their user is added, and it then has them.
        let added = |is_administrator, secret: Option<&Secret>| match named() {
            user if user.is_unclaimed() => {
                let credentials = secret.cloned().map(Credential::of_secret).unwrap_or_default();
                Ok(User { is_administrator, is_implicit: false, credentials, ..user })
            }
            _ => Err(conflict(format!("user {name} exists; change its password, or delete it first"))),
        };
        match change {
            Change::Add(secret) => added(false, Some(secret)),
            Change::AddAdministrator(secret) | Change::AddFirstAdministrator(secret) => added(true, Some(secret)),
            Change::AddWithoutPassword(is_administrator) => added(*is_administrator, None),
            Change::Delete(_) => existing().map(|_| vacant()),
            Change::SetSecret(secret) => Ok(User { credentials: Credential::of_secret(secret.clone()), ..existing()? }),
            Change::Rotate(next) => existing()?.rotated(loaded(&next.credentials)?),
            Change::RetireSecret(_) => existing()?.retired(),
            Change::SetCredential(credential) => Ok(named().with_credential(credential.clone().try_into()?)),
            Change::DeleteCredential(hash) => named().without_credential(Hash::numbered(*hash)?),
            Change::Grant(added) if name != EVERYONE => Ok(existing()?.with(loaded(&added.grants)?)),
            Change::Grant(added) | Change::CreateAcls(added) => Ok(named().with(loaded(&added.grants)?)),
            Change::Revoke(removed) => existing()?.revoked(&loaded(&removed.grants)?),
            Change::DeleteAcls(removed) => Ok(named().without(&loaded(&removed.grants)?)),
            Change::Restore(saved) => match (named(), User::from_stored(saved.clone())?) {
                (user, saved) if user.is_unclaimed() => Ok(User { name: user.name, ..saved }.with(user.grants)),
                (user, saved) => Ok(user.with(saved.grants)),
            },
        }
    }
}

/// The level at which every node applies `command` in the same way.
pub(super) fn level_of_user(UserCommand { name, change, spares_administrators, .. }: &UserCommand) -> FormatLevel {
    let is_old_name = name.len() <= 64 && name.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-@".contains(&it));
    let is_old_change = match change {
        Some(Change::Grant(named) | Change::Revoke(named)) => named.grants.iter().all(|grant| grant.acl.is_none()),
        Some(
            Change::Add(_)
            | Change::AddAdministrator(_)
            | Change::AddFirstAdministrator(_)
            | Change::SetSecret(_)
            | Change::Delete(_),
        )
        | None => true,
        Some(
            Change::AddWithoutPassword(_)
            | Change::Rotate(_)
            | Change::RetireSecret(_)
            | Change::SetCredential(_)
            | Change::DeleteCredential(_)
            | Change::CreateAcls(_)
            | Change::DeleteAcls(_)
            | Change::Restore(_),
        ) => false,
    };
    if is_old_name && is_old_change && !spares_administrators { FormatLevel::ONE } else { FormatLevel::TWO }
}

fn conflict(message: String) -> Error {
    ErrorKind::Conflict.error(message)
}
