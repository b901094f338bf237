//! One connection to a broker: its handshake, and the framing of requests.

use std::{collections::BTreeMap, io, ops::RangeInclusive, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use rangelog_peer::messages::control::SourceSasl;
use rangelog_protocol::{Error, Result, address::HostPort};
use rangelog_runtime::{Runtime, network::Stream, tls::TlsClient};
use rangelog_wire::{Decode, Encode, Layout, Malformed, Reader, Writer, messages};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::Instant,
};

use super::{check, sasl};
use crate::conflict;

const CLIENT_ID: &str = "rangelog-mirror";
const MAX_RESPONSE_BYTES: usize = 128 << 20;
/// Brokers and balancers close a connection that has been idle, so one is not trusted after this long.
const MAX_IDLE: Duration = Duration::from_secs(60);

/// A request, with its number, the versions that are spoken here, and its response.
pub(super) trait Request: Encode + Sync {
    const NAME: &str;
    const KEY: i16;
    const VERSIONS: RangeInclusive<i16>;
    const FLEXIBLE_FROM: i16;
    type Response: Decode + Send;
}

/// `3 Metadata [7..=12] flexible 9: MetadataRequest => MetadataResponse;`
macro_rules! requests {
    ($($key:literal $name:ident [$versions:expr] flexible $flexible:literal: $request:ty => $response:ty;)*) => {$(
        impl $crate::source::connection::Request for $request {
            const NAME: &str = stringify!($name);
            const KEY: i16 = $key;
            const VERSIONS: std::ops::RangeInclusive<i16> = $versions;
            const FLEXIBLE_FROM: i16 = $flexible;
            type Response = $response;
        }
    )*};
}
pub(super) use requests;

messages! { Encode:
    struct Header { key: i16, version: i16, correlation: i32, client_id: String }
    struct VersionsRequest {}
}

messages! { Decode:
    struct VersionsResponse { error: i16, offered: Vec<Offered> }
    struct Offered { key: i16, oldest: i16, newest: i16 }
}

requests! {
    18 ApiVersions [0..=0] flexible 3: VersionsRequest => VersionsResponse;
}

/// What it takes to reach any of the source's brokers.
#[derive(Clone)]
pub(super) struct Dialer {
    pub runtime: Runtime,
    pub tls: Option<TlsClient>,
    pub sasl: Option<SourceSasl>,
}

/// After an error or a dropped call it is out of step, and must be dropped.
pub(super) struct Connection {
    stream: Stream,
    offered: BTreeMap<i16, RangeInclusive<i16>>,
    next_correlation: i32,
    last_used: Instant,
    /// When the broker ends the login.
    pub expires: Option<Instant>,
}

impl Connection {
    pub async fn open(dialer: &Dialer, address: &str) -> Result<Self> {
        let stream = dialer.runtime.network().connect(address).await;
        let mut stream = stream.map_err(|error| conflict(format!("cannot connect: {error}")))?;
        if let Some(tls) = &dialer.tls {
            let host = HostPort::parse(address).map_or(address, |address| address.host);
            let remedy = "check security.protocol and the truststore in --client-config";
            stream =
                tls.connect(host, stream).await.map_err(|error| conflict(format!("TLS failed: {error}; {remedy}")))?;
        }
        let offered = [(VersionsRequest::KEY, VersionsRequest::VERSIONS)].into();
        let mut connection = Self { stream, offered, next_correlation: 0, last_used: Instant::now(), expires: None };
        let remedy = "it must be an address for Kafka's protocol, and --client-config must say if it speaks TLS";
        let versions = connection.call(&VersionsRequest {}).await.map_err(|error| error.adding(remedy))?;
        check(versions.error)?;
        connection.offered = versions.offered.into_iter().map(|it| (it.key, it.oldest..=it.newest)).collect();
        if let Some(login) = &dialer.sasl {
            sasl::log_in(&dialer.runtime, &mut connection, login).await?;
        }
        Ok(connection)
    }

    pub fn is_fresh(&self) -> bool {
        self.last_used.elapsed() < MAX_IDLE && self.expires.is_none_or(|expires| Instant::now() < expires)
    }

    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response> {
        Ok(self.exchange(std::slice::from_ref(request)).await?.remove(0))
    }

    /// Sends all the requests, and then reads their responses.
    pub async fn exchange<R: Request>(&mut self, requests: &[R]) -> Result<Vec<R::Response>> {
        let layout = self.layout::<R>()?;
        let first = self.next_correlation;
        let mut frames = Vec::new();
        for request in requests {
            frames.extend(encode(request, layout, self.next_correlation));
            self.next_correlation = self.next_correlation.wrapping_add(1);
        }
        self.stream.write_all(&frames.concat()).await.map_err(broken)?;
        self.stream.flush().await.map_err(broken)?;
        let mut responses = Vec::with_capacity(requests.len());
        for index in 0..requests.len() {
            let response = decode(self.read_frame().await?, layout, first.wrapping_add(index as i32));
            responses.push(
                response
                    .map_err(|Malformed(why)| conflict(format!("its answer to {} is malformed: {why}", R::NAME)))?,
            );
        }
        self.last_used = Instant::now();
        Ok(responses)
    }

    fn layout<R: Request>(&self) -> Result<Layout> {
        let offered = self.offered.get(&R::KEY);
        let version = R::VERSIONS.rev().find(|version| offered.is_some_and(|offered| offered.contains(version)));
        let version =
            version.ok_or_else(|| conflict(format!("it has no version of {} that a mirror speaks", R::NAME)))?;
        Ok(Layout { version, flexible: version >= R::FLEXIBLE_FROM })
    }

    async fn read_frame(&mut self) -> Result<Bytes> {
        let size = self.stream.read_u32().await.map_err(broken)? as usize;
        if size > MAX_RESPONSE_BYTES {
            return Err(conflict("what it sends is not Kafka's protocol, or is over 128 MiB"));
        }
        let mut frame = BytesMut::with_capacity(size).limit(size);
        while frame.has_remaining_mut() {
            if self.stream.read_buf(&mut frame).await.map_err(broken)? == 0 {
                return Err(broken(io::ErrorKind::UnexpectedEof.into()));
            }
        }
        Ok(frame.into_inner().freeze())
    }
}

fn encode<R: Request>(request: &R, layout: Layout, correlation: i32) -> Vec<Bytes> {
    // The client's id has a length of two bytes in every version.
    let mut writer = Writer::new(Layout { flexible: false, ..layout });
    writer.write(&Header { key: R::KEY, version: layout.version, correlation, client_id: CLIENT_ID.to_owned() });
    writer.layout = layout;
    writer.no_tagged_fields();
    writer.write(request);
    writer.finish()
}

fn decode<T: Decode>(frame: Bytes, layout: Layout, correlation: i32) -> Result<T, Malformed> {
    let mut reader = Reader::of_response(frame, layout);
    if reader.read::<i32>()? != correlation {
        return Err(Malformed("it answers another request"));
    }
    reader.skip_tagged_fields()?;
    reader.read()
}

fn broken(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
            conflict("it has closed the connection, as it does if it stops or if it needs a login")
        }
        _ => conflict(format!("the connection has failed: {error}")),
    }
}
