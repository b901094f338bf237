//! Groups of Kafka clients, which assign ranges among themselves. They have the same positions as native groups.
//!
//! `rebalancer` is the protocol. `calls` is a frontend's side of it, and `membership`, `positions` and `describe` are
//! the coordinator's. Every answer waits until the state that it came from is durable.

mod calls;
mod consumer;
mod describe;
mod membership;
mod positions;
mod rebalancer;

use std::{collections::BTreeSet, time::Duration};

use rangelog_cluster::Metadata;
use rangelog_peer::messages::ClassicVerdict as Verdict;
use rangelog_protocol::{ErrorKind, Result, TopicId, elastic::Kin};
use tokio::time::Instant;

use self::rebalancer::Rebalancer;
use crate::{
    Delivery, GroupKind, MemberInfo,
    coordinator::{Context, Group, Kind},
    table::Table,
};

/// How long the coordinator keeps a join or a sync that is undecided. The frontend then asks again, if its client is
/// still connected.
const PARKING: Duration = Duration::from_secs(3);

pub(crate) fn serve(delivery: &Delivery) {
    delivery.handle(membership::join);
    delivery.handle(membership::sync);
    delivery.handle(membership::heartbeat);
    delivery.handle(membership::leave);
    delivery.handle(positions::commit);
    delivery.handle(positions::remove);
    delivery.handle(positions::read);
    delivery.handle(describe::one);
    delivery.handle(describe::list);
}

pub(crate) struct Classic {
    rebalancer: Rebalancer,
}

impl Classic {
    pub(crate) fn restore(cx: &mut Context) -> Result<Self> {
        let mut group = Self { rebalancer: Rebalancer::restore(cx, cx.now)? };
        group.settle(cx);
        Ok(group)
    }

    pub(crate) fn read(table: &Table) -> Result<Self> {
        Ok(Self { rebalancer: Rebalancer::restore(table, Instant::now())? })
    }

    /// Called after anything that may have changed the members: does what is due, stores it, and sets the timer.
    fn settle(&mut self, cx: &mut Context) {
        self.rebalancer.advance(cx.now);
        self.rebalancer.store(cx);
        if let Some(cause) = self.rebalancer.cause.take() {
            tracing::info!(group = ?cx.name(), "rebalancing: {cause}");
        }
        self.rebalancer.next_deadline().inspect(|&at| cx.wake_at(at));
    }

    /// The topics that members read, unless that cannot be told.
    fn subscriptions(&self) -> Option<BTreeSet<&str>> {
        let mut topics = BTreeSet::new();
        for protocol in self.rebalancer.profiles().flat_map(|(_, profile)| &profile.protocols) {
            topics.extend(consumer::subscription(&protocol.metadata)?);
        }
        Some(topics)
    }

    fn has_consumers(&self) -> bool {
        self.rebalancer.protocol_type() == consumer::PROTOCOL_TYPE
    }
}

impl Kind for Classic {
    fn number() -> u8 {
        GroupKind::Classic as u8
    }

    fn is_busy(&self) -> bool {
        self.rebalancer.has_members()
    }

    fn is_at_rest(&self) -> bool {
        !self.rebalancer.has_members() && !self.rebalancer.expects_members()
    }

    fn members(&self, metadata: &Metadata) -> Vec<MemberInfo> {
        let members = self.rebalancer.profiles().map(|(id, profile)| {
            let ranges = if self.has_consumers() { ranges_of(&profile.assignment, metadata) } else { Vec::new() };
            MemberInfo { id: id.clone(), host: profile.host.clone(), ranges }
        });
        members.collect()
    }

    fn on_timer(&mut self, cx: &mut Context) {
        self.settle(cx);
    }

    fn on_topics_changed(&mut self, cx: &mut Context) {
        self.settle(cx);
    }
}

/// The ranges in an assignment that exist.
fn ranges_of(assignment: &[u8], metadata: &Metadata) -> Vec<(TopicId, u32)> {
    let topics = consumer::assignment(assignment).into_iter().flatten();
    let topics = topics.filter_map(|(name, numbers)| Some((metadata.topic(name)?, numbers)));
    let ranges = topics.flat_map(|(topic, numbers)| {
        let ranges = match &topic.lineage {
            None => Vec::from_iter(numbers.into_iter().filter(|&number| number < topic.ranges.made())),
            Some(lineage) => {
                let partitions = topic.settings.elasticity.partitions;
                let held = BTreeSet::from_iter(numbers);
                let is_read = |kin: &Kin| partitions.overlapping(kin.span).any(|partition| held.contains(&partition));
                lineage.active().filter(|(_, kin)| is_read(kin)).map(|(number, _)| number).collect()
            }
        };
        ranges.into_iter().map(|number| (topic.id, number))
    });
    ranges.collect()
}

/// Acts on the group for a client. Only one that claims no membership may `create` it, or take it over from native
/// consumers: a member's late request must not bring back what was deleted.
fn act<T>(
    group: &Group,
    create: bool,
    act: impl FnOnce(&mut Classic, &mut Context) -> Result<T, Verdict>,
) -> Result<Result<T, Verdict>> {
    let outcome = if create { group.with(create, act) } else { group.with_same(act) };
    outcome.or_else(|error| match error.kind() {
        ErrorKind::UnknownGroup => Ok(Err(Verdict::UnknownGroup)),
        ErrorKind::Conflict => {
            log_refusal(&error);
            Ok(Err(if group.inspect(|_, _| ()).is_ok() { Verdict::OtherKind } else { Verdict::Full }))
        }
        _ => Err(error),
    })
}

fn has_room(cx: &Context, bytes: usize) -> bool {
    cx.check_room(bytes).inspect_err(log_refusal).is_ok()
}

/// Kafka's responses have no place for the reason.
fn log_refusal(error: &rangelog_protocol::Error) {
    tracing::info!("refused a Kafka client: {error}");
}

fn verdict_of<T>(outcome: &Result<T, Verdict>) -> i32 {
    outcome.as_ref().err().copied().unwrap_or(Verdict::Accepted).into()
}
