//! The one budget for what a node holds on behalf of its readers, whatever their protocol.
//!
//! Records are charged for as long as they are in memory: first as fetched batches, and then as an answer that is on
//! its way to one reader. Each stage has half of the budget. A reader waits for room only while it holds nothing of
//! that stage or the later one, so waits form no cycle.
//!
//! While any reader waits there is a **shortage**. Whoever holds what can be fetched again then drops it, and a
//! connection that does not take its answers is closed. So readers that have stalled cannot starve those that read.

use std::sync::Arc;

use bytes::Bytes;
use rangelog_protocol::{Result, batch::Batch};
use rangelog_runtime::Runtime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::decoder::Decoder;

/// One part in this many of each stage is kept for small amounts, so that they need not queue behind large ones.
const RESERVE_DIVISOR: usize = 8;
/// An amount is small if the reserve has room for this many.
const SMALL_AT_ONCE: usize = 8;
/// One read asks for at most one part in this many of what is free, so that a few cannot take it all.
const READ_DIVISOR: usize = 8;
const INFLATIONS_AT_ONCE: usize = 2;

/// A node's memory for readers. Clones share it.
#[derive(Clone)]
pub struct ReadMemory(Arc<Inner>);

struct Inner {
    fetched: Pool,
    answers: Pool,
    /// How many readers are waiting for room.
    waiting: watch::Sender<usize>,
    decoder: Decoder,
    gauge: metrics::Gauge,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    Fetched,
    Answer,
}

struct Pool {
    common: Arc<Semaphore>,
    reserve: Arc<Semaphore>,
    common_bytes: usize,
    reserve_bytes: usize,
}

/// A part of [`ReadMemory`], until it is dropped. The default is an empty one.
#[derive(Debug, Default)]
pub struct Grant(Option<(OwnedSemaphorePermit, metrics::Gauge)>);

impl Drop for Grant {
    fn drop(&mut self) {
        if let Some((permit, gauge)) = &self.0 {
            gauge.decrement(permit.num_permits() as f64);
        }
    }
}

impl Pool {
    fn new(bytes: usize) -> Self {
        let reserve_bytes = bytes / RESERVE_DIVISOR;
        let common_bytes = bytes - reserve_bytes;
        let [common, reserve] = [common_bytes, reserve_bytes].map(|bytes| Arc::new(Semaphore::new(bytes)));
        Self { common, reserve, common_bytes, reserve_bytes }
    }

    fn is_small(&self, bytes: usize) -> bool {
        bytes <= self.reserve_bytes / SMALL_AT_ONCE
    }

    /// An amount that could never fit takes all that there is.
    fn permits(&self, bytes: usize) -> u32 {
        bytes.min(self.common_bytes) as u32
    }

    fn try_take(&self, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let take = |from: &Arc<Semaphore>| from.clone().try_acquire_many_owned(self.permits(bytes)).ok();
        take(&self.common).or_else(|| self.is_small(bytes).then(|| take(&self.reserve))?)
    }

    async fn take(&self, bytes: usize) -> OwnedSemaphorePermit {
        let take = |from: &Arc<Semaphore>| from.clone().acquire_many_owned(self.permits(bytes));
        let taken = tokio::select! {
            biased;
            taken = take(&self.common) => taken,
            taken = take(&self.reserve), if self.is_small(bytes) => taken,
        };
        taken.expect("it is never closed")
    }

    fn used(&self) -> usize {
        self.common_bytes + self.reserve_bytes - self.free()
    }

    fn free(&self) -> usize {
        self.common.available_permits() + self.reserve.available_permits()
    }
}

impl ReadMemory {
    /// A budget of this many bytes.
    pub fn new(runtime: &Runtime, bytes: usize) -> Self {
        Self(Arc::new(Inner {
            fetched: Pool::new(bytes / 2),
            answers: Pool::new(bytes / 2),
            waiting: watch::Sender::default(),
            decoder: Decoder::new(runtime, INFLATIONS_AT_ONCE),
            gauge: runtime.gauge("rangelog_reader_memory_bytes"),
        }))
    }

    /// How many bytes are held, or promised to a reader that waits.
    pub fn used(&self) -> usize {
        self.0.fetched.used() + self.0.answers.used()
    }

    /// Whether a reader is waiting for room.
    pub fn is_short(&self) -> bool {
        *self.0.waiting.borrow() > 0
    }

    /// Returns once [`ReadMemory::is_short`].
    pub async fn shortage(&self) {
        _ = self.0.waiting.subscribe().wait_for(|&waiting| waiting > 0).await;
    }

    /// Waits for room for an answer. The caller may hold fetched batches, but no other answer.
    pub async fn for_answer(&self, bytes: usize) -> Grant {
        self.take(Stage::Answer, bytes).await
    }

    /// Waits for room for an answer of these batches. The room is kept for as long as what is returned.
    pub async fn charge_answer(&self, batches: Vec<Batch>) -> Vec<Batch> {
        let grant = self.for_answer(batches.iter().map(|batch| batch.bytes().len()).sum()).await;
        charged(batches, grant)
    }

