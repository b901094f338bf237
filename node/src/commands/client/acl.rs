//! `rangelog acl`.

use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use rangelog_client::{Acl, Grant, Host, Permission, Scope};
use rangelog_protocol::access::CLUSTER_NAME;
use serde::Serialize;

use super::Report;
use crate::commands::text::table;

/// The flags that make plain grants.
const PLAIN: [&str; 4] = ["describe", "read", "write", "admin"];

#[derive(Subcommand)]
pub(crate) enum AclCommand {
    /// Let a user do something with topics or groups. Each permission is granted on each of those named
    #[command(after_help = "Examples:
  rangelog acl grant billing --read --topic orders --group billing
  rangelog acl grant shop --write --topic-prefix orders.
  rangelog acl grant prometheus --describe --topic-prefix= --group-prefix=    on all of them
  rangelog acl grant '*' --read --topic news    to every user
  rangelog acl grant shop --operation create --topic-prefix orders.
  rangelog acl grant billing --operation write --transactional-id-prefix billing-
  rangelog acl grant shop --deny --operation all --topic orders.audit --host 10.1.0.0/16")]
    Grant(Box<Change>),
    /// Take grants back, named as they were given. That reaches streams that are open, too
    #[command(after_help = "Example:\n  rangelog acl revoke billing --read --topic orders")]
    Revoke(Box<Change>),
    /// List the grants. One who may not describe the cluster sees only its own, and those of everyone
    #[command(after_help = "Examples:\n  rangelog acl list\n  rangelog acl list billing --json")]
    List {
        /// Only this user's
        name: Option<String>,
        #[command(flatten)]
        report: Report,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("permissions").required(true).multiple(true)))]
#[command(group(ArgGroup::new("names").required(true).multiple(true)))]
pub(crate) struct Change {
    /// The user, or * for every user
    name: String,
    /// See it in lists, with its settings, offsets and lag. The other permissions include this
    #[arg(long, group = "permissions")]
    describe: bool,
    /// Read a topic, or consume as a group
    #[arg(long, group = "permissions")]
    read: bool,
    /// Produce to a topic, or reset a group
    #[arg(long, group = "permissions")]
    write: bool,
    /// All of those, and create, change or delete it
    #[arg(long, group = "permissions")]
    admin: bool,
    /// An ACL for just what this operation covers in Kafka: all, read, write, create, delete, alter, describe,
    /// describe-configs, alter-configs, cluster-action or idempotent-write
    #[arg(long, value_parser = operation, group = "permissions")]
    operation: Vec<Permission>,
    /// Forbid the operations, whatever else is granted
    #[arg(long, conflicts_with_all = PLAIN)]
    deny: bool,
    /// Count the operations only for clients at this IP address, or in this block of addresses
    #[arg(long, value_name = "ADDRESS[/BITS]", conflicts_with_all = PLAIN)]
    host: Option<Host>,
    /// A topic, which need not exist yet
    #[arg(long, value_name = "NAME", group = "names")]
    topic: Vec<String>,
    /// Every topic whose name begins like this
    #[arg(long, value_name = "PREFIX", group = "names")]
    topic_prefix: Vec<String>,
    /// A group or a queue, which need not exist yet
    #[arg(long, value_name = "NAME", group = "names")]
    group: Vec<String>,
    /// Every group whose name begins like this
    #[arg(long, value_name = "PREFIX", group = "names")]
    group_prefix: Vec<String>,
    /// The cluster, for an --operation
    #[arg(long, group = "names", conflicts_with_all = PLAIN)]
    cluster: bool,
    /// A transactional id, for an --operation
    #[arg(long, value_name = "ID", group = "names", conflicts_with_all = PLAIN)]
    transactional_id: Vec<String>,
    /// Every transactional id that begins like this
    #[arg(long, value_name = "PREFIX", group = "names", conflicts_with_all = PLAIN)]
    transactional_id_prefix: Vec<String>,
    #[command(flatten)]
    report: Report,
}

