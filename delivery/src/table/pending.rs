//! The rows of positions that were sent in a transaction, which outlast a change of kind as other positions do.
//!
//! Invariant (T2, T6): positions are taken only for a transaction whose marker has not come, and a marker settles only
//! its own. So a producer's row stays after its marker, to refuse what comes late.

use std::collections::BTreeSet;

use bytes::Buf;
use prost::Message;
use rangelog_peer::{decode_whole, messages::Transaction};
use rangelog_protocol::{ErrorKind, Result, TopicId, batch::Decision};

use super::{Commit, PENDING, TRANSACTION, Table, decode_commit, range_key};

/// How many producers' rows stay after their markers. Those of the oldest transactions go first.
const MAX_SETTLED: usize = 1024;

/// A producer's latest transaction to involve the group.
#[derive(PartialEq, Message)]
pub(crate) struct Sent {
    #[prost(message, required, tag = "1")]
    pub transaction: Transaction,
    #[prost(bool, tag = "2")]
    pub is_settled: bool,
}

impl Table {
    /// Notes that `transaction` is about to send positions, unless it has ended here.
    pub fn open_transaction(&mut self, producer: i64, transaction: &Transaction) -> Result<()> {
        match self.sent_by(producer) {
            Some(last) if last.is_past(transaction) => Err(ErrorKind::Unavailable.error("the transaction has ended")),
            Some(last) if !last.is_settled && last.transaction.number < transaction.number => {
                Err(ErrorKind::Unavailable.error("an earlier transaction of the producer has yet to be settled"))
            }
            _ => {
                self.set_sent(producer, transaction, false);
                Ok(())
            }
        }
    }

    /// The producer's transaction must be open.
    pub fn set_pending(&mut self, producer: i64, topic: TopicId, range: u32, commit: &Commit) {
        let key = [&range_key(PENDING, topic, range)[..], &producer.to_be_bytes()].concat();
        self.write(&key, Some(commit.encode_to_vec().into()));
    }

    /// Takes the marker of `transaction`, and gives the topics in which it had positions.
    pub fn settle(&mut self, producer: i64, transaction: &Transaction, decision: Decision) -> BTreeSet<TopicId> {
        let mut topics = BTreeSet::new();
        let last = self.sent_by(producer);
        if last.as_ref().is_some_and(|last| last.is_past(transaction)) {
            return topics;
        }
        // What an earlier transaction has left came after its own marker.
        let counts = decision.commits() && last.as_ref().is_some_and(|it| it.transaction.number == transaction.number);
        let own = self.rows_under(vec![PENDING]).filter(|(key, _)| key.ends_with(&producer.to_be_bytes()));
        for (key, commit) in Vec::from_iter(own.map(|(key, value)| (key.clone(), decode_commit(value)))) {
            let (topic, range) = range_of(&key);
            self.write(&key, None);
            if counts {
                self.set_commit(topic, range, &commit);
            }
            topics.insert(topic);
        }
        self.set_sent(producer, transaction, true);
        self.forget_settled();
        topics
    }

    /// Drops what is pending for a range, since a position that is set later counts over it, as in Kafka.
    pub fn overrule_pending(&mut self, topic: TopicId, range: u32) {
        self.remove_under(range_key(PENDING, topic, range));
    }

    pub fn is_pending(&self, topic: TopicId, range: u32) -> bool {
        self.rows_under(range_key(PENDING, topic, range)).next().is_some()
    }

    /// The ranges that have a pending position, in order. One may be named more than once.
    pub fn pending_ranges(&self) -> impl Iterator<Item = (TopicId, u32)> {
        self.rows_under(vec![PENDING]).map(|(key, _)| range_of(key))
    }

    /// The transactions whose markers have yet to come, each with its producer.
    pub fn pending_in(&self) -> impl Iterator<Item = (i64, Transaction)> {
        self.all_sent().filter(|(_, sent)| !sent.is_settled).map(|(producer, sent)| (producer, sent.transaction))
    }

    fn forget_settled(&mut self) {
        if self.rows_under(vec![TRANSACTION]).count() <= MAX_SETTLED {
            return;
        }
        let settled = self.all_sent().filter(|(_, sent)| sent.is_settled);
        if let Some((oldest, _)) = settled.min_by_key(|(_, sent)| sent.transaction.began_ms) {
            self.write(&producer_key(oldest), None);
        }
    }

    fn all_sent(&self) -> impl Iterator<Item = (i64, Sent)> {
        self.rows_under(vec![TRANSACTION]).map(|(key, value)| ((&key[1..]).get_i64(), decode_sent(value)))
    }

    fn sent_by(&self, producer: i64) -> Option<Sent> {
        self.row(&producer_key(producer)).map(|value| decode_sent(value))
    }

    fn set_sent(&mut self, producer: i64, transaction: &Transaction, is_settled: bool) {
        let sent = Sent { transaction: transaction.clone(), is_settled };
        self.write(&producer_key(producer), Some(sent.encode_to_vec().into()));
    }
}

impl Sent {
    fn is_past(&self, transaction: &Transaction) -> bool {
        (self.transaction.number, self.is_settled) > (transaction.number, false)
    }
}

fn producer_key(producer: i64) -> Vec<u8> {
    [&[TRANSACTION][..], &producer.to_be_bytes()].concat()
}

fn range_of(key: &[u8]) -> (TopicId, u32) {
    let mut key = &key[1..];
    (TopicId(key.get_u64()), key.get_u32())
}

fn decode_sent(value: &[u8]) -> Sent {
    decode_whole(value).expect("rows are checked when they are read from the log")
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::Offset;

    use super::*;

    const PRODUCER: i64 = 7;
    const TOPIC: TopicId = TopicId(1);

    fn transaction(number: u64) -> Transaction {
        Transaction { id: "bank".to_owned(), number, began_ms: 0 }
    }

    fn send(table: &mut Table, number: u64, offset: i64) -> Result<()> {
        table.open_transaction(PRODUCER, &transaction(number))?;
        table.set_pending(PRODUCER, TOPIC, 0, &Commit { offset, ..Commit::default() });
        table.check(false)
    }

    fn state(table: &Table) -> (Option<Offset>, bool) {
        (table.position(TOPIC, 0), table.is_pending(TOPIC, 0))
    }

    #[test]
    fn a_position_counts_only_with_the_commit_marker_of_its_own_transaction() {
        let mut table = Table::default();
        send(&mut table, 1, 10).unwrap();
        assert_eq!(state(&table), (None, true));
        table.settle(PRODUCER, &transaction(1), Decision::Commit);
        assert!(send(&mut table, 1, 5).is_err(), "it came after its marker");

        send(&mut table, 2, 20).unwrap();
        table.settle(PRODUCER, &transaction(1), Decision::Commit);
        assert_eq!(state(&table), (Some(Offset(10)), true));
        table.settle(PRODUCER, &transaction(2), Decision::Abort);
        assert_eq!(state(&table), (Some(Offset(10)), false));
    }

    #[test]
    fn only_so_many_producers_are_remembered_and_never_at_the_cost_of_an_open_transaction() {
        let mut table = Table::default();
        send(&mut table, 1, 10).unwrap();
        for producer in 100..100 + 2 * MAX_SETTLED as i64 {
            table.settle(producer, &Transaction { began_ms: producer, ..transaction(1) }, Decision::Abort);
        }
        assert_eq!(table.all_sent().count(), MAX_SETTLED);
        assert_eq!(Vec::from_iter(table.pending_in()), [(PRODUCER, transaction(1))]);
    }
}
