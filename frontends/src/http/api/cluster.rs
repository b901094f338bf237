//! The nodes and their health, as far as this node knows.

use rangelog_broker::Broker;
use rangelog_protocol::Result;
use serde_json::{Value, json};

pub(super) fn describe(broker: &Broker, readiness: Result<()>) -> Value {
    let metadata = broker.cluster().metadata();
    let leader = broker.cluster().leader().and_then(|id| metadata.label_of(id));
    let mut members = Vec::from_iter(metadata.members());
    members.sort_by_key(|member| member.label);
    let nodes = members.into_iter().map(|member| {
        let load = metadata.load(member.id);
        json!({
            "id": member.label,
            "alive": member.alive,
            "voter": metadata.is_voter(member.id),
            "leaving": member.leaving,
            "disk_full": member.disk_full,
            "rack": member.rack,
            "address": member.client_address,
            "version": broker.cluster().version_of(member.id),
            "max_format_level": member.max_format_level.0,
            "primaries": load.primaries,
            "segments": load.active + load.sealed,
        })
    });
    json!({
        "cluster_id": metadata.cluster_id().map(|id| id.to_string()),
        "node": broker.runtime().label(),
        "version": env!("CARGO_PKG_VERSION"),
        "format_level": metadata.format_level().0,
        "unready": readiness.err().map(|error| error.to_string()),
        "leader": leader,
        "under_replicated": metadata.under_replicated().max(leader.is_none().into()),
        "nodes": Vec::from_iter(nodes),
    })
}
