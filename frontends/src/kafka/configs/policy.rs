//! `cleanup.policy`, the one list that can be added to and taken from.

use rangelog_protocol::cleanup::CleanupPolicy;

use crate::kafka::code::{Code, Refusal, if_invalid};

/// `policy` with the words of `list` added, or else taken away.
pub(super) fn edited(policy: CleanupPolicy, list: &str, adds: bool) -> Result<String, Refusal> {
    let named: CleanupPolicy = list.parse().map_err(if_invalid(Code::InvalidConfig))?;
    let edited = CleanupPolicy {
        compacts: if named.compacts { adds } else { policy.compacts },
        deletes: if named.deletes { adds } else { policy.deletes },
    };
    if !edited.compacts && !edited.deletes {
        return Err(Code::InvalidConfig.because("cleanup.policy cannot be empty; to keep all, set retention.ms to -1"));
    }
    Ok(edited.to_string())
}
