//! Keeps groups' state: one task for each range of an internal topic that this run is the primary of. A transactional
//! producer is kept in the same way, as a group of its own kind in a topic of its own.
//!
//! Such a range is the **home** of its groups. A home that has never been used has no task, and one whose groups are
//! idle has no timer. What a group's rows mean is left to its [`Kind`].

mod changelog;
mod epoch;
mod expiry;
mod log;
mod record;
#[cfg(test)]
mod tests;

use std::{convert::Infallible, sync::Arc, time::Duration};

pub use epoch::MemberInfo;
pub(crate) use epoch::{Context, Group, Kind, Kinds, unknown_group};
use rangelog_broker::{Broker, ReadPath, WritePath};
use rangelog_cluster::{Cluster, InternalTopic, Metadata};
use rangelog_peer::{NodeId, RunId};
use rangelog_protocol::{Error, ErrorKind, Offset, Result, TopicId, checksum};
use rangelog_runtime::{Backoff, Runtime};
use tokio::{
    sync::watch,
    time::{timeout, timeout_at},
};

use self::{
    changelog::Tables,
    epoch::{Env, Epoch, Shard, is_deleted},
    log::Log,
};
use crate::table::Table;

/// The ranges of an internal topic. With [`home_of`] it says where groups are stored, so it can never change.
pub(crate) const HOMES: u32 = 16;
/// How long a request waits for a rebuild before it is refused, and its frontend looks again.
const REBUILD_WAIT: Duration = Duration::from_secs(2);

/// The number of the internal range that a group lives in.
pub(crate) fn home_of(group: &str) -> u32 {
    checksum(group.as_bytes()) % HOMES
}

/// The run that coordinates the groups of `home`.
pub(crate) fn coordinator_at(metadata: &Metadata, topic: InternalTopic, home: u32) -> Option<(NodeId, RunId)> {
    let range = metadata.range_of(metadata.internal_topic(topic)?, home)?;
    range.active.as_ref().map(|active| (active.primary, active.run))
}

/// One node as the coordinator of whichever homes fall to it.
pub(crate) struct Coordinator {
    runtime: Runtime,
    cluster: Cluster,
    reads: Arc<ReadPath>,
    writes: Arc<WritePath>,
    topic: InternalTopic,
    kinds: Arc<dyn Kinds>,
    homes: [watch::Sender<HomeState>; HOMES as usize],
    topic_changes: watch::Sender<()>,
}

#[derive(Clone, Default)]
enum HomeState {
    /// There is no task.
    #[default]
    Absent,
    /// With the reason why the last epoch ended, or could not begin.
    Loading(Option<Error>),
    Active(Arc<Epoch>),
}

impl Coordinator {
    pub fn new(
        runtime: &Runtime,
        cluster: &Cluster,
        broker: &Broker,
        topic: InternalTopic,
        kinds: Arc<dyn Kinds>,
    ) -> Arc<Self> {
        Arc::new(Self {
            runtime: runtime.clone(),
            cluster: cluster.clone(),
            reads: broker.reads.clone(),
            writes: broker.writes.clone(),
            topic,
            kinds,
            homes: Default::default(),
            topic_changes: watch::Sender::default(),
        })
    }

    /// Changes when a topic is created, altered or deleted, which is far rarer than a change of metadata.
    pub fn topic_changes(&self) -> watch::Receiver<()> {
        self.topic_changes.subscribe()
    }

    /// The handle of a group, existing or not, that this node coordinates.
    pub async fn group(self: &Arc<Self>, name: &str) -> Result<Group> {
        Ok(self.epoch(home_of(name)).await?.group(name.into()))
    }

    /// Looks at every group of a home that this node coordinates, and returns once what it saw is durable.
    pub async fn scan<T>(
        self: &Arc<Self>,
        home: u32,
        mut look: impl FnMut(&str, &Table, &dyn Kind) -> T,
    ) -> Result<Vec<T>> {
        let epoch = self.epoch(home).await?;
        let mut seen = Vec::new();
        let look_at = |shard: &mut Shard, _: Env, name: &Arc<str>| {
            seen.extend(shard.groups.inspect(&*self.kinds, name, |table, kind| look(name, table, kind)));
        };
        epoch.walk(look_at).await?;
        epoch.sync().await.map(|()| seen)
    }

    /// As [`Coordinator::scan`], of the next few groups by name. Also says whether there may be more.
    pub async fn scan_after<T>(
        self: &Arc<Self>,
        home: u32,
        after: &str,
        mut look: impl FnMut(&str, &Table) -> T,
    ) -> Result<(Vec<T>, bool)> {
        let epoch = self.epoch(home).await?;
        let mut seen = Vec::new();
        let has_more = epoch.step(&mut after.into(), |shard, _, name| {
            seen.extend(shard.groups.table(name).map(|table| look(name, &table)));
        })?;
        epoch.sync().await.map(|()| (seen, has_more))
    }

    /// Looks at every group that this node believes that it coordinates. What it sees may be stale, or not yet durable.
    pub fn scan_unsynced(&self, mut look: impl FnMut(&str, &Table)) {
        for state in &self.homes {
            let HomeState::Active(epoch) = state.borrow().clone() else { continue };
            let mut after = Arc::default();
            let mut look_at = |shard: &mut Shard, _: Env, name: &Arc<str>| {
                shard.groups.table(name).inspect(|table| look(name, table));
            };
            while epoch.step(&mut after, &mut look_at) == Ok(true) {}
        }
    }

