//! The command line. It exits 0 on success, 1 on an error and 2 on a wrong call, and errors go to standard error.

mod client;
mod dev;
mod inspect;

mod log;
mod process;
mod progress;
mod serve;
mod text;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use tokio::runtime::{Builder, Runtime};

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
    /// Verify a stopped node's data directory, and show what it holds
    Inspect(inspect::Inspect),
    /// Print the script that completes commands and flags in a shell
    #[command(after_help = "Examples:
  rangelog completions bash > ~/.local/share/bash-completion/completions/rangelog
  rangelog completions zsh > ~/.zfunc/_rangelog
  rangelog completions fish > ~/.config/fish/completions/rangelog.fish")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

impl Command {
    fn executor(&self) -> io::Result<Runtime> {
        let mut executor = Builder::new_multi_thread();
        // A node's disk work has threads of its own. With a worker on every core too, they keep waking and displacing
        // each other, which slows small records most.
        if matches!(self, Self::Serve(_)) && std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
            match std::thread::available_parallelism().map_or(0, |cores| cores.get() - 1) {
                0 | 1 => executor = Builder::new_current_thread(),
                workers => _ = executor.worker_threads(workers),
            }
        }
        executor.enable_all().build()
    }

    async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Serve(flags) => serve::run(&flags).await.map(|()| ExitCode::SUCCESS),
            Self::Dev(dev) => dev.run().await.map(|()| ExitCode::SUCCESS),
            Self::Client(command) => command.run().await,
            Self::Inspect(inspect) => printed(inspect.run().await),
            Self::Completions { shell } => {
                // The generator panics if it cannot write, as to a pipe that has been closed.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "rangelog", &mut script);
                printed(io::stdout().write_all(&script).map_err(Into::into))
            }
        }
    }
}

/// The outcome of a command that prints. A reader that goes away is no error.
fn printed(outcome: anyhow::Result<()>) -> anyhow::Result<ExitCode> {
    match outcome {
        Err(error) if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) => Err(error),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// The whole `rangelog` program, run with this process's arguments.
pub fn main() -> ExitCode {
    rangelog_runtime::tune_allocator();
    let command = Cli::parse().command;
    let outcome = command.executor().context("cannot start threads").and_then(|executor| {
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
    use super::*;

    #[test]
    fn no_two_flags_or_commands_collide() {
        Cli::command().debug_assert();
    }

    #[test]
    fn every_command_shows_an_example_and_every_example_is_a_right_call() {
        let mut commands = vec![("rangelog".to_owned(), Cli::command())];
        while let Some((path, command)) = commands.pop() {
            commands.extend(command.get_subcommands().map(|it| (format!("{path} {}", it.get_name()), it.clone())));
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            // A call ends at a pipe, at a redirection, or at the gap before a remark.
            let parts = help.lines().flat_map(|line| line.split(['|', '>'])).flat_map(|part| part.split("  "));
            let calls = Vec::from_iter(parts.map(str::trim).filter(|part| part.starts_with("rangelog ")));
            assert!(command.has_subcommands() || calls.iter().any(|call| call.starts_with(&path)), "{path} has none");
            for call in calls {
                assert_eq!(Cli::try_parse_from(call.split(' ')).err().map(|error| error.to_string()), None, "{call}");
            }
        }
    }
}
