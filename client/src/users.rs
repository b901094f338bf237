//! Managing users and their grants. That is for administrators and for those who may alter the cluster, except where
//! a method says otherwise.

use rangelog_protocol::{ErrorKind, Result, access::Grant, api};
use serde::{Deserialize, Serialize};

use crate::{Client, client::Called, connection::attempt};

/// Someone who can log in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct User {
    /// Its name.
    pub user: String,
    /// Whether it may do everything, which includes managing users and nodes.
    pub administrator: bool,
    /// What it may do otherwise. Kinds of grant that a later release adds are left out.
    pub grants: Vec<Grant>,
    /// Whether the password from before a rotation still works.
    pub has_old_password: bool,
    /// Whether it can log in only by a certificate or a token.
    pub no_password: bool,
}

/// All that a cluster knows of a user. Keep it as secret as a password, which can be guessed from it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SavedUser {
    user: String,
    administrator: bool,
    implicit: bool,
    verifiers: Vec<String>,
    grants: Vec<Grant>,
}

impl SavedUser {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.user
    }
}

impl std::fmt::Debug for SavedUser {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SavedUser").field("user", &self.user).finish_non_exhaustive()
    }
}

impl Client {
    /// Adds a user who may do nothing yet. Fails with [`ErrorKind::Conflict`] if the name is taken.
    pub async fn add_user(&self, user: &str, password: &str) -> Result<()> {
        self.add(user, Some(password), false).await
    }

    /// As [`Client::add_user`], for one who may do everything.
    pub async fn add_administrator(&self, user: &str, password: &str) -> Result<()> {
        self.add(user, Some(password), true).await
    }

    /// As [`Client::add_user`], for one who logs in by a certificate or a token.
    pub async fn add_user_without_password(&self, user: &str, administrator: bool) -> Result<()> {
        self.add(user, None, administrator).await
    }

    async fn add(&self, user: &str, password: Option<&str>, administrator: bool) -> Result<()> {
        let no_password = password.is_none();
        let password = password.unwrap_or_default().to_owned();
        let request = api::AddUserRequest { user: user.to_owned(), password, administrator, no_password };
        doubting(self.change(attempt!(users.add_user(request))).await, ErrorKind::Conflict)
    }

    /// Every user, by name. One who may not describe the cluster gets only itself, and `*` if that has grants.
    pub async fn list_users(&self) -> Result<Vec<User>> {
        let response = self.query(attempt!(users.list_users(api::ListUsersRequest {}))).await?;
        let user = |api::User { user, administrator, grants, has_old_password, no_password }| User {
            no_password,
            user,
            administrator,
            has_old_password,
            grants: grants.into_iter().flat_map(Grant::try_from).collect(),
        };
        Ok(response.users.into_iter().map(user).collect())
    }

    /// Every user, for [`Client::restore_user`]. Only administrators may.
    pub async fn save_users(&self) -> Result<Vec<SavedUser>> {
        let response = self.query(attempt!(users.save_users(api::SaveUsersRequest {}))).await?;
        // A grant that this release does not know may be a denial, and so must not be left out.
        let saved = |api::SavedUser { user, administrator, implicit, verifiers, grants }| {
            let grants = grants.into_iter().map(Grant::try_from).collect::<Result<_>>()?;
            Ok(SavedUser { user, administrator, implicit, verifiers, grants })
        };
        response.users.into_iter().map(saved).collect()
    }

    /// Makes a user as it was saved. One who exists keeps its password and its role, and gains the grants. Only
    /// administrators may.
    pub async fn restore_user(&self, saved: SavedUser) -> Result<()> {
        let SavedUser { user, administrator, implicit, verifiers, grants } = saved;
        let request = api::SavedUser {
            user,
            administrator,
            implicit,
            verifiers,
            grants: grants.iter().map(Into::into).collect(),
        };
        self.change(attempt!(users.restore_user(request))).await.result.map(drop)
    }

    /// Replaces a password, which ends all that was begun with any earlier one. Every user may change its own.
    pub async fn change_password(&self, user: &str, password: &str) -> Result<()> {
        let request = api::ChangePasswordRequest { user: user.to_owned(), password: password.to_owned() };
        doubting(self.change(attempt!(users.change_password(request))).await, ErrorKind::Unauthenticated)
    }

    /// Gives a user a new password, and lets the old one work until [`Client::retire_password`], so that no client is
    /// cut off. Fails with [`ErrorKind::Conflict`] if the user has two already. Every user may rotate its own.
    pub async fn rotate_password(&self, user: &str, password: &str) -> Result<()> {
        let request = api::RotatePasswordRequest { user: user.to_owned(), password: password.to_owned() };
        self.change(attempt!(users.rotate_password(request))).await.result.map(drop)
    }

    /// Ends the password from before a rotation, and all that was begun with it. Fails with [`ErrorKind::Conflict`] if
    /// there is none.
    pub async fn retire_password(&self, user: &str) -> Result<()> {
        let request = api::RetirePasswordRequest { user: user.to_owned() };
        doubting(self.change(attempt!(users.retire_password(request))).await, ErrorKind::Conflict)
    }

    /// Deletes a user and its grants. Fails with [`ErrorKind::Conflict`] for the last administrator with a password.
    pub async fn delete_user(&self, user: &str) -> Result<()> {
        let request = api::DeleteUserRequest { user: user.to_owned() };
        doubting(self.change(attempt!(users.delete_user(request))).await, ErrorKind::UnknownUser)
    }

    /// Adds up to 16 grants. One that the user has already is no error.
    pub async fn grant(&self, user: &str, grants: &[Grant]) -> Result<()> {
        let request = api::GrantsRequest { user: user.to_owned(), grants: grants.iter().map(Into::into).collect() };
        self.change(attempt!(users.add_grants(request))).await.result.map(drop)
    }

    /// Removes up to 16 grants. Fails with [`ErrorKind::Conflict`], and removes none, if the user lacks one of them.
    pub async fn revoke(&self, user: &str, grants: &[Grant]) -> Result<()> {
        let request = api::GrantsRequest { user: user.to_owned(), grants: grants.iter().map(Into::into).collect() };
        doubting(self.change(attempt!(users.revoke_grants(request))).await, ErrorKind::Conflict)
    }
}

/// `repeat_refusal` is how a second try is refused if the first took effect and its answer was lost.
fn doubting(called: Called<api::UserChanged>, repeat_refusal: ErrorKind) -> Result<()> {
    match called {
        Called { result: Err(error), in_doubt: true } if error.kind() == repeat_refusal => {
            Err(ErrorKind::OutcomeUnknown.error(format!("an earlier try may have made the change: {error}")))
        }
        called => called.result.map(drop),
    }
}
