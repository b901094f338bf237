//! One fetch session: the partitions that a client wants, and what it has been told of each.
//!
//! Invariant: a partition is either active, and read by every fetch, or its range is [`Quiet`]. It goes quiet only once
//! the client has been told that it is at the end, so to leave it out of a response hides nothing.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use rangelog_broker::Quiet;
use rangelog_cluster::Metadata;
use rangelog_peer::RangeId;

use super::{
    INITIAL_EPOCH,
    partition::{Ask, Key, Position, Row, TopicKey},
    uses_topic_ids,
};
use crate::kafka::{Call, code::Code, names::Partition};

/// What a session takes up beyond its partitions, counted in partitions.
const OWN_WEIGHT: usize = 50;
/// A partition counts once more for each such length of its topic's name. Every legal name is shorter.
const NAME_BYTES_PER_WEIGHT: usize = 256;

pub(super) struct Session {
    /// The epoch of the request that is being answered, or else of the next.
    epoch: i32,
    uses_topic_ids: bool,
    partitions: BTreeMap<Key, Cached>,
    weight: usize,
    /// The partitions that every fetch reads, by their turns.
    active: BTreeMap<u64, Key>,
    next_turn: u64,
    pub quiet: Quiet,
    /// The partition that each quiet range is.
    quiet_partitions: BTreeMap<RangeId, (Key, Partition)>,
    /// The permissions on the quiet partitions hold for the users in this snapshot, and for a client at this address.
    permitted_by: Arc<Metadata>,
    permitted_from: SocketAddr,
}

struct Cached {
    position: Position,
    /// The lowest turn has first claim on a response's room.
    turn: u64,
    /// The log start, the stable offset and the high watermark that the client was last given, unless that was an error.
    told: Option<[i64; 3]>,
    /// `None` while the partition is active.
    quiet_range: Option<RangeId>,
}

impl Session {
    pub fn new(call: &Call) -> Self {
        Self {
            epoch: INITIAL_EPOCH,
            uses_topic_ids: uses_topic_ids(call.version),
            partitions: BTreeMap::new(),
            weight: OWN_WEIGHT,
            active: BTreeMap::new(),
            next_turn: 0,
            quiet: Quiet::new(&call.backend.reads),
            quiet_partitions: BTreeMap::new(),
            permitted_by: call.backend.cluster.metadata(),
            permitted_from: call.who.address(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty()
    }

    /// The room that the session needs in the cache.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Whether a request may be the session's next.
    pub fn check(&self, epoch: i32, uses_topic_ids: bool) -> Result<(), Code> {
        if epoch != self.epoch {
            Err(Code::InvalidFetchSessionEpoch)
        } else if uses_topic_ids != self.uses_topic_ids {
            Err(Code::FetchSessionTopicIdError)
        } else {
            Ok(())
        }
    }

    pub fn update(
        &mut self,
        wanted: impl IntoIterator<Item = (Key, Position)>,
        forgotten: impl IntoIterator<Item = Key>,
    ) {
        for (key, position) in wanted {
            let new = Cached { position, turn: self.next_turn, told: None, quiet_range: None };
            self.next_turn += 1;
            let cached = self.partitions.entry(key.clone()).or_insert_with(|| {
                self.weight += weight_of(&key);
                new
            });
            cached.position = position;
            self.activate(key);
        }
        for key in forgotten {
            let Some(Cached { turn, quiet_range, .. }) = self.partitions.remove(&key) else { continue };
            self.weight -= weight_of(&key);
            self.active.remove(&turn);
            self.stop_watching(quiet_range);
        }
    }

    /// The partitions that the next fetch must read, in their turns.
    pub fn due(&mut self, metadata: Arc<Metadata>, from: SocketAddr) -> Vec<(Key, Position)> {
        let is_permitted = !metadata.has_changed_users(&self.permitted_by) && from == self.permitted_from;
        self.permitted_by = metadata;
        self.permitted_from = from;
        for range in if is_permitted { self.quiet.take_due() } else { self.quiet.take_all() } {
            self.on_woken(range);
        }
        let counted = self.active.len() + self.quiet_partitions.len();
        assert_eq!(counted, self.partitions.len(), "each of a session's partitions is either active or quiet");
        self.active.values().map(|key| (key.clone(), self.partitions[key].position)).collect()
    }

    /// A range has been taken out of the quiet ones. Makes its partition active, and gives what to read of it.
    pub fn on_woken(&mut self, range: RangeId) -> (Key, Ask) {
        let (key, partition) = self.quiet_partitions.remove(&range).expect("every quiet range is a partition");
        let cached = self.partitions.get_mut(&key).expect("a forgotten partition is not watched");
        cached.quiet_range = None;
        self.active.insert(cached.turn, key.clone());
        let Position { offset, max_bytes } = cached.position;
        (key, Ask { partition, from: offset as u64, max_bytes })
    }

    /// Ends a fetch, and leaves only the rows that the client must be sent.
    pub fn keep_news(&mut self, rows: &mut Vec<Row>) {
        rows.retain(|row| self.on_read(row));
        // After the highest epoch comes 1, since the lower ones mean a full fetch.
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
    }

    /// Notes what was read of a partition, and says whether the client must be sent the row.
    fn on_read(&mut self, Row { key, partition, answer }: &Row) -> bool {
        let range = partition.as_ref().and_then(Partition::range);
        let cached = self.partitions.get_mut(key).expect("only the session's partitions are read");
        let (Some(partition), Ok(answer)) = (partition, answer) else {
            cached.told = None;
            // The range may have gone quiet before its permission was found to be revoked.
            self.stop_watching(range);
            return true;
        };
        let bounds = [answer.start, answer.stable, answer.end];
        let has_moved = cached.told.replace(bounds) != Some(bounds);
        if let Some(range) = range.filter(|&range| self.quiet.contains(range)) {
            self.active.remove(&cached.turn);
            cached.quiet_range = Some(range);
            self.quiet_partitions.insert(range, (key.clone(), partition.clone()));
        } else if !answer.batches.is_empty() {
            // The partition has been served, so it goes to the back.
            self.active.remove(&cached.turn);
            cached.turn = self.next_turn;
            self.next_turn += 1;
            self.active.insert(cached.turn, key.clone());
        }
        has_moved || !answer.batches.is_empty()
    }

    fn activate(&mut self, key: Key) {
        let cached = self.partitions.get_mut(&key).expect("it is in the session");
        let quiet_range = cached.quiet_range.take();
        self.active.insert(cached.turn, key);
        self.stop_watching(quiet_range);
    }

    fn stop_watching(&mut self, range: Option<RangeId>) {
        if let Some(range) = range {
            self.quiet.remove(range);
            self.quiet_partitions.remove(&range);
        }
    }
}

fn weight_of(key: &Key) -> usize {
    match &key.topic {
        TopicKey::Name(name) => 1 + name.len() / NAME_BYTES_PER_WEIGHT,
        TopicKey::Id(_) => 1,
    }
}
