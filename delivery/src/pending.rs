//! The end of a transaction, as the coordinator of a group that it has sent positions to sees it (T6).

use rangelog_peer::messages::{Empty, PendingIn, SettlePositionsRequest, Transaction};
use rangelog_protocol::{ErrorKind, Result, batch::Decision};

use crate::{Delivery, coordinator::Group, table::POSITION_BYTES};

/// About what a transaction's own row adds to a group, beside its pending positions.
pub(crate) const TRANSACTION_BYTES: usize = POSITION_BYTES + 256;

pub(crate) fn parts_of(PendingIn { producer, transaction }: PendingIn) -> (i64, Transaction) {
    (producer, transaction.unwrap_or_default())
}

/// A group that does not exist has no positions to settle.
pub(crate) async fn settle(delivery: Delivery, request: SettlePositionsRequest) -> Result<Empty> {
    let group = delivery.0.coordinator.group(&request.group).await?;
    let (producer, transaction) = parts_of(request.pending_in.unwrap_or_default());
    let settled = match settle_in(&group, producer, &transaction, Decision::of(request.commits)) {
        Err(error) if error.kind() == ErrorKind::UnknownGroup => Ok(()),
        settled => settled,
    };
    group.answer(settled).await.map(|()| Empty {})
}

fn settle_in(group: &Group, producer: i64, transaction: &Transaction, decision: Decision) -> Result<()> {
    group.with_present(|kind, cx| {
        for topic in cx.settle(producer, transaction, decision) {
            if cx.is_deleted(topic) {
                cx.remove_topic(topic);
            }
            kind.on_settled(cx, topic);
        }
    })
}

/// Asks about the transactions that a group has long been waiting for. Positions may have come after their marker, if
/// that found no group to leave word in.
pub(crate) fn check_overdue(delivery: &Delivery, group: &Group) {
    let pending = group.inspect(|table, _| Vec::from_iter(table.pending_in())).unwrap_or_default();
    for (producer, transaction) in pending.into_iter().filter(|(_, it)| delivery.is_overdue(it.began_ms)) {
        let asker = delivery.clone();
        let group = group.clone();
        delivery.0.runtime.spawn("overdue positions", async move {
            if let Ok(Some(decision)) = asker.lost_decision(&transaction.clone().into()).await {
                _ = settle_in(&group, producer, &transaction, decision);
            }
        });
    }
}
