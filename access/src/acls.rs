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
struct Step {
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
        let step = |(user, grants): (String, Vec<Grant>)| Step {
            change: Ok(change(Grants { grants: grants.iter().map(Into::into).collect() })),
            lines: grant_lines(verb, &user, &grants),
            user,
        };
        Ok(self.take_steps(grants.into_iter().map(step).collect()).await)
    }

    /// Changes one credential of each user. That ends whatever was begun with the credential as it was.
    pub async fn change_credentials(&self, changes: ByUser<CredentialChange>) -> Result<ByUser<Result<()>>> {
        self.realm().catch_up().await;
        self.check_now(Need::Cluster(Alter))?;
        let step = |(user, change): (String, CredentialChange)| {
            let (verb, hash, change) = match change {
                CredentialChange::Set(credential) => ("set", credential.hash, Change::SetCredential(credential.into())),
                CredentialChange::Delete(hash) => ("delete", hash, Change::DeleteCredential(hash as i32)),
            };
            let change = self.check_now(self.need_to_manage(&user)).map(|()| change);
            Step { change, lines: vec![format!("{verb} the {hash} credential of {user:?}")], user }
        };
        Ok(self.take_steps(changes.into_iter().map(step).collect()).await)
    }

    /// The caller checks once for all of them, since one step may take away the very right to take the next.
    async fn take_steps(&self, steps: Vec<Step>) -> ByUser<Result<()>> {
        let outcomes = steps.into_iter().map(|step| self.take_step(step));
        stream::iter(Vec::from_iter(outcomes)).buffered(USERS_AT_ONCE).collect().await
    }

    async fn take_step(&self, Step { user, change, lines }: Step) -> (String, Result<()>) {
        let change = match change {
            Ok(change) => change,
            Err(refusal) => return (user, Err(refusal)),
        };
        let entries = Vec::from_iter(lines.into_iter().map(|line| Entry::begin(self.name(), self.address(), line)));
        let outcome = self.realm().change_user(&user, change, !self.may(Need::Administrator)).await;
        (user, entries.into_iter().fold(outcome, |outcome, entry| entry.end(outcome)))
    }
}
