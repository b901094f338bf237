//! What each operation asks of its client, in terms of grants. What has not been granted is denied.

use std::net::IpAddr;

use rangelog_cluster::Metadata;
use rangelog_protocol::{
    Error, ErrorKind,
    access::{
        CLUSTER_NAME,
        Permission::{self, Create, Delete, Describe, DescribeConfigs, Read, Write},
        Scope, Verdict, Wanted,
    },
};

/// What is quoted of a name, which a client may make as long as a request.
const MAX_QUOTED_BYTES: usize = 255;

/// What an operation asks of its client. A permission here is the operation that Kafka would check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need<'a> {
    /// To be any user.
    Login,
    /// A permission on the topic with this name, whether or not there is one.
    Topic(Permission, &'a str),
    /// To delete this topic, and not only records of it.
    TopicDeletion(&'a str),
    /// A permission on the group with this name.
    Group(Permission, &'a str),
    /// To move this group's positions without being a member.
    GroupReset(&'a str),
    /// To delete positions of this group.
    PositionDeletion(&'a str),
    /// A permission on this transactional id.
    Transaction(Permission, &'a str),
    /// A permission on the cluster.
    Cluster(Permission),
    /// To see a node's settings, which any user may unless that is denied.
    NodeSettings,
    /// To be an administrator.
    Administrator,
}

impl<'a> Need<'a> {
    fn wanted(self) -> Option<Wanted<'a>> {
        Some(match self {
            Self::Topic(operation, name) => Wanted::new(operation, Scope::Topic, name),
            Self::TopicDeletion(name) => Wanted::new(Delete, Scope::Topic, name),
            Self::Group(operation, name) => Wanted::new(operation, Scope::Group, name),
            Self::GroupReset(name) => Wanted { plain: Write, ..Wanted::new(Read, Scope::Group, name) },
            Self::PositionDeletion(name) => Wanted { plain: Write, ..Wanted::new(Delete, Scope::Group, name) },
            Self::Transaction(operation, id) => Wanted::new(operation, Scope::TransactionalId, id),
            Self::Cluster(operation) => Wanted::new(operation, Scope::Cluster, CLUSTER_NAME),
            Self::NodeSettings => Wanted::new(DescribeConfigs, Scope::Cluster, CLUSTER_NAME),
            Self::Login | Self::Administrator => return None,
        })
    }

    fn verdict(self, metadata: &Metadata, user: &str, from: IpAddr) -> Verdict {
        self.wanted().map(|wanted| metadata.judge(user, from, wanted)).unwrap_or_default()
    }

    /// For a client at `from` that has proved the name `user`.
    pub(crate) fn is_met(self, metadata: &Metadata, user: &str, from: IpAddr) -> bool {
        let is_allowed = |need: Need<'_>| need.verdict(metadata, user, from) == Verdict::Allowed;
        match self {
            Self::Login => true,
            Self::Administrator => metadata.user(user).is_some_and(|user| user.is_administrator),
            Self::NodeSettings => self.verdict(metadata, user, from) != Verdict::Denied,
            // As in Kafka, an ACL on the cluster settles these two, whatever is denied on the topic.
            Self::Topic(Create, _) => is_allowed(self) || is_allowed(Self::Cluster(Create)),
            Self::TopicDeletion(name) => {
                is_allowed(self) && is_allowed(Self::Topic(Describe, name)) || is_allowed(Self::Cluster(Delete))
            }
            _ => is_allowed(self),
        }
    }

    pub(crate) fn refusal(self, metadata: &Metadata, user: &str, from: IpAddr) -> Error {
        let Some(Wanted { scope, name, plain, operation }) = self.wanted() else {
            return ErrorKind::PermissionDenied
                .error(format!("user {user} is no administrator, and only those may do this"));
        };
        let name = &name[..name.floor_char_boundary(MAX_QUOTED_BYTES)];
        let denied = |what| format!("an ACL denies user {user} {what} on {scope} {name:?}; see `rangelog acl list`");
        let remedy = "an administrator can add it with `rangelog acl grant`";
        ErrorKind::PermissionDenied.error(match (self.verdict(metadata, user, from), scope) {
            (Verdict::Denied, _) => denied(operation),
            (Verdict::Allowed, _) => denied(Describe),
            (_, Scope::Cluster) => {
                format!("user {user} is no administrator, and has no ACL for {operation} on the cluster")
            }
            _ if plain == operation => format!("user {user} lacks {plain} on {scope} {name:?}; {remedy}"),
            _ => format!("user {user} lacks {plain} on {scope} {name:?}, or an ACL for {operation}; {remedy}"),
        })
    }
}
