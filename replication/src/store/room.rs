//! Decides what may still be written to a disk that is filling up.
//!
//! The last `min_free_bytes` are a reserve for what it takes to drain the disk: groups and queues must record their
//! progress, and no range can be read to its end or expire until its segment is sealed.

use rangelog_peer::RangeId;
use rangelog_protocol::{ErrorKind, Result};

use super::{Inner, Store, state::State};

/// What a write is for. As the disk fills, writes are refused in the order of these variants.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    /// New records, or a new copy.
    Produce,
    /// Records that a primary has accepted already.
    Replicate,
    /// The tail of a seal, a patch, or anything of a range that has the use of the reserve.
    Drain,
}

impl Store {
    /// Lets these ranges, and no others, be written to while produces are refused.
    pub fn reserve_for(&self, ranges: impl IntoIterator<Item = RangeId>) {
        self.0.state.lock().reserved_for = ranges.into_iter().collect();
    }

    /// The free disk, as it was last measured, less what has been stored since.
    pub fn free_bytes(&self) -> u64 {
        self.0.state.lock().free_bytes
    }

    /// The size of the disk.
    pub fn disk_bytes(&self) -> u64 {
        self.0.state.lock().disk_bytes
    }

    /// How much of the disk is kept from producers.
    pub fn reserve_bytes(&self) -> u64 {
        self.0.config.min_free_bytes
    }

    /// Fails with `DiskFull` while the disk is nearly full.
    pub fn check_room(&self) -> Result<()> {
        self.0.check_room(&self.0.state.lock(), Purpose::Produce, 0)
    }

    /// As [`Store::check_room`], unless the range has the use of the reserve.
    pub fn check_room_for(&self, range: RangeId) -> Result<()> {
        let state = self.0.state.lock();
        self.0.check_room(&state, state.purpose_in(range, Purpose::Produce), 0)
    }
}

impl State {
    pub(super) fn purpose_in(&self, range: RangeId, ordinary: Purpose) -> Purpose {
        if self.reserved_for.contains(&range) { Purpose::Drain } else { ordinary }
    }
}

impl Inner {
    pub(super) fn check_room(&self, state: &State, purpose: Purpose, bytes: usize) -> Result<()> {
        let min_free = self.config.min_free_bytes;
        let floor = match purpose {
            Purpose::Produce => min_free,
            Purpose::Replicate => min_free / 2,
            // What is left is for flushing the journal, which takes no more than the journal's size.
            Purpose::Drain => (min_free / 4).min(self.config.capacity()),
        };
        if state.free_bytes >= floor + bytes as u64 {
            return Ok(());
        }
        Err(ErrorKind::DiskFull.error(format!(
            "node {} has {} MiB of disk free, and stores new records only with {} MiB; \
             delete a topic, shorten its retention or add disk",
            self.runtime.label(),
            state.free_bytes >> 20,
            min_free >> 20
        )))
    }
}
