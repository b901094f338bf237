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
use rangelog_access::{Gate, Need, Principal};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::{
    Door, Runtime, Visitor,
    network::{Listener, Stream},
};
use subtle::ConstantTimeEq;
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};

use super::{
    Frontend,
    budget::{self, Budget},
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
/// How long a connection may wait before the first call that is let in, and between two calls. A client's
/// library opens another.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(30);
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long one that is being closed has to end its calls.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// What needs no login. Neither says anything of the cluster but whether this node is ready.
const PUBLIC_SERVICES: [&str; 2] = ["/grpc.health.", "/grpc.reflection."];

pub(super) fn start(frontend: &Frontend, door: &Door, listener: Box<dyn Listener>, routes: Routes) {
    let (runtime, gate, draining) =
        (frontend.broker.runtime().clone(), frontend.gate.clone(), frontend.draining.clone());
    let requests = Budget::new(budget::REQUEST_BYTES);
    door.serve(listener, move |Visitor { stream, from, is_refused }| {
        let connection = Connection {
            activity: Arc::default(),
            routes: routes.clone(),
            requests: requests.clone(),
            responses: Budget::new(budget::RESPONSE_BYTES),
            gate: gate.clone(),
            from,
            is_refused,
            anyone: gate.anonymous(from),
            login: Mutex::default(),
        };
        connection.serve(stream, runtime.clone(), draining.child_token())
    });
}

struct Connection {
    activity: Arc<Activity>,
    routes: Routes,
    requests: Budget,
    responses: Budget,
    gate: Gate,
    from: SocketAddr,
    is_refused: bool,
    /// Whom every call is from, on an open node.
    anyone: Option<Principal>,
    /// The last `authorization` that was right. Every call repeats it, and hashing it again would take milliseconds.
    login: Mutex<Option<(Vec<u8>, Principal)>>,
}

impl Connection {
    async fn serve(self, stream: Stream, runtime: Runtime, draining: CancellationToken) {
        let (activity, shared) = (self.activity.clone(), Arc::new(self));
        let connection = http2::Builder::new(Calls { runtime, activity: activity.clone() })
            .timer(TokioTimer::new())
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_AFTER)
            .serve_connection(TokioIo::new(stream), service_fn(move |request| shared.clone().call(request)));
        let mut connection = pin!(connection);
        let ended = tokio::select! {
            biased;
            ended = connection.as_mut() => ended,
            _ = draining.run_until_cancelled(activity.ceased()) => {
                connection.as_mut().graceful_shutdown();
                timeout(CLOSE_TIMEOUT, connection).await.unwrap_or(Ok(()))
            }
        };
        _ = ended.inspect_err(|error| tracing::debug!(%error, "a gRPC connection failed"));
    }

    async fn call(self: Arc<Self>, mut request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let is_public = PUBLIC_SERVICES.iter().any(|service| request.uri().path().starts_with(service));
        if !is_public {
            match self.principal(request.headers().get(AUTHORIZATION).map(AsRef::as_ref)).await {
                Ok(principal) => drop(request.extensions_mut().insert(principal)),
                Err(error) => return Ok(Status::from(error).into_http()),
            }
        }
        if !is_public || self.anyone.is_some() {
            self.activity.is_welcome.store(true, Relaxed);
        }
        budget::call(self.routes.clone(), request, self.requests.clone(), self.responses.clone()).await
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
        if let Some(((known, principal), header)) = login.as_ref().zip(header)
            && known.ct_eq(header).into()
            && principal.may(Need::Login)
        {
            return Ok(principal.clone());
        }
        let principal = Box::pin(self.gate.log_in_by_header(self.from, header)).await?;
        *login = header.map(|header| (header.to_vec(), principal.clone()));
        Ok(principal)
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
    /// A call has been let in. A stranger cannot keep a connection, whatever it asks.
    is_welcome: AtomicBool,
}

impl Activity {
    /// Returns when a whole timeout has passed with no call begun, and none is in progress.
    async fn ceased(&self) {
        sleep(FIRST_CALL_TIMEOUT).await;
        let is_used = || self.is_fresh.swap(false, Relaxed) || Arc::strong_count(&self.in_progress) > 1;
        while self.is_welcome.load(Relaxed) && is_used() {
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
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_ends_soon_if_it_is_a_strangers_and_otherwise_never_during_a_call() {
        let calls = Calls { runtime: Machine::new(NodeLabel(1), 0).boot(), activity: Arc::default() };
        let began = Instant::now();
        calls.execute(sleep(5 * IDLE_TIMEOUT + FIRST_CALL_TIMEOUT));
        calls.activity.ceased().await;
        assert_eq!(began.elapsed(), FIRST_CALL_TIMEOUT);

        calls.activity.is_welcome.store(true, Relaxed);
        calls.activity.ceased().await;
        assert_eq!(began.elapsed(), 2 * FIRST_CALL_TIMEOUT + 5 * IDLE_TIMEOUT);
    }
}
