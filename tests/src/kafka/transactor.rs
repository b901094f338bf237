//! A transactional producer that does what Kafka's clients do, one request at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rangelog_protocol::batch::{Batch, Decision, Record, Sequence};

use super::{Bookmark, Code, Dialect, Identity, Line, Member, SILENCE};

/// An unreliable line loses one write in so many for longer than the producer waits.
const WRITES_PER_LOSS: u32 = 24;

type Partition = (&'static str, u32);

/// One instance of a producer. After any failure it must [recover](Transactor::recover).
pub struct Transactor {
    line: Line,
    identity: Identity,
    timeout: Duration,
    /// The next sequence number of each partition, in this epoch.
    sequences: BTreeMap<Partition, i32>,
    /// The partitions that an older client has added to the open transaction.
    added: BTreeSet<Partition>,
}

impl Transactor {
    /// A new instance, which fences all others of its id.
    pub async fn start(mut line: Line, id: &str, dialect: Dialect, timeout: Duration) -> Result<Self, Code> {
        let nobody = Identity { id: id.to_owned(), dialect, producer: -1, epoch: -1 };
        // No broker can tell a late copy of this request from a newer instance, so none is made.
        let (producer, epoch) = line.call_until_silence(&nobody.init(timeout)).await?;
        let identity = Identity { producer, epoch, ..nobody };
        Ok(Self { line, identity, timeout, sequences: BTreeMap::new(), added: BTreeSet::new() })
    }

    /// What its next request would call it.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Stores a batch in the open transaction, or in a new one.
    pub async fn send(&mut self, topic: &'static str, partition: u32, records: &[Record]) -> Result<(), Code> {
        let Identity { dialect, producer, epoch, .. } = self.identity;
        if dialect == Dialect::Older && self.added.insert((topic, partition)) {
            self.line.call(&self.identity.add_partition(topic, partition)).await?;
        }
        let next = self.sequences.entry((topic, partition)).or_default();
        let batch = Batch::of(records, Some(Sequence { producer, epoch, first: *next })).in_transaction();
        *next += records.len() as i32;
        let request = self.identity.produce(topic, partition, &batch);
        if self.line.holds_back(&request, WRITES_PER_LOSS) { Err(SILENCE) } else { self.line.call(&request).await }
    }

    /// Sends a position in the open transaction, or in a new one.
    pub async fn send_position(&mut self, member: &Member, bookmark: Bookmark, offset: u64) -> Result<(), Code> {
        if self.identity.dialect == Dialect::Older {
            self.line.call(&self.identity.add_group(bookmark.group)).await?;
        }
        let request = self.identity.send_position(member, bookmark, offset);
        match self.identity.dialect {
            _ if self.line.holds_back(&request, WRITES_PER_LOSS) => Err(SILENCE),
            // It has no sequence number, so no broker can tell a late copy from a request of the next transaction in
            // the same epoch. A copy is left on its way only by a failure, which ends the epoch.
            Dialect::Older => self.line.call_until_silence(&request).await,
            Dialect::Kip890 => self.line.call(&request).await,
        }
    }

    /// Ends the open transaction.
    pub async fn end(&mut self, decision: Decision) -> Result<(), Code> {
        self.added.clear();
        let next = self.line.call(&self.identity.end(decision)).await?;
        next.into_iter().for_each(|next| self.begin_epoch(next));
        Ok(())
    }

    /// Aborts whatever is open, and takes a new epoch (KIP-360). Without that, no broker could tell an older client's
    /// late batch that was never stored from the first of its next transaction.
    pub async fn recover(&mut self) -> Result<(), Code> {
        if self.end(Decision::Abort).await.is_err() || self.identity.dialect == Dialect::Older {
            let next = self.line.call(&self.identity.init(self.timeout)).await?;
            self.begin_epoch(next);
        }
        Ok(())
    }

    fn begin_epoch(&mut self, (producer, epoch): (i64, i16)) {
        self.identity.producer = producer;
        self.identity.epoch = epoch;
        self.sequences.clear();
    }
}
