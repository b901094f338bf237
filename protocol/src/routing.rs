//! Which range takes a record. Keys go where Kafka's Java client sends them, so that both protocols agree.

use crate::batch::Sequence;

/// The range, of a topic that has `ranges` of them, that takes records with `key`.
pub fn range_for_key(key: &[u8], ranges: u32) -> u32 {
    (murmur2(key) & 0x7fff_ffff) % ranges
}

/// Where a key lies among the spans of an elastic topic.
pub fn key_hash(key: &[u8]) -> u32 {
    // Kafka's partitioner goes by the lowest bits and a span by the highest, so that each partition is one span.
    murmur2(key).reverse_bits()
}

/// As [`key_hash`], for a request's keyless records, which a retry must send the same way.
pub fn sequence_hash(sequence: Sequence) -> u32 {
    key_hash(&(sequence.producer ^ i64::from(sequence.first)).to_le_bytes())
}

/// The range that takes a request's keyless records. It depends only on the sequence, so a retry goes the same way.
pub fn range_for_sequence(sequence: Sequence, ranges: u32) -> u32 {
    // Hashed, because a producer that counts its records would otherwise step over the same ranges for ever.
    range_for_key(&(sequence.producer ^ i64::from(sequence.first)).to_le_bytes(), ranges)
}

/// MurmurHash2, with Kafka's seed.
fn murmur2(bytes: &[u8]) -> u32 {
    const SEED: u32 = 0x9747_b28c;
    const MIX: u32 = 0x5bd1_e995;

    let (words, tail) = bytes.as_chunks();
    let mut hash = words.iter().fold(SEED ^ bytes.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(MIX);
        hash.wrapping_mul(MIX) ^ (word ^ (word >> 24)).wrapping_mul(MIX)
    });
    if !tail.is_empty() {
        hash = (hash ^ tail.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte))).wrapping_mul(MIX);
    }
    hash = (hash ^ (hash >> 13)).wrapping_mul(MIX);
    hash ^ (hash >> 15)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The vectors of `testMurmur2` in Apache Kafka's `UtilsTest`.
    #[test]
    fn keys_hash_as_in_kafkas_java_client() {
        for (key, hash) in [
            ("21", -973_932_308),
            ("foobar", -790_332_482),
            ("a-little-bit-long-string", -985_981_536),
            ("a-little-bit-longer-string", -1_486_304_829),
            ("lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8", -58_897_971),
            ("abc", 479_470_107),
        ] {
            assert_eq!(murmur2(key.as_bytes()) as i32, hash, "{key}");
        }
    }

    #[test]
    fn the_sign_bit_is_cleared_rather_than_the_hash_negated() {
        assert_eq!(range_for_key(b"21", 1000), 340); // -973932308 + 2^31 = 1173551340
    }

    #[test]
    fn keyless_requests_reach_every_range_whatever_their_stride() {
        let range = |request: i32| range_for_sequence(Sequence { producer: 7, epoch: 0, first: request * 4 }, 4);
        assert_eq!((0..64).map(range).collect::<BTreeSet<_>>().len(), 4);
    }
}
