//! Raft's log, vote and committed index: read from memory, and written behind to one file.
//!
//! Invariant: changes reach the disk in the order in which they were made, and after one write has failed no other is
//! tried (R4). Raft waits for the disk only when it votes, so a slow sync does not hold up heartbeats.

use std::{collections::BTreeMap, fmt::Debug, io, ops::RangeBounds, sync::Arc};

use openraft::{
    EntryPayload, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use rangelog_peer::messages::control::log_record::Step;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::{Coalescer, Runtime, disk::Disk};
use tokio::time::Instant;

use super::{
    log_file::{FILE, LogFile},
    types::{self, Entry, LogId, Types, Vote},
};
use crate::files::{RAFT_DIRECTORY, count_syncs, on_disk, report_damage};

/// The most that one message to a follower carries, unless a single entry is larger.
const MAX_APPEND_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Log {
    state: Arc<Mutex<State>>,
    writer: Coalescer<Vec<IOFlushed<Types>>, Result<()>>,
}

struct State {
    entries: BTreeMap<u64, Entry>,
    vote: Option<Vote>,
    purged: Option<LogId>,
    committed: Option<LogId>,
    unwritten: Vec<Step>,
    /// The scrubber has seen what looks like damage. It may have been a write under way, so the writer checks again.
    is_suspect: bool,
    writing_since: Option<Instant>,
    /// The vote and the last entry, as of the last write to have finished.
    durable: (Option<Vote>, Option<LogId>),
    file: Result<LogFile>,
}

/// Durably creates an empty log. From then on, a missing one is damage.
pub(crate) async fn create(runtime: &Runtime) -> Result<()> {
    count_syncs(runtime, 3);
    let create = move |disk: &dyn Disk| {
        disk.create_dir(RAFT_DIRECTORY)?;
        disk.sync_dir("")?;
        LogFile::create(disk, Vec::new(), None).map(drop)
    };
    on_disk(runtime, create).await.map_err(|error| FILE.failed(error))
}

impl Log {
    pub async fn open(runtime: &Runtime) -> Result<Self> {
        count_syncs(runtime, 2);
        let (file, steps) = on_disk(runtime, LogFile::open).await?;
        let mut state = State {
            entries: BTreeMap::new(),
            vote: None,
            purged: None,
            committed: file.head.committed.map(types::log_id),
            unwritten: Vec::new(),
            is_suspect: false,
            writing_since: None,
            durable: (None, None),
            file: Ok(file),
        };
        steps.into_iter().try_for_each(|step| state.replay(step)).map_err(|error| FILE.damaged(error.message()))?;

        let state = Arc::new(Mutex::new(state));
        let node = runtime.clone();
        let shared = state.clone();
        let writer = Coalescer::new(runtime, move |waiting: Vec<IOFlushed<Types>>| {
            let runtime = node.clone();
            let state = shared.clone();
            async move {
                let written = write(&runtime, &state).await;
                waiting.into_iter().for_each(|flushed| flushed.io_completed(written.clone().map_err(io::Error::other)));
                written
            }
        });
        Ok(Self { state, writer })
    }

    /// Waits until every change so far is durable.
    pub async fn flush(&self) -> io::Result<()> {
        self.writer.ask(|_| ()).await.map_err(io::Error::other)
    }

    /// Verifies the file between two writes, and writes it again from memory if it is damaged.
    pub async fn repair(&self) -> Result<()> {
        self.state.lock().is_suspect = true;
        self.writer.ask(|_| ()).await
    }

    /// The size of the commands that are kept in the entries after `index`.
    pub fn bytes_after(&self, index: u64) -> usize {
        self.state.lock().entries.range(index + 1..).map(|(_, entry)| size(entry)).sum()
    }

    pub fn writing_since(&self) -> Option<Instant> {
        self.state.lock().writing_since
    }

    pub fn purged(&self) -> Option<LogId> {
        self.state.lock().purged
    }

    /// The entries that are known to be committed, of those that are kept.
    pub fn committed(&self) -> Vec<Entry> {
        let state = self.state.lock();
        state.entries.values().filter(|entry| Some(entry.log_id) <= state.committed).cloned().collect()
    }

    pub fn last(&self) -> Option<LogId> {
        self.state.lock().last()
    }

    /// Whether this node follows the leader of `vote` and no later one, and durably has that leader's log up to `entry`.
    pub fn vouches_for(&self, vote: Vote, entry: Option<LogId>) -> bool {
        let state = self.state.lock();
        let (durable_vote, last) = state.durable;
        let has =
            |entry: LogId| last.is_some_and(|last| last.leader_id == entry.leader_id && last.index >= entry.index);
        state.vote == Some(vote) && durable_vote == Some(vote) && entry.is_none_or(has)
    }

    fn record(&self, step: Step) -> io::Result<()> {
        let mut state = self.state.lock();
        state.unwritten.push(step.clone());
        state.replay(step).map_err(io::Error::other)
    }
}

impl State {
    fn last(&self) -> Option<LogId> {
        self.entries.last_key_value().map(|(_, entry)| entry.log_id).or(self.purged)
    }

    fn replay(&mut self, step: Step) -> Result<()> {
        match step {
            Step::Append(entry) => {
                let entry = types::entry(entry)?;
                self.entries.insert(entry.log_id.index, entry);
            }
            Step::Vote(vote) => self.vote = Some(types::vote(Some(vote))?),
            Step::Truncate(from) => _ = self.entries.split_off(&from),
            Step::Purge(through) => {
                self.entries = self.entries.split_off(&(through.index + 1));
                self.purged = Some(types::log_id(through));
            }
        }
        Ok(())
    }

    /// The fewest steps that lead to this state.
    fn summary(&self) -> Vec<Step> {
        let vote = self.vote.map(types::stored_vote).map(Step::Vote);
        let purge = self.purged.map(types::stored_log_id).map(Step::Purge);
        vote.into_iter().chain(purge).chain(self.entries.values().map(types::stored_entry).map(Step::Append)).collect()
    }
}

async fn write(runtime: &Runtime, state: &Mutex<State>) -> Result<()> {
    let is_suspect = std::mem::take(&mut state.lock().is_suspect);
    let is_damaged =
        is_suspect && on_disk(runtime, LogFile::verify).await.is_err_and(|error| error.kind() == ErrorKind::Damaged);
    if is_damaged {
        report_damage(runtime, &FILE);
    }
    let (mut file, steps, committed, compact, reached) = {
        let mut state = state.lock();
        let unwritten = std::mem::take(&mut state.unwritten);
        let compact = is_damaged || unwritten.iter().any(|step| matches!(step, Step::Purge(_)));
        let steps = if compact { state.summary() } else { unwritten };
        (state.file.clone()?, steps, state.committed.map(types::stored_log_id), compact, (state.vote, state.last()))
    };
    if !compact && steps.is_empty() && committed == file.head.committed {
        return Ok(());
    }
    count_syncs(runtime, if steps.is_empty() { 1 } else { 2 });
    let work = move |disk: &dyn Disk| match compact {
        true => LogFile::create(disk, steps, committed),
        false => file.append(steps, committed).map(|()| file),
    };
    state.lock().writing_since = Some(Instant::now());
    let written = on_disk(runtime, work).await.map_err(|error| FILE.failed(error));
    let mut state = state.lock();
    state.file = written.clone();
    state.writing_since = None;
    written.map(|_| state.durable = reached).inspect_err(|error| runtime.fail(error.message()))
}

fn size(entry: &Entry) -> usize {
    if let EntryPayload::Normal(commands) = &entry.payload { commands.0.len() } else { 0 }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R>(&mut self, range: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        Ok(self.state.lock().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        let state = self.state.lock();
        let mut bytes = 0;
        let entries = state.entries.range(start..end.max(start)).map(|(_, entry)| entry).take_while(|entry| {
            let room = bytes < MAX_APPEND_BYTES;
            bytes += size(entry);
            room
        });
        Ok(entries.cloned().collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.state.lock().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(LogState { last_purged_log_id: self.purged(), last_log_id: self.last() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.record(Step::Vote(types::stored_vote(*vote)))?;
        self.flush().await
    }

    /// The state machine flushes this before it publishes what was committed.
    async fn save_committed(&mut self, committed: Option<LogId>) -> io::Result<()> {
        self.state.lock().committed = committed;
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogId>> {
        Ok(self.state.lock().committed)
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        entries.into_iter().try_for_each(|entry| self.record(Step::Append(types::stored_entry(&entry))))?;
        drop(self.writer.ask(|waiting| waiting.push(flushed)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.record(Step::Truncate(last.map_or(0, |last| last.index + 1)))
    }

    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.record(Step::Purge(types::stored_log_id(through)))?;
        drop(self.writer.ask(|_| ()));
        Ok(())
    }
}
