//! The command line. It exits 0 on success, 1 on an error and 2 on a wrong call, and errors go to standard error.

mod client;
mod dev;
mod process;
mod serve;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::{Parser, Subcommand};

use self::client::ClientCommand;
use crate::settings::sources::Flags;

/// A replicated log broker.
#[derive(Parser)]
#[command(name = "rangelog", bin_name = "rangelog", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node. With no flags, it is a whole cluster of one in ./rangelog-data
    Serve(Flags),
    /// Run a throw-away cluster in one process
    Dev(dev::Dev),
    #[command(flatten)]
    Client(ClientCommand),
}

impl Command {
    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(flags) => serve::run(&flags).await.map(|()| ExitCode::SUCCESS),
            Self::Dev(dev) => dev.run().await.map(|()| ExitCode::SUCCESS),
            Self::Client(command) => command.run().await,
        }
    }
}

/// The whole `rangelog` program, run with this process's arguments.
pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().context("cannot start threads").and_then(|executor| {
        let outcome = executor.block_on(command.run());
        // A thread may be stuck reading standard input, or looking up a name. Nothing depends on it any more.
        executor.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        _ = writeln!(io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn no_two_flags_or_commands_collide() {
        super::Cli::command().debug_assert();
    }
}
