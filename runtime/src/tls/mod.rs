//! TLS over any [`Listener`] or [`Network`], with files that are read again when they change.
//!
//! A connection keeps the certificates that it began with. Files that cannot be used never replace ones that can.

mod certificate;
mod client;
mod files;
mod plaintext;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

pub use client::TlsClient;
pub use files::{Files, Role, provider};
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rangelog_protocol::{Result, address::HostPort};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{CommonState, pki_types::ServerName},
};

use self::{
    files::{Configs, Contents},
    plaintext::{OPENING_LEN, Opening},
};
use crate::{
    Runtime,
    network::{Certificate, Listener, Network, Stream},
    warning_limiter::WarningLimiter,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Polling sees every way of replacing a file, the swap of a link that Kubernetes makes included.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// What becomes of a connection whose other end does not speak TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plaintext {
    /// It fails.
    Refused,
    /// It goes on in the clear. This protects nothing, and lets a cluster take up TLS node by node.
    Allowed,
}

/// One certificate with its key, and the authorities that are trusted. Clones share them.
#[derive(Clone)]
pub struct Tls(Arc<Inner>);

struct Inner {
    files: Files,
    plaintext: Plaintext,
    /// What the files held at the start.
    first: Contents,
    current: Mutex<Arc<Configs>>,
    warning: WarningLimiter,
}

impl Tls {
    /// Reads and checks the files.
    pub fn load(files: Files, plaintext: Plaintext) -> Result<Self> {
        let first = files.read()?;
        let current = Mutex::new(Arc::new(files.parse(&first)?));
        Ok(Self(Arc::new(Inner { files, plaintext, first, current, warning: WarningLimiter::default() })))
    }

    /// Takes up changes to the files, until the runtime stops.
    pub fn follow_files(&self, runtime: &Runtime) {
        let tls = self.0.clone();
        let disk = runtime.clone();
        runtime.spawn("certificates", async move {
            let mut seen = Ok(tls.first.clone());
            loop {
                sleep(RELOAD_INTERVAL).await;
                let files = tls.files.clone();
                let found = disk.blocking(move || files.read()).await;
                if found == seen {
                    continue;
                }
                match found.clone().and_then(|contents| tls.files.parse(&contents)) {
                    Ok(configs) => {
                        *tls.current.lock() = Arc::new(configs);
                        tracing::info!(certificate = ?tls.files.certificate, "reloaded the TLS files");
                    }
                    Err(error) => tracing::warn!(%error, "the TLS files have changed, but the old ones stay in use"),
                }
                seen = found;
            }
        });
    }

    /// Speaks TLS on `listener`, and offers `protocol` by ALPN.
    pub fn listener(&self, listener: Box<dyn Listener>, protocol: Option<&'static str>) -> Box<dyn Listener> {
        Box::new(Accepting { tls: self.clone(), listener, protocol })
    }

    /// Connects only to those whom the authority has certified for the address's host.
    pub fn network(&self, network: Arc<dyn Network>) -> Arc<dyn Network> {
        Arc::new(Connecting { tls: self.clone(), network })
    }

    async fn accept(
        self,
        stream: Stream,
        from: SocketAddr,
        protocol: Option<&'static str>,
    ) -> io::Result<(Stream, Certificate)> {
        // Larger reads pass this buffer by, so it costs no copy.
        let mut stream = BufReader::with_capacity(OPENING_LEN, stream);
        let opening = Opening::of(stream.fill_buf().await?);
        let stream: Stream = Box::new(stream);
        match opening {
            Opening::Other if self.0.plaintext == Plaintext::Allowed => return Ok((stream, Certificate::None)),
            Opening::Tls | Opening::Other => {
                return self.accept_tls(stream, protocol).await.inspect_err(|error| self.note_failure(&from, error));
            }
            Opening::Http1 => plaintext::refuse_http1(stream).await?,
            Opening::Http2 => plaintext::refuse_grpc(stream).await.map_err(io::Error::other)?,
        }
        let refusal = io::Error::new(io::ErrorKind::InvalidData, "the client speaks HTTP in the clear");
        self.note_failure(&from, &refusal);
        Err(refusal)
    }

    async fn accept_tls(&self, stream: Stream, protocol: Option<&'static str>) -> io::Result<(Stream, Certificate)> {
        let configs = self.0.current.lock().clone();
        let mut config = configs.server.clone();
        config.alpn_protocols = Vec::from_iter(protocol.map(Vec::from));
        let stream = TlsAcceptor::from(Arc::new(config)).accept(stream).await?;
        let (_, state) = stream.get_ref();
        let certificate = match self.0.files.role {
            Role::Clients => configs.authorities.judge_client(state.peer_certificates().unwrap_or_default()),
            Role::Peers => refuse_client(&configs, state).map(|()| Certificate::None)?,
        };
        Ok((Box::new(stream), certificate))
    }

    fn note_failure(&self, with: &dyn std::fmt::Display, error: &io::Error) {
        // A health check hangs up without sending anything, and is not worth a warning.
        if error.kind() == io::ErrorKind::InvalidData && self.0.warning.is_due() {
            let remedy = "both ends must use TLS, with certificates that name their hosts, from a trusted authority";
            tracing::warn!(%with, %error, "a TLS handshake failed; {remedy}");
        }
    }
}

/// Fails if the other end of a finished handshake between nodes has shown a certificate that is a client's.
fn refuse_client(configs: &Configs, state: &CommonState) -> io::Result<()> {
    if configs.authorities.is_of_client(state.peer_certificates().unwrap_or_default()) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the certificate is from the authority of the clients"));
    }
    Ok(())
}

struct Accepting {
    tls: Tls,
    listener: Box<dyn Listener>,
    protocol: Option<&'static str>,
}

impl Listener for Accepting {
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        self.listener.accept()
    }

    fn handshake(&self, stream: Stream, from: SocketAddr) -> BoxFuture<'static, io::Result<(Stream, Certificate)>> {
        let accepted = self.tls.clone().accept(stream, from, self.protocol);
        Box::pin(async move { timeout(HANDSHAKE_TIMEOUT, accepted).await? })
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.listener.local_address()
    }
}

struct Connecting {
    tls: Tls,
    network: Arc<dyn Network>,
}

impl Network for Connecting {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            let host = HostPort::parse(address).map_or(address, |address| address.host);
            let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
            let configs = self.tls.0.current.lock().clone();
            let stream = self.network.connect(address).await?;
            let handshake = TlsConnector::from(configs.client.clone()).connect(name, stream).await;
            match handshake.and_then(|stream| refuse_client(&configs, stream.get_ref().1).map(|()| stream)) {
                Ok(stream) => Ok(Box::new(stream) as _),
                // A node without TLS hangs up, and is tried in the clear. A bad certificate must fail now, not later.
                Err(error)
                    if error.kind() != io::ErrorKind::InvalidData && self.tls.0.plaintext == Plaintext::Allowed =>
                {
                    self.network.connect(address).await
                }
                Err(error) => {
                    self.tls.note_failure(&address, &error);
                    Err(error)
                }
            }
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move { Ok(self.tls.listener(self.network.listen(address).await?, None)) })
    }
}
