//! What a stopped node's directory says of the node and of its cluster.

use rangelog_peer::NodeId;
use rangelog_protocol::{NodeLabel, Result};
use rangelog_runtime::Runtime;

use crate::{Metadata, files::on_disk, identity, raft, witness};

/// The control plane's files, verified and read.
#[non_exhaustive]
pub struct Stored {
    /// The node's identity.
    pub node: NodeId,
    /// Its `--node-id`.
    pub label: NodeLabel,
    /// The metadata that it would start with.
    pub metadata: Metadata,
}

impl Stored {
    /// Reads the runtime's disk, and takes no part in a cluster. `None` if no node has run there.
    pub async fn read(runtime: &Runtime) -> Result<Option<Self>> {
        let Some((_, identity)) = on_disk(runtime, identity::read).await? else { return Ok(None) };
        on_disk(runtime, witness::verify).await?;
        let metadata = match &identity.charter {
            Some(charter) => raft::replay(runtime, charter).await?,
            None => Metadata::default(),
        };
        Ok(Some(Self { node: NodeId(identity.node), label: NodeLabel(identity.label), metadata }))
    }
}
