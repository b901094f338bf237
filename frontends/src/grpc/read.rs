//! Answers a read with records or with batches. Either is charged to the node's memory for readers until it is sent.

use prost::Message;
use rangelog_access::{Principal, ReadTurn};
use rangelog_protocol::{Result, api};
use tonic::Response;

use super::{Frontend, answers, shutting_down};
use crate::native::Page;

impl Frontend {
    pub(super) async fn read_records(
        &self,
        who: &Principal,
        turn: &ReadTurn,
        request: &api::ReadRequest,
    ) -> Result<Response<api::ReadResponse>> {
        let (page, max_bytes) = self.fetch(who, turn, request).await?;
        let batches = page.batches();
        let max_records = request.max_records;
        let (response, memory) =
            self.backend.reads.memory.decode_answer(&batches, move || page.to_records(max_bytes, max_records)).await?;
        turn.charge(who, || response.records.iter().map(Message::encoded_len).sum());
        Ok(answers::charged(response, memory))
    }

    pub(super) async fn read_stored(
        &self,
        who: &Principal,
        turn: &ReadTurn,
        request: &api::ReadRequest,
    ) -> Result<Response<api::ReadBatchesResponse>> {
        let response = self.fetch(who, turn, request).await?.0.into_batches();
        let memory = self.backend.reads.memory.for_answer(response.encoded_len()).await;
        turn.charge(who, || response.ranges.iter().map(Message::encoded_len).sum());
        Ok(answers::charged(response, memory))
    }

    async fn fetch(&self, who: &Principal, turn: &ReadTurn, request: &api::ReadRequest) -> Result<(Page, usize)> {
        let reading = self.backend.read_page(who, turn, request);
        self.draining.child_token().run_until_cancelled(reading).await.unwrap_or_else(|| Err(shutting_down()))
    }
}
