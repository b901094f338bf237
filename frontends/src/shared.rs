//! The steps that more than one frontend takes on a client's behalf.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use rangelog_access::{Need, Principal};
use rangelog_broker::{ReadPath, Topics};
use rangelog_cluster::{Cluster, NewTopic, Range, Topic, TopicChange};
use rangelog_delivery::{Delivery, Reset, ResetRange, ResetTo, check_group_name};
use rangelog_peer::messages::{TransactionDescription, TransactionPhase};
use rangelog_protocol::{
    ErrorKind, Offset, Result, TopicId,
    access::Permission::{Admin, Alter, AlterConfigs, Create, Delete, Describe, Read, Write},
    api::{self, TransactionState, reset_group_request::To},
};
use tokio::time::timeout;

use crate::{Backend, native::invalid};

/// A description is still wanted when a primary hangs, so it does not wait long to hear of a transaction.
const INQUIRY_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) async fn create_topic(cluster: &Cluster, who: &Principal, spec: NewTopic) -> Result<Arc<Topic>> {
    let name = spec.name.clone();
    let what = format!("create topic {:?} with settings {:?}", spec.name, spec.settings);
    who.change(Need::Topic(Create, &name), what, cluster.create_topic(spec)).await
}

/// The topic, which is created if it is missing and the node does so. That takes the same permission as any creation.
pub(crate) async fn topic_or_new(topics: &Topics, who: &Principal, name: &str) -> Result<Arc<Topic>> {
    match topics.get(name).await {
        Err(error) if error.kind() == ErrorKind::UnknownTopic && topics.auto_create => {
            let need = Need::Topic(Create, name);
            who.check(need).await.map_err(|refusal| refusal.context(format_args!("topic {name} does not exist")))?;
            who.change(need, format!("create topic {name:?} on its first use"), topics.get_or_create(name)).await
        }
        found => found,
    }
}

pub(crate) async fn alter_topic(
    cluster: &Cluster,
    who: &Principal,
    name: &str,
    change: TopicChange,
) -> Result<Arc<Topic>> {
    let counts = [("ranges", change.ranges), ("replicas", change.replicas)];
    let counts = String::from_iter(counts.into_iter().filter_map(|(key, count)| Some(format!(" {} {key},", count?))));
    let what = format!("alter topic {name:?}:{counts} settings {:?}", change.settings);
    let has_counts = change.ranges.is_some() || change.replicas.is_some();
    if has_counts && !change.settings.is_empty() {
        who.check(Need::Topic(AlterConfigs, name)).await?;
    }
    // No single operation on a topic lets a client of Kafka change how many replicas it has.
    if change.replicas.is_some() {
        who.check(Need::Topic(Admin, name)).await?;
    }
    let need = Need::Topic(if has_counts { Alter } else { AlterConfigs }, name);
    who.change(need, what, cluster.alter_topic(name, change)).await
}

pub(crate) async fn delete_topic(cluster: &Cluster, who: &Principal, name: &str) -> Result<()> {
    who.change(Need::TopicDeletion(name), format!("delete topic {name:?}"), cluster.delete_topic(name)).await
}

pub(crate) async fn trim(reads: &ReadPath, who: &Principal, topic: &Topic, range: u32, start: Offset) -> Result<()> {
    let what = format!("trim range {range} of topic {:?} to offset {start}", topic.name);
    who.change(Need::Topic(Delete, &topic.name), what, reads.advance_start(topic, range, start)).await
}

pub(crate) async fn alter_group(
    cluster: &Cluster,
    who: &Principal,
    name: &str,
    settings: &BTreeMap<String, String>,
    validate_only: bool,
) -> Result<()> {
    let verb = if validate_only { "rehearse altering" } else { "alter" };
    let altering = async { check_group_name(name).map(|()| cluster.alter_group(name, settings, validate_only))?.await };
    who.change(Need::Group(AlterConfigs, name), format!("{verb} group {name:?}: settings {settings:?}"), altering).await
}

pub(crate) async fn reset_group(delivery: &Delivery, who: &Principal, reset: Reset) -> Result<Vec<ResetRange>> {
    let Reset { group, topic, range, to, dry_run, .. } = reset.clone();
    who.check(Need::Topic(Read, &topic)).await?;
    let part = range.map(|range| format!("range {range} of ")).unwrap_or_default();
    let verb = if dry_run { "rehearse a reset of" } else { "reset" };
    let what = format!("{verb} group {group:?} in {part}topic {topic:?} to {to:?}");
    who.change(Need::GroupReset(&group), what, delivery.reset_group(reset)).await
}

