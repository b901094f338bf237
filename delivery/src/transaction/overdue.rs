//! Closes the transactions that are open in a range although their coordinator is done with them.
//!
//! That takes a marker that went with a loss which an operator accepted, or a batch from a node that was frozen until the
//! range had forgotten the marker. It is why no transaction can hang, and why there is no tool to look for those that do.

use std::time::Duration;

use futures::{StreamExt, stream};
use rangelog_peer::{OpenTransaction, RangeId, Transaction, messages::TransactionPhase};
use rangelog_protocol::{
    ErrorKind, Result,
    batch::{Batch, Decision},
};
use tokio::time::sleep;

use crate::Delivery;

/// How often a primary looks, and how old a transaction must be for its coordinator to be asked.
const INTERVAL: Duration = Duration::from_secs(10);
const QUESTIONS_AT_ONCE: usize = 64;

impl Delivery {
    pub(super) async fn close_overdue(self) {
        loop {
            sleep(INTERVAL).await;
            let mut open = self.0.writes.open_transactions().await;
            open.retain(|(_, open)| self.is_overdue(open.transaction.began_ms));
            open.sort_by(|(_, one), (_, other)| key_of(one).cmp(&key_of(other)));
            let transactions = Vec::from_iter(open.chunk_by(|(_, one), (_, next)| key_of(one) == key_of(next)));
            let closing = stream::iter(transactions).for_each_concurrent(QUESTIONS_AT_ONCE, |open| async {
                _ = self.close(open).await.inspect_err(|error| tracing::debug!(%error, "cannot check a transaction"));
            });
            closing.await;
        }
    }

    /// Whether a transaction is old enough to ask about. One from the future was dated by a wrong clock.
    pub(crate) fn is_overdue(&self, began_ms: i64) -> bool {
        Duration::from_millis(self.0.runtime.now_ms().abs_diff(began_ms)) >= INTERVAL
    }

    /// How a transaction ended, if its coordinator will write no more markers for it. One that it no longer remembers
    /// counts as aborted.
    pub(crate) async fn lost_decision(&self, transaction: &Transaction) -> Result<Option<Decision>> {
        let latest = match self.describe_transaction(&transaction.id).await {
            Err(error) if error.kind() == ErrorKind::UnknownTransaction => return Ok(Some(Decision::Abort)),
            described => described?,
        };
        let is_latest = latest.transaction.as_ref().is_some_and(|latest| latest.number == transaction.number);
        Ok(match latest.phase() {
            TransactionPhase::Open | TransactionPhase::Committing | TransactionPhase::Aborting if is_latest => None,
            phase => Some(Decision::of(is_latest && phase == TransactionPhase::Committed)),
        })
    }

    /// `open` is one transaction, in each of the logs where it is open. If it has merely ended since, a marker does nothing.
    async fn close(&self, open: &[(RangeId, OpenTransaction)]) -> Result<()> {
        let Some(decision) = self.lost_decision(&open[0].1.transaction).await? else { return Ok(()) };
        for (range, OpenTransaction { transaction, writer, epoch, .. }) in open {
            let Some(range) = self.0.cluster.metadata().range(*range).cloned() else { continue };
            let marker = Batch::marker(writer.producer, *epoch, decision, self.0.runtime.now_ms());
            let partition = writer.partition.unwrap_or(range.number);
            self.0.writes.write_marker(range.topic, partition, transaction, &marker).await?;
        }
        Ok(())
    }
}

fn key_of(open: &OpenTransaction) -> (&str, u64) {
    (&open.transaction.id, open.transaction.number)
}
