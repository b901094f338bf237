//! The answering end of peer connections.

use std::{io, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};
use rangelog_protocol::{ClusterId, ErrorKind, FormatLevel, Result, VERSION};
use rangelog_runtime::{Accepted, Flights, Runtime, Sabotage, network::Stream};
use tokio::{
    io::AsyncReadExt,
    sync::Notify,
    time::{Instant, timeout},
};

use super::{
    Peers, Seeker,
    wire::{self, MAX_BODY_LEN, Packet, PacketReader},
};
use crate::{
    NodeId,
    messages::{Hello, Welcome},
};

/// Past either limit a connection is not read until some of its calls have been answered.
const MAX_CALLS_IN_PROGRESS: usize = 16_384;
const MAX_BYTES_IN_PROGRESS: usize = 64 << 20;
const TLS_HANDSHAKE: &[u8] = &[0x16, 0x03];
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// Each node has one for each lane, so this is room for hundreds of nodes.
pub(super) const MAX_CONNECTIONS: u32 = 4096;

pub(super) async fn answer(peers: Peers, Accepted { stream, from, is_refused, .. }: Accepted) {
    if !is_refused && let Err(error) = serve(peers, stream).await {
        tracing::debug!(%from, %error, "a peer's connection ended");
    }
}

async fn serve(peers: Peers, mut stream: Stream) -> io::Result<()> {
    let hello = timeout(HELLO_TIMEOUT, read_hello(&peers, &mut stream)).await??;
    if let Some(cluster) = hello.cluster.filter(|_| hello.callee.is_some_and(|meant| meant != peers.me().0)) {
        *peers.0.sought.lock() =
            Some(Seeker { cluster: ClusterId(cluster), address: hello.address.clone(), at: Instant::now() });
    }
    let verdict = admit(&hello, peers.me(), peers.cluster()).and_then(|()| welcome(&hello, &peers.0.runtime));
    let verdict = verdict.and_then(|welcome| exchange_testimony(&peers, &hello, welcome));
    wire::write_all(&mut stream, [Packet::encode_answer(0, verdict.clone())].iter()).await?;
    verdict.map_err(io::Error::other)?;

    if hello.callee.is_none() {
        return answer_calls(&peers, &hello, stream).await;
    }
    // A caller has one connection per lane. A new one ends the old, which may never get a TCP reset.
    let key = (NodeId(hello.caller), hello.lane);
    let superseded = Arc::new(Notify::new());
    if let Some(earlier) = peers.0.callers.lock().insert(key, superseded.clone()) {
        earlier.notify_one();
    }
    let ended = tokio::select! {
        biased;
        () = superseded.notified() => Ok(()),
        ended = answer_calls(&peers, &hello, stream) => ended,
    };
    peers.0.callers.lock().retain(|_, current| !Arc::ptr_eq(current, &superseded));
    ended
}

async fn read_hello(peers: &Peers, stream: &mut Stream) -> io::Result<Hello> {
    let mut magic = [0; wire::MAGIC.len()];
    stream.read_exact(&mut magic).await?;
    if magic.starts_with(TLS_HANDSHAKE) && peers.0.tls_warning.is_due() {
        tracing::warn!(
            "a caller of the peer port speaks TLS; give --tls-peer-ca to this node too, with --tls-peer-optional on \
             every node until all have it"
        );
    }
    if magic != wire::MAGIC {
        return Err(io::Error::other("it does not speak the peer protocol"));
    }
    // The caller waits for the answer, so this reader has no bytes left when it is dropped.
    PacketReader::new(stream).next(4096).await?.decode_greeting().map_err(io::Error::other)
}

/// Decides whether to talk to a caller. A node never answers for another identity, such as its own before a wipe (R1).
fn admit(hello: &Hello, me: NodeId, cluster: Option<ClusterId>) -> Result<()> {
    let refuse = |why: String| Err(ErrorKind::Unavailable.error(why));
    if let (Some(theirs), Some(ours)) = (hello.cluster.map(ClusterId), cluster)
        && theirs != ours
    {
        return refuse(format!("it belongs to cluster {ours}, not {theirs}; check --peers and --data-dir"));
    }
    match hello.callee.map(NodeId) {
        Some(meant) if meant != me => refuse(format!("it is now member {me}, not {meant}")),
        _ => Ok(()),
    }
}

/// Two nodes talk only if each reads the level that the other may write at (U1).
fn welcome(hello: &Hello, runtime: &Runtime) -> Result<Welcome> {
    let level = runtime.format_level().max(FormatLevel(hello.format_level));
    let shared = runtime.max_format_level().min(FormatLevel(hello.max_format_level));
    if shared < level {
        let older = if shared == runtime.max_format_level() { "its" } else { "this node's" };
        return Err(ErrorKind::Unavailable.error(format!(
            "the cluster is at format level {level}, and {older} release reads up to {shared}; run a newer release"
        )));
    }
    let knows_version = shared >= FormatLevel::TWO || runtime.sabotaged(Sabotage::SendNewerField);
    let version = if knows_version { VERSION.to_owned() } else { String::new() };
    Ok(Welcome { shared_level: shared.0, version, testimony: None })
}

/// Hears what the caller remembers of this node, and adds to the welcome what this node remembers of the caller.
fn exchange_testimony(peers: &Peers, hello: &Hello, welcome: Welcome) -> Result<Welcome> {
    let witness = &peers.0.witness;
    hello.testimony.map_or(Ok(()), |testimony| witness.hear(testimony))?;
    // A caller that names no callee may be of any cluster.
    let testimony = hello.callee.and_then(|_| witness.testify(NodeId(hello.caller)));
    Ok(Welcome { testimony, ..welcome })
}

async fn answer_calls(peers: &Peers, hello: &Hello, stream: Stream) -> io::Result<()> {
    let caller = NodeId(hello.caller);
    let (reader, mut writer) = tokio::io::split(stream);
    let mut reader = PacketReader::new(reader);
    let mut in_progress = Flights::default();
    let mut bytes_in_progress = 0;
    loop {
        let has_room = in_progress.len() < MAX_CALLS_IN_PROGRESS && bytes_in_progress < MAX_BYTES_IN_PROGRESS;
        tokio::select! {
            biased;
            Some(first) = in_progress.next() => {
                let mut done: Vec<(bytes::Bytes, usize)> = vec![first];
                done.extend(std::iter::from_fn(|| in_progress.next().now_or_never().flatten()));
                bytes_in_progress -= done.iter().map(|(_, size)| size).sum::<usize>();
                wire::write_all(&mut writer, done.iter().map(|(answer, _)| answer)).await?;
            }
            call = reader.next(MAX_BODY_LEN), if has_room => {
                let call = call?;
                if FormatLevel(hello.max_format_level) < peers.0.runtime.format_level() {
                    return Err(io::Error::other("the cluster's format level has risen past the caller's"));
                }
                let size = call.body.len();
                bytes_in_progress += size;
                in_progress.push(peers.dispatch(caller, call).map(move |answer| (answer, size)));
            }
        }
    }
}
