//! Keeps out a node whose data directory has been put back from an older copy, and so has forgotten votes, fences and
//! records that it acknowledged (R1).
//!
//! Each run counts ticks in its directory, and its heartbeats carry the count. Every member remembers how far it has
//! seen each other one come, and says so when the two connect. A node whose directory has not come so far stops for good.
//!
//! Invariant: a tick is announced only once it is synced. So no crash or power cut looks like an old copy.

mod file;
mod history;

use std::{
    convert::Infallible,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use rangelog_peer::{
    NodeId, RunId,
    messages::{
        Call, Testimony,
        control::{IntroduceRequest, PingRequest},
    },
};
use rangelog_protocol::{Error, ErrorKind, FormatLevel, NodeLabel, Result};
use rangelog_runtime::{Runtime, Sabotage, disk::Disk};
use tokio::{sync::Notify, time::timeout};

pub(crate) use self::history::Progress;
use self::{
    file::{FILE, HistoryFile},
    history::History,
};
use crate::{
    Metadata,
    files::{count_syncs, on_disk},
};

/// A copy made less than this long before the node stopped may pass for its current directory. Each tick costs a sync.
const TICK_INTERVAL: Duration = Duration::from_millis(500);

/// Testifies to how far other nodes have come, and checks what they testify about this one.
pub(crate) struct Witness {
    runtime: Runtime,
    /// The ticks in it are on disk already. Its other changes are written with the next tick.
    history: Mutex<History>,
    /// Whether the node takes part. It does not until the members in reach have testified, nor once it is exposed.
    is_trusted: AtomicBool,
    /// Asks for the next tick at once.
    urgent: Notify,
}

/// A directory's history, read and found fit to run on.
pub(crate) struct Past(History);

impl Past {
    /// `last_run` is the one in the directory's identity. Below format level 2, nothing else is kept of the past.
    pub fn read(disk: &dyn Disk, last_run: RunId) -> Result<Self> {
        let history = file::read(disk)?.unwrap_or_else(|| {
            let mut history = History::default();
            history.begin_run(last_run);
            history
        });
        match history.exposed_by {
            Some(witness) => Err(old_copy(witness)),
            None if history.latest().run > last_run => Err(FILE.damaged("it is newer than the identity")),
            None => Ok(Self(history)),
        }
    }
}

/// Fails if the history is damaged. An old copy passes, so that its records can still be looked at.
pub(crate) fn verify(disk: &dyn Disk) -> Result<()> {
    file::read(disk).map(drop)
}

impl Witness {
    /// Durably adds `run` to the history, and ticks until the runtime stops. A new directory has no past.
    pub async fn start(runtime: &Runtime, past: Option<Past>, run: RunId) -> Result<Arc<Self>> {
        let is_trusted = AtomicBool::new(past.is_none());
        let mut history = past.map(|past| past.0).unwrap_or_default();
        history.begin_run(run);
        let history = Mutex::new(history);
        let witness = Arc::new(Self { runtime: runtime.clone(), history, is_trusted, urgent: Notify::new() });
        let file = witness.tick(None).await?;
        let ticker = witness.clone();
        runtime.spawn("history", async move {
            let Err(error) = ticker.keep_ticking(file).await;
            ticker.runtime.fail(error.message());
        });
        Ok(witness)
    }

    /// The latest tick of this run that is synced, or 0.
    pub fn synced_tick(&self) -> u64 {
        self.history.lock().latest().tick
    }

    /// Notes how far another member has come.
    pub fn note(&self, node: NodeId, progress: Progress) {
        let mut history = self.history.lock();
        let seen = history.seen.entry(node).or_default();
        if progress.run > seen.run {
            self.urgent.notify_one();
        }
        *seen = progress.max(*seen);
    }

    /// Notes the run that each other member has registered, and forgets those that have left.
    pub fn follow(&self, metadata: &Metadata, me: NodeId) {
        self.history.lock().seen.retain(|&node, _| metadata.member(node).is_some());
        for member in metadata.members().filter(|member| member.id != me) {
            self.note(member.id, Progress { run: member.run, tick: 0 });
        }
    }

    /// Lets the node take part, unless testimony has shown its directory to be an old copy.
    pub fn end_probation(&self) {
        let history = self.history.lock();
        self.is_trusted.store(history.exposed_by.is_none(), Ordering::Release);
    }

    async fn keep_ticking(&self, mut file: Option<HistoryFile>) -> Result<Infallible> {
        loop {
            _ = timeout(TICK_INTERVAL, self.urgent.notified()).await;
            file = self.tick(file).await?;
        }
    }

    /// Writes the next tick, unless there is no member to tell. Fails once the directory is exposed as an old copy.
    async fn tick(&self, file: Option<HistoryFile>) -> Result<Option<HistoryFile>> {
        let runtime = &self.runtime;
        let mut next = self.history.lock().clone();
        // Testimony comes only from a cluster at level 2, though an old copy may not have heard of that level.
        let may_write = runtime.format_level() >= FormatLevel::TWO || next.exposed_by.is_some();
        let is_alone = next.seen.is_empty() && next.exposed_by.is_none();
        if !may_write || (is_alone && file.is_some()) {
            return Ok(file);
        }
        next.tick();
        let exposed_by = next.exposed_by;
        let synced = next.latest();
        count_syncs(runtime, if file.is_some() { 1 } else { 2 });
        let write = move |disk: &dyn Disk| match file {
            Some(file) => file.write(&next).map(|()| file),
            None => HistoryFile::create(disk, &next),
        };
        let file = on_disk(runtime, write).await.map_err(|error| FILE.failed(error))?;
        let mut history = self.history.lock();
        history.tick();
        assert_eq!(history.latest(), synced, "heartbeats would announce a tick that is not synced");
        exposed_by.map_or(Ok(Some(file)), |witness| Err(old_copy(witness)))
    }
}

impl rangelog_peer::Witness for Witness {
    fn testify(&self, node: NodeId) -> Option<Testimony> {
        let runtime = &self.runtime;
        let Progress { run, tick } = *self.history.lock().seen.get(&node)?;
        (runtime.format_level() >= FormatLevel::TWO).then(|| Testimony { witness: runtime.label().0, run: run.0, tick })
    }

    fn hear(&self, Testimony { witness, run, tick }: Testimony) -> Result<()> {
        let mut history = self.history.lock();
        if !history.includes(Progress { run: RunId(run), tick }) && !self.runtime.sabotaged(Sabotage::TrustOldCopy) {
            history.exposed_by.get_or_insert(NodeLabel(witness));
            self.is_trusted.store(false, Ordering::Release);
            self.urgent.notify_one();
        }
        history.exposed_by.map_or(Ok(()), |witness| Err(old_copy(witness)))
    }

    fn permit(&self, method: u16) -> Result<()> {
        let is_trusted = self.is_trusted.load(Ordering::Acquire);
        // Heartbeats and introductions promise nothing, and they open the connections on which members testify.
        if is_trusted || [PingRequest::METHOD, IntroduceRequest::METHOD].contains(&method) {
            return Ok(());
        }
        let label = self.runtime.label();
        Err(ErrorKind::Unavailable.error(format!("node {label} has yet to hear that its data directory is current")))
    }
}

impl fmt::Debug for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.history.fmt(f)
    }
}

fn old_copy(witness: NodeLabel) -> Error {
    ErrorKind::Damaged.error(format!(
        "the data directory is an old copy, or lacks a file: node {witness} has seen this node get further than the \
         directory shows. It may lack votes and records that it acknowledged, so the node will not vote or serve from \
         it. Put the current directory back if it still exists. Otherwise move the directory aside and start with the \
         same flags: the node then replaces its old self, and copies its segments from the others. If it may have the only \
         copy of any records, first save them with `rangelog inspect --records`"
    ))
}
