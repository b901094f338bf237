//! The stream of batches to one address, reopened whenever it breaks.
//!
//! A link counts as open only once the node has answered, so nothing is sent to, or put in doubt by, a dead address.

use std::{
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::BoxFuture};
use rangelog_protocol::{Error, ErrorKind, Result, api};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::{client::pause_after, connection::Connection};

/// Batches are gathered into messages of about this size.
const MESSAGE_BYTES: usize = 256 << 10;

/// What a batch takes up in a message besides its own bytes.
const BATCH_OVERHEAD: usize = 32;

/// A node that lets this many messages pile up has stopped reading.
const MAX_QUEUED_MESSAGES: usize = 1 << 16;

const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a node that has failed a batch, or sat on one, is passed over.
const AVOID_FOR: Duration = Duration::from_secs(3);

/// How long a node may sit on a range's batches before another is tried.
const PATIENCE: Duration = Duration::from_millis(1500);
/// The same, for a node that is storing other batches. It is most likely just busy, and a retry would add to its load.
const PATIENCE_WHILE_STORING: Duration = Duration::from_secs(5);

pub(super) struct Link {
    connection: Connection,
    topic: String,
    state: State,
    gathered: Vec<api::RangeBatch>,
    gathered_bytes: usize,
    failures: u32,
    pub(super) health: Health,
    pub(super) last_error: Option<Error>,
}

enum State {
    Opening(BoxFuture<'static, Result<(Stream, api::ProduceBatchesResponse)>>),
    Open(Stream),
}

struct Stream {
    requests: mpsc::Sender<api::ProduceBatchesRequest>,
    responses: Box<Streaming<api::ProduceBatchesResponse>>,
}

/// All that the choice of a link depends on.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Health {
    pub(super) open: bool,
    /// Who answers at this address.
    pub(super) node: Option<u32>,
    avoided_until: Option<Instant>,
    stored_at: Option<Instant>,
}

impl Health {
    /// How long a range should wait for an answer over this link.
    pub(super) fn patience(&self, now: Instant) -> Duration {
        if self.stored_at.is_some_and(|at| now - at < PATIENCE) { PATIENCE_WHILE_STORING } else { PATIENCE }
    }
}

/// The link for a range: its primary's if that is sound, else `current` to save waiting for answers, else the next
/// sound one. If all are being avoided, it is the one that failed longest ago.
pub(super) fn choose(
    links: impl Iterator<Item = Health>,
    primary: Option<u32>,
    current: usize,
    now: Instant,
) -> Option<usize> {
    let rank = |&(index, link): &(usize, Health)| {
        let is_primary = primary.is_some() && link.node == primary;
        (link.avoided_until.filter(|&until| until > now), !is_primary, index.wrapping_sub(current))
    };
    links.enumerate().filter(|(_, link)| link.open).min_by_key(rank).map(|(index, _)| index)
}

impl Link {
    pub(super) fn new(connection: Connection, topic: String) -> Self {
        Self {
            state: State::Opening(open(connection.clone(), topic.clone(), Duration::ZERO).boxed()),
            connection,
            topic,
            gathered: Vec::new(),
            gathered_bytes: 0,
            failures: 0,
            health: Health::default(),
            last_error: None,
        }
    }

    /// The next response. After an error, call [`Link::reopen`].
    pub(super) fn poll_response(&mut self, context: &mut Context<'_>) -> Poll<Result<api::ProduceBatchesResponse>> {
        Poll::Ready(match &mut self.state {
            State::Opening(opening) => ready!(opening.poll_unpin(context)).map(|(stream, first)| {
                self.state = State::Open(stream);
                self.health.open = true;
                first
            }),
            State::Open(stream) => match ready!(stream.responses.poll_next_unpin(context)) {
                Some(response) => response.map_err(Error::from).inspect(|_| self.failures = 0),
                None => Err(closed()),
            },
        })
    }

    /// Drops the stream with all that it has not sent, and opens another after a pause.
    pub(super) fn reopen(&mut self, cause: Error) {
        tracing::debug!(address = &*self.connection.address, %cause, "reopening a producer's stream");
        self.state =
            State::Opening(open(self.connection.clone(), self.topic.clone(), pause_after(self.failures)).boxed());
        self.failures = self.failures.saturating_add(1);
        self.health = Health { open: false, node: None, ..self.health };
        self.note_error(cause);
    }

