//! The one place that decides whether a client may do something.

use std::{net::SocketAddr, sync::Arc};

use rangelog_cluster::{Credential, Metadata};
use rangelog_peer::messages::control::ScramKeys;
use rangelog_protocol::{Error, ErrorKind, Result, access::Permission};
use tokio::time::Instant;

use crate::{Need, audit::Entry, realm::Realm};

/// A client that has been let in. Clones share it.
#[derive(Clone)]
pub struct Principal(Arc<Inner>);

struct Inner {
    realm: Arc<Realm>,
    from: SocketAddr,
    /// `None` on an open node.
    login: Option<Login>,
}

struct Login {
    name: String,
    proof: Proof,
}

/// How a client has shown that a name is its own.
pub(crate) enum Proof {
    /// By the password with these keys. The login lasts for as long as the user has them.
    Password(ScramKeys),
    /// By the word of an authority that the node trusts. The name need not be a user's.
    Vouched { expires: Option<Instant> },
}

impl Login {
    fn holds(&self, metadata: &Metadata, realm: &Realm) -> bool {
        match &self.proof {
            Proof::Password(proved) => metadata.user(&self.name).is_some_and(|user| {
                user.credentials.iter().flat_map(Credential::valid_keys).any(|keys| keys == proved)
            }),
            Proof::Vouched { .. } => !realm.needs_password(metadata, &self.name),
        }
    }
}

impl Principal {
    pub(crate) fn anonymous(realm: Arc<Realm>, from: SocketAddr) -> Self {
        Self(Arc::new(Inner { realm, from, login: None }))
    }

    pub(crate) fn user(realm: Arc<Realm>, from: SocketAddr, name: &str, proof: Proof) -> Self {
        Self(Arc::new(Inner { realm, from, login: Some(Login { name: name.to_owned(), proof }) }))
    }

    pub(crate) fn realm(&self) -> &Realm {
        &self.0.realm
    }

    /// The user, unless the node has no logins.
    pub fn name(&self) -> Option<&str> {
        self.0.login.as_ref().map(|login| &*login.name)
    }

    /// Whether it has logged in with a password of the user `name`.
    pub(crate) fn has_password_of(&self, name: &str) -> bool {
        self.0.login.as_ref().is_some_and(|login| login.name == name && matches!(login.proof, Proof::Password(_)))
    }

    /// When its token expires. Permissions do not look at this, so that a request that is under way is not refused
    /// half done: a frontend is to take no more of the client from then on.
    pub fn expires(&self) -> Option<Instant> {
        match self.0.login.as_ref()?.proof {
            Proof::Vouched { expires } => expires,
            Proof::Password(_) => None,
        }
    }

    /// Where the client connects from.
    pub fn address(&self) -> SocketAddr {
        self.0.from
    }

    /// Whether the need is met. It is for leaving things out of a list, so a no is not logged as a refusal.
    pub fn may(&self, need: Need<'_>) -> bool {
        let Some(login) = &self.0.login else { return true };
        let metadata = self.realm().cluster.metadata();
        login.holds(&metadata, self.realm()) && need.is_met(&metadata, &login.name, self.0.from.ip())
    }

    /// Whether a list may show this topic.
    pub fn sees_topic(&self, name: &str) -> bool {
        self.may(Need::Topic(Permission::Describe, name))
    }

    /// Whether a list may show this group.
    pub fn sees_group(&self, name: &str) -> bool {
        self.may(Need::Group(Permission::Describe, name))
    }

    /// Whether a list of mere names may show this group. As in Kafka, whoever may describe the cluster sees them all.
    pub fn lists_group(&self, name: &str) -> bool {
        self.sees_group(name) || self.may(Need::Cluster(Permission::Describe))
    }

    /// Allows or refuses by what this node knows. A refusal goes to the audit log.
    pub fn check_now(&self, need: Need<'_>) -> Result<()> {
        let Some(name) = self.name().filter(|_| !self.may(need)) else { return Ok(()) };
        let refusal = if self.may(Need::Login) {
            need.refusal(&self.realm().cluster.metadata(), name, self.0.from.ip())
        } else {
            ErrorKind::Unauthenticated
                .error(format!("user {name} has been deleted or has a new password; log in again"))
        };
        self.realm().audit.refusal(Some(name), self.0.from, refusal.message());
        Err(refusal)
    }

    /// As [`Principal::check_now`], but a grant that was made through another node a moment ago counts too.
    pub async fn check(&self, need: Need<'_>) -> Result<()> {
        if self.may(need) {
            return Ok(());
        }
        // Boxed, since every request would otherwise make room for it.
        Box::pin(self.realm().catch_up()).await;
        self.check_now(need)
    }

    /// Checks each of `needs`, and then does `work` for only as long as they are all met.
    pub async fn while_allowed<T>(
        &self,
        needs: &[Need<'_>],
        work: impl Future<Output = Result<T>> + Unpin,
    ) -> Result<T> {
        if self.0.login.is_none() {
            return work.await;
        }
        for &need in needs {
            self.check(need).await?;
        }
        tokio::select! {
            biased;
            refusal = Box::pin(self.revoked(needs)) => Err(refusal),
            outcome = work => outcome,
        }
    }

    async fn revoked(&self, needs: &[Need<'_>]) -> Error {
        let mut changes = self.realm().users_changed.subscribe();
        loop {
            if let Err(refusal) = needs.iter().try_for_each(|&need| self.check_now(need)) {
                return refusal;
            }
            changes.changed().await.expect("this principal holds the sender");
        }
    }

    /// Checks `need`, makes a change, and writes `what` it was to the audit log with its outcome.
    pub async fn change<T>(&self, need: Need<'_>, what: String, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.check(need).await?;
        let entry = Entry::begin(self.name(), self.0.from, what);
        entry.end(work.await)
    }
}
