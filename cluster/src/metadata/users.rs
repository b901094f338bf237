//! Users, with the hashes of their passwords and their grants. A cluster that has had an administrator keeps one.

use std::{collections::BTreeSet, iter, sync::Arc};

use rangelog_protocol::{
    Error, ErrorKind, Result,
    access::{Grant, check_user_name},
    peer::control::{self as stored, Secret, UserCommand, user_command::Change},
};

use super::{Metadata, meaningless_command};

const MAX_USERS: usize = 10_000;
/// Of one user. Each request that the user makes may be held against all of them.
const MAX_GRANTS: usize = 1000;

/// Someone who can log in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// Its name.
    pub name: String,
    /// Whether it may do everything.
    pub is_administrator: bool,
    /// What is kept of its password.
    pub secret: Secret,
    /// The one from before a rotation, until that is retired. It has the same salt, since a SCRAM client is told the
    /// salt before it shows which password it has.
    pub old_secret: Option<Secret>,
    /// What it may do, unless it is an administrator.
    pub grants: BTreeSet<Grant>,
}

impl Metadata {
    /// The user with this name.
    pub fn user(&self, name: &str) -> Option<&Arc<User>> {
        self.users.get(name)
    }

    /// Every user, by name.
    pub fn users(&self) -> impl Iterator<Item = &Arc<User>> {
        self.users.values()
    }

    /// Whether a user was added, changed or deleted between `since` and this snapshot.
    pub fn has_changed_users(&self, since: &Metadata) -> bool {
        since.users.diff(&self.users).next().is_some()
    }

    /// A secret that all nodes share and no client is told. It is for making up the salts of users who do not exist.
    pub fn decoy_key(&self) -> &[u8] {
        &self.decoy_key
    }

    /// Whether anyone could manage users.
    pub fn has_administrator(&self) -> bool {
        self.users().any(|user| user.is_administrator)
    }

    pub(super) fn change_user(&mut self, UserCommand { name, change, decoy_key }: &UserCommand) -> Result<()> {
        check_user_name(name)?;
        let existing = || self.user(name).map(|user| User::clone(user)).ok_or_else(|| unknown(name));
        let user = match change.as_ref().ok_or_else(meaningless_command)? {
            Change::AddFirstAdministrator(_) if self.has_administrator() => return Ok(()),
            Change::Add(secret) => self.newcomer(name, false, secret)?,
            Change::AddAdministrator(secret) | Change::AddFirstAdministrator(secret) => {
                self.newcomer(name, true, secret)?
            }
            Change::SetSecret(secret) => User { secret: secret.clone(), old_secret: None, ..existing()? },
            Change::RotateSecret(secret) => existing()?.rotated(secret)?,
            Change::RetireSecret(_) => existing()?.retired()?,
            Change::Grant(added) => existing()?.with(loaded(&added.grants)?)?,
            Change::Revoke(removed) => existing()?.without(&loaded(&removed.grants)?)?,
            Change::Delete(_) => {
                if existing()?.is_administrator && self.users().filter(|user| user.is_administrator).count() == 1 {
                    return Err(conflict(format!("user {name} is the last administrator; add another first")));
                }
                self.users.remove(name);
                return Ok(());
            }
        };
        self.users.insert(name.clone(), Arc::new(user));
        if self.decoy_key.is_empty() {
            self.decoy_key = decoy_key[..].into();
        }
        Ok(())
    }

    fn newcomer(&self, name: &str, is_administrator: bool, secret: &Secret) -> Result<User> {
        if self.users.contains_key(name) {
            return Err(conflict(format!("user {name} exists; change its password, or delete it first")));
        }
        if self.users.len() >= MAX_USERS {
            return Err(conflict(format!("a cluster has at most {MAX_USERS} users; delete some")));
        }
        Ok(User {
            name: name.to_owned(),
            is_administrator,
            secret: secret.clone(),
            old_secret: None,
            grants: BTreeSet::new(),
        })
    }
}

impl User {
    /// The secrets that it may log in with, the newest first. They share a salt.
    pub fn secrets(&self) -> impl Iterator<Item = &Secret> {
        iter::once(&self.secret).chain(&self.old_secret)
    }

    /// Repeating a rotation changes nothing. Any other would cut off the clients that still have the old password.
    fn rotated(self, secret: &Secret) -> Result<Self> {
        let name = &self.name;
        if (&secret.salt, secret.iterations) != (&self.secret.salt, self.secret.iterations) {
            return Err(conflict(format!("the password of user {name} was changed at the same time; try again")));
        }
        match (*secret == self.secret, self.old_secret.is_some()) {
            (true, true) => Ok(self),
            (true, false) => Err(conflict(format!("that is the password which user {name} has; give a new one"))),
            (false, true) => Err(conflict(format!(
                "user {name} has two passwords already; end the older with `rangelog user retire {name}` first"
            ))),
            (false, false) => Ok(Self { old_secret: Some(self.secret.clone()), secret: secret.clone(), ..self }),
        }
    }

    fn retired(mut self) -> Result<Self> {
        match self.old_secret.take() {
            Some(_) => Ok(self),
            None => Err(conflict(format!(
                "user {} has only one password; `rangelog user password` replaces that",
                self.name
            ))),
        }
    }

    fn with(mut self, grants: BTreeSet<Grant>) -> Result<Self> {
        self.grants.extend(grants);
        let full = || conflict(format!("a user has at most {MAX_GRANTS} grants; grant on prefixes"));
        (self.grants.len() <= MAX_GRANTS).then_some(self).ok_or_else(full)
    }

