//! The coordinator's side of the calls about transactions. Each may be repeated, and none is answered from state that is
//! not durable.

use std::time::Duration;

use futures::future::OptionFuture;
use rangelog_peer::messages::{
    AbortTransactionRequest, DescribeTransactionRequest, Empty, EndTransactionReply, EndTransactionRequest,
    EnlistRequest, InitProducerRequest, ListTransactionsReply, ListTransactionsRequest, ProducerEpoch, Transaction,
    TransactionDescription,
};
use rangelog_protocol::{ErrorKind, Result, batch::Decision};
use rangelog_runtime::Sabotage;
use tokio::{sync::watch, time::timeout};

use super::{
    producer::{Ending, Meaning, Phase, Producer, not_open, still_ending},
    state::{Transactional, fresh_id},
    stored, unknown_id,
};
use crate::{
    Delivery,
    coordinator::{Context, Group},
    millis,
};

/// How long a call waits for markers. They take a few milliseconds, unless a range is failing over.
pub(super) const MARKER_WAIT: Duration = Duration::from_secs(2);

pub(super) async fn init(delivery: Delivery, request: InitProducerRequest) -> Result<ProducerEpoch> {
    let InitProducerRequest { id, timeout_ms, current, nonce } = request;
    let group = delivery.0.transactions.group(&id).await?;
    let timeout = millis(timeout_ms);
    let keeps_zombie = delivery.0.runtime.sabotaged(Sabotage::KeepZombie);
    let outcome = once_ended(&group, true, |state, cx| {
        state.create(|| Producer::new(fresh_id(cx), nonce, timeout));
        state.change(cx, |producer, fresh_id| {
            if !keeps_zombie {
                producer.init(current.map(Into::into), nonce, timeout, fresh_id)?;
            }
            if matches!(producer.phase, Phase::Ending(..)) { Err(still_ending()) } else { Ok(producer.current) }
        })
    });
    group.answer(outcome.await).await.map(Into::into)
}

pub(super) async fn enlist(delivery: Delivery, request: EnlistRequest) -> Result<Transaction> {
    let group = delivery.0.transactions.group(&request.id).await?;
    match once_ended(&group, false, |state, cx| state.enlist(cx, &request)).await {
        Ok((transaction, stored)) => stored.await.map(|()| transaction),
        Err(refusal) => group.answer(Err(refusal)).await,
    }
}

pub(super) async fn end(delivery: Delivery, request: EndTransactionRequest) -> Result<EndTransactionReply> {
    let group = delivery.0.transactions.group(&request.id).await?;
    let instance = request.instance.unwrap_or_default().into();
    let is_trusting = delivery.0.runtime.sabotaged(Sabotage::LateEndEnds);
    let outcome = once_ended(&group, false, |state, cx| {
        let reply = state.change(cx, |producer, fresh_id| {
            let number = if is_trusting { Some(producer.number) } else { request.number };
            let meaning = if request.bumps_epoch { Meaning::ByEpoch } else { Meaning::ByNumber(number) };
            let unconfirmed = match producer.end(instance, Decision::of(request.commits), meaning, fresh_id)? {
                Ending::Accepted => None,
                Ending::Unconfirmed(number) => Some(number),
            };
            Ok(EndTransactionReply { instance: Some(producer.current.into()), unconfirmed })
        })?;
        Ok((reply, state.finishing()))
    });
    let (reply, finishing) = group.answer(outcome.await).await?;
    // The decision is durable, so the answer stands whatever becomes of this. It lets the producer read its own commit.
    await_markers(finishing).await;
    Ok(reply)
}

pub(super) async fn abort(delivery: Delivery, request: AbortTransactionRequest) -> Result<Empty> {
    let group = delivery.0.transactions.group(&request.id).await?;
    let outcome = act(&group, false, |state, cx| {
        state.change(cx, |producer, fresh_id| match producer.phase {
            _ if request.number != producer.number => Err(not_open()),
            Phase::Open => {
                producer.fence(fresh_id);
                Ok(())
            }
            Phase::Ending(Decision::Abort, _) | Phase::Ended(Decision::Abort) => Ok(()),
            Phase::Ending(Decision::Commit, _) | Phase::Ended(Decision::Commit) => {
                Err(ErrorKind::InvalidTransactionState.error("the transaction has been committed"))
            }
            Phase::Empty => Err(not_open()),
        })?;
        Ok(state.finishing())
    });
    await_markers(group.answer(outcome).await?).await;
    Ok(Empty {})
}

pub(super) async fn describe(
    delivery: Delivery,
    request: DescribeTransactionRequest,
) -> Result<TransactionDescription> {
    let group = delivery.0.transactions.group(&request.id).await?;
    let described = group.inspect(|table, _| {
        let summary = stored::summary(&request.id, table).ok_or_else(|| unknown_id(&request.id))?;
        Ok(TransactionDescription { partitions: stored::partitions(table), groups: stored::groups(table), ..summary })
    });
    group.answer(in_own_words(&group, described.flatten())).await
}

pub(super) async fn list(delivery: Delivery, request: ListTransactionsRequest) -> Result<ListTransactionsReply> {
    let (seen, has_more) = delivery.0.transactions.scan_after(request.home, &request.after, stored::summary).await?;
    Ok(ListTransactionsReply { transactions: seen.into_iter().flatten().collect(), has_more })
}

/// Acts, and does so again if that had to wait for the markers of a transaction.
async fn once_ended<T>(
    group: &Group,
    create: bool,
    step: impl Fn(&mut Transactional, &mut Context) -> Result<T>,
) -> Result<T> {
    let first = act(group, create, |state, cx| Ok((step(state, cx), state.finishing())))?;
    match first {
        (Err(error), finishing) if error == still_ending() => {
            await_markers(finishing).await;
            act(group, create, step)
        }
        (outcome, _) => outcome,
    }
}

async fn await_markers(mut finishing: Option<watch::Receiver<()>>) {
    _ = timeout(MARKER_WAIT, OptionFuture::from(finishing.as_mut().map(watch::Receiver::changed))).await;
}

fn act<T>(group: &Group, create: bool, act: impl FnOnce(&mut Transactional, &mut Context) -> Result<T>) -> Result<T> {
    in_own_words(group, group.with(create, act))?
}

/// The coordinator speaks of groups.
fn in_own_words<T>(group: &Group, outcome: Result<T>) -> Result<T> {
    outcome.map_err(|error| match error.kind() {
        ErrorKind::UnknownGroup => unknown_id(group.name()),
        ErrorKind::Conflict => ErrorKind::Overloaded.error("the cluster has too many transactional ids; reuse them"),
        _ => error,
    })
}
