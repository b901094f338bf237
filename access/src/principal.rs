//! The one place that decides whether a client may do something. What has not been granted is denied.

use std::{net::SocketAddr, sync::Arc};

use rangelog_cluster::{Metadata, User};
use rangelog_protocol::{
    Error, ErrorKind, Result,
    access::{Permission, Scope},
    peer::control::Secret,
};

use crate::{Gate, audit::Entry};

/// What is quoted of a name, which a client may make as long as a request.
const MAX_QUOTED_BYTES: usize = 255;

/// What an operation asks of its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need<'a> {
    /// To be any user.
    Login,
    /// A permission on the topic with this name, whether or not there is one.
    Topic(Permission, &'a str),
    /// A permission on the group with this name.
    Group(Permission, &'a str),
    /// To be an administrator.
    Administrator,
}

impl<'a> Need<'a> {
    fn grant(self) -> Option<(Permission, Scope, &'a str)> {
        match self {
            Self::Topic(permission, name) => Some((permission, Scope::Topic, name)),
            Self::Group(permission, name) => Some((permission, Scope::Group, name)),
            Self::Login | Self::Administrator => None,
        }
    }

    fn is_met_by(self, user: &User) -> bool {
        let is_granted = |(permission, scope, name)| user.grants.iter().any(|it| it.allows(permission, scope, name));
        user.is_administrator || self == Self::Login || self.grant().is_some_and(is_granted)
    }

    fn refusal(self, user: &str) -> Error {
        ErrorKind::PermissionDenied.error(match self.grant() {
            Some((permission, scope, name)) => {
                let name = &name[..name.floor_char_boundary(MAX_QUOTED_BYTES)];
                format!("user {user} lacks {permission} on {scope} {name:?}; an administrator can add it with `rangelog acl grant`")
            }
            None => format!("user {user} is no administrator, and only those may do this"),
        })
    }
}

/// A client that has been let in. Clones share it.
#[derive(Clone)]
pub struct Principal(Arc<Inner>);

struct Inner {
    gate: Gate,
    from: SocketAddr,
    /// `None` on an open node.
    login: Option<Login>,
}

struct Login {
    name: String,
    /// That of the password which was used. A later user of the same name has another salt, and so never this secret.
    secret: Secret,
}

impl Login {
    fn user<'a>(&self, metadata: &'a Metadata) -> Option<&'a Arc<User>> {
        metadata.user(&self.name).filter(|user| user.secrets().any(|secret| *secret == self.secret))
    }
}

impl Principal {
    pub(crate) fn anonymous(gate: Gate, from: SocketAddr) -> Self {
        Self(Arc::new(Inner { gate, from, login: None }))
    }

    pub(crate) fn user(gate: Gate, from: SocketAddr, name: &str, secret: Secret) -> Self {
        Self(Arc::new(Inner { gate, from, login: Some(Login { name: name.to_owned(), secret }) }))
    }

    pub(crate) fn gate(&self) -> &Gate {
        &self.0.gate
    }

    /// The user, unless the node has no logins.
    pub fn name(&self) -> Option<&str> {
        self.0.login.as_ref().map(|login| &*login.name)
    }

    /// Where the client connects from.
    pub fn address(&self) -> SocketAddr {
        self.0.from
    }

    /// For leaving things out of a list, so a no is not a refusal.
    pub fn may(&self, need: Need<'_>) -> bool {
        let is_met = |login: &Login| login.user(&self.gate().0.cluster.metadata()).is_some_and(|it| need.is_met_by(it));
        self.0.login.as_ref().is_none_or(is_met)
    }

    /// Whether a list may show this topic.
    pub fn sees_topic(&self, name: &str) -> bool {
        self.may(Need::Topic(Permission::Describe, name))
    }

    /// Whether a list may show this group.
    pub fn sees_group(&self, name: &str) -> bool {
        self.may(Need::Group(Permission::Describe, name))
    }

    /// Allows or refuses by what this node knows. A refusal goes to the audit log.
    pub fn check_now(&self, need: Need<'_>) -> Result<()> {
        let Some(name) = self.name().filter(|_| !self.may(need)) else { return Ok(()) };
        let refusal = if self.may(Need::Login) {
            need.refusal(name)
        } else {
            ErrorKind::Unauthenticated
                .error(format!("user {name} has been deleted or has a new password; log in again"))
        };
        self.gate().0.audit.refusal(Some(name), self.0.from, refusal.message());
        Err(refusal)
    }

    /// As [`Principal::check_now`], but a grant that was made through another node a moment ago counts too.
    pub async fn check(&self, need: Need<'_>) -> Result<()> {
        if self.may(need) {
            return Ok(());
        }
        // Boxed, since every request would otherwise make room for it.
        Box::pin(self.gate().catch_up()).await;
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
        let mut changes = self.gate().0.users_changed.subscribe();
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
