//! Managing quotas: the bytes a second that a user may produce and consume through each node.

use rangelog_protocol::{
    Result, api,
    quota::{Quota, QuotaChange, QuotaEntity, Rate},
};

use crate::{Client, connection::attempt};

impl Client {
    /// Sets some rates, and gives the whole quota. It holds at once, for clients that are connected too.
    pub async fn set_quota(&self, entity: &QuotaEntity, rates: &[(Rate, u64)]) -> Result<Quota> {
        let rates = rates.iter().map(|&(rate, value)| (rate, Some(value)));
        self.alter_quota(QuotaChange::new(entity.clone(), rates)?).await
    }

    /// Removes some rates, or with [`Rate::ALL`] all, and gives what is left. One that is not set is no error.
    pub async fn delete_quota(&self, entity: &QuotaEntity, rates: &[Rate]) -> Result<Quota> {
        self.alter_quota(QuotaChange::new(entity.clone(), rates.iter().map(|&rate| (rate, None)))?).await
    }

    /// The default, and then the users' quotas by name. One who may not describe the cluster gets no other user's.
    pub async fn list_quotas(&self) -> Result<Vec<(QuotaEntity, Quota)>> {
        let response = self.query(attempt!(quotas.list_quotas(api::ListQuotasRequest {}))).await?;
        let entity = |it: &api::Quota| QuotaEntity::named((!it.default).then(|| it.user.clone()));
        Ok(response.quotas.iter().map(|it| (entity(it), rates(it))).collect())
    }

    async fn alter_quota(&self, change: QuotaChange) -> Result<Quota> {
        let request = api::AlterQuotaRequest::from(&change);
        Ok(rates(&self.change(attempt!(quotas.alter_quota(request))).await.result?))
    }
}

/// Rates that a later release adds are left out.
fn rates(quota: &api::Quota) -> Quota {
    Rate::ALL.iter().fold(Quota::default(), |known, &rate| known.with(rate, quota.rates.get(rate.name()).copied()))
}
