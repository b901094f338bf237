//! The source's users, ACLs and quotas. None is copied, so only enough is read to say what there is.

use std::collections::BTreeSet;

use rangelog_protocol::Result;
use rangelog_wire::messages;

use super::{Source, check, connection::requests};

/// In a filter of ACLs.
const ANY: i8 = 1;
const SECURITY_DISABLED: i16 = 54;

messages! { Encode:
    struct AclsRequest {
        kind: i8 = ANY,
        name: Option<String>,
        pattern: i8 = ANY,
        principal: Option<String>,
        host: Option<String>,
        operation: i8 = ANY,
        permission: i8 = ANY,
    }
    struct QuotasRequest { components: Vec<String>, is_strict: bool }
    struct UsersRequest { users: Option<Vec<String>> }
}

messages! { Decode:
    struct AclsResponse { _throttle_ms: i32, error: i16, _why: String, resources: Vec<Guarded> }
    struct Guarded { _kind: i8, _name: String, _pattern: i8, acls: Vec<Acl> }
    struct Acl { principal: String, _host: String, _operation: i8, _permission: i8 }
    struct QuotasResponse { _throttle_ms: i32, error: i16, _why: String, quotas: Vec<Quota> }
    struct Quota { entity: Vec<EntityPart>, values: Vec<QuotaValue> }
    struct EntityPart { kind: String, _name: String }
    struct QuotaValue { key: String, _value: f64 }
    struct UsersResponse { _throttle_ms: i32, error: i16, _why: String, users: Vec<User> }
    struct User { name: String, _error: i16, _why: String, _credentials: Vec<Credential> }
    struct Credential { _mechanism: i8, _iterations: i32 }
}

requests! {
    29 DescribeAcls [1..=3] flexible 2: AclsRequest => AclsResponse;
    48 DescribeClientQuotas [0..=1] flexible 1: QuotasRequest => QuotasResponse;
    50 DescribeUserScramCredentials [0..=0] flexible 0: UsersRequest => UsersResponse;
}

impl Source {
    /// Those whom some ACL names.
    pub async fn principals(&mut self) -> Result<BTreeSet<String>> {
        let response = self.ask_any(&AclsRequest::default()).await?;
        if response.error != SECURITY_DISABLED {
            check(response.error)?;
        }
        Ok(response.resources.into_iter().flat_map(|it| it.acls).map(|acl| acl.principal).collect())
    }

    /// The kinds of quota that are set, each as whom it is for and what it limits, such as `user` and
    /// `producer_byte_rate`.
    pub async fn quota_kinds(&mut self) -> Result<BTreeSet<(String, String)>> {
        let response = self.ask_any(&QuotasRequest::default()).await?;
        check(response.error)?;
        let kinds = response.quotas.into_iter().flat_map(|Quota { entity, values }| {
            let whom = Vec::from_iter(entity.into_iter().map(|part| part.kind)).join(" and ");
            values.into_iter().map(move |value| (whom.clone(), value.key))
        });
        Ok(kinds.collect())
    }

    /// Those who have a password for SCRAM.
    pub async fn users(&mut self) -> Result<BTreeSet<String>> {
        let response = self.ask_any(&UsersRequest::default()).await?;
        check(response.error)?;
        Ok(response.users.into_iter().map(|user| user.name).collect())
    }
}