/// A reset has no default, since a forgotten field would deliver a whole topic again.
pub(crate) fn reset_target(to: Option<To>) -> Result<ResetTo> {
    match to {
        Some(To::Edge(edge)) if edge == api::Edge::Start as i32 => Ok(ResetTo::Start),
        Some(To::Edge(edge)) if edge == api::Edge::End as i32 => Ok(ResetTo::End),
        Some(To::Timestamp(timestamp)) => Ok(ResetTo::Time(timestamp)),
        Some(To::Offset(offset)) => Ok(ResetTo::Offset(Offset(offset))),
        _ => Err(invalid("the reset does not say where to; give EDGE_START, EDGE_END, a timestamp or an offset")),
    }
}

pub(crate) async fn delete_group(delivery: &Delivery, who: &Principal, name: &str) -> Result<()> {
    who.change(Need::Group(Delete, name), format!("delete group {name:?}"), delivery.delete_group(name)).await
}

/// The transaction that holds back the readers of each of these ranges, by range number. A range that has none, or that
/// cannot say in time, is left out.
pub(crate) async fn oldest_transactions(
    reads: &ReadPath,
    who: &Principal,
    ranges: &[Arc<Range>],
    now_ms: i64,
) -> BTreeMap<u32, api::OpenTransaction> {
    let oldest = async |range: &Arc<Range>| {
        let open = timeout(INQUIRY_TIMEOUT, reads.oldest_open_transaction(range)).await.ok()?.ok()??.transaction;
        let id = who.may(Need::Transaction(Describe, &open.id)).then(|| open.id.to_string());
        Some((range.number, api::OpenTransaction { id, age_ms: age_ms(open.began_ms, now_ms) }))
    };
    join_all(Vec::from_iter(ranges.iter().map(oldest))).await.into_iter().flatten().collect()
}

/// The partitions that a transaction writes to, in each of the topics that `who` may see.
pub(crate) fn enlisted_topics(
    cluster: &Cluster,
    who: &Principal,
    of: &TransactionDescription,
) -> Vec<api::TransactionTopic> {
    let metadata = cluster.metadata();
    let topics = of.partitions.chunk_by(|one, next| one.topic == next.topic).filter_map(|partitions| {
        let topic = metadata.topic_by_id(TopicId(partitions[0].topic)).filter(|it| who.sees_topic(&it.name))?;
        let partitions = partitions.iter().map(|it| it.partition).collect();
        Some(api::TransactionTopic { topic: topic.name.clone(), partitions })
    });
    topics.collect()
}

/// Another node's clock has dated a transaction, so it may seem to have begun in the future.
pub(crate) fn age_ms(began_ms: i64, now_ms: i64) -> u64 {
    now_ms.saturating_sub(began_ms).try_into().unwrap_or(0)
}

pub(crate) fn transaction_summary(described: TransactionDescription, now_ms: i64) -> api::TransactionSummary {
    let (state, is_under_way) = match described.phase() {
        TransactionPhase::Empty => (TransactionState::Empty, false),
        TransactionPhase::Open => (TransactionState::Open, true),
        TransactionPhase::Committing => (TransactionState::Committing, true),
        TransactionPhase::Aborting => (TransactionState::Aborting, true),
        TransactionPhase::Committed => (TransactionState::Committed, false),
        TransactionPhase::Aborted => (TransactionState::Aborted, false),
    };
    let transaction = described.transaction.unwrap_or_default();
    let instance = described.instance.unwrap_or_default();
    api::TransactionSummary {
        id: transaction.id,
        state: state.into(),
        number: transaction.number,
        age_ms: is_under_way.then(|| age_ms(transaction.began_ms, now_ms)),
        timeout_ms: described.timeout_ms,
        producer_id: instance.producer,
        epoch: instance.epoch,
    }
}

/// Those that `who` may see, by id.
pub(crate) async fn list_transactions(backend: &Backend, who: &Principal) -> Result<Vec<api::TransactionSummary>> {
    let is_seen = |it: &TransactionDescription| {
        it.transaction.as_ref().is_some_and(|transaction| who.may(Need::Transaction(Describe, &transaction.id)))
    };
    let seen = backend.delivery.list_transactions(|_| true, is_seen).await?;
    let now_ms = backend.runtime.now_ms();
    let mut transactions = Vec::from_iter(seen.into_iter().map(|it| transaction_summary(it, now_ms)));
    transactions.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(transactions)
}

pub(crate) async fn abort_transaction(
    delivery: &Delivery,
    who: &Principal,
    id: &str,
    number: Option<u64>,
) -> Result<()> {
    who.change(
        Need::Transaction(Write, id),
        format!("abort the transaction of {id:?}"),
        delivery.abort_transaction(id, number),
    )
    .await
}
