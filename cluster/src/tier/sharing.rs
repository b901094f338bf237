//! Makes sure that a node can use its object store, and that it is the one with the cluster's objects.
//!
//! Equal settings prove nothing, since one path may be another directory on each machine, or after a mount has failed. A
//! segment that lost its local copies there would be left with one copy, on one disk. So the cluster's first object is a
//! **landmark**, and nothing is uploaded, released or deleted by a node that does not find it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use rangelog_peer::{
    NodeId, ObjectKind,
    messages::control::{SeesObjectReply, SeesObjectRequest, tier_command::Change},
};
use rangelog_protocol::{Error, ErrorKind, Result};
use rangelog_runtime::{
    Backoff, Runtime,
    objects::{ObjectError, ObjectStore, foreign_store, has_object},
};
use tokio::{sync::oneshot, time::timeout};

use super::Uploads;
use crate::{Member, context::Context, metadata::tier_command};

/// How long a node's start waits for the store, which may be down.
const START_PATIENCE: Duration = Duration::from_secs(3);
/// The same of an operator's request. A client gives up on an attempt after 2 s, and its next would wait anew.
const PATIENCE: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// Lists, stores, reads and deletes, as a node will have to. It fails if the store's settings are wrong. A store that is
/// merely down must not keep a node from starting (S3), so that is only logged.
pub async fn check_store(runtime: &Runtime, node: NodeId) -> Result<()> {
    let store = runtime.objects().clone();
    let late = ObjectError::Unavailable(format!("the object store {store} does not answer"));
    let (reply, checked) = oneshot::channel();
    // A task, since a write that was given up on might arrive after its object had been deleted.
    runtime.spawn("object store probe", async move {
        let name = format!("probes/{node}");
        let outcome = probe(&*store, &name).await;
        let mut is_gone = outcome.is_ok();
        _ = reply.send(outcome);
        let mut retry = RETRY;
        while !is_gone {
            retry.wait().await;
            is_gone = store.delete(&name, None).await.is_ok();
        }
    });
    match timeout(START_PATIENCE, checked).await.ok().and_then(Result::ok).unwrap_or(Err(late)) {
        Err(ObjectError::Refused(why)) => return Err(ErrorKind::InvalidArgument.error(why)),
        Err(error) => tracing::warn!(%error, "cannot check the object store; uploads and cold reads wait for it"),
        Ok(()) => {}
    }
    Ok(())
}

async fn probe(store: &dyn ObjectStore, name: &str) -> Result<(), ObjectError> {
    // Some servers make a bucket when it is first written to, which would hide a misspelt name.
    store.list("probes").await.map_err(|error| match error {
        ObjectError::Missing(_) => ObjectError::Refused(format!("there is no object store {store}; see tier.endpoint")),
        error => error,
    })?;
    store.put(name, Bytes::from_static(b"probe")).await?;
    store.get(name, None).await?;
    store.delete(name, None).await
}

/// Tells the operator if this node has been started with another store than the cluster's.
pub(crate) async fn report_foreign_store(context: Arc<Context>) {
    let mut retry = RETRY;
    loop {
        match async { check_own(&context, context.refresh().await?.landmark().as_deref()).await }.await {
            Err(error) if is_certain(&error) => return tracing::error!(%error, "tiered topics wait for their store"),
            Err(_) => retry.wait().await,
            Ok(()) => return,
        }
    }
}

/// `Ok` if this node has just found the landmark, which is stored first if there is none. It fails with `Conflict` if this
/// node, or another that is alive, is known to have another store.
pub(crate) async fn check_writer(context: &Arc<Context>) -> Result<()> {
    let landmark = landmark(context).await?;
    check_own(context, Some(&landmark)).await?;
    only_if_certain(Some(check_others(context, &landmark).await))
}

/// As [`check_writer`], and every live member is known to have the same store.
pub(crate) async fn check(context: &Arc<Context>) -> Result<()> {
    let landmark = landmark(context).await?;
    check_own(context, Some(&landmark)).await?;
    check_others(context, &landmark).await
}

/// `Ok` if this node's store has the landmark, or there is none.
pub(crate) async fn check_own(context: &Context, landmark: Option<&str>) -> Result<()> {
    let store = &**context.runtime.objects();
    match landmark {
        Some(landmark) if !has_object(store, landmark).await? => Err(ErrorKind::Conflict.error(foreign_store(store))),
        _ => Ok(()),
    }
}

