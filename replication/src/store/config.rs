//! The store's settings.

use super::journal;

const MIN_JOURNAL_BYTES: u64 = 8 << 10;
const MAX_ROUND_BYTES: u64 = 8 << 20;

/// The store's limits. Any of them may change from one start to the next.
#[derive(Clone, Debug)]
pub struct StoreConfig {
    /// The journal's size, which bounds the work of a restart. A batch must fit in half of it.
    pub journal_bytes: u64,
    /// An append of this size bypasses the journal. It costs a sync of its own, and saves a second write.
    pub bypass_bytes: usize,
    /// How much of the journal may be waiting in memory for the segment files. Half as much stays there for readers.
    pub memory_bytes: u64,
    /// The memory for indexes. One that does not fit is loaded again when a read needs it.
    pub index_bytes: usize,
    /// With more copies than this, a checkpoint writes only those that have changed.
    pub whole_catalog_copies: usize,
    /// How many segment files are kept open.
    pub open_files: usize,
    /// What clients and the scrubber may always read from the disk, beyond what writes pay for.
    pub read_bytes_per_second: u64,
    /// With less free than this, produces are refused. The rest is a reserve for groups, seals and repairs.
    pub min_free_bytes: u64,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            journal_bytes: 128 << 20,
            bypass_bytes: 128 << 10,
            memory_bytes: 32 << 20,
            index_bytes: 64 << 20,
            whole_catalog_copies: 4096,
            open_files: 256,
            read_bytes_per_second: 48 << 20,
            min_free_bytes: 512 << 20,
        }
    }
}

impl StoreConfig {
    /// Limits that suit a simulated disk, and are small enough for a test to reach. Batches may have up to 128 KiB.
    pub fn small() -> Self {
        Self {
            journal_bytes: 256 << 10,
            bypass_bytes: 1 << 10,
            memory_bytes: 64 << 10,
            index_bytes: 4 << 10,
            whole_catalog_copies: 2,
            open_files: 4,
            min_free_bytes: 1 << 20,
            ..Self::default()
        }
    }

    pub(super) fn capacity(&self) -> u64 {
        self.journal_bytes.max(MIN_JOURNAL_BYTES).next_multiple_of(journal::SECTOR)
    }

    pub(super) fn round_bytes(&self) -> usize {
        (self.capacity() / 4).min(MAX_ROUND_BYTES) as usize
    }
}
