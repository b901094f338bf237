//! Scrubs the identity, Raft's log and its snapshot, which nothing else reads until the next start.
//!
//! A start that finds one of them damaged can only refuse. The running node still has all three in memory, so it writes
//! the damaged one again, and needs no other node for that.

use std::sync::Arc;

use prost::Message;
use rangelog_peer::messages::control as stored;
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::{Runtime, disk::Disk};
use tokio::sync::Mutex;

use super::{log::Log, log_file::LogFile, machine, types::Snapshot};
use crate::{
    files::{Envelope, count_syncs, on_disk, report_damage},
    identity,
};

pub(crate) struct Scrubber {
    runtime: Runtime,
    log: Log,
    /// The state machine holds this lock while it writes the snapshot or the identity.
    saved: Arc<Mutex<Option<Snapshot>>>,
    identity: stored::Identity,
}

impl Scrubber {
    /// Remembers the identity, so it must be called after the last change that this run makes to that file.
    pub(super) async fn new(runtime: &Runtime, log: Log, saved: Arc<Mutex<Option<Snapshot>>>) -> Result<Self> {
        let found = on_disk(runtime, identity::read).await?;
        let (_, identity) = found.ok_or_else(|| identity::FILE.damaged("it is missing"))?;
        Ok(Self { runtime: runtime.clone(), log, saved, identity })
    }

    /// Verifies the three files, and rewrites those that are damaged. Returns their size.
    ///
    /// The identity comes last, so that a directory which has been emptied under the node does not get it back.
    pub async fn pass(&self) -> Result<u64> {
        let log_bytes = self.scrub_log().await?;
        let saved = self.saved.lock().await;
        let mut snapshot_bytes = 0;
        // The state that a charter founds is entry 0, and has no file.
        if let Some(snapshot) = saved.clone().filter(|it| it.meta.last_log_id.is_some_and(|last| last.index > 0)) {
            snapshot_bytes = self.scrub(&machine::FILE, move || machine::encode(&snapshot)).await?;
        }
        let identity = identity::FILE.wrap(self.runtime.format_level(), &self.identity.encode_to_vec());
        Ok(log_bytes + snapshot_bytes + self.scrub(&identity::FILE, || identity).await?)
    }

    async fn scrub_log(&self) -> Result<u64> {
        match on_disk(&self.runtime, LogFile::verify).await {
            Err(error) if error.kind() == ErrorKind::Damaged => self.log.repair().await.map(|()| 0),
            verified => verified,
        }
    }

    async fn scrub(&self, file: &'static Envelope, contents: impl FnOnce() -> Vec<u8> + Send + 'static) -> Result<u64> {
        let intact_len = move |disk: &dyn Disk| {
            let bytes = disk.read_afresh(file.path).map_err(|error| file.failed(error))?;
            Result::<_>::Ok(bytes.filter(|bytes| file.unwrap(bytes).is_ok()).map(|bytes| bytes.len() as u64))
        };
        if let Some(len) = on_disk(&self.runtime, intact_len).await? {
            return Ok(len);
        }
        report_damage(&self.runtime, file);
        count_syncs(&self.runtime, 2);
        let replaced = on_disk(&self.runtime, move |disk| disk.replace(file.path, &contents())).await;
        replaced.map(|()| 0).map_err(|error| file.failed(error)).inspect_err(|error| self.runtime.fail(error.message()))
    }
}
