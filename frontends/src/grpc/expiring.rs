//! Takes no more of a call's request once its token has expired, since a call shows its token only when it begins.
//!
//! What has been admitted by then is still answered, so a stream of produces ends with no outcome in doubt.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use hyper::{
    Request,
    body::{Body, Frame},
};
use rangelog_access::Principal;
use rangelog_protocol::{Error, ErrorKind};
use tokio::time::{Instant, Sleep, sleep_until};
use tonic::Status;

/// The body of a request.
pub(super) struct Expiring<B> {
    body: B,
    expiry: Option<Pin<Box<Sleep>>>,
}

pub(super) fn apply<B>(request: Request<B>) -> Request<Expiring<B>> {
    let expires = request.extensions().get().and_then(Principal::expires);
    request.map(|body| Expiring { body, expiry: expires.map(|expires| Box::pin(sleep_until(expires))) })
}

/// Returns when the caller's token expires. It ends a stream of answers, which may outlast its request's body.
pub(super) async fn expiry(who: &Principal) -> Error {
    match who.expires() {
        Some(expires) => Box::pin(sleep_until(expires)).await,
        None => std::future::pending().await,
    }
    expired()
}

/// The error is transient, so that a client calls again with its newest token. An expired one then fails the login.
fn expired() -> Error {
    ErrorKind::Unavailable.error("the token with which this call began has expired; call again with a new one")
}

impl<B: Body<Data = Bytes, Error = Status> + Unpin> Body for Expiring<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let Self { body, expiry } = self.get_mut();
        if let Some(expiry) = expiry
            && (expiry.deadline() <= Instant::now() || expiry.as_mut().poll(context).is_ready())
        {
            return Poll::Ready(Some(Err(expired().into())));
        }
        Pin::new(body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
