//! ACLs and SCRAM credentials, which are the cluster's own grants and passwords under Kafka's names.

pub(super) mod acls;
mod binding;
pub(super) mod credentials;

use std::sync::Arc;

use rangelog_access::Need;
use rangelog_cluster::Metadata;
use rangelog_protocol::{Error, ErrorKind, access::Permission};

use super::{
    Call,
    code::{Code, Refusal},
};

/// The most ACLs, filters or credentials that one request changes, which is Kafka's limit too.
const MAX_CHANGES: usize = 10_000;

/// The metadata with every change so far, for a client that has `permission` on the cluster.
async fn permitted(call: &Call, permission: Permission) -> Result<Arc<Metadata>, Refusal> {
    let fresh = call.broker().cluster().refresh().await;
    call.who.check_now(Need::Cluster(permission)).and(fresh).map_err(refusal)
}

fn refusal(error: Error) -> Refusal {
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::Unauthenticated => {
            Code::ClusterAuthorizationFailed.because(error.message())
        }
        _ => Refusal::of_change(error, Code::InvalidRequest),
    }
}

fn check_count(changes: usize) -> Result<(), Refusal> {
    if changes > MAX_CHANGES {
        return Err(Code::PolicyViolation.because(format!("a request makes at most {MAX_CHANGES} changes")));
    }
    Ok(())
}
