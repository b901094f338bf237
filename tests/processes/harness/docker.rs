//! `docker-cluster.sh`, on a Docker engine or on the stand-in for one that is in `tests/engine`.

use std::{
    env, fs,
    os::unix::{fs::symlink, process::CommandExt},
    path::Path,
    process::Command,
};

use tempfile::TempDir;

use super::{
    Cli, Output, PROGRAM, PortOffset, Process, SOURCE, clean_command, eventually, pytest::is_installed, readiness,
    warn_skipped,
};

pub const NODES: [u32; 3] = [1, 2, 3];

/// `docker-cluster.sh` for a cluster with a name and ports of its own. Dropping it removes all that bears the name.
pub struct Script {
    pub name: String,
    pub ports: PortOffset,
    /// What the image is made of.
    pub program: String,
    stand_in: Option<StandIn>,
}

impl Script {
    /// On a Docker engine. `None`, with a warning that the test is skipped, if none answers. CI may lack one too.
    pub fn if_docker() -> Option<Self> {
        let lack = if !cfg!(target_os = "linux") {
            "the program under test is not a Linux binary"
        } else if !Command::new("docker").arg("version").output().is_ok_and(|output| output.status.success()) {
            "no Docker engine answers"
        } else {
            return Some(Self::new(None));
        };
        warn_skipped(lack);
        None
    }

    /// On the stand-in, whose containers are network namespaces. `None`, with a warning that the test is skipped, if
    /// those cannot be made here. In CI that is a failure.
    pub fn if_namespaces() -> Option<Self> {
        let probe = ["--net", "--mount", "ip", "link", "add", "type", "veth"];
        is_installed("unshare", &probe, "apt-get install iproute2, and the tests as root")
            .then(|| Self::new(Some(StandIn::start())))
    }

    fn new(stand_in: Option<StandIn>) -> Self {
        let name = format!("rangelog-test-{:08x}", rand::random::<u32>());
        Self { name, ports: PortOffset::reserve(NODES.len() as i32), program: PROGRAM.to_owned(), stand_in }
    }

    /// A command that finds this cluster's `docker` on its path.
    fn command(&self, program: &str) -> Command {
        match &self.stand_in {
            Some(stand_in) => command_beside(stand_in.folder.path(), program),
            None => clean_command(program),
        }
    }

    /// Runs the script with these arguments, which are split at spaces.
    pub fn run(&self, args: &str, input: &str) -> Output {
        let mut command = self.command(&format!("{SOURCE}/docker-cluster.sh"));
        command.env("RANGELOG_BINARY", &self.program).env("RANGELOG_CLUSTER_NAME", &self.name);
        Process::run(command.env("RANGELOG_PORT_OFFSET", self.ports.to_string()).args(args.split_whitespace()), input)
    }

    /// What `docker` prints for these arguments, which are split at spaces.
    #[track_caller]
    pub fn docker(&self, args: &str) -> String {
        Process::run(self.command("docker").args(args.split_whitespace()), "").success()
    }

    /// A client on this host that knows every node.
    pub fn cli(&self) -> Cli {
        Cli::new(self.ports.nodes.iter().map(|(grpc, _)| grpc))
    }

    /// A client on this host that knows only one node.
    pub fn via(&self, node: u32) -> Cli {
        Cli::new([&self.ports.nodes[node as usize - 1].0])
    }

    pub fn readiness(&self, node: u32) -> Result<(), String> {
        readiness(&self.ports.nodes[node as usize - 1].1.to_string())
    }

    #[track_caller]
    pub fn wait_until_ready(&self, node: u32) {
        eventually(&format!("node {node} is ready"), || self.readiness(node));
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("---- the nodes of {}\n{}", self.name, self.run("logs", "").stdout);
        }
        let removed = self.run("down --volumes", "");
        if !std::thread::panicking() {
            removed.success();
        }
    }
}

/// A folder with the stand-in's `docker` and all its files. The names of its namespaces start with the folder's.
struct StandIn {
    /// Removes what is left once its input closes, which also happens if the test is killed.
    daemon: Process,
    folder: TempDir,
}

impl StandIn {
    fn start() -> Self {
        let folder = TempDir::with_prefix("rangelog-").unwrap();
        symlink(format!("{SOURCE}/tests/engine/docker.py"), folder.path().join("docker")).unwrap();
        // In a process group of its own, it outlives a Ctrl-C.
        let daemon = Process::spawn(command_beside(folder.path(), "docker").arg("daemon").process_group(0));
        Self { daemon, folder }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        let ended = self.daemon.wait();
        if !std::thread::panicking() {
            ended.success();
            let prefix = self.folder.path().file_name().unwrap().to_str().unwrap();
            let namespaces = fs::read_dir("/run/netns").into_iter().flatten().map(|entry| entry.unwrap().file_name());
            let left = Vec::from_iter(namespaces.filter(|name| name.to_string_lossy().starts_with(prefix)));
            assert!(left.is_empty(), "these network namespaces are left: {left:?}");
        }
    }
}

/// A command that finds the stand-in of this folder first on its path.
fn command_beside(folder: &Path, program: &str) -> Command {
    let mut command = clean_command(program);
    command.env("PATH", format!("{}:{}", folder.display(), env::var("PATH").unwrap()));
    command.env("STAND_IN_FOLDER", folder);
    command
}
