//! Who may see and change quotas.

use rangelog_protocol::{
    Result,
    access::Permission,
    quota::{Quota, QuotaChange, QuotaEntity},
};

use crate::{Need, Principal, Throttled};

/// Kafka's name for a client that has not logged in.
const ANONYMOUS: &str = "ANONYMOUS";
const TO_SEE_ALL: Need<'static> = Need::Cluster(Permission::DescribeConfigs);
const TO_ALTER: Need<'static> = Need::Cluster(Permission::AlterConfigs);

impl Principal {
    /// Every quota, or for one who may not see them all, the default and its own.
    pub async fn quotas(&self) -> Result<Vec<(QuotaEntity, Quota)>> {
        let metadata = self.realm().cluster.refresh().await?;
        let sees_all = self.may(TO_SEE_ALL);
        let is_seen = |entity: &QuotaEntity| sees_all || entity.user().is_none_or(|user| user == self.quota_name());
        Ok(metadata.quotas().iter().filter(|(entity, _)| is_seen(entity)).collect())
    }

    /// Every quota, or a refusal.
    pub async fn all_quotas(&self) -> Result<Vec<(QuotaEntity, Quota)>> {
        self.check(TO_SEE_ALL).await?;
        self.quotas().await
    }

    /// Refuses a client that may not change quotas.
    pub async fn check_alters_quotas(&self) -> Result<()> {
        self.check(TO_ALTER).await
    }

    /// Makes a change, and gives the quota as it is afterwards.
    pub async fn alter_quota(&self, change: &QuotaChange) -> Result<Quota> {
        let cluster = &self.realm().cluster;
        self.change(TO_ALTER, change.to_string(), cluster.alter_quota(change)).await?;
        Ok(cluster.metadata().quotas().of(change.entity()))
    }

    /// The users whom this node has throttled, of those that the client may know of.
    pub fn throttled_users(&self) -> Vec<Throttled> {
        let mut throttled = self.realm().accounts.throttled(self.realm().cluster.metadata().quotas());
        // Only a grant on every topic, as monitoring is given, covers the empty name.
        if !self.may(TO_SEE_ALL) && !self.sees_topic("") {
            throttled.retain(|it| it.user == self.quota_name());
        }
        throttled
    }

    pub(crate) fn quota_name(&self) -> &str {
        self.name().unwrap_or(ANONYMOUS)
    }
}
