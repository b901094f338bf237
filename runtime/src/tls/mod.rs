//! TLS over any [`Listener`] or [`Network`], with files that are read again when they change.
//!
//! A connection keeps the certificates that it began with. Files that cannot be used never replace ones that can.

mod files;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

pub use files::Files;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use rangelog_protocol::Result;
use tokio::time::{sleep, timeout};
use tokio_rustls::{
    TlsAcceptor, TlsConnector,
    rustls::{ServerConfig, pki_types::ServerName},
};

use self::files::{Configs, Contents};
use crate::{
    Runtime,
    network::{Listener, Network, Stream},
    seldom::Seldom,
};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Polling sees every way of replacing a file, the swap of a link that Kubernetes makes included.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// One certificate with its key, and perhaps an authority. Clones share them.
#[derive(Clone)]
pub struct Tls(Arc<Inner>);

struct Inner {
    files: Files,
    /// What the files held at the start.
    first: Contents,
    current: Mutex<Configs>,
    warning: Seldom,
}

impl Tls {
    /// Reads and checks the files.
    pub fn load(files: Files) -> Result<Self> {
        let first = files.read()?;
        let current = Mutex::new(files.parse(&first)?);
        Ok(Self(Arc::new(Inner { files, first, current, warning: Seldom::default() })))
    }

    /// Takes up changes to the files, until the runtime stops.
    pub fn follow_files(&self, runtime: &Runtime) {
        let (tls, disk) = (self.0.clone(), runtime.clone());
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
                        *tls.current.lock() = configs;
                        tracing::info!(certificate = ?tls.files.certificate, "reloaded the TLS files");
                    }
                    Err(error) => tracing::warn!(%error, "the TLS files have changed, but the old ones stay in use"),
                }
                seen = found;
            }
        });
    }

    /// Speaks TLS on `listener`, and offers `protocol` by ALPN. With an authority, clients must have certificates too.
    pub fn listener(&self, listener: Box<dyn Listener>, protocol: Option<&'static str>) -> Box<dyn Listener> {
        Box::new(Accepting { tls: self.clone(), listener, protocol })
    }

    /// Connects only to those whom the authority has certified for the address's host.
    pub fn network(&self, network: Arc<dyn Network>) -> Arc<dyn Network> {
        Arc::new(Connecting { tls: self.clone(), network })
    }

    fn note_failure(&self, with: &dyn std::fmt::Display, error: &io::Error) {
        // Whatever checks that a port is open hangs up without a word.
        if error.kind() == io::ErrorKind::InvalidData && self.0.warning.is_due() {
            let remedy = "both ends must use TLS, with certificates that name their hosts, from a trusted authority";
            tracing::warn!(%with, %error, "a TLS handshake failed; {remedy}");
        }
    }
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

    fn handshake(&self, stream: Stream, from: SocketAddr) -> BoxFuture<'static, io::Result<Stream>> {
        let (tls, mut config) = (self.tls.clone(), ServerConfig::clone(&self.tls.0.current.lock().server));
        config.alpn_protocols = Vec::from_iter(self.protocol.map(Vec::from));
        Box::pin(async move {
            let shaken = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(Arc::new(config)).accept(stream)).await?;
            Ok(Box::new(shaken.inspect_err(|error| tls.note_failure(&from, error))?) as _)
        })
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
            let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
            let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
            let connector = TlsConnector::from(self.tls.0.current.lock().client.clone());
            let shaken = connector.connect(name, self.network.connect(address).await?).await;
            Ok(Box::new(shaken.inspect_err(|error| self.tls.note_failure(&address, error))?) as _)
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move { Ok(self.tls.listener(self.network.listen(address).await?, None)) })
    }
}
