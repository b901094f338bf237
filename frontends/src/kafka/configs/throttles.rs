//! The settings of a broker that can be changed while it runs: the throttles that a reassignment comes with.

use std::collections::BTreeMap;

use rangelog_access::Need;
use rangelog_cluster::Metadata;
use rangelog_peer::messages::control::{Throttle, ThrottleKind};
use rangelog_protocol::{NodeLabel, access::Permission};

use super::{Setting, Type, source};
use crate::kafka::{
    Call,
    code::{Code, Refusal, invalid},
};

const NAMES: [(&str, ThrottleKind); 3] = [
    ("follower.replication.throttled.rate", ThrottleKind::Follower),
    ("leader.replication.throttled.rate", ThrottleKind::Leader),
    ("replica.alter.log.dirs.io.max.bytes.per.second", ThrottleKind::LogDirs),
];

/// The node that a broker resource names. The empty name stands for all of them.
pub(super) fn node_named(metadata: &Metadata, name: &str) -> Result<Option<NodeLabel>, Refusal> {
    if name.is_empty() {
        return Ok(None);
    }
    let label = metadata.members().map(|member| member.label).find(|label| label.to_string() == name);
    label.map(Some).ok_or_else(|| invalid("the cluster has no node with that id"))
}

/// The throttles that apply to a node: its own, or else those that are set for all.
pub(super) fn in_force(metadata: &Metadata, node: Option<NodeLabel>) -> impl Iterator<Item = Setting> {
    NAMES.into_iter().filter_map(move |(name, kind)| {
        let own = node.and_then(|_| metadata.throttle(node, kind));
        let source = if own.is_some() { source::NODE } else { source::EVERY_NODE };
        Some(Setting { name, value: own.or(metadata.throttle(None, kind))?.to_string(), kind: Type::Long, source })
    })
}

/// An empty value lifts a throttle, and so does leaving it out if `resets_others`.
pub(super) async fn alter(
    call: &Call,
    resource: &str,
    mut settings: BTreeMap<String, String>,
    validate_only: bool,
    resets_others: bool,
) -> Result<(), Refusal> {
    let metadata = call.fresh_metadata(Permission::AlterConfigs).await?;
    let node = node_named(&metadata, resource)?;
    for (name, _) in NAMES.iter().filter(|_| resets_others) {
        settings.entry((*name).to_owned()).or_default();
    }
    let throttles = settings.iter().map(|(name, value)| parse(node, name, value));
    let mut throttles = throttles.collect::<Result<Vec<_>, _>>()?;
    // The tool lifts every throttle after a move, which must work even where none can be set yet.
    throttles.retain(|throttle| throttle.bytes_per_second != metadata.throttle(node, throttle.kind()));
    if validate_only || throttles.is_empty() {
        return Ok(());
    }
    let whose = node.map_or("every node".to_owned(), |label| format!("node {label}"));
    let what = format!("alter the throttles of {whose}: {settings:?}");
    let altering = call.backend.cluster.set_throttles(throttles);
    let altered = call.who.change(Need::Cluster(Permission::AlterConfigs), what, altering).await;
    altered.map_err(|error| Refusal::on_cluster_with(error, Code::InvalidConfig))
}

fn parse(node: Option<NodeLabel>, name: &str, value: &str) -> Result<Throttle, Refusal> {
    let Some(&(_, kind)) = NAMES.iter().find(|(known, _)| *known == name) else {
        let why = format!("{name:?} cannot be changed: but for throttles, a node's settings are given when it starts");
        return Err(Code::InvalidConfig.because(why));
    };
    let rate = || {
        let rate = value.trim().parse::<i64>().ok().and_then(|rate| u64::try_from(rate).ok());
        rate.ok_or_else(|| Code::InvalidConfig.because(format!("{name} is a whole number of bytes per second")))
    };
    let bytes_per_second = (!value.is_empty()).then(rate).transpose()?;
    Ok(Throttle { node: node.map(|label| label.0), kind: kind.into(), bytes_per_second })
}
