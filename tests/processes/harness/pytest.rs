//! Runs the tests in `tests/kafka`, which are in Python because Kafka's clients are.
//!
//! `PYTEST_ADDOPTS="-k words"` picks cases, and `-- --nocapture` shows pytest's report of those that pass.

use std::{
    ffi::OsStr,
    process::{Command, Stdio},
};

use super::{PROGRAM, clean_command, skip};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/kafka");
const IMPORTS: &str = "import aiokafka, confluent_kafka, crc32c, grpc_tools, kafka, pytest, snappy";

/// Whether a program runs with these arguments. If not, the test is reported as skipped, with how to `install` it.
pub fn is_installed(program: &str, args: &[&str], install: &str) -> bool {
    let status = Command::new(program).args(args).stdout(Stdio::null()).stderr(Stdio::null()).status();
    let runs = status.is_ok_and(|status| status.success());
    if !runs {
        skip(&format!("{program}, or something that it needs, is missing; run `{install}`"));
    }
    runs
}

/// Proof that `python3` has the packages.
pub struct Pytest(());

impl Pytest {
    /// `None`, with a warning that the test is skipped, if a package is missing. In CI that is a failure.
    pub fn if_installed() -> Option<Self> {
        let install = "python3 -m pip install -r tests/kafka/requirements.txt";
        is_installed("python3", &["-c", IMPORTS], install).then_some(Self(()))
    }

    /// Runs pytest with these arguments. Each case limits its own waits, so the whole needs no limit.
    #[track_caller]
    pub fn assert_passes(&self, args: &[impl AsRef<OsStr>]) {
        let mut command = clean_command("python3");
        command.args(["-B", "-m", "pytest", "--quiet"]).args(args).current_dir(FOLDER).env("RANGELOG_BINARY", PROGRAM);
        let output = command.stdin(Stdio::null()).output().expect("Python starts");
        println!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert!(output.status.success(), "pytest failed: {}", output.status);
    }
}