/// Refuses a request that would let a topic be tiered, if the members are known to have different stores.
pub(crate) async fn refuse_unshared(context: &Arc<Context>) -> Result<()> {
    let (reply, checked) = oneshot::channel();
    let checker = context.clone();
    // A task, so that a landmark which is of no use is deleted even if this stops waiting.
    context.runtime.spawn("object store check", async move { _ = reply.send(check(&checker).await) });
    only_if_certain(timeout(PATIENCE, checked).await.ok().and_then(Result::ok))
}

/// Refuses to let a member leave if those that stay cannot read what is tiered. It may be in that member's directory.
pub(crate) async fn refuse_stranding(context: &Context, leaving: NodeId) -> Result<()> {
    let metadata = context.metadata();
    let Some(landmark) = metadata.landmark() else { return Ok(()) };
    let staying = metadata.members().filter(|member| member.alive && member.id != leaving);
    let answers = timeout(PATIENCE, join_all(staying.map(|member| ask(context, member, &landmark)))).await;
    only_if_certain(answers.ok().map(worst))
}

pub(crate) async fn answer(context: Arc<Context>, _: NodeId, request: SeesObjectRequest) -> Result<SeesObjectReply> {
    let store = &**context.runtime.objects();
    Ok(SeesObjectReply { sees: has_object(store, &request.name).await?, store: store.to_string() })
}

/// The landmark's name. If there is none, this node stores one, which counts if every live member finds it.
async fn landmark(context: &Arc<Context>) -> Result<String> {
    if let Some(landmark) = context.metadata().landmark() {
        return Ok(landmark);
    }
    if let Some(landmark) = context.refresh().await?.landmark() {
        return Ok(landmark);
    }
    let store = context.runtime.objects();
    let uploads = Uploads::begin(context, ObjectKind::Landmark, 1).await?;
    let (id, name) = &uploads.objects[0];
    store.put(name, Bytes::from_static(b"Rangelog knows its object store by this object.\n")).await?;
    if let Err(error) = check_others(context, name).await {
        // The leader deletes abandoned uploads, but its store may be another.
        _ = store.delete(name, None).await;
        return Err(error);
    }
    context.propose(vec![tier_command(Change::RecordLandmark(id.0))]).await?;
    context.metadata().landmark().ok_or_else(|| ErrorKind::Unavailable.error("the object store has no landmark yet"))
}

/// Each run of a member is asked once for each landmark.
async fn check_others(context: &Context, landmark: &str) -> Result<()> {
    let mut sharers = context.store_sharers.lock().await;
    let metadata = context.metadata();
    sharers.retain(|&node, (run, seen)| seen == landmark && metadata.member(node).is_some_and(|it| it.run == *run));
    let is_unknown = |it: &&Member| it.alive && it.id != context.me() && !sharers.contains_key(&it.id);
    let unknown = Vec::from_iter(metadata.members().filter(is_unknown));
    let answers = join_all(unknown.iter().map(|member| ask(context, member, landmark))).await;
    let sharing = unknown.iter().zip(&answers).filter(|(_, answer)| answer.is_ok());
    sharers.extend(sharing.map(|(member, _)| (member.id, (member.run, landmark.to_owned()))));
    worst(answers)
}

async fn ask(context: &Context, member: &Member, landmark: &str) -> Result<()> {
    let request = SeesObjectRequest { name: landmark.to_owned() };
    let SeesObjectReply { sees, store } = context.peers.call(member.id, &request, CALL_TIMEOUT).await?;
    let refusal = || ErrorKind::Conflict.error(format!("node {}: {}", member.label, foreign_store(&store)));
    sees.then_some(()).ok_or_else(refusal)
}

fn is_certain(error: &Error) -> bool {
    error.kind() == ErrorKind::Conflict
}

fn worst(answers: Vec<Result<()>>) -> Result<()> {
    answers.into_iter().filter_map(Result::err).max_by_key(is_certain).map_or(Ok(()), Err)
}

fn only_if_certain(outcome: Option<Result<()>>) -> Result<()> {
    outcome.and_then(Result::err).filter(is_certain).map_or(Ok(()), Err)
}
