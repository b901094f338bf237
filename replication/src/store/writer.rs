//! The task that turns queued entries into rounds: one buffer and one sync each, however many segments they are for.
//!
//! Invariant: an entry counts as synced only after its round's sync has succeeded (R3), and a round never reaches the
//! part of the ring that the durable catalog still needs.

use std::{io, sync::Arc};

use tokio::time::timeout;

use super::{
    Inner,
    journal::{Entry, Journal},
};

/// With this few files to sync a checkpoint is cheap. Making it early keeps it small, and so keeps the disk from
/// being busy with it for long.
const FEW_COPIES: usize = 64;

pub(super) async fn run(store: Arc<Inner>, journal: Journal) -> io::Result<()> {
    let mut writer = Writer { store, journal, head: 0, filled: 0, synced: 0 };
    let quiet = writer.store.config.quiet_period;
    loop {
        writer.store.queued.notified().await;
        loop {
            writer.drain().await?;
            if !writer.stays_quiet(quiet / 20).await {
                continue;
            }
            writer.confirm_last_round().await?;
            if !writer.stays_quiet(quiet).await {
                continue;
            }
            writer.store.flushed(writer.head).await;
            writer.store.state.lock().evict(writer.head, 0);
            if writer.stays_quiet(quiet * 4).await {
                writer.store.wants_checkpoint.notify_one();
                break;
            }
        }
    }
}

struct Writer {
    store: Arc<Inner>,
    journal: Journal,
    head: u64,
    filled: u64,
    synced: u64,
}

impl Writer {
    async fn drain(&mut self) -> io::Result<()> {
        loop {
            let (queued, room) = self.store.state.lock().take_round(self.store.config.round_bytes());
            if queued.is_empty() {
                return Ok(());
            }
            self.wait_for_room(room).await;

            let (store, journal, head, filled) = (self.store.clone(), self.journal.clone(), self.head, self.filled);
            let write = move || {
                let entries: Vec<Entry> = queued.iter().map(|queued| queued.entry).collect();
                // The copy frees the buffers that the frames came in, and is what readers are served from.
                let round = journal.ring.round(head, &entries, queued.iter().map(|queued| &queued.frames));
                drop(queued);
                let filled = journal.fill_ahead(&round, filled)?;
                journal.write_round(&round)?;
                journal.sync(&store.files)?;
                io::Result::Ok((entries, round, filled))
            };
            let (entries, round, filled) = self.store.runtime.blocking(write).await?;
            (self.head, self.filled, self.synced) = (round.header.end(), filled, self.synced + entries.len() as u64);

            let (flushed, checkpointed) = self.store.positions();
            let memory = self.store.config.memory_bytes;
            let mut state = self.store.state.lock();
            let (records, urgent) = state.apply(&entries, &round);
            state.evict(flushed, memory / 2);
            let share = if state.dirty.len() <= FEW_COPIES { 4 } else { 2 };
            drop(state);
            self.store.progress.send_modify(|progress| progress.synced = self.synced);
            self.store.stored_records.increment(records);

            // Only the round that crosses a mark asks, or a flush or checkpoint would be followed by a needless one.
            let crosses = |step: u64| head / step.max(1) != self.head / step.max(1);
            if urgent || crosses(memory / 4) {
                self.store.wants_flush.notify_one();
            }
            let step = self.journal.ring.capacity / share;
            if crosses(step) && self.head - checkpointed >= step / 2 {
                self.store.wants_checkpoint.notify_one();
            }
        }
    }

    async fn wait_for_room(&self, room: u64) {
        self.store.flushed(self.head.saturating_sub(self.store.config.memory_bytes)).await;
        let needed = (self.head + room).saturating_sub(self.journal.ring.capacity);
        if self.store.positions().1 < needed {
            self.store.wants_checkpoint.notify_one();
            self.store.reached(|progress| progress.checkpointed >= needed).await;
        }
    }

    async fn stays_quiet(&self, period: std::time::Duration) -> bool {
        timeout(period, self.store.queued.notified()).await.is_err()
    }

    /// Lets the stamp say that the last round was synced, so that damage to it is not mistaken for a torn write.
    /// It needs no sync of its own: either stamp is true.
    async fn confirm_last_round(&self) -> io::Result<()> {
        let (journal, head) = (self.journal.clone(), self.head);
        self.store.runtime.blocking(move || journal.write(head, &journal.ring.stamp(head, head))).await
    }
}
