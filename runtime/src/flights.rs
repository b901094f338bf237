//! A set of futures that is cheap while it holds only one, as it does for a client that waits for each answer.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures::{FutureExt, Stream, StreamExt, stream::FuturesUnordered};

/// Yields the outputs of its futures as they come, and `None` whenever it is empty.
///
/// `FuturesUnordered` allocates for each future, and wakes its own task whenever it has polled all that it holds. With
/// one future that is every time, which doubles the polls of the task.
pub struct Flights<F> {
    first: Option<F>,
    others: Option<FuturesUnordered<F>>,
}

impl<F> Default for Flights<F> {
    fn default() -> Self {
        Self { first: None, others: None }
    }
}

impl<F> Flights<F> {
    /// Adds a future, which makes no progress until the set is polled again.
    pub fn push(&mut self, future: F) {
        if self.is_empty() { self.first = Some(future) } else { self.others.get_or_insert_default().push(future) }
    }

    /// How many futures have yet to finish.
    pub fn len(&self) -> usize {
        usize::from(self.first.is_some()) + self.others.as_ref().map_or(0, FuturesUnordered::len)
    }

    /// Whether all have finished.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<F: Future + Unpin> Stream for Flights<F> {
    type Item = F::Output;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<F::Output>> {
        if let Some(Poll::Ready(output)) = self.first.as_mut().map(|first| first.poll_unpin(context)) {
            self.first = None;
            return Poll::Ready(Some(output));
        }
        match self.others.as_mut().map_or(Poll::Ready(None), |others| others.poll_next_unpin(context)) {
            Poll::Ready(None) if self.first.is_some() => Poll::Pending,
            polled => polled,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{future::poll_fn, time::Duration};

    use tokio::time::sleep;

    use super::*;

    fn after(seconds: u64) -> impl Future<Output = u64> + Unpin {
        Box::pin(sleep(Duration::from_secs(seconds)).map(move |()| seconds))
    }

    #[tokio::test(start_paused = true)]
    async fn outputs_come_as_they_are_ready_whichever_future_was_first() {
        for seconds in [[1, 2, 3], [2, 3, 1], [3, 1, 2]] {
            let mut flights = Flights::default();
            seconds.into_iter().for_each(|seconds| flights.push(after(seconds)));
            assert_eq!(flights.len(), 3);
            assert_eq!(flights.collect::<Vec<_>>().await, [1, 2, 3]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_future_costs_no_needless_poll() {
        let mut flights = Flights::default();
        let mut polls = 0;
        flights.push(after(1));
        let counted = poll_fn(|context| {
            polls += 1;
            flights.poll_next_unpin(context)
        });
        assert_eq!((counted.await, polls), (Some(1), 2));
    }
}
