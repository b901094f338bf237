//! The journal's parser, given rounds that are wrong although their checksum is right.

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;
use crate::{
    frame::fill_in_checksum,
    store::{
        entry::{Entry, Extent},
        journal::{HEADER_LEN, Ring},
    },
};

const RING: Ring = Ring { generation: 7, capacity: 1 << 20 };

/// The header and the directory of a round with one entry of each kind.
fn directory() -> Vec<u8> {
    let from = Boundary::start(A);
    let frames = frames(A, 0, 2);
    let to = Boundary { offset: offset(2), position: frames.len() as u64 };
    let extent = Extent { segment: A, from, to, max_timestamp: 1001 };
    let entries = [
        Entry::Write(extent),
        Entry::Bypassed(extent),
        Entry::Fence { segment: A, health: Health::Doubtful, damage: Some(to) },
        Entry::Delete { segment: B },
    ];
    let round = RING.round(0, &entries, [&frames].into_iter());
    let bytes = round.bytes[..HEADER_LEN + round.header.directory_len].to_vec();
    assert_eq!(journal::entries(&bytes).unwrap().as_deref(), Some(&entries[..]));
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_round_that_is_taken_fits_the_journal_and_has_the_frames_that_its_entries_name(
        changes in vec((any::<Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = directory();
        changes.iter().for_each(|(position, byte)| *position.get_mut(&mut bytes) = *byte);
        fill_in_checksum(&mut bytes);
        if let Some((header, entries)) = RING.claim(0, &bytes).zip(journal::entries(&bytes).ok().flatten()) {
            prop_assert!(header.end() <= RING.capacity);
            prop_assert_eq!(entries.iter().map(Entry::frames_len).sum::<usize>(), header.frames_len);
        }
    }
}
