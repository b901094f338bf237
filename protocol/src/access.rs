//! What users can be granted, what their names and passwords may be, and where they need none.

use std::{fmt, net::SocketAddr};

use serde::Serialize;

use crate::{Error, ErrorKind, Result, api, peer::control as stored, topic::check_name};

/// The `tracing` target of the audit log's events.
pub const AUDIT_TARGET: &str = "rangelog::audit";

const MAX_USER_BYTES: usize = 64;
/// As long as a group's name may be.
const MAX_GRANTED_BYTES: usize = 255;
const PASSWORD_BYTES: std::ops::RangeInclusive<usize> = 8..=1024;

/// What may be done with a topic or a group. The numbers are stored, and are those of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Permission {
    /// See it in lists, with its settings, offsets and lag. Every other permission includes this.
    Describe = 1,
    /// Read a topic's records, or consume as a group.
    Read = 2,
    /// Produce to a topic, or reset a group's positions.
    Write = 3,
    /// All of those, and create, change or delete it.
    Admin = 4,
}

/// The kind of thing that a grant is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Scope {
    /// Topics.
    Topic = 1,
    /// Groups of every kind, queues included.
    Group = 2,
}

/// One permission, on what has a name or on all whose names begin with it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Grant {
    /// Whether it is for topics or for groups.
    pub scope: Scope,
    /// The name, which need not exist yet.
    pub name: String,
    /// Whether it is for every name that begins with `name`.
    pub prefix: bool,
    /// What it allows.
    pub permission: Permission,
}

impl Grant {
    /// A grant for exactly this name.
    pub fn new(permission: Permission, scope: Scope, name: impl Into<String>) -> Self {
        Self { scope, name: name.into(), prefix: false, permission }
    }

    /// A grant for every name that begins with `prefix`, which may be empty.
    pub fn for_prefix(permission: Permission, scope: Scope, prefix: impl Into<String>) -> Self {
        Self { prefix: true, ..Self::new(permission, scope, prefix) }
    }

    /// Whether it lets its holder do `wanted` with the topic or group `name`.
    pub fn allows(&self, wanted: Permission, scope: Scope, name: &str) -> bool {
        let includes =
            self.permission == wanted || self.permission == Permission::Admin || wanted == Permission::Describe;
        includes && self.scope == scope && if self.prefix { name.starts_with(&self.name) } else { name == self.name }
    }

    /// Refuses a grant that could never apply to anything.
    fn checked(permission: i32, scope: i32, name: String, prefix: bool) -> Result<Self> {
        let known = [Permission::Describe, Permission::Read, Permission::Write, Permission::Admin];
        let permission = known.into_iter().find(|&it| it as i32 == permission);
        let scope = [Scope::Topic, Scope::Group].into_iter().find(|&it| it as i32 == scope);
        let (permission, scope) =
            permission.zip(scope).ok_or_else(|| invalid("a grant needs a permission and a scope"))?;
        if name.ends_with('*') {
            return Err(invalid("'*' is no wildcard; grant on a prefix, which may be empty"));
        }
        match scope {
            _ if prefix && name.is_empty() => {}
            Scope::Topic => check_name(&name)?,
            Scope::Group if (1..=MAX_GRANTED_BYTES).contains(&name.len()) => {}
            Scope::Group => return Err(invalid(format!("a group's name has 1 to {MAX_GRANTED_BYTES} bytes"))),
        }
        Ok(Self { scope, name, prefix, permission })
    }
}

impl TryFrom<api::Grant> for Grant {
    type Error = Error;

    fn try_from(api::Grant { permission, scope, name, prefix }: api::Grant) -> Result<Self> {
        Self::checked(permission, scope, name, prefix)
    }
}

impl TryFrom<stored::Grant> for Grant {
    type Error = Error;

    fn try_from(stored::Grant { permission, scope, name, prefix }: stored::Grant) -> Result<Self> {
        Self::checked(permission, scope, name, prefix)
    }
}

impl From<&Grant> for api::Grant {
    fn from(it: &Grant) -> Self {
        Self { permission: it.permission as i32, scope: it.scope as i32, name: it.name.clone(), prefix: it.prefix }
    }
}

