//! DescribeUserScramCredentials and AlterUserScramCredentials. No response or message holds a salt or a key.

use bytes::Bytes;
use rangelog_access::{ByUser, CredentialChange};
use rangelog_cluster::{Credential, Hash, User};
use rangelog_protocol::{
    Error, ErrorKind,
    access::{Permission, check_user_name},
};

use super::check_count;
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    wire::messages,
};

messages! { Decode:
    struct DescribeCredentialsRequest { users: Vec<Named> }
    struct Named { user: String }

    struct AlterCredentialsRequest { deletions: Vec<Deletion>, upsertions: Vec<Upsertion> }
    struct Deletion { user: String, mechanism: i8 }
    struct Upsertion { user: String, mechanism: i8, iterations: i32, salt: Bytes, salted_password: Bytes }
}

messages! { Encode:
    struct DescribeCredentialsResponse { throttle_ms: i32, refusal: Refusal, users: Vec<Described> }
    struct Described { user: String, refusal: Refusal, credentials: Vec<Mechanism> }
    struct Mechanism { mechanism: i8, iterations: i32 }

    struct AlterCredentialsResponse { throttle_ms: i32, users: Vec<Altered> }
    struct Altered { user: String, refusal: Refusal }
}

/// With no names it describes every user that has a password.
pub(in crate::kafka) async fn describe(
    call: &Call,
    request: DescribeCredentialsRequest,
) -> DescribeCredentialsResponse {
    let row = |(user, found): (String, Result<Vec<Mechanism>, Refusal>)| match found {
        Ok(credentials) => Described { user, credentials, ..Default::default() },
        Err(refusal) => Described { user, refusal, credentials: Vec::new() },
    };
    let names = request.users.into_iter().map(|named| named.user);
    let metadata = match call.fresh_metadata(Permission::Describe).await {
        Ok(metadata) => metadata,
        Err(refusal) => {
            let users = names.map(|name| row((name, Err(refusal.code.into())))).collect();
            return DescribeCredentialsResponse { throttle_ms: 0, refusal, users };
        }
    };
    let mut found = once_each(names.map(|name| {
        let lacking = || Code::ResourceNotFound.because("that user has no password");
        let found = metadata.user(&name).and_then(|user| mechanisms(user)).ok_or_else(lacking);
        (name, found)
    }));
    if found.is_empty() {
        found.extend(metadata.users().filter_map(|user| Some((user.name.clone(), Ok(mechanisms(user)?)))));
    }
    DescribeCredentialsResponse { users: found.into_iter().map(row).collect(), ..Default::default() }
}

fn mechanisms(user: &User) -> Option<Vec<Mechanism>> {
    let mechanism = |it: &Credential| Mechanism { mechanism: it.hash as i8, iterations: it.iterations as i32 };
    (!user.credentials.is_empty()).then(|| user.credentials.iter().map(mechanism).collect())
}

pub(in crate::kafka) async fn alter(call: &Call, request: AlterCredentialsRequest) -> AlterCredentialsResponse {
    let outcomes = alter_all(call, &request).await.unwrap_or_else(|refusal| {
        let names = request.deletions.iter().map(|it| &it.user).chain(request.upsertions.iter().map(|it| &it.user));
        names.map(|name| (name.clone(), Err(refusal.clone()))).collect()
    });
    let row = |(user, outcome): (String, Result<(), _>)| Altered { user, refusal: outcome.err().unwrap_or_default() };
    AlterCredentialsResponse { throttle_ms: 0, users: outcomes.into_iter().map(row).collect() }
}

async fn alter_all(call: &Call, request: &AlterCredentialsRequest) -> Result<ByUser<Result<(), Refusal>>, Refusal> {
    call.fresh_metadata(Permission::Alter).await?;
    check_count(request.deletions.len() + request.upsertions.len())?;
    let deletions = request.deletions.iter().map(|it| (it.user.clone(), it.change()));
    let wanted = once_each(deletions.chain(request.upsertions.iter().map(|it| (it.user.clone(), it.change()))));
    let changes = wanted.iter().filter_map(|(user, change)| Some((user.clone(), change.clone().ok()?))).collect();
    let outcomes = call.who.change_credentials(changes).await.map_err(refusal)?;
    let outcome = |(user, change): (String, Result<_, Refusal>)| {
        let outcome = change.and_then(|_| outcomes[&user].clone().map_err(refusal));
        (user, outcome)
    };
    Ok(wanted.into_iter().map(outcome).collect())
}

impl Deletion {
    fn change(&self) -> Result<CredentialChange, Refusal> {
        checked_hash(&self.user, self.mechanism).map(CredentialChange::Delete)
    }
}

impl Upsertion {
    fn change(&self) -> Result<CredentialChange, Refusal> {
        let hash = checked_hash(&self.user, self.mechanism)?;
        let iterations = self.iterations.max(0) as u32;
        let credential = Credential::from_salted(hash, &self.salt, iterations, &self.salted_password);
        credential.map(CredentialChange::Set).map_err(refusal)
    }
}

fn checked_hash(user: &str, mechanism: i8) -> Result<Hash, Refusal> {
    check_user_name(user).map_err(refusal)?;
    Hash::numbered(mechanism.into()).map_err(|error| Code::UnsupportedSaslMechanism.because(error.message()))
}

/// As in Kafka, a user that a request names twice is refused, even for two mechanisms.
fn once_each<T>(named: impl Iterator<Item = (String, Result<T, Refusal>)>) -> ByUser<Result<T, Refusal>> {
    let mut users = ByUser::new();
    for (user, item) in named {
        let twice = |first: &mut _| *first = Err(Code::DuplicateResource.because("a request names each user once"));
        users.entry(user).and_modify(twice).or_insert(item);
    }
    users
}

fn refusal(error: Error) -> Refusal {
    match error.kind() {
        ErrorKind::InvalidArgument => Code::UnacceptableCredential.because(error.message()),
        ErrorKind::UnknownUser => Code::ResourceNotFound.because(error.message()),
        _ => Refusal::on_cluster(error),
    }
}
