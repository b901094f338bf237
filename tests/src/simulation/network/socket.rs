//! The handles through which a process uses the simulated network.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, ErrorKind, IoSlice},
    net::{Ipv4Addr, SocketAddr},
    pin::Pin,
    task::{Context, Poll, Waker},
};

use bytes::Buf;
use futures::future::BoxFuture;
use rangelog_runtime::network::{Listener, Network, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Backlog, Host, Segment, SimNetwork, Socket, SocketId, State, WINDOW, opposite};

pub(super) struct Interface {
    pub network: SimNetwork,
    pub host: Host,
}

struct Port {
    network: SimNetwork,
    address: (Host, u16),
    id: u64,
}

struct Connection {
    network: SimNetwork,
    id: SocketId,
}

fn parse(address: &str) -> io::Result<(Host, u16)> {
    let parts = address.strip_prefix("node").and_then(|rest| rest.split_once(':'));
    let parsed = parts.and_then(|(host, port)| host.parse().ok().zip(port.parse().ok()));
    parsed.ok_or_else(|| io::Error::new(ErrorKind::InvalidInput, format!("no simulated host has address {address}")))
}

fn socket_address(host: Host, port: u16) -> SocketAddr {
    (Ipv4Addr::from_bits(Ipv4Addr::LOCALHOST.to_bits() + host), port).into()
}

impl State {
    fn open_socket(&mut self, id: SocketId) -> io::Result<&mut Socket> {
        self.sockets.get_mut(&id).filter(|socket| !socket.closed).ok_or(ErrorKind::NotConnected.into())
    }
}

impl Network for Interface {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move {
            let (host, port) = parse(address)?;
            let connection = {
                let mut state = self.network.0.lock();
                let id = (state.fresh_id(), false);
                state.sockets.insert(id, Socket { host: self.host, ..Socket::default() });
                state.sockets.insert(opposite(id), Socket { host, closed: true, ..Socket::default() });
                state.send(id, Segment::Connect(port));
                Connection { network: self.network.clone(), id }
            };
            poll_fn(|context| {
                let mut state = self.network.0.lock();
                let socket = state.open_socket(connection.id)?;
                if socket.established {
                    return Poll::Ready(Ok(()));
                } else if socket.reset {
                    return Poll::Ready(Err(io::Error::from(ErrorKind::ConnectionRefused)));
                }
                socket.reader = Some(context.waker().clone());
                Poll::Pending
            })
            .await?;
            Ok(Box::new(connection) as Stream)
        })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            let address = parse(address)?;
            let mut state = self.network.0.lock();
            if address.0 != self.host {
                return Err(ErrorKind::AddrNotAvailable.into());
            } else if state.backlogs.contains_key(&address) {
                return Err(ErrorKind::AddrInUse.into());
            }
            let id = state.fresh_id();
            state.backlogs.insert(address, Backlog { id, waiting: VecDeque::new(), acceptor: None });
            Ok(Box::new(Port { network: self.network.clone(), address, id }) as _)
        })
    }
}

impl Listener for Port {
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        Box::pin(poll_fn(|context| {
            let mut state = self.network.0.lock();
            let backlog = state.backlogs.get_mut(&self.address).ok_or(ErrorKind::NotConnected)?;
            let Some(id) = backlog.waiting.pop_front() else {
                backlog.acceptor = Some(context.waker().clone());
                return Poll::Pending;
            };
            let from = socket_address(state.link(id).1, id.0 as u16);
            Poll::Ready(Ok((Box::new(Connection { network: self.network.clone(), id }) as Stream, from)))
        }))
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok(socket_address(self.address.0, self.address.1))
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        let mut state = self.network.0.lock();
        if state.backlogs.get(&self.address).is_some_and(|backlog| backlog.id == self.id) {
            let unaccepted = state.backlogs.remove(&self.address).into_iter().flat_map(|backlog| backlog.waiting);
            unaccepted.for_each(|id| state.close(id));
        }
    }
}

impl AsyncRead for Connection {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut state = self.network.0.lock();
        let socket = state.open_socket(self.id)?;
        if socket.inbound.is_empty() {
            if socket.finished {
                return Poll::Ready(Ok(()));
            } else if socket.reset {
                return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
            }
            socket.reader = Some(context.waker().clone());
            return Poll::Pending;
        }
        let mut read = 0;
        while let Some(bytes) = socket.inbound.front_mut().filter(|_| buffer.remaining() > 0) {
            let length = bytes.len().min(buffer.remaining());
            buffer.put_slice(&bytes[..length]);
            bytes.advance(length);
            read += length;
            socket.inbound.pop_front_if(|bytes| bytes.is_empty());
        }
        let sender = state.socket(opposite(self.id));
        sender.unread -= read;
        sender.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Connection {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.network.0.lock();
        let socket = state.open_socket(self.id)?;
        if socket.reset {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        } else if socket.unread >= WINDOW {
            socket.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        let mut bytes = Vec::new();
        let room = WINDOW - socket.unread;
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(room - bytes.len())]);
        }
        let written = bytes.len();
        if written > 0 {
            state.write(self.id, bytes.into());
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.network.0.lock();
        state.open_socket(self.id)?;
        state.send(self.id, Segment::Finish);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.network.0.lock().close(self.id);
    }
}
