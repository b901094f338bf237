//! Grants, and how they decide a request.
//!
//! A plain grant is one of four broad permissions on topics or groups. An ACL is a grant that means exactly what it
//! does in Kafka. What is wanted is allowed if some grant allows it and no ACL denies it.

use std::{fmt, net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, api, invalid, topic::check_name};

/// The one name in [`Scope::Cluster`], which is Kafka's.
pub const CLUSTER_NAME: &str = "kafka-cluster";
/// As long as a group's name may be.
const MAX_GRANTED_BYTES: usize = 255;

/// What may be done. The first four make plain grants, and the rest only ACLs. The numbers are stored, and are those
/// of the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Permission {
    /// See it in lists, with its settings, offsets and lag. Every other plain grant includes this.
    Describe = 1,
    /// Read a topic's records, or consume as a group.
    Read = 2,
    /// Produce to a topic, or reset a group's positions.
    Write = 3,
    /// All of those, and create, change or delete it. In an ACL it is Kafka's `All`.
    Admin = 4,
    /// Create a topic.
    Create = 5,
    /// Delete a topic or its records, or a group or its positions.
    Delete = 6,
    /// Change a topic's ranges, or the cluster's users and grants.
    Alter = 7,
    /// See its settings.
    DescribeConfigs = 8,
    /// Change its settings.
    AlterConfigs = 9,
    /// What Kafka's brokers ask of each other.
    ClusterAction = 10,
    /// Get a producer's id.
    IdempotentWrite = 11,
}

impl Permission {
    /// Every one.
    pub const ALL: [Self; 11] = [
        Self::Describe,
        Self::Read,
        Self::Write,
        Self::Admin,
        Self::Create,
        Self::Delete,
        Self::Alter,
        Self::DescribeConfigs,
        Self::AlterConfigs,
        Self::ClusterAction,
        Self::IdempotentWrite,
    ];

    /// The narrowest permission of a plain grant that covers this one.
    pub fn broadened(self) -> Self {
        match self {
            Self::Describe | Self::DescribeConfigs => Self::Describe,
            Self::Read | Self::Write => self,
            _ => Self::Admin,
        }
    }
}

/// The kind of thing that a grant is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Scope {
    /// Topics.
    Topic = 1,
    /// Groups of every kind, queues included.
    Group = 2,
    /// The cluster, by the name `kafka-cluster`. Only for ACLs.
    Cluster = 3,
    /// The ids of transactional producers. Only for ACLs.
    TransactionalId = 4,
}

/// One permission, on what has a name or on all whose names begin with it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "Shown", try_from = "Shown")]
#[non_exhaustive]
pub struct Grant {
    /// The kind of thing that it is for.
    pub scope: Scope,
    /// The name, which need not exist yet.
    pub name: String,
    /// Whether it is for every name that begins with `name`.
    pub prefix: bool,
    /// What it allows, unless it is an ACL that denies.
    pub permission: Permission,
    /// Present if it is an ACL. `permission` then covers just what Kafka's operation of that name does.
    pub acl: Option<Acl>,
}

/// What only an ACL can say. The default allows, from anywhere.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Acl {
    /// It forbids, whatever other grants allow.
    pub deny: bool,
    /// It counts only for clients at these addresses.
    pub host: Option<Host>,
}

/// An IP address, or a block of them in CIDR's notation. It keeps its spelling, which tools compare with their own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host {
    text: String,
    block: IpNet,
}

impl FromStr for Host {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let single = text.parse::<IpAddr>().map(|address| IpNet::from(address.to_canonical()));
        let block = single.or_else(|_| text.parse());
        let block = block.map_err(|_| invalid("a host is an IP address or a block such as 10.0.0.0/8, not a name"))?;
        // A client's address is compared in its IPv4 form, so such a block would hold none.
        if block.network().to_canonical() != block.network() {
            return Err(invalid("write a block of IPv4 addresses as IPv4, such as 10.0.0.0/8"));
        }
        Ok(Self { text: text.to_owned(), block })
    }
}

