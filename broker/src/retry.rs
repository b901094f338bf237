//! The pause between attempts at something that a change of metadata may cure.

use std::{sync::Arc, time::Duration};

use rangelog_cluster::{Cluster, Metadata};
use rangelog_peer::RangeId;
use rangelog_runtime::Backoff;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// How long a request waits for a stuck range. It is short, so that clients hear why before they try another node.
const PATIENCE_WHILE_STUCK: Duration = Duration::from_secs(1);

pub(crate) struct Retry {
    began: Instant,
    deadline: Instant,
    backoff: Backoff,
    /// The end of a pause that was begun and dropped.
    resume_at: Option<Instant>,
    cluster: Cluster,
    changes: watch::Receiver<Arc<Metadata>>,
}

impl Retry {
    /// Call this before the first attempt, so that a change of metadata during that attempt is not missed.
    pub fn within(patience: Duration, cluster: &Cluster) -> Self {
        let backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
        let began = Instant::now();
        let deadline = began + patience;
        Self { began, deadline, backoff, resume_at: None, cluster: cluster.clone(), changes: cluster.subscribe() }
    }

    /// Whether to stop waiting for a range, because the cluster has found that it cannot fail over, or because this
    /// node is on the minority side.
    pub fn is_in_vain(&self, range: RangeId) -> bool {
        let metadata = self.cluster.metadata();
        let active = metadata.range(range).and_then(|range| range.active.as_ref());
        self.began.elapsed() >= PATIENCE_WHILE_STUCK
            && active.is_some_and(|it| it.stuck.is_some() || self.cluster.cut_off_from(&it.replicas).is_some())
    }

    /// Waits for new metadata or for the backoff, whichever is first. Returns false, at once, if time has run out.
    /// If the future is dropped, the next call goes on with the same pause.
    pub async fn pause(&mut self) -> bool {
        let now = Instant::now();
        if now >= self.deadline {
            return false;
        }
        let resume_at = *self.resume_at.get_or_insert_with(|| self.deadline.min(now + self.backoff.fail()));
        let is_stopping = matches!(timeout_at(resume_at, self.changes.changed()).await, Ok(Err(_)));
        self.resume_at = None;
        !is_stopping
    }
}