    /// Notes that the node has stored a batch.
    pub(super) fn on_stored(&mut self, now: Instant) {
        self.health.stored_at = Some(now);
        self.last_error = None;
    }

    /// Passes the link over for a while.
    pub(super) fn avoid(&mut self, now: Instant) {
        self.health.avoided_until = Some(now + AVOID_FOR);
    }

    /// Keeps `cause`, to explain a later timeout.
    pub(super) fn note_error(&mut self, cause: Error) {
        self.last_error = Some(cause.context(&self.connection.address));
    }

    /// Whether messages wait for the node to read them.
    pub(super) fn has_backlog(&self) -> bool {
        matches!(&self.state, State::Open(stream) if stream.requests.capacity() < MAX_QUEUED_MESSAGES)
    }

    /// Adds a batch to the next message.
    pub(super) fn gather(&mut self, batch: api::RangeBatch) {
        let bytes = batch.batch.len() + BATCH_OVERHEAD;
        if self.gathered_bytes + bytes > MESSAGE_BYTES {
            self.flush();
        }
        self.gathered.push(batch);
        self.gathered_bytes += bytes;
    }

    /// Sends what has been gathered. If that fails, the send windows find out as they would from a node that never
    /// answers.
    pub(super) fn flush(&mut self) {
        if let (State::Open(stream), false) = (&self.state, self.gathered.is_empty()) {
            let batches = std::mem::take(&mut self.gathered);
            _ = stream.requests.try_send(api::ProduceBatchesRequest { topic: String::new(), batches });
            self.gathered_bytes = 0;
        }
    }
}

async fn open(connection: Connection, topic: String, pause: Duration) -> Result<(Stream, api::ProduceBatchesResponse)> {
    if !pause.is_zero() {
        sleep(pause).await;
    }
    let opening = async {
        let (requests, queue) = mpsc::channel(MAX_QUEUED_MESSAGES);
        _ = requests.try_send(api::ProduceBatchesRequest { topic, batches: Vec::new() });
        let mut responses = Box::new(connection.log().produce_batches(ReceiverStream::new(queue)).await?.into_inner());
        let first = responses.message().await?.ok_or_else(closed)?;
        Ok((Stream { requests, responses }, first))
    };
    timeout(OPEN_TIMEOUT, opening).await.unwrap_or_else(|_| Err(ErrorKind::Unavailable.error("no answer")))
}

fn closed() -> Error {
    ErrorKind::OutcomeUnknown.error("the node closed the stream")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn three() -> [Health; 3] {
        [1, 2, 3].map(|node| Health { open: true, node: Some(node), ..Health::default() })
    }

    #[test]
    fn a_range_goes_to_its_primary_only_if_that_node_is_among_the_addresses() {
        let now = Instant::now();
        assert_eq!(choose(three().into_iter(), Some(3), 0, now), Some(2));
        assert_eq!(choose(three().into_iter(), Some(4), 1, now), Some(1));
    }

    #[test]
    fn an_avoided_primary_is_passed_over_until_its_time_is_up() {
        let mut links = three();
        let now = Instant::now();
        links[2].avoided_until = Some(now + AVOID_FOR);
        assert_eq!(choose(links.into_iter(), Some(3), 2, now), Some(0));
        assert_eq!(choose(links.into_iter(), Some(3), 0, now + AVOID_FOR), Some(2));
    }

    #[test]
    fn a_node_is_given_longer_only_while_it_stores_something() {
        let now = Instant::now();
        let link = Health { stored_at: Some(now), ..Health::default() };
        assert_eq!([link.patience(now), link.patience(now + PATIENCE)], [PATIENCE_WHILE_STORING, PATIENCE]);
    }

    #[test]
    fn when_every_open_link_is_avoided_they_take_turns() {
        let mut links = three();
        let now = Instant::now();
        links[0].avoided_until = Some(now + AVOID_FOR);
        links[1].avoided_until = Some(now + AVOID_FOR / 2);
        links[2].open = false;
        assert_eq!(choose(links.into_iter(), Some(1), 0, now), Some(1));
    }
}
