//! A Kafka producer's batches before format level 2. A record is then shown in its key's partition, so the batch is divided
//! by key as a native one is.

use futures::{FutureExt, future::BoxFuture};
use rangelog_cluster::{Metadata, Topic};
use rangelog_protocol::{
    ErrorKind, Offset, Result, TopicId,
    batch::{Batch, Sequence},
};

use super::{Addressee, Placed, own_sequence, succession::Precedent};
use crate::{
    Broker,
    produce::{Acknowledged, Session},
};

impl Session {
    pub(in crate::produce) async fn append_divided(
        &mut self,
        topic: &Topic,
        to: Addressee,
        batch: Batch,
    ) -> BoxFuture<'static, Result<Acknowledged>> {
        let (Addressee::Partition(partition) | Addressee::Retried(partition)) = to else {
            unreachable!("Kafka's producers send to partitions");
        };
        let cluster = self.broker.cluster().clone();
        let id = topic.id;
        let placed = self.append_by_key(topic, to, batch).await;
        let acknowledged = placed.map(move |placed| match placed {
            Ok(placed) => {
                Ok(Acknowledged { offset: offset_in(&cluster.metadata(), id, partition, &placed), stamp: placed.stamp })
            }
            // Told that it is out of sequence, a client would number it afresh and send it again, behind the later ones.
            Err(error) if error.kind() == ErrorKind::OutOfSequence => {
                Err(ErrorKind::CorruptBatch.error(error.message()))
            }
            Err(error) => Err(error),
        });
        acknowledged.boxed()
    }

    /// Waits for the session's divided batches of a partition, which a whole one must not pass.
    pub(in crate::produce) async fn finish_dividing(&mut self, topic: TopicId, partition: u32) {
        if let Some(last) = self.streams.remove(&(topic, Some(partition))).and_then(|stream| stream.last) {
            _ = last.await;
        }
    }
}

impl Broker {
    /// How a batch for a partition stands to its producer's batches that were divided.
    pub(in crate::produce) async fn divided_precedent(
        &self,
        topic: TopicId,
        partition: u32,
        sequence: Sequence,
    ) -> Result<Precedent> {
        self.precedent(topic, own_sequence((partition, sequence)), Precedent::Retry).await
    }
}

/// Where the first record is in `partition`, if all of them are shown there.
fn offset_in(metadata: &Metadata, topic: TopicId, partition: u32, placed: &Placed) -> Option<Offset> {
    let topic = metadata.topic_by_id(topic)?;
    let partitions = topic.settings.elasticity.partitions;
    let [piece] = placed.pieces[..] else { return None };
    let is_shown_there = |&hash: &u32| {
        let shown_by = if hash == placed.keyed.keyless { piece.span.first() } else { hash };
        partitions.of_hash(shown_by) == partition
    };
    let shift = topic.lineage.as_ref()?.get(piece.range)?.shift;
    (!piece.is_parted && placed.keyed.hashes.iter().all(is_shown_there)).then_some(piece.offset + shift)
}
