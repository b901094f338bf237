//! One client's connection: requests take effect in the order in which they were sent, and are answered in it.
//!
//! Produces overlap, since a session keeps their order. Any other request runs alone, so it sees the effects of all
//! before it. Outcomes are driven whether or not the client reads them: one that stops reading holds none of the
//! node's room for batches, and only stops its own requests.

mod drain;
mod incoming;
mod outgoing;
#[cfg(test)]
mod tests;
mod unauthenticated;

use std::{collections::BTreeMap, future::ready, io::Cursor, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::FutureExt;
use rangelog_access::Need;
use rangelog_broker::ReadMemory;
use rangelog_protocol::{batch::Batch, quota::Rate};
use rangelog_runtime::network::Stream;
use tokio::{
    io::AsyncReadExt,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

pub(super) use self::{
    drain::Drain,
    unauthenticated::{Authenticated, log_in},
};
use self::{
    drain::{Action, Stopping},
    incoming::{Charge, Frame, Incoming},
    outgoing::Outgoing,
};
use super::{
    Call, produce, quotas,
    requests::{PRODUCE, Request},
    wire::{Malformed, Writer},
};
use crate::overlap::{InFlight, overlap};

/// The limit on a connection's unanswered requests. A produce counts one for each batch, and any other fills it.
const MAX_UNANSWERED: usize = 4096;
/// How long a request goes on after its client has closed the connection, which may be for writing only.
const LINGER: Duration = Duration::from_secs(5);
/// Java's client gives up on a request after 30 s, and sends it again on a new connection. Nothing shows that while the
/// first is unread, so a longer queue of throttled produces would only grow, and take all of the node's connections.
const MAX_QUOTA_WAIT: Duration = Duration::from_secs(20);
const REPLY_BYTES: usize = 128 << 20;
/// A response up to this size is always sent.
const FREE_REPLY_BYTES: usize = 64 << 10;

/// The memory that all of a node's connections share.
#[derive(Clone)]
pub(super) struct Limits {
    /// The bytes of large requests, from their arrival until they have been handled.
    requests: Arc<Semaphore>,
    /// Lets one request at a time go past `requests`, which half-received requests might otherwise fill for ever.
    overdraft: Arc<Semaphore>,
    /// The bytes of fetched records, until they have been sent.
    readers: ReadMemory,
    /// All other bytes of large responses, until they have been sent.
    replies: Arc<Semaphore>,
}

impl Limits {
    pub fn new(readers: &ReadMemory) -> Self {
        Self {
            requests: Arc::new(Semaphore::new(128 << 20)),
            overdraft: Arc::new(Semaphore::new(1)),
            readers: readers.clone(),
            replies: Arc::new(Semaphore::new(REPLY_BYTES)),
        }
    }
}

/// Why a connection ends.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Closed {
    /// The client has gone, or has been idle for long, or the node is stopping.
    Quietly,
    Fault(String),
}

impl From<Malformed> for Closed {
    fn from(Malformed(why): Malformed) -> Self {
        Self::Fault(format!("a request is malformed: {why}"))
    }
}

/// What to send for one request, and the room to give back once it has been sent.
struct Reply {
    pieces: Vec<Bytes>,
    _room: [Option<OwnedSemaphorePermit>; 2],
    _records: Vec<Batch>,
}

impl Reply {
    /// `records` are charged to the readers' memory already. If the other bytes find no room it fails, since to wait
    /// would hold them anyway.
    fn new(
        pieces: Vec<Bytes>,
        place: OwnedSemaphorePermit,
        records: Vec<Batch>,
        limits: &Limits,
    ) -> Result<Self, Closed> {
        let covered = records.iter().map(|batch| batch.bytes().len()).sum();
        let size = pieces.iter().map(Bytes::len).sum::<usize>().saturating_sub(covered);
        let take = || limits.replies.clone().try_acquire_many_owned(size.min(REPLY_BYTES) as u32);
        let rest = (size > FREE_REPLY_BYTES).then(take).transpose();
        let rest =
            rest.map_err(|_| Closed::Fault(format!("unread responses leave no room for one of {size} bytes")))?;
        Ok(Self { pieces, _room: [Some(place), rest], _records: records })
    }
}

type Outcome = Result<Reply, Closed>;

/// `head` is what has been read of the first request already.
pub(super) async fn serve(call: Call, head: Vec<u8>, stream: Stream) -> Result<(), Closed> {
    let frontend = call.frontend.clone();
    let (reading, writing) = tokio::io::split(stream);
    // Each item of this, and each outcome on its way here, holds some of `MAX_UNANSWERED`.
    let (replies, unsent) = mpsc::unbounded_channel();
    let stop_taking = CancellationToken::new();
    // A token of its own, so that connections do not contend for one at every request.
    let draining = frontend.draining.child_token();

    let incoming = Incoming::new(Cursor::new(head).chain(reading), &frontend.limits);
    let room = Arc::new(Semaphore::new(MAX_UNANSWERED));
    let take = |outcomes| {
        stop_taking.run_until_cancelled(Requests { call, incoming, room, outcomes, taken: 0, draining }.take())
    };
    let mut early = BTreeMap::new();
    let mut next = 0;
    let taking = overlap(take, move |(number, outcome)| {
        assert!(number >= next, "request {number} was answered again, while {next} was due");
        early.insert(number, outcome);
        while let Some(outcome) = early.remove(&next) {
            _ = replies.send(outcome);
            next += 1;
        }
    });
    let sending = Outgoing::new(writing, &frontend.limits).send(unsent).inspect(|sent| {
        // A stopping node hangs up first, and goes on to store what the client had written before it noticed.
        if is_fault(sent) || !frontend.draining.is_cancelled() {
            stop_taking.cancel();
        }
    });

    let (taken, sent) = futures::join!(taking, sending);
    [taken, Some(sent)].into_iter().flatten().find(is_fault).unwrap_or(Ok(()))
}

fn is_fault(ending: &Result<(), Closed>) -> bool {
    matches!(ending, Err(Closed::Fault(_)))
}

struct Requests<R> {
    call: Call,
    incoming: Incoming<R>,
    room: Arc<Semaphore>,
    /// The outcomes to come, each with the number of its request.
    outcomes: InFlight<(u64, Outcome)>,
    taken: u64,
    draining: CancellationToken,
}

impl<R: tokio::io::AsyncRead + Unpin> Requests<R> {
    async fn take(mut self) -> Result<(), Closed> {
        loop {
            self.await_request().await?;
            let Frame { bytes, charge } = self.next_in_turn().await?;
            // If the login has been revoked, the client connects again, and learns the reason when it tries to log in.
            self.call.who.check_now(Need::Login).map_err(|_| Closed::Quietly)?;
            let size = bytes.len();
            let Request { api, version, client_id, mut body, response } =
                Request::open(bytes).map_err(Closed::Fault)?;
            self.call.login.admit(api.key).map_err(|why| Closed::Fault(why.to_owned()))?;
            self.call.version = version;
            self.call.client_id = client_id;
            let Some(handler) = api.handler else {
                self.produce(body.read()?, response, charge).await;
                continue;
            };
            let frontend = self.call.frontend.clone();
            let outlasts_draining = self.call.drain.answers(api.key);
            let mut evicted = pin!(charge.hold(size, &frontend.limits).map(|()| {
                Err(Closed::Fault(format!("a request of {size} bytes waited while others needed its room")))
            }));
            let room = tokio::select! {
                biased;
                room = self.reserve(MAX_UNANSWERED) => room,
                fault = &mut evicted => return fault,
            };
            let response = {
                let mut handling = pin!(handler(&mut self.call, body, response)?);
                tokio::select! {
                    biased;
                    () = self.draining.cancelled(), if !outlasts_draining => return Err(Closed::Quietly),
                    response = &mut handling => response,
                    fault = &mut evicted => return fault,
                    () = self.incoming.closed().then(|()| sleep(LINGER)) => return Err(Closed::Quietly),
                }
            };
            if self.call.login.is_abandoned() {
                return Err(Closed::Quietly);
            }
            let reply = Reply::new(response.finish(), room, std::mem::take(&mut self.call.held), &frontend.limits)?;
            self.answer(ready(Ok(reply)));
            if self.call.login.is_refused() {
                return Err(Closed::Quietly);
            }
        }
    }

    /// The next frame. A produce is left unread until its user's quota allows it, or the node stops.
    async fn next_in_turn(&mut self) -> Result<Frame, Closed> {
        let is_limited = self.call.who.is_limited(Rate::Producer);
        let size = if is_limited { self.incoming.size_if(PRODUCE).await? } else { None };
        let Some(reservation) = size.and_then(|size| self.call.who.reserve(size)) else {
            return self.incoming.next().await;
        };
        if reservation.queueing_delay() > MAX_QUOTA_WAIT {
            return Err(Closed::Fault("its user's quota keeps too many produces waiting".to_owned()));
        }
        let arrived = Instant::now();
        self.draining.run_until_cancelled(reservation.wait(|| ())).await;
        self.call.login.allow_for(arrived.elapsed());
        self.incoming.next().await.inspect(|_| reservation.redeem())
    }

    /// Waits until a request begins. A stopping node closes its sending half after one silence, and ends after two.
    async fn await_request(&mut self) -> Result<(), Closed> {
        loop {
            let silence = async {
                self.draining.cancelled().await;
                drop(self.room.acquire_many(MAX_UNANSWERED as u32).await);
                sleep(self.call.drain.silence()).await;
            };
            tokio::select! {
                biased;
                arrival = self.incoming.arrival() => return arrival,
                () = silence => self.hang_up()?,
            }
        }
    }

    /// Closes the sending half, behind the answers that are owed so far. It fails if that has been done before.
    fn hang_up(&mut self) -> Result<(), Closed> {
        self.answer(ready(Err(Closed::Quietly)));
        if self.call.drain.hang_up() { Ok(()) } else { Err(Closed::Quietly) }
    }

    async fn produce(&mut self, request: produce::ProduceRequest, mut response: Writer, charge: Charge) {
        let room = self.reserve(request.weight()).await;
        let wants_reply = request.acks != 0;
        let action = self.call.drain.on_produce(self.call.version, wants_reply, self.stopping());
        if action == Action::HangUpAndTake {
            _ = self.hang_up();
        }
        let frontend = self.call.frontend.clone();
        let admitted = produce::admit(&mut self.call, request, action == Action::Redirect).await;
        let payer = self.call.who.is_limited(Rate::Producer).then(|| self.call.who.clone());
        let outcome = admitted.map(move |mut produced| {
            // Until now, the request's batches kept the whole frame alive.
            drop(charge);
            let pieces = if wants_reply {
                produced.throttle_ms = payer.map_or(0, |who| quotas::throttle_ms(who.produce_throttle_time()));
                response.write(&produced);
                response.finish()
            } else if let Some(why) = produced.first_failure() {
                // As in Kafka: there is no other way to tell such a client.
                return Err(Closed::Fault(format!("a produce with acks=0 failed: {why}")));
            } else {
                Vec::new()
            };
            Reply::new(pieces, room, Vec::new(), &frontend.limits)
        });
        if action == Action::TakeAndDelay {
            self.answer(outcome.then(|outcome| sleep(drain::DELAY).map(|()| outcome)));
        } else {
            self.answer(outcome);
        }
    }

    fn stopping(&self) -> Stopping {
        if self.draining.is_cancelled() {
            Stopping::ThisNode
        } else if self.call.backend.cluster.metadata().members().any(|member| member.draining && member.alive) {
            Stopping::Member
        } else {
            Stopping::Nobody
        }
    }

    fn answer(&mut self, outcome: impl Future<Output = Outcome> + Send + 'static) {
        let number = self.taken;
        self.taken += 1;
        self.outcomes.push(outcome.map(move |outcome| (number, outcome)));
    }

    fn reserve(&self, weight: usize) -> impl Future<Output = OwnedSemaphorePermit> + use<R> {
        let room = self.room.clone().acquire_many_owned(weight.clamp(1, MAX_UNANSWERED) as u32);
        room.map(|permit| permit.expect("it is never closed"))
    }
}
