//! Groups of Kafka's consumers. They have the same positions as native groups.
//!
//! A group follows one of two protocols. In the classic one, the `rebalancer`, the members assign among themselves. In
//! that of KIP-848, the `reconciler`, the coordinator assigns. A group goes over to the second when a member joins that
//! speaks it, and back once only classic members are left, by a `conversion` in which no member loses a partition.
//!
//! `calls` is a frontend's side, and `membership`, `positions` and `describe` are the coordinator's. Every answer waits
//! until the state that it came from is durable.

mod calls;
mod consumer;
mod conversion;
mod describe;
mod membership;
mod positions;
mod rebalancer;
mod reconciler;
mod subscriptions;

use std::{collections::BTreeSet, time::Duration};

use rangelog_cluster::Metadata;
use rangelog_peer::messages::{ClassicVerdict as Verdict, MemberDescription};
use rangelog_protocol::{ErrorKind, Result, TopicId};
use rangelog_runtime::Sabotage;
use tokio::time::Instant;

pub(crate) use self::{membership::refused_heartbeat, reconciler::is_stored_in as is_incremental};
use self::{
    rebalancer::Rebalancer,
    reconciler::{Reconciler, World},
    subscriptions::Subscriptions,
};
pub use self::{reconciler::Assignor, subscriptions::whole_match};
use crate::{
    Delivery, GroupKind, MemberInfo,
    assignment::{by_topic, ranges_of},
    coordinator::{Context, Group, Kind},
    table::Table,
};

/// How long the coordinator keeps a join or a sync that is undecided. The frontend then asks again, if its client is
/// still connected.
const PARKING: Duration = Duration::from_secs(3);
/// Of members and invitations together.
pub(crate) const MAX_MEMBERS: usize = 2048;
/// About what a member adds to the table beyond its id and profile, with room for the group's own row.
pub(crate) const MEMBER_BYTES: usize = 256;

pub(crate) fn serve(delivery: &Delivery) {
    delivery.handle(membership::join);
    delivery.handle(membership::sync);
    delivery.handle(membership::heartbeat);
    delivery.handle(membership::leave);
    delivery.handle(membership::consumer_heartbeat);
    delivery.handle(positions::commit);
    delivery.handle(positions::remove);
    delivery.handle(positions::read);
    delivery.handle(describe::one);
    delivery.handle(describe::members);
    delivery.handle(describe::list);
}

pub(crate) struct Consumers {
    protocol: Protocol,
    subscriptions: Subscriptions,
}

enum Protocol {
    Classic(Rebalancer),
    Incremental(Reconciler),
}

/// Who a request says that it is from.
#[derive(Clone, Copy)]
struct Sender<'a> {
    member: &'a str,
    instance: Option<&'a str>,
    /// Or the member's epoch, where the coordinator assigns.
    generation: i32,
}

impl Sender<'_> {
    /// Older clients do not say who they are when they send positions in a transaction.
    fn is_anonymous(&self) -> bool {
        self.generation < 0 && self.member.is_empty() && self.instance.is_none()
    }
}

impl Consumers {
    pub(crate) fn restore(cx: &mut Context) -> Result<Self> {
        let mut group = Self::read(cx, cx.now)?;
        if let Protocol::Incremental(reconciler) = &mut group.protocol
            && cx.runtime.sabotaged(Sabotage::ForgetRevocations)
        {
            reconciler.forget_revocations();
        }
        group.settle(cx);
        Ok(group)
    }

    pub(crate) fn read(table: &Table, now: Instant) -> Result<Self> {
        let protocol = match is_incremental(table) {
            true => Protocol::Incremental(Reconciler::restore(table, now)?),
            false => Protocol::Classic(Rebalancer::restore(table, now)?),
        };
        Ok(Self { protocol, subscriptions: Subscriptions::default() })
    }

