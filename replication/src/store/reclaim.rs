//! Gives the space of large removed files back a little at a time, while there are writes.
//!
//! A file system frees all of a file's blocks when its last handle closes. If it discards them too, every sync on that
//! disk waits for it, which for a whole segment is many times as long as a round takes.

use std::{sync::Arc, time::Duration};

use rangelog_runtime::disk::File;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::Inner;

const STEP_BYTES: u64 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(2);
/// Any more are freed at once, so that deleting never falls far behind writing.
const MAX_WAITING_FILES: usize = 16;

/// Takes the last handles of removed files.
pub(super) struct Reclaimer(mpsc::Sender<Arc<dyn File>>);

impl Reclaimer {
    /// Gives also what [`run`] takes.
    pub fn new() -> (Self, mpsc::Receiver<Arc<dyn File>>) {
        let (sender, removed) = mpsc::channel(MAX_WAITING_FILES);
        (Self(sender), removed)
    }

    /// It may block. A file that a reader still has must stay whole, and is freed when that reader is done.
    pub fn take(&self, file: Arc<dyn File>) {
        if Arc::strong_count(&file) == 1 && file.size().is_ok_and(|size| size > STEP_BYTES) {
            _ = self.0.try_send(file);
        }
    }
}

pub(super) async fn run(store: Arc<Inner>, mut removed: mpsc::Receiver<Arc<dyn File>>) {
    while let Some(file) = removed.recv().await {
        let mut rest = Some(file);
        while let Some(file) = rest {
            let is_writing = store.throttle.lock().is_writing(Instant::now());
            rest = store.runtime.blocking(move || (is_writing && file.shed(STEP_BYTES)).then_some(file)).await;
            sleep(PAUSE).await;
        }
    }
}
