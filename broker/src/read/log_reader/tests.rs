use std::sync::Arc;

use rangelog_cluster::MetadataBuilder;
use rangelog_peer::NodeId;
use rangelog_protocol::batch::Record;

use super::*;

/// A range with one segment sealed at offset 10.
struct Stage {
    builder: MetadataBuilder,
    range: RangeId,
}

impl Stage {
    fn new() -> Self {
        let mut builder = MetadataBuilder::new(3);
        let range = builder.create_topic("t", &[NodeId(1)]).ranges[0];
        builder.seal(range, Offset(10), NodeId(2));
        Self { builder, range }
    }

    fn metadata(&self) -> Arc<Metadata> {
        self.builder.metadata()
    }

    fn reader(&self, from: u64) -> LogReader {
        LogReader::of_range(self.range, Offset(from))
    }

    /// A commit point in the segment that is `ahead` of the active one.
    fn watermark(&self, ahead: i64, commit: u64) -> HighWatermark {
        let active = newest_segment(self.metadata().range(self.range).unwrap());
        HighWatermark::plain(SegmentId(active.0.strict_add_signed(ahead)), Offset(commit))
    }

    fn step(&self, reader: &mut LogReader, watermark: HighWatermark) -> Step {
        reader.step(&self.metadata(), &Bound { watermark, tally: None })
    }

    fn fetch(&self, reader: &mut LogReader, watermark: HighWatermark) -> std::ops::Range<u64> {
        match self.step(reader, watermark) {
            Step::Fetch(span) => span.from.0..span.until.0,
            other => panic!("it was to fetch, and asked for {other:?}"),
        }
    }

    fn probe(&self, reader: &mut LogReader, answer: Result<HighWatermark>) {
        assert!(reader.begin_probe(&self.metadata()));
        assert!(!reader.begin_probe(&self.metadata()));
        reader.on_probed(self.range, answer);
    }
}

fn ending_at(end: u64) -> Batch {
    Batch::of([&Record::default()], None).stretched_to(Offset(end))
}

fn unavailable() -> Error {
    ErrorKind::Unavailable.error("no answer")
}

#[test]
fn a_sealed_segment_is_read_to_its_sealed_end_whatever_the_bound() {
    let stage = Stage::new();
    for (ahead, commit) in [(-1, 3), (0, 20), (1, 30)] {
        let mut reader = stage.reader(9);
        reader.isolate(Isolation::Uncommitted);
        assert_eq!(stage.fetch(&mut reader, stage.watermark(ahead, commit)), 9..10);
    }
}

#[test]
fn a_reader_of_committed_records_waits_for_the_stable_offset_in_a_sealed_segment_too() {
    let stage = Stage::new();
    assert_eq!(stage.step(&mut stage.reader(9), stage.watermark(-1, 3)), Step::Wait);
    assert_eq!(stage.fetch(&mut stage.reader(9), stage.watermark(0, 20)), 9..10);
}

#[test]
fn a_bound_holds_for_its_own_segment_only() {
    let stage = Stage::new();
    assert_eq!(stage.fetch(&mut stage.reader(10), stage.watermark(0, 20)), 10..20);
    assert_eq!(stage.step(&mut stage.reader(10), stage.watermark(-1, 20)), Step::Wait);
    assert_eq!(stage.step(&mut stage.reader(10), stage.watermark(1, 20)), Step::Refresh);
}

#[test]
fn only_a_probe_shows_the_end() {
    let stage = Stage::new();
    let mut reader = stage.reader(10);
    reader.on_fetched(&ending_at(20));
    assert_eq!(stage.step(&mut reader, stage.watermark(0, 20)), Step::Wait);
    assert!(reader.is_in_doubt());

    stage.probe(&mut reader, Ok(stage.watermark(0, 25)));
    assert!(!reader.is_at_end());
    assert_eq!(stage.fetch(&mut reader, stage.watermark(0, 25)), 20..25);
    reader.on_fetched(&ending_at(25));
    assert_eq!(stage.step(&mut reader, stage.watermark(0, 25)), Step::End);
    assert!(reader.is_at_end() && !reader.is_in_doubt());
}

#[test]
fn only_a_probe_shows_that_a_position_is_past_the_end() {
    let stage = Stage::new();
    let mut reader = stage.reader(30);
    assert_eq!(stage.step(&mut reader, stage.watermark(0, 20)), Step::Wait);
    stage.probe(&mut reader, Ok(stage.watermark(0, 29)));
    assert!(!reader.is_at_end());
    assert_eq!(stage.step(&mut reader, stage.watermark(0, 29)), Step::Failed);
    assert_eq!(reader.error().and_then(Error::log_end), Some(29));
}

#[test]
fn a_failed_probe_holds_up_no_fetch_and_is_tried_again() {
    let stage = Stage::new();
    let mut reader = stage.reader(0);
    stage.probe(&mut reader, Err(unavailable()));
    assert!(reader.has_setback() && !reader.begin_probe(&stage.metadata()));
    assert_eq!(stage.fetch(&mut reader, stage.watermark(0, 10)), 0..10);
    reader.retry();
    assert!(!reader.has_setback() && reader.begin_probe(&stage.metadata()));
}

#[test]
fn each_segments_primary_is_asked_and_the_answer_of_an_earlier_one_confirms_nothing() {
    let mut stage = Stage::new();
    let mut reader = stage.reader(10);
    stage.probe(&mut reader, Ok(stage.watermark(0, 10)));
    assert!(!reader.begin_probe(&stage.metadata()));
    stage.builder.seal(stage.range, Offset(10), NodeId(3));
    stage.probe(&mut reader, Ok(stage.watermark(-1, 10)));
    assert!(reader.has_setback() && !reader.is_at_end());
}

#[test]
fn a_reader_that_goes_on_from_a_watch_probes_only_if_it_finds_nothing() {
    let stage = Stage::new();
    let reader = || LogReader::after_watch(stage.range, Offset(10), stage.watermark(0, 10));
    assert!(reader().begin_probe(&stage.metadata()));
    let mut served = reader();
    served.on_fetched(&ending_at(12));
    assert!(!served.begin_probe(&stage.metadata()));
}

#[test]
fn a_reader_that_is_moved_probes_again_only_beyond_what_it_knows_to_be_committed() {
    let stage = Stage::new();
    let mut reader = stage.reader(10);
    stage.probe(&mut reader, Ok(stage.watermark(0, 10)));
    stage.fetch(&mut reader, stage.watermark(0, 20));
    let probes = [0, 20, 21].map(|from| reader.moved_to(Offset(from)).begin_probe(&stage.metadata()));
    assert_eq!(probes, [false, false, true]);
    assert_eq!(stage.step(&mut reader.moved_to(Offset(20)), stage.watermark(0, 20)), Step::Wait);
}

#[test]
fn a_fetch_that_lost_a_race_with_retention_is_reported_as_the_loss_that_it_is() {
    let mut stage = Stage::new();
    let mut reader = stage.reader(3);
    reader.on_failed(unavailable());
    assert_eq!(stage.step(&mut reader, stage.watermark(0, 10)), Step::Failed);
    assert!(reader.has_setback());

    stage.builder.advance_start(stage.range, Offset(10));
    assert_eq!(stage.step(&mut reader, stage.watermark(0, 10)), Step::Failed);
    reader.retry();
    assert_eq!((reader.next(), reader.error().and_then(Error::log_start)), (Offset(3), Some(10)));
}

#[test]
#[should_panic(expected = "was at offset 5")]
fn it_never_moves_back() {
    Stage::new().reader(5).on_fetched(&ending_at(5));
}
