//! The addresses of a cluster, and the one loop that fails over among them.

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_protocol::{Error, ErrorKind, Result, address::is_loopback, api, units::format_duration};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{Instant, sleep, timeout},
};
use tonic::{Response, Status};

use crate::{
    connection::{self, Connection, Connector},
    credentials::Credentials,
    tls::{Identity, is_tls_mismatch, over_tls},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// As good as for ever, and safe to add to an instant.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(365 * 86_400);

/// How long a node may take before another is asked. It doubles once all have been, so that slow calls finish.
const FIRST_PATIENCE: Duration = Duration::from_secs(2);

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(320);

/// The pause before a retry, after this many `failures` in a row.
pub(crate) fn pause_after(failures: u32) -> Duration {
    FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(failures)).min(LONGEST_PAUSE)
}

/// A handle on a cluster. Clones share its connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    connections: Vec<Connection>,
    /// The connection that answered last, which the next call tries first.
    preferred: AtomicUsize,
    /// Whether any node has ever taken a call, which shows that this client's settings for TLS are right.
    has_got_through: AtomicBool,
    timeout: Duration,
    random: Mutex<StdRng>,
}

/// Sets up a [`Client`].
#[must_use]
pub struct ClientBuilder {
    addresses: Vec<String>,
    timeout: Duration,
    connector: Connector,
    authorities: Option<Vec<u8>>,
    identity: Option<Identity>,
    credentials: Credentials,
    is_network_trusted: bool,
    seed: Option<u64>,
}

impl ClientBuilder {
    /// How long to keep trying without progress. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: timeout.min(LONGEST_TIMEOUT), ..self }
    }

    /// Uses TLS, and trusts the authorities whose certificates are in this PEM text. A node's certificate must name
    /// the host of its address.
    pub fn tls(self, authorities: impl Into<Vec<u8>>) -> Self {
        Self { authorities: Some(authorities.into()), ..self }
    }

    /// Logs in as this user. Beyond loopback, that needs [`ClientBuilder::tls`] or [`ClientBuilder::insecure`].
    pub fn credentials(self, user: &str, password: &str) -> Self {
        Self { credentials: Credentials::password(user, password), ..self }
    }

    /// Logs in with an OAuth access token, in place of a password. Calls fail once it has expired.
    pub fn token(self, token: impl Into<String>) -> Self {
        let token = token.into();
        self.token_source(move || token.clone())
    }

    /// As [`ClientBuilder::token`], for a client that outlives one token. `current` is asked at every call, so it
    /// should return at once with a token that something else keeps fresh. Streams reopen with it by themselves.
    pub fn token_source(self, current: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { credentials: Credentials::Token(Arc::new(current)), ..self }
    }

    /// Logs in with this certificate and its private key, both in PEM, unless there is a password or a token. It needs
    /// [`ClientBuilder::tls`].
    pub fn certificate(self, certificate: impl Into<Vec<u8>>, key: impl Into<Vec<u8>>) -> Self {
        Self { identity: Some(Identity { certificate: certificate.into(), key: key.into() }), ..self }
    }

    /// Lets the password or the token travel without TLS, on a network that is trusted.
    pub fn insecure(self, is_network_trusted: bool) -> Self {
        Self { is_network_trusted, ..self }
    }

    /// Opens connections with `connect` in place of TCP, for simulations.
    #[doc(hidden)]
    pub fn connector<F, S>(self, connect: impl Fn(String) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<S>> + Send + 'static,
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        let connector: Connector = Arc::new(move |address| {
            let connecting = connect(address);
            Box::pin(async move { Ok(Box::new(connecting.await?) as _) })
        });
        Self { connector, ..self }
    }

    /// Fixes every random choice, for simulations. Two clients with one seed draw the same producer ids.
    #[doc(hidden)]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Checks the addresses. Nothing is connected to until it is needed.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn build(self) -> Result<Client> {
        if self.addresses.is_empty() {
            return Err(ErrorKind::InvalidArgument.error("no address was given; name at least one node as HOST:PORT"));
        }
        let exposed = self.credentials.secret().filter(|_| self.authorities.is_none() && !self.is_network_trusted);
        if let Some((secret, address)) = exposed.zip(self.addresses.iter().find(|address| !is_loopback(address))) {
            return Err(ErrorKind::InvalidArgument.error(format!(
                "the {secret} would travel to {address} in the clear; use TLS (--tls-ca), or allow that (--insecure)"
            )));
        }
        let connector = match &self.authorities {
            Some(authorities) => over_tls(self.connector, authorities, self.identity.as_ref())?,
            None if self.identity.is_some() => {
                let why = "a client's certificate needs TLS; name an authority (--tls-ca)";
                return Err(ErrorKind::InvalidArgument.error(why));
            }
            None => self.connector,
        };
        let connect = |address: &String| Connection::new(address, connector.clone(), self.credentials.clone());
        Ok(Client(Arc::new(Inner {
            connections: self.addresses.iter().map(connect).collect::<Result<_>>()?,
            preferred: AtomicUsize::new(0),
            has_got_through: AtomicBool::new(false),
            timeout: self.timeout,
            random: Mutex::new(self.seed.map_or_else(rand::make_rng, StdRng::seed_from_u64)),
        })))
    }
}

