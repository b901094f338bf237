//! A transactional id's rows. They are a stored format.

use std::time::Duration;

use bytes::Buf;
use prost::Message;
use rangelog_peer::{
    decode_whole,
    messages::{ProducerEpoch, TopicPartition, Transaction, TransactionDescription, TransactionPhase},
};
use rangelog_protocol::{Result, TopicId, batch::Decision};

use super::producer::{Phase, Producer};
use crate::table::{Table, range_key, unknown_entry};

const PRODUCER: u8 = 0;
/// Followed by a topic's id and the number of a partition that the latest transaction has enlisted, until it has ended.
const PARTITION: u8 = 1;
/// Followed by the name of a group that it has enlisted.
const GROUP: u8 = 2;

#[derive(Message)]
struct StoredProducer {
    #[prost(message, required, tag = "1")]
    current: ProducerEpoch,
    #[prost(message, optional, tag = "2")]
    previous: Option<ProducerEpoch>,
    #[prost(fixed64, tag = "3")]
    nonce: u64,
    #[prost(uint32, tag = "4")]
    timeout_ms: u32,
    #[prost(enumeration = "TransactionPhase", tag = "5")]
    phase: i32,
    /// Present while the transaction is ending.
    #[prost(message, optional, tag = "6")]
    marker: Option<ProducerEpoch>,
    #[prost(uint64, tag = "7")]
    number: u64,
    #[prost(int64, tag = "8")]
    began_ms: i64,
}

/// Refuses a table with a row that this release cannot read whole (U2).
pub(super) fn check(table: &Table) -> Result<()> {
    let is_known = |key: &[u8], value: &[u8]| match key {
        [PRODUCER] => decode(value).is_some(),
        [PARTITION, partition @ ..] => partition.len() == 12 && value.is_empty(),
        [GROUP, name @ ..] => str::from_utf8(name).is_ok() && value.is_empty(),
        _ => false,
    };
    table.entries(&[]).find(|(key, value)| !is_known(key, value)).map_or(Ok(()), |(key, _)| Err(unknown_entry(key)))
}

pub(super) fn producer(table: &Table) -> Option<Producer> {
    table.get(&[PRODUCER]).map(|value| decode(value).expect("the table has been checked"))
}

pub(super) fn put_producer(table: &mut Table, producer: &Producer) {
    let stored = StoredProducer {
        current: producer.current.into(),
        previous: producer.previous.map(Into::into),
        nonce: producer.nonce,
        timeout_ms: producer.timeout.as_millis() as u32,
        phase: phase_of(producer).into(),
        marker: if let Phase::Ending(_, marker) = producer.phase { Some(marker.into()) } else { None },
        number: producer.number,
        began_ms: producer.began_ms,
    };
    table.put(&[PRODUCER], stored.encode_to_vec());
}

/// The keys of the rows that enlist these.
pub(super) fn keys(partitions: &[TopicPartition], group: Option<&str>) -> impl Iterator<Item = Vec<u8>> {
    let partitions = partitions.iter().map(|it| range_key(PARTITION, TopicId(it.topic), it.partition));
    partitions.chain(group.map(|group| [&[GROUP], group.as_bytes()].concat()))
}

pub(super) fn partitions(table: &Table) -> Vec<TopicPartition> {
    let partition = |mut key: &[u8]| TopicPartition { topic: key.get_u64(), partition: key.get_u32() };
    table.entries(&[PARTITION]).map(|(key, _)| partition(&key[1..])).collect()
}

pub(super) fn groups(table: &Table) -> Vec<String> {
    table.entries(&[GROUP]).map(|(key, _)| String::from_utf8_lossy(&key[1..]).into_owned()).collect()
}

pub(super) fn remove_enlisted(table: &mut Table) {
    table.remove_all(&[PARTITION]);
    table.remove_all(&[GROUP]);
}

/// What a list shows of an id.
pub(super) fn summary(id: &str, table: &Table) -> Option<TransactionDescription> {
    let producer = producer(table)?;
    Some(TransactionDescription {
        transaction: Some(transaction(id, &producer)),
        instance: Some(producer.current.into()),
        phase: phase_of(&producer).into(),
        timeout_ms: producer.timeout.as_millis() as u32,
        ..TransactionDescription::default()
    })
}

pub(super) fn transaction(id: &str, producer: &Producer) -> Transaction {
    Transaction { id: id.to_owned(), number: producer.number, began_ms: producer.began_ms }
}

fn phase_of(producer: &Producer) -> TransactionPhase {
    match producer.phase {
        Phase::Empty => TransactionPhase::Empty,
        Phase::Open => TransactionPhase::Open,
        Phase::Ending(Decision::Commit, _) => TransactionPhase::Committing,
        Phase::Ending(Decision::Abort, _) => TransactionPhase::Aborting,
        Phase::Ended(Decision::Commit) => TransactionPhase::Committed,
        Phase::Ended(Decision::Abort) => TransactionPhase::Aborted,
    }
}

fn decode(value: &[u8]) -> Option<Producer> {
    let stored: StoredProducer = decode_whole(value).ok()?;
    let phase = match TransactionPhase::try_from(stored.phase).ok()? {
        TransactionPhase::Empty => Phase::Empty,
        TransactionPhase::Open => Phase::Open,
        TransactionPhase::Committing => Phase::Ending(Decision::Commit, stored.marker?.into()),
        TransactionPhase::Aborting => Phase::Ending(Decision::Abort, stored.marker?.into()),
        TransactionPhase::Committed => Phase::Ended(Decision::Commit),
        TransactionPhase::Aborted => Phase::Ended(Decision::Abort),
    };
    Some(Producer {
        current: stored.current.into(),
        previous: stored.previous.map(Into::into),
        nonce: stored.nonce,
        timeout: Duration::from_millis(stored.timeout_ms.into()),
        phase,
        number: stored.number,
        began_ms: stored.began_ms,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transaction::Instance;

    #[test]
    fn an_ending_transaction_has_these_rows() {
        let mut ending = Producer::new(7, 1, Duration::from_millis(100));
        ending.begin(3, 9);
        ending.time_out(8);
        let mut table = Table::default();
        put_producer(&mut table, &ending);
        keys(&[TopicPartition { topic: 1, partition: 2 }], Some("g")).for_each(|key| table.put(&key, &[][..]));

        let row = b"\x0a\x04\x08\x07\x10\x01\x12\x02\x08\x07\x19\x01\0\0\0\0\0\0\0\x20\x64\x28\x03\
                    \x32\x04\x08\x07\x10\x01\x38\x03\x40\x09";
        let rows: [(&[u8], &[u8]); 3] = [(b"\0", row), (b"\x01\0\0\0\0\0\0\0\x01\0\0\0\x02", b""), (b"\x02g", b"")];
        assert_eq!(Vec::from_iter(table.entries(&[]).map(|(key, value)| (key, &value[..]))), rows);
        assert_eq!((check(&table), producer(&table)), (Ok(()), Some(ending.clone())));
        assert_eq!(ending.phase, Phase::Ending(Decision::Abort, Instance { producer: 7, epoch: 1 }));
    }
}
