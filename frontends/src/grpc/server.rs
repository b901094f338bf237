//! HTTP/2 for the gRPC services. Every connection and call is a task of the runtime, and so ends with the node.

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use hyper::{Request, Response, body::Incoming, header::AUTHORIZATION, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use rangelog_access::{Authenticator, Need, Principal};
use rangelog_broker::ReadMemory;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::{
    Accepted, Acceptor, ConnectionSlot, Runtime,
    network::{Certificate, Listener, Stream},
};
use subtle::ConstantTimeEq;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, service::Routes};

use super::{
    Frontend,
    answers::{Limit, Outbox, Outgoing},
    budget::{self, Budget},
    expiring,
    throttled::Throttle,
    unauthenticated::{Unauthenticated, UnauthenticatedCall},
};

/// Calls at once on one connection. A client queues further ones.
const MAX_STREAMS: u32 = 1024;

/// What a call, and a connection, may have sent that has not been looked at. The second is several times the first,
/// so that a call that is made to wait does not stop the others.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
const FRAME_BYTES: u32 = 256 << 10;

/// A client that has been silent this long is pinged, and has as long again to answer.
const PING_AFTER: Duration = Duration::from_secs(30);
/// How long a connection may wait before its first call, and between two calls. A client's library opens another.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a connection that is being closed has to end its calls.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
const UNAUTHENTICATED_CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

/// The services that need no login. Neither says anything of the cluster but whether this node is ready.
const PUBLIC_SERVICES: [&str; 2] = ["/grpc.health.", "/grpc.reflection."];

pub(super) fn start(frontend: Frontend, acceptor: &Acceptor, listener: Box<dyn Listener>, routes: Routes) {
    let requests = Budget::new(budget::REQUEST_BYTES);
    acceptor.serve_with_logins(listener, frontend.authenticator.needs_login(), move |accepted, slot| {
        let Accepted { stream, from, certificate, is_refused } = accepted;
        let anyone = frontend.authenticator.anonymous(from);
        let connection = Connection {
            activity: Arc::default(),
            routes: routes.clone(),
            requests: requests.clone(),
            read_answers: Budget::new(budget::RESPONSE_BYTES),
            outbox: Outbox::default(),
            throttle: Throttle::new(frontend.draining.child_token()),
            authenticator: frontend.authenticator.clone(),
            from,
            certificate,
            is_refused,
            slot,
            unauthenticated: anyone.is_none().then(Unauthenticated::default),
            anyone,
            login: Mutex::default(),
        };
        let memory = frontend.backend.reads.memory.clone();
        connection.serve(stream, frontend.backend.runtime.clone(), memory, frontend.draining.child_token())
    });
}

struct Connection {
    activity: Arc<Activity>,
    routes: Routes,
    requests: Budget,
    read_answers: Budget,
    outbox: Outbox,
    throttle: Throttle,
    authenticator: Authenticator,
    from: SocketAddr,
    certificate: Certificate,
    is_refused: bool,
    slot: ConnectionSlot,
    /// The connection's allowance until it has logged in, on a node that needs logins.
    unauthenticated: Option<Unauthenticated>,
    /// Whom every call is from, on an open node.
    anyone: Option<Principal>,
    /// Remembered because every call repeats its credentials, and checking a password takes milliseconds.
    login: Mutex<Option<LastLogin>>,
}

/// A connection's last successful login.
struct LastLogin {
    /// Its `authorization`, unless it was by certificate.
    header: Option<Vec<u8>>,
    who: Principal,
}

impl LastLogin {
    fn holds_for(&self, header: Option<&[u8]>) -> bool {
        let is_same = match (&self.header, header) {
            (Some(known), Some(header)) => known.ct_eq(header).into(),
            (known, header) => known.is_none() && header.is_none(),
        };
        is_same && self.who.may(Need::Login) && self.who.expires().is_none_or(|expires| Instant::now() < expires)
    }
}