/// How a call ended.
pub(crate) struct Called<T> {
    pub(crate) result: Result<T>,
    /// Whether a try that failed may have reached a node all the same.
    pub(crate) in_doubt: bool,
}

impl Client {
    /// A client of the nodes at these `HOST:PORT` addresses. One is enough; more let it outlive a node.
    pub fn new(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        Self::builder(addresses).build()
    }

    /// As [`Client::new`], with options.
    pub fn builder(addresses: impl IntoIterator<Item = impl AsRef<str>>) -> ClientBuilder {
        ClientBuilder {
            addresses: addresses.into_iter().map(|address| address.as_ref().trim().to_owned()).collect(),
            timeout: DEFAULT_TIMEOUT,
            connector: connection::tcp(),
            authorities: None,
            identity: None,
            credentials: Credentials::None,
            is_network_trusted: false,
            seed: None,
        }
    }

    pub(crate) fn connections(&self) -> &[Connection] {
        &self.0.connections
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.0.timeout
    }

    pub(crate) fn random(&self) -> u64 {
        self.0.random.lock().random()
    }

    /// Makes a call that changes nothing.
    pub(crate) async fn query<T, F>(&self, attempt: impl Fn(Connection) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.call(Duration::ZERO, attempt).await.result
    }

    /// Makes a call that changes something, and that does no harm if it is made twice.
    pub(crate) async fn change<T, F>(&self, attempt: impl Fn(Connection) -> F) -> Called<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        self.slow_change(Duration::ZERO, attempt).await
    }

    /// As [`Client::change`], for a call that may take `wait` when all is well.
    pub(crate) async fn slow_change<T, F>(&self, wait: Duration, attempt: impl Fn(Connection) -> F) -> Called<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        match self.call(wait, attempt).await {
            Called { result: Err(error), in_doubt: true } if error.kind().is_transient() => {
                let error =
                    ErrorKind::OutcomeUnknown.error(format!("the change may or may not have been made: {error}"));
                Called { result: Err(error), in_doubt: true }
            }
            called => called,
        }
    }

    /// Makes a call that a node may hold for `wait` on purpose.
    pub(crate) async fn call<T, F>(&self, wait: Duration, attempt: impl Fn(Connection) -> F) -> Called<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let Inner { connections, preferred, has_got_through, .. } = &*self.0;
        let deadline = Instant::now() + self.timeout();
        let mut patience = if connections.len() == 1 { self.timeout() } else { FIRST_PATIENCE };
        let mut failures: Vec<Option<Error>> = vec![None; connections.len()];
        let first = preferred.load(Relaxed);
        let mut in_doubt = false;
        let mut mismatch: Option<Error> = None;
        for tries in 0.. {
            let index = (first + tries) % connections.len();
            if tries > 0 && index == first {
                // A TLS mismatch is final only if no node has ever taken a call. Otherwise one node is misconfigured.
                if let Some(error) = mismatch.take().filter(|_| !has_got_through.load(Relaxed)) {
                    return Called { result: Err(ErrorKind::InvalidArgument.error(error.message())), in_doubt };
                }
                sleep(pause_after((tries / connections.len() - 1) as u32)).await;
                patience = (patience * 2).min(self.timeout());
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if tries > 0 && left.is_zero() {
                break;
            }
            let result = match timeout(wait + patience.min(left), attempt(connections[index].clone())).await {
                Ok(Err(status)) if is_tls_mismatch(&status) => {
                    let error = Error::from(status);
                    mismatch = Some(error.clone().context(&connections[index].address));
                    Err(error)
                }
                Ok(answer) => {
                    has_got_through.fetch_or(answer.as_ref().err().is_none_or(api::is_from_node), Relaxed);
                    answer.map(Response::into_inner).map_err(Error::from)
                }
                Err(_) => {
                    // A last try that the deadline cut short says less than the failure before it.
                    failures[index].get_or_insert_with(|| ErrorKind::OutcomeUnknown.error("no answer"));
                    in_doubt = true;
                    continue;
                }
            };
            match result {
                Err(error) if error.kind().is_transient() => {
                    tracing::debug!(address = &*connections[index].address, %error, "a call failed");
                    in_doubt |= error.kind() == ErrorKind::OutcomeUnknown;
                    failures[index] = Some(error);
                }
                result => {
                    preferred.store(index, Relaxed);
                    return Called { result, in_doubt };
                }
            }
        }
        let failures = connections.iter().zip(failures).filter_map(|(to, error)| Some(error?.context(&to.address)));
        Called { result: Err(gave_up(self.timeout(), failures)), in_doubt }
    }
}

/// The error for `timeout` without progress, with the latest failure of each node.
pub(crate) fn gave_up(timeout: Duration, failures: impl Iterator<Item = Error>) -> Error {
    let failures: Vec<_> = failures.map(|error| error.to_string()).collect();
    let causes = if failures.is_empty() { "no answer".to_owned() } else { failures.join("; ") };
    ErrorKind::Unavailable.error(format!(
        "gave up after {} without progress ({causes}); check the addresses, whether the nodes use TLS (--tls-ca), \
         and that a majority of them is up",
        format_duration(timeout)
    ))
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let addresses: Vec<_> = self.connections().iter().map(|connection| &connection.address).collect();
        f.debug_struct("Client").field("addresses", &addresses).finish_non_exhaustive()
    }
}
