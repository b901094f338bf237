//! UnregisterBroker, which decommissions a node that has been stopped. It stays a member until its copies are made again.

use rangelog_access::Need;
use rangelog_protocol::{NodeLabel, access::Permission};

use crate::kafka::{
    Call,
    code::{Code, Refusal, invalid},
    wire::messages,
};

messages! { Decode:
    struct UnregisterRequest { node: i32 }
}

messages! { Encode:
    struct UnregisterResponse { throttle_ms: i32, refusal: Refusal }
}

pub(in crate::kafka) async fn unregister(call: &Call, request: UnregisterRequest) -> UnregisterResponse {
    UnregisterResponse { throttle_ms: 0, refusal: decommission(call, request.node).await.err().unwrap_or_default() }
}

async fn decommission(call: &Call, node: i32) -> Result<(), Refusal> {
    let metadata = call.fresh_metadata(Permission::Alter).await?;
    let member = u32::try_from(node).ok().and_then(|label| metadata.member_labelled(NodeLabel(label)));
    let member =
        member.ok_or_else(|| Code::BrokerIdNotRegistered.because(format!("the cluster has no node {node}")))?;
    // In Kafka a restart undoes an unregistration. A decommission is final, so it is not begun on a node that runs.
    if member.alive {
        let why = format!("node {node} is running; stop it first, or use `rangelog cluster decommission {node}`");
        return Err(invalid(why));
    }
    let leaving = call.backend.cluster.decommission(member.label);
    let left = call.who.change(Need::Cluster(Permission::Alter), format!("decommission node {node}"), leaving).await;
    left.map_err(Refusal::on_cluster)
}
