//! Holds one connection's calls to their user's quotas.
//!
//! A produce request waits for its turn as soon as its length is known, beneath tonic and the node's budget for
//! requests. The rest of it stays with the client meanwhile, or in the connection's own window.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use hyper::body::{Body, Frame, Incoming};
use prost::Message;
use rangelog_access::{Principal, ReadTurn};
use rangelog_protocol::{ErrorKind, api, quota::Rate};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::budget::{Budget, Framing, PREFIX_LEN};

/// The start of the paths of all the calls that produce.
const PRODUCE: &str = "/rangelog.v1.Log/Produce";
const PRODUCE_BATCHES: &str = "/rangelog.v1.Log/ProduceBatches";
/// The budget for the HTTP/2 frames that hold the starts of a connection's throttled requests.
const WAITING_BYTES: usize = 16 << 20;
/// Enough for a message that has only a topic's name.
const OPENING_BYTES: usize = 512;

type BatchResponses = BoxStream<'static, Result<api::ProduceBatchesResponse, Status>>;

/// What a connection's calls share.
pub(super) struct Throttle {
    /// The connection's turn among its user's readers. A single call is too short-lived to keep one.
    reads: Arc<ReadTurn>,
    waiting: Budget,
    draining: CancellationToken,
}

impl Throttle {
    pub fn new(draining: CancellationToken) -> Self {
        Self { reads: Arc::default(), waiting: Budget::new(WAITING_BYTES), draining }
    }

    /// Meters a call's body if it produces, and gives its handler what [`read_turn`] and [`Notices`] look for.
    pub fn apply(&self, mut request: hyper::Request<Incoming>) -> hyper::Request<Metered> {
        let path = request.uri().path();
        let is_batches = path == PRODUCE_BATCHES;
        let producer = request.extensions().get::<Principal>().filter(|_| path.starts_with(PRODUCE));
        let meter = producer.map(|who| Meter {
            who: who.clone(),
            waiting: self.waiting.clone(),
            draining: self.draining.clone(),
            notices: is_batches.then(watch::Sender::default),
            may_be_opening: is_batches,
            framing: Framing::default(),
            unread: Bytes::new(),
            held: None,
        });
        match &meter {
            Some(Meter { notices: Some(notices), .. }) => _ = request.extensions_mut().insert(notices.subscribe()),
            Some(_) => {}
            None => _ = request.extensions_mut().insert(self.reads.clone()),
        }
        request.map(|body| Metered { body, meter })
    }
}

/// The turn of this call's connection among its user's readers.
pub(super) fn read_turn<T>(request: &tonic::Request<T>) -> Arc<ReadTurn> {
    request.extensions().get().cloned().expect("every call that does not produce is given one")
}

/// Tells a stream of batches that it is throttled, for as long as it has requests.
pub(super) struct Notices(watch::Receiver<()>);

impl Notices {
    pub fn of<T>(request: &tonic::Request<T>) -> Self {
        Self(request.extensions().get().cloned().expect("every stream of batches is given them"))
    }

    /// Mixes the notices into the stream's `responses`, after the first, which must be the one with the routes.
    pub fn among(self, responses: BatchResponses) -> BatchResponses {
        let notices = stream::unfold(self.0, async |mut notices| {
            notices.changed().await.ok()?;
            Some((Ok(api::ProduceBatchesResponse { throttled: true, ..Default::default() }), notices))
        });
        let mix = |(first, rest)| stream::iter(first).chain(stream::select(rest, notices));
        responses.fuse().into_future().map(mix).flatten_stream().boxed()
    }
}

/// The body of a request.
pub(super) struct Metered {
    body: Incoming,
    meter: Option<Meter>,
}

struct Meter {
    who: Principal,
    waiting: Budget,
    draining: CancellationToken,
    notices: Option<watch::Sender<()>>,
    /// The next message is the first of a stream of batches.
    may_be_opening: bool,
    framing: Framing,
    /// What is left of the last frame.
    unread: Bytes,
    /// Gives the end of a message's prefix, once its turn has come.
    held: Option<BoxFuture<'static, Result<Bytes, Status>>>,
}

impl Meter {
    /// The next bytes of `unread`, unless they have to be `held`. Under a quota they are never of two messages, so one
    /// that has had its turn does not wait for the next.
    fn advance(&mut self) -> Option<Bytes> {
        if !self.who.is_limited(Rate::Producer) {
            self.may_be_opening = false;
            self.framing.advance(&self.unread);
            return Some(std::mem::take(&mut self.unread));
        }
        let piece = self.unread.split_to(self.framing.next_part().min(self.unread.len()));
        // A message that is too long is about to be refused, and must not leave its user with a debt.
        let length = self.framing.length_ending_with(&piece).filter(|&length| length <= api::MAX_REQUEST_BYTES);
        self.framing.advance(&piece);
        let charged = length.filter(|&length| !self.is_opening(length));
        let Some(reservation) = charged.and_then(|length| self.who.reserve(PREFIX_LEN + length)) else {
            return Some(piece);
        };
        let room = self.waiting.try_charge(self.unread.len());
        let notices = self.notices.clone();
        let draining = self.draining.clone();
        let held = async move {
            let why = "this connection has too many large requests waiting for its user's quota; send fewer at once";
            let _room = room.ok_or_else(|| ErrorKind::Overloaded.error(why))?;
            let notify = || notices.iter().for_each(|notices| notices.send_replace(()));
            draining.run_until_cancelled(reservation.wait(notify)).await;
            reservation.redeem();
            Ok(piece)
        };
        self.held = Some(held.boxed());
        None
    }

    /// Whether the message at the start of `unread` only opens a stream. A client takes a node that is slow to answer
    /// that for dead, and until then it cannot be sent notices.
    fn is_opening(&mut self, length: usize) -> bool {
        let message = self.unread.get(..length).filter(|_| length <= OPENING_BYTES);
        let has_no_batch = |message| api::ProduceBatchesRequest::decode(message).is_ok_and(|it| it.batches.is_empty());
        std::mem::take(&mut self.may_be_opening) && message.is_some_and(has_no_batch)
    }
}

impl Body for Metered {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, meter } = self.get_mut();
        let mut poll_body = |context: &mut Context<'_>| {
            Pin::new(&mut *body).poll_frame(context).map_err(|error| Status::from_error(error.into()))
        };
        let Some(meter) = meter else { return poll_body(context) };
        loop {
            if let Some(held) = &mut meter.held {
                let piece = ready!(held.poll_unpin(context));
                meter.held = None;
                return Poll::Ready(Some(piece.map(Frame::data)));
            }
            if meter.unread.is_empty() {
                match ready!(poll_body(context)?).map(Frame::into_data) {
                    Some(Ok(data)) => meter.unread = data,
                    end => return Poll::Ready(end.and_then(Result::err).map(Ok)),
                }
            }
            if let Some(piece) = meter.advance() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream() && self.meter.as_ref().is_none_or(|it| it.unread.is_empty() && it.held.is_none())
    }
}
