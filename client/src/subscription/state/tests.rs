use rangelog_protocol::{
    ClusterId, TopicId,
    batch::{Batch, Record},
};

use super::*;

fn held(offset: u64) -> api::HeldOffset {
    api::HeldOffset { range: 0, grant: 7, offset }
}

fn opened(resumed: Vec<u32>) -> Event {
    let cursor = Cursor::new(ClusterId(1), TopicId(1)).to_string();
    Event::Opened(api::Opened { cursor, member: "m".to_owned(), resumed })
}

/// A member that has been sent three records, which `edit` may have changed, and has handed out the first.
fn member(edit: impl FnOnce(&mut Vec<u8>)) -> State {
    let mut batch = Batch::of(&vec![Record::default(); 3], None).bytes().to_vec();
    edit(&mut batch);
    let mut state = State::new(api::Subscription { membership: Some(Default::default()), ..Default::default() });
    let records = Event::Records(api::Pushed { batches: vec![batch.into()], ..Default::default() });
    [opened(vec![]), Event::Assigned(held(0)), records].into_iter().for_each(|it| state.on_event(it).unwrap());
    assert_eq!(state.take().unwrap().unwrap().offset, 0);
    state
}

const FIRST: Position = Position { range: 0, offset: 0 };

#[test]
fn a_recalled_range_yields_nothing_more_and_is_released_once_its_records_are_acknowledged() {
    let mut state = member(|_| ());
    state.on_event(Event::Recalled(held(3))).unwrap();
    assert_eq!((state.take(), state.take_news()), (Ok(None), None));
    state.acknowledge(FIRST);
    let news = state.take_news().unwrap();
    assert_eq!((news.acknowledge, news.release), (vec![held(1)], vec![held(1)]));
}

#[test]
fn an_unanswered_acknowledgement_is_repeated_on_the_next_stream_or_else_left_in_doubt() {
    for resumed in [vec![0], vec![]] {
        let mut state = member(|_| ());
        state.acknowledge(FIRST);
        state.take_news();
        state.on_broken();
        assert_eq!((state.take(), state.opening().membership.unwrap().resume), (Ok(None), vec![held(1)]));
        state.on_event(opened(resumed.clone())).unwrap();
        let expected = match resumed.len() {
            0 => (None, Some(Ok(())), false),
            _ => (Some(vec![held(1)]), None, true),
        };
        let repeated = state.take_news().map(|news| news.acknowledge);
        assert_eq!((repeated, state.verdict(), state.doubts.is_empty()), expected);
    }
}

#[test]
fn a_transaction_gets_no_positions_once_a_range_that_fed_it_is_lost_even_if_that_comes_back() {
    for loss in [Event::Revoked(held(0)), opened(vec![])] {
        let mut state = member(|_| ());
        assert_eq!(state.owed_positions(), Ok(vec![held(1)]));
        state.on_event(loss).unwrap();
        state.on_event(Event::Assigned(api::HeldOffset { grant: 8, ..held(0) })).unwrap();
        assert_eq!(state.owed_positions().unwrap_err().kind(), ErrorKind::RangeLost);
    }
}

#[test]
fn a_record_that_cannot_be_decoded_names_its_place_and_is_never_skipped() {
    // The third record now claims headers that it lacks.
    let mut state = member(|batch| *batch.last_mut().unwrap() = 0x7e);
    assert_eq!(state.take().unwrap().unwrap().offset, 1);
    for _ in 0..2 {
        assert!(state.take().unwrap_err().message().contains("range 0: cannot decode the record at offset 2"));
    }
}
