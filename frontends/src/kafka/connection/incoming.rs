//! Cuts a connection's bytes into frames. Memory follows the bytes that have arrived, not the length that they claim.

use std::{future::pending, time::Duration};

use bytes::Bytes;
use rangelog_runtime::Watchdog;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};

use super::{Closed, Limits};

/// Kafka's default, so a batch that is merely too large gets an error and not a closed connection.
pub(super) const MAX_FRAME_BYTES: usize = 100 << 20;
/// A frame up to this size never waits for room, so heartbeats pass while producers are held back.
pub(super) const FREE_BYTES: usize = 16 << 10;
/// A full buffer grows this many times over. Pages that nothing has arrived in are not touched, and cost no memory.
const GROWTH: usize = 64;
const BUFFER_BYTES: usize = 8 << 10;

pub(super) const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a client may pause in the middle of a frame, and take over a whole one while others need its room.
pub(super) const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// A request that waits for long, as a fetch or a join may, is seldom larger than this.
pub(super) const PARKED_BYTES: usize = 1 << 20;
/// How long a larger request may go on while others need its room.
pub(super) const CROWDED_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Frame {
    pub bytes: Bytes,
    pub charge: Charge,
}

/// The node's room that a frame takes up.
#[derive(Default)]
pub(super) struct Charge {
    bytes: Option<OwnedSemaphorePermit>,
    overdraft: Option<OwnedSemaphorePermit>,
}

impl Charge {
    /// Holds the memory of a request of `size` bytes while it is handled. Returns only if others need that memory.
    pub async fn hold(mut self, size: usize, limits: &Limits) {
        if size <= PARKED_BYTES {
            self.overdraft = None;
            return pending().await;
        }
        sleep(CROWDED_PATIENCE).await;
        while limits.overdraft.available_permits() > 0 {
            sleep(CROWDED_PATIENCE).await;
        }
    }
}

pub(super) struct Incoming<R> {
    stream: BufReader<R>,
    idle: Watchdog,
    limits: Limits,
    /// The next frame, if its first bytes have been looked at.
    begun: Option<Begun>,
}

struct Begun {
    size: usize,
    bytes: Vec<u8>,
}

impl<R: AsyncRead + Unpin> Incoming<R> {
    pub fn new(stream: R, limits: &Limits) -> Self {
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        Self { stream, idle: Watchdog::default(), limits: limits.clone(), begun: None }
    }

    /// Waits for the next frame to begin. Unlike [`Incoming::next`], it loses nothing if it is dropped.
    pub async fn arrival(&mut self) -> Result<(), Closed> {
        let buffered = self.idle.within(IDLE_TIMEOUT, self.stream.fill_buf()).await;
        buffered.and_then(Result::ok).map(drop).ok_or(Closed::Quietly)
    }

    /// The size of the next frame, if it is a request with this key. Looking takes none of the node's room.
    pub async fn size_if(&mut self, key: i16) -> Result<Option<usize>, Closed> {
        let Begun { size, mut bytes } = self.begin().await?;
        if bytes.is_empty() && size >= size_of::<i16>() {
            let stopped = |_| Closed::Fault(format!("a request stopped at the start of its {size} bytes"));
            let found = timeout(STALL_TIMEOUT, self.stream.read_i16()).await.map_err(stopped)?;
            bytes.extend(found.map_err(|_| Closed::Quietly)?.to_be_bytes());
        }
        let is_match = bytes == key.to_be_bytes();
        self.begun = Some(Begun { size, bytes });
        Ok(is_match.then_some(size))
    }

    async fn begin(&mut self) -> Result<Begun, Closed> {
        if let Some(begun) = self.begun.take() {
            return Ok(begun);
        }
        let prefix = self.idle.within(IDLE_TIMEOUT, self.stream.read_u32()).await;
        let prefix = prefix.and_then(Result::ok).ok_or(Closed::Quietly)?;
        let size = frame_size(prefix, MAX_FRAME_BYTES).map_err(Closed::Fault)?;
        let is_under_way = size <= GROWTH * self.stream.buffer().len();
        Ok(Begun { size, bytes: Vec::with_capacity(if is_under_way { size } else { size.min(FREE_BYTES) }) })
    }

    pub async fn next(&mut self) -> Result<Frame, Closed> {
        let Begun { size, mut bytes } = self.begin().await?;
        let mut charge = Charge::default();
        // Waiting for room is not the client's fault, and does not count.
        let mut waited = Duration::ZERO;
        while bytes.len() < size {
            if waited > STALL_TIMEOUT && bytes.len() > FREE_BYTES && self.limits.overdraft.available_permits() == 0 {
                return Err(Closed::Fault(format!("a request took {waited:?} for {} of {size} bytes", bytes.len())));
            }
            if bytes.len() == bytes.capacity() {
                // Just past a power of two is a common size, and not worth one more copy.
                let capacity = if size <= 2 * GROWTH * bytes.len() { size } else { GROWTH * bytes.len() };
                bytes.reserve_exact(capacity - bytes.len());
            }
            let mut rest = (&mut self.stream).take((size - bytes.len()) as u64);
            let asked = Instant::now();
            let read = timeout(STALL_TIMEOUT, rest.read_buf(&mut bytes)).await;
            waited += asked.elapsed();
            match read {
                Ok(Ok(0) | Err(_)) => return Err(Closed::Quietly),
                Ok(Ok(arrived)) if bytes.len() > FREE_BYTES => self.charge(&mut charge, arrived).await,
                Ok(Ok(_)) => {}
                Err(_) => return Err(Closed::Fault(format!("a request stopped at {} of {size} bytes", bytes.len()))),
            }
        }
        Ok(Frame { bytes: bytes.into(), charge })
    }

    /// Returns when the client has closed its end, with no request left to read.
    pub async fn closed(&mut self) {
        if self.stream.fill_buf().await.is_ok_and(|bytes| !bytes.is_empty()) {
            pending().await
        }
    }

    async fn charge(&mut self, charge: &mut Charge, bytes: usize) {
        if charge.overdraft.is_some() {
            return;
        }
        tokio::select! {
            biased;
            Ok(more) = self.limits.requests.clone().acquire_many_owned(bytes as u32) => match &mut charge.bytes {
                Some(held) => held.merge(more),
                None => charge.bytes = Some(more),
            },
            overdraft = self.limits.overdraft.clone().acquire_owned() => charge.overdraft = overdraft.ok(),
        }
    }
}

pub(super) fn frame_size(prefix: u32, limit: usize) -> Result<usize, String> {
    match &prefix.to_be_bytes() {
        _ if prefix as usize <= limit => Ok(prefix as usize),
        [0x16, 0x03, ..] => {
            Err("the client speaks TLS, and this node has no --tls-cert; change one of them".to_owned())
        }
        b"GET " | b"HEAD" | b"POST" | b"PUT " | b"PRI " => {
            Err("the client speaks HTTP or gRPC; point it at the node's other ports".to_owned())
        }
        _ => Err(format!("a request of {prefix} bytes is over the limit of {limit}")),
    }
}
