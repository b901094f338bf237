//! The exact bytes of every stored structure, as the release that brought it in wrote them, and what a reader makes of any others.

use super::*;
use crate::{
    frame::{Label, LabelKind, fill_in_checksum},
    store::{
        catalog::{Catalog, OnBase, Suspicion},
        entry::{Entry, Extent},
        files::{Caching, Change},
        index::Index,
        journal::Ring,
        stored,
    },
};

const SEGMENT: SegmentRef = SegmentRef { range: RangeId(3), id: SegmentId(300), base: Offset(100) };
const RING: Ring = Ring { generation: 0x0102_0304_0506_0708, capacity: 1 << 20 };
const FROM: Boundary = Boundary { position: 70_000, offset: Offset(500) };
const TO: Boundary = Boundary { position: 70_004, offset: Offset(502) };

const CATALOG: &str = "a7ea8784524c4341544c4f47010000003f00000001888e98a8c0e08081018080408020ffffffffff\
    ffffffff0100020101640064010000000003ac0264f4a204f60380a0abfef962010201d80401f0a2\
    04f403";
const CATALOG_ON_BASE: &str = "da6352ce524c4341544c4f47020000004400000001888e98a8c0e08081018080408020ffffffffff\
    ffffffff0100020101640064010000000003ac0264f4a204f60380a0abfef962010201d80401f0a2\
    04f4030701020264";
const BASE: &str = "871bd153524c434154424153010000002f0000000702150201016400640100000000020264006401\
    00000000160203ac02640064010000000001636400640100000000";
const ROUND: &str = "68ff053e010000000807060504030201000400000000000000040000000000003700000004000000\
    050003ac0264f0a204f403f4a204f603010103ac02640101f0a204f4030101016400000202026403\
    03ac0264f0a204f403f4a204f6030161626364";
const STAMP: &str = "c4a3c4a2010000000807060504030201000600000000000000040000000000000000000000000000";
const LABELLED_INDEX: &str = "75e7d1c5524c50494e444558010000002200000003ac0264ca01660100640a0002010100646501090a\
    030165656501090a0100640166";
const INDEX: &str = "dedaf2a9524c494e44455800010000001f00000003ac0264cf9c02f001020064cc10f78302e201d8\
    1005648401a401c401e401";
const HEADER: &str = "2a0c8914524c5345474d4e54010000001800000003000000000000002c0100000000000064000000\
    00000000";

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn catalog() -> Catalog {
    let mut suspicion = Suspicion::default();
    suspicion.raise(Health::Doubtful);
    let full = Summary {
        segment: SEGMENT,
        end: TO,
        max_timestamp: 1_700_000_000_000,
        fenced: true,
        health: Health::Unknown,
        sealed: Some(Offset(600)),
        damage: Some(FROM),
    };
    Catalog { replay: Some((RING, 4096)), suspicion, copies: vec![Summary::empty(A), full], base: None }
}

fn entries() -> [Entry; 5] {
    let extent = Extent { segment: SEGMENT, from: FROM, to: TO, max_timestamp: -1 };
    [
        Entry::Write(extent),
        Entry::Fence { segment: SEGMENT, health: Health::Doubtful, damage: Some(FROM) },
        Entry::Fence { segment: A, health: Health::Sound, damage: None },
        Entry::Delete { segment: B },
        Entry::Bypassed(extent),
    ]
}

#[tokio::test(start_paused = true)]
async fn the_catalog_keeps_its_bytes() {
    let node = Node::new().await;
    catalog().save(&node.store.0.files).unwrap();
    let file = node.machine.disk.inspect().read_whole(catalog::PATH).unwrap().unwrap();
    assert_eq!(hex(&file), CATALOG.repeat(2));
    assert_eq!(Catalog::decode(&file), Ok(catalog()));
}

