//! What consumers write inside the metadata and the assignments, which are opaque to the protocol itself.
//!
//! It is read to show who holds what, to guard the positions of topics in use, and to assign to classic members of a
//! group whose coordinator assigns. Each version begins as the one before did.

use bytes::{Buf, BufMut, Bytes};

/// The protocol type of the groups that use this encoding.
pub(super) const PROTOCOL_TYPE: &str = "consumer";

/// The topics that a member's metadata names, unless it is malformed.
pub(super) fn subscription(metadata: &[u8]) -> Option<Vec<&str>> {
    array(&mut metadata.get(2..)?, string)
}

/// The partitions that a member's metadata says it owns, unless it is malformed. The first version names none.
pub(super) fn owned(mut metadata: &[u8]) -> Option<Vec<(&str, Vec<u32>)>> {
    let rest = &mut metadata;
    if rest.try_get_i16().ok()? == 0 {
        return Some(Vec::new());
    }
    array(rest, string)?;
    user_data(rest)?;
    partitions(rest)
}

/// The topics and partitions of an assignment, unless it is malformed.
pub(super) fn assignment(assignment: &[u8]) -> Option<Vec<(&str, Vec<u32>)>> {
    partitions(&mut assignment.get(2..)?)
}

/// Whether an assignment has more in it than partitions.
pub(super) fn has_user_data(assignment: &[u8]) -> bool {
    let rest = &mut assignment.get(2..).unwrap_or_default();
    partitions(rest).and_then(|_| user_data(rest)).is_some_and(|data| !data.is_empty())
}

/// The metadata and the assignment of a member that holds these partitions.
pub(super) fn encode(held: &[(&str, Vec<u32>)]) -> [Bytes; 2] {
    [false, true].map(|with_partitions| {
        let mut bytes = vec![0, 0];
        bytes.put_u32(held.len() as u32);
        for (topic, partitions) in held {
            bytes.put_u16(topic.len() as u16);
            bytes.put_slice(topic.as_bytes());
            if with_partitions {
                bytes.put_u32(partitions.len() as u32);
                partitions.iter().for_each(|&partition| bytes.put_u32(partition));
            }
        }
        // No user data.
        bytes.put_i32(-1);
        bytes.into()
    })
}

fn partitions<'a>(rest: &mut &'a [u8]) -> Option<Vec<(&'a str, Vec<u32>)>> {
    array(rest, |rest| Some((string(rest)?, array(rest, |rest| rest.try_get_u32().ok())?)))
}

fn user_data<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = usize::try_from(rest.try_get_i32().ok()?).unwrap_or(0);
    rest.split_off(..length)
}

/// Grows only as elements are read, whatever the count claims.
fn array<'a, T>(rest: &mut &'a [u8], element: impl Fn(&mut &'a [u8]) -> Option<T>) -> Option<Vec<T>> {
    (0..rest.try_get_u32().ok()?).map(|_| element(rest)).collect()
}

fn string<'a>(rest: &mut &'a [u8]) -> Option<&'a str> {
    let length = rest.try_get_u16().ok()?;
    str::from_utf8(rest.split_off(..usize::from(length))?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_version_is_read_as_far_as_the_first_went() {
        assert_eq!(subscription(b"\0\x09\0\0\0\x02\0\x01a\0\x02bc and more"), Some(vec!["a", "bc"]));
        let bytes = b"\0\x03\0\0\0\x01\0\x01a\0\0\0\x02\0\0\0\x07\0\0\0\x01 and more";
        assert_eq!(assignment(bytes), Some(vec![("a", vec![7, 1])]));
    }

    #[test]
    fn what_is_owned_comes_after_the_user_data_from_the_second_version_on() {
        let metadata = b"\0\x01\0\0\0\x01\0\x01a\0\0\0\x02xy\0\0\0\x01\0\x01a\0\0\0\x01\0\0\0\x07";
        assert_eq!(owned(metadata), Some(vec![("a", vec![7])]));
        let [first_version, assignment] = encode(&[("a", vec![7])]);
        assert_eq!((owned(&first_version), has_user_data(&assignment)), (Some(vec![]), false));
        assert!(has_user_data(b"\0\0\0\0\0\0\0\0\0\x01x"));
    }

    #[test]
    fn what_is_cut_off_or_claims_too_much_is_malformed() {
        let held = vec![("orders", vec![0, 2]), ("refunds", vec![])];
        let [metadata, whole] = encode(&held);
        assert_eq!((subscription(&metadata), assignment(&whole)), (Some(vec!["orders", "refunds"]), Some(held)));
        (0..whole.len() - 4).for_each(|length| assert_eq!(assignment(&whole[..length]), None));
        assert_eq!(assignment(b"\0\0\x7f\xff\xff\xff\0\x01a\x7f\xff\xff\xff"), None);
    }
}
