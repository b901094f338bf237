//! Applies committed entries to the metadata, publishes it, and keeps its snapshot.
//!
//! Invariant: metadata is published only once a restart would arrive at it again. Nodes delete copies and fence markers
//! because of what it says (R7), so it must never move back.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use futures::{Stream, TryStreamExt};
use openraft::{
    EntryPayload, RaftSnapshotBuilder,
    storage::{EntryResponder, RaftStateMachine},
};
use prost::Message;
use rangelog_peer::{
    NodeId, decode_whole,
    messages::control::{self as stored, Charter, Commands, Refusal, Refusals},
};
use rangelog_protocol::{ErrorKind, FormatLevel, Result};
use rangelog_runtime::{Runtime, disk::Disk};
use tokio::sync::{Mutex, watch};

use super::{
    log::Log,
    types::{self, Encoded, LogId, Snapshot, SnapshotMeta, StoredMembership, Types},
};
use crate::{
    Metadata,
    files::{Envelope, count_syncs, on_disk},
    identity,
    metadata::{MAX_VOTERS, check_readable},
};

pub(super) const FILE: Envelope = Envelope { path: "raft/snapshot", magic: *b"RLSNAPSH" };

/// The state machine. A clone is frozen at the time of cloning, and can write itself out as a snapshot.
#[derive(Clone)]
pub(crate) struct StateMachine {
    runtime: Runtime,
    log: Log,
    now: Snapshot,
    pub(super) saved: Arc<Mutex<Option<Snapshot>>>,
    /// The size of the saved snapshot's file.
    pub(super) saved_bytes: Arc<AtomicUsize>,
    published: watch::Sender<Arc<Metadata>>,
}

impl StateMachine {
    pub(super) fn new(
        runtime: &Runtime,
        log: Log,
        saved: Option<Snapshot>,
        published: watch::Sender<Arc<Metadata>>,
    ) -> Self {
        let now = saved.clone().unwrap_or(Snapshot { meta: SnapshotMeta::default(), snapshot: Metadata::default() });
        published.send_replace(Arc::new(now.snapshot.clone()));
        Self {
            runtime: runtime.clone(),
            log,
            now,
            saved: Arc::new(Mutex::new(saved)),
            saved_bytes: Arc::default(),
            published,
        }
    }

    async fn save(&self, snapshot: Snapshot) -> io::Result<()> {
        // Held while writing, so that a snapshot being built cannot overwrite a later one from the leader.
        let mut saved = self.saved.lock().await;
        if saved.as_ref().is_some_and(|saved| saved.meta.last_log_id > snapshot.meta.last_log_id) {
            return Ok(());
        }
        // A snapshot must not be ahead of the log's own vote and truncations.
        self.log.flush().await?;
        count_syncs(&self.runtime, 2);
        let copy = snapshot.clone();
        let replace = move |disk: &dyn Disk| {
            let bytes = encode(&copy);
            disk.replace(FILE.path, &bytes).map(|()| bytes.len())
        };
        let replaced = on_disk(&self.runtime, replace).await.map_err(|error| FILE.failed(error));
        let bytes = replaced.inspect_err(|error| self.runtime.fail(error.message())).map_err(io::Error::other)?;
        self.saved_bytes.store(bytes, Ordering::Relaxed);
        *saved = Some(snapshot);
        Ok(())
    }

    /// Stamps the directory with the metadata's format level. It must run before that metadata is written or published.
    async fn follow_level(&self) -> io::Result<()> {
        let level = self.now.snapshot.format_level();
        if level <= self.runtime.format_level() {
            return Ok(());
        }
        // Held so that the scrubber cannot put the identity of the old level back.
        let _saved = self.saved.lock().await;
        let raised = identity::raise_level(&self.runtime, level).await;
        raised.inspect_err(|error| self.runtime.fail(error.message())).map_err(io::Error::other)
    }

    fn publish(&mut self) {
        let Snapshot { meta, snapshot: metadata } = &mut self.now;
        let level = metadata.format_level();
        let stamped = self.runtime.format_level();
        assert!(level <= stamped, "metadata of level {level} is published from a directory of level {stamped} (U1)");
        follow(metadata, meta);
        self.published.send_replace(Arc::new(metadata.clone()));
    }
}

/// The stored snapshot, or the state that `charter` founds if none has been taken, and the log that goes on from it.
pub(super) async fn open(runtime: &Runtime, charter: &Charter) -> Result<(Snapshot, Log)> {
    let read =
        move |disk: &dyn Disk| disk.read_whole(FILE.path).map_err(|error| FILE.failed(error))?.map(decode).transpose();
    let snapshot = on_disk(runtime, read).await?.unwrap_or_else(|| founded(charter));
    if snapshot.snapshot.cluster_id().is_some_and(|cluster| cluster.0 != charter.cluster) {
        return Err(FILE.damaged("it is another cluster's"));
    }
    let log = Log::open(runtime).await?;
    if log.purged() > snapshot.meta.last_log_id {
        return Err(FILE.damaged("it is missing, or older than the log"));
    }
    Ok((snapshot, log))
}

