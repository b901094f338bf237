//! What the produce streams share: requests are admitted in order, and answered as their outcomes come.
//!
//! Outcomes are driven by a task of their own, whether or not the client reads them. A client that stops reading thus
//! holds none of the node's room for batches; it only stops its own stream, once [`MAX_UNREAD`] is reached.

use std::sync::Arc;

use futures::{FutureExt, Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::shutting_down;
use crate::overlap::{InFlight, overlap};

/// The most weight of requests that a stream has admitted and whose answers it has not yet sent.
const MAX_UNREAD: usize = 16_384;

/// This many records' positions weigh as much as one batch's result.
pub(super) const RECORDS_PER_WEIGHT: usize = 16;

type Weighed<T> = (T, Option<OwnedSemaphorePermit>);

/// Where a stream's admitted requests go.
pub(super) struct Intake<T> {
    room: Arc<Semaphore>,
    outcomes: InFlight<Weighed<T>>,
}

/// Room for one request's answer.
pub(super) struct Slot<'a, T> {
    intake: &'a Intake<T>,
    permit: Option<OwnedSemaphorePermit>,
}

impl<T: Send + 'static> Intake<T> {
    /// Waits for room for an answer of this weight. Call it before admitting the request.
    pub(super) async fn reserve(&self, weight: usize) -> Slot<'_, T> {
        let permit = self.room.clone().acquire_many_owned(weight.clamp(1, MAX_UNREAD) as u32).await.ok();
        Slot { intake: self, permit }
    }
}

impl<T: Send + 'static> Slot<'_, T> {
    pub(super) fn fill(self, outcome: impl Future<Output = T> + Send + 'static) {
        self.intake.outcomes.push(outcome.map(|answer| (answer, self.permit)));
    }
}

/// The task that runs `admit`, and the answers. If `admit` fails or the node drains, the error follows the last answer.
pub(super) fn pipeline<T, F>(
    draining: CancellationToken,
    admit: impl FnOnce(Intake<T>) -> F,
) -> (impl Future<Output = ()>, impl Stream<Item = Result<T, Status>>)
where
    F: Future<Output = Result<(), Status>>,
{
    let (answers, unread) = mpsc::unbounded_channel();
    let task = async move {
        let room = Arc::new(Semaphore::new(MAX_UNREAD));
        let admitting = |outcomes| draining.run_until_cancelled(admit(Intake { room, outcomes }));
        let admitted = overlap(admitting, |answer| _ = answers.send(Ok(answer))).await;
        // The status has no kind, because a request that draining cut short may have been stored in part.
        if let Err(status) = admitted.unwrap_or_else(|| Err(Status::unavailable(shutting_down().message()))) {
            _ = answers.send(Err(status));
        }
    };
    (task, UnboundedReceiverStream::new(unread).map(|answer| answer.map(|(answer, _room)| answer)))
}

#[cfg(test)]
mod tests {
    use std::{
        future::{pending, ready},
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        time::Duration,
    };

    use tokio::time::{sleep, timeout};

    use super::*;

    const LONG: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_slow_outcome_does_not_hold_back_a_later_one() {
        let (task, mut answers) = pipeline(CancellationToken::new(), async |intake| {
            intake.reserve(1).await.fill(pending());
            intake.reserve(1).await.fill(ready("second"));
            Ok(())
        });
        tokio::spawn(task);
        assert_eq!(timeout(LONG, answers.next()).await.unwrap().unwrap().unwrap(), "second");
    }

    #[tokio::test(start_paused = true)]
    async fn a_client_that_reads_nothing_is_stopped_and_its_outcomes_still_finish() {
        static FINISHED: AtomicUsize = AtomicUsize::new(0);
        let (task, mut answers) = pipeline(CancellationToken::new(), async |intake| {
            for _ in 0..10 {
                intake.reserve(MAX_UNREAD / 4).await.fill(async { FINISHED.fetch_add(1, Relaxed) });
            }
            Ok(())
        });
        tokio::spawn(task);
        sleep(LONG).await;
        assert_eq!(FINISHED.load(Relaxed), 4);

        answers.next().await;
        sleep(LONG).await;
        assert_eq!(FINISHED.load(Relaxed), 5);
    }

    #[tokio::test(start_paused = true)]
    async fn draining_answers_what_was_admitted_before_it_ends_the_stream() {
        let draining = CancellationToken::new();
        let (task, answers) = pipeline(draining.clone(), async |intake| {
            intake.reserve(1).await.fill(sleep(LONG));
            pending().await
        });
        tokio::spawn(task);
        sleep(LONG / 2).await;
        draining.cancel();
        let answers: Vec<_> = answers.map(|answer| answer.map_err(|status| status.code())).collect().await;
        assert_eq!(answers, [Ok(()), Err(tonic::Code::Unavailable)]);
    }
}
