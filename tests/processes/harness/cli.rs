//! Client commands, aimed at some nodes.

use std::process::Command;

use serde_json::Value;

use super::{Output, Process, eventually, rangelog};

#[derive(Clone)]
pub struct Cli {
    pub servers: String,
}

impl Cli {
    pub fn new(servers: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { servers: servers.into_iter().map(|server| server.to_string()).collect::<Vec<_>>().join(",") }
    }

    /// A client command with these arguments, which are split at spaces.
    pub fn command(&self, args: &str) -> Command {
        let mut command = rangelog(args);
        command.env("RANGELOG_SERVER", &self.servers);
        command
    }

    pub fn run(&self, args: &str) -> Output {
        self.feed(args, "")
    }

    pub fn feed(&self, args: &str, input: impl AsRef<[u8]>) -> Output {
        Process::run(&mut self.command(args), input)
    }

    /// What a command prints with `--json`, or why it failed.
    pub fn json(&self, args: &str) -> Result<Value, String> {
        let text = self.run(&format!("{args} --json")).ok()?;
        Ok(serde_json::from_str(&text).expect("--json prints JSON"))
    }

    /// Waits until `cluster status` satisfies `wanted`.
    #[track_caller]
    pub fn wait_for_status(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let status = self.json("cluster status")?;
            if wanted(&status) { Ok(status) } else { Err(status.to_string()) }
        })
    }

    /// Waits until exactly these nodes are members, all are alive, and every segment has all its copies.
    #[track_caller]
    pub fn wait_until_whole(&self, members: &[u32]) {
        self.wait_for_status("the cluster is whole", |status| {
            let nodes = status["nodes"].as_array().unwrap();
            let has = |member: &u32| nodes.iter().any(|node| node["id"] == *member && node["alive"] == true);
            status["under_replicated"] == 0 && nodes.len() == members.len() && members.iter().all(has)
        });
    }

    /// How many records have been committed to a topic.
    pub fn committed(&self, topic: &str) -> Result<u64, String> {
        let described = self.json(&format!("topic describe {topic}"))?;
        let ends = described["ranges"].as_array().unwrap().iter().map(|range| range["end"].as_u64());
        ends.sum::<Option<u64>>().ok_or_else(|| described.to_string())
    }

    /// A group's description, without the lags in time, which grow from call to call.
    #[track_caller]
    pub fn standing(&self, group: &str) -> Value {
        let mut described = self.json(&format!("group describe {group}")).unwrap();
        for range in described["ranges"].as_array_mut().unwrap() {
            range.as_object_mut().unwrap().remove("lag_ms").unwrap();
        }
        described
    }
}
