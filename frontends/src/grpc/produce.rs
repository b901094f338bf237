//! A stream of requests of plain records, which are answered in their order.

use futures::FutureExt;
use rangelog_access::Principal;
use rangelog_broker::Session;
use rangelog_protocol::{Error, api};
use tonic::{Status, Streaming};

use super::{
    Frontend,
    pipeline::{Intake, RECORDS_PER_WEIGHT},
};

impl Frontend {
    pub(super) async fn admit_stream(
        self,
        who: Principal,
        mut requests: Streaming<api::ProduceRequest>,
        intake: Intake<api::ProduceResponse>,
    ) -> Result<(), Status> {
        let mut session = Session::new(&self.backend.writes);
        while let Some(request) = requests.message().await? {
            let request_id = request.request_id;
            let slot = intake.reserve(request.records.len() / RECORDS_PER_WEIGHT).await;
            let admitted = self.backend.admit_records(&who, &mut session, request).await;
            let failed = move |error: Error| api::ProduceResponse {
                request_id,
                error: Some(error.into()),
                ..Default::default()
            };
            slot.fill(async move { admitted?.await }.map(move |outcome| outcome.unwrap_or_else(failed)));
        }
        Ok(())
    }
}
