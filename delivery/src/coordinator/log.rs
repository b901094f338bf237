//! A coordinator's I/O: reading its range, taking it over, and writing one flush at a time.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use rangelog_cluster::{Range, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{Error, ErrorKind, Offset, Result};

use super::{
    Coordinator,
    changelog::Replay,
    epoch::{Epoch, Flushes},
    record::{self, GroupChanges},
};
use crate::table::PackedTable;

const READ_BYTES: usize = 4 << 20;
/// A checkpoint is due when the log exceeds this plus three times the state, so checkpoints are a third of it at most.
const MIN_LOG_BYTES: usize = 1 << 20;
/// A quiet range grows by a small segment with every failover, so their number calls for a checkpoint too.
const MAX_SEGMENTS: usize = 8;

pub(super) struct Log<'a> {
    coordinator: &'a Coordinator,
    topic: Arc<Topic>,
    home: u32,
    /// Everything below has been read or written by this coordinator.
    end: Offset,
    /// Where the latest checkpoint began, and the size of what has been written since.
    checkpoint: Offset,
    bytes: usize,
}

impl<'a> Log<'a> {
    /// This run must be the primary of `home`.
    pub fn new(coordinator: &'a Coordinator, home: u32) -> Self {
        let metadata = coordinator.cluster.metadata();
        let topic = metadata.internal_topic(coordinator.topic).cloned().expect("this run leads one of its ranges");
        Self { coordinator, topic, home, end: Offset(0), checkpoint: Offset(0), bytes: 0 }
    }

    /// Reads the whole range, and gives the tables that it describes. It fails unless every row is understood (U2).
    pub async fn read(&mut self) -> Result<BTreeMap<Arc<str>, PackedTable>> {
        self.end = self.confirmed_end().await?;
        self.checkpoint = self.range()?.start;
        let mut replay = Replay::default();
        let mut next = self.checkpoint;
        while next < self.end {
            let read = self.coordinator.reads.read_range(&self.topic, self.home, next, READ_BYTES).await?;
            if read.next <= next {
                return Err(ErrorKind::Unavailable.error(format!("offset {next} cannot be read yet")));
            }
            for batch in &read.batches {
                replay.apply(record::decode(batch)?);
                self.bytes += batch.bytes().len();
            }
            next = read.next;
            self.end = self.end.max(read.next);
        }
        let tables = replay.finish();
        for (name, table) in &tables {
            let checked = self.coordinator.kinds.check(&table.unpack());
            checked.map_err(|error| error.context(format_args!("group {name:?}")))?;
        }
        Ok(tables)
    }

    /// Writes a record, so that from now on no earlier coordinator's flush can succeed. Returns its offset.
    pub async fn take_over(&mut self) -> Result<Offset> {
        let began = self.end;
        self.append(Vec::new()).await.map(|()| began)
    }

    /// Writes flushes until one fails.
    pub async fn keep(mut self, epoch: &Arc<Epoch>) -> Result<Infallible> {
        loop {
            let mut is_wanted = false;
            // A flush is numbered before its rows are taken, so it has the changes of all who wait for that number.
            epoch.flushes.send_if_modified(|flushes| {
                flushes.begun += 1;
                let Flushes { wanted, begun, .. } = *flushes;
                assert!(wanted <= begun, "flush {wanted} is awaited before flush {begun} has begun");
                is_wanted = wanted == begun;
                false
            });
            let range = self.range()?;
            let (records, ends_checkpoint) = epoch.act(|shard, _| {
                if !shard.dirty_rows.is_sweeping() && self.needs_checkpoint(&range, shard.groups.logged_bytes()) {
                    shard.dirty_rows.begin_sweep();
                    self.checkpoint = self.end;
                    self.bytes = 0;
                }
                let was_sweeping = shard.dirty_rows.is_sweeping();
                Ok((shard.dirty_rows.cut(&shard.groups), was_sweeping && !shard.dirty_rows.is_sweeping()))
            })?;

            if records.is_empty() && is_wanted && self.confirmed_end().await? != self.end {
                return Err(superseded());
            }
            for record in records {
                self.append(record).await?;
            }
            epoch.flushes.send_modify(|flushes| flushes.done = flushes.begun);
            if ends_checkpoint {
                self.trim();
            }
            epoch.has_work.notified().await;
        }
    }

    fn needs_checkpoint(&self, range: &Range, state_bytes: usize) -> bool {
        let segments = range.sealed.iter().rev().take_while(|sealed| sealed.end > self.checkpoint);
        self.bytes > MIN_LOG_BYTES + 3 * state_bytes || segments.count() > MAX_SEGMENTS
    }

    async fn append(&mut self, changes: Vec<GroupChanges>) -> Result<()> {
        let batch = record::encode(self.end, changes, self.coordinator.runtime.now_ms());
        self.bytes += batch.bytes().len();
        if self.coordinator.writes.append_as_primary(self.id(), batch).await? != self.end {
            return Err(superseded());
        }
        self.end = self.end + 1;
        Ok(())
    }

    /// Commits must not wait for the control plane, so the trim has a task of its own. If it fails, the next trim
    /// covers it.
    fn trim(&self) {
        let cluster = self.coordinator.cluster.clone();
        let range = self.id();
        let start = self.checkpoint;
        assert!(start <= self.end, "range {range} would be trimmed to {start}, past its end at {}", self.end);
        self.coordinator.runtime.spawn("group trim", async move {
            if let Err(error) = cluster.advance_start(range, start).await {
                tracing::debug!(%range, %error, "cannot trim the groups' log");
            }
        });
    }

    async fn confirmed_end(&self) -> Result<Offset> {
        self.coordinator.reads.end_offsets(&self.topic, &[self.home]).await.remove(0)
    }

    fn id(&self) -> RangeId {
        self.topic.ranges[self.home]
    }

    fn range(&self) -> Result<Arc<Range>> {
        let missing = || ErrorKind::Internal.error("the groups' range is missing from the metadata");
        self.coordinator.cluster.metadata().range(self.id()).cloned().ok_or_else(missing)
    }
}

fn superseded() -> Error {
    ErrorKind::Unavailable.error("another coordinator has written to the groups' range")
}
