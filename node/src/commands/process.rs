//! What a process that runs nodes sets up for itself: its log, its signals and its limit on open files.

use std::{
    fmt,
    io::{self, IsTerminal, Write},
};

use anyhow::{Context, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// openraft logs every failed call to a dead peer as an error, which would bury all else.
const QUIET_LIBRARIES: &str = "warn,openraft=off";

/// Prepares the process, with Rangelog's own log at `level` unless `RANGELOG_LOG` says otherwise.
pub(super) fn prepare(level: tracing::Level) -> anyhow::Result<StopRequests> {
    let chosen = std::env::var("RANGELOG_LOG").ok().filter(|filter| !filter.is_empty());
    // Every line is to name its node, and the span that does so is the runtime's.
    let filter = chosen.unwrap_or_else(|| format!("{QUIET_LIBRARIES},rangelog={level},rangelog_runtime::tasks=info"));
    let filter = EnvFilter::try_new(&filter)
        .map_err(|error| anyhow!("RANGELOG_LOG: {error}; write it like debug, or warn,rangelog_cluster=debug"))?;
    // A program that embeds this one may have a log of its own, and a log that cannot be written must not stop a node.
    _ = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .log_internal_errors(false)
        .try_init();

    // The usual soft limit of 1024 is for programs that use select(2). If it cannot be raised, it still holds.
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });

    StopRequests::listen()
}

/// SIGTERM and Ctrl-C.
pub(super) struct StopRequests {
    terminate: Signal,
    interrupt: Signal,
}

impl StopRequests {
    /// From now on, neither signal ends the process by itself.
    pub(super) fn listen() -> anyhow::Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self { terminate: listen(SignalKind::terminate())?, interrupt: listen(SignalKind::interrupt())? })
    }

    /// Waits for a request. One that came while nobody waited is not lost.
    pub(super) async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Prints a line. Unlike `println!`, it lets a node outlive whatever was reading its output.
pub(super) fn say(line: fmt::Arguments<'_>) {
    _ = writeln!(io::stdout(), "{line}");
}