    /// A grant that is not there is an error, since whoever mistyped it would believe that access has ended.
    fn without(mut self, grants: &BTreeSet<Grant>) -> Result<Self> {
        match grants.iter().find(|grant| !self.grants.remove(grant)) {
            Some(grant) => {
                Err(conflict(format!("user {} has no grant of {grant}; see `rangelog acl list`", self.name)))
            }
            None => Ok(self),
        }
    }

    pub(super) fn to_stored(&self) -> stored::User {
        stored::User {
            name: self.name.clone(),
            administrator: self.is_administrator,
            secret: Some(self.secret.clone()),
            old_secret: self.old_secret.clone(),
            grants: self.grants.iter().map(Into::into).collect(),
        }
    }

    pub(super) fn from_stored(user: stored::User) -> Result<Self> {
        let stored::User { name, administrator, secret, old_secret, grants } = user;
        Ok(Self {
            name,
            is_administrator: administrator,
            secret: secret.unwrap_or_default(),
            old_secret,
            grants: loaded(&grants)?,
        })
    }
}

fn loaded(grants: &[stored::Grant]) -> Result<BTreeSet<Grant>> {
    grants.iter().cloned().map(Grant::try_from).collect()
}

fn unknown(name: &str) -> Error {
    ErrorKind::UnknownUser.error(format!("there is no user {name}; see `rangelog user list`"))
}

fn conflict(message: String) -> Error {
    ErrorKind::Conflict.error(message)
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::access::{Permission, Scope};

    use super::*;

    fn change(metadata: &mut Metadata, name: &str, change: Change) -> Result<(), ErrorKind> {
        metadata
            .change_user(&UserCommand {
                name: name.to_owned(),
                change: Some(change),
                decoy_key: name.to_owned().into(),
            })
            .map_err(|it| it.kind())
    }

    fn secret(salt: &'static str) -> Secret {
        Secret { salt: salt.into(), ..Secret::default() }
    }

    fn reading(topics: &[&str]) -> stored::Grants {
        let grant = |&name: &&str| (&Grant::new(Permission::Read, Scope::Topic, name)).into();
        stored::Grants { grants: topics.iter().map(grant).collect() }
    }

    #[test]
    fn the_first_administrator_is_made_once_and_the_last_one_stays() {
        let (mut metadata, delete) = (Metadata::default(), Change::Delete(stored::Mark {}));
        for salt in ["first", "second"] {
            assert_eq!(change(&mut metadata, "admin", Change::AddFirstAdministrator(secret(salt))), Ok(()));
        }
        assert_eq!(metadata.user("admin").unwrap().secret, secret("first"));
        assert_eq!(change(&mut metadata, "admin", delete.clone()), Err(ErrorKind::Conflict));

        change(&mut metadata, "heir", Change::AddAdministrator(secret("heir"))).unwrap();
        change(&mut metadata, "admin", delete).unwrap();
        change(&mut metadata, "admin", Change::AddFirstAdministrator(secret("restart"))).unwrap();
        assert_eq!(metadata.user("admin"), None);
        assert_eq!(Metadata::from_stored(metadata.to_stored()).unwrap().decoy_key(), b"admin");
    }

    #[test]
    fn a_rotation_keeps_the_old_password_until_it_is_retired_or_replaced() {
        let password = |key: &'static str| Secret {
            sha256: Some(stored::ScramKeys { stored_key: key.into(), ..Default::default() }),
            ..secret("salt")
        };
        let secrets = |metadata: &Metadata| Vec::from_iter(metadata.user("app").unwrap().secrets().cloned());
        let retire = || Change::RetireSecret(stored::Mark {});
        let mut metadata = Metadata::default();
        change(&mut metadata, "app", Change::Add(password("first"))).unwrap();
        for refused in [retire(), Change::RotateSecret(password("first")), Change::RotateSecret(secret("other salt"))] {
            assert_eq!(change(&mut metadata, "app", refused), Err(ErrorKind::Conflict));
        }

        for _retry in 0..2 {
            change(&mut metadata, "app", Change::RotateSecret(password("second"))).unwrap();
        }
        assert_eq!(change(&mut metadata, "app", Change::RotateSecret(password("third"))), Err(ErrorKind::Conflict));
        assert_eq!(secrets(&Metadata::from_stored(metadata.to_stored()).unwrap()), ["second", "first"].map(password));

        change(&mut metadata, "app", retire()).unwrap();
        assert_eq!(secrets(&metadata), [password("second")]);
        change(&mut metadata, "app", Change::RotateSecret(password("third"))).unwrap();
        change(&mut metadata, "app", Change::SetSecret(secret("new salt"))).unwrap();
        assert_eq!(secrets(&metadata), [secret("new salt")]);
    }

    #[test]
    fn grants_are_revoked_all_or_none_and_outlive_a_snapshot() {
        let mut metadata = Metadata::default();
        change(&mut metadata, "app", Change::Add(secret("salt"))).unwrap();
        change(&mut metadata, "app", Change::Grant(reading(&["a", "b"]))).unwrap();
        let before = metadata.clone();
        assert_eq!(change(&mut metadata, "app", Change::Revoke(reading(&["a", "c"]))), Err(ErrorKind::Conflict));
        assert!(!metadata.has_changed_users(&before));

        change(&mut metadata, "app", Change::Revoke(reading(&["a"]))).unwrap();
        assert!(metadata.has_changed_users(&before));
        assert_eq!(metadata.user("app").unwrap().grants, loaded(&reading(&["b"]).grants).unwrap());
        assert_eq!(Metadata::from_stored(metadata.to_stored()).unwrap().users, metadata.users);
    }
}
