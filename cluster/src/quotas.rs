//! Proposes changes to quotas.

use rangelog_peer::messages::control::command::Kind;
use rangelog_protocol::{Result, quota::QuotaChange};

use crate::Cluster;

impl Cluster {
    /// Sets or removes rates of one quota.
    pub async fn alter_quota(&self, change: &QuotaChange) -> Result<()> {
        self.refresh().await?.could_alter_quota(change)?;
        self.once(Kind::AlterQuota(change.into())).await
    }
}
