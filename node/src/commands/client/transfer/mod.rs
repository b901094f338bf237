//! `rangelog topic export` and `import`: a topic in one file, with its settings, its offsets and its groups' positions.

mod copier;
mod export;
mod file;
mod fill;
mod import;
mod manifest;
mod plan;

use anyhow::ensure;
pub(super) use export::Export;
pub(super) use import::Import;
use rangelog_client::Client;
use rangelog_protocol::FormatLevel;

use crate::commands::text::list;

/// A node of release 0.1 does not say all that a file must hold, and cannot take it.
async fn check_level(client: &Client) -> anyhow::Result<()> {
    let status = client.cluster_status().await?;
    let old = status.nodes.iter().filter(|node| node.max_format_level < Some(FormatLevel::TWO.0));
    let old = Vec::from_iter(old.map(|node| node.id));
    ensure!(
        status.format_level >= FormatLevel::TWO.0,
        "the cluster is at format level {}; upgrade node {}, or use the `rangelog` of the older release",
        status.format_level,
        list(&old)
    );
    Ok(())
}
