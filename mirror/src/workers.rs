//! Runs this node's share of each running mirror, and keeps what is in its way.

use std::{collections::BTreeMap, future::ready, sync::Arc, time::Duration};

use futures::FutureExt;
use parking_lot::Mutex;
use rangelog_peer::{
    Peers, RangeId,
    messages::control::{MirrorPhase, MirrorProblemsReply, MirrorProblemsRequest, MirrorSource},
};
use rangelog_protocol::Result;
use rangelog_runtime::{Runtime, WarningLimiter};
use tokio::time::{Instant, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{
    Mirrors,
    positions::{Copied, readers},
    source::Source,
    status::{measure, total_lag},
    topics::survey,
};

/// The least pause between the leader's looks at the source's topics and groups.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);
/// The pause is also this many times as long as the look took, so that a large source is not kept busy.
const PAUSE_PER_LOOK: u32 = 3;
const MAX_FOLLOW_INTERVAL: Duration = Duration::from_secs(20);
/// A problem that has not been met again for this long was one of work that has moved to another node.
const PROBLEM_LIFETIME: Duration = Duration::from_secs(60);
const MAX_PROBLEMS: usize = 64;

/// What a node knows of a mirror without asking anyone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Health {
    /// The mirror.
    pub name: Arc<str>,
    /// Its lag at the leader's last look. Other nodes have none.
    pub lag: Option<u64>,
    /// Its failed topics, and what has lately been in this node's way.
    pub problems: usize,
}

/// The work that a problem is in the way of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Login,
    Topics,
    Groups,
    Leaders,
    Range(RangeId),
}

/// This node's share of one mirror.
pub(crate) struct Worker {
    pub mirror: Arc<str>,
    source: MirrorSource,
    problems: Mutex<BTreeMap<Subject, (Instant, String)>>,
    lag: Mutex<Option<u64>>,
    warnings: WarningLimiter,
}

#[derive(Default)]
pub(crate) struct Workers(Mutex<BTreeMap<Arc<str>, Arc<Worker>>>);

impl Workers {
    pub fn serve(peers: &Peers) -> Arc<Self> {
        let workers = Arc::new(Self::default());
        let asked = workers.clone();
        peers.handle(move |_, MirrorProblemsRequest { name }| {
            let problems = asked.0.lock().get(name.as_str()).map(|worker| worker.problems());
            ready(Ok(MirrorProblemsReply { problems: problems.unwrap_or_default() }))
        });
        workers
    }
}

impl Worker {
    /// Keeps a failure to be shown, until the same work succeeds.
    pub fn note<T>(&self, subject: Subject, outcome: Result<T>) -> Option<T> {
        let mut problems = self.problems.lock();
        problems.remove(&subject);
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        if self.warnings.is_due() {
            tracing::warn!(mirror = &*self.mirror, error = error.message(), "the mirror is held up, and tries again");
        }
        problems.retain(|_, (met, _)| met.elapsed() < PROBLEM_LIFETIME);
        if problems.len() < MAX_PROBLEMS {
            problems.insert(subject, (Instant::now(), error.to_string()));
        }
        None
    }

    /// The work has moved to another node.
    pub fn forget(&self, subject: Subject) {
        self.problems.lock().remove(&subject);
    }

    fn problems(&self) -> Vec<String> {
        let problems = self.problems.lock();
        problems
            .values()
            .filter(|(met, _)| met.elapsed() < PROBLEM_LIFETIME)
            .map(|(_, problem)| problem.clone())
            .collect()
    }
}

/// Runs `task` until the guard is dropped.
pub(crate) fn spawn_guarded(
    runtime: &Runtime,
    name: &'static str,
    task: impl Future<Output = ()> + Send + 'static,
) -> DropGuard {
    let stop = CancellationToken::new();
    runtime.spawn(name, stop.clone().run_until_cancelled_owned(task).map(drop));
    stop.drop_guard()
}

impl Mirrors {
    /// Of each running mirror.
    pub fn health(&self) -> Vec<Health> {
        let metadata = self.cluster.metadata();
        let health = |worker: &Arc<Worker>| {
            let topics = metadata.mirror(&worker.mirror).into_iter().flat_map(|mirror| mirror.topics.values());
            let failed = topics.filter(|topic| topic.failure.is_some()).count();
            Health { name: worker.mirror.clone(), lag: *worker.lag.lock(), problems: failed + worker.problems().len() }
        };
        self.workers.0.lock().values().map(health).collect()
    }

    pub(crate) async fn keep_workers(self) {
        let mut changes = self.cluster.subscribe();
        let mut running = BTreeMap::<Arc<str>, (Arc<Worker>, DropGuard)>::new();
        loop {
            let metadata = changes.borrow_and_update().clone();
            let wanted = metadata.mirrors().filter(|mirror| mirror.phase == MirrorPhase::Running);
            let wanted = BTreeMap::from_iter(wanted.map(|mirror| (&mirror.name, &mirror.source)));
            running.retain(|name, (worker, _)| wanted.get(name) == Some(&&worker.source));
            for (name, source) in wanted {
                running.entry(name.clone()).or_insert_with(|| {
                    let worker = Arc::new(Worker {
                        mirror: name.clone(),
                        source: source.clone(),
                        problems: Mutex::default(),
                        lag: Mutex::default(),
                        warnings: WarningLimiter::default(),
                    });
                    (worker.clone(), spawn_guarded(&self.runtime, "mirror", self.clone().work(worker)))
                });
            }
            *self.workers.0.lock() = running.iter().map(|(name, (worker, _))| (name.clone(), worker.clone())).collect();
            drop(metadata);
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn work(self, worker: Arc<Worker>) {
        let source = loop {
            match worker.note(Subject::Login, Source::new(&self.runtime, &worker.source).await) {
                Some(source) => break source,
                None => sleep(MAX_FOLLOW_INTERVAL).await,
            }
        };
        tokio::join!(biased; self.copy(&worker, source.fork()), self.follow(&worker, source));
    }

    /// The leader's part. Two nodes may do it at once without harm.
    async fn follow(&self, worker: &Worker, mut source: Source) {
        let mut copied = Copied::new();
        loop {
            let began = Instant::now();
            if self.cluster.leader() == Some(self.cluster.me()) {
                worker.note(Subject::Topics, self.follow_topics(&mut source, &worker.mirror).await);
                worker.note(Subject::Groups, self.follow_groups(worker, &mut source, &mut copied).await);
            } else {
                [Subject::Topics, Subject::Groups].into_iter().for_each(|subject| worker.forget(subject));
                *worker.lag.lock() = None;
                copied.clear();
            }
            sleep((began.elapsed() * PAUSE_PER_LOOK).clamp(FOLLOW_INTERVAL, MAX_FOLLOW_INTERVAL)).await;
        }
    }

    async fn follow_groups(&self, worker: &Worker, source: &mut Source, copied: &mut Copied) -> Result<()> {
        let metadata = self.cluster.metadata();
        let mirror = metadata.mirror(&worker.mirror)?;
        let survey = survey(source, &metadata, mirror).await.inspect_err(|_| *worker.lag.lock() = None)?;
        let readers = readers(source, &survey, &metadata, mirror, false).await;
        let ends = self.ends(&metadata, mirror).await;
        let lag = total_lag(&measure(source, &survey, &metadata, mirror, &ends).await);
        *worker.lag.lock() = lag;
        self.copy_positions(source, readers, &ends, copied).await
    }
}
