//! Tells a client that speaks HTTP or gRPC in the clear that the port needs TLS. An alert of TLS would mean nothing to it.

use std::io;

use bytes::Bytes;
use rangelog_protocol::api;
use tokio::io::{AsyncWriteExt, copy, sink};

use crate::network::Stream;

/// As much as [`Opening::of`] looks at.
pub(super) const OPENING_LEN: usize = 4;
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_METHODS: [&[u8]; 7] = [b"GET ", b"HEAD", b"POST", b"PUT ", b"DELE", b"OPTI", b"PATC"];
const HTTP2_PREFACE: &[u8] = b"PRI ";
/// Bounds the memory that an unknown client can make the node use.
const MAX_STREAMS: u32 = 16;
const MAX_HEADER_BYTES: u32 = 16 << 10;

/// What a connection's first bytes say that it speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    Tls,
    Http1,
    Http2,
    Other,
}

impl Opening {
    pub fn of(bytes: &[u8]) -> Self {
        match bytes {
            [TLS_HANDSHAKE, ..] => Self::Tls,
            HTTP2_PREFACE => Self::Http2,
            _ if HTTP_METHODS.contains(&bytes) => Self::Http1,
            _ => Self::Other,
        }
    }
}

pub(super) async fn refuse_http1(mut stream: Stream) -> io::Result<()> {
    let body = "this port speaks TLS, and the request was plain HTTP; use https://\n";
    let head = "HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\nConnection: close";
    stream.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the request unread would reset the connection, and the client might not get to see the answer.
    copy(&mut stream, &mut sink()).await.map(drop)
}

/// Fails the calls that the client has begun, and closes the connection in good order.
pub(super) async fn refuse_grpc(stream: Stream) -> Result<(), h2::Error> {
    let mut server = h2::server::Builder::new();
    server.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEADER_BYTES);
    let mut connection = server.handshake::<_, Bytes>(stream).await?;
    while let Some(call) = connection.accept().await {
        let (_, mut answer) = call?;
        answer.send_response(api::tls_required().into_http(), true)?;
        connection.graceful_shutdown();
    }
    Ok(())
}
