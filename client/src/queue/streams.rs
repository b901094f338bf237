//! Takes go over streams that are kept between them, since a call of its own would cost more than the take.
//!
//! A stream has one take at a time. So dropping a take drops its stream, which cancels it as it would a call.

use std::sync::Arc;

use futures::FutureExt;
use parking_lot::Mutex;
use rangelog_protocol::{
    Error, ErrorKind,
    api::{TakeRequest, TakeResponse},
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Response, Status, Streaming};

use crate::connection::Connection;

/// Well below the calls that a node allows a connection, so that idle streams keep out no other call.
const MAX_IDLE: usize = 256;

/// One connection's streams that have no take. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct IdleStreams(Arc<Mutex<Vec<TakeStream>>>);

struct TakeStream {
    requests: mpsc::UnboundedSender<TakeRequest>,
    responses: Streaming<TakeResponse>,
}

impl IdleStreams {
    /// The one that was used last, unless it has ended. The others have then been idle for longer, or have failed too.
    fn pop(&self) -> Option<TakeStream> {
        let mut idle = self.0.lock();
        let mut stream = idle.pop()?;
        if stream.responses.message().now_or_never().is_none() {
            return Some(stream);
        }
        idle.clear();
        None
    }

    fn push(&self, stream: TakeStream) {
        let mut idle = self.0.lock();
        if idle.len() < MAX_IDLE {
            idle.push(stream);
        }
    }
}

impl Connection {
    pub(super) async fn take(&self, request: TakeRequest) -> Result<Response<TakeResponse>, Status> {
        if let Some(stream) = self.idle_takes.pop() {
            _ = stream.requests.send(request);
            // The stream showed its credentials when it was opened, and newer ones may be good.
            return self.answer_on(stream).await.map_err(|status| match Error::from(status.clone()) {
                error if error.kind() == ErrorKind::Unauthenticated => {
                    ErrorKind::OutcomeUnknown.error(error.message()).into()
                }
                _ => status,
            });
        }
        let (requests, outgoing) = mpsc::unbounded_channel();
        _ = requests.send(request.clone());
        match self.queues().take_each(UnboundedReceiverStream::new(outgoing)).await {
            // In a rolling upgrade, the node may still run release 0.1.
            Err(status) if status.code() == Code::Unimplemented => self.queues().take(request).await,
            opened => self.answer_on(TakeStream { requests, responses: opened?.into_inner() }).await,
        }
    }

    async fn answer_on(&self, mut stream: TakeStream) -> Result<Response<TakeResponse>, Status> {
        let ended = || ErrorKind::Unavailable.error("the node had just closed the stream of takes");
        let response = stream.responses.message().await?.ok_or_else(ended)?;
        self.idle_takes.push(stream);
        Ok(Response::new(response))
    }
}