/// What an operation asks of its client's grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wanted<'a> {
    /// The kind of thing that it is done to.
    pub scope: Scope,
    /// That thing's name.
    pub name: &'a str,
    /// What a plain grant must allow.
    pub plain: Permission,
    /// What an ACL must allow, and none may deny.
    pub operation: Permission,
}

/// What grants say about an operation. Of two verdicts, the greater holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// None speaks of it.
    #[default]
    Silent,
    /// One allows it.
    Allowed,
    /// One denies it.
    Denied,
}

impl<'a> Wanted<'a> {
    /// One of Kafka's operations, which the plain grant that covers it allows too.
    pub fn new(operation: Permission, scope: Scope, name: &'a str) -> Self {
        Self { scope, name, plain: operation.broadened(), operation }
    }

    /// What `grants` say, for a client at `from`.
    pub fn judge<'g>(&self, grants: impl IntoIterator<Item = &'g Grant>, from: IpAddr) -> Verdict {
        let applying = grants.into_iter().filter(|it| it.covers(self) && it.reaches(from));
        applying.map(|it| if it.denies() { Verdict::Denied } else { Verdict::Allowed }).max().unwrap_or_default()
    }
}

impl Grant {
    /// A grant for exactly this name. It is a plain one if there is such a thing, and otherwise an ACL.
    pub fn new(permission: Permission, scope: Scope, name: impl Into<String>) -> Self {
        let acl = (!can_be_plain(permission, scope)).then(Acl::default);
        Self { scope, name: name.into(), prefix: false, permission, acl }
    }

    /// A grant for every name that begins with `prefix`, which may be empty.
    pub fn for_prefix(permission: Permission, scope: Scope, prefix: impl Into<String>) -> Self {
        Self { prefix: true, ..Self::new(permission, scope, prefix) }
    }

    /// The ACL with this grant's permission, scope and name.
    pub fn into_acl(self, acl: Acl) -> Self {
        Self { acl: Some(acl), ..self }
    }

    /// Whether it lets its holder do `wanted` with `name`, from some address and unless another grant denies that.
    pub fn allows(&self, wanted: Permission, scope: Scope, name: &str) -> bool {
        !self.denies() && self.covers(&Wanted::new(wanted, scope, name))
    }

    /// Whether it is an ACL that forbids.
    pub fn denies(&self) -> bool {
        self.acl.as_ref().is_some_and(|acl| acl.deny)
    }

    /// The addresses that it is limited to.
    pub fn host(&self) -> Option<&Host> {
        self.acl.as_ref()?.host.as_ref()
    }

    /// Whether `name` is among those that it is for.
    pub fn names(&self, name: &str) -> bool {
        if self.prefix { name.starts_with(&self.name) } else { name == self.name }
    }

    /// `read`, or `deny-read`. A program that knows nothing of denials then cannot take one for a permission.
    pub fn effect(&self) -> String {
        format!("{}{}", if self.denies() { "deny-" } else { "" }, self.permission)
    }

    fn covers(&self, wanted: &Wanted<'_>) -> bool {
        use Permission::*;
        let held = self.permission;
        let includes = match (&self.acl, wanted.operation) {
            _ if held == Admin => true,
            (None, _) => held == wanted.plain || wanted.plain == Describe,
            (Some(Acl { deny: false, .. }), Describe) => matches!(held, Describe | Read | Write | Delete | Alter),
            (Some(Acl { deny: false, .. }), DescribeConfigs) => matches!(held, DescribeConfigs | AlterConfigs),
            (Some(_), operation) => held == operation,
        };
        includes && self.scope == wanted.scope && self.names(wanted.name)
    }

    fn reaches(&self, from: IpAddr) -> bool {
        self.host().is_none_or(|host| host.block.contains(&from.to_canonical()))
    }

