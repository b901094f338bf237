//! TCP proxies in front of the nodes' peer ports, which can make peers slow or cut one off.
//!
//! A cut is silent, as that of a cable is: connections stay open and new ones are accepted, but nothing arrives.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use prost::Message;
use rangelog_peer::messages::Hello;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep_until},
};

/// A peer connection opens with eight bytes of magic, and the header of its `Hello`, which begins with the length.
const OPENING_BYTES: usize = 18;
const HELLO_LENGTH_AT: usize = 8;

const CHUNK_BYTES: usize = 64 << 10;
const MAX_CHUNKS_ON_THE_WAY: usize = 1024;

#[derive(Default)]
pub struct Proxies {
    /// Each node's identity, learnt from its callers' `Hello`, so that the connections it opens can be cut too.
    identities: Vec<Arc<OnceLock<u64>>>,
    conditions: Arc<Mutex<Conditions>>,
    tasks: JoinSet<()>,
}

#[derive(Clone, Copy, Default)]
struct Conditions {
    delay: Duration,
    cut_off: Option<u64>,
}

impl Proxies {
    /// Starts a proxy for the next node, and returns its address.
    pub(super) fn put_before(&mut self, node: String) -> Result<String> {
        let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let listener = TcpListener::from_std(listener)?;
        let identity = Arc::<OnceLock<u64>>::default();
        let conditions = self.conditions.clone();
        self.identities.push(identity.clone());
        self.tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((caller, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(connect(caller, node.clone(), identity.clone(), conditions.clone()));
            }
        });
        Ok(address.to_string())
    }

    /// Holds back every call between nodes for `delay`. Calls overlap on the way, as on a long wire.
    pub fn slow_down(&self, delay: Duration) {
        self.conditions.lock().delay = delay;
    }

    /// Drops all that the node sends to its peers or they send to it.
    pub fn cut_off(&self, id: u32) -> Result<()> {
        let identity = self.identities.get(id as usize - 1).and_then(|identity| identity.get());
        anyhow::ensure!(identity.is_some(), "node {id} cannot be cut off, since no peer has called it through a proxy");
        self.conditions.lock().cut_off = identity.copied();
        Ok(())
    }
}

async fn connect(
    mut caller: TcpStream,
    node: String,
    identity: Arc<OnceLock<u64>>,
    conditions: Arc<Mutex<Conditions>>,
) -> io::Result<()> {
    let mut opening = vec![0; OPENING_BYTES];
    caller.read_exact(&mut opening).await?;
    let length = u16::from_le_bytes([opening[HELLO_LENGTH_AT], opening[HELLO_LENGTH_AT + 1]]);
    opening.resize(OPENING_BYTES + usize::from(length), 0);
    caller.read_exact(&mut opening[OPENING_BYTES..]).await?;
    let hello = Hello::decode(&opening[OPENING_BYTES..])?;
    if let Some(callee) = hello.callee {
        _ = identity.set(callee);
    }

    let mut callee = TcpStream::connect(node).await?;
    caller.set_nodelay(true)?;
    callee.set_nodelay(true)?;
    let is_cut = || conditions.lock().cut_off.is_some_and(|node| node == hello.caller || identity.get() == Some(&node));
    let (from_caller, to_caller) = caller.split();
    let (from_callee, to_callee) = callee.split();
    let calls = carry(opening.as_slice().chain(from_caller), to_callee, || conditions.lock().delay, is_cut);
    let answers = carry(from_callee, to_caller, || Duration::ZERO, is_cut);
    tokio::try_join!(calls, answers).map(drop)
}

/// Copies one direction of a connection. Across a cut, not even its end gets through.
async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    delay: impl Fn() -> Duration,
    is_cut: impl Fn() -> bool,
) -> io::Result<()> {
    let (depart, mut on_the_way) = mpsc::channel::<(Instant, Bytes)>(MAX_CHUNKS_ON_THE_WAY);
    let reading = async {
        let depart = depart;
        let mut buffer = BytesMut::with_capacity(CHUNK_BYTES);
        while from.read_buf(&mut buffer).await.is_ok_and(|read| read > 0) {
            _ = depart.send((Instant::now() + delay(), buffer.split().freeze())).await;
            buffer.reserve(CHUNK_BYTES / 4);
        }
        Ok(())
    };
    let writing = async {
        while let Some((arrival, chunk)) = on_the_way.recv().await {
            if arrival > Instant::now() {
                sleep_until(arrival).await;
            }
            if !is_cut() {
                to.write_all(&chunk).await?;
            }
        }
        if is_cut() { Ok(()) } else { to.shutdown().await }
    };
    tokio::try_join!(reading, writing)?;
    if is_cut() { std::future::pending().await } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::duplex,
        time::{sleep, timeout},
    };

    use super::*;

    const DELAY: Duration = Duration::from_millis(5);

    #[tokio::test(start_paused = true)]
    async fn calls_are_each_delayed_once_and_do_not_queue_behind_one_another() {
        let (mut sender, from) = duplex(64);
        let (to, mut receiver) = duplex(64);
        tokio::spawn(carry(from, to, || DELAY, || false));
        let began = Instant::now();
        for call in [1, 2] {
            sender.write_u8(call).await.unwrap();
            sleep(Duration::from_millis(1)).await;
        }
        assert_eq!((receiver.read_u8().await.unwrap(), began.elapsed().as_millis()), (1, 5));
        assert_eq!((receiver.read_u8().await.unwrap(), began.elapsed().as_millis()), (2, 6));
    }

    #[tokio::test(start_paused = true)]
    async fn neither_bytes_nor_the_end_of_a_connection_cross_a_cut() {
        let (mut sender, from) = duplex(64);
        let (to, mut receiver) = duplex(64);
        tokio::spawn(carry(from, to, || Duration::ZERO, || true));
        sender.write_u8(1).await.unwrap();
        drop(sender);
        assert!(timeout(Duration::from_secs(60), receiver.read_u8()).await.is_err());
    }
}
