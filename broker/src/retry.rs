//! The pause between attempts at something that a change of metadata may cure.

use std::{sync::Arc, time::Duration};

use rangelog_cluster::{Cluster, Metadata};
use rangelog_runtime::Backoff;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

pub(crate) struct Retry {
    deadline: Instant,
    backoff: Backoff,
    changes: watch::Receiver<Arc<Metadata>>,
}

impl Retry {
    /// Made before the first attempt, so that a change during it is not missed.
    pub fn within(patience: Duration, cluster: &Cluster) -> Self {
        let backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
        Self { deadline: Instant::now() + patience, backoff, changes: cluster.subscribe() }
    }

    /// Waits for new metadata or for the backoff, whichever is first. Returns false, at once, if time has run out.
    pub async fn pause(&mut self) -> bool {
        let left = self.deadline.saturating_duration_since(Instant::now());
        !left.is_zero() && !matches!(timeout(self.backoff.fail().min(left), self.changes.changed()).await, Ok(Err(_)))
    }
}
