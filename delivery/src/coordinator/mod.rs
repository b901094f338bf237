//! Owning groups: for each internal range that this run is the primary of, one task that keeps its groups.
//!
//! A range that has never been used has no task, and one whose groups are idle has no timer.

mod context;
mod epoch;
mod expiry;
mod ledger;
mod log;
mod record;
mod roster;
mod slots;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

pub(crate) use context::Context;
pub(crate) use epoch::Group;
use rangelog_cluster::Metadata;
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId};
use rangelog_runtime::Backoff;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use self::{
    context::{Scene, is_deleted},
    epoch::Epoch,
    ledger::Tables,
    log::Log,
    roster::Roster,
};
use crate::{
    Delivery, Inner,
    forward::{HOMES, coordinator_at, home_of},
    kinds::Kind,
    table::Table,
};

/// How long a request waits for a rebuild before it is refused, and its frontend looks again.
const REBUILD_WAIT: Duration = Duration::from_secs(2);

/// This node's standing in each range of the internal topic.
#[derive(Default)]
pub(crate) struct Coordinators([watch::Sender<Standing>; HOMES as usize]);

#[derive(Default)]
enum Standing {
    /// There is no task.
    #[default]
    Absent,
    /// With the reason why the last epoch ended, or could not begin.
    Rebuilding(Option<Error>),
    Serving(Arc<Epoch>),
}

impl Delivery {
    /// The handle of a group that this node owns, or would if it existed.
    pub(crate) async fn group(&self, name: &str) -> Result<Group> {
        Ok(Group { epoch: self.epoch(home_of(name)).await?, name: name.into() })
    }

    /// Looks at every group of a range that this node owns, and answers once what it saw is safe to give.
    pub(crate) async fn survey<T>(
        &self,
        home: u32,
        mut look: impl FnMut(&str, &Table, &dyn Kind) -> T,
    ) -> Result<Vec<T>> {
        let epoch = self.epoch(home).await?;
        let mut seen = Vec::new();
        epoch.walk(|roster, _, name| seen.extend(roster.groups.inspect(name, |it, kind| look(name, it, kind)))).await?;
        epoch.sync().await.map(|()| seen)
    }

    /// Looks at every group that this node believes that it owns. What it sees may be stale, or not yet durable.
    pub(crate) fn glance(&self, mut look: impl FnMut(&str, &Table)) {
        for standing in &self.0.coordinators.0 {
            let epoch = match &*standing.borrow() {
                Standing::Serving(epoch) => epoch.clone(),
                _ => continue,
            };
            let mut after = Arc::default();
            let mut look_at = |roster: &mut Roster, _: Scene, name: &Arc<str>| {
                roster.groups.table(name).inspect(|table| look(name, table));
            };
            while epoch.step(&mut after, &mut look_at) == Ok(true) {}
        }
    }

