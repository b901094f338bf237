//! The task behind a subscription. It keeps one stream open, through whichever node answers, and always reads it, so
//! that a recall is heard of while the user is busy.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use rangelog_protocol::{Error, ErrorKind, Result, api};
use tokio::{
    sync::{Notify, mpsc},
    time::{Instant, sleep},
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status, Streaming};

use super::state::State;
use crate::{Client, client::pause_after, connection::Connection};

/// A stream that has lasted this long was a good one, and its successor is opened without a pause.
const STABLE_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Shared {
    pub state: Mutex<State>,
    pub wake_user: Notify,
    pub wake_driver: Notify,
}

pub(super) struct Call {
    /// Dropping it closes our side of the stream.
    requests: Option<mpsc::Sender<api::SubscribeRequest>>,
    responses: Streaming<api::SubscribeResponse>,
}

/// Opens a stream, which counts only once the node has said something.
pub(super) async fn connect(client: &Client, shared: &Shared) -> Result<Call> {
    let open = shared.state.lock().opening();
    let (call, first) = client.query(|to| attempt(to, open.clone())).await?;
    shared.receive(first).map(|()| call)
}

async fn attempt(to: Connection, open: api::Subscription) -> Result<Response<(Call, api::SubscribeResponse)>, Status> {
    let (requests, outgoing) = mpsc::channel(1);
    _ = requests.try_send(api::SubscribeRequest { open: Some(open), ..Default::default() });
    let mut responses = to.subscriptions().subscribe(ReceiverStream::new(outgoing)).await?.into_inner();
    let first = responses.message().await?.ok_or_else(ended)?;
    Ok(Response::new((Call { requests: Some(requests), responses }, first)))
}

pub(super) async fn drive(client: Client, shared: Arc<Shared>, mut call: Call) {
    let mut failures = 0;
    let outcome = loop {
        let opened = Instant::now();
        let error = match exchange(call, &shared).await {
            Err(error) if error.kind().is_transient() || error.kind() == ErrorKind::RangeLost => error,
            outcome => break outcome,
        };
        tracing::debug!(%error, "a subscription's stream broke");
        shared.state.lock().on_broken();
        failures = if opened.elapsed() < STABLE_AFTER { failures + 1 } else { 0 };
        if failures > 0 {
            sleep(pause_after(failures)).await;
        }
        match Box::pin(connect(&client, &shared)).await {
            Ok(next) => call = next,
            Err(error) => break Err(error),
        }
    };
    let mut state = shared.state.lock();
    // A member loses its ranges, so it drops what it has buffered. Outside a group, that is still handed out.
    if state.is_member() {
        state.on_broken();
    }
    state.outcome = Some(outcome);
    shared.wake_user.notify_one();
}

/// Returns `Ok` only if the subscription was closed.
async fn exchange(Call { mut requests, mut responses }: Call, shared: &Shared) -> Result<()> {
    loop {
        let (has_news, is_closing) = {
            let state = shared.state.lock();
            (state.has_news, state.is_closing)
        };
        requests.take_if(|_| is_closing && !has_news);
        let room = async { requests.as_ref()?.reserve().await.ok() };
        tokio::select! {
            biased;
            Some(room) = room, if has_news => {
                if let Some(news) = shared.state.lock().take_news() {
                    room.send(news);
                }
            }
            response = responses.message() => match response? {
                Some(response) => shared.receive(response)?,
                None if is_closing => return Ok(()),
                None => return Err(ended()),
            },
            () = shared.wake_driver.notified() => {}
        }
    }
}

impl Shared {
    fn receive(&self, response: api::SubscribeResponse) -> Result<()> {
        response.event.map_or(Ok(()), |event| self.state.lock().on_event(event))?;
        self.wake_user.notify_one();
        Ok(())
    }
}

fn ended() -> Error {
    ErrorKind::Unavailable.error("the node ended the subscription")
}
