//! One unbroken spell as the coordinator of a range's groups, and the handle through which a group is used during it.
//!
//! Promise: memory runs ahead of the log, but no answer does. [`Group::sync`] succeeds only after a flush that began
//! after it was called, and such a flush succeeds only if nobody else has written to the range. So a deposed
//! coordinator can neither commit nor answer from stale state. After any failure the epoch is over, and its memory is
//! thrown away.

mod context;
mod kind;
mod shard;
mod slots;

use std::{any::Any, collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use rangelog_cluster::{Cluster, Metadata};
use rangelog_protocol::{ErrorKind, Offset, Result};
use rangelog_runtime::Runtime;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

pub use self::kind::MemberInfo;
pub(crate) use self::{
    context::Context,
    kind::{Kind, Kinds},
    shard::unknown_group,
};
pub(super) use self::{
    context::{Env, is_deleted},
    shard::Shard,
};
use self::{shard::Visit, slots::State};
use super::changelog::Tables;
use crate::table::{PackedTable, Table};

/// The groups that a walk takes under the lock at once, and so what it adds to a request's wait.
const WALK_GROUPS: usize = 512;

pub(super) struct Epoch {
    runtime: Runtime,
    pub cluster: Cluster,
    pub kinds: Arc<dyn Kinds>,
    /// The offset of the record with which this coordinator took over.
    began: Offset,
    /// `None` once the epoch is over.
    shard: Mutex<Option<Shard>>,
    pub flushes: watch::Sender<Flushes>,
    /// There is something to write, or somebody waits for a flush.
    pub has_work: Notify,
    pub has_earlier_timer: Notify,
}

/// The latest flush that is awaited, that has begun, and that is durable. They are numbered from 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Flushes {
    pub wanted: u64,
    pub begun: u64,
    pub done: u64,
    pub is_over: bool,
}

impl Epoch {
    pub fn new(runtime: &Runtime, cluster: &Cluster, kinds: &Arc<dyn Kinds>, began: Offset) -> Arc<Self> {
        Arc::new(Self {
            runtime: runtime.clone(),
            cluster: cluster.clone(),
            kinds: kinds.clone(),
            began,
            shard: Mutex::default(),
            flushes: watch::Sender::default(),
            has_work: Notify::new(),
            has_earlier_timer: Notify::new(),
        })
    }

    /// Takes in the groups that were read from the log.
    pub fn restore(self: &Arc<Self>, metadata: &Metadata, tables: BTreeMap<Arc<str>, PackedTable>) -> Result<()> {
        // Locked first, since a task that a group spawns as it is restored would otherwise find the epoch over.
        let mut shard = self.shard.lock();
        *shard = Some(Shard::restore(Env { now: Instant::now(), metadata, epoch: self }, tables)?);
        Ok(())
    }

    pub fn group(self: &Arc<Self>, name: Arc<str>) -> Group {
        Group { epoch: self.clone(), name }
    }

    /// Acts on the shard, and wakes the writer and the timers if that gives them work.
    pub fn act<T>(self: &Arc<Self>, act: impl FnOnce(&mut Shard, Env) -> Result<T>) -> Result<T> {
        let mut shard = self.shard.lock();
        let shard = shard.as_mut().ok_or_else(|| ErrorKind::Unavailable.error("this node no longer owns the group"))?;
        // Taken under the lock, so that a group never sees time or metadata go back.
        let now = Instant::now();
        let metadata = self.cluster.metadata();
        let timer = shard.next_timer();
        let outcome = act(shard, Env { now, metadata: &metadata, epoch: self });
        if shard.dirty_rows.has_work() {
            self.has_work.notify_one();
        }
        if shard.next_timer().is_some_and(|next| timer.is_none_or(|timer| next < timer)) {
            self.has_earlier_timer.notify_one();
        }
        outcome
    }

    /// Acts on the next few groups by name, and moves `after` past them. Says whether there may be more.
    pub fn step(
        self: &Arc<Self>,
        after: &mut Arc<str>,
        mut act: impl FnMut(&mut Shard, Env, &Arc<str>),
    ) -> Result<bool> {
        self.act(|shard, env| {
            let names = Vec::from_iter(shard.groups.names_after(after).take(WALK_GROUPS).cloned());
            names.iter().for_each(|name| act(shard, env, name));
            names.last().inspect(|&last| *after = last.clone());
            Ok(names.len() == WALK_GROUPS)
        })
    }

    /// Lets requests in between two steps, and keeps what waits to be written from piling up.
    pub async fn pause(self: &Arc<Self>) -> Result<()> {
        if self.act(|shard, _| Ok(shard.dirty_rows.has_work()))? {
            return self.sync().await;
        }
        tokio::task::yield_now().await;
        Ok(())
    }

    /// Acts on every group that exists throughout, a step at a time.
    pub async fn walk(self: &Arc<Self>, mut act: impl FnMut(&mut Shard, Env, &Arc<str>)) -> Result<()> {
        let mut after = Arc::default();
        while self.step(&mut after, &mut act)? {
            self.pause().await?;
        }
        Ok(())
    }

