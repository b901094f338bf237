//! `rangelog inspect`: verifies and dumps a stopped node's data directory, and changes nothing in it.

mod copies;
mod overlay;

use std::{
    io::{self, BufWriter, ErrorKind, Write},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use rangelog_cluster::Stored;
use rangelog_protocol::{
    NodeLabel,
    batch::Records,
    lines::{Tail, Written},
};
use rangelog_replication::{Store, StoreConfig};
use rangelog_runtime::Runtime;
use serde_json::json;

use self::{copies::Copy, overlay::Overlay};
use super::{
    progress,
    text::{counted, or_dash, table},
};

#[derive(clap::Args)]
#[command(after_help = "Exits 1 if anything is damaged. The node must be stopped; nothing is changed.

Examples:
  rangelog inspect /var/lib/rangelog
  rangelog inspect /var/lib/rangelog --records orders --range 0")]
pub(super) struct Inspect {
    /// The node's --data-dir
    #[arg(default_value = "./rangelog-data")]
    dir: PathBuf,
    /// Print this topic's records, as `consume --format json` does. The newest may never have been acknowledged
    #[arg(long, value_name = "TOPIC")]
    records: Option<String>,
    /// Only those of this range
    #[arg(long, value_name = "N", requires = "records")]
    range: Option<u32>,
    /// Print the report as JSON
    #[arg(long, conflicts_with = "records")]
    json: bool,
}

impl Inspect {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let dir = &self.dir;
        let overlay = Overlay::lock(dir).map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => anyhow!("a node is running in {dir:?}; stop it, or ask it with `rangelog topic`"),
            _ => anyhow!("cannot open {dir:?}: {error}; name a node's data directory"),
        })?;
        let runtime = Runtime::real(NodeLabel(0), Arc::new(overlay), crate::Settings::default().objects()?);
        let outcome = self.examine(&runtime).await;
        runtime.stop().await;
        outcome
    }

    async fn examine(&self, runtime: &Runtime) -> anyhow::Result<()> {
        let stored = Stored::read(runtime).await.with_context(|| format!("cannot inspect {:?}", self.dir))?;
        let stored = stored.with_context(|| format!("no node has run in {:?}; name a node's --data-dir", self.dir))?;
        let store = Store::open(runtime, StoreConfig::default()).await?;
        let mut copies = copies::list(&store, &stored.metadata, stored.node);
        match &self.records {
            Some(topic) => self.dump(topic, &stored, &store, &mut copies).await?,
            None => self.report(&stored, &store, &mut copies).await?,
        }

        let faults = copies.iter().filter_map(|copy| Some(format!("{}: {}", copy.file, copy.fault.as_ref()?)));
        let lost = || "the journal or the catalog is damaged, so any copy may be missing".to_owned();
        let has_lost = store.suspects_everything() && stored.metadata.cluster_id().is_some();
        let mut faults = has_lost.then(lost).into_iter().chain(faults);
        let Some(first) = faults.next() else { return Ok(()) };
        Err(anyhow!(
            "{first}, and {}; start the node to have it mended from other replicas, \
             and if there are none, see `rangelog cluster recover`",
            counted(faults.count() as u64, "more fault")
        ))
    }

    async fn report(&self, stored: &Stored, store: &Store, copies: &mut [Copy]) -> anyhow::Result<()> {
        let bar = progress::of_bytes(copies.iter().map(|copy| copy.bytes).sum(), "verifying");
        for copy in copies.iter_mut() {
            let count = |_: &Copy, batch: &rangelog_protocol::batch::Batch| {
                bar.inc(batch.bytes().len() as u64);
                Ok(())
            };
            copy.read(store, count).await?;
        }
        drop(bar);

        let Stored { label: node, metadata, .. } = stored;
        let cluster = metadata.cluster_id().map(|id| id.to_string());
        let topics = Vec::from_iter(metadata.topics().map(|topic| &topic.name));
        let text = if self.json {
            let index = metadata.index();
            json!({ "node": node, "cluster_id": cluster, "raft_index": index, "topics": topics, "copies": copies })
                .to_string()
        } else {
            let cluster = or_dash(cluster);
            let topics = counted(topics.len() as u64, "topic");
            let rows = table(["TOPIC", "RANGE", "FILE", "BASE", "END", "BYTES", "STATE"], copies.iter().map(row));
            format!("Node {node} of cluster {cluster}: Raft index {}, {topics}\n\n{rows}", metadata.index())
        };
        Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
    }

    async fn dump(&self, topic: &str, stored: &Stored, store: &Store, copies: &mut Vec<Copy>) -> anyhow::Result<()> {
        let found = stored.metadata.topic(topic);
        let found = found.with_context(|| format!("there is no topic {topic:?}; leave out --records to list them"))?;
        let has = |number| found.ranges.get(number).is_some();
        ensure!(self.range.is_none_or(has), "topic {topic} has no such range; leave out --records to list them");
        copies
            .retain(|copy| copy.topic.as_deref() == Some(topic) && (self.range.is_none() || copy.range == self.range));

        let mut out = BufWriter::new(io::stdout());
        for copy in copies {
            copy.read(store, |copy, batch| {
                for record in Records::new([batch.clone()], copy.start) {
                    let (offset, record) = record?;
                    Written::of(topic, copy.range.unwrap_or_default(), offset.0, &record)
                        .to(&mut out, Tail::Plain {})?;
                }
                Ok(())
            })
            .await?;
        }
        Ok(out.flush()?)
    }
}

fn row(copy: &Copy) -> [String; 7] {
    let state = copy.fault.clone().unwrap_or_else(|| if copy.sealed { "sealed" } else { "active" }.to_owned());
    let [base, end, bytes] = [copy.base.0, copy.end.0, copy.bytes].map(|number| number.to_string());
    [or_dash(copy.topic.as_ref()), or_dash(copy.range), copy.file.clone(), base, end, bytes, state]
}
