//! The way out of a connection: answers keep their part of the node's memory for readers until they have been written.
//!
//! HTTP/2 cannot take back a message that it has begun, so the memory of a reader that has stalled is recovered by
//! closing its connection. That is done only while other readers wait.

use std::{
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, BufMut, Bytes};
use futures::{FutureExt, StreamExt, stream::BoxStream};
use hyper::{
    HeaderMap,
    body::{Body, Frame},
};
use parking_lot::Mutex;
use prost::Message;
use rangelog_broker::{Grant, ReadMemory};
use rangelog_protocol::{Error, ErrorKind};
use rangelog_runtime::Runtime;
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};
use tonic::{Response, Status};

use super::{
    budget::{Budget, Charge, PREFIX_LEN},
    unauthenticated::UnauthenticatedCall,
};

/// During a shortage, a call that has answers waiting must take this much of them in this time.
const LEAST_BYTES: u64 = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(2);

/// One message, as it is sent.
pub(super) struct Encoded {
    bytes: Bytes,
    memory: Grant,
}

impl Encoded {
    pub fn new(message: &impl Message, memory: Grant) -> Self {
        let length = message.encoded_len();
        let mut bytes = Vec::with_capacity(PREFIX_LEN + length);
        // gRPC's prefix: a flag that says "not compressed", and the length.
        bytes.put_u8(0);
        bytes.put_u32(length as u32);
        message.encode(&mut bytes).expect("a vector grows as needed");
        Self { bytes: bytes.into(), memory }
    }
}

/// What a handler hands to [`Outbox::send`], past tonic.
#[derive(Default)]
struct Attachment {
    /// For the first message that tonic encodes.
    memory: Grant,
    /// Messages that are encoded already, and are sent before anything from tonic.
    messages: Option<mpsc::Receiver<Box<Encoded>>>,
}

/// An extension of a response must be `Clone`.
#[derive(Clone)]
struct SharedAttachment(Arc<Mutex<Attachment>>);

fn with_attachment<T>(body: T, attachment: Attachment) -> Response<T> {
    let mut response = Response::new(body);
    response.extensions_mut().insert(SharedAttachment(Arc::new(Mutex::new(attachment))));
    response
}

/// A response of one message, which keeps `memory` until it has been written.
pub(super) fn charged<T>(message: T, memory: Grant) -> Response<T> {
    with_attachment(message, Attachment { memory, messages: None })
}

/// What is left to tonic of a response that is [`streamed`]: its error, if it has one.
pub(super) type Ending<T> = BoxStream<'static, Result<T, Status>>;

/// A response of the messages that a task sends, after which comes the task's error.
///
/// tonic would encode them all in one buffer, and keep that at its largest size for as long as the stream lasts.
pub(super) fn streamed<T: Send + 'static, F: Future<Output = Result<(), Error>> + Send + 'static>(
    runtime: &Runtime,
    name: &'static str,
    task: impl FnOnce(mpsc::Sender<Box<Encoded>>) -> F + Send + 'static,
) -> Response<Ending<T>> {
    let (out, messages) = mpsc::channel(1);
    let (finish, outcome) = oneshot::channel();
    runtime.spawn(name, async move { _ = finish.send(task(out).await) });
    let ending = outcome.into_stream().filter_map(async |ended| ended.ok()?.err().map(|error| Err(error.into())));
    with_attachment(ending.boxed(), Attachment { memory: Grant::default(), messages: Some(messages) })
}

/// What may make a call's answer be refused.
pub(super) enum Limit {
    None,
    Reads(Budget),
    Unauthenticated(UnauthenticatedCall),
}

/// One connection's answers.
#[derive(Default)]
pub(super) struct Outbox {
    /// The calls that hold memory for readers. Ended calls are dropped whenever the list is full.
    calls: Mutex<Vec<Weak<Progress>>>,
}

/// How many of one call's bytes have been handed to the connection, and how many of those it has written.
#[derive(Default)]
struct Progress {
    given: AtomicU64,
    written: AtomicU64,
}

