use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;

fn cursor(positions: &[(u32, u64)]) -> Cursor {
    let mut cursor = Cursor::new(ClusterId(0x0123_4567_89ab_cdef), TopicId(3));
    positions.iter().for_each(|&(range, offset)| cursor.served(range, Offset(offset)));
    cursor
}

/// Text with a sound checksum over whatever `bytes` are.
fn text_of(mut bytes: Vec<u8>) -> String {
    bytes.put_u32(checksum(&bytes));
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

#[test]
fn a_cursor_of_the_first_layout_is_read_and_written_the_same_for_ever() {
    let text = "AQEjRWeJq83vAwZUAQIDAoKAgICAQPakp9g";
    let cursor = cursor(&[(0, 41), (3, 0), (4, 0), (5, 1 << 40)]);
    assert_eq!(cursor.to_string(), text);
    assert_eq!(text.parse(), Ok(cursor));
}

#[test]
fn a_cursor_from_after_more_passes_than_its_topic_has_had_is_refused() {
    let cursor = Cursor { passes: 3, ..cursor(&[(0, 41)]) };
    assert_eq!(cursor.check_passes(3), Ok(()));
    assert_eq!(cursor.check_passes(2).unwrap_err().kind(), ErrorKind::InvalidCursor);
}

#[test]
fn idle_ranges_take_next_to_no_room() {
    let mut positions: Vec<_> = (0..10_000).map(|range| (range, 0)).collect();
    positions.push((5000, 123_456));
    assert!(cursor(&positions).to_string().len() < 40);
}

#[test]
fn a_range_added_later_is_read_from_its_start_and_takes_its_turn() {
    let cursor = cursor(&[(1, 5), (0, 9)]);
    assert_eq!((cursor.position(1), cursor.position(2)), (Some(Offset(5)), None));
    assert_eq!(cursor.serving_order(0..3), [1, 2, 0]);
}

#[test]
fn a_foreign_cursor_is_refused_with_the_reason() {
    let cursor = cursor(&[(1, 5)]);
    let fault = |cluster, topic, ranges| cursor.check(cluster, topic, "t", ranges).map_err(|error| error.to_string());
    assert_eq!(fault(cursor.cluster, cursor.topic, 2), Ok(()));
    assert!(fault(ClusterId(9), cursor.topic, 2).unwrap_err().contains("belongs to cluster 0123456789abcdef"));
    assert!(fault(cursor.cluster, TopicId(4), 2).unwrap_err().contains("another topic"));
    assert!(fault(cursor.cluster, cursor.topic, 1).unwrap_err().contains("names 2 ranges"));
    assert!(text_of(vec![ALONE + 1]).parse::<Cursor>().unwrap_err().message().contains("newer release"));
}

#[test]
fn a_run_of_absurd_length_is_refused_before_it_is_allocated() {
    let mut bytes = [&[LISTED][..], &[0; 10], &[1]].concat();
    encode_varint(1 << 60, &mut bytes);
    assert!(text_of(bytes).parse::<Cursor>().is_err());
}

fn any_cursor() -> impl Strategy<Value = Cursor> {
    let number = || prop_oneof![0..3_u64, any::<u64>()];
    (vec((0..20_u32, number()), 0..30), number())
        .prop_map(|(positions, passes)| Cursor { passes, ..cursor(&positions) })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_cursor_reads_back_exactly_and_looks_like_neither_a_flag_nor_a_time(cursor in any_cursor()) {
        prop_assert!(cursor.to_string().starts_with('A'));
        prop_assert_eq!(cursor.to_string().parse::<Cursor>()?, cursor);
    }

    #[test]
    fn a_cursor_with_a_character_changed_or_its_end_cut_is_refused(cursor in any_cursor(), index: Index, c in b'!'..=b'~') {
        let text = cursor.to_string();
        let (before, after) = text.split_at(index.index(text.len()));
        let changed = format!("{before}{}{}", char::from(c), &after[1..]);
        prop_assert!(changed == text || changed.parse::<Cursor>().is_err());
        prop_assert!(before.parse::<Cursor>().is_err());
    }

    #[test]
    fn a_forged_body_is_refused_or_is_a_cursor_like_any_other(body in vec(any::<u8>(), 0..24)) {
        for cursor in (WITH_PASSES..=ALONE).flat_map(|layout| text_of([&[layout][..], &body].concat()).parse::<Cursor>()) {
            prop_assert_eq!(cursor.serving_order(0..3).len(), 3);
            prop_assert_eq!(cursor.to_string().parse::<Cursor>()?, cursor);
        }
    }
}

#[test]
fn an_elastic_cursor_stays_small_however_long_the_history_and_reads_back() {
    let frontier = (0..8).map(|range| (1_000_000 + 3 * range, Offset(123_456))).collect();
    for cursor in
        [Cursor::lineal(ClusterId(1), TopicId(1), frontier), Cursor::alone(ClusterId(1), TopicId(1), 9, Offset(4))]
    {
        assert!(cursor.to_string().len() < 70);
        assert_eq!(cursor.to_string().parse(), Ok(cursor));
    }
}
