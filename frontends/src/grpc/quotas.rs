//! The `Quotas` service.

use rangelog_protocol::{
    api::{self, quotas_server::Quotas},
    quota::{Quota, QuotaChange, QuotaEntity},
};
use tonic::{Request, Response};

use super::{Answer, Frontend, opened};

#[tonic::async_trait]
impl Quotas for Frontend {
    async fn alter_quota(&self, request: Request<api::AlterQuotaRequest>) -> Answer<api::Quota> {
        let (who, request) = opened(request);
        let change = QuotaChange::try_from(request)?;
        Ok(Response::new(shown(change.entity(), who.alter_quota(&change).await?)))
    }

    async fn list_quotas(&self, request: Request<api::ListQuotasRequest>) -> Answer<api::ListQuotasResponse> {
        let quotas = opened(request).0.quotas().await?;
        let quotas = quotas.iter().map(|(entity, quota)| shown(entity, *quota)).collect();
        Ok(Response::new(api::ListQuotasResponse { quotas }))
    }
}

fn shown(entity: &QuotaEntity, quota: Quota) -> api::Quota {
    api::Quota {
        user: entity.user().unwrap_or_default().to_owned(),
        default: *entity == QuotaEntity::Default,
        rates: quota.rates().map(|(rate, value)| (rate.to_string(), value)).collect(),
    }
}