impl Connection {
    async fn serve(self, stream: Stream, runtime: Runtime, memory: ReadMemory, draining: CancellationToken) {
        let stream = match &self.unauthenticated {
            Some(unauthenticated) => unauthenticated.meter(stream),
            None => stream,
        };
        let shared = Arc::new(self);
        let calls = Calls { runtime: runtime.clone(), activity: shared.activity.clone() };
        let connection = http2::Builder::new(calls)
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_AFTER)
            .serve_connection(TokioIo::new(stream), service_fn(|request| shared.clone().call(request)));
        let mut connection = pin!(connection);
        let ended = tokio::select! {
            biased;
            ended = connection.as_mut() => ended,
            () = shared.outbox.stalls_others(&memory) => {
                runtime.counter("rangelog_stalled_readers_total").increment(1);
                tracing::info!(client = %shared.from, "closed a gRPC connection whose unread answers kept others waiting");
                return;
            }
            patience = draining.run_until_cancelled(shared.is_due_to_close()) => {
                connection.as_mut().graceful_shutdown();
                timeout(patience.unwrap_or(CLOSE_TIMEOUT), connection).await.unwrap_or(Ok(()))
            }
        };
        _ = ended.inspect_err(|error| tracing::debug!(%error, "a gRPC connection failed"));
    }

    /// Waits until the connection is to be closed, and gives the time that it then has to end its calls.
    async fn is_due_to_close(&self) -> Duration {
        if let Some(unauthenticated) = &self.unauthenticated
            && !unauthenticated.logs_in().await
        {
            return UNAUTHENTICATED_CLOSE_TIMEOUT;
        }
        self.activity.ceased().await;
        CLOSE_TIMEOUT
    }

    /// A call before a login is counted before its task runs, so that no more of the connection is read meanwhile.
    fn call(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Outgoing>, Infallible>> {
        let is_public = PUBLIC_SERVICES.iter().any(|service| request.uri().path().starts_with(service));
        let early_call =
            self.unauthenticated.as_ref().and_then(|unauthenticated| unauthenticated.begin_call(!is_public));
        self.answer(request, is_public, early_call)
    }

    async fn answer(
        self: Arc<Self>,
        mut request: Request<Incoming>,
        is_public: bool,
        early_call: Option<UnauthenticatedCall>,
    ) -> Result<Response<Outgoing>, Infallible> {
        if !is_public {
            match self.principal(request.headers().get(AUTHORIZATION).map(AsRef::as_ref)).await {
                Ok(principal) => drop(request.extensions_mut().insert(principal)),
                Err(error) => return Ok(self.outbox.send(Status::from(error).into_http(), Limit::None)),
            }
            if let Some(early_call) = &early_call {
                early_call.on_login();
                self.slot.welcome();
            }
        }
        let limit = match early_call {
            Some(early_call) if is_public => Limit::Unauthenticated(early_call),
            // Only a read's answer may be refused: any other call has had its effect by then.
            _ if request.uri().path().starts_with("/rangelog.v1.Log/Read") => Limit::Reads(self.read_answers.clone()),
            _ => Limit::None,
        };
        let request = expiring::apply(self.throttle.apply(request));
        let response = budget::call(self.routes.clone(), request, self.requests.clone()).await?;
        Ok(self.outbox.send(response, limit))
    }

    async fn principal(&self, header: Option<&[u8]>) -> Result<Principal> {
        if self.is_refused {
            let why = "this node has as many connections as its connections.max allows; close some, or raise that";
            return Err(ErrorKind::Overloaded.error(why));
        }
        if let Some(anyone) = &self.anyone {
            return Ok(anyone.clone());
        }
        let mut login = self.login.lock().await;
        if let Some(last) = login.as_ref().filter(|last| last.holds_for(header)) {
            return Ok(last.who.clone());
        }
        let who = Box::pin(self.authenticator.log_in_by_header(self.from, header, &self.certificate)).await?;
        *login = Some(LastLogin { header: header.map(Vec::from), who: who.clone() });
        Ok(who)
    }
}

/// Runs one connection's calls.
#[derive(Clone)]
struct Calls {
    runtime: Runtime,
    activity: Arc<Activity>,
}

#[derive(Default)]
struct Activity {
    /// Each call that is in progress has a clone.
    in_progress: Arc<()>,
    /// A call has begun since the last look.
    is_fresh: AtomicBool,
}

impl Activity {
    /// Returns when a whole timeout has passed with no call begun, and none is in progress.
    async fn ceased(&self) {
        sleep(FIRST_CALL_TIMEOUT).await;
        let is_used = || self.is_fresh.swap(false, Relaxed) || Arc::strong_count(&self.in_progress) > 1;
        while is_used() {
            sleep(IDLE_TIMEOUT).await;
        }
    }
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Calls {
    fn execute(&self, call: F) {
        self.activity.is_fresh.store(true, Relaxed);
        let token = self.activity.in_progress.clone();
        self.runtime.spawn("gRPC call", futures::FutureExt::map(call, move |()| drop(token)));
    }
}

#[cfg(test)]
mod tests {
    use hyper::rt::Executor;
    use rangelog_protocol::NodeLabel;
    use rangelog_runtime::simulation::Machine;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_ends_soon_if_it_makes_no_call_and_never_during_one() {
        let calls = Calls { runtime: Machine::new(NodeLabel(1), 0).boot(), activity: Arc::default() };
        let began = Instant::now();
        calls.activity.ceased().await;
        assert_eq!(began.elapsed(), FIRST_CALL_TIMEOUT);

        calls.execute(sleep(5 * IDLE_TIMEOUT));
        calls.activity.ceased().await;
        assert_eq!(began.elapsed(), 2 * FIRST_CALL_TIMEOUT + 5 * IDLE_TIMEOUT);
    }
}
