//! A transactional id on its coordinator: stores what the rules decide, and starts the timer and the task that follow.

use std::{sync::Weak, time::Duration};

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, ready},
};
use rangelog_cluster::Metadata;
use rangelog_peer::messages::{EnlistRequest, Transaction};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::Sabotage;
use tokio::{sync::watch, time::Instant};

use super::{
    finish::Markers,
    producer::{Phase, Producer, not_open, still_ending},
    stored, unknown_id,
};
use crate::{
    Delivery, Inner, MemberInfo,
    coordinator::{Context, Kind, Kinds},
    table::{POSITION_BYTES, Table},
};

/// Kafka's `transactional.id.expiration.ms`. An instance that has been idle for longer must begin again.
const ID_RETENTION: Duration = Duration::from_secs(7 * 86_400);

/// Succeeds once some rows are durable.
pub(super) type Stored = Shared<BoxFuture<'static, Result<()>>>;

pub(super) struct Transactional {
    delivery: Weak<Inner>,
    /// `None` until an instance has asked for the id.
    producer: Option<Producer>,
    /// Of all that the open transaction has enlisted.
    enlisted: Stored,
    /// When the open transaction times out.
    deadline: Option<Instant>,
    /// Present while markers are being written. Dropping it stops that, and wakes those who wait for it.
    finishing: Option<watch::Sender<()>>,
}

impl Transactional {
    fn read(delivery: &Weak<Inner>, table: &Table) -> Self {
        let enlisted = ready(Ok(())).boxed().shared();
        Self {
            delivery: delivery.clone(),
            producer: stored::producer(table),
            enlisted,
            deadline: None,
            finishing: None,
        }
    }

    pub fn create(&mut self, producer: impl FnOnce() -> Producer) {
        self.producer.get_or_insert_with(producer);
    }

    /// Applies a rule, which is given a fresh producer id, and does what follows from it.
    pub fn change<T>(&mut self, cx: &mut Context, rule: impl FnOnce(&mut Producer, i64) -> Result<T>) -> Result<T> {
        let producer = self.producer.as_mut().ok_or_else(|| unknown_id(cx.name()))?;
        let outcome = rule(producer, fresh_id(cx));
        stored::put_producer(cx, producer);
        self.follow_phase(cx);
        outcome
    }

    /// Closes once the transaction that is ending has ended, or this node is no longer its coordinator.
    pub fn finishing(&self) -> Option<watch::Receiver<()>> {
        self.finishing.as_ref().map(watch::Sender::subscribe)
    }

    /// The open transaction, which may be answered once the request's partitions and group are `Stored`.
    ///
    /// That needs no flush if they were enlisted before. A deposed coordinator may then name a transaction that has ended,
    /// but its marker has been or will be written wherever the batch goes, and refuses it there (T2).
    pub fn enlist(&mut self, cx: &mut Context, request: &EnlistRequest) -> Result<(Transaction, Stored)> {
        let producer = self.producer.as_ref().ok_or_else(|| unknown_id(cx.name()))?;
        producer.check(request.instance.unwrap_or_default().into())?;
        let keys = stored::keys(&request.partitions, request.group.as_deref());
        let added = Vec::from_iter(keys.filter(|key| cx.get(key).is_none()));
        match producer.phase {
            Phase::Open if added.is_empty() => {
                return Ok((stored::transaction(cx.name(), producer), self.enlisted.clone()));
            }
            Phase::Open if !request.may_add => {
                let why = "the partition or the group has not been added to the transaction";
                return Err(ErrorKind::InvalidTransactionState.error(why));
            }
            _ if !request.may_add => return Err(not_open()),
            Phase::Ending(..) => return Err(still_ending()),
            Phase::Empty | Phase::Open | Phase::Ended(_) => {}
        }
        let too_many =
            |_| ErrorKind::InvalidArgument.error("the transaction has too many partitions; use fewer in each");
        cx.check_room(added.len() * POSITION_BYTES).map_err(too_many)?;
        added.into_iter().for_each(|key| cx.put(&key, &[][..]));
        // After a loss that an operator has accepted, ranges may have seen higher numbers than the table has.
        let least = cx.epoch();
        let now_ms = cx.runtime.now_ms();
        let id = cx.name().to_owned();
        let transaction = self.change(cx, |producer, _| {
            if producer.phase != Phase::Open {
                producer.begin(least, now_ms);
            }
            Ok(stored::transaction(&id, producer))
        })?;
        self.enlisted = cx.group().sync().boxed().shared();
        Ok((transaction, self.enlisted.clone()))
    }

