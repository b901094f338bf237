//! Runs a connection's requests side by side with the loop that admits them, in one task.

use std::{future::poll_fn, pin::pin, sync::Arc, task::ready};

use futures::{
    StreamExt,
    future::{BoxFuture, maybe_done},
};
use parking_lot::Mutex;
use rangelog_runtime::Flights;

/// Takes what is left to do for the requests that have been admitted. Its user bounds how many there are.
///
/// Only the future that [`overlap`] gave it to may push. It is emptied after each poll of that future, so unlike a
/// channel it need not wake the task that is running anyway.
pub(crate) struct InFlight<T>(Arc<Mutex<Vec<BoxFuture<'static, T>>>>);

impl<T> InFlight<T> {
    pub fn push(&self, outcome: impl Future<Output = T> + Send + 'static) {
        self.0.lock().push(Box::pin(outcome));
    }
}

/// Runs `admit` and all that it hands over to their ends, and shows `finish` each outcome as it comes.
pub(crate) async fn overlap<T, A: Future>(
    admit: impl FnOnce(InFlight<T>) -> A,
    mut finish: impl FnMut(T),
) -> A::Output {
    let handed = Arc::default();
    let mut flights = Flights::default();
    let mut admitting = pin!(maybe_done(admit(InFlight(Arc::clone(&handed)))));
    poll_fn(|context| {
        let admitted = admitting.as_mut().poll(context);
        handed.lock().drain(..).for_each(|outcome| flights.push(outcome));
        while let Some(outcome) = ready!(flights.poll_next_unpin(context)) {
            finish(outcome);
        }
        admitted
    })
    .await;
    admitting.take_output().expect("it has ended")
}
