//! Byte streams between addresses.

use std::{io, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures::future::BoxFuture;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
};

/// Silence after which the kernel starts to check that the other end still exists.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// What a connection can do.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// An open connection.
pub type Stream = Box<dyn Io>;

/// What a client has shown in its handshake.
#[derive(Clone, Debug, Default)]
pub enum Certificate {
    /// Nothing, or it was not asked.
    #[default]
    None,
    /// One from the clients' authority, whose key it holds. This is its DER.
    Trusted(Bytes),
    /// One that proves nothing, for this reason.
    Untrusted(String),
}

/// Opens connections and listens for them. Addresses are `HOST:PORT`, and names are resolved on every call.
pub trait Network: Send + Sync {
    /// Connects to `address`.
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>>;

    /// Listens on `address`.
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>>;
}

/// A bound address.
pub trait Listener: Send + Sync {
    /// The next connection, and where it came from.
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>>;

    /// Makes an accepted connection ready for use. It is apart from `accept`, so that no client can hold up the next.
    fn handshake(&self, stream: Stream, _from: SocketAddr) -> BoxFuture<'static, io::Result<(Stream, Certificate)>> {
        Box::pin(std::future::ready(Ok((stream, Certificate::None))))
    }

    /// The address that was bound, with the port that the system chose if it was 0.
    fn local_address(&self) -> io::Result<SocketAddr>;
}

pub(crate) struct Tcp;

impl Network for Tcp {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move { tuned(TcpStream::connect(address).await?) })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move { Ok(Box::new(TcpListener::bind(address).await?) as _) })
    }
}

impl Listener for TcpListener {
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        Box::pin(async move {
            let (stream, from) = TcpListener::accept(self).await?;
            Ok((tuned(stream)?, from))
        })
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }
}

fn tuned(stream: TcpStream) -> io::Result<Stream> {
    // Writers batch for themselves, so Nagle's algorithm could only add delay.
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    Ok(Box::new(stream))
}