/// Takes `describe-configs`, and Kafka's `DescribeConfigs` and `DESCRIBE_CONFIGS` too.
fn operation(text: &str) -> Result<Permission, &'static str> {
    let letters = |text: &str| text.replace(['-', '_'], "").to_lowercase();
    let wanted = letters(text);
    let found = Permission::ALL.into_iter().find(|it| letters(&it.to_string()) == wanted);
    found.or((wanted == "all").then_some(Permission::Admin)).ok_or("there is no such operation")
}

impl Change {
    fn grants(&self) -> Vec<Grant> {
        let permissions = [Permission::Describe, Permission::Read, Permission::Write, Permission::Admin];
        let chosen = permissions.into_iter().zip([self.describe, self.read, self.write, self.admin]);
        let plain = chosen.filter(|&(_, is_chosen)| is_chosen).flat_map(|(permission, _)| self.on_each(permission));
        let acl = Acl { deny: self.deny, host: self.host.clone() };
        let acls = self.operation.iter().flat_map(|&operation| self.on_each(operation));
        plain.chain(acls.map(|grant| grant.into_acl(acl.clone()))).collect()
    }

    fn on_each(&self, permission: Permission) -> Vec<Grant> {
        let mut grants = Vec::from_iter(self.cluster.then(|| Grant::new(permission, Scope::Cluster, CLUSTER_NAME)));
        for (scope, names, prefixes) in [
            (Scope::Topic, &self.topic, &self.topic_prefix),
            (Scope::Group, &self.group, &self.group_prefix),
            (Scope::TransactionalId, &self.transactional_id, &self.transactional_id_prefix),
        ] {
            grants.extend(names.iter().map(|name| Grant::new(permission, scope, name)));
            grants.extend(prefixes.iter().map(|prefix| Grant::for_prefix(permission, scope, prefix)));
        }
        grants
    }

    fn print(&self, verb: &str) -> anyhow::Result<()> {
        let rows = Vec::from_iter(self.grants().into_iter().map(|grant| Row { user: self.name.clone(), grant }));
        let line = |Row { user, grant }: &Row| format!("{verb} user {user}: {grant}\n");
        self.report.print(&rows, |rows| rows.iter().map(line).collect())
    }
}

#[derive(Serialize)]
struct Row {
    user: String,
    #[serde(flatten)]
    grant: Grant,
}

impl AclCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Grant(change) => {
                change.report.target.client()?.grant(&change.name, &change.grants()).await?;
                change.print("Granted to")
            }
            Self::Revoke(change) => {
                change.report.target.client()?.revoke(&change.name, &change.grants()).await?;
                change.print("Revoked from")
            }
            Self::List { name, report } => {
                let mut users = report.target.client()?.list_users().await?;
                if let Some(name) = name {
                    users.retain(|it| it.user == name);
                    ensure!(!users.is_empty(), "there is no user {name:?} that you may see; see `rangelog user list`");
                }
                let rows = users
                    .into_iter()
                    .flat_map(|it| it.grants.into_iter().map(move |grant| Row { user: it.user.clone(), grant }));
                report.print(&Vec::from_iter(rows), |rows| {
                    table(["USER", "PERMISSION", "ON", "NAME", "KIND"], rows.iter().map(cells))
                })
            }
        }
    }
}

fn cells(Row { user, grant }: &Row) -> [String; 5] {
    let on = format!("{}{}", grant.scope, if grant.prefix { " prefix" } else { "" });
    [
        user.clone(),
        grant.effect(),
        on,
        if grant.name.is_empty() { "(all)".into() } else { grant.name.clone() },
        match (&grant.acl, grant.host()) {
            (None, _) => "plain".to_owned(),
            (Some(_), None) => "ACL".to_owned(),
            (Some(_), Some(host)) => format!("ACL from {host}"),
        },
    ]
}