    /// Does `work` on the records of these batches, off the threads that run tasks if that may take long. What it
    /// returns must keep no inflated batch alive.
    pub async fn decode<T: Send + 'static>(&self, batches: &[Batch], work: impl FnOnce() -> T + Send + 'static) -> T {
        self.0.decoder.run(batches, work).await
    }

    /// Has `decode` make an answer of these batches and say its size, and finds room for it.
    ///
    /// An answer that does not fit is dropped, and is made again once there is room.
    pub async fn decode_answer<T: Send + 'static>(
        &self,
        batches: &[Batch],
        decode: impl Fn() -> Result<(T, usize)> + Send + Sync + 'static,
    ) -> Result<(T, Grant)> {
        let decode = Arc::new(decode);
        let first_try = {
            let decode = decode.clone();
            let memory = self.clone();
            move || {
                decode().map(|(answer, bytes)| (memory.try_take(Stage::Answer, bytes).map(|it| (answer, it)), bytes))
            }
        };
        let (fitted, bytes) = self.decode(batches, first_try).await?;
        if let Some(fitted) = fitted {
            return Ok(fitted);
        }
        let grant = self.for_answer(bytes).await;
        self.decode(batches, move || Ok((decode()?.0, grant))).await
    }

    /// How much one read may ask for now. It gets one batch in any case.
    pub(super) fn read_limit(&self) -> usize {
        self.0.fetched.free() / READ_DIVISOR
    }

    pub(super) fn try_take(&self, stage: Stage, bytes: usize) -> Option<Grant> {
        self.pool(stage).try_take(bytes).map(|permit| self.grant(permit))
    }

    /// Readers get their room in the order in which they asked.
    pub(super) async fn take(&self, stage: Stage, bytes: usize) -> Grant {
        if let Some(grant) = self.try_take(stage, bytes) {
            return grant;
        }
        let _waiting = Waiting::begin(&self.0.waiting);
        self.grant(Box::pin(self.pool(stage).take(bytes)).await)
    }

    fn pool(&self, stage: Stage) -> &Pool {
        match stage {
            Stage::Fetched => &self.0.fetched,
            Stage::Answer => &self.0.answers,
        }
    }

    fn grant(&self, permit: OwnedSemaphorePermit) -> Grant {
        self.0.gauge.increment(permit.num_permits() as f64);
        Grant(Some((permit, self.0.gauge.clone())))
    }
}

struct Waiting<'a>(&'a watch::Sender<usize>);

impl<'a> Waiting<'a> {
    /// Only the start of a shortage wakes anybody.
    fn begin(count: &'a watch::Sender<usize>) -> Self {
        count.send_if_modified(|count| {
            *count += 1;
            *count == 1
        });
        Self(count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.send_if_modified(|count| {
            *count -= 1;
            false
        });
    }
}

/// The same batches, which keep `grant` until the last slice of them has been dropped.
pub(super) fn charged(batches: Vec<Batch>, grant: Grant) -> Vec<Batch> {
    struct Charged {
        batch: Batch,
        _grant: Arc<Grant>,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            self.batch.bytes()
        }
    }

    let grant = Arc::new(grant);
    let charge = |batch| Batch::from_trusted(Bytes::from_owner(Charged { batch, _grant: grant.clone() }));
    batches.into_iter().map(|batch| charge(batch).expect("it was a batch before")).collect()
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use rangelog_protocol::{NodeLabel, batch::Record};
    use rangelog_runtime::simulation::Machine;

    use super::*;

    /// Each stage has 56,000 bytes for any amount, and 8,000 for amounts up to 1,000.
    fn memory() -> ReadMemory {
        ReadMemory::new(&Machine::new(NodeLabel(1), 0).boot(), 128_000)
    }

    #[tokio::test]
    async fn a_wait_is_a_shortage_and_holds_up_neither_small_amounts_nor_the_other_stage() {
        let memory = memory();
        let stalled = memory.for_answer(usize::MAX).await;
        assert!(!memory.is_short());

        let mut waiting = Box::pin(memory.for_answer(1001));
        assert!((&mut waiting).now_or_never().is_none());
        assert!(memory.shortage().now_or_never().is_some());
        assert!(memory.try_take(Stage::Answer, 1000).is_some());
        assert!(memory.try_take(Stage::Fetched, 56_000).is_some());

        drop(stalled);
        let _granted = waiting.await;
        assert_eq!((memory.is_short(), memory.used()), (false, 1001));
    }

    #[tokio::test]
    async fn batches_are_charged_until_the_last_record_of_them_is_dropped() {
        let memory = memory();
        let batch = Batch::of(&[Record { value: Some("kept".into()), ..Record::default() }], None);
        let batches = charged(vec![batch.clone(), batch], memory.take(Stage::Fetched, 500).await);
        let record = batches[1].records().next();
        drop(batches);
        assert_eq!(memory.used(), 500);
        drop(record);
        assert_eq!(memory.used(), 0);
    }
}