    /// Refuses a grant that could never apply to anything.
    pub fn checked(self) -> Result<Self> {
        let Self { scope, name, prefix, permission, acl } = &self;
        if acl.is_none() && !can_be_plain(*permission, *scope) {
            return Err(invalid(format!("only an ACL can be for {permission} on a {scope}")));
        }
        // Kafka lets a group's name end in a star, and so must its ACLs. A star alone is its word for every name.
        let may_end_in_star = acl.is_some() && *scope != Scope::Topic && (*prefix || name != "*");
        if name.ends_with('*') && !may_end_in_star {
            return Err(invalid("'*' is no wildcard; grant on a prefix, which may be empty"));
        }
        match scope {
            Scope::Cluster if name == CLUSTER_NAME => {}
            Scope::Cluster => return Err(invalid(format!("the cluster's name in an ACL is {CLUSTER_NAME}"))),
            _ if *prefix && name.is_empty() => {}
            Scope::Topic => check_name(name)?,
            _ if (1..=MAX_GRANTED_BYTES).contains(&name.len()) => {}
            _ => return Err(invalid(format!("a {scope}'s name has 1 to {MAX_GRANTED_BYTES} bytes"))),
        }
        Ok(self)
    }

    fn numbered(permission: i32, scope: i32, name: String, prefix: bool, acl: Option<Acl>) -> Result<Self> {
        let scopes = [Scope::Topic, Scope::Group, Scope::Cluster, Scope::TransactionalId];
        let lacking = || invalid("a grant needs a permission and a scope");
        let permission = Permission::ALL.into_iter().find(|&it| it as i32 == permission).ok_or_else(lacking)?;
        let scope = scopes.into_iter().find(|&it| it as i32 == scope).ok_or_else(lacking)?;
        Self { scope, name, prefix, permission, acl }.checked()
    }
}

fn can_be_plain(permission: Permission, scope: Scope) -> bool {
    permission.broadened() == permission && matches!(scope, Scope::Topic | Scope::Group)
}

/// An ACL's message has no `permission`, so that a release without ACLs refuses it and cannot take a denial for a grant.
impl TryFrom<api::Grant> for Grant {
    type Error = Error;

    fn try_from(api::Grant { permission, scope, name, prefix, acl }: api::Grant) -> Result<Self> {
        let Some(api::Acl { operation, deny, host }) = acl else {
            return Self::numbered(permission, scope, name, prefix, None);
        };
        if permission != 0 {
            return Err(invalid("a grant has a permission or an ACL, not both"));
        }
        let host = host.as_deref().map(str::parse).transpose()?;
        Self::numbered(operation, scope, name, prefix, Some(Acl { deny, host }))
    }
}

impl From<&Grant> for api::Grant {
    fn from(it: &Grant) -> Self {
        let operation = it.permission as i32;
        let host = it.host().map(Host::to_string);
        let acl = it.acl.as_ref().map(|acl| api::Acl { operation, deny: acl.deny, host });
        let permission = if acl.is_some() { 0 } else { operation };
        Self { permission, scope: it.scope as i32, name: it.name.clone(), prefix: it.prefix, acl }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Shown {
    scope: Scope,
    name: String,
    prefix: bool,
    permission: String,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    acl: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
}

impl From<Grant> for Shown {
    fn from(it: Grant) -> Self {
        let (permission, host) = (it.effect(), it.host().map(Host::to_string));
        Self { scope: it.scope, name: it.name, prefix: it.prefix, permission, acl: it.acl.is_some(), host }
    }
}

impl TryFrom<Shown> for Grant {
    type Error = Error;

    fn try_from(Shown { scope, name, prefix, permission: effect, acl, host }: Shown) -> Result<Self> {
        let (deny, word) = effect.strip_prefix("deny-").map_or((false, &*effect), |word| (true, word));
        let permission = Permission::ALL.into_iter().find(|it| it.to_string() == word);
        let permission = permission.ok_or_else(|| invalid(format!("{effect:?} is no permission")))?;
        let host = host.as_deref().map(str::parse).transpose()?;
        let acl = (acl || deny || host.is_some()).then_some(Acl { deny, host });
        Self { scope, name, prefix, permission, acl }.checked()
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Display for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { scope, name, prefix, acl, .. } = self;
        write!(f, "{} on {scope}{} {name:?}", self.effect(), if *prefix { " prefix" } else { "" })?;
        if let Some(host) = self.host() {
            write!(f, " from {host}")?;
        }
        f.write_str(if acl.is_some() { " (ACL)" } else { "" })
    }
}
