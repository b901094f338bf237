//! Bounds the memory of large messages, of which tonic limits each one but not how many there are.
//!
//! A call that does not fit is refused rather than made to wait: calls that wait would fill their connection's window,
//! and so stop the ones that they are waiting for.

use std::{
    convert::Infallible,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use hyper::{
    Request, Response,
    body::{Body, Frame},
};
use rangelog_protocol::ErrorKind;
use tonic::{Status, service::Routes};
use tower::ServiceExt;

/// The budget for all of a node's requests that are being received, or have not been admitted yet.
pub(super) const REQUEST_BYTES: usize = 96 << 20;
/// The budget for one connection's answers to reads that have not been sent yet. The rest of the node's memory for
/// readers is left to other connections.
pub(super) const RESPONSE_BYTES: usize = 64 << 20;
/// A call is never refused for this much, so that small ones get through an overload.
const FREE_BYTES: usize = 64 << 10;
/// What precedes each gRPC message: a compression flag and a length.
pub(super) const PREFIX_LEN: usize = 5;

#[derive(Clone)]
pub(super) struct Budget {
    used: Arc<AtomicUsize>,
    limit: usize,
}

/// One call's part of a budget, until it is dropped.
pub(super) struct Charge {
    budget: Budget,
    bytes: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { used: Arc::default(), limit }
    }

    /// A charge of this many bytes, if they fit.
    pub fn try_charge(&self, bytes: usize) -> Option<Charge> {
        Some(self.charge()).filter(|charge| charge.add(bytes))
    }

    fn charge(&self) -> Charge {
        Charge { budget: self.clone(), bytes: AtomicUsize::new(0) }
    }
}

impl Charge {
    /// Charges `bytes`, and says whether they fit. Any amount fits if the call has the budget to itself.
    fn add(&self, bytes: usize) -> bool {
        let own = self.bytes.fetch_add(bytes, Relaxed) + bytes;
        let all = self.budget.used.fetch_add(bytes, Relaxed) + bytes;
        own <= FREE_BYTES || all <= self.budget.limit.max(own)
    }

    fn reduce_to(&self, bytes: usize) {
        let before = self.bytes.fetch_min(bytes, Relaxed);
        self.budget.used.fetch_sub(before.saturating_sub(bytes), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.reduce_to(0);
    }
}

/// Answers one call, within the node's budget for `requests`.
pub(super) async fn call<B: Body<Data = Bytes, Error = Status> + Send + Unpin + 'static>(
    routes: Routes,
    request: Request<B>,
    requests: Budget,
) -> Result<Response<tonic::body::Body>, Infallible> {
    // A call with one answer keeps its charge until then, although its body is dropped as soon as it is read.
    let account = Arc::new(Account { charge: requests.charge(), is_stream: AtomicBool::new(false) });
    let response = routes
        .oneshot(request.map(|body| Incoming { body, account: account.clone(), framing: Framing::default() }))
        .await?;
    account.is_stream.store(true, Relaxed);
    Ok(response)
}

struct Account {
    charge: Charge,
    /// The answer has begun. From then on, a further message is asked for only when the last has been admitted.
    is_stream: AtomicBool,
}

struct Incoming<B> {
    body: B,
    account: Arc<Account>,
    framing: Framing,
}

impl<B: Body<Data = Bytes, Error = Status> + Unpin> Body for Incoming<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.account.is_stream.load(Relaxed) {
            self.account.charge.reduce_to(self.framing.partial);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
            self.framing.advance(data);
            if !self.account.charge.add(data.len()) {
                let why = "this node is receiving too many large requests at once; send fewer, and try again";
                return Poll::Ready(Some(Err(ErrorKind::Overloaded.error(why).into())));
            }
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

/// Follows the boundaries between messages.
#[derive(Default)]
pub(super) struct Framing {
    /// How much has come of a message that is not whole yet.
    partial: usize,
    /// That message's length, once its prefix has come.
    length: u32,
}

impl Framing {
    /// How many bytes are left of the prefix, or after it, of the message.
    pub fn next_part(&self) -> usize {
        if self.partial < PREFIX_LEN {
            PREFIX_LEN - self.partial
        } else {
            PREFIX_LEN + self.length as usize - self.partial
        }
    }

    /// The length of the message, if `data` is the rest of its prefix.
    pub fn length_ending_with(&self, data: &[u8]) -> Option<usize> {
        let length = || data.iter().fold(self.length, |length, &byte| length << 8 | u32::from(byte)) as usize;
        (!data.is_empty() && self.partial + data.len() == PREFIX_LEN).then(length)
    }

    pub fn advance(&mut self, mut data: &[u8]) {
        while !data.is_empty() {
            if self.partial < PREFIX_LEN {
                // The flag is shifted out by the four bytes after it.
                self.length = self.length << 8 | u32::from(data.get_u8());
                self.partial += 1;
            } else {
                let taken = data.len().min(self.next_part());
                data.advance(taken);
                self.partial += taken;
            }
            if self.partial == PREFIX_LEN + self.length as usize {
                *self = Self::default();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_call_is_refused_and_only_while_others_use_the_budget() {
        let budget = Budget::new(1 << 20);
        let alone = budget.charge();
        assert!(alone.add(2 << 20));
        assert_eq!([budget.charge().add(FREE_BYTES), budget.charge().add(FREE_BYTES + 1)], [true, false]);
        alone.reduce_to(1 << 19);
        assert!(budget.charge().add(1 << 19));
        drop(alone);
        assert_eq!(budget.used.load(Relaxed), 0);
    }

    #[test]
    fn boundaries_are_found_however_the_bytes_are_cut() {
        let message = |len: u32| [&[1][..], &len.to_be_bytes(), &vec![7; len as usize]].concat();
        let bytes = [message(300), message(0), message(2), message(9)[..8].to_vec()].concat();
        for size in 1..bytes.len() {
            let mut framing = Framing::default();
            bytes.chunks(size).for_each(|chunk| framing.advance(chunk));
            assert_eq!((framing.partial, framing.length), (8, 9), "in chunks of {size}");

            let mut framing = Framing::default();
            let mut lengths = Vec::new();
            for mut chunk in bytes.chunks(size) {
                while !chunk.is_empty() {
                    let part = chunk.split_off(..framing.next_part().min(chunk.len())).unwrap();
                    lengths.extend(framing.length_ending_with(part));
                    framing.advance(part);
                }
            }
            assert_eq!(lengths, [300, 0, 2, 9], "in chunks of {size}");
        }
    }
}
