//! The groups of one internal range, in memory, during one tenure.
//!
//! Invariant: whatever changes a group goes through [`Roster::visit`], which notes its changes for the next round,
//! keeps its timer and the range's size up to date, and drops it once there is nothing left of it.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet},
    ops::{Bound, Deref, DerefMut},
    sync::Arc,
};

use rangelog_cluster::Metadata;
use rangelog_protocol::{ErrorKind, Result, TopicId, units::format_size};
use rangelog_runtime::Runtime;
use tokio::time::Instant;

use super::{
    Group, Tenure,
    ledger::{Ledger, Tables},
    record::GroupChanges,
};
use crate::{
    GroupKind,
    forward::unknown_group,
    kinds::{self, Kind},
    partitions,
    table::Table,
};

const MAX_GROUPS: usize = 4096;
/// The removal of every row of one table and the writing of as many others must still fit one batch.
const MAX_GROUP_BYTES: usize = 8 << 20;
const MAX_RANGE_BYTES: usize = 64 << 20;

/// The moment at which groups are acted on.
#[derive(Clone, Copy)]
pub(super) struct Scene<'a> {
    pub now: Instant,
    pub metadata: &'a Metadata,
    pub tenure: &'a Arc<Tenure>,
}

/// A group's table, and all else that its kind may use while it acts.
pub(crate) struct Context<'a> {
    pub now: Instant,
    pub metadata: &'a Metadata,
    pub runtime: &'a Runtime,
    tenure: &'a Arc<Tenure>,
    name: &'a Arc<str>,
    table: &'a mut Table,
    wake_at: &'a mut Option<Instant>,
    /// The size of the range's other groups.
    others_bytes: usize,
}

impl Context<'_> {
    /// Asks for `on_timer`, unless an earlier time has been asked for.
    pub fn wake_at(&mut self, at: Instant) {
        *self.wake_at = Some(self.wake_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn name(&self) -> &str {
        self.name
    }

    /// A handle for a task that works for this group.
    pub fn group(&self) -> Group {
        Group { tenure: self.tenure.clone(), name: self.name.clone() }
    }

    /// A number that is higher in each later tenure of this group.
    pub fn tenure(&self) -> u64 {
        self.tenure.began.0
    }

    /// Whether the table may grow by about this much.
    pub fn check_room(&self, bytes: usize) -> Result<()> {
        let (name, size) = (self.name, self.table.bytes() + bytes);
        let why = if size > MAX_GROUP_BYTES {
            let limit = format_size(MAX_GROUP_BYTES as u64);
            format!("group {name:?} would have more than {limit} of state; divide its topics among several groups")
        } else if size + self.others_bytes > MAX_RANGE_BYTES {
            let limit = format_size(MAX_RANGE_BYTES as u64);
            format!(
                "group {name:?} and those stored with it would have more than {limit} of state; delete unused groups"
            )
        } else {
            return Ok(());
        };
        Err(ErrorKind::Conflict.error(why))
    }

    /// Whether a topic is gone for good. One that this node has not heard of yet is not (R7).
    pub fn is_deleted(&self, topic: TopicId) -> bool {
        topic < self.metadata.next_topic_id() && self.metadata.topic_by_id(topic).is_none()
    }
}

impl Deref for Context<'_> {
    type Target = Table;

    fn deref(&self) -> &Table {
        self.table
    }
}

impl DerefMut for Context<'_> {
    fn deref_mut(&mut self) -> &mut Table {
        self.table
    }
}

#[derive(Default)]
struct Entry {
    table: Table,
    state: State,
    wake_at: Option<Instant>,
}

/// A group with no state is dropped at the end of the visit.
type State = Option<(GroupKind, Box<dyn Kind>)>;

#[derive(Default)]
pub(super) struct Roster {
    groups: BTreeMap<Arc<str>, Entry>,
    timers: BTreeSet<(Instant, Arc<str>)>,
    bytes: usize,
    pub ledger: Ledger,
}

impl Roster {
    pub fn restore(scene: Scene, tables: BTreeMap<Arc<str>, Table>) -> Result<Self> {
        let mut roster = Self::default();
        for (name, table) in tables {
            // Only a loss that an operator accepted leaves a table without its kind. Its positions are still good.
            let kind = table.kind_number().map_or(Ok(GroupKind::Native), GroupKind::from_number)?;
            roster.bytes += table.bytes();
            roster.groups.insert(name.clone(), Entry { table, ..Entry::default() });
            let restored: Result<()> = roster.visit(scene, &name, |state, cx| {
                if cx.kind().is_none() {
                    cx.remove_all(&[]);
                }
                *state = Some((kind, kinds::restore(kind, cx)?));
                Ok(())
            });
            restored.map_err(|error| error.context(format_args!("group {name:?}")))?;
        }
        roster.on_topics_changed(scene, |cx, topic| cx.is_deleted(topic));
        Ok(roster)
    }

    /// Acts on the group as one of kind `K`, which it becomes if it may.
    pub fn with<K: Kind, T>(
        &mut self,
        scene: Scene,
        name: &Arc<str>,
        create: bool,
        act: impl FnOnce(&mut K, &mut Context) -> Result<T>,
    ) -> Result<T> {
        match self.groups.contains_key(name) {
            false if !create => return Err(unknown_group(name)),
            false if self.groups.len() >= MAX_GROUPS => {
                let why = format!("group {name:?} would be stored with {MAX_GROUPS} others; delete unused groups");
                return Err(ErrorKind::Conflict.error(why));
            }
            _ => {}
        }
        self.visit(scene, name, |state, cx| {
            if state.as_ref().is_none_or(|(kind, _)| *kind != K::kind()) {
                state.as_ref().map_or(Ok(()), |(kind, state)| check_change(name, *kind, state.is_busy(), K::kind()))?;
                cx.remove_all(&[]);
                *state = Some((K::kind(), Box::new(K::restore(cx)?)));
            }
            let state = state.as_mut().and_then(|(_, state)| (&mut **state as &mut dyn Any).downcast_mut());
            act(state.expect("each kind has one type"), cx)
        })
    }

