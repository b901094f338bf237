//! Runs the program under test.
//!
//! A test waits only for conditions, uses only ports that the system gave it, and leaves nothing behind. When one
//! fails, what its processes printed is shown.

pub mod browser;
mod cli;
mod cluster;
pub mod containers;
pub mod docker;
mod load;
mod ports;
mod process;
pub mod pytest;
pub mod s3;
pub mod secured;

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::{Duration, Instant},
};

pub use cli::Cli;
pub use cluster::{Cluster, SMALL};
pub use load::Load;
pub use ports::{Port, PortOffset};
pub use process::{Output, PROGRAM, Process, clean_command, rangelog};

/// The top of the source.
pub const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// How long anything may take before it counts as hung. It is generous because the machine may be busy.
pub const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(20);

/// Asks until `check` gives a value. Its error says what it saw instead, and the last one is shown if none comes.
#[track_caller]
pub fn eventually<T>(what: &str, mut check: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    let mut pause = POLL / 10;
    loop {
        match check() {
            Ok(value) => return value,
            Err(seen) => assert!(Instant::now() < deadline, "gave up waiting until {what}; last saw: {seen}"),
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(POLL * 5);
    }
}

/// Says loudly that this test cannot run, for lack of something. In CI that is a failure.
fn skip(lack: &str) {
    assert!(!std::env::var("CI").is_ok_and(|ci| ci == "true"), "CI must run every test, but {lack}");
    warn_skipped(lack);
}

/// Says loudly that this test cannot run.
fn warn_skipped(lack: &str) {
    // This writes straight to standard error, since the test runner hides `eprintln!` in a test that passes.
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    _ = writeln!(std::io::stderr(), "\n!!!!!!!! SKIPPED {test}: {lack} !!!!!!!!\n");
}

/// The status and body of an HTTP GET.
pub fn http_get(address: &str, path: &str) -> Result<(u16, String), String> {
    let mut answer = String::new();
    let exchange = TcpStream::connect(address).and_then(|mut stream| {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut answer)
    });
    exchange.map_err(|error| error.to_string())?;
    let status = answer.get(9..12).and_then(|code| code.parse().ok());
    status.zip(answer.split_once("\r\n\r\n").map(|(_, body)| body.to_owned())).ok_or(answer)
}

/// Ok if the node with this HTTP address says that it is ready.
pub fn readiness(address: &str) -> Result<(), String> {
    let (status, reason) = http_get(address, "/readyz")?;
    if status == 200 { Ok(()) } else { Err(reason) }
}
