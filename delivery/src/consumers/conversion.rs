//! Translates between the two protocols: for a whole group that changes over while it runs, and for each request of a
//! classic member in a group that has.

use rangelog_cluster::Metadata;
use rangelog_peer::messages::{
    ClassicJoinReply, ClassicJoinRequest, ClassicSyncReply, ClassicSyncRequest, ClassicVerdict as Verdict,
};
use rangelog_protocol::TopicId;
use tokio::time::Instant;

use super::{
    Sender, consumer,
    rebalancer::{self, MAX_PROTOCOLS, Rebalancer, refused_join},
    reconciler::{ClassicTerms, Convert, Profile, Reconciler, Subscription, World},
};
use crate::assignment::{Partition, Partitions, by_topic};

/// The group under a coordinator that assigns. There is none if its members are not consumers, or if their leader tells
/// them more than their partitions, as that of Kafka Streams does.
pub(super) fn upgraded(group: &Rebalancer, now: Instant, metadata: &Metadata) -> Option<Reconciler> {
    if group.has_members() && group.protocol_type() != consumer::PROTOCOL_TYPE {
        return None;
    }
    let converts = group.profiles().map(|(id, classic)| {
        let (profile, owned) = profile_of(classic, metadata)?;
        let assigned = match &classic.assignment[..] {
            [] => Partitions::new(),
            bytes if consumer::has_user_data(bytes) => return None,
            bytes => partitions_named(consumer::assignment(bytes)?, metadata),
        };
        Some(Convert { id: id.clone(), profile, assigned, owned })
    });
    Some(Reconciler::of_classic(now, group.generation(), converts.collect::<Option<_>>()?))
}

/// The group in the classic protocol, if it is ready for that.
pub(super) fn downgraded(group: &Reconciler, now: Instant, metadata: &Metadata) -> Option<Rebalancer> {
    let (generation, converts) = group.as_classic()?;
    let members = converts.into_iter().map(|Convert { id, profile, assigned, .. }| {
        let Profile { instance, client_id, host, rebalance_timeout_ms, classic, .. } = profile;
        let ClassicTerms { session_timeout_ms, protocols } = classic.unwrap_or_default();
        let assignment = encoded(assigned, metadata);
        let profile = rebalancer::Profile {
            instance,
            client_id,
            host,
            session_timeout_ms,
            rebalance_timeout_ms,
            protocols,
            assignment,
        };
        (id, profile)
    });
    Some(Rebalancer::of_consumers(now, generation, consumer::PROTOCOL_TYPE, members))
}

pub(super) fn join(
    group: &mut Reconciler,
    now: Instant,
    request: &ClassicJoinRequest,
    metadata: &Metadata,
    world: &mut impl World,
) -> Result<ClassicJoinReply, Verdict> {
    let is_consumer = request.protocol_type == consumer::PROTOCOL_TYPE && request.protocols.len() <= MAX_PROTOCOLS;
    let profile = profile_of(&rebalancer::Profile::of(request, None), metadata).filter(|_| is_consumer);
    let (profile, owns) = profile.ok_or(Verdict::WrongProtocol)?;
    match group.classic_join(now, request, profile, &owns, world) {
        Ok((member, generation)) => Ok(ClassicJoinReply {
            member: member.to_owned(),
            generation,
            protocol_type: request.protocol_type.clone(),
            protocol: request.protocols[0].name.clone(),
            ..Default::default()
        }),
        Err(Verdict::Invited) => Ok(refused_join(&request.fresh_id, Verdict::Invited)),
        Err(verdict) => Err(verdict),
    }
}

pub(super) fn sync(
    group: &mut Reconciler,
    now: Instant,
    request: &ClassicSyncRequest,
    metadata: &Metadata,
) -> Result<ClassicSyncReply, Verdict> {
    let ClassicSyncRequest { member, instance, generation, protocol_type, protocol, .. } = request;
    if protocol_type.as_ref().is_some_and(|it| it != consumer::PROTOCOL_TYPE) {
        return Err(Verdict::WrongProtocol);
    }
    let sender = Sender { member, instance: instance.as_deref(), generation: *generation };
    let (protocol, assigned) = group.classic_sync(now, sender, protocol.as_deref())?;
    let protocol_type = consumer::PROTOCOL_TYPE.to_owned();
    Ok(ClassicSyncReply { protocol_type, protocol, assignment: encoded(assigned, metadata), ..Default::default() })
}

/// A classic member's profile and what it says that it owns, unless its metadata is not a consumer's.
fn profile_of(classic: &rebalancer::Profile, metadata: &Metadata) -> Option<(Profile, Partitions)> {
    let said = &classic.protocols.first()?.metadata;
    let terms = ClassicTerms { session_timeout_ms: classic.session_timeout_ms, protocols: classic.protocols.clone() };
    let profile = Profile {
        instance: classic.instance.clone(),
        client_id: classic.client_id.clone(),
        host: classic.host.clone(),
        rebalance_timeout_ms: classic.rebalance_timeout_ms,
        subscription: Subscription::to(consumer::subscription(said)?),
        classic: Some(terms),
        ..Profile::default()
    };
    Some((profile, partitions_named(consumer::owned(said)?, metadata)))
}

/// Those of these partitions that exist.
pub(super) fn partitions_named(topics: Vec<(&str, Vec<u32>)>, metadata: &Metadata) -> Partitions {
    let topics = topics.into_iter().filter_map(|(name, numbers)| Some((metadata.topic(name)?, numbers)));
    let partitions = topics.flat_map(|(topic, numbers)| {
        numbers.into_iter().filter(|&number| number < topic.partition_count()).map(|number| (topic.id, number))
    });
    partitions.collect()
}

fn encoded(partitions: impl IntoIterator<Item = Partition>, metadata: &Metadata) -> bytes::Bytes {
    let named = by_topic(partitions).into_iter();
    let named = named.filter_map(|it| Some((&*metadata.topic_by_id(TopicId(it.topic))?.name, it.partitions)));
    let [_, assignment] = consumer::encode(&Vec::from_iter(named));
    assignment
}
