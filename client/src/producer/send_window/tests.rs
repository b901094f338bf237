use ErrorKind::{DiskFull, OutOfSequence, OutcomeUnknown, Unavailable, UnknownProducer};
use rangelog_protocol::{Offset, batch::Record};

use super::*;

/// A send window whose batches have two records each, and are known by letters.
struct Story {
    send_window: SendWindow<char, Offset>,
    now: Instant,
    tries: Vec<u32>,
}

impl Story {
    fn with(batches: &str) -> Self {
        let now = Instant::now();
        let mut story = Self { send_window: SendWindow::new(7, now), now, tries: Vec::new() };
        story.push(batches);
        story
    }

    fn push(&mut self, batches: &str) {
        for name in batches.chars() {
            let mut builder = BatchBuilder::with_capacity(0);
            (0..2).for_each(|_| builder.push(&Record::default()));
            self.send_window.push(builder, Compression::None, name, self.now);
        }
    }

    /// Waits out any pause, sends what is due, and returns each batch's epoch and first sequence.
    fn send(&mut self) -> Vec<(i16, i32)> {
        let mut sent = Vec::new();
        self.now += Duration::from_secs(1);
        self.tries.clear();
        self.send_window.send_due(self.now, |number, batch| {
            self.tries.push(number);
            sent.extend(batch.sequence().map(|sequence| (sequence.epoch, sequence.first)));
        });
        sent
    }

    /// Answers one of the batches sent last.
    fn answer(&mut self, index: usize, result: Result<u64, ErrorKind>) {
        self.send_window.answer(self.tries[index], result.map(Offset).map_err(|kind| kind.error("why")), self.now);
    }

    fn settled(&mut self) -> Vec<(char, Result<u64, ErrorKind>)> {
        let settled = self.send_window.take_settled();
        settled.map(|(name, it)| (name, it.map(|at| at.0).map_err(|error| error.kind()))).collect()
    }
}

#[test]
fn the_window_is_counted_from_the_oldest_unsettled_batch() {
    let mut story = Story::with("abcde");
    story.send();
    (1..5).for_each(|index| story.answer(index, Ok(2 * index as u64)));
    assert!(!story.send_window.has_room() && story.settled().is_empty());

    story.answer(0, Ok(0));
    assert!(story.send_window.has_room());
    assert_eq!(story.settled(), [('a', Ok(0)), ('b', Ok(2)), ('c', Ok(4)), ('d', Ok(6)), ('e', Ok(8))]);
}

#[test]
fn after_a_passing_failure_everything_is_sent_again_unchanged_and_in_order() {
    let mut story = Story::with("abc");
    let first = story.send();
    story.answer(1, Err(UnknownProducer));
    story.answer(0, Err(Unavailable));
    story.answer(2, Err(UnknownProducer));
    assert_eq!((story.send(), first), (vec![(0, 0), (0, 2), (0, 4)], vec![(0, 0), (0, 2), (0, 4)]));
    assert_eq!(story.settled(), []);
}

#[test]
fn a_late_answer_from_an_abandoned_node_is_ignored() {
    let mut story = Story::with("a");
    story.send();
    let abandoned = story.tries[0];
    story.send_window.retry_all();
    story.send();
    story.send_window.answer(abandoned, Err(DiskFull.error("why")), story.now);
    story.answer(0, Ok(9));
    assert_eq!(story.settled(), [('a', Ok(9))]);
}

#[test]
fn a_refusal_does_not_clear_the_doubt_of_an_earlier_try() {
    let mut story = Story::with("a");
    story.send();
    story.send_window.retry_all();
    story.push("b");
    story.send();
    story.answer(0, Err(DiskFull));
    story.answer(1, Err(OutOfSequence));
    assert_eq!(story.settled(), [('a', Err(OutcomeUnknown)), ('b', Err(DiskFull))]);
}

#[test]
fn giving_up_tells_sent_from_unsent_and_fences_what_may_still_arrive() {
    let mut story = Story::with("a");
    story.send();
    story.push("b");
    story.send_window.fail(&Unavailable.error("timed out"));
    assert_eq!(story.settled(), [('a', Err(OutcomeUnknown)), ('b', Err(Unavailable))]);

    story.push("c");
    assert_eq!(story.send(), [(1, 0)]);
}

#[test]
fn a_forgotten_producer_starts_a_new_epoch_once_overtaking_is_ruled_out() {
    let mut story = Story::with("ab");
    story.send();
    story.answer(0, Ok(0));
    story.answer(1, Err(UnknownProducer));
    assert_eq!(story.send(), [(0, 2)], "b may merely have overtaken a");

    story.answer(0, Err(UnknownProducer));
    assert_eq!(story.send(), [(1, 0)]);
}

#[test]
fn a_batch_that_may_be_stored_is_never_renumbered() {
    let mut story = Story::with("a");
    story.send();
    story.answer(0, Err(OutcomeUnknown));
    story.send();
    story.answer(0, Err(UnknownProducer));
    assert_eq!((story.send(), story.settled()), (vec![], vec![('a', Err(OutcomeUnknown))]));
}

#[test]
fn a_send_window_that_was_idle_for_long_does_not_count_on_being_remembered() {
    let mut story = Story::with("a");
    story.send();
    story.answer(0, Ok(0));
    story.now += PRODUCER_EXPIRY;
    story.push("b");
    assert_eq!((story.send_window.stuck_for(story.now), story.send()), (Duration::ZERO, vec![(1, 0)]));
}

#[test]
fn sequences_wrap_to_zero_as_in_kafka() {
    let mut story = Story::with("");
    story.send_window.next.first = i32::MAX;
    story.push("ab");
    assert_eq!(story.send(), [(0, i32::MAX), (0, 1)]);
}
