use std::io;

use super::*;

fn values(input: &[u8], format: Format) -> Result<Vec<Vec<u8>>, String> {
    let mut input = Input::new(input, format);
    let mut values = Vec::new();
    while let Some((_, record)) = input.next().map_err(|error| format!("{error:#}"))? {
        values.push(record.value.unwrap().to_vec());
    }
    Ok(values)
}

#[test]
fn line_endings_and_a_byte_order_mark_are_not_data() {
    for input in ["a\n\nb\n", "a\r\n\r\nb\r\n", "a\n\nb", "\u{feff}a\r\n\nb"] {
        assert_eq!(values(input.as_bytes(), Format::Lines).unwrap(), [&b"a"[..], b"", b"b"], "{input:?}");
    }
    assert_eq!(values(BYTE_ORDER_MARK, Format::Lines), Ok(Vec::new()));
}

#[test]
fn every_other_byte_is_kept() {
    let lines = [&b"\xff\xfe\0 a\rb\t"[..], "\u{feff}c".as_bytes()];
    assert_eq!(values(&lines.join(&b'\n'), Format::Lines).unwrap(), lines);
}

#[test]
fn blank_json_lines_are_skipped_and_still_counted() {
    let input = "\u{feff}{\"value\":\"a\"}\r\n\r\n \t\n\u{feff}{\"value\":\"b\"}";
    assert_eq!(values(input.as_bytes(), Format::Json).unwrap(), [b"a", b"b"]);
    assert!(values(format!("{input}\n{{").as_bytes(), Format::Json).unwrap_err().starts_with("line 5: "));
}

#[test]
fn utf16_is_refused_rather_than_stored_as_garbage() {
    for input in [b"\xff\xfea\0\n\0", b"\xfe\xff\0a\0\n"] {
        assert!(values(input, Format::Lines).unwrap_err().contains("iconv"));
    }
}

#[test]
fn an_endless_line_is_refused_at_the_limit() {
    let mut input = Input { max_line_bytes: 1024, ..Input::new(io::repeat(b'x').take(1 << 20), Format::Lines) };
    assert!(format!("{:#}", input.next().unwrap_err()).contains("line 1: it goes on for more than 1KiB"));
    assert_eq!(input.line.len(), 1025);
}

#[test]
fn a_record_is_not_held_back_for_a_line_that_is_blank_or_unfinished() {
    for (rest, at_hand) in [("\n \n", false), ("{\"value\":", false), ("\n{\"value\":\"b\"}\n", true)] {
        let mut input = Input::new(io::Cursor::new(format!("{{\"value\":\"a\"}}\n{rest}")), Format::Json);
        input.next().unwrap();
        assert_eq!(input.has_more_at_hand(), at_hand, "{rest:?}");
    }
}
