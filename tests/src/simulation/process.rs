//! A simulated process: a tokio executor of its own, whose clock moves only when the simulation says so.
//!
//! Owning the executor is what makes faults whole. Dropping it kills every task, whichever library spawned it, and
//! leaving it alone freezes them all, timers included.

use std::{
    cell::RefCell,
    mem, panic,
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::{
    runtime::{Builder, RngSeed, Runtime},
    task::JoinHandle,
};

/// Polls within one tick after which a process is taken to be spinning, which would otherwise hang the simulation.
const MAX_POLLS_PER_TICK: u64 = 1_000_000;

thread_local! {
    /// Tokio, ractor and the node's own supervisor all catch panics, so only the hook is sure to see one.
    static PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub(super) struct Process {
    executor: Runtime,
    polls: Arc<AtomicU64>,
    /// The time that has passed while it was frozen.
    missed: Duration,
    pub frozen: bool,
}

impl Process {
    pub fn new(seed: u64) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let print = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                PANIC.with_borrow_mut(|first| _ = first.get_or_insert_with(|| info.to_string()));
                print(info);
            }));
        });
        let polls = Arc::new(AtomicU64::new(0));
        let counted = polls.clone();
        let executor = Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()))
            .on_before_task_poll(move |task| {
                let polls = counted.fetch_add(1, Ordering::Relaxed);
                assert!(polls < MAX_POLLS_PER_TICK, "the task spawned at {} spins", task.spawned_at());
            })
            .build()
            .expect("an executor without I/O needs nothing of the system");
        Self { executor, polls, missed: Duration::ZERO, frozen: false }
    }

    /// Makes a future inside the process, where it may spawn tasks and read the clock, and starts it.
    pub fn spawn<F>(&self, make: impl FnOnce() -> F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        self.enter(|| tokio::spawn(make()))
    }

    /// Calls a function inside the process.
    pub fn enter<T>(&self, call: impl FnOnce() -> T) -> T {
        let _inside = self.executor.enter();
        call()
    }

    /// Lets `tick` pass. Fails with the message of the first panic in any task.
    pub fn run(&mut self, tick: Duration) -> Result<(), String> {
        if self.frozen {
            self.missed += tick;
            return Ok(());
        }
        let missed = mem::take(&mut self.missed);
        self.polls.store(0, Ordering::Relaxed);
        PANIC.take();
        self.executor.block_on(async {
            if !missed.is_zero() {
                tokio::time::advance(missed).await;
            }
            tokio::time::sleep(tick).await;
        });
        PANIC.take().map_or(Ok(()), Err)
    }
}
