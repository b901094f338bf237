//! The nodes and their health, as far as this node knows.
//!
//! Only a leader records that a node has died. Without one the metadata goes on calling every node alive and every
//! segment whole, so then neither is passed on.

use rangelog_cluster::Cluster;
use rangelog_protocol::{NodeLabel, Result};
use serde_json::{Value, json};

pub(super) fn describe(cluster: &Cluster, node: NodeLabel, readiness: Result<()>) -> Value {
    let metadata = cluster.metadata();
    let leader = cluster.leader().and_then(|id| metadata.label_of(id));
    let mut members = Vec::from_iter(metadata.members());
    members.sort_by_key(|member| member.label);
    let nodes = members.into_iter().map(|member| {
        let load = metadata.load(member.id);
        let state = match leader {
            Some(_) if member.alive => "alive",
            Some(_) => "dead",
            None if cluster.cut_off_from(&[member.id]).is_some() => "no answer",
            None => "in reach",
        };
        json!({
            "id": member.label,
            "state": state,
            "voter": metadata.is_voter(member.id),
            "leaving": member.leaving,
            "disk_full": member.disk_full,
            "clock_skew_ms": metadata.clock_skew_ms(member.id),
            "rack": member.rack,
            "address": member.client_address,
            "version": cluster.version_of(member.id),
            "max_format_level": member.max_format_level.to_string(),
            "primaries": load.primaries,
            "segments": load.active + load.sealed,
            "used_bytes": cluster.used_bytes_of(member.id),
            "free_bytes": cluster.free_bytes_of(member.id),
        })
    });
    json!({
        "cluster_id": metadata.cluster_id().map(|id| id.to_string()),
        "node": node,
        "version": env!("CARGO_PKG_VERSION"),
        "format_level": metadata.format_level().to_string(),
        "unready": readiness.err().map(|error| error.to_string()),
        "leader": leader,
        "under_replicated": leader.map(|_| metadata.under_replicated()),
        "nodes": Vec::from_iter(nodes),
    })
}
