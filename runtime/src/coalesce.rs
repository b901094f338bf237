//! Lets many callers share one call, while each still gets an answer newer than its question.
//!
//! Invariant: a caller never joins a call that has already started. Freshness (R9) depends on it.

use std::sync::Arc;

use futures::{
    FutureExt,
    channel::oneshot,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;

use crate::Runtime;

/// Makes one call at a time. Questions that arrive meanwhile are merged into one `Q`, and share the next answer `A`.
pub struct Coalescer<Q, A>(Arc<Inner<Q, A>>);

struct Inner<Q, A> {
    runtime: Runtime,
    call: Box<dyn Fn(Q) -> BoxFuture<'static, A> + Send + Sync>,
    state: Mutex<State<Q, A>>,
}

struct State<Q, A> {
    next: Option<Next<Q, A>>,
    running: bool,
}

struct Next<Q, A> {
    question: Q,
    reply: oneshot::Sender<A>,
    answer: Shared<oneshot::Receiver<A>>,
}

impl<Q, A> Clone for Coalescer<Q, A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<Q: Default + Send + 'static, A: Clone + Send + Sync + 'static> Coalescer<Q, A> {
    /// Answers questions with `call`, which must limit its own time. No task runs while nobody asks.
    pub fn new<F>(runtime: &Runtime, call: impl Fn(Q) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = A> + Send + 'static,
    {
        Self(Arc::new(Inner {
            runtime: runtime.clone(),
            call: Box::new(move |question| call(question).boxed()),
            state: Mutex::new(State { next: None, running: false }),
        }))
    }

    /// Adds to the next call's question. The call is made even if the returned future is dropped.
    pub fn ask<F: FnOnce(&mut Q)>(&self, add: F) -> BoxFuture<'static, A> {
        let mut state = self.0.state.lock();
        let next = state.next.get_or_insert_with(|| {
            let (reply, answer) = oneshot::channel();
            Next { question: Q::default(), reply, answer: answer.shared() }
        });
        add(&mut next.question);
        let answer = next.answer.clone();
        let idle = !std::mem::replace(&mut state.running, true);
        drop(state);
        if idle {
            self.0.runtime.spawn("shared call", self.clone().drain());
        }
        Box::pin(async move {
            match answer.await {
                Ok(answer) => answer,
                // The node is stopping, and the caller with it.
                Err(oneshot::Canceled) => std::future::pending().await,
            }
        })
    }

    async fn drain(self) {
        while let Some(next) = self.take_next() {
            _ = next.reply.send((self.0.call)(next.question).await);
        }
    }

    fn take_next(&self) -> Option<Next<Q, A>> {
        let mut state = self.0.state.lock();
        state.running = state.next.is_some();
        state.next.take()
    }
}
