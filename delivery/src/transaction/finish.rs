//! Writes a decided transaction's markers: to every partition and group that it has enlisted, for as long as that takes.
//!
//! Each may be written twice, by this coordinator or by the next, since a marker closes only its own number (T2).

use std::time::Duration;

use futures::future::{join, join_all};
use rangelog_peer::messages::{PendingIn, SettlePositionsRequest, TopicPartition, Transaction};
use rangelog_protocol::{
    ErrorKind, Result, TopicId,
    batch::{Batch, Decision},
};
use rangelog_runtime::{Backoff, Sabotage};
use tokio::sync::watch;

use super::{Instance, state::Transactional};
use crate::{Delivery, coordinator::Group, forward::Route};

const RETRY: Backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(500));

pub(super) struct Markers {
    pub transaction: Transaction,
    pub decision: Decision,
    pub instance: Instance,
    pub partitions: Vec<TopicPartition>,
    pub groups: Vec<String>,
}

impl Markers {
    /// It stops when `is_over` closes, which leaves the rest to the next coordinator.
    pub async fn finish(self, delivery: Delivery, id: Group, mut is_over: watch::Receiver<()>) {
        let finishing = async {
            if !delivery.0.runtime.sabotaged(Sabotage::MarkBeforeDecision) {
                id.sync().await?;
            }
            self.write(&delivery).await;
            id.with_same(|state: &mut Transactional, cx| state.finish(cx))??;
            let ended = match self.decision {
                Decision::Commit => delivery.0.runtime.counter("rangelog_transactions_committed_total"),
                Decision::Abort => delivery.0.runtime.counter("rangelog_transactions_aborted_total"),
            };
            ended.increment(1);
            Result::<()>::Ok(())
        };
        tokio::select! {
            biased;
            _ = is_over.changed() => {}
            _ = finishing => {}
        }
    }

    /// All at once, so that a range which is down holds up no other.
    async fn write(&self, delivery: &Delivery) {
        let Instance { producer, epoch } = self.instance;
        let marker = &Batch::marker(producer, epoch, self.decision, delivery.0.runtime.now_ms());
        let transaction = &self.transaction.clone().into();
        let writes = &delivery.0.writes;
        let partitions =
            join_all(self.partitions.iter().map(|to| {
                until_done(move || writes.write_marker(TopicId(to.topic), to.partition, transaction, marker))
            }));
        let groups = join_all(self.groups.iter().map(|group| until_done(move || self.settle(delivery, group))));
        join(partitions, groups).await;
    }

    async fn settle(&self, delivery: &Delivery, group: &str) -> Result<()> {
        let pending_in = PendingIn { transaction: Some(self.transaction.clone()), producer: self.instance.producer };
        let commits = self.decision.commits();
        let request = SettlePositionsRequest { group: group.to_owned(), pending_in: Some(pending_in), commits };
        match delivery.forward(group, &request, Route::READ).await {
            Err(error) if error.kind() == ErrorKind::UnknownGroup => Ok(()),
            settled => settled.map(drop),
        }
    }
}

async fn until_done<F: Future<Output = Result<()>>>(attempt: impl Fn() -> F) {
    let mut backoff = RETRY;
    while let Err(error) = attempt().await {
        tracing::debug!(%error, "cannot write a transaction's marker yet");
        backoff.wait().await;
    }
}
