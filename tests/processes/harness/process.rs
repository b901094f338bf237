//! A child process whose output is collected, and which never outlives its test.

use std::{
    ffi::OsStr,
    io::{Read, Write},
    process::{Child, ChildStdin, Command, Stdio},
    sync::Arc,
    thread::{self, JoinHandle},
};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};

use super::eventually;

/// The `rangelog` program, freshly built.
pub const PROGRAM: &str = env!("CARGO_BIN_EXE_rangelog-under-test");

/// A command that inherits none of the developer's `RANGELOG_*` variables but `RANGELOG_LOG`.
pub fn clean_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"RANGELOG_") && name != "RANGELOG_LOG" {
            command.env_remove(name);
        }
    }
    command
}

/// `rangelog` with these arguments, which are split at spaces.
pub fn rangelog(args: &str) -> Command {
    let mut command = clean_command(PROGRAM);
    // Only a test that names a port has a Kafka listener, or every node would want the default one.
    command.args(args.split_whitespace()).env("RANGELOG_KAFKA_LISTEN", "off");
    command
}

/// How a process ended. `code` is `None` if a signal ended it.
#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Standard output, if the process succeeded.
    pub fn ok(self) -> Result<String, String> {
        if self.code == Some(0) { Ok(self.stdout) } else { Err(format!("exit {:?}: {}", self.code, self.stderr)) }
    }

    #[track_caller]
    pub fn success(self) -> String {
        match self.ok() {
            Ok(stdout) => stdout,
            Err(failure) => panic!("{failure}"),
        }
    }

    /// Asserts that the process exited with `code`, having said each of `words` on standard error.
    #[track_caller]
    pub fn assert_failure(&self, code: i32, words: &[&str]) {
        assert!(self.code == Some(code) && words.iter().all(|word| self.stderr.contains(word)), "{words:?}: {self:#?}");
    }
}

pub struct Process {
    child: Child,
    title: String,
    stdout: Collector,
    stderr: Collector,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn().expect("the program starts");
        let stdout = Collector::start(child.stdout.take().unwrap());
        let stderr = Collector::start(child.stderr.take().unwrap());
        Self { child, title: format!("{:?}", command.get_args().collect::<Vec<_>>()), stdout, stderr }
    }

    /// Runs a command to its end, with `input` as its standard input.
    pub fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Output {
        let mut process = Self::spawn(command);
        let mut stdin = process.stdin();
        let input = input.as_ref().to_vec();
        // The process may rightly exit before it has read everything.
        thread::spawn(move || stdin.write_all(&input));
        process.wait()
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().expect("standard input is taken once")
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has exited", self.title);
        kill_process(self.pid(), signal).unwrap();
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Waits for a whole line that contains `words`, on either stream.
    #[track_caller]
    pub fn wait_for_line(&mut self, words: &str) -> String {
        let line = eventually(&format!("it prints {words:?}"), || {
            let is_running = self.is_running();
            if !is_running {
                self.stdout.finish();
                self.stderr.finish();
            }
            let find = |text: String| {
                text.split_inclusive('\n').find(|line| line.contains(words) && line.ends_with('\n')).map(str::to_owned)
            };
            let line = find(self.stdout()).or_else(|| find(self.stderr()));
            if line.is_some() || !is_running { Ok(line) } else { Err(self.stdout()) }
        });
        line.expect("the process exited without printing the line").trim_end().to_owned()
    }

    /// Closes standard input and waits for the process to exit.
    #[track_caller]
    pub fn wait(&mut self) -> Output {
        drop(self.child.stdin.take());
        let status = eventually("it exits", || self.child.try_wait().unwrap().ok_or_else(|| self.title.clone()));
        self.stdout.finish();
        self.stderr.finish();
        Output { code: status.code(), stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            eprintln!("---- {}\n{}", self.title, self.stderr());
        }
    }
}

struct Collector {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Collector {
    fn start(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::new(Mutex::new(Vec::new()));
        let collected = bytes.clone();
        let reader = thread::spawn(move || {
            let mut chunk = [0; 8192];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                collected.lock().extend_from_slice(&chunk[..length]);
            }
        });
        Self { bytes, reader: Some(reader) }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock()).into_owned()
    }

    fn finish(&mut self) {
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
    }
}
