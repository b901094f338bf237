//! The file that holds a [`History`]. Every call blocks.
//!
//! Invariant: after any crash the file has every write that had returned. It has two slots, which are overwritten in
//! turn, so a torn write leaves the other whole. Writing in place also takes one sync, and no free space.

use std::{io, sync::Arc};

use prost::Message;
use rangelog_protocol::{ErrorKind, FormatLevel, Result};
use rangelog_runtime::disk::{Disk, File};

use super::history::History;
use crate::files::Envelope;

pub(super) const FILE: Envelope = Envelope { path: "history", magic: *b"RLHISTRY" };
/// Twice the size of a history with the most members and runs.
const SLOT_LEN: usize = 8 << 10;

#[derive(Clone)]
pub(super) struct HistoryFile(Arc<dyn File>);

impl HistoryFile {
    /// Atomically puts a file with `history` in the place of any other.
    pub fn create(disk: &dyn Disk, history: &History) -> io::Result<Self> {
        let mut slot = encode(history);
        slot.resize(SLOT_LEN, 0);
        disk.replace(FILE.path, &slot.repeat(2))?;
        disk.open(FILE.path).map(Self)
    }

    /// Durably stores a history that is one tick on from the last.
    pub fn write(&self, history: &History) -> io::Result<()> {
        self.0.write_at(&encode(history), history.latest().tick % 2 * SLOT_LEN as u64)?;
        self.0.sync()
    }
}

pub(super) fn read(disk: &dyn Disk) -> Result<Option<History>> {
    let Some(bytes) = disk.read_whole(FILE.path).map_err(|error| FILE.failed(error))? else { return Ok(None) };
    let (first, second) = bytes.split_at_checked(SLOT_LEN).ok_or_else(|| FILE.damaged("it is cut short"))?;
    match (decode(first), decode(second)) {
        (Ok(first), Ok(second)) => Ok(Some(std::cmp::max_by_key(first, second, History::latest))),
        (Err(error), _) | (_, Err(error)) if error.kind() != ErrorKind::Damaged => Err(error),
        // The other slot is torn or damaged. If it was the later one, the other nodes may have heard of its tick.
        (Ok(mut history), Err(_)) | (Err(_), Ok(mut history)) => {
            history.tick();
            Ok(Some(history))
        }
        (Err(error), Err(_)) => Err(error),
    }
}

fn encode(history: &History) -> Vec<u8> {
    let slot = FILE.wrap(FormatLevel::TWO, &history.to_stored().encode_to_vec());
    assert!(slot.len() <= SLOT_LEN, "a history of {} bytes does not fit its slot", slot.len());
    slot
}

fn decode(slot: &[u8]) -> Result<History> {
    FILE.decode(slot).map(|(_, history)| History::from_stored(history))
}

#[cfg(test)]
mod tests {
    use rangelog_peer::{NodeId, RunId};
    use rangelog_runtime::simulation::SimDisk;

    use super::{super::Progress, *};

    /// A history of the most members, which takes several sectors, and the file that it has been written to.
    fn written(disk: &SimDisk) -> (History, HistoryFile) {
        let mut history = History::default();
        history.begin_run(RunId(1));
        history.seen.extend((0..128).map(|node| (NodeId(!node), Progress { run: RunId(!0), tick: !0 })));
        let file = HistoryFile::create(&*disk.mount(), &history).unwrap();
        history.tick();
        file.write(&history).unwrap();
        (history, file)
    }

    #[test]
    fn a_power_cut_in_a_write_takes_back_no_earlier_one() {
        for seed in 0..40 {
            let disk = SimDisk::new(seed);
            let (history, file) = written(&disk);
            let mut next = history.clone();
            next.tick();
            next.seen.pop_first();
            disk.power_cut_after(seed % 2);
            file.write(&next).unwrap_err();
            assert!(read(&*disk.mount()).unwrap().unwrap().includes(history.latest()), "seed {seed}");
        }
    }

    #[test]
    fn damage_to_either_slot_takes_back_no_tick() {
        for position in [100, SLOT_LEN as u64 + 100] {
            let disk = SimDisk::new(0);
            let (history, _) = written(&disk);
            disk.flip_bit(FILE.path, position);
            assert!(read(&*disk.mount()).unwrap().unwrap().includes(history.latest()), "at {position}");
        }
    }
}
