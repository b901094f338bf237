//! Accepts connections up to a limit, and gives each a task. Those past the limit are refused, and never left waiting.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::timeout};
use tokio_util::sync::CancellationToken;

use crate::{
    Backoff, Runtime,
    network::{Certificate, Listener, Stream},
    strangers::{ConnectionSlot, Strangers},
    warning_limiter::WarningLimiter,
};

/// Connections past the limit that are being told so, and for how long. Yet more are simply closed.
const REFUSALS_AT_ONCE: usize = 64;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// A connection that has been accepted.
pub struct Accepted {
    /// Its bytes.
    pub stream: Stream,
    /// Where it comes from.
    pub from: SocketAddr,
    /// What it has shown in its handshake.
    pub certificate: Certificate,
    /// It is past the limit, and has only a moment in which to be told so.
    pub is_refused: bool,
}

/// The connections of one protocol, over any number of listeners. Clones share them.
#[derive(Clone)]
pub struct Acceptor {
    runtime: Runtime,
    protocol: &'static str,
    limit: u32,
    permits: Arc<Semaphore>,
    strangers: Strangers,
    closing: CancellationToken,
}

impl Acceptor {
    /// For at most `limit` connections. `protocol` names them in the log.
    pub fn new(runtime: &Runtime, protocol: &'static str, limit: u32) -> Self {
        Self {
            runtime: runtime.clone(),
            protocol,
            limit,
            permits: Arc::new(Semaphore::new(limit as usize)),
            strangers: Strangers::default(),
            closing: CancellationToken::new(),
        }
    }

    /// Cancelled by [`Acceptor::drain`].
    pub fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    /// Takes no more connections, and waits until those that were taken have ended.
    pub async fn drain(self) {
        self.closing.cancel();
        _ = self.permits.acquire_many(self.limit).await;
    }

    /// Runs `answer` for each connection to `listener`, until this is drained or the runtime stops.
    pub fn serve<F>(&self, listener: Box<dyn Listener>, answer: impl Fn(Accepted) -> F + Send + Sync + 'static)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        self.serve_with_logins(listener, false, move |accepted, _| answer(accepted));
    }

    /// As [`Acceptor::serve`]. With `needs_login`, a new connection may evict any that has yet to [log
    /// in](ConnectionSlot::welcome).
    pub fn serve_with_logins<F>(
        &self,
        listener: Box<dyn Listener>,
        needs_login: bool,
        answer: impl Fn(Accepted, ConnectionSlot) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let accepting = self.clone().accept(listener, needs_login, Arc::new(answer));
        let accepting = self.closing.clone().run_until_cancelled_owned(accepting);
        self.runtime.spawn("listener", async move { _ = accepting.await });
    }

    async fn accept<F>(
        self,
        listener: Box<dyn Listener>,
        needs_login: bool,
        answer: Arc<impl Fn(Accepted, ConnectionSlot) -> F + Send + Sync + 'static>,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        let Self { runtime, protocol, limit, permits, strangers, .. } = self;
        let refusals = Arc::new(Semaphore::new(REFUSALS_AT_ONCE));
        let warning = WarningLimiter::default();
        // Lets a shortage of file descriptors pass, where retrying at once would spin.
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
        loop {
            let (stream, from) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a {protocol} connection");
                    backoff.wait().await;
                    continue;
                }
            };
            backoff.reset();
            let free = if strangers.is_full() { None } else { permits.clone().try_acquire_owned().ok() };
            if free.is_none() {
                runtime.counter("rangelog_refused_connections_total").increment(1);
            }
            let permit = free.or_else(|| strangers.evict(|| runtime.random()));
            let is_refused = permit.is_none();
            if is_refused && warning.is_due() {
                tracing::warn!(%from, "refusing {protocol} connections, of which there are {limit} already");
            }
            let Some(permit) = permit.or_else(|| refusals.clone().try_acquire_owned().ok()) else { continue };
            let slot = strangers.admit(permit, needs_login && !is_refused);
            let handshake = listener.handshake(stream, from);
            let answer = answer.clone();
            let visit = Box::pin(slot.clone().hold_during(async move {
                if let Ok((stream, certificate)) = handshake.await {
                    answer(Accepted { stream, from, certificate, is_refused }, slot).await;
                }
            }));
            if is_refused {
                runtime.spawn(protocol, async move { _ = timeout(REFUSAL_TIMEOUT, visit).await });
            } else {
                runtime.spawn(protocol, visit);
            }
        }
    }
}
