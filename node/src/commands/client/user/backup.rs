//! `rangelog user export` and `import`: users, grants and quotas in one file of JSON.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use clap::Args;
use rangelog_client::{QuotaEntity, Rate, SavedUser};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::commands::{
    client::{
        Report,
        output::{Output, unexcused},
    },
    text::{counted, printable},
};

const FORMAT: &str = "rangelog-users";
const VERSION: u64 = 1;
const MAX_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Backup {
    format: String,
    version: u64,
    users: Vec<SavedUser>,
    quotas: Vec<SavedQuota>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct SavedQuota {
    /// `None` for the default.
    user: Option<String>,
    producer_byte_rate: Option<u64>,
    consumer_byte_rate: Option<u64>,
}

impl Backup {
    fn parse(text: &str) -> anyhow::Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let head: Value = serde_json::from_str(text).context("it is not the JSON that `user export` writes")?;
        ensure!(head["format"] == FORMAT, "`user export` did not write it");
        ensure!(
            head["version"] == VERSION,
            "it has version {}, and this release reads {VERSION}; use a newer release",
            head["version"]
        );
        Ok(serde_json::from_str(text)?)
    }

    fn contents(&self) -> String {
        format!("{} and {}", counted(self.users.len() as u64, "user"), counted(self.quotas.len() as u64, "quota"))
    }
}

#[derive(Args)]
#[command(after_help = "Only administrators may. Keep the file secret: a weak password can be guessed from it.

Example:
  rangelog user export users.json")]
pub(crate) struct Export {
    /// The file to write, or - for standard output
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

impl Export {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let users = client.save_users().await?;
        let quotas = client.list_quotas().await?.into_iter().map(|(entity, quota)| SavedQuota {
            user: entity.user().map(str::to_owned),
            producer_byte_rate: quota.producer_byte_rate,
            consumer_byte_rate: quota.consumer_byte_rate,
        });
        let backup = Backup { format: FORMAT.to_owned(), version: VERSION, users, quotas: quotas.collect() };
        let output = Output::open(&self.file)?;
        let aside = output.aside();
        let written =
            writeln!(output.file(), "{}", serde_json::to_string_pretty(&backup)?).and_then(|()| output.keep());
        written.with_context(|| format!("cannot write {:?}", self.file)).map_err(unexcused)?;
        let exported = json!({ "users": backup.users.len(), "quotas": backup.quotas.len() });
        self.report.print_to(aside, &exported, |_| format!("Exported {}.", backup.contents()))
    }
}

#[derive(Args)]
#[command(after_help = "A user who exists keeps its password and its role, and gains the grants. It may be run again.

Example:
  rangelog user import users.json")]
pub(crate) struct Import {
    /// A file that `user export` wrote, or - for standard input
    file: PathBuf,
    #[command(flatten)]
    report: Report,
}

impl Import {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let client = self.report.target.client()?;
        let backup = self.read().with_context(|| format!("cannot import {:?}", self.file))?;
        let here = BTreeSet::from_iter(client.list_users().await?.into_iter().map(|it| it.user));
        let existing = Vec::from_iter(backup.users.iter().map(SavedUser::name).filter(|name| here.contains(*name)));
        for user in &backup.users {
            let unfinished = || format!("the import stopped at user {:?}, and may be run again", user.name());
            client.restore_user(user.clone()).await.with_context(unfinished)?;
        }
        for quota in &backup.quotas {
            let rates = [(Rate::Producer, quota.producer_byte_rate), (Rate::Consumer, quota.consumer_byte_rate)];
            let rates = Vec::from_iter(rates.into_iter().filter_map(|(rate, value)| Some((rate, value?))));
            client.set_quota(&QuotaEntity::named(quota.user.clone()), &rates).await?;
        }
        let imported = json!({ "users": backup.users.len(), "quotas": backup.quotas.len(), "existing": existing });
        self.report.print(&imported, |_| {
            let kept = format!(
                "These were here, and keep any password and role that they were given: {}",
                printable(&existing.join(", "))
            );
            format!("Imported {}.\n{}", backup.contents(), if existing.is_empty() { "" } else { &kept })
        })
    }

    fn read(&self) -> anyhow::Result<Backup> {
        let source: Box<dyn Read> =
            if self.file.as_os_str() == "-" { Box::new(io::stdin()) } else { Box::new(File::open(&self.file)?) };
        let text = io::read_to_string(source.take(MAX_BYTES + 1))?;
        ensure!(text.len() as u64 <= MAX_BYTES, "it is over 256 MiB, which no export of users is");
        Backup::parse(&text)
    }
}
