//! `rangelog user`. A password never comes from an argument, which every user of the machine could see.

mod backup;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Context, ensure};
use clap::{Args, Subcommand};
use rangelog_client::User;
use rangelog_protocol::access::Password;
use serde_json::json;

use super::Report;
use crate::{
    commands::text::table,
    secrets::{password_in, read_password},
};

#[derive(Subcommand)]
pub(crate) enum UserCommand {
    /// Add a user, who may do nothing until it is granted
    #[command(after_help = "Examples:
  rangelog user add billing --new-password-file billing.password
  rangelog user add operator --administrator    asks for the password
  rangelog user add CN=billing,O=Acme --no-password")]
    Add {
        /// The user
        name: String,
        /// Let it do everything, which includes managing users and nodes
        #[arg(long)]
        administrator: bool,
        /// Give it no password. It logs in by a certificate or a token
        #[arg(long, conflicts_with = "new_password_file")]
        no_password: bool,
        #[command(flatten)]
        password: NewPassword,
        #[command(flatten)]
        report: Report,
    },
    /// List the users. One who is no administrator sees only itself
    #[command(after_help = "Example:\n  rangelog user list")]
    List(Report),
    /// Give a user a new password while the old one goes on working, so that no client is cut off
    #[command(after_help = "Example:
  rangelog user rotate billing --new-password-file billing.password
  rangelog user retire billing    once every client has the new password")]
    Rotate(PasswordChange),
    /// End the password from before a rotation, and all that was begun with it
    #[command(after_help = "Example:\n  rangelog user retire billing")]
    Retire(OneUser),
    /// Replace a password that is stolen or lost, and cut off the user's clients at once. See also `rotate`
    #[command(after_help = "Example:\n  rangelog user password billing --new-password-file billing.password")]
    Password(PasswordChange),
    /// Write all users to a file, with their passwords' verifiers, their grants and the quotas
    Export(backup::Export),
    /// Bring back the users, grants and quotas of an exported file
    Import(backup::Import),
    /// Delete a user, with its grants
    #[command(after_help = "Example:\n  rangelog user delete billing")]
    Delete(OneUser),
}

#[derive(Args)]
pub(crate) struct OneUser {
    /// The user
    name: String,
    #[command(flatten)]
    report: Report,
}

#[derive(Args)]
pub(crate) struct PasswordChange {
    /// The user
    name: String,
    #[command(flatten)]
    password: NewPassword,
    #[command(flatten)]
    report: Report,
}

#[derive(Args)]
pub(crate) struct NewPassword {
    /// A file with the password to give. Without it, that is read from standard input
    #[arg(long, value_name = "FILE")]
    new_password_file: Option<PathBuf>,
}

impl NewPassword {
    fn read(&self) -> anyhow::Result<Password> {
        if let Some(path) = &self.new_password_file {
            return Ok(password_in(path)?);
        }
        if !io::stdin().is_terminal() {
            return read_password(io::stdin()).context("cannot use standard input for the new password");
        }
        let password = Password::new(rpassword::prompt_password("New password: ")?)?;
        ensure!(rpassword::prompt_password("The same again: ")? == password.reveal(), "the two differ; try again");
        Ok(password)
    }
}

impl UserCommand {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Add { name, administrator, no_password, password, report } => {
                let client = report.target.client()?;
                if no_password {
                    client.add_user_without_password(&name, administrator).await?;
                } else if administrator {
                    client.add_administrator(&name, password.read()?.reveal()).await?;
                } else {
                    client.add_user(&name, password.read()?.reveal()).await?;
                }
                report.print(&json!({ "added": name }), |_| format!("Added user {name}"))
            }
            Self::List(report) => report.print(&report.target.client()?.list_users().await?, |users| listing(users)),
            Self::Rotate(PasswordChange { name, password, report }) => {
                report.target.client()?.rotate_password(&name, password.read()?.reveal()).await?;
                report.print(&json!({ "rotated": name }), |_| {
                    format!("User {name} has a new password. The old one works until `rangelog user retire {name}`")
                })
            }
            Self::Retire(OneUser { name, report }) => {
                report.target.client()?.retire_password(&name).await?;
                report.print(&json!({ "retired": name }), |_| format!("Retired the old password of user {name}"))
            }
            Self::Password(PasswordChange { name, password, report }) => {
                report.target.client()?.change_password(&name, password.read()?.reveal()).await?;
                report.print(&json!({ "changed": name }), |_| format!("Changed the password of user {name}"))
            }
            Self::Export(export) => export.run().await,
            Self::Import(import) => import.run().await,
            Self::Delete(OneUser { name, report }) => {
                report.target.client()?.delete_user(&name).await?;
                report.print(&json!({ "deleted": name }), |_| format!("Deleted user {name}"))
            }
        }
    }
}

fn listing(users: &[User]) -> String {
    let role = |user: &User| if user.administrator { "administrator" } else { "user" }.to_owned();
    let passwords = |user: &User| match user {
        User { no_password: true, .. } => "none".to_owned(),
        User { has_old_password: true, .. } => "new and old".to_owned(),
        _ => "one".to_owned(),
    };
    let row = |user: &User| [user.user.clone(), role(user), user.grants.len().to_string(), passwords(user)];
    table(["USER", "ROLE", "GRANTS", "PASSWORDS"], users.iter().map(row))
}
