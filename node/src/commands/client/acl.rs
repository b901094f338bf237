//! `rangelog acl`.

use anyhow::ensure;
use clap::{ArgGroup, Args, Subcommand};
use rangelog_client::{Grant, Permission, Scope};
use serde::Serialize;

use super::output::{Report, table};

#[derive(Subcommand)]
pub(crate) enum AclCommand {
    /// Let a user do something with topics or groups. Each permission is granted on each of those named
    #[command(after_help = "Examples:
  rangelog acl grant billing --read --topic orders --group billing
  rangelog acl grant shop --write --topic-prefix orders.
  rangelog acl grant prometheus --describe --topic-prefix= --group-prefix=    on all of them")]
    Grant(Change),
    /// Take grants back, named as they were given. That reaches streams that are open, too
    #[command(after_help = "Example:\n  rangelog acl revoke billing --read --topic orders")]
    Revoke(Change),
    /// List the grants. One who is no administrator sees only its own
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
    /// The user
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
    #[command(flatten)]
    report: Report,
}

impl Change {
    fn grants(&self) -> Vec<Grant> {
        let permissions = [Permission::Describe, Permission::Read, Permission::Write, Permission::Admin];
        let chosen = permissions.into_iter().zip([self.describe, self.read, self.write, self.admin]);
        let mut grants = Vec::new();
        for (permission, _) in chosen.filter(|&(_, is_chosen)| is_chosen) {
            for (scope, names, prefixes) in
                [(Scope::Topic, &self.topic, &self.topic_prefix), (Scope::Group, &self.group, &self.group_prefix)]
            {
                grants.extend(names.iter().map(|name| Grant::new(permission, scope, name)));
                grants.extend(prefixes.iter().map(|prefix| Grant::for_prefix(permission, scope, prefix)));
            }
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
                    table(["USER", "PERMISSION", "ON", "NAME"], rows.iter().map(cells))
                })
            }
        }
    }
}

fn cells(Row { user, grant }: &Row) -> [String; 4] {
    let on = format!("{}{}", grant.scope, if grant.prefix { " prefix" } else { "" });
    [
        user.clone(),
        grant.permission.to_string(),
        on,
        if grant.name.is_empty() { "(all)".into() } else { grant.name.clone() },
    ]
}
