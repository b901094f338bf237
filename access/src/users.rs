//! Managing users and their grants. A password is hashed on the node that receives it, and goes no further.

use std::sync::Arc;

use rangelog_cluster::User;
use rangelog_peer::messages::control::{Credentials, Flag, Grants, user_command::Change};
use rangelog_protocol::{
    ErrorKind, Result,
    access::{
        EVERYONE, Grant, Password,
        Permission::{Alter, Describe},
    },
};

use crate::{Need, Principal};

/// Few enough that one line of the audit log has room for them all.
const GRANTS_AT_ONCE: usize = 16;

impl Principal {
    /// Every user, or for one who may not describe the cluster, those whose grants count for it.
    pub async fn users(&self) -> Result<Vec<Arc<User>>> {
        let metadata = self.realm().cluster.refresh().await?;
        let sees_all = self.may(Need::Cluster(Describe));
        let is_own = |name: &str| self.name() == Some(name) || name == EVERYONE;
        Ok(metadata.users().filter(|user| sees_all || is_own(&user.name)).cloned().collect())
    }

    /// Adds a user. One with no password logs in by a certificate or a token.
    pub async fn add_user(&self, name: &str, password: Option<Password>, is_administrator: bool) -> Result<()> {
        let need = if is_administrator { Need::Administrator } else { Need::Cluster(Alter) };
        let role = if is_administrator { "administrator" } else { "user" };
        let what = format!("add {role} {name:?}{}", if password.is_none() { " with no password" } else { "" });
        let change = async {
            let Some(password) = password else { return Change::AddWithoutPassword(is_administrator) };
            let secret = self.realm().new_secret(password).await;
            if is_administrator { Change::AddAdministrator(secret) } else { Change::Add(secret) }
        };
        self.change_user(need, what, name, change).await
    }

    /// Replaces a user's password, and the old one too if it has two.
    pub async fn change_password(&self, name: &str, password: Password) -> Result<()> {
        let change = async { Change::SetSecret(self.realm().new_secret(password).await) };
        self.change_secret("change the password", name, change).await
    }

    /// Gives a user a new password, beside the present one.
    pub async fn rotate_password(&self, name: &str, password: Password) -> Result<()> {
        let change = async {
            let credentials = self.realm().second_credentials(name, password).await;
            Change::Rotate(Credentials { credentials: credentials.into_iter().map(Into::into).collect() })
        };
        self.change_secret("rotate the password", name, change).await
    }

    /// Ends the password from before a rotation.
    pub async fn retire_password(&self, name: &str) -> Result<()> {
        self.change_secret("retire the old password", name, async { Change::RetireSecret(Flag {}) }).await
    }

    /// A user manages its own password only if it has shown one, or a short-lived token would buy a lasting login.
    async fn change_secret(&self, what: &str, name: &str, change: impl Future<Output = Change>) -> Result<()> {
        self.realm().catch_up().await;
        let need = if self.has_password_of(name) { Need::Login } else { self.need_to_manage(name) };
        self.change_user(need, format!("{what} of {name:?}"), name, change).await
    }

    /// Whoever may alter the cluster manages users, but must not become an administrator by setting one's password.
    pub(crate) fn need_to_manage(&self, name: &str) -> Need<'static> {
        let is_administrator = self.realm().cluster.metadata().user(name).is_some_and(|user| user.is_administrator);
        // Anyone else gets the same refusal for every name, and so does not learn who the administrators are.
        if is_administrator && self.may(Need::Cluster(Alter)) { Need::Administrator } else { Need::Cluster(Alter) }
    }

    /// Deletes a user and its grants.
    pub async fn delete_user(&self, name: &str) -> Result<()> {
        let change = async { Change::Delete(Flag {}) };
        self.realm().catch_up().await;
        self.change_user(self.need_to_manage(name), format!("delete user {name:?}"), name, change).await
    }

    /// Adds to a user's grants.
    pub async fn grant(&self, name: &str, grants: &[Grant]) -> Result<()> {
        self.change_grants("grant to", name, grants, Change::Grant).await
    }

    /// Takes from a user's grants.
    pub async fn revoke(&self, name: &str, grants: &[Grant]) -> Result<()> {
        self.change_grants("revoke from", name, grants, Change::Revoke).await
    }

    async fn change_grants(
        &self,
        verb: &str,
        name: &str,
        grants: &[Grant],
        change: fn(Grants) -> Change,
    ) -> Result<()> {
        if !(1..=GRANTS_AT_ONCE).contains(&grants.len()) {
            return Err(ErrorKind::InvalidArgument.error(format!("name 1 to {GRANTS_AT_ONCE} grants at a time")));
        }
        let what = grant_lines(verb, name, grants).concat();
        let change = async { change(Grants { grants: grants.iter().map(Into::into).collect() }) };
        self.change_user(Need::Cluster(Alter), what, name, change).await
    }

    async fn change_user(
        &self,
        need: Need<'_>,
        what: String,
        name: &str,
        change: impl Future<Output = Change>,
    ) -> Result<()> {
        let spares_administrators = !matches!(need, Need::Login) && !self.may(Need::Administrator);
        let change = async { self.realm().change_user(name, change.await, spares_administrators).await };
        self.change(need, what, change).await
    }
}

/// What the audit log says of a change to a user's grants.
pub(crate) fn grant_lines(verb: &str, name: &str, grants: &[Grant]) -> Vec<String> {
    let listed = |grants: &[Grant]| Vec::from_iter(grants.iter().map(Grant::to_string)).join(", ");
    grants.chunks(GRANTS_AT_ONCE).map(|grants| format!("{verb} {name:?}: {}", listed(grants))).collect()
}
