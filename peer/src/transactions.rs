//! Transactions, as a range knows them.

use std::sync::Arc;

use rangelog_protocol::Offset;

use crate::messages;

/// One transaction of a producer, as its coordinator has vouched for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    /// The producer's transactional id.
    pub id: Arc<str>,
    /// Higher for each of the producer's transactions (T2).
    pub number: u64,
    /// When it began, by its coordinator's wall clock.
    pub began_ms: i64,
}

/// A producer in one log. It has one transaction there at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Writer {
    /// The producer's id.
    pub producer: i64,
    /// The partition, if the topic is elastic. Otherwise the log is the range.
    pub partition: Option<u32>,
}

/// A transaction that has records in a log, and no marker yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpenTransaction {
    /// Which transaction.
    pub transaction: Transaction,
    /// Whose, and in which log.
    pub writer: Writer,
    /// The producer's epoch.
    pub epoch: i16,
    /// The offset of its first record in the log.
    pub first: Offset,
    /// The same in the range, or 0 if it began in an ancestor.
    pub range_first: Offset,
}

/// A transaction whose records in a log do not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AbortedTransaction {
    /// Whose, and in which log.
    pub writer: Writer,
    /// The offset of its first record in the log.
    pub first: Offset,
    /// The offset of its marker there.
    pub marker: Offset,
    /// See [`OpenTransaction::range_first`].
    pub range_first: Offset,
}

impl From<&Transaction> for messages::Transaction {
    fn from(Transaction { id, number, began_ms }: &Transaction) -> Self {
        Self { id: id.to_string(), number: *number, began_ms: *began_ms }
    }
}

impl From<messages::Transaction> for Transaction {
    fn from(messages::Transaction { id, number, began_ms }: messages::Transaction) -> Self {
        Self { id: id.into(), number, began_ms }
    }
}

impl From<&OpenTransaction> for messages::OpenTransaction {
    fn from(open: &OpenTransaction) -> Self {
        Self {
            transaction: Some((&open.transaction).into()),
            producer: open.writer.producer,
            partition: open.writer.partition,
            epoch: open.epoch.into(),
            first: open.first.0,
            range_first: open.range_first.0,
        }
    }
}

impl From<messages::OpenTransaction> for OpenTransaction {
    fn from(open: messages::OpenTransaction) -> Self {
        Self {
            transaction: open.transaction.unwrap_or_default().into(),
            writer: Writer { producer: open.producer, partition: open.partition },
            epoch: open.epoch as i16,
            first: Offset(open.first),
            range_first: Offset(open.range_first),
        }
    }
}

impl From<&AbortedTransaction> for messages::AbortedTransaction {
    fn from(&AbortedTransaction { writer, first, marker, range_first }: &AbortedTransaction) -> Self {
        let Writer { producer, partition } = writer;
        Self { producer, partition, first: first.0, marker: marker.0, range_first: range_first.0 }
    }
}

impl From<messages::AbortedTransaction> for AbortedTransaction {
    fn from(aborted: messages::AbortedTransaction) -> Self {
        Self {
            writer: Writer { producer: aborted.producer, partition: aborted.partition },
            first: Offset(aborted.first),
            marker: Offset(aborted.marker),
            range_first: Offset(aborted.range_first),
        }
    }
}
