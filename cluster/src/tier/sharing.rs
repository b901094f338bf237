//! Makes sure that a node can use its object store, and that all nodes have the same one.
//!
//! Equal settings prove nothing, since one path may be another directory on each machine. A segment that lost its local
//! copies there would be left with one copy, on one disk. So a node stores a probe, and the others must find it.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::join_all;
use rangelog_peer::{
    NodeId,
    messages::control::{SeesObjectReply, SeesObjectRequest},
};
use rangelog_protocol::{Error, ErrorKind, Result};
use rangelog_runtime::{Runtime, objects::ObjectError};
use tokio::{sync::oneshot, time::timeout};

use crate::{Member, context::Context};

/// How long an operator's request waits for the store, which may be down.
const PATIENCE: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Lists, stores, reads and deletes, as a node will have to. It fails if the store's settings are wrong. A store that is
/// merely down must not keep a node from starting (S3), so that is only logged.
pub async fn check_store(runtime: &Runtime, node: NodeId) -> Result<()> {
    let store = runtime.objects();
    let name = probe_name(node);
    let trial = async {
        // Some servers make a bucket when it is first written to, which would hide a misspelt name.
        store.list("probes").await?;
        store.put(&name, Bytes::from_static(b"probe")).await?;
        store.get(&name, None).await?;
        store.delete(&name, None).await
    };
    let late = || ObjectError::Unavailable(format!("the object store {store} does not answer"));
    match timeout(PATIENCE, trial).await.unwrap_or_else(|_| Err(late())) {
        Err(ObjectError::Refused(why)) => return Err(ErrorKind::InvalidArgument.error(why)),
        Err(error) => tracing::warn!(%error, "cannot check the object store; uploads and cold reads wait for it"),
        Ok(()) => {}
    }
    Ok(())
}

/// `Ok` once every live member is known to have this node's store. It fails with `Conflict` if one is known not to.
pub(crate) async fn check(context: &Context) -> Result<()> {
    let mut sharers = context.store_sharers.lock().await;
    let metadata = context.metadata();
    sharers.retain(|&(node, run)| metadata.member(node).is_some_and(|member| member.run == run));
    let is_unknown = |it: &&Member| it.alive && it.id != context.me() && !sharers.contains(&(it.id, it.run));
    let unknown = Vec::from_iter(metadata.members().filter(is_unknown));
    if unknown.is_empty() {
        return Ok(());
    }
    let store = context.runtime.objects();
    let request =
        SeesObjectRequest { name: probe_name(context.me()), contents: context.runtime.random().to_string().into() };
    let probed = async {
        store.put(&request.name, request.contents.clone()).await?;
        Result::<_>::Ok(join_all(unknown.iter().map(|member| ask(context, member, &request))).await)
    };
    let answers = probed.await;
    // The next probe has the same name, so one that stays behind is no leak.
    _ = store.delete(&request.name, None).await;
    let answers = answers?;
    sharers.extend(unknown.iter().zip(&answers).filter(|(_, it)| it.is_ok()).map(|(it, _)| (it.id, it.run)));
    worst(answers)
}

/// Refuses a request that would let a topic be tiered, if the members are known to have different stores.
pub(crate) async fn refuse_unshared(context: &Arc<Context>) -> Result<()> {
    let (reply, checked) = oneshot::channel();
    let checker = context.clone();
    // A task, so that the probe is deleted even if this stops waiting for it.
    context.runtime.spawn("object store check", async move { _ = reply.send(check(&checker).await) });
    only_if_certain(timeout(PATIENCE, checked).await.ok().and_then(Result::ok))
}

/// Refuses to let a member leave if those that stay cannot read what is tiered. It may be in that member's directory.
pub(crate) async fn refuse_stranding(context: &Context, leaving: NodeId) -> Result<()> {
    let metadata = context.metadata();
    let Some(name) = metadata.any_manifest() else { return Ok(()) };
    let request = SeesObjectRequest { name, contents: Bytes::new() };
    let staying = metadata.members().filter(|member| member.alive && member.id != leaving);
    let answers = timeout(PATIENCE, join_all(staying.map(|member| ask(context, member, &request)))).await;
    only_if_certain(answers.ok().map(worst))
}

pub(crate) async fn answer(context: Arc<Context>, _: NodeId, request: SeesObjectRequest) -> Result<SeesObjectReply> {
    let store = context.runtime.objects();
    let sees = match request.contents.is_empty() {
        true => store.size_of(&request.name).await.map(|_| true),
        false => store.get(&request.name, None).await.map(|found| found == request.contents),
    };
    match sees {
        Err(ObjectError::Missing(_)) => Ok(SeesObjectReply { sees: false, store: store.to_string() }),
        sees => Ok(SeesObjectReply { sees: sees?, store: store.to_string() }),
    }
}

async fn ask(context: &Context, member: &Member, request: &SeesObjectRequest) -> Result<()> {
    let SeesObjectReply { sees, store } = context.peers.call(member.id, request, CALL_TIMEOUT).await?;
    if sees {
        return Ok(());
    }
    Err(ErrorKind::Conflict.error(format!(
        "node {} does not find the cluster's objects in its object store, {store}; give every node a tier.url that \
         leads to the same bucket, or to the same shared directory",
        member.label
    )))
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

fn probe_name(node: NodeId) -> String {
    format!("probes/{node}")
}