impl Outbox {
    pub fn send(&self, mut response: hyper::Response<tonic::body::Body>, limit: Limit) -> hyper::Response<Outgoing> {
        let shared = response.extensions_mut().remove();
        let attachment = shared.map(|SharedAttachment(attachment)| std::mem::take(&mut *attachment.lock()));
        let progress = attachment.is_some().then(|| self.track());
        response.map(|body| Outgoing { attachment: attachment.unwrap_or_default(), body: Some(body), limit, progress })
    }

    /// Returns once a call has left its answers unread while other readers waited for memory.
    pub async fn stalls_others(&self, memory: &ReadMemory) {
        loop {
            memory.shortage().await;
            let due = |call: Arc<Progress>| {
                let bytes = call.given.load(Relaxed).min(call.written.load(Relaxed) + LEAST_BYTES);
                (call, bytes)
            };
            let dues = Vec::from_iter(self.calls.lock().iter().filter_map(Weak::upgrade).map(due));
            Box::pin(sleep(PATIENCE)).await;
            if memory.is_short() && dues.iter().any(|(call, due)| call.written.load(Relaxed) < *due) {
                return;
            }
        }
    }

    fn track(&self) -> Arc<Progress> {
        let progress = Arc::default();
        let mut calls = self.calls.lock();
        if calls.len() == calls.capacity() {
            calls.retain(|call| call.strong_count() > 0);
        }
        calls.push(Arc::downgrade(&progress));
        progress
    }
}

/// The body of a response.
pub(super) struct Outgoing {
    attachment: Attachment,
    /// `None` once a message has been refused, which ends the response.
    body: Option<tonic::body::Body>,
    limit: Limit,
    progress: Option<Arc<Progress>>,
}

impl Outgoing {
    /// The frame for a message, or the trailers that refuse it.
    fn admit(&mut self, Encoded { bytes, memory }: Encoded) -> Result<Frame<Unsent>, Status> {
        let charge = match &self.limit {
            Limit::None => Ok(None),
            Limit::Reads(budget) => budget
                .try_charge(bytes.len())
                .map(Some)
                .ok_or("this connection has too many large answers unread; read less at once, and try again"),
            Limit::Unauthenticated(call) if call.may_be_sent(bytes.len()) => Ok(None),
            Limit::Unauthenticated(_) => {
                Err("this connection has asked for too much without a login; log in, or reconnect")
            }
        };
        match charge {
            Ok(charge) => {
                self.progress.iter().for_each(|progress| _ = progress.given.fetch_add(bytes.len() as u64, Relaxed));
                Ok(Frame::data(Unsent { bytes, progress: self.progress.clone(), _memory: memory, _charge: charge }))
            }
            Err(why) => {
                self.body = None;
                let mut trailers = HeaderMap::new();
                Status::from(ErrorKind::Overloaded.error(why)).add_header(&mut trailers)?;
                Ok(Frame::trailers(trailers))
            }
        }
    }
}

impl Body for Outgoing {
    type Data = Unsent;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Unsent>, Status>>> {
        if let Some(messages) = &mut self.attachment.messages
            && let Some(message) = ready!(messages.poll_recv(context))
        {
            return Poll::Ready(Some(self.admit(*message)));
        }
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let Some(frame) = ready!(Pin::new(body).poll_frame(context)?) else { return Poll::Ready(None) };
        Poll::Ready(match frame.into_data() {
            Ok(bytes) => {
                let memory = std::mem::take(&mut self.attachment.memory);
                Some(self.admit(Encoded { bytes, memory }))
            }
            Err(frame) => frame.into_trailers().ok().map(|trailers| Ok(Frame::trailers(trailers))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }
}

/// Bytes that are charged until the connection has written them.
pub(super) struct Unsent {
    bytes: Bytes,
    progress: Option<Arc<Progress>>,
    _memory: Grant,
    _charge: Option<Charge>,
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.progress.iter().for_each(|progress| _ = progress.written.fetch_add(count as u64, Relaxed));
    }
}

impl Drop for Unsent {
    /// Counts the unsent bytes of a cancelled call as written, so that the call does not look stalled.
    fn drop(&mut self) {
        self.advance(self.remaining());
    }
}
