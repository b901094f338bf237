//! A three-node Apache Kafka cluster to compare with, run from Kafka's jars as its own scripts would run it.

use std::{
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use crate::{
    Bench,
    cluster::{self, Process, Usage},
    kafka_wire::Broker,
};

const NODES: usize = 3;
const CLUSTER_ID: &str = "UmFuZ2Vsb2cncyByaXZhbA";
const PATIENCE: Duration = Duration::from_secs(180);
const POLL: Duration = Duration::from_millis(100);
/// What `kafka-run-class.sh` gives every program.
const JVM_OPTIONS: [&str; 6] = [
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
];
const BROKER_HEAP: [&str; 2] = ["-Xms1G", "-Xmx1G"];
const TOOL_HEAP: [&str; 1] = ["-Xmx512M"];

/// A folder with the jars of Kafka's broker and tools.
#[derive(Clone)]
pub struct Jars {
    folder: PathBuf,
    /// Such as `Kafka 4.4.0`.
    pub version: String,
}

impl Jars {
    pub fn find(folder: &Path) -> Result<Self> {
        let names = fs::read_dir(folder).with_context(|| format!("cannot read {folder:?}"))?;
        let mut names = names.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let version =
            names.find_map(|name| Some(name.strip_prefix("kafka-clients-")?.strip_suffix(".jar")?.to_owned()));
        let version =
            version.with_context(|| format!("{folder:?} has no jars of Kafka; name a release's libs folder"))?;
        Ok(Self { folder: folder.to_owned(), version: format!("Kafka {version}") })
    }

    /// Runs a class to its end, and returns what it printed.
    pub async fn run(&self, class: &str, arguments: &[&str], log: PathBuf) -> Result<String> {
        self.start(&TOOL_HEAP, class, arguments, log)?.output(PATIENCE).await.with_context(|| format!("{class} failed"))
    }

    fn start(&self, heap: &[&str], class: &str, arguments: &[&str], log: PathBuf) -> Result<Process> {
        let mut all = Vec::from_iter(heap.iter().chain(&JVM_OPTIONS).map(OsString::from));
        all.extend(["-cp".into(), self.folder.join("*").into(), class.into()]);
        all.extend(arguments.iter().map(OsString::from));
        Process::other("java".as_ref(), all, log)
    }
}

pub struct ApacheKafka {
    pub bootstrap: String,
    processes: Vec<Process>,
    /// The nodes' data. It is declared after `processes`, so that they end before it is removed.
    scratch: TempDir,
}

impl ApacheKafka {
    pub async fn start(bench: &Bench, jars: &Jars) -> Result<Self> {
        let scratch = cluster::scratch(bench)?;
        let mut reserved = Vec::new();
        let mut reserve = || (0..NODES).map(|_| cluster::reserve(&mut reserved)).collect::<Result<Vec<_>>>();
        let [brokers, controllers] = [reserve()?, reserve()?];

        let mut files = Vec::new();
        for node in 0..NODES {
            let dir = data_dir(&scratch, node);
            let file = dir.with_extension("properties").display().to_string();
            fs::write(&file, properties(node, &dir, &brokers, &controllers))?;
            let format = ["format", "--cluster-id", CLUSTER_ID, "--config", &file];
            jars.run("kafka.tools.StorageTool", &format, dir.with_extension("log")).await?;
            files.push((file, dir.with_extension("log")));
        }
        drop(reserved);
        let processes = files.into_iter().map(|(file, log)| jars.start(&BROKER_HEAP, "kafka.Kafka", &[&file], log));
        let mut kafka = Self { bootstrap: brokers[0].clone(), processes: processes.collect::<Result<_>>()?, scratch };
        kafka.ready().await?;
        Ok(kafka)
    }

    async fn ready(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        let brokers = async || anyhow::Ok(Broker::connect(&self.bootstrap).await?.metadata(None).await?.brokers.len());
        while !brokers().await.is_ok_and(|brokers| brokers == NODES) {
            for process in &mut self.processes {
                let is_starting = !process.has_exited() && Instant::now() < deadline;
                ensure!(is_starting, "Kafka did not become ready; its log ends:\n{}", process.log_tail());
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Waits until the files of a deleted topic have gone, which Kafka would otherwise remove in another system's turn.
    pub async fn settle(&self, topic: &str) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        for node in 0..NODES {
            let is_topic = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with(topic);
            while fs::read_dir(data_dir(&self.scratch, node))?.flatten().any(is_topic) {
                ensure!(Instant::now() < deadline, "Kafka has not removed the files of a deleted topic");
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    /// Each node's CPU time and memory, where the system tells.
    pub fn usage(&self) -> Vec<Option<Usage>> {
        self.processes.iter().map(|process| Usage::of(process.id())).collect()
    }
}

fn data_dir(scratch: &TempDir, node: usize) -> PathBuf {
    scratch.path().join(format!("kafka{node}"))
}

/// Beyond its addresses, a node has Kafka's defaults, except that it does not wait a minute to remove deleted topics.
fn properties(node: usize, dir: &Path, brokers: &[String], controllers: &[String]) -> String {
    let voters = Vec::from_iter(controllers.iter().enumerate().map(|(id, address)| format!("{id}@{address}")));
    format!(
        "node.id={node}\n\
         process.roles=broker,controller\n\
         log.dirs={}\n\
         listeners=PLAINTEXT://{},CONTROLLER://{}\n\
         controller.listener.names=CONTROLLER\n\
         controller.quorum.voters={}\n\
         log.initial.task.delay.ms=0\n\
         log.segment.delete.delay.ms=100\n",
        dir.display(),
        brokers[node],
        controllers[node],
        voters.join(","),
    )
}
