//! The groups of one internal range, in memory, during one epoch.
//!
//! Invariant: whatever changes a group goes through [`Shard::visit`], which notes its changes for the next flush,
//! keeps its timer, its idle time and the range's size up to date, and drops it once there is nothing left of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rangelog_protocol::{Error, ErrorKind, Result, TopicId};
use tokio::time::Instant;

use super::{
    context::{Context, Env, is_deleted},
    kind::Kind,
    slots::{Entry, Slots, State},
};
use crate::{
    coordinator::changelog::{DirtyRows, Tables},
    partitions,
    table::PackedTable,
};

/// Idle times are rounded down to this, so that a group that commits all the time seldom rewrites its own.
const IDLE_STEP_MS: i64 = 60_000;

#[derive(Default)]
pub(in crate::coordinator) struct Shard {
    pub groups: Slots,
    timers: BTreeSet<(Instant, Arc<str>)>,
    pub dirty_rows: DirtyRows,
}

/// Whether a visit starts the group's idle time afresh.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Visit {
    Use,
    Upkeep,
}

impl Shard {
    /// `tables` must have passed [`Kinds::check`](super::Kinds::check).
    pub fn restore(env: Env, tables: BTreeMap<Arc<str>, PackedTable>) -> Result<Self> {
        let kinds = &env.epoch.kinds;
        let mut shard = Self::default();
        for (name, packed) in tables {
            let table = packed.unpack();
            let is_at_rest = kinds.at_rest(&table).is_some();
            // Only a loss that an operator accepted leaves a table without its kind. Its positions are still good.
            let kind = table.kind().unwrap_or(kinds.fallback());
            let is_current = is_at_rest && !table.topics().any(|topic| is_deleted(env.metadata, topic));
            shard.groups.insert(name.clone(), table, is_at_rest);
            if !is_at_rest {
                let restored: Result<()> = shard.visit(env, &name, Visit::Upkeep, |state, cx| {
                    if cx.kind().is_none() {
                        cx.remove_all(&[]);
                    }
                    *state = Some((kind, kinds.restore(kind, cx)?));
                    Ok(())
                });
                restored.map_err(|error| error.context(format_args!("group {name:?}")))?;
            }
            if !is_current {
                shard.on_topics_changed(env, &name, |topic| is_deleted(env.metadata, topic));
            }
        }
        Ok(shard)
    }

    /// Acts on the group as one of this kind, which it becomes if it may.
    pub fn with<T>(
        &mut self,
        env: Env,
        name: &Arc<str>,
        kind: u8,
        create: bool,
        act: impl FnOnce(&mut dyn Kind, &mut Context) -> T,
    ) -> Result<T> {
        match self.groups.contains(name) {
            true => {}
            false if create => self.groups.check_room_for(name)?,
            false => return Err(unknown_group(name)),
        }
        self.visit(env, name, Visit::Use, |state, cx| {
            let kinds = &env.epoch.kinds;
            match state {
                Some((present, state)) if *present == kind => return Ok(act(&mut **state, cx)),
                Some((present, state)) => kinds.check_change(name, *present, state.is_busy(), kind)?,
                None => {}
            }
            cx.remove_all(&[]);
            let (_, state) = state.insert((kind, kinds.restore(kind, cx)?));
            Ok(act(&mut **state, cx))
        })
    }

    /// Starts a group's idle time, if it is at rest and has none. Such a group is from before format level 2, so its
    /// kind also begins to count what retention takes from it.
    pub fn start_idle_time(&mut self, env: Env, name: &Arc<str>) {
        self.visit(env, name, Visit::Upkeep, |state, cx| {
            state.iter_mut().filter(|(_, state)| state.is_at_rest()).for_each(|(_, state)| state.on_topics_changed(cx));
        });
    }

    /// Removes a group that is at rest.
    pub fn expire(&mut self, env: Env, name: &Arc<str>) {
        self.visit(env, name, Visit::Upkeep, |state, cx| {
            assert!(state.as_ref().is_some_and(|(_, state)| state.is_at_rest()), "group {name:?} is in use");
            cx.clear();
        });
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn on_timer(&mut self, env: Env) {
        let due = self.timers.iter().take_while(|(at, _)| *at <= env.now);
        for name in Vec::from_iter(due.map(|(_, name)| name.clone())) {
            self.visit(env, &name, Visit::Upkeep, |state, cx| {
                *cx.wake_at = None;
                state.iter_mut().for_each(|(_, state)| state.on_timer(cx));
            });
        }
    }

    pub fn on_topics_changed(&mut self, env: Env, name: &Arc<str>, has_changed: impl Fn(TopicId) -> bool) {
        let Some(table) = self.groups.table(name) else { return };
        let changed = Vec::from_iter(table.topics().filter(|&topic| has_changed(topic)));
        if changed.is_empty() {
            return;
        }
        self.visit(env, name, Visit::Upkeep, |state, cx| {
            for &topic in &changed {
                if cx.is_deleted(topic) {
                    cx.remove_topic(topic);
                }
            }
            state.iter_mut().for_each(|(_, state)| state.on_topics_changed(cx));
            // This comes last, since the positions in removed ranges tell the kind what it has lost.
            for topic in changed.into_iter().filter_map(|topic| env.metadata.topic_by_id(topic)) {
                partitions::prune(cx, env.metadata, topic);
            }
        });
    }

    pub(super) fn visit<T>(
        &mut self,
        env: Env,
        name: &Arc<str>,
        visit: Visit,
        act: impl FnOnce(&mut State, &mut Context) -> T,
    ) -> T {
        let Env { now, metadata, epoch } = env;
        let runtime = &epoch.runtime;
        self.groups.edit(name, |Entry { table, state, wake_at }, others_bytes| {
            let earlier_wake = *wake_at;
            let mut cx = Context { now, metadata, runtime, epoch, name, table, wake_at, others_bytes };
            if state.is_none() {
                *state = cx.kind().zip(epoch.kinds.at_rest(&cx));
            }
            let outcome = act(state, &mut cx);

            match state.as_ref().filter(|(_, state)| state.is_busy() || !table.is_blank()) {
                Some((kind, state)) if state.is_at_rest() => {
                    table.set_kind(*kind);
                    if visit == Visit::Use || table.idle_since_ms().is_none() {
                        // There is no clock before format level 2, and so nothing to store.
                        table.set_idle_since_ms(metadata.clock_ms().map(|now| now - now.rem_euclid(IDLE_STEP_MS)));
                    }
                    *wake_at = None;
                }
                Some((kind, _)) => {
                    table.set_kind(*kind);
                    table.set_idle_since_ms(None);
                }
                None => {
                    table.clear();
                    *state = None;
                    *wake_at = None;
                }
            }
            self.dirty_rows.note(name, table.take_changes());
            if *wake_at != earlier_wake {
                earlier_wake.inspect(|&at| _ = self.timers.remove(&(at, name.clone())));
                self.timers.extend(wake_at.map(|at| (at, name.clone())));
            }
            outcome
        })
    }
}

pub(crate) fn unknown_group(name: &str) -> Error {
    ErrorKind::UnknownGroup.error(format!("group {name:?} does not exist; `rangelog group list` shows those that do"))
}
