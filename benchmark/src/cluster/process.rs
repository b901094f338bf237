//! A node in a process of its own. It is this same program, running `rangelog serve` or becoming another broker.
//!
//! Promise: no node outlives the benchmark, even if the benchmark is killed.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitCode, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::{Instant, sleep};

/// Set for a process that is to be a node: to the program that it is to become, or to nothing for Rangelog.
pub const NODE_VARIABLE: &str = "RANGELOG_BENCH_NODE";

const LOG_TAIL_LINES: usize = 20;
const EXIT_POLL: Duration = Duration::from_millis(50);

/// What the child runs in place of a benchmark.
pub fn be_a_node(program: &OsStr) -> ExitCode {
    // SIGKILL ends even a frozen node. Linux sends it when the spawning thread, the benchmark's main one, exits.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    if !program.is_empty() {
        eprintln!("cannot run {program:?}: {}", Command::new(program).args(std::env::args_os().skip(1)).exec());
        return ExitCode::FAILURE;
    }
    // Exiting when the parent's pipe closes covers other systems, and a parent that died before the signal was set.
    thread::spawn(|| {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(1);
    });
    rangelog::main()
}

/// A node's process. Dropping this kills it with SIGKILL.
pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub(super) fn spawn(settings: &[(String, String)], log: PathBuf) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("serve").args(settings.iter().map(|(key, value)| format!("--set={key}={value}")));
        // The report names every setting that is not a default, so none may come in from the environment.
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("RANGELOG_") && name != "RANGELOG_LOG" {
                command.env_remove(name);
            }
        }
        Self::start(command.env(NODE_VARIABLE, ""), log)
    }

    /// Starts a node of another broker, such as NATS, or one of its tools.
    pub fn other(program: &Path, arguments: impl IntoIterator<Item: AsRef<OsStr>>, log: PathBuf) -> Result<Self> {
        Self::start(Command::new(std::env::current_exe()?).env(NODE_VARIABLE, program).args(arguments), log)
    }

    fn start(command: &mut Command, log: PathBuf) -> Result<Self> {
        let output = File::options().create(true).append(true).open(&log)?;
        command.stdin(Stdio::piped()).stdout(output.try_clone()?).stderr(output);
        Ok(Self { child: command.spawn().context("cannot start a node")?, log })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // The id of a process that has exited may have gone to another, which must not get the signal.
        ensure!(!self.has_exited(), "a node has exited by itself; its log ends:\n{}", self.log_tail());
        kill_process(Pid::from_child(&self.child), signal).context("cannot signal a node")
    }

    pub fn has_exited(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the process to succeed, and returns what it printed.
    pub async fn output(mut self, patience: Duration) -> Result<String> {
        let deadline = Instant::now() + patience;
        while !self.has_exited() && Instant::now() < deadline {
            sleep(EXIT_POLL).await;
        }
        let status = self.child.try_wait()?.with_context(|| format!("it has not ended after {patience:?}"))?;
        ensure!(status.success(), "it ended with {status}, after printing:\n{}", self.log_tail());
        Ok(fs::read_to_string(&self.log)?)
    }

    pub fn log_tail(&self) -> String {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
