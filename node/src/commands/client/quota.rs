//! `rangelog quota`. Here `--user` says whose quota it is, so the flag that logs in is `--login`.

use anyhow::Context;
use clap::{Args, Subcommand};
use rangelog_client::{Quota, QuotaEntity, Rate};
use rangelog_protocol::units::{format_size, parse_size};
use serde::Serialize;

use super::Report;
use crate::commands::text::{or_dash, table};

#[derive(Subcommand)]
pub(crate) enum QuotaCommand {
    /// Limit the bytes a second that a user may produce or consume through each node
    #[command(after_help = "Examples:
  rangelog quota set --user shop producer_byte_rate=10MiB consumer_byte_rate=20MiB
  rangelog quota set --default producer_byte_rate=1MiB")]
    Set {
        #[command(flatten)]
        whose: Whose,
        /// producer_byte_rate or consumer_byte_rate, with a size. A rate that is not named stays as it is
        #[arg(value_name = "RATE=SIZE", required = true, value_parser = rate_and_size)]
        rates: Vec<(Rate, u64)>,
        #[command(flatten)]
        output: Output,
    },
    /// List the quotas. One who may not describe the cluster sees only its own and the default
    #[command(after_help = "Examples:\n  rangelog quota list\n  rangelog quota list --user shop --json")]
    #[command(mut_group("Whose", |group| group.required(false)))]
    List {
        #[command(flatten)]
        whose: Whose,
        #[command(flatten)]
        output: Output,
    },
    /// Remove a quota, or one of its rates. The default then holds for that user
    #[command(after_help = "Examples:
  rangelog quota delete --user shop
  rangelog quota delete --default consumer_byte_rate")]
    Delete {
        #[command(flatten)]
        whose: Whose,
        /// producer_byte_rate or consumer_byte_rate [default: both]
        #[arg(value_name = "RATE")]
        rates: Vec<Rate>,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Whose {
    /// The quota of this user, who need not exist. Without --auth, every client is ANONYMOUS
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// The quota of each user who has no such rate of its own
    #[arg(long)]
    default: bool,
}

#[derive(Args)]
#[command(mut_arg("login", |flag| flag.long("login")))]
pub(crate) struct Output {
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Row {
    /// `None` for the default.
    user: Option<String>,
    default: bool,
    producer_byte_rate: Option<u64>,
    consumer_byte_rate: Option<u64>,
}

impl Row {
    fn new(entity: &QuotaEntity, Quota { producer_byte_rate, consumer_byte_rate, .. }: Quota) -> Self {
        let user = entity.user().map(str::to_owned);
        Self { default: user.is_none(), user, producer_byte_rate, consumer_byte_rate }
    }
}

impl QuotaCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Set { whose, rates, output: Output { report } } => {
                let entity = QuotaEntity::named(whose.user);
                let quota = report.target.client()?.set_quota(&entity, &rates).await?;
                report.print(&Row::new(&entity, quota), |row| shown([row]))
            }
            Self::Delete { whose, rates, output: Output { report } } => {
                let entity = QuotaEntity::named(whose.user);
                let rates = if rates.is_empty() { Rate::ALL } else { &rates };
                let quota = report.target.client()?.delete_quota(&entity, rates).await?;
                report.print(&Row::new(&entity, quota), |row| shown([row]))
            }
            Self::List { whose, output: Output { report } } => {
                let mut quotas = report.target.client()?.list_quotas().await?;
                if whose.default || whose.user.is_some() {
                    quotas.retain(|(entity, _)| entity.user() == whose.user.as_deref());
                }
                let rows = Vec::from_iter(quotas.iter().map(|(entity, quota)| Row::new(entity, *quota)));
                report.print(&rows, |rows| shown(rows))
            }
        }
    }
}

fn shown<'a>(rows: impl IntoIterator<Item = &'a Row>) -> String {
    let rate = |value: Option<u64>| or_dash(value.map(|bytes| format_size(bytes) + "/s"));
    let user = |row: &Row| row.user.clone().unwrap_or_else(|| "(default)".to_owned());
    let cells = |row: &Row| [user(row), rate(row.producer_byte_rate), rate(row.consumer_byte_rate)];
    table(["USER", "PRODUCER_BYTE_RATE", "CONSUMER_BYTE_RATE"], rows.into_iter().map(cells))
}

fn rate_and_size(text: &str) -> anyhow::Result<(Rate, u64)> {
    let (rate, size) = text.split_once('=').context("write it like producer_byte_rate=10MiB")?;
    // A list shows rates with this ending.
    Ok((rate.parse()?, parse_size(size.trim_end_matches("/s"))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_may_be_written_as_a_list_shows_it() {
        for text in ["producer_byte_rate=10MiB", "producer_byte_rate=10MiB/s"] {
            assert_eq!(rate_and_size(text).unwrap(), (Rate::Producer, 10 << 20));
        }
    }
}
