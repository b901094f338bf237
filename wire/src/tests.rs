use bytes::BufMut;

use super::{reader::MAX_ELEMENTS, *};

messages! { Decode:
    struct Question { names: Option<Vec<String>>, old: i16 [..=1], new: i32 [2..] = 7 }
}

messages! { Encode:
    struct Answer { note: Option<String>, new: i16 [2..], records: Records, last: bool }
    struct Tagged { ratio: f64; 0 => names: Vec<String>, 1 => epoch: i64, 3 => is_ready: bool }
}

fn layout(version: i16) -> Layout {
    Layout { version, flexible: version >= 2 }
}

fn decode(version: i16, bytes: &[u8]) -> Result<Question, Malformed> {
    Reader::new(Bytes::copy_from_slice(bytes), layout(version)).read()
}

fn encode(version: i16, answer: &impl Encode) -> Vec<Bytes> {
    let mut writer = Writer::new(layout(version));
    writer.write(answer);
    writer.finish()
}

#[test]
fn a_field_is_read_only_in_its_versions_and_unknown_tags_are_skipped() {
    let old = decode(1, b"\0\0\0\x01\0\x02hi\0\x05").unwrap();
    assert_eq!((old.names, old.old, old.new), (Some(vec!["hi".to_owned()]), 5, 7));
    let new = decode(2, b"\0\0\0\0\x09\x01\x63\x02xy").unwrap();
    assert_eq!((new.names, new.old, new.new), (None, 0, 9));
}

#[test]
fn a_count_that_the_bytes_do_not_back_is_refused() {
    assert!(decode(1, b"\x7f\xff\xff\xff").is_err());
    assert!(decode(2, b"\xff\xff\xff\xff\x07").is_err());
    assert!(decode(2, b"\x80\x80\x80\x80\x80\x00\0\0\0\0\0").is_err());
}

#[test]
fn a_request_has_a_limited_number_of_elements() {
    let with_names = |count: usize| {
        let mut bytes = (count as i32).to_be_bytes().to_vec();
        bytes.put_bytes(0, 2 * count + 2);
        decode(1, &bytes).is_ok()
    };
    assert_eq!([with_names(MAX_ELEMENTS), with_names(MAX_ELEMENTS + 1)], [true, false]);
}

#[test]
fn no_records_are_written_as_empty_and_never_as_null() {
    assert_eq!(encode(1, &Answer::default()).concat(), b"\0\0\0\x07\xff\xff\0\0\0\0\0");
    assert_eq!(encode(2, &Answer::default()).concat(), b"\0\0\0\x06\0\0\0\x01\0\0");
}

#[test]
fn a_tagged_field_is_written_only_if_it_has_a_value_and_the_version_is_flexible() {
    let tagged = Tagged { ratio: 2.0, names: Some(vec!["hi".to_owned()]), epoch: None, is_ready: Some(true) };
    assert_eq!(encode(1, &tagged).concat()[4..], *b"\x40\0\0\0\0\0\0\0");
    assert_eq!(encode(2, &tagged).concat()[12..], *b"\x02\0\x04\x02\x03hi\x03\x01\x01");
}

#[test]
fn a_large_batch_is_shared_and_counted_in_the_frames_length() {
    let batch = Bytes::from(vec![1; 20_000]);
    let pieces = encode(1, &Answer { records: Records(vec![batch.clone()]), ..Answer::default() });
    assert_eq!(pieces[1].as_ptr(), batch.as_ptr());
    assert_eq!(pieces[0][..4], (pieces.concat().len() as u32 - 4).to_be_bytes());
}

#[test]
fn a_string_too_long_for_its_length_is_cut_between_characters() {
    let frame = encode(1, &Answer { note: Some("é".repeat(20_000)), ..Answer::default() }).concat();
    assert_eq!(frame[4..6], 32_766_i16.to_be_bytes());
}
