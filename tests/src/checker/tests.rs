use super::{Anomaly::*, *};

const A0: RecordId = RecordId { producer: 0, number: 0 };
const A1: RecordId = RecordId { producer: 0, number: 1 };
const B0: RecordId = RecordId { producer: 1, number: 0 };

/// A history of range 0 in which each call is over before the next begins.
#[derive(Default)]
struct Story(History);

impl Story {
    fn produce(self, id: RecordId, outcome: Outcome) -> Self {
        self.0.send(0, id).answered(outcome);
        self
    }

    fn acknowledge(self, id: RecordId, offset: u64) -> Self {
        self.produce(id, Outcome::Acknowledged(offset))
    }

    fn then(self, action: Action) -> Self {
        self.0.note(0, self.0.now(), action);
        self
    }

    fn read_to_end(self, from: u64, ids: &[RecordId]) -> Self {
        self.then(Action::Read { from, records: (from..).zip(ids.iter().copied().map(Some)).collect(), at_end: true })
    }

    fn calm(self) -> Self {
        self.0.declare_calm();
        self
    }

    fn anomalies(self) -> Vec<Anomaly> {
        check(&self.0).err().map_or(Vec::new(), |violations| violations.anomalies().into_iter().collect())
    }
}

fn story() -> Story {
    Story::default()
}

#[test]
fn a_record_with_an_unknown_outcome_may_be_stored_or_not_and_may_arrive_late() {
    let unsure = || story().produce(A0, Outcome::Unknown).calm();
    assert_eq!(unsure().acknowledge(A1, 0).read_to_end(0, &[A1]).anomalies(), []);
    assert_eq!(unsure().acknowledge(A1, 1).read_to_end(0, &[A0, A1]).anomalies(), []);
    assert_eq!(unsure().acknowledge(A1, 0).read_to_end(0, &[A1, A0]).anomalies(), []);
    let pushed = Action::Read { from: 1, records: vec![(1, Some(A0))], at_end: false };
    assert_eq!(unsure().acknowledge(A1, 0).read_to_end(0, &[A1]).then(pushed).anomalies(), []);
}

#[test]
fn a_read_need_not_see_what_was_acknowledged_while_it_ran() {
    let history = History::default();
    let began = history.now();
    history.send(0, A0).answered(Outcome::Acknowledged(0));
    history.note(0, began, Action::Read { from: 0, records: Vec::new(), at_end: true });
    assert_eq!(check(&history), Ok(()));
}

#[test]
fn an_acknowledged_record_that_is_replaced_or_missing_is_lost() {
    let replaced = story().produce(B0, Outcome::Unknown).acknowledge(A0, 0).read_to_end(0, &[B0]);
    assert_eq!(replaced.anomalies(), [Lost]);
    let missing = story().calm().acknowledge(A0, 0).acknowledge(A1, 1).read_to_end(0, &[A0]);
    assert_eq!(missing.anomalies(), [Lost, Stale]);
}

#[test]
fn a_record_at_two_offsets_is_duplicated() {
    let twice = story().produce(B0, Outcome::Unknown).acknowledge(A0, 1).read_to_end(0, &[A0, A0]);
    assert_eq!(twice.anomalies(), [Duplicated]);
}

#[test]
fn pipelined_records_of_one_producer_must_keep_their_order() {
    let history = History::default();
    let first = history.send(0, A0);
    let second = history.send(0, A1);
    first.answered(Outcome::Acknowledged(1));
    second.answered(Outcome::Acknowledged(0));
    assert_eq!(Story(history).anomalies(), [Reordered]);
}

#[test]
fn a_record_must_follow_those_acknowledged_before_it_was_sent() {
    assert_eq!(story().acknowledge(A0, 1).acknowledge(B0, 0).anomalies(), [Reordered]);
}

#[test]
fn reads_that_disagree_or_return_foreign_bytes_are_changed() {
    let unsure = || story().produce(A0, Outcome::Unknown).produce(B0, Outcome::Unknown);
    assert_eq!(unsure().read_to_end(0, &[A0]).read_to_end(0, &[B0]).anomalies(), [Changed]);
    let garbled = Action::Read { from: 0, records: vec![(0, None)], at_end: false };
    assert_eq!(unsure().then(garbled).anomalies(), [Changed]);
}

#[test]
fn a_record_read_before_it_was_sent_is_a_phantom() {
    let early = story().produce(B0, Outcome::Unknown).read_to_end(0, &[A0]);
    assert_eq!(early.anomalies(), [Phantom]);
}

#[test]
fn a_refused_record_must_not_be_stored() {
    assert_eq!(story().produce(A0, Outcome::Refused).read_to_end(0, &[A0]).anomalies(), [StoredThoughRefused]);
}

#[test]
fn a_read_that_skips_an_offset_has_a_gap() {
    let skipping = Action::Read { from: 0, records: vec![(1, Some(A1))], at_end: true };
    assert_eq!(story().acknowledge(A0, 0).acknowledge(A1, 1).then(skipping).anomalies(), [Gap]);
}

#[test]
fn an_end_short_of_what_any_client_knew_is_stale() {
    assert_eq!(story().acknowledge(A0, 0).read_to_end(0, &[]).anomalies(), [Stale]);
    let seen = || story().produce(A0, Outcome::Unknown).read_to_end(0, &[A0]);
    assert_eq!(seen().then(Action::End(0)).anomalies(), [Stale]);
    assert_eq!(seen().then(Action::OutOfRange(1)).anomalies(), [Stale]);
    assert_eq!(seen().then(Action::OutOfRange(2)).anomalies(), []);
}

#[test]
fn only_a_trim_puts_an_early_offset_out_of_range() {
    let two = || story().acknowledge(A0, 0).calm().acknowledge(A1, 1);
    assert_eq!(two().then(Action::Trim(1)).then(Action::OutOfRange(0)).read_to_end(1, &[A1]).anomalies(), []);
    assert_eq!(two().then(Action::OutOfRange(0)).then(Action::Trim(1)).read_to_end(1, &[A1]).anomalies(), [Stale]);
}

#[test]
fn an_end_past_all_that_was_sent_is_false() {
    assert_eq!(story().acknowledge(A0, 0).then(Action::End(2)).anomalies(), [FalseEnd]);
}

#[test]
fn after_the_faults_a_range_must_take_a_record_and_be_read_whole() {
    let before = || story().acknowledge(A0, 0).read_to_end(0, &[A0]).calm();
    assert_eq!(before().read_to_end(0, &[A0]).anomalies(), [Stalled]);
    assert_eq!(before().acknowledge(A1, 1).anomalies(), [Stalled]);
    assert_eq!(before().acknowledge(A1, 1).read_to_end(1, &[A1]).anomalies(), [Stalled]);
    assert_eq!(before().acknowledge(A1, 1).read_to_end(0, &[A0, A1]).anomalies(), []);
    let one_node_fails = Action::GaveUp("node 2 is unavailable".to_owned());
    assert_eq!(before().acknowledge(A1, 1).read_to_end(0, &[A0, A1]).then(one_node_fails).anomalies(), [Stalled]);
    assert_eq!(story().calm().anomalies(), [Stalled]);
}
