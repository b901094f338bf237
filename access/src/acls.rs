//! Changing the grants and the credentials of many users at once, as Kafka's tools do. A user that is named is made.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use rangelog_cluster::{Credential, Hash};
use rangelog_peer::messages::control::{Grants, user_command::Change};
use rangelog_protocol::{
    Result,
    access::{Grant, Permission::Alter},
};

use crate::{Need, Principal, audit::Entry, users::grant_lines};

/// Changes that are proposed together share Raft's writes.
const USERS_AT_ONCE: usize = 32;

/// Something for each of some users, by name.
pub type ByUser<T> = BTreeMap<String, T>;

/// A change to one of a user's credentials.
#[derive(Clone, Debug)]
pub enum CredentialChange {
    /// Adds it, or replaces the one of its mechanism.
    Set(Credential),
    /// Deletes the one of this mechanism. It fails with `UnknownUser` if there is none.
    Delete(Hash),
}

/// One user's command, with its lines for the audit log.
struct UserChange {
    user: String,
    change: Result<Change>,
    lines: Vec<String>,
}

impl Principal {
    /// Gives each user all of its grants, or none.
    pub async fn create_acls(&self, grants: ByUser<Vec<Grant>>) -> Result<ByUser<Result<()>>> {
        self.change_acls("grant to", grants, Change::CreateAcls).await
    }

    /// Takes these grants from each user. One that it lacks is no error.
    pub async fn delete_acls(&self, grants: ByUser<Vec<Grant>>) -> Result<ByUser<Result<()>>> {
        self.change_acls("revoke from", grants, Change::DeleteAcls).await
    }

    async fn change_acls(
        &self,
        verb: &str,
        grants: ByUser<Vec<Grant>>,
        change: fn(Grants) -> Change,
    ) -> Result<ByUser<Result<()>>> {
        self.check(Need::Cluster(Alter)).await?;
        let user_change = |(user, grants): (String, Vec<Grant>)| UserChange {
            change: Ok(change(Grants { grants: grants.iter().map(Into::into).collect() })),
            lines: grant_lines(verb, &user, &grants),
            user,
        };
        Ok(self.apply_all(grants.into_iter().map(user_change).collect()).await)
    }

    /// Changes one credential of each user. That ends whatever was begun with the credential as it was.
    pub async fn change_credentials(&self, changes: ByUser<CredentialChange>) -> Result<ByUser<Result<()>>> {
        self.realm().catch_up().await;
        self.check_now(Need::Cluster(Alter))?;
        let user_change = |(user, change): (String, CredentialChange)| {
            let (verb, hash, change) = match change {
                CredentialChange::Set(credential) => ("set", credential.hash, Change::SetCredential(credential.into())),
                CredentialChange::Delete(hash) => ("delete", hash, Change::DeleteCredential(hash as i32)),
            };
            let change = self.check_now(self.need_to_manage(&user)).map(|()| change);
            UserChange { change, lines: vec![format!("{verb} the {hash} credential of {user:?}")], user }
        };
        Ok(self.apply_all(changes.into_iter().map(user_change).collect()).await)
    }

    /// The caller checks once for all of them, since one change may take away the very right to make the next.
    async fn apply_all(&self, changes: Vec<UserChange>) -> ByUser<Result<()>> {
        let outcomes = changes.into_iter().map(|change| self.apply(change));
        stream::iter(Vec::from_iter(outcomes)).buffered(USERS_AT_ONCE).collect().await
    }

    async fn apply(&self, UserChange { user, change, lines }: UserChange) -> (String, Result<()>) {
        let change = match change {
            Ok(change) => change,
            Err(refusal) => return (user, Err(refusal)),
        };
        let entries = Vec::from_iter(lines.into_iter().map(|line| Entry::begin(self.name(), self.address(), line)));
        let outcome = self.realm().change_user(&user, change, !self.may(Need::Administrator)).await;
        (user, entries.into_iter().fold(outcome, |outcome, entry| entry.end(outcome)))
    }
}
