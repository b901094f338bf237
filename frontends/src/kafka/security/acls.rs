//! DescribeAcls, CreateAcls and DeleteAcls. What a request does to one user is done whole or not at all.

use std::{collections::BTreeSet, sync::Arc};

use rangelog_access::ByUser;
use rangelog_cluster::{Metadata, User};
use rangelog_protocol::access::{Grant, Permission};

use super::{
    binding::{Binding, Filter},
    check_count,
};
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    wire::messages,
};

messages! { Decode:
    struct CreateAclsRequest { bindings: Vec<Binding> }
    struct DeleteAclsRequest { filters: Vec<Filter> }
}

messages! { Encode:
    struct DescribeAclsResponse { throttle_ms: i32, refusal: Refusal, resources: Vec<Resource> }
    struct Resource { resource_type: i8, name: String, pattern: i8, entries: Vec<Entry> }
    struct Entry { principal: String, host: String, operation: i8, effect: i8 }

    struct CreateAclsResponse { throttle_ms: i32, results: Vec<Created> }
    struct Created { refusal: Refusal }

    struct DeleteAclsResponse { throttle_ms: i32, results: Vec<Filtered> }
    struct Filtered { refusal: Refusal, matches: Vec<Deleted> }
    struct Deleted {
        refusal: Refusal,
        resource_type: i8,
        name: String,
        pattern: i8,
        principal: String,
        host: String,
        operation: i8,
        effect: i8,
    }
}

/// A node without logins would accept ACLs and heed none, so it answers as Kafka does without an authorizer.
async fn permitted(call: &Call, permission: Permission) -> Result<Arc<Metadata>, Refusal> {
    if !call.frontend.authenticator.needs_login() {
        return Err(Code::SecurityDisabled.because("this node heeds no ACLs, since it was started without --auth"));
    }
    call.fresh_metadata(permission).await
}

/// A user's grant, as a filter sees it.
struct Held<'a> {
    user: &'a str,
    grant: &'a Grant,
    binding: Binding,
}

fn held_by(user: &Arc<User>) -> impl Iterator<Item = Held<'_>> {
    user.grants.iter().map(|grant| Held { user: &user.name, grant, binding: Binding::of(&user.name, grant) })
}

pub(in crate::kafka) async fn describe(call: &Call, filter: Filter) -> DescribeAclsResponse {
    let metadata = match permitted(call, Permission::Describe).await.and_then(|it| filter.check().map(|()| it)) {
        Ok(metadata) => metadata,
        Err(refusal) => return DescribeAclsResponse { refusal, ..Default::default() },
    };
    let users = metadata.users().filter(|user| filter.user().is_none_or(|name| name == user.name));
    let bindings = BTreeSet::from_iter(users.flat_map(held_by).map(|it| it.binding).filter(|it| filter.matches(it)));
    let mut resources = Vec::<Resource>::new();
    for Binding { resource_type, name, pattern, principal, host, operation, effect } in bindings {
        let entry = Entry { principal, host, operation, effect };
        match resources.last_mut() {
            Some(last) if (last.resource_type, &last.name, last.pattern) == (resource_type, &name, pattern) => {
                last.entries.push(entry);
            }
            _ => resources.push(Resource { resource_type, name, pattern, entries: vec![entry] }),
        }
    }
    DescribeAclsResponse { resources, ..Default::default() }
}

pub(in crate::kafka) async fn create(call: &Call, request: CreateAclsRequest) -> CreateAclsResponse {
    let outcomes = create_all(call, &request.bindings).await;
    let outcomes = outcomes.unwrap_or_else(|refusal| vec![Err(refusal); request.bindings.len()]);
    let result = |outcome: Result<(), Refusal>| Created { refusal: outcome.err().unwrap_or_default() };
    CreateAclsResponse { throttle_ms: 0, results: outcomes.into_iter().map(result).collect() }
}

async fn create_all(call: &Call, bindings: &[Binding]) -> Result<Vec<Result<(), Refusal>>, Refusal> {
    permitted(call, Permission::Alter).await?;
    check_count(bindings.len())?;
    let wanted = Vec::from_iter(bindings.iter().map(Binding::to_grant));
    let mut grants = ByUser::<Vec<Grant>>::new();
    for (user, grant) in wanted.iter().flatten() {
        grants.entry((*user).to_owned()).or_default().push(grant.clone());
    }
    let outcomes = call.who.create_acls(grants).await.map_err(Refusal::on_cluster)?;
    Ok(wanted.into_iter().map(|wanted| outcomes[wanted?.0].clone().map_err(Refusal::on_cluster)).collect())
}

pub(in crate::kafka) async fn delete(call: &Call, request: DeleteAclsRequest) -> DeleteAclsResponse {
    let outcomes = delete_all(call, &request.filters).await;
    let outcomes = outcomes.unwrap_or_else(|refusal| vec![Err(refusal); request.filters.len()]);
    let result = |outcome| match outcome {
        Ok(matches) => Filtered { matches, ..Default::default() },
        Err(refusal) => Filtered { refusal, matches: Vec::new() },
    };
    DeleteAclsResponse { throttle_ms: 0, results: outcomes.into_iter().map(result).collect() }
}

async fn delete_all(call: &Call, filters: &[Filter]) -> Result<Vec<Result<Vec<Deleted>, Refusal>>, Refusal> {
    let metadata = permitted(call, Permission::Alter).await?;
    check_count(filters.len())?;
    let named: Option<BTreeSet<&str>> = filters.iter().map(Filter::user).collect();
    let users = metadata.users().filter(|user| named.as_ref().is_none_or(|named| named.contains(&*user.name)));
    let held = Vec::from_iter(users.flat_map(held_by));

    let mut matched = Vec::new();
    let mut count = 0;
    for filter in filters {
        let matches = filter.check().map(|()| Vec::from_iter(held.iter().filter(|it| filter.matches(&it.binding))));
        count += matches.as_ref().map_or(0, Vec::len);
        check_count(count)?;
        matched.push(matches);
        // Many filters against many grants would otherwise keep other clients from this thread.
        tokio::task::coop::consume_budget().await;
    }

    let mut grants = ByUser::<Vec<Grant>>::new();
    for Held { user, grant, .. } in matched.iter().flatten().flatten() {
        grants.entry((*user).to_owned()).or_default().push(Grant::clone(grant));
    }
    let outcomes = call.who.delete_acls(grants).await.map_err(Refusal::on_cluster)?;
    let row = |(binding, user): (&Binding, &str)| {
        let refusal = outcomes[user].clone().err().map(Refusal::on_cluster).unwrap_or_default();
        let Binding { resource_type, name, pattern, principal, host, operation, effect } = binding.clone();
        Deleted { refusal, resource_type, name, pattern, principal, host, operation, effect }
    };
    // A plain grant and the ACL that reads the same are one binding.
    let rows = |matches: Vec<&Held>| {
        BTreeSet::from_iter(matches.into_iter().map(|it| (&it.binding, it.user))).into_iter().map(row).collect()
    };
    Ok(matched.into_iter().map(|matches| matches.map(rows)).collect())
}
