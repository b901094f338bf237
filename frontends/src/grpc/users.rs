//! The `Users` service: the calls that manage users and their grants.

use rangelog_protocol::{
    Result,
    access::{Grant, Password},
    api::{self, users_server::Users},
};
use tonic::{Request, Response};

use super::{Answer, Frontend, invalid, opened};

#[tonic::async_trait]
impl Users for Frontend {
    async fn add_user(&self, request: Request<api::AddUserRequest>) -> Answer<api::UserChanged> {
        let (who, api::AddUserRequest { user, password, administrator, no_password }) = opened(request);
        if no_password && !password.is_empty() {
            return Err(invalid("give a password or no_password, not both").into());
        }
        let password = (!no_password).then(|| Password::new(password)).transpose()?;
        changed(who.add_user(&user, password, administrator).await)
    }

    async fn list_users(&self, request: Request<api::ListUsersRequest>) -> Answer<api::ListUsersResponse> {
        let users = opened(request).0.users().await?.into_iter().map(|user| api::User {
            user: user.name.clone(),
            administrator: user.is_administrator,
            has_old_password: user.has_old_password(),
            no_password: user.credentials.is_empty(),
            grants: user.grants.iter().map(Into::into).collect(),
        });
        Ok(Response::new(api::ListUsersResponse { users: users.collect() }))
    }

    async fn change_password(&self, request: Request<api::ChangePasswordRequest>) -> Answer<api::UserChanged> {
        let (who, api::ChangePasswordRequest { user, password }) = opened(request);
        changed(who.change_password(&user, Password::new(password)?).await)
    }

    async fn rotate_password(&self, request: Request<api::RotatePasswordRequest>) -> Answer<api::UserChanged> {
        let (who, api::RotatePasswordRequest { user, password }) = opened(request);
        changed(who.rotate_password(&user, Password::new(password)?).await)
    }

    async fn retire_password(&self, request: Request<api::RetirePasswordRequest>) -> Answer<api::UserChanged> {
        let (who, api::RetirePasswordRequest { user }) = opened(request);
        changed(who.retire_password(&user).await)
    }

    async fn delete_user(&self, request: Request<api::DeleteUserRequest>) -> Answer<api::UserChanged> {
        let (who, api::DeleteUserRequest { user }) = opened(request);
        changed(who.delete_user(&user).await)
    }

    async fn save_users(&self, request: Request<api::SaveUsersRequest>) -> Answer<api::SaveUsersResponse> {
        Ok(Response::new(api::SaveUsersResponse { users: opened(request).0.save_users().await? }))
    }

    async fn restore_user(&self, request: Request<api::SavedUser>) -> Answer<api::UserChanged> {
        let (who, saved) = opened(request);
        changed(who.restore_user(saved).await)
    }

    async fn add_grants(&self, request: Request<api::GrantsRequest>) -> Answer<api::UserChanged> {
        let (who, api::GrantsRequest { user, grants }) = opened(request);
        changed(who.grant(&user, &checked(grants)?).await)
    }

    async fn revoke_grants(&self, request: Request<api::GrantsRequest>) -> Answer<api::UserChanged> {
        let (who, api::GrantsRequest { user, grants }) = opened(request);
        changed(who.revoke(&user, &checked(grants)?).await)
    }
}

fn checked(grants: Vec<api::Grant>) -> Result<Vec<Grant>> {
    grants.into_iter().map(Grant::try_from).collect()
}

fn changed(outcome: Result<()>) -> Answer<api::UserChanged> {
    Ok(Response::new(outcome.map(|()| api::UserChanged {})?))
}
