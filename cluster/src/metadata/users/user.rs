//! One user, and the changes that concern no other.

use std::collections::BTreeSet;

use rangelog_peer::messages::control as stored;
use rangelog_protocol::{
    ErrorKind, Result,
    access::{EVERYONE, Grant},
};

use super::conflict;
use crate::credential::{Credential, Hash};

/// The most grants of one user, since each of its requests may be checked against all of them.
const MAX_GRANTS: usize = 1000;

/// A name that has passwords or grants.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    /// Its name.
    pub name: String,
    /// Whether it may do everything.
    pub is_administrator: bool,
    /// Nobody added it: an ACL or a credential named it, as in Kafka, and it goes with the last of those.
    pub is_implicit: bool,
    /// At most one for each mechanism, in their order. With none it logs in by a certificate or a token.
    pub credentials: Vec<Credential>,
    /// What it may do, unless it is an administrator.
    pub grants: BTreeSet<Grant>,
}

impl User {
    /// Whether the password from before a rotation still works.
    pub fn has_old_password(&self) -> bool {
        self.credentials.iter().any(|it| it.old_keys.is_some())
    }

    /// Whether it could manage users on any node. A certificate or a token is good only where a node is set up for it.
    pub(super) fn is_administrator_with_password(&self) -> bool {
        self.is_administrator && !self.credentials.is_empty()
    }

    /// Whether it is only a name that has grants.
    pub(super) fn is_unclaimed(&self) -> bool {
        self.is_implicit && self.credentials.is_empty()
    }

    pub(super) fn is_vacant(&self) -> bool {
        self.is_unclaimed() && self.grants.is_empty()
    }

    pub(super) fn checked(self) -> Result<Self> {
        let invalid = |why: &str| Err(ErrorKind::InvalidArgument.error(why));
        if self.name == EVERYONE && (self.is_administrator || !self.is_unclaimed()) {
            return invalid("'*' stands for every user, and can only be given grants");
        }
        if self.name.contains(':') && !self.credentials.is_empty() {
            return invalid("a name with ':' cannot have a password, since HTTP and gRPC take that for the name's end");
        }
        if self.grants.len() > MAX_GRANTS {
            return Err(conflict(format!("a user has at most {MAX_GRANTS} grants; grant on prefixes")));
        }
        Ok(self)
    }

    pub(super) fn with_credential(mut self, credential: Credential) -> Self {
        self.credentials.retain(|it| it.hash != credential.hash);
        self.credentials.push(credential);
        self.credentials.sort_by_key(|it| it.hash);
        self
    }

    pub(super) fn without_credential(mut self, hash: Hash) -> Result<Self> {
        let lacking = || ErrorKind::UnknownUser.error(format!("user {} has no credential for {hash}", self.name));
        let position = self.credentials.iter().position(|it| it.hash == hash).ok_or_else(lacking)?;
        self.credentials.remove(position);
        // Kafka's operators lock a user out by deleting its credentials. Here that would admit any token or certificate
        // in its name.
        if self.is_administrator && self.credentials.is_empty() {
            let name = &self.name;
            return Err(conflict(format!(
                "that is the last credential of an administrator; run `rangelog user delete {name}`"
            )));
        }
        Ok(self)
    }

    /// Adds a second password. Repeating the same rotation changes nothing, and a further one is refused, since it
    /// would cut off the clients that still have the old password.
    pub(super) fn rotated(mut self, next: Vec<Credential>) -> Result<Self> {
        let name = &self.name;
        if self.credentials.is_empty() {
            return Err(conflict(format!("user {name} has no password; `rangelog user password` gives it one")));
        }
        let salting = |it: &Credential| (it.hash, it.salt.clone(), it.iterations);
        if !next.iter().map(salting).eq(self.credentials.iter().map(salting)) {
            return Err(conflict(format!("the password of user {name} was changed at the same time; try again")));
        }
        let is_same = next.iter().zip(&self.credentials).all(|(next, present)| next.keys == present.keys);
        match (is_same, self.has_old_password()) {
            (true, true) => Ok(self),
            (true, false) => Err(conflict(format!("that is the password which user {name} has; give a new one"))),
            (false, true) => Err(conflict(format!(
                "user {name} has two passwords already; end the older with `rangelog user retire {name}` first"
            ))),
            (false, false) => {
                for (present, next) in self.credentials.iter_mut().zip(next) {
                    present.old_keys = Some(std::mem::replace(&mut present.keys, next.keys));
                }
                Ok(self)
            }
        }
    }

    pub(super) fn retired(mut self) -> Result<Self> {
        if !self.has_old_password() {
            let name = &self.name;
            return Err(conflict(format!("user {name} has only one password; `rangelog user password` replaces that")));
        }
        self.credentials.iter_mut().for_each(|it| it.old_keys = None);
        Ok(self)
    }

    pub(super) fn with(mut self, grants: BTreeSet<Grant>) -> Self {
        self.grants.extend(grants);
        self
    }

    pub(super) fn without(mut self, grants: &BTreeSet<Grant>) -> Self {
        self.grants.retain(|grant| !grants.contains(grant));
        self
    }

    /// A grant that is not there is an error, since whoever mistyped it would believe that access has ended. For the
    /// same reason a plain grant takes with it the ACL that reads the same.
    pub(super) fn revoked(self, grants: &BTreeSet<Grant>) -> Result<Self> {
        let mut revoked = BTreeSet::new();
        for grant in grants {
            let forms = [grant.clone(), grant.clone().into_acl(grant.acl.clone().unwrap_or_default())];
            if !forms.iter().any(|form| self.grants.contains(form)) {
                return Err(conflict(format!("user {} has no grant of {grant}; see `rangelog acl list`", self.name)));
            }
            revoked.extend(forms);
        }
        Ok(self.without(&revoked))
    }

    /// Its stored form.
    pub fn to_stored(&self) -> stored::User {
        let secret = Credential::as_secret(&self.credentials);
        let credentials = if secret.is_some() { &[][..] } else { &self.credentials };
        stored::User {
            name: self.name.clone(),
            administrator: self.is_administrator,
            implicit: self.is_implicit,
            secret,
            credentials: credentials.iter().cloned().map(Into::into).collect(),
            grants: self.grants.iter().map(Into::into).collect(),
        }
    }

    pub(in crate::metadata) fn from_stored(user: stored::User) -> Result<Self> {
        let stored::User { name, administrator, implicit, secret, credentials, grants } = user;
        Ok(Self {
            name,
            is_administrator: administrator,
            is_implicit: implicit,
            credentials: secret.map_or_else(|| loaded(&credentials), |secret| Ok(Credential::of_secret(secret)))?,
            grants: loaded(&grants)?,
        })
    }
}

pub(super) fn loaded<Stored: Clone, Live, All>(stored: &[Stored]) -> Result<All>
where
    Live: TryFrom<Stored, Error = rangelog_protocol::Error>,
    All: FromIterator<Live> + IntoIterator<Item = Live>,
{
    stored.iter().cloned().map(Live::try_from).collect()
}
