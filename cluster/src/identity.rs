//! Who a node is: an id that lives and dies with its data directory (R1), and a number for each start (R2).
//!
//! The file is stamped with the cluster's format level before anything of that level is written. Every release reads it
//! first, so one that is too old stops before it has changed anything (U1).

use std::{io, sync::Arc};

use prost::Message;
use rangelog_peer::{
    NodeId, RunId,
    messages::control::{self as stored, Charter},
};
use rangelog_protocol::{ErrorKind, FormatLevel, Result};
use rangelog_runtime::{Runtime, Sabotage, disk::Disk};

use crate::{
    files::{Envelope, RAFT_DIRECTORY, count_syncs, on_disk},
    metadata::check_readable,
    run::{run_number, starts},
    witness::{Past, Witness},
};

pub(crate) const FILE: Envelope = Envelope { path: "identity", magic: *b"RLIDENTY" };

/// This node's identity, and this run's number.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Drawn when the data directory was first used.
    pub node: NodeId,
    /// Higher than that of any earlier start on this directory.
    pub run: RunId,
    pub(crate) charter: Option<Charter>,
    pub(crate) witness: Arc<Witness>,
}

impl Identity {
    /// Reads the data directory's identity, or creates one, and durably starts a new run.
    ///
    /// It changes nothing in a directory that is damaged, of a newer format, another label's, or known to be an old copy.
    pub async fn open(runtime: &Runtime) -> Result<Identity> {
        let label = runtime.label();
        let (level, found) = on_disk(runtime, read).await?.unzip();
        let level = level.unwrap_or_default();
        check_readable("the data directory", level, runtime.max_format_level())?;
        runtime.raise_format_level(level);
        let (stored, past) = match found {
            Some(found) if found.label != label.0 => {
                return Err(ErrorKind::InvalidArgument.error(format!(
                    "the data directory belongs to node {0}, not node {label}; \
                     use --node-id {0}, or another --data-dir",
                    found.label
                )));
            }
            Some(found) => {
                let past = on_disk(runtime, move |disk| Past::read(disk, RunId(found.run))).await?;
                (found, Some(past))
            }
            None => (newcomer(runtime), None),
        };
        let run = run_number(starts(RunId(stored.run)) + 1, runtime.random());
        let stored = stored::Identity { run: run.0, ..stored };
        write(runtime, level, &stored).await?;
        let witness = Witness::start(runtime, past, run).await?;
        Ok(Identity { node: NodeId(stored.node), run, charter: stored.charter, witness })
    }

    /// The witness for this node's connections. It exposes old copies of data directories in each handshake.
    pub fn witness(&self) -> Arc<dyn rangelog_peer::Witness> {
        self.witness.clone()
    }

    /// Whether the directory has joined a cluster, and so may have acknowledged records.
    pub fn has_cluster(&self) -> bool {
        self.charter.is_some()
    }

    pub(crate) async fn save(&self, runtime: &Runtime) -> Result<()> {
        let charter = self.charter.clone();
        let identity = stored::Identity { node: self.node.0, label: runtime.label().0, run: self.run.0, charter };
        write(runtime, runtime.format_level(), &identity).await
    }
}

/// The identity of a directory that has never been started.
fn newcomer(runtime: &Runtime) -> stored::Identity {
    let label = runtime.label().0;
    if runtime.sabotaged(Sabotage::WipedNodeKeepsIdentity) {
        let run = run_number(runtime.now_ms() as u64, 0).0;
        return stored::Identity { node: u64::from(label) + 1, label, run, charter: None };
    }
    // Zero is kept for the leader of entries that no node wrote.
    stored::Identity { node: runtime.random().max(1), label, run: 0, charter: None }
}

/// Stamps the data directory with the cluster's level, and only then lets the node write at that level.
pub(crate) async fn raise_level(runtime: &Runtime, level: FormatLevel) -> Result<()> {
    if level <= runtime.format_level() {
        return Ok(());
    }
    check_readable("the cluster", level, runtime.max_format_level())?;
    if let Some((_, identity)) = on_disk(runtime, read).await? {
        write(runtime, level, &identity).await?;
    }
    runtime.raise_format_level(level);
    tracing::info!(%level, "every member reads a new format level, and older releases are refused from now on");
    Ok(())
}

async fn write(runtime: &Runtime, level: FormatLevel, identity: &stored::Identity) -> Result<()> {
    let bytes = FILE.wrap(level, &identity.encode_to_vec());
    count_syncs(runtime, 2);
    on_disk(runtime, move |disk| disk.replace(FILE.path, &bytes)).await.map_err(|error| FILE.failed(error))
}

pub(crate) fn read(disk: &dyn Disk) -> Result<Option<(FormatLevel, stored::Identity)>> {
    if let Some(bytes) = disk.read_whole(FILE.path).map_err(|error| FILE.failed(error))? {
        return FILE.decode(&bytes).map(Some);
    }
    match disk.list(RAFT_DIRECTORY) {
        Ok(files) if !files.is_empty() => Err(FILE.damaged("it is missing, although the directory has been used")),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(FILE.failed(error)),
        _ => check_unused(disk).map(|()| None),
    }
}

/// Refuses a directory with a node's files but no identity. The identity is always made first, so those files are
/// somebody else's, or belong to an identity that is lost.
fn check_unused(disk: &dyn Disk) -> Result<()> {
    let names = disk.list("").map_err(|error| FILE.failed(error))?;
    let is_ours = |name: &&String| ["catalog", "history", "journal", "segments"].contains(&name.as_str());
    let Some(name) = names.iter().find(is_ours) else { return Ok(()) };
    Err(ErrorKind::InvalidArgument.error(format!(
        "the data directory holds {name:?}, which a new node would overwrite; give --data-dir an empty directory"
    )))
}
