//! Translates between grants and Kafka's ACL bindings, and matches bindings against filters.
//!
//! Promise: a binding that is accepted is described back exactly as it came. A plain grant is described as the ACL that
//! reads the same.

use rangelog_protocol::access::{Acl, EVERYONE, Grant, Permission, Scope, check_user_name};

use crate::kafka::{
    code::{Refusal, invalid},
    operations::operation_of,
    wire::messages,
};

/// In a filter, this number matches every resource type, pattern type, operation or permission type.
const ANY: i8 = 1;
const SCOPES: [(i8, Scope); 4] =
    [(2, Scope::Topic), (3, Scope::Group), (4, Scope::Cluster), (5, Scope::TransactionalId)];
/// These include the types and operations of features that only Kafka has, which a filter may ask for.
const LAST_RESOURCE_TYPE: i8 = 7;
const LAST_OPERATION: i8 = 15;

/// In a filter, every pattern that applies to the name.
const MATCH: i8 = 2;
const LITERAL: i8 = 3;
const PREFIXED: i8 = 4;

const DENY: i8 = 2;
const ALLOW: i8 = 3;

/// Every name, or every host.
const WILDCARD: &str = "*";
const USER: &str = "User:";

messages! { Decode:
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Binding { resource_type: i8, name: String, pattern: i8, principal: String, host: String, operation: i8, effect: i8 }

    struct Filter {
        resource_type: i8,
        name: Option<String>,
        pattern: i8,
        principal: Option<String>,
        host: Option<String>,
        operation: i8,
        effect: i8,
    }
}

impl Binding {
    pub fn of(user: &str, grant: &Grant) -> Self {
        let is_for_all = grant.prefix && grant.name.is_empty();
        let (resource_type, _) = SCOPES.into_iter().find(|it| it.1 == grant.scope).expect("every scope is Kafka's");
        Self {
            resource_type,
            name: if is_for_all { WILDCARD } else { &grant.name }.to_owned(),
            pattern: if grant.prefix && !is_for_all { PREFIXED } else { LITERAL },
            principal: format!("{USER}{user}"),
            host: grant.host().map_or_else(|| WILDCARD.to_owned(), ToString::to_string),
            operation: operation_of(grant.permission),
            effect: if grant.denies() { DENY } else { ALLOW },
        }
    }

    /// The user and its grant. What Kafka would store and never apply is refused.
    pub fn to_grant(&self) -> Result<(&str, Grant), Refusal> {
        let user = self.principal.strip_prefix(USER);
        let user = user.ok_or_else(|| invalid(format!("a principal is {USER}NAME, or {USER}{EVERYONE} for all")))?;
        check_user_name(user).map_err(Refusal::on_cluster)?;
        let scope = SCOPES.into_iter().find(|it| it.0 == self.resource_type).map(|(_, scope)| scope);
        let scope = scope.ok_or_else(|| invalid("an ACL is for topics, groups, transactional ids or the cluster"))?;
        let permission = Permission::ALL.into_iter().find(|&it| operation_of(it) == self.operation);
        let permission = permission.ok_or_else(|| {
            invalid(format!(
                "an ACL cannot be for operation {}; those from 2 (All) to 12 (IdempotentWrite) can",
                self.operation
            ))
        })?;
        let grant = match (self.pattern, &*self.name) {
            (_, "") => return Err(invalid("an ACL needs a resource's name, a prefix, or '*'")),
            (LITERAL, WILDCARD) => Grant::for_prefix(permission, scope, ""),
            (LITERAL, name) => Grant::new(permission, scope, name),
            (PREFIXED, prefix) => Grant::for_prefix(permission, scope, prefix),
            _ => return Err(invalid("an ACL's pattern is literal or prefixed")),
        };
        if ![ALLOW, DENY].contains(&self.effect) {
            return Err(invalid("an ACL allows or denies"));
        }
        let host = (self.host != WILDCARD).then(|| self.host.parse()).transpose().map_err(Refusal::on_cluster)?;
        let grant = grant.into_acl(Acl { deny: self.effect == DENY, host }).checked().map_err(Refusal::on_cluster)?;
        assert_eq!(&Self::of(user, &grant), self, "an ACL would not be described as it was created");
        Ok((user, grant))
    }
}

impl Filter {
    pub fn check(&self) -> Result<(), Refusal> {
        let numbers = [
            (self.resource_type, LAST_RESOURCE_TYPE, "resource type"),
            (self.pattern, PREFIXED, "pattern type"),
            (self.operation, LAST_OPERATION, "operation"),
            (self.effect, ALLOW, "permission type"),
        ];
        let unknown = numbers.into_iter().find(|(number, last, _)| !(ANY..=*last).contains(number));
        unknown.map_or(Ok(()), |(number, _, what)| Err(invalid(format!("a filter cannot have {what} {number}"))))
    }

    /// The one user whose grants it can match, if it names a principal. No user has the empty name.
    pub fn user(&self) -> Option<&str> {
        self.principal.as_ref().map(|principal| principal.strip_prefix(USER).unwrap_or_default())
    }

    pub fn matches(&self, binding: &Binding) -> bool {
        let admits = |wanted: i8, held: i8| wanted == ANY || wanted == held;
        let is_named = |name: &String| match (self.pattern, binding.pattern) {
            (MATCH, PREFIXED) => name.starts_with(&binding.name),
            (MATCH, _) => *name == binding.name || binding.name == WILDCARD,
            _ => *name == binding.name,
        };
        admits(self.resource_type, binding.resource_type)
            && admits(self.operation, binding.operation)
            && admits(self.effect, binding.effect)
            && (self.pattern == MATCH || admits(self.pattern, binding.pattern))
            && self.name.as_ref().is_none_or(is_named)
            && self.principal.as_ref().is_none_or(|principal| *principal == binding.principal)
            && self.host.as_ref().is_none_or(|host| *host == binding.host)
    }
}