    pub fn sync(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        let mut flushes = self.flushes.subscribe();
        let mut flush = 0;
        self.flushes.send_if_modified(|flushes| {
            flush = flushes.begun + 1;
            flushes.wanted = flush;
            false
        });
        self.has_work.notify_one();
        async move {
            let seen = flushes.wait_for(|flushes| flushes.done >= flush || flushes.is_over).await;
            if seen.is_ok_and(|flushes| flushes.done >= flush) {
                return Ok(());
            }
            Err(ErrorKind::OutcomeUnknown.error("the group's coordinator was replaced, or cannot reach a majority"))
        }
    }

    /// Drops every group's state, which also frees the handles that they hold.
    pub fn end(&self) {
        let shard = self.shard.lock().take();
        self.flushes.send_modify(|flushes| flushes.is_over = true);
        drop(shard);
    }
}

/// One group's name, on its coordinator, during one epoch. The group itself may come and go.
#[derive(Clone)]
pub(crate) struct Group {
    epoch: Arc<Epoch>,
    name: Arc<str>,
}

impl Group {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Runs `act` on the group under a lock. Without `create`, the group must exist. All that `act` writes is stored
    /// together or not at all, whatever it returns. Nothing that it found may be answered before a [`Group::sync`].
    pub fn with<K: Kind, T>(&self, create: bool, act: impl FnOnce(&mut K, &mut Context) -> T) -> Result<T> {
        self.with_kind(K::number(), create, downcast(act))
    }

    /// As [`Group::with`], for a kind that is known only by its number.
    pub fn with_kind<T>(
        &self,
        kind: u8,
        create: bool,
        act: impl FnOnce(&mut dyn Kind, &mut Context) -> T,
    ) -> Result<T> {
        self.epoch.act(|shard, env| shard.with(env, &self.name, kind, create, act))
    }

    /// As [`Group::with`], but the group must exist. One of another kind is left as it is, and counts as unknown.
    pub fn with_same<K: Kind, T>(&self, act: impl FnOnce(&mut K, &mut Context) -> T) -> Result<T> {
        self.epoch.act(|shard, env| match shard.groups.table(&self.name).and_then(|table| table.kind()) {
            Some(kind) if kind == K::number() => shard.with(env, &self.name, kind, false, downcast(act)),
            _ => Err(unknown_group(&self.name)),
        })
    }

    /// As [`Group::with`], for an existing group of any kind, but only while nobody is using it.
    pub fn with_idle<T>(&self, act: impl FnOnce(&mut dyn Kind, &mut Context) -> T) -> Result<T> {
        let in_use = || ErrorKind::Conflict.error(format!("group {:?} has active members; stop them first", self.name));
        self.visit(Visit::Use, |state, cx| if state.is_busy() { Err(in_use()) } else { Ok(act(state, cx)) })?
    }

    /// As [`Group::with`], for an existing group of any kind, in use or not.
    pub fn with_present<T>(&self, act: impl FnOnce(&mut dyn Kind, &mut Context) -> T) -> Result<T> {
        self.visit(Visit::Use, act)
    }

    /// As [`Group::with`], for an existing group of any kind, in use or not. Nothing can be changed.
    pub fn with_any<T>(&self, look: impl FnOnce(&Context) -> T) -> Result<T> {
        self.visit(Visit::Upkeep, |_, cx| look(cx))
    }

    fn visit<T>(&self, visit: Visit, act: impl FnOnce(&mut dyn Kind, &mut Context) -> T) -> Result<T> {
        let act = |state: &mut State, cx: &mut Context| state.as_mut().map(|(_, state)| act(&mut **state, cx));
        let outcome = self.epoch.act(|shard, env| Ok(shard.visit(env, &self.name, visit, act)))?;
        outcome.ok_or_else(|| unknown_group(&self.name))
    }

    /// Looks at a group of any kind.
    pub fn inspect<T>(&self, look: impl FnOnce(&Table, &dyn Kind) -> T) -> Result<T> {
        let seen = self.epoch.act(|shard, _| Ok(shard.groups.inspect(&*self.epoch.kinds, &self.name, look)))?;
        seen.ok_or_else(|| unknown_group(&self.name))
    }

    /// Succeeds once all that was written before the call is durable, and this node was still the coordinator after it.
    pub fn sync(&self) -> impl Future<Output = Result<()>> + Send + use<> {
        self.epoch.sync()
    }

    /// `outcome`, once it is safe to give. A refusal comes from the group's state too, and must wait like the rest.
    pub async fn answer<T>(&self, outcome: Result<T>) -> Result<T> {
        if !outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            self.sync().await?;
        }
        outcome
    }
}

fn downcast<K: Kind, T>(act: impl FnOnce(&mut K, &mut Context) -> T) -> impl FnOnce(&mut dyn Kind, &mut Context) -> T {
    |state, cx| act((state as &mut dyn Any).downcast_mut().expect("each kind has one type"), cx)
}
