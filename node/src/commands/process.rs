//! What a process that runs nodes sets up for itself: its log, its signals and its limit on open files.

use std::{
    fmt,
    io::{self, Write},
};

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::Settings;

/// Prepares the process, with Rangelog's own log at `level` unless `RANGELOG_LOG` says otherwise.
pub(super) fn prepare(level: tracing::Level, settings: &Settings) -> anyhow::Result<StopRequests> {
    super::log::start(level, settings)?;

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
