//! The commands that talk to a running cluster. Data goes to standard output, and all else to standard error.

mod acl;
mod cluster;
mod consume;
mod group;
mod held;
mod lines;
mod login;
mod mirror;
mod output;
mod produce;
mod queue;
mod quota;
mod restore;
mod sink;
mod start;
mod topic;
mod transaction;
mod transfer;
mod user;

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use clap::{Args, Subcommand, ValueEnum};
use rangelog_client::Client;
use rangelog_protocol::units::parse_duration;
use serde::Serialize;

#[derive(Subcommand)]
pub(crate) enum ClientCommand {
    /// Create, list, describe, alter, export, import and delete topics
    #[command(subcommand)]
    Topic(topic::TopicCommand),
    /// Store each line of a file, or of standard input, as a record
    Produce(produce::Produce),
    /// Print a topic's records
    Consume(consume::Consume),
    /// List, describe, reset and delete groups
    #[command(subcommand)]
    Group(group::GroupCommand),
    /// Take records as a worker of a queue, and acknowledge them
    #[command(subcommand)]
    Queue(queue::QueueCommand),
    /// List, describe and abort transactions
    #[command(subcommand)]
    Transaction(transaction::TransactionCommand),
    /// Copy topics from Kafka or another cluster, with their offsets and their groups' positions
    #[command(subcommand)]
    Mirror(mirror::MirrorCommand),
    /// See the nodes, remove one, or recover from losing most of them
    #[command(subcommand)]
    Cluster(cluster::ClusterCommand),
    /// Add, list, delete, export and import users, and change their passwords
    #[command(subcommand)]
    User(user::UserCommand),
    /// Grant, revoke and list what users may do
    #[command(subcommand)]
    Acl(acl::AclCommand),
    /// Set, list and delete the limits on what users may produce and consume
    #[command(subcommand)]
    Quota(quota::QuotaCommand),
}

impl ClientCommand {
    pub(crate) async fn run(self) -> anyhow::Result<ExitCode> {
        let outcome = match self {
            Self::Topic(command) => command.run().await,
            Self::Produce(command) => command.run().await,
            Self::Consume(command) => command.run().await,
            Self::Group(command) => command.run().await,
            Self::Queue(command) => return command.run().await,
            Self::Transaction(command) => command.run().await,
            Self::Mirror(command) => command.run().await,
            Self::Cluster(command) => command.run().await,
            Self::User(command) => command.run().await,
            Self::Acl(command) => command.run().await,
            Self::Quota(command) => command.run().await,
        };
        super::printed(outcome)
    }
}

/// The flags that every client command takes.
#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Target {
    /// Nodes to talk to, separated by commas. If one fails, the next is tried
    #[arg(long, env = "RANGELOG_SERVER", value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(default_value = "127.0.0.1:7400", value_parser = address)]
    server: Vec<String>,
    /// Give up after this long without progress
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
    timeout: Duration,
    #[command(flatten)]
    login: Box<login::Login>,
}

impl Target {
    fn client(&self) -> anyhow::Result<Client> {
        Ok(self.login.secure(Client::builder(&self.server).timeout(self.timeout))?.build()?)
    }
}

/// The flags of a command that prints one result.
#[derive(Args)]
pub(crate) struct Report {
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: Target,
}

impl Report {
    fn print<T: Serialize>(&self, result: &T, text: impl FnOnce(&T) -> String) -> anyhow::Result<()> {
        self.print_to(io::stdout(), result, text)
    }

    fn print_to<T: Serialize>(
        &self,
        mut out: impl Write,
        result: &T,
        text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(result)? } else { text(result) };
        Ok(writeln!(out, "{}", text.trim_end())?)
    }
}

/// How records are written as lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Format {
    /// A line is a record's value
    Lines,
    /// A line is a JSON object, with key, value, headers and timestamp
    Json,
}

impl From<Format> for rangelog_protocol::lines::Format {
    fn from(format: Format) -> Self {
        match format {
            Format::Lines => Self::Lines,
            Format::Json => Self::Json,
        }
    }
}

fn address(text: &str) -> rangelog_client::Result<String> {
    rangelog_client::check_address(text.trim()).map(|()| text.to_owned())
}

fn positive_duration(text: &str) -> anyhow::Result<Duration> {
    let duration = parse_duration(text)?;
    anyhow::ensure!(!duration.is_zero(), "it must be more than zero");
    Ok(duration)
}

fn setting(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE, like retention.ms=7d")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}
