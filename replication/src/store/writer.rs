//! The task that turns queued entries into rounds: one buffer and mostly one sync each, however many segments they are
//! for, and a sync for each of the few files that take bulk data directly.
//!
//! Invariant: an entry counts as synced only after its round's sync has succeeded (R3), and a round never reaches the
//! part of the ring that the durable catalog still needs.

use std::{io, sync::Arc, time::Duration};

use rangelog_runtime::Watchdog;
use tokio::{task::yield_now, time::Instant};

use super::{Inner, Progress, journal::Journal, round::Rounds, state::Queued};

/// With this few files to sync a checkpoint is cheap. Making it early keeps it small, and so keeps the disk from
/// being busy with it for long.
const FEW_COPIES: usize = 64;
/// After this long without a write, the memory is given back. After five times as long, the journal is emptied.
const QUIET_PERIOD: Duration = Duration::from_secs(1);

pub(super) async fn run(store: Arc<Inner>, journal: Journal) -> io::Result<()> {
    let rounds = Rounds::new(store.files.clone(), journal);
    let mut writer = Writer { store, rounds, watchdog: Watchdog::default(), intake: 0 };
    loop {
        writer.store.queued.notified().await;
        loop {
            writer.drain().await?;
            if !writer.stays_quiet(QUIET_PERIOD / 20).await {
                continue;
            }
            writer.store.stopwatch.time(writer.rounds.confirm_last_round()).await?;
            if !writer.stays_quiet(QUIET_PERIOD).await {
                continue;
            }
            writer.store.flushed(writer.intake).await;
            writer.store.state.lock().evict(writer.intake, 0);
            if writer.stays_quiet(QUIET_PERIOD * 4).await {
                writer.store.wants_checkpoint.notify_one();
                break;
            }
        }
    }
}

struct Writer {
    store: Arc<Inner>,
    rounds: Rounds,
    watchdog: Watchdog,
    intake: u64,
}

impl Writer {
    async fn drain(&mut self) -> io::Result<()> {
        loop {
            if std::mem::take(&mut self.store.state.lock().is_journal_damaged) {
                self.mend_journal().await?;
            }
            let config = &self.store.config;
            let plan = self.store.state.lock().take_round(config.round_bytes(), config.bypass_bytes);
            if plan.queued.is_empty() {
                return Ok(());
            }
            self.wait_for_room(plan.room).await;
            let free_bytes = config.capacity() - (self.intake - self.store.checkpointed_intake());
            let began = Instant::now();
            let (round, head) = self.store.stopwatch.time(self.rounds.store(plan, free_bytes)).await?;
            self.on_synced(round, head, began.elapsed());
            // Lets the tasks that waited for this round queue their next appends in time for the next one.
            yield_now().await;
        }
    }

    fn on_synced(&mut self, round: Vec<Queued>, head: u64, took: Duration) {
        let Progress { flushed, checkpointed, .. } = *self.store.progress.borrow();
        let memory = self.store.config.memory_bytes;
        let mut state = self.store.state.lock();
        let (records, urgent) = state.apply(round, head);
        let before = std::mem::replace(&mut self.intake, state.intake);
        state.evict(flushed, memory / 2);
        let per_lap = if state.dirty.len() <= FEW_COPIES { 4 } else { 2 };
        let should_flush = urgent || state.is_worth_a_flush();
        let synced = state.synced_entries;
        drop(state);
        self.store.throttle.lock().on_round(self.intake - before, took, Instant::now());
        self.store.progress.send_modify(|progress| progress.synced = synced);
        self.store.stored_records.increment(records);

        // Only the round that crosses a threshold asks, or a needless flush or checkpoint would follow each.
        let crosses = |step: u64| before / step.max(1) != self.intake / step.max(1);
        if should_flush || crosses(memory / 4) {
            self.store.wants_flush.notify_one();
        }
        let step = self.store.config.capacity() / per_lap;
        if crosses(step) && self.intake - checkpointed >= step / 2 {
            self.store.wants_checkpoint.notify_one();
        }
    }

    async fn wait_for_room(&self, room: u64) {
        self.store.flushed(self.intake.saturating_sub(self.store.config.memory_bytes)).await;
        self.store.checkpointed((self.intake + room).saturating_sub(self.store.config.capacity())).await;
    }

    /// A checkpoint takes its data from memory, and leaves nothing in the journal that a start would need.
    async fn mend_journal(&mut self) -> io::Result<()> {
        self.store.checkpointed(self.intake).await;
        self.rounds.begin_again().await
    }

    async fn stays_quiet(&mut self, period: Duration) -> bool {
        self.watchdog.within(period, self.store.queued.notified()).await.is_none()
    }
}
