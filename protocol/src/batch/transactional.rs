//! The batches of transactions, and the markers that end them.
//!
//! A marker is Kafka's control batch. It takes up one offset, has its producer's id and no sequence, and its one record
//! says how the transaction ended.

use bytes::BufMut;

use super::{Batch, Record, Sequence, at, attribute, builder::with_sequence};

/// A marker's key is a version and a type.
const ABORT_KEY: [u8; 4] = [0, 0, 0, 0];
const COMMIT_KEY: [u8; 4] = [0, 0, 0, 1];
/// Its value is a version and the coordinator's epoch, which no client reads.
const MARKER_VALUE: [u8; 6] = [0; 6];

/// How a transaction ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    /// Its records and positions count.
    Commit,
    /// None of them does.
    Abort,
}

impl Decision {
    /// The decision to commit, or else to abort.
    pub fn of(commits: bool) -> Self {
        if commits { Self::Commit } else { Self::Abort }
    }

    /// Whether it is to commit.
    pub fn commits(self) -> bool {
        self == Self::Commit
    }
}

impl Batch {
    /// The marker that ends a producer's transaction in one log.
    pub fn marker(producer: i64, epoch: i16, decision: Decision, timestamp: i64) -> Self {
        let key: &[u8] = if decision.commits() { &COMMIT_KEY } else { &ABORT_KEY };
        let record = Record { timestamp, key: Some(key.into()), value: Some(MARKER_VALUE[..].into()), headers: vec![] };
        let sequence = Sequence { producer, epoch, first: -1 };
        Self::of([&record], Some(sequence)).with_attributes(attribute::TRANSACTIONAL | attribute::CONTROL)
    }

    /// A copy that belongs to its producer's transaction.
    #[must_use]
    pub fn in_transaction(&self) -> Self {
        assert!(self.sequence().is_some(), "only a producer with an id has transactions");
        if self.is_transactional() { self.clone() } else { self.with_attributes(attribute::TRANSACTIONAL) }
    }

    /// Whether it has records of a transaction, or is a marker.
    pub fn is_transactional(&self) -> bool {
        self.attributes() & attribute::TRANSACTIONAL != 0
    }

    /// Whether it ends a transaction.
    pub fn is_marker(&self) -> bool {
        self.attributes() & attribute::CONTROL != 0
    }

    /// What it says, if it is a marker.
    pub fn decision(&self) -> Option<Decision> {
        let inflated = self.is_marker().then(|| self.inflate())?.ok()?;
        let key = inflated.records().next()?.ok()?.key?;
        Some(Decision::of(key == COMMIT_KEY))
    }

    fn with_attributes(&self, more: u16) -> Self {
        let mut buffer = self.0.to_vec();
        (&mut buffer[at::ATTRIBUTES..]).put_u16(self.attributes() | more);
        with_sequence(buffer, self.sequence())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{BatchRules, Compression};

    #[test]
    fn a_marker_says_its_decision_and_gives_a_reader_no_record() {
        for decision in [Decision::Commit, Decision::Abort] {
            let marker = Batch::marker(7, i16::MAX, decision, 1);
            assert_eq!((marker.decision(), marker.span(), marker.records().count()), (Some(decision), 1, 0));
            assert!(marker.is_intact());
            assert!(Batch::adopt(marker.bytes().clone(), &BatchRules::default(), 0).is_err());
        }
    }

    #[test]
    fn a_batch_stays_in_its_transaction_when_its_topic_compresses_it() {
        let record = Record { value: Some(vec![0; 1000].into()), ..Record::default() };
        let batch = Batch::of([&record], Some(Sequence { producer: 7, epoch: 0, first: 0 })).in_transaction();
        let rules = BatchRules { codec: Some(Compression::Lz4), ..BatchRules::default() };
        let adopted = Batch::adopt(batch.bytes().clone(), &rules, 0).unwrap();
        assert_eq!((adopted.compression(), adopted.is_transactional()), (Ok(Compression::Lz4), true));
        assert_eq!(adopted.decision(), None);
        assert!(Batch::validate(batch.bytes().clone()).is_err(), "only Kafka's clients set the attribute themselves");
    }
}
