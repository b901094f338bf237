//! Sends a connection's replies, as many at a time as are ready, and gives up on a client that does not take them.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    pin::pin,
    time::Duration,
};

use bytes::Buf;
use rangelog_protocol::topic::MAX_BATCH_BYTES;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    sync::mpsc::UnboundedReceiver,
    time::timeout,
};

use super::{Closed, Limits, Reply};

const PIECES_PER_WRITE: usize = 256;
/// How long a client may take no byte at all, and how long while other clients need the memory that it holds.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(120);
pub(super) const CROWDED_STALL_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Outgoing<W> {
    stream: W,
    limits: Limits,
    /// Each with its pieces reversed, so that the next to be sent is the last.
    queue: VecDeque<Reply>,
}

impl<W: AsyncWrite + Unpin> Outgoing<W> {
    pub fn new(stream: W, limits: &Limits) -> Self {
        Self { stream, limits: limits.clone(), queue: VecDeque::new() }
    }

    /// Sends every reply up to the first error, and then closes its half of the connection.
    pub async fn send(mut self, mut replies: UnboundedReceiver<Result<Reply, Closed>>) -> Result<(), Closed> {
        let mut ready = Vec::new();
        while replies.recv_many(&mut ready, PIECES_PER_WRITE).await > 0 {
            let queued = ready.drain(..).try_for_each(|reply| reply.map(|reply| self.push(reply)));
            while !self.queue.is_empty() {
                let sent = self.write().await?;
                self.advance(sent);
            }
            // TLS keeps what the socket had no room for.
            unless_stalled(&self.limits, self.stream.flush()).await?;
            if queued.is_err() {
                _ = unless_stalled(&self.limits, self.stream.shutdown()).await;
                return queued;
            }
        }
        Ok(())
    }

    fn push(&mut self, mut reply: Reply) {
        reply.pieces.reverse();
        if !reply.pieces.is_empty() {
            self.queue.push_back(reply);
        }
    }

    async fn write(&mut self) -> Result<usize, Closed> {
        let pieces = self.queue.iter().flat_map(|reply| reply.pieces.iter().rev());
        let slices: Vec<_> = pieces.take(PIECES_PER_WRITE).map(|piece| IoSlice::new(piece)).collect();
        let writing = self.stream.write_vectored(&slices);
        Some(unless_stalled(&self.limits, writing).await?).filter(|&sent| sent > 0).ok_or(Closed::Quietly)
    }

    fn advance(&mut self, mut sent: usize) {
        while let Some(reply) = self.queue.front_mut() {
            while let Some(piece) = reply.pieces.pop_if(|piece| piece.len() <= sent) {
                sent -= piece.len();
            }
            if let Some(piece) = reply.pieces.last_mut() {
                return piece.advance(sent);
            }
            self.queue.pop_front();
        }
        assert_eq!(sent, 0, "more bytes were written than were queued");
    }
}

async fn unless_stalled<T>(limits: &Limits, io: impl Future<Output = io::Result<T>>) -> Result<T, Closed> {
    let mut io = pin!(io);
    let mut stalled = Duration::ZERO;
    loop {
        if let Ok(done) = timeout(CROWDED_STALL_TIMEOUT, &mut io).await {
            return done.map_err(|_| Closed::Quietly);
        }
        stalled += CROWDED_STALL_TIMEOUT;
        let is_crowded = limits.readers.is_short() || limits.replies.available_permits() < MAX_BATCH_BYTES;
        if stalled >= STALL_TIMEOUT || is_crowded {
            return Err(Closed::Fault(format!("the client has read nothing for {stalled:?}")));
        }
    }
}