#[tokio::test(start_paused = true)]
async fn a_catalog_with_a_base_keeps_its_bytes_and_overrules_the_base() {
    let node = Node::new().await;
    let files = &node.store.0.files;
    let on_base = |generation| Catalog { base: Some(OnBase { generation, removed: vec![B] }), ..catalog() };
    let other = SegmentRef { id: SegmentId(99), ..A };
    let pieces = [[A, B], [SEGMENT, other]].map(|piece| catalog::encode_piece(piece.map(Summary::empty).into()));
    catalog::save_base(files, &stored::Base { generation: 7, pieces: pieces.into() }).unwrap();
    on_base(7).save(files).unwrap();

    let read = |path: &str| node.machine.disk.inspect().read_whole(path).unwrap().unwrap();
    assert_eq!([hex(&read(catalog::PATH)), hex(&read("catalog.1"))], [CATALOG_ON_BASE, BASE].map(|it| it.repeat(2)));
    let copies = Catalog::decode(&read(catalog::PATH)).unwrap().all_copies(files).unwrap().unwrap();
    let expected = catalog().copies.into_iter().chain([Summary::empty(other)]).map(|copy| (copy.segment, copy));
    assert_eq!(copies, expected.collect());
    assert_eq!(on_base(9).all_copies(files).unwrap(), None, "a base of another generation is as good as lost");
}

#[test]
fn a_round_and_its_stamp_keep_their_bytes() {
    let round = RING.round(1024, &entries(), [&Bytes::from("abcd")].into_iter());
    assert_eq!(hex(&round.bytes), format!("{ROUND:0<1024}{STAMP:0<1024}"));
    let directory = &round.bytes[..journal::HEADER_LEN + round.header.directory_len];
    assert_eq!(journal::entries(directory).unwrap(), Some(entries().into()));
}

#[test]
fn an_index_keeps_its_bytes() {
    let mut index = Index::new(SEGMENT);
    index.extend(&Slice::longest(SEGMENT, Boundary::start(SEGMENT), &frames(SEGMENT, 0, 70)));
    let file = index.encode();
    assert_eq!(hex(&file), INDEX);
    assert_eq!(Index::decode(&file).unwrap().encode(), file);
}

#[test]
fn the_index_of_a_labelled_segment_keeps_its_bytes() {
    let batch = Batch::of(&[Record { timestamp: 5, ..Record::default() }], None);
    let mut frames = BytesMut::new();
    for (nth, (kind, partition)) in (0..).zip([(LabelKind::Part, 1), (LabelKind::LastPart, 3)]) {
        let label = Label { kind, partition, offset: Offset(9) };
        Frame::encode(&mut frames, SEGMENT.id, SEGMENT.base + nth, Some(label), b"", &batch);
    }
    let mut index = Index::new(SEGMENT);
    index.extend(&Slice::longest(SEGMENT, Boundary::start(SEGMENT), &frames.freeze()));
    let file = index.encode();
    assert_eq!(hex(&file), LABELLED_INDEX);
    assert_eq!(Index::decode(&file).unwrap().partitions, index.partitions);
}

#[tokio::test(start_paused = true)]
async fn a_segment_files_header_keeps_its_bytes() {
    let node = Node::new().await;
    let write = Change::Write { position: 0, bytes: Bytes::new(), caching: Caching::Keep };
    node.store.0.files.apply(vec![(SEGMENT, write)]).unwrap();
    assert_eq!(hex(&node.machine.disk.inspect().read_whole(&log_path(SEGMENT)).unwrap().unwrap()), HEADER);
}

#[tokio::test(start_paused = true)]
async fn a_catalog_with_trailing_bytes_stops_the_start() {
    let node = Node::new().await;
    let disk = node.machine.disk.inspect();
    let file = disk.read_whole(catalog::PATH).unwrap().unwrap();
    let longer = [&file[envelope::HEADER_LEN..file.len() / 2], &[1]].concat();
    disk.replace(catalog::PATH, &catalog::FORMAT.wrap(&longer).repeat(2)).unwrap();
    assert!(node.refusal_to_start().await.message().contains("cannot decode the catalog"));
}

#[tokio::test(start_paused = true)]
async fn a_round_with_an_unknown_entry_or_trailing_bytes_stops_the_start() {
    // The directory is a count, and then one fence, which begins with its kind.
    for (position, byte) in [(journal::HEADER_LEN + 1, 4), (journal::HEADER_LEN, 0)] {
        let node = Node::new().await;
        node.fence(A).await;
        let file = node.machine.disk.inspect().open(journal::PATH).unwrap();
        let mut round = file.read_up_to(0, journal::HEADER_LEN + 7).unwrap();
        round[position] = byte;
        fill_in_checksum(&mut round);
        file.write_at(&round, 0).unwrap();
        assert!(node.refusal_to_start().await.message().contains("the journal has a round"));
    }
}
