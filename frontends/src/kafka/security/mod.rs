//! ACLs and SCRAM credentials, which are the cluster's own grants and passwords under Kafka's names.

pub(super) mod acls;
mod binding;
pub(super) mod credentials;

use super::code::{Code, Refusal};

/// The most ACLs, filters or credentials that one request changes, which is Kafka's limit too.
const MAX_CHANGES: usize = 10_000;

fn check_count(changes: usize) -> Result<(), Refusal> {
    if changes > MAX_CHANGES {
        return Err(Code::PolicyViolation.because(format!("a request makes at most {MAX_CHANGES} changes")));
    }
    Ok(())
}