    /// Every marker of the ending transaction is committed.
    pub fn finish(&mut self, cx: &mut Context) -> Result<()> {
        stored::remove_enlisted(cx);
        self.change(cx, |producer, _| {
            producer.finish();
            Ok(())
        })
    }

    fn follow_phase(&mut self, cx: &mut Context) {
        let Some(producer) = &self.producer else { return };
        if producer.phase == Phase::Open {
            // Another node's clock may have dated it, so it is never given more than its whole timeout again.
            let age_ms = cx.runtime.now_ms().saturating_sub(producer.began_ms).try_into().unwrap_or(0);
            let left = producer.timeout.saturating_sub(Duration::from_millis(age_ms));
            cx.wake_at(*self.deadline.get_or_insert(cx.now + left));
        } else {
            self.deadline = None;
        }
        let Phase::Ending(decision, marker) = producer.phase else { return self.finishing = None };
        if self.finishing.is_none()
            && let Some(delivery) = self.delivery.upgrade().map(Delivery)
        {
            let markers = Markers {
                transaction: stored::transaction(cx.name(), producer),
                decision,
                instance: marker,
                partitions: stored::partitions(cx),
                groups: stored::groups(cx),
            };
            let is_over = self.finishing.insert(watch::Sender::default()).subscribe();
            cx.runtime.spawn("transaction markers", markers.finish(delivery, cx.group(), is_over));
        }
    }
}

/// An id is random, so it needs no agreement between nodes.
pub(super) fn fresh_id(cx: &Context) -> i64 {
    (cx.runtime.random() >> 1) as i64
}

impl Kind for Transactional {
    fn number() -> u8 {
        1
    }

    fn is_busy(&self) -> bool {
        self.producer.as_ref().is_some_and(|producer| matches!(producer.phase, Phase::Open | Phase::Ending(..)))
    }

    fn is_at_rest(&self) -> bool {
        !self.is_busy()
    }

    fn members(&self, _: &Metadata) -> Vec<MemberInfo> {
        Vec::new()
    }

    fn on_timer(&mut self, cx: &mut Context) {
        if cx.runtime.sabotaged(Sabotage::NeverTimeOut) {
            return;
        }
        if self.deadline.is_none_or(|deadline| deadline > cx.now) {
            return self.follow_phase(cx);
        }
        tracing::info!(id = ?cx.name(), "aborting a transaction that has timed out");
        cx.runtime.counter("rangelog_transaction_timeouts_total").increment(1);
        _ = self.change(cx, |producer, fresh_id| {
            producer.time_out(fresh_id);
            Ok(())
        });
    }
}

/// Presents transactional ids to their coordinator. The delivery owns that, so it is held weakly.
pub(crate) struct Registry(pub(crate) Weak<Inner>);

impl Kinds for Registry {
    fn check(&self, table: &Table) -> Result<()> {
        table.check(table.kind() == Some(Transactional::number())).and_then(|()| stored::check(table))
    }

    fn restore(&self, _: u8, cx: &mut Context) -> Result<Box<dyn Kind>> {
        let mut state = Transactional::read(&self.0, cx);
        if !cx.runtime.sabotaged(Sabotage::ForgetDecided) || state.producer.iter().all(|it| it.phase == Phase::Open) {
            state.follow_phase(cx);
        } else {
            state.finishing = Some(watch::Sender::default());
        }
        Ok(Box::new(state))
    }

    fn at_rest(&self, table: &Table) -> Option<Box<dyn Kind>> {
        let state = Transactional::read(&self.0, table);
        (table.kind().is_some() && state.is_at_rest()).then(|| Box::new(state) as _)
    }

    fn check_change(&self, _: &str, _: u8, _: bool, _: u8) -> Result<()> {
        unreachable!("there is only one kind")
    }

    fn fallback(&self) -> u8 {
        Transactional::number()
    }

    fn empty_retention(&self) -> Duration {
        ID_RETENTION
    }
}