    /// Takes over the ranges that fall to this node, and tells those who care when topics change.
    pub(crate) async fn follow_metadata(self) {
        let mut changes = self.0.cluster.subscribe();
        let mut old = Arc::new(Metadata::default());
        loop {
            let new = changes.borrow_and_update().clone();
            if !new.changed_topics(&old).is_empty() {
                self.0.topic_changes.send_replace(());
            }
            let ranges =
                new.internal_topic().into_iter().flat_map(|topic| topic.ranges.ids()).filter_map(|it| new.range(it));
            for range in ranges.filter(|range| range.active.as_ref().is_some_and(|it| it.segment.base > Offset(0))) {
                self.claim(range.number);
            }
            old = new;
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn epoch(&self, home: u32) -> Result<Arc<Epoch>> {
        let not_coordinator = || format!("node {} does not own the group", self.0.runtime.label());
        let standing = self
            .0
            .coordinators
            .0
            .get(home as usize)
            .ok_or_else(|| ErrorKind::InvalidArgument.error(not_coordinator()))?;
        if let Standing::Serving(epoch) = &*standing.borrow() {
            return Ok(epoch.clone());
        }
        self.claim(home);
        _ = timeout(REBUILD_WAIT, standing.subscribe().wait_for(|it| !matches!(it, Standing::Rebuilding(_)))).await;
        Err(ErrorKind::Unavailable.error(match &*standing.borrow() {
            Standing::Serving(epoch) => return Ok(epoch.clone()),
            // Unless a node with room can take the range over, to wait would only hide the cause.
            Standing::Rebuilding(Some(error)) if error.kind() == ErrorKind::DiskFull && !self.is_any_room_left() => {
                return Err(error.clone());
            }
            Standing::Absent => not_coordinator(),
            Standing::Rebuilding(None) => "the coordinator is still reading its groups".to_owned(),
            Standing::Rebuilding(Some(error)) => format!("the coordinator cannot take over its groups: {error}"),
        }))
    }

    fn is_any_room_left(&self) -> bool {
        self.0.cluster.metadata().members().any(|member| member.alive && !member.disk_full)
    }

    fn leads(&self, metadata: &Metadata, home: u32) -> bool {
        let cluster = &self.0.cluster;
        coordinator_at(metadata, home) == Some((cluster.me(), cluster.run()))
    }

    /// Starts the range's task, if this run leads the range and there is none.
    fn claim(&self, home: u32) {
        let is_new = self.0.coordinators.0[home as usize].send_if_modified(|standing| {
            let is_new = matches!(standing, Standing::Absent) && self.leads(&self.0.cluster.metadata(), home);
            if is_new {
                *standing = Standing::Rebuilding(None);
            }
            is_new
        });
        if is_new {
            self.0.runtime.spawn("group coordinator", self.clone().own(home));
        }
    }

    /// Serves one epoch after another, for as long as this run leads the range.
    async fn own(self, home: u32) {
        let standing = &self.0.coordinators.0[home as usize];
        let mut changes = self.0.cluster.subscribe();
        let epochs = async {
            let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
            loop {
                let Err(error) = self.serve_epoch(home).await;
                let is_news = !matches!(&*standing.borrow(), Standing::Rebuilding(Some(last)) if *last == error);
                if error.kind() == ErrorKind::Damaged && is_news {
                    tracing::error!(home, %error, "cannot take over the groups of a range");
                } else {
                    tracing::debug!(home, %error, "rebuilding the groups of a range");
                }
                if matches!(standing.send_replace(Standing::Rebuilding(Some(error))), Standing::Serving(_)) {
                    backoff.reset();
                }
                backoff.wait().await;
            }
        };
        tokio::select! {
            biased;
            _ = changes.wait_for(|metadata| !self.leads(metadata, home)) => {}
            () = epochs => {}
        }
        standing.send_replace(Standing::Absent);
        // The range may have come back, and a claim have been turned away, while this task was ending.
        self.claim(home);
    }

    async fn serve_epoch(&self, home: u32) -> Result<Infallible> {
        struct Ending(Arc<Epoch>);
        impl Drop for Ending {
            fn drop(&mut self) {
                self.0.end();
            }
        }

        let Inner { runtime, cluster, broker, .. } = &*self.0;
        let topic = cluster.metadata().internal_topic().cloned().expect("this run leads one of its ranges");
        let (mut log, tables) = Log::read(runtime, cluster, broker, topic, home).await?;
        let ending = Ending(Epoch::new(runtime, cluster, broker, log.take_over().await?));
        let epoch = &ending.0;
        let topic_changes = self.0.topic_changes.subscribe();
        let metadata = cluster.metadata();
        {
            // Held from the start, since a task that a group spawns as it is restored will ask for it.
            let mut roster = epoch.roster.lock();
            *roster = Some(Roster::restore(Scene { now: Instant::now(), metadata: &metadata, epoch }, tables)?);
        }
        self.0.coordinators.0[home as usize].send_replace(Standing::Serving(epoch.clone()));
        tokio::select! {
            biased;
            failed = log.keep(epoch) => failed,
            failed = run_timers(epoch) => failed,
            failed = expiry::run(epoch) => failed,
            failed = follow_topics(epoch, topic_changes, metadata) => failed,
        }
    }
}

async fn run_timers(epoch: &Arc<Epoch>) -> Result<Infallible> {
    loop {
        let next = epoch.act(|roster, scene| {
            roster.on_timer(scene);
            Ok(roster.next_timer())
        })?;
        match next {
            Some(next) => _ = timeout_at(next, epoch.has_earlier_timer.notified()).await,
            None => epoch.has_earlier_timer.notified().await,
        }
    }
}

async fn follow_topics(
    epoch: &Arc<Epoch>,
    mut changes: watch::Receiver<()>,
    mut old: Arc<Metadata>,
) -> Result<Infallible> {
    loop {
        changes.changed().await.expect("the sender outlives every epoch");
        let new = epoch.cluster.metadata();
        let changed = new.changed_topics(&old);
        // A topic that came and went between the two snapshots is in neither.
        let created = (old.next_topic_id().0..new.next_topic_id().0).map(TopicId);
        let has_deleted = changed.iter().copied().chain(created).any(|topic| is_deleted(&new, topic));
        let follow = |roster: &mut Roster, scene: Scene, name: &Arc<str>| {
            // There may be a great many packed groups, and only a deletion matters to them.
            if has_deleted || roster.groups.is_open(name) {
                let has_changed = |topic| changed.binary_search(&topic).is_ok() || is_deleted(scene.metadata, topic);
                roster.on_topics_changed(scene, name, has_changed);
            }
        };
        epoch.walk(follow).await?;
        old = new;
    }
}
