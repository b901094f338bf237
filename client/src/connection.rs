//! The connection to one address. It opens on first use, reopens by itself, and fails soon after the node goes silent.

use std::{io, sync::Arc, time::Duration};

use futures::future::BoxFuture;
use hyper_util::rt::TokioIo;
use rangelog_protocol::{
    ErrorKind, Result,
    address::HostPort,
    api::{
        admin_client::AdminClient, groups_client::GroupsClient, log_client::LogClient, mirrors_client::MirrorsClient,
        queues_client::QueuesClient, quotas_client::QuotasClient, subscriptions_client::SubscriptionsClient,
        transactions_client::TransactionsClient, users_client::UsersClient,
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tonic::{
    service::interceptor::InterceptedService,
    transport::{self, Endpoint},
};

use crate::{credentials::Credentials, queue::IdleStreams};

type Channel = InterceptedService<transport::Channel, Credentials>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A node that has been silent this long is pinged, and has as long again to answer.
const PING_AFTER: Duration = Duration::from_secs(1);

const STREAM_WINDOW_BYTES: u32 = 8 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const FRAME_BYTES: u32 = 256 << 10;

/// Above any read, and any description of a topic.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Opens a byte stream to `HOST:PORT`.
pub(crate) type Connector = Arc<dyn Fn(String) -> BoxFuture<'static, io::Result<Box<dyn Io>>> + Send + Sync>;

pub(crate) fn tcp() -> Connector {
    Arc::new(|address| {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream) as _)
        })
    })
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub(crate) address: Arc<str>,
    channel: Channel,
    pub(crate) idle_takes: IdleStreams,
}

impl Connection {
    pub(crate) fn new(address: &str, connector: Connector, credentials: Credentials) -> Result<Self> {
        let endpoint = endpoint(address)?
            .http2_keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_AFTER)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES);
        let target = address.to_owned();
        let channel = endpoint.connect_with_connector_lazy(tower::service_fn(move |_| {
            let connecting = timeout(CONNECT_TIMEOUT, connector(target.clone()));
            async move { connecting.await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map(TokioIo::new) }
        }));
        Ok(Self {
            address: address.into(),
            channel: Channel::new(channel, credentials),
            idle_takes: IdleStreams::default(),
        })
    }
}

macro_rules! stubs {
    ($($service:ident: $stub:ident,)*) => {
        impl Connection {$(
            pub(crate) fn $service(&self) -> $stub<Channel> {
                $stub::new(self.channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES)
            }
        )*}
    };
}

stubs! {
    admin: AdminClient,
    groups: GroupsClient,
    log: LogClient,
    mirrors: MirrorsClient,
    queues: QueuesClient,
    quotas: QuotasClient,
    subscriptions: SubscriptionsClient,
    transactions: TransactionsClient,
    users: UsersClient,
}

/// One try of `method`, on the stub that `service` makes from a connection.
macro_rules! attempt {
    ($service:ident.$method:ident($request:expr)) => {
        |connection: crate::connection::Connection| {
            let request = $request.clone();
            async move { connection.$service().$method(request).await }
        }
    };
}
pub(crate) use attempt;

/// Checks that `address` is written `HOST:PORT`, without looking it up.
pub fn check_address(address: &str) -> Result<()> {
    endpoint(address).map(drop)
}

fn endpoint(address: &str) -> Result<Endpoint> {
    let endpoint = HostPort::parse(address).and_then(|address| Endpoint::from_shared(format!("http://{address}")).ok());
    let why = || format!("{address:?} is not an address; write HOST:PORT, like 127.0.0.1:7400");
    endpoint.ok_or_else(|| ErrorKind::InvalidArgument.error(why()))
}