    /// Takes over the ranges that fall to this node, and tells those who care when topics change.
    pub async fn follow_metadata(self: Arc<Self>) {
        let mut changes = self.cluster.subscribe();
        let mut old = Arc::new(Metadata::default());
        loop {
            let new = changes.borrow_and_update().clone();
            if !new.changed_topics(&old).is_empty() {
                self.topic_changes.send_replace(());
            }
            let ranges = new
                .internal_topic(self.topic)
                .into_iter()
                .flat_map(|topic| topic.ranges.ids())
                .filter_map(|it| new.range(it));
            for range in ranges.filter(|range| range.active.as_ref().is_some_and(|it| it.segment.base > Offset(0))) {
                self.start_if_primary(range.number);
            }
            old = new;
            if changes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn epoch(self: &Arc<Self>, home: u32) -> Result<Arc<Epoch>> {
        let not_coordinator = || format!("node {} does not own the group", self.runtime.label());
        let state = self.homes.get(home as usize).ok_or_else(|| ErrorKind::InvalidArgument.error(not_coordinator()))?;
        if let HomeState::Active(epoch) = &*state.borrow() {
            return Ok(epoch.clone());
        }
        self.start_if_primary(home);
        _ = timeout(REBUILD_WAIT, state.subscribe().wait_for(|it| !matches!(it, HomeState::Loading(_)))).await;
        Err(ErrorKind::Unavailable.error(match &*state.borrow() {
            HomeState::Active(epoch) => return Ok(epoch.clone()),
            // If no node has room to take the range over, a retry would only hide that the disks are full.
            HomeState::Loading(Some(error)) if error.kind() == ErrorKind::DiskFull && !self.is_any_room_left() => {
                return Err(error.clone());
            }
            HomeState::Absent => not_coordinator(),
            HomeState::Loading(None) => "the coordinator is still reading its groups".to_owned(),
            HomeState::Loading(Some(error)) => format!("the coordinator cannot take over its groups: {error}"),
        }))
    }

    fn is_any_room_left(&self) -> bool {
        self.cluster.metadata().members().any(|member| member.alive && !member.disk_full)
    }

    fn leads(&self, metadata: &Metadata, home: u32) -> bool {
        coordinator_at(metadata, self.topic, home) == Some((self.cluster.me(), self.cluster.run()))
    }

    /// Starts the range's task, if this run leads the range and there is none.
    fn start_if_primary(self: &Arc<Self>, home: u32) {
        let is_new = self.homes[home as usize].send_if_modified(|state| {
            let is_new = matches!(state, HomeState::Absent) && self.leads(&self.cluster.metadata(), home);
            if is_new {
                *state = HomeState::Loading(None);
            }
            is_new
        });
        if is_new {
            self.runtime.spawn("group coordinator", self.clone().coordinate(home));
        }
    }

    /// Serves one epoch after another, for as long as this run leads the range.
    async fn coordinate(self: Arc<Self>, home: u32) {
        let state = &self.homes[home as usize];
        let mut changes = self.cluster.subscribe();
        let epochs = async {
            let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(1));
            loop {
                let Err(error) = self.serve_epoch(home).await;
                let is_news = !matches!(&*state.borrow(), HomeState::Loading(Some(last)) if *last == error);
                if error.kind() == ErrorKind::Damaged && is_news {
                    tracing::error!(home, %error, "cannot take over the groups of a range");
                } else {
                    tracing::debug!(home, %error, "rebuilding the groups of a range");
                }
                if matches!(state.send_replace(HomeState::Loading(Some(error))), HomeState::Active(_)) {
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
        state.send_replace(HomeState::Absent);
        // The range may have come back, and no new task have been started for it, while this one was ending.
        self.start_if_primary(home);
    }

    async fn serve_epoch(&self, home: u32) -> Result<Infallible> {
        struct Ending(Arc<Epoch>);
        impl Drop for Ending {
            fn drop(&mut self) {
                self.0.end();
            }
        }

        let Self { runtime, cluster, reads, kinds, .. } = self;
        let mut log = Log::new(self, home);
        let tables = log.read().await?;
        let ending = Ending(Epoch::new(runtime, cluster, kinds, log.take_over().await?));
        let epoch = &ending.0;
        let topic_changes = self.topic_changes();
        let metadata = cluster.metadata();
        epoch.restore(&metadata, tables)?;
        let before = self.homes[home as usize].send_replace(HomeState::Active(epoch.clone()));
        assert!(matches!(before, HomeState::Loading(_)), "home {home} has two coordinator tasks");
        tokio::select! {
            biased;
            failed = log.keep(epoch) => failed,
            failed = run_timers(epoch) => failed,
            failed = expiry::run(epoch, reads) => failed,
            failed = follow_topics(epoch, topic_changes, metadata) => failed,
        }
    }
}

async fn run_timers(epoch: &Arc<Epoch>) -> Result<Infallible> {
    loop {
        let next = epoch.act(|shard, env| {
            shard.on_timer(env);
            Ok(shard.next_timer())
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
        let follow = |shard: &mut Shard, env: Env, name: &Arc<str>| {
            // There may be a great many packed groups, and only a deletion matters to them.
            if has_deleted || shard.groups.is_open(name) {
                let has_changed = |topic| changed.binary_search(&topic).is_ok() || is_deleted(env.metadata, topic);
                shard.on_topics_changed(env, name, has_changed);
            }
        };
        epoch.walk(follow).await?;
        old = new;
    }
}