impl From<&Grant> for stored::Grant {
    fn from(it: &Grant) -> Self {
        Self { permission: it.permission as i32, scope: it.scope as i32, name: it.name.clone(), prefix: it.prefix }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Describe => "describe",
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        })
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Topic { "topic" } else { "group" })
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scope, name, prefix, permission } = self;
        write!(f, "{permission} on {scope}{} {name:?}", if *prefix { " prefix" } else { "" })
    }
}

/// Checks a user's name. None of its characters needs escaping in SCRAM or in an HTTP header.
pub fn check_user_name(name: &str) -> Result<()> {
    let is_legal = |byte: u8| byte.is_ascii_alphanumeric() || b"._-@".contains(&byte);
    if (1..=MAX_USER_BYTES).contains(&name.len()) && name.bytes().all(is_legal) {
        return Ok(());
    }
    Err(invalid(format!("a user's name is 1 to {MAX_USER_BYTES} ASCII letters, digits, '.', '_', '-' or '@'")))
}

/// Whether `HOST:PORT` can only be this machine. Any other name could lead anywhere by the time that it is used.
pub fn is_loopback(address: &str) -> bool {
    let is_localhost = address.rsplit_once(':').is_some_and(|(host, _)| host.eq_ignore_ascii_case("localhost"));
    is_localhost || address.parse::<SocketAddr>().is_ok_and(|address| address.ip().to_canonical().is_loopback())
}

/// A password that may be given to a user. It is never printed.
#[derive(Clone)]
pub struct Password(String);

impl Password {
    /// Checks the text.
    pub fn new(text: impl Into<String>) -> Result<Self> {
        let text = text.into();
        if PASSWORD_BYTES.contains(&text.len()) && !text.contains(char::is_control) {
            return Ok(Self(text));
        }
        let (least, most) = PASSWORD_BYTES.into_inner();
        Err(invalid(format!("a password is one line of {least} to {most} bytes, with no control characters")))
    }

    /// The text.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Password {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Password(..)")
    }
}

fn invalid(message: impl Into<String>) -> Error {
    ErrorKind::InvalidArgument.error(message)
}

#[cfg(test)]
mod tests {
    use super::{Permission::*, Scope::*, *};

    #[test]
    fn admin_includes_all_and_all_include_describe() {
        let allowed =
            |held| [Describe, Read, Write, Admin].map(|it| Grant::new(held, Topic, "a").allows(it, Topic, "a"));
        assert_eq!(allowed(Describe), [true, false, false, false]);
        assert_eq!(allowed(Read), [true, true, false, false]);
        assert_eq!(allowed(Write), [true, false, true, false]);
        assert_eq!(allowed(Admin), [true; 4]);
    }

    #[test]
    fn a_grant_reaches_no_further_than_its_name_and_its_scope() {
        let reach = |grant: Grant| ["a", "ab", "abc", "Ab"].map(|name| grant.allows(Read, Topic, name));
        assert_eq!(reach(Grant::new(Read, Topic, "ab")), [false, true, false, false]);
        assert_eq!(reach(Grant::for_prefix(Read, Topic, "ab")), [false, true, true, false]);
        assert_eq!(reach(Grant::for_prefix(Read, Topic, "")), [true; 4]);
        assert_eq!(reach(Grant::for_prefix(Admin, Group, "")), [false; 4]);
    }

    #[test]
    fn a_grant_that_could_never_apply_is_refused() {
        for grant in [Grant::new(Read, Topic, ""), Grant::new(Read, Group, ""), Grant::new(Read, Topic, "orders*")] {
            assert!(Grant::try_from(api::Grant::from(&grant)).is_err(), "{grant}");
        }
        assert!(Grant::try_from(api::Grant { name: "a".to_owned(), ..Default::default() }).is_err());
    }

    #[test]
    fn a_password_is_not_shown_even_when_it_is_refused() {
        assert!(!format!("{:?}", Password::new("long enough")).contains("enough"));
        assert!(!Password::new("two\nlines").unwrap_err().message().contains("lines"));
    }
}