pub(super) async fn size_on_disk(runtime: &Runtime) -> usize {
    on_disk(runtime, |disk| disk.open(FILE.path).and_then(|file| file.size())).await.unwrap_or(0) as usize
}

/// The metadata that a start would arrive at, worked out without starting Raft.
pub(crate) async fn replay(runtime: &Runtime, charter: &Charter) -> Result<Metadata> {
    let (Snapshot { mut meta, snapshot: mut metadata }, log) = open(runtime, charter).await?;
    for entry in log.committed() {
        if Some(entry.log_id) > meta.last_log_id {
            meta.last_log_id = Some(entry.log_id);
            if let EntryPayload::Normal(commands) = entry.payload {
                apply(runtime, &mut metadata, &commands)?;
            }
        }
    }
    follow(&mut metadata, &meta);
    Ok(metadata)
}

/// Entry 0, which every member derives from the charter, so that founding needs no election.
fn founded(charter: &Charter) -> Snapshot {
    let nodes: Vec<u64> = charter.founders.iter().map(|founder| founder.node).collect();
    let voters = vec![stored::Nodes { nodes: nodes.iter().copied().take(MAX_VOTERS).collect() }];
    let first = Some(types::log_id(stored::LogId::default()));
    let last_membership = StoredMembership::new(first, types::membership(stored::Membership { voters, nodes }));
    Snapshot { meta: SnapshotMeta { last_log_id: first, last_membership }, snapshot: Metadata::founded(charter) }
}

pub(super) fn encode(Snapshot { meta, snapshot }: &Snapshot) -> Vec<u8> {
    let stored = stored::Snapshot {
        last: meta.last_log_id.map(types::stored_log_id),
        membership_id: meta.last_membership.log_id().map(types::stored_log_id),
        membership: Some(types::stored_membership(meta.last_membership.membership())),
        state: Some(snapshot.to_stored()),
    };
    let body = stored.encode_to_vec();
    drop(stored);
    FILE.wrap(snapshot.format_level(), &body)
}

pub(super) fn decode(bytes: Vec<u8>) -> Result<Snapshot> {
    let (_, stored) = FILE.decode::<stored::Snapshot>(&bytes)?;
    drop(bytes);
    let membership = types::membership(stored.membership.unwrap_or_default());
    let last_membership = StoredMembership::new(stored.membership_id.map(types::log_id), membership);
    let meta = SnapshotMeta { last_log_id: stored.last.map(types::log_id), last_membership };
    let mut metadata = Metadata::from_stored(stored.state.unwrap_or_default())?;
    follow(&mut metadata, &meta);
    Ok(Snapshot { meta, snapshot: metadata })
}

fn follow(metadata: &mut Metadata, meta: &SnapshotMeta) {
    // A node that is being given a vote does not count yet: until the change ends, the old voters are needed too.
    let sets = meta.last_membership.get_joint_config();
    let voters = meta.last_membership.voter_ids().filter(|voter| sets.iter().all(|set| set.contains(voter)));
    metadata.set_raft_state(meta.last_log_id.map_or(0, |last| last.index), voters.map(NodeId));
}

/// Applies one entry's commands. One that this release cannot read is an error, because skipping it would diverge (U2).
fn apply(runtime: &Runtime, metadata: &mut Metadata, entry: &Encoded) -> Result<Refusals> {
    let unreadable = |error| ErrorKind::Internal.error(format!("a committed entry cannot be decoded: {error}"));
    let Commands { format, commands } = decode_whole(&*entry.0).map_err(unreadable)?;
    check_readable("the cluster's log", FormatLevel(format), runtime.max_format_level())?;
    let refusals = commands.iter().zip(0..).filter_map(|(command, position)| {
        let error = metadata.apply(command).err()?;
        Some(Refusal { kind: error.kind().name().to_owned(), message: error.message().to_owned(), position })
    });
    Ok(Refusals { refusals: refusals.collect() })
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Metadata;
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        Ok((self.now.meta.last_log_id, self.now.meta.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut answers = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut refusals = Refusals::default();
            self.now.meta.last_log_id = Some(entry.log_id);
            match entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(commands) => {
                    refusals = apply(&self.runtime, &mut self.now.snapshot, &commands).map_err(io::Error::other)?;
                }
                EntryPayload::Membership(membership) => {
                    self.now.meta.last_membership = StoredMembership::new(Some(entry.log_id), membership);
                }
            }
            answers.extend(responder.map(|responder| (responder, refusals)));
        }
        self.follow_level().await?;
        self.log.flush().await?;
        self.publish();
        answers.into_iter().for_each(|(responder, refusals)| responder.send(Encoded::new(&refusals)));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, metadata: Metadata) -> io::Result<()> {
        self.now = Snapshot { meta: meta.clone(), snapshot: metadata };
        self.follow_level().await?;
        self.save(self.now.clone()).await?;
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        Ok(self.saved.lock().await.clone())
    }
}

impl RaftSnapshotBuilder<Types> for StateMachine {
    type SnapshotData = Metadata;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        self.save(self.now.clone()).await?;
        Ok(self.now.clone())
    }
}