    /// Called after anything that may have changed the members: does what is due, stores it, and sets the timer.
    fn settle(&mut self, cx: &mut Context) {
        let session_timeout = cx.metadata.group_settings(cx.name()).consumer.session_timeout;
        if let Protocol::Incremental(group) = &mut self.protocol {
            group.advance(cx.now, session_timeout, &mut self.subscriptions.world(cx));
            if !group.has_members() {
                self.subscriptions = Subscriptions::default();
            } else if let Some(classic) = conversion::downgraded(group, cx.now, cx.metadata) {
                self.change_over(cx, Protocol::Classic(classic));
            }
        }
        let (cause, deadline) = match &mut self.protocol {
            Protocol::Classic(group) => {
                group.advance(cx.now);
                group.store(cx);
                (group.cause.take(), group.next_deadline())
            }
            Protocol::Incremental(group) => {
                group.store(cx);
                (group.cause.take(), group.next_deadline(session_timeout))
            }
        };
        cause.inspect(|cause| tracing::info!(group = ?cx.name(), "rebalancing: {cause}"));
        deadline.inspect(|&at| cx.wake_at(at));
    }

    /// The new protocol's rows are written when the group next settles.
    fn change_over(&mut self, table: &mut Table, protocol: Protocol) {
        if let Protocol::Classic(group) = &mut self.protocol {
            group.dissolve();
        }
        table.remove_all(&[]);
        *self = Self { protocol, subscriptions: Subscriptions::default() };
    }

    /// The topics that members read, unless that cannot be told.
    fn topics_in_use(&mut self, cx: &Context) -> Option<BTreeSet<TopicId>> {
        let mut topics = BTreeSet::new();
        match &self.protocol {
            Protocol::Classic(group) => {
                for protocol in group.profiles().flat_map(|(_, profile)| &profile.protocols) {
                    let names = consumer::subscription(&protocol.metadata)?.into_iter();
                    topics.extend(names.filter_map(|name| Some(cx.metadata.topic(name)?.id)));
                }
            }
            Protocol::Incremental(group) => {
                let mut world = self.subscriptions.world(cx);
                group.subscriptions().for_each(|subscription| topics.extend(world.topics_of(subscription).keys()));
            }
        }
        Some(topics)
    }

    /// Kafka Connect, for one, uses the classic protocol to share out other things than partitions.
    fn has_consumers(&self) -> bool {
        !matches!(&self.protocol, Protocol::Classic(group) if group.protocol_type() != consumer::PROTOCOL_TYPE)
    }
}

impl Kind for Consumers {
    fn number() -> u8 {
        GroupKind::Classic.stored()
    }

    fn is_busy(&self) -> bool {
        match &self.protocol {
            Protocol::Classic(group) => group.has_members(),
            Protocol::Incremental(group) => group.has_members(),
        }
    }

    fn is_at_rest(&self) -> bool {
        !self.is_busy() && !matches!(&self.protocol, Protocol::Classic(group) if group.expects_members())
    }

    fn members(&self, metadata: &Metadata) -> Vec<MemberInfo> {
        match &self.protocol {
            Protocol::Classic(group) => Vec::from_iter(group.profiles().map(|(id, profile)| {
                let named = consumer::assignment(&profile.assignment).filter(|_| self.has_consumers());
                let held = by_topic(conversion::partitions_named(named.unwrap_or_default(), metadata));
                MemberInfo { id: id.clone(), host: profile.host.clone(), ranges: ranges_of(&held, metadata) }
            })),
            Protocol::Incremental(group) => {
                group.description().members.into_iter().map(|member| member_info(member, metadata)).collect()
            }
        }
    }

    fn on_timer(&mut self, cx: &mut Context) {
        self.settle(cx);
    }

    fn on_topics_changed(&mut self, cx: &mut Context) {
        self.settle(cx);
    }
}

pub(crate) fn member_info(member: MemberDescription, metadata: &Metadata) -> MemberInfo {
    MemberInfo { id: member.id, host: member.host, ranges: ranges_of(&member.assignment, metadata) }
}

/// Acts on the group for a client. Only one that claims no membership may `create` it, or take it over from native
/// consumers: a member's late request must not bring back what was deleted.
pub(crate) fn act<K: Kind, T>(
    group: &Group,
    create: bool,
    act: impl FnOnce(&mut K, &mut Context) -> Result<T, Verdict>,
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

pub(crate) fn has_room(cx: &Context, bytes: usize) -> bool {
    cx.check_room(bytes).inspect_err(log_refusal).is_ok()
}

/// Kafka's responses have no place for the reason.
fn log_refusal(error: &rangelog_protocol::Error) {
    tracing::info!("refused a Kafka client: {error}");
}

fn verdict_of<T>(outcome: &Result<T, Verdict>) -> i32 {
    outcome.as_ref().err().copied().unwrap_or(Verdict::Accepted).into()
}