    /// Acts on a group of any kind that nobody is using.
    pub fn with_idle<T>(
        &mut self,
        scene: Scene,
        name: &Arc<str>,
        act: impl FnOnce(&mut dyn Kind, &mut Context) -> Result<T>,
    ) -> Result<T> {
        self.visit(scene, name, |state, cx| match state {
            None => Err(unknown_group(name)),
            Some((_, state)) if state.is_busy() => {
                Err(ErrorKind::Conflict.error(format!("group {name:?} has active members; stop them first")))
            }
            Some((_, state)) => act(&mut **state, cx),
        })
    }

    /// Looks at a group of any kind, in use or not, with all that its kind would have at hand.
    pub fn consult<T>(&mut self, scene: Scene, name: &Arc<str>, look: impl FnOnce(&Context) -> Result<T>) -> Result<T> {
        self.visit(scene, name, |state, cx| if state.is_some() { look(cx) } else { Err(unknown_group(name)) })
    }

    pub fn get(&self, name: &str) -> Option<(&Table, &dyn Kind)> {
        let entry = self.groups.get(name)?;
        Some((&entry.table, &*entry.state.as_ref()?.1))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Table, &dyn Kind)> {
        self.groups.iter().filter_map(|(name, entry)| Some((&**name, &entry.table, &*entry.state.as_ref()?.1)))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn on_timer(&mut self, scene: Scene) {
        let due = self.timers.iter().take_while(|(at, _)| *at <= scene.now);
        for name in Vec::from_iter(due.map(|(_, name)| name.clone())) {
            self.visit(scene, &name, |state, cx| {
                *cx.wake_at = None;
                state.iter_mut().for_each(|(_, state)| state.on_timer(cx));
            });
        }
    }

    pub fn on_topics_changed(&mut self, scene: Scene, has_changed: impl Fn(&Context, TopicId) -> bool) {
        for name in Vec::from_iter(self.groups.keys().cloned()) {
            self.visit(scene, &name, |state, cx| {
                let changed = Vec::from_iter(cx.topics().filter(|&topic| has_changed(cx, topic)));
                for &topic in &changed {
                    if cx.is_deleted(topic) {
                        cx.remove_topic(topic);
                    } else if let Some(topic) = scene.metadata.topic_by_id(topic) {
                        partitions::prune(cx, topic);
                    }
                }
                state.iter_mut().filter(|_| !changed.is_empty()).for_each(|(_, state)| state.on_topics_changed(cx));
            });
        }
    }

    pub fn cut(&mut self) -> Vec<Vec<GroupChanges>> {
        self.ledger.cut(&self.groups)
    }

    fn visit<T>(&mut self, scene: Scene, name: &Arc<str>, act: impl FnOnce(&mut State, &mut Context) -> T) -> T {
        let Entry { table, state, wake_at } = self.groups.entry(name.clone()).or_default();
        let (others_bytes, earlier_wake) = (self.bytes - table.bytes(), *wake_at);
        let Scene { now, metadata, tenure } = scene;
        let runtime = tenure.broker.runtime();
        let outcome = act(state, &mut Context { now, metadata, runtime, tenure, name, table, wake_at, others_bytes });

        match state.as_ref().filter(|(_, state)| state.is_busy() || !table.is_blank()) {
            Some((kind, _)) => table.set_kind(*kind),
            None => {
                table.clear();
                (*state, *wake_at) = (None, None);
            }
        }
        self.bytes = others_bytes + table.bytes();
        self.ledger.note(name, table.take_changes());
        if *wake_at != earlier_wake {
            earlier_wake.inspect(|&at| _ = self.timers.remove(&(at, name.clone())));
            self.timers.extend(wake_at.map(|at| (at, name.clone())));
        }
        if state.is_none() {
            self.groups.remove(name);
        }
        outcome
    }
}

impl Tables for BTreeMap<Arc<str>, Entry> {
    fn table(&self, name: &str) -> Option<&Table> {
        self.get(name).map(|entry| &entry.table)
    }

    fn tables_from(&self, name: &str) -> impl Iterator<Item = (&Arc<str>, &Table)> {
        self.range::<str, _>((Bound::Included(name), Bound::Unbounded)).map(|(name, entry)| (name, &entry.table))
    }
}

/// Native and classic groups have the same positions, so either may take over a group that the other has left.
fn check_change(name: &str, present: GroupKind, is_busy: bool, wanted: GroupKind) -> Result<()> {
    let why = match (present, wanted) {
        (GroupKind::Queue, _) => "is a queue, and cannot also be a consumer group; use another name",
        (_, GroupKind::Queue) => "is a consumer group, and cannot also be a queue; use another name",
        _ if !is_busy => return Ok(()),
        (GroupKind::Native, _) => "has native members, and cannot also have Kafka clients; stop them first",
        (GroupKind::Classic, _) => "has Kafka clients, and cannot also have native members; stop them first",
    };
    Err(ErrorKind::Conflict.error(format!("group {name:?} {why}")))
}
