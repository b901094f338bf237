//! Holds a node that stands for the last release to what that release can say and understand.
//!
//! Such a node runs today's code at a lower format level, so it would understand a newer message that the real release
//! does not. Every byte between it and its peers is therefore read again here, by the schema that the release was built
//! with. An unknown call, field or enum value panics, which fails the test (U1).

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes, BytesMut};
use futures::future::BoxFuture;
use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MessageDescriptor, ReflectMessage, Value};
use rangelog_protocol::FormatLevel;
use rangelog_runtime::network::{Listener, Network, Stream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::PEER_PORT;

/// The format level of the last release.
pub const OLD_LEVEL: FormatLevel = FormatLevel::ONE;

const MAGIC_LEN: usize = 8;
const HEADER_LEN: usize = 10;
const FAILURE: u16 = u16::MAX - 1;

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(&include_bytes!("../../releases/0.1.0/peers.binpb")[..]).expect("protoc wrote it")
});

/// The request and the reply of each method. Method 0 is the handshake.
static CALLS: LazyLock<BTreeMap<u16, [MessageDescriptor; 2]>> = LazyLock::new(|| {
    let call = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        [method, request, reply] => (method.parse().expect("a method is a number"), [request, reply].map(message)),
        _ => panic!("{line:?} is not a call"),
    };
    include_str!("../../releases/0.1.0/calls.txt").lines().chain(["0 Hello Welcome"]).map(call).collect()
});

fn message(name: &str) -> MessageDescriptor {
    SCHEMA.all_messages().find(|message| message.name() == name).expect("the release has the message")
}

/// Wraps the network of a node that stands for the last release, so that its peer connections are checked.
pub(super) struct Checked<T>(pub T);

impl Network for Checked<Arc<dyn Network>> {
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Stream>> {
        Box::pin(async move { Ok(Tap::on(self.0.connect(address).await?, Side::Caller)) })
    }

    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Listener>>> {
        Box::pin(async move {
            let listener = self.0.listen(address).await?;
            Ok(if address.ends_with(&format!(":{PEER_PORT}")) { Box::new(Checked(listener)) } else { listener })
        })
    }
}

impl Listener for Checked<Box<dyn Listener>> {
    fn accept(&self) -> BoxFuture<'_, io::Result<(Stream, SocketAddr)>> {
        Box::pin(async move { self.0.accept().await.map(|(stream, from)| (Tap::on(stream, Side::Callee), from)) })
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.0.local_address()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Caller,
    Callee,
}

/// One connection between nodes, as the old node's `side` of it.
struct Tap {
    stream: Stream,
    side: Side,
    has_greeted: bool,
    calls: BytesMut,
    answers: BytesMut,
    /// The method of each call that has not been answered, by its id.
    open: BTreeMap<u32, u16>,
}

impl Tap {
    fn on(stream: Stream, side: Side) -> Stream {
        Box::new(Self {
            stream,
            side,
            has_greeted: false,
            calls: Default::default(),
            answers: Default::default(),
            open: BTreeMap::new(),
        })
    }

    fn see(&mut self, bytes: &[u8], is_from_caller: bool) {
        if is_from_caller { &mut self.calls } else { &mut self.answers }.extend_from_slice(bytes);
        if !self.has_greeted && self.calls.len() >= MAGIC_LEN {
            self.calls.advance(MAGIC_LEN);
            self.has_greeted = true;
        }
        while let Some((id, method, body)) = next_packet(&mut self.calls) {
            let [request, _] = CALLS.get(&method).unwrap_or_else(|| panic!("the old release has no call {method}"));
            check_bytes(request.clone(), body);
            self.open.insert(id, method);
        }
        while let Some((id, outcome, body)) = next_packet(&mut self.answers) {
            let [_, reply] = &CALLS[&self.open.remove(&id).expect("an answer follows its call")];
            check_bytes(if outcome == FAILURE { message("Failure") } else { reply.clone() }, body);
        }
    }
}

fn next_packet(buffer: &mut BytesMut) -> Option<(u32, u16, Bytes)> {
    let length = HEADER_LEN + u32::from_le_bytes(*buffer.first_chunk()?) as usize;
    let mut packet = (buffer.len() >= length).then(|| buffer.split_to(length).freeze())?;
    packet.advance(size_of::<u32>());
    Some((packet.get_u32_le(), packet.get_u16_le(), packet))
}

fn check_bytes(descriptor: MessageDescriptor, bytes: Bytes) {
    check_message(&DynamicMessage::decode(descriptor, bytes).expect("the old release can decode it"));
}

fn check_message(found: &DynamicMessage) {
    // A higher `oldest_version` is sent only once the level has risen, and the old release then refuses the connection.
    if found.get_field_by_name("oldest_version").is_some_and(|level| level.as_u32() > Some(OLD_LEVEL.0)) {
        return;
    }
    if let Some(unknown) = found.unknown_fields().next() {
        panic!("the old release has no field {} in {}", unknown.number(), found.descriptor().name());
    }
    for (field, value) in found.fields() {
        for value in value.as_list().unwrap_or(std::slice::from_ref(value)) {
            match (value, field.kind()) {
                (Value::Message(inner), _) => check_message(inner),
                (Value::EnumNumber(number), Kind::Enum(kinds)) => {
                    assert!(kinds.get_value(*number).is_some(), "the old release has no {} {number}", kinds.name());
                }
                // Raft carries its commands without looking into them.
                (Value::Bytes(bytes), _) if field.full_name() == "rangelog.control.v1.Entry.commands" => {
                    check_bytes(message("Commands"), bytes.clone());
                }
                _ => {}
            }
        }
    }
}

impl AsyncRead for Tap {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        let is_from_caller = self.side == Side::Callee;
        self.see(&buffer.filled()[before..], is_from_caller);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tap {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        let is_from_caller = self.side == Side::Caller;
        self.see(&bytes[..written], is_from_caller);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
