//! Who a node is: an id that lives and dies with its data directory (R1), and a number for each start (R2).

use std::io;

use prost::Message;
use rangelog_protocol::{
    ErrorKind, NodeId, Result, RunId,
    peer::control::{self as stored, Charter},
};
use rangelog_runtime::{Runtime, Sabotage, disk::Disk};

use crate::{envelope::Envelope, raft};

pub(crate) const FILE: Envelope = Envelope { path: "identity", magic: *b"RLIDENTY" };

/// This node's identity, and this run's number.
#[derive(Clone, Debug)]
pub struct Identity {
    /// Drawn when the data directory was first used.
    pub node: NodeId,
    /// Higher than that of any earlier start on this directory.
    pub run: RunId,
    pub(crate) charter: Option<Charter>,
}

impl Identity {
    /// Reads the data directory's identity, or creates one, and durably starts a new run.
    ///
    /// It changes nothing in a directory that is damaged, of a newer format, or another label's.
    pub async fn open(runtime: &Runtime) -> Result<Identity> {
        let (disk, label) = (runtime.disk().clone(), runtime.label());
        let identity = match runtime.blocking(move || read(&*disk)).await? {
            Some(found) if found.label != label.0 => {
                return Err(ErrorKind::InvalidArgument.error(format!(
                    "the data directory belongs to node {0}, not node {label}; use --node-id {0}, or another --data-dir",
                    found.label
                )));
            }
            Some(found) => Identity { node: NodeId(found.node), run: RunId(found.run + 1), charter: found.charter },
            None if runtime.sabotaged(Sabotage::WipedNodeKeepsIdentity) => {
                Identity { node: NodeId(u64::from(label.0) + 1), run: RunId(runtime.now_ms() as u64), charter: None }
            }
            // Zero is kept for the leader of entries that no node wrote.
            None => Identity { node: NodeId(runtime.random().max(1)), run: RunId(1), charter: None },
        };
        identity.save(runtime).await?;
        Ok(identity)
    }

    pub(crate) async fn save(&self, runtime: &Runtime) -> Result<()> {
        let (node, run, charter) = (self.node.0, self.run.0, self.charter.clone());
        let bytes = FILE.wrap(&stored::Identity { node, label: runtime.label().0, run, charter }.encode_to_vec());
        let disk = runtime.disk().clone();
        raft::count_syncs(runtime, 2);
        runtime.blocking(move || disk.replace(FILE.path, &bytes)).await.map_err(|error| FILE.failed(error))
    }
}

fn read(disk: &dyn Disk) -> Result<Option<stored::Identity>> {
    if let Some(bytes) = disk.read_whole(FILE.path).map_err(|error| FILE.failed(error))? {
        return FILE.decode(&bytes).map(Some);
    }
    match disk.list(raft::DIRECTORY) {
        Ok(files) if !files.is_empty() => Err(FILE.damaged("it is missing, although the directory has been used")),
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(FILE.failed(error)),
        _ => Ok(None),
    }
}
