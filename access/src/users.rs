//! Managing users and their grants. A password is hashed on the node that receives it, and goes no further.

use std::sync::Arc;

use rangelog_cluster::User;
use rangelog_protocol::{
    ErrorKind, Result,
    access::{Grant, Password},
    peer::control::{Grants, Mark, user_command::Change},
};

use crate::{Need, Principal};

/// Few enough that the audit log's line has room for them all.
const GRANTS_AT_ONCE: usize = 16;

impl Principal {
    /// Every user, or for one who is no administrator, itself.
    pub async fn users(&self) -> Result<Vec<Arc<User>>> {
        let metadata = self.gate().0.cluster.refresh().await?;
        let sees_all = self.may(Need::Administrator);
        Ok(metadata.users().filter(|user| sees_all || self.name() == Some(&user.name)).cloned().collect())
    }

    /// Adds a user with no grants.
    pub async fn add_user(&self, name: &str, password: Password, is_administrator: bool) -> Result<()> {
        let (role, add): (_, fn(_) -> _) =
            if is_administrator { ("administrator", Change::AddAdministrator) } else { ("user", Change::Add) };
        let change = async { add(self.gate().new_secret(password).await) };
        self.change_user(Need::Administrator, format!("add {role} {name:?}"), name, change).await
    }

    /// Replaces a user's password, and the old one too if it has two.
    pub async fn change_password(&self, name: &str, password: Password) -> Result<()> {
        let change = async { Change::SetSecret(self.gate().new_secret(password).await) };
        self.change_user(self.need_for_password(name), format!("change the password of {name:?}"), name, change).await
    }

    /// Gives a user a new password, beside the present one.
    pub async fn rotate_password(&self, name: &str, password: Password) -> Result<()> {
        let change = async { Change::RotateSecret(self.gate().second_secret(name, password).await) };
        self.change_user(self.need_for_password(name), format!("rotate the password of {name:?}"), name, change).await
    }

    /// Ends the password from before a rotation.
    pub async fn retire_password(&self, name: &str) -> Result<()> {
        let change = async { Change::RetireSecret(Mark {}) };
        self.change_user(self.need_for_password(name), format!("retire the old password of {name:?}"), name, change)
            .await
    }

    /// Every user manages its own password, and an administrator anyone's.
    fn need_for_password(&self, name: &str) -> Need<'static> {
        if self.name() == Some(name) { Need::Login } else { Need::Administrator }
    }

    /// Deletes a user and its grants.
    pub async fn delete_user(&self, name: &str) -> Result<()> {
        let change = async { Change::Delete(Mark {}) };
        self.change_user(Need::Administrator, format!("delete user {name:?}"), name, change).await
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
        let what = format!("{verb} {name:?}: {}", Vec::from_iter(grants.iter().map(Grant::to_string)).join(", "));
        let change = async { change(Grants { grants: grants.iter().map(Into::into).collect() }) };
        self.change_user(Need::Administrator, what, name, change).await
    }

    async fn change_user(
        &self,
        need: Need<'_>,
        what: String,
        name: &str,
        change: impl Future<Output = Change>,
    ) -> Result<()> {
        self.change(need, what, async { self.gate().change_user(name, change.await).await }).await
    }
}
