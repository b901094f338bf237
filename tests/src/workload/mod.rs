//! Producers and readers that keep a topic busy through the real client, on a simulated clock or the real one.
//!
//! They take every error in their stride. What matters is the history that they leave, which the checker judges.

mod consumers;
mod witness;

use std::time::Duration;

pub use consumers::Consumers;
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rangelog_client::{Client, Result};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};
pub use witness::{Subject, Witness, Writer};

use crate::{
    actors::{RETRY_PAUSE, halt, persist},
    checker::{Violations, check},
    history::Action,
};

/// Records of one producer and range that may await their answers. The other ranges go on while one is stuck.
const MAX_UNANSWERED: usize = 24;

/// How hard a workload pushes.
#[derive(Clone, Debug)]
pub struct Load {
    /// Fixes its choices.
    pub seed: u64,
    /// How many producers there are. They take the clients in turn.
    pub producers: usize,
    /// The mean pause between one producer's bursts of records. Readers are slower.
    pub pace: Duration,
    /// The size of the largest record. Most are far smaller.
    pub record_bytes: usize,
    /// Whether to delete old records now and then.
    pub trims: bool,
}

impl Default for Load {
    fn default() -> Self {
        Self { seed: 0, producers: 3, pace: Duration::from_millis(40), record_bytes: 4096, trims: false }
    }
}

/// Running producers and readers. Dropping it stops them.
pub struct Workload {
    witnesses: Vec<Witness>,
    actors: JoinSet<()>,
}

impl Workload {
    /// Starts to load the topic. Give it first a client of all nodes, then one of each node, so that every node is
    /// asked even while it is cut off from the others.
    pub fn start(subject: &Subject, clients: Vec<Client>, load: &Load) -> Self {
        let witnesses: Vec<_> = clients.into_iter().map(|client| subject.through(client)).collect();
        let mut seeds = StdRng::seed_from_u64(load.seed);
        let mut actor = |witness: &Witness| Actor {
            witness: witness.clone(),
            load: load.clone(),
            random: StdRng::from_rng(&mut seeds),
        };
        let mut actors = JoinSet::new();
        for witness in witnesses.iter().cycle().take(load.producers) {
            actors.spawn(actor(witness).produce());
        }
        for witness in &witnesses {
            actors.spawn(actor(witness).sample());
        }
        actors.spawn(actor(&witnesses[load.seed as usize % witnesses.len()]).follow());
        Self { witnesses, actors }
    }

    /// Stops the load, and judges what the clients were told. No progress is asked of the cluster.
    pub async fn stop(&mut self) -> Result<(), Violations> {
        halt(&mut self.actors, "a producer or a reader").await;
        check(&self.witnesses[0].subject.history)
    }

    /// Call it once the faults are over. Stops the load, and goes on as [`audit`] does.
    pub async fn finish(mut self, limit: Duration) -> Result<(), Violations> {
        self.stop().await?;
        audit(&self.witnesses, limit).await
    }
}

/// Writes to every range through the first witness, reads all of it through each, and judges the whole history.
pub async fn audit(witnesses: &[Witness], limit: Duration) -> Result<(), Violations> {
    let Subject { history, ranges, .. } = &witnesses[0].subject;
    history.declare_calm();
    let deadline = Instant::now() + limit;
    let audit_range = async |range| {
        let write = || async { witnesses[0].writer().await?.send(range, 0).await.await };
        insist(deadline, write).await.map_err(|why| format!("the last produce failed: {why}"))?;
        for (number, witness) in witnesses.iter().enumerate() {
            let read = || witness.read(range, history.trimmed(range), usize::MAX, 1 << 20);
            insist(deadline, read).await.map_err(|why| format!("the last read of client {number} failed: {why}"))?;
        }
        Ok(())
    };
    for (range, audited) in (0..).zip(join_all((0..*ranges).map(audit_range)).await) {
        audited.unwrap_or_else(|why| history.note(range, history.now(), Action::GaveUp(why)));
    }
    check(history)
}

/// Tries until it works, or gives the last error at the deadline.
async fn insist<F: Future<Output = Result<u64>>>(deadline: Instant, attempt: impl Fn() -> F) -> Result<(), String> {
    let mut why = "no answer".to_owned();
    while let Ok(outcome) = timeout_at(deadline, attempt()).await {
        let Err(error) = outcome else { return Ok(()) };
        why = format!("{}: {error}", error.kind().name());
        if timeout_at(deadline, sleep(RETRY_PAUSE)).await.is_err() {
            break;
        }
    }
    Err(why)
}

struct Actor {
    witness: Witness,
    load: Load,
    random: StdRng,
}

impl Actor {
    fn pause(&mut self, paces: f64) -> Duration {
        self.load.pace.mul_f64(self.random.random_range(0.0..2.0 * paces))
    }

    fn range(&mut self) -> u32 {
        self.random.random_range(0..self.witness.subject.ranges)
    }

    fn fetch_bytes(&mut self) -> u32 {
        1 << self.random.random_range(10..=20)
    }

    async fn produce(mut self) {
        let mut writer = persist(|| self.witness.writer()).await;
        let mut unanswered = vec![0; self.witness.subject.ranges as usize];
        let mut deliveries = FuturesUnordered::new();
        loop {
            let next_burst = Instant::now() + self.pause(1.0);
            for _ in 0..self.random.random_range(1..=3) {
                let range = self.range() as usize;
                if unanswered[range] < MAX_UNANSWERED {
                    unanswered[range] += 1;
                    let most = if self.random.random_ratio(1, 4) { self.load.record_bytes } else { 64 };
                    let delivery = writer.send(range as u32, self.random.random_range(0..=most)).await;
                    deliveries.push(async move { (range, delivery.await) });
                }
            }
            while let Ok(Some((range, outcome))) = timeout_at(next_burst, deliveries.next()).await {
                unanswered[range] -= 1;
                note_failure("a produce", outcome);
            }
            tokio::time::sleep_until(next_burst).await;
        }
    }

    /// Mostly reads the tail, where a stale answer would show, and sometimes what was sealed long ago.
    async fn sample(mut self) {
        let history = self.witness.subject.history.clone();
        loop {
            sleep(self.pause(6.0)).await;
            let range = self.range();
            let fetch_bytes = self.fetch_bytes();
            let start = history.trimmed(range);
            let end = history.acknowledged_end(range);
            let tail = end.saturating_sub(self.random.random_range(0..4)).max(start);
            let anywhere = self.random.random_range(start..=end);
            match self.random.random_range(0..32) {
                0 if self.load.trims => {
                    note_failure("a trim", self.witness.trim(range, start.midpoint(anywhere)).await)
                }
                0..6 => note_failure("a query of ends", self.witness.ends().await),
                6..12 => note_failure("a read", self.witness.read(range, anywhere, 16, fetch_bytes).await),
                _ => note_failure("a read", self.witness.read(range, tail, 64, fetch_bytes).await),
            }
        }
    }

    async fn follow(mut self) {
        loop {
            let fetch_bytes = self.fetch_bytes();
            note_failure("following", self.witness.follow(fetch_bytes).await);
            sleep(RETRY_PAUSE * 10).await;
        }
    }
}

fn note_failure<T>(what: &str, outcome: Result<T>) {
    if let Err(error) = outcome {
        tracing::debug!(kind = error.kind().name(), %error, "{what} failed");
    }
}
