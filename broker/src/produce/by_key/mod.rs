//! Producing to an elastic topic by key: a batch goes wherever its keys belong by the time that it is stored.
//!
//! A client's batches for one [`Addressee`] are a *stream*. While they are addressed to an active range, they are
//! pipelined to it as in any topic, and its primary sees a gap in their numbers. Any other batch is divided by key, so
//! no primary sees all the numbers. Before format level 2 that includes a Kafka client's, since a record is then shown
//! in its key's partition.
//!
//! Invariant (R6): such a batch is sent only on proof that the one numbered before it is wholly stored. Either this
//! stream saw it stored (`order`), or the ranges say so (`succession`). Clients rely on it: librdkafka takes one
//! batch's acknowledgement for that of all before it.

mod dispatch;
mod keyed;
mod order;

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture},
};
use parking_lot::Mutex;
use rangelog_cluster::Topic;
use rangelog_protocol::{ErrorKind, Result, TopicId, batch::Batch, elastic::Kin, routing::sequence_hash};
use rangelog_replication::Numbering;
use rangelog_runtime::Sabotage;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

pub(super) use self::dispatch::{Dispatch, Progress};
pub use self::keyed::Placed;
use self::{
    keyed::Keyed,
    order::{Order, Turn},
};
use super::{
    Addressee, Appended, WritePath,
    resumption::Claim,
    submission::{SendQueues, Submission},
    succession::{Precedent, out_of_turn, own_sequence},
};
use crate::Log;

const STREAMS_KEPT: usize = 1024;

/// A session's streams, by topic and by the number that they address.
#[derive(Default)]
pub(super) struct Streams(FxHashMap<(TopicId, Option<u32>), Stream>);

#[derive(Default)]
struct Stream {
    order: Arc<Mutex<Order>>,
    /// Closes when the newest batch has its outcome.
    last: Option<oneshot::Receiver<()>>,
}

impl WritePath {
    /// Hashes a batch's keys, and refuses it if one does not belong to its addressee.
    pub(super) async fn find_keys(&self, topic: &Topic, to: Addressee, batch: Batch) -> Result<Keyed> {
        let partitions = topic.settings.elasticity.partitions;
        let keyless = match to {
            Addressee::Range { keyless, .. } => keyless,
            Addressee::Partition(number) => partitions.span(number).first(),
            _ => batch.sequence().map_or_else(|| self.runtime.random() as u32, sequence_hash),
        };
        let work = batch.clone();
        let keyed = self.decoder.run(&[batch], move || Keyed::of(work, keyless, partitions)).await?;
        match addressed_range(topic, to).map(|(_, kin)| kin.span).filter(|&span| !keyed.lies_within(span)) {
            Some(span) => Err(ErrorKind::InvalidArgument
                .error(format!("the batch has a hash outside its range's span, {span}; divide it by the routes"))),
            None => Ok(keyed),
        }
    }
}

impl Streams {
    /// A key's records are stored in the order in which they were given for one addressee, and a retry is stored once,
    /// whatever has been split or merged in between.
    pub async fn send(
        &mut self,
        send_queues: &mut SendQueues,
        topic: &Topic,
        mut dispatch: Dispatch,
        claim: Option<Claim>,
        room: [OwnedSemaphorePermit; 2],
    ) -> Result<BoxFuture<'static, Result<Appended>>> {
        let writes = dispatch.writes.clone();
        let Dispatch { to, ref keyed, .. } = dispatch;
        writes.traffic.count(topic, &keyed.batch, &keyed.hashes, keyed.keyless);
        let sequence = to.number().zip(keyed.batch.sequence()).map(|(number, it)| own_sequence(number, it));
        let next = sequence.map(|sequence| sequence.after(keyed.batch.span()));
        dispatch.keyed = dispatch.keyed.renumbered(sequence);
        let mut direct = None;
        if let Some((number, kin)) = addressed_range(topic, to).filter(|(_, kin)| kin.end.is_none()) {
            let content = dispatch.whole(topic, number).await?;
            let log = Log::Range(topic.ranges[number]);
            let submission =
                Submission::begin(&writes, send_queues.of(log), log, content, Numbering::Consecutive, None);
            direct = Some((number, kin.span, submission));
        }
        let topic = topic.id;
        let stream = self.of(topic, to.number());
        let (done, last) = oneshot::channel();
        let order = stream.order.clone();
        let earlier = stream.last.replace(last);
        let ticket = order.lock().enter();

        let appended = async move {
            let _held = (room, done);
            let mut outcome = Ok(());
            if let Some((number, span, submission)) = direct {
                outcome = dispatch.note(number, span, submission.finish().await);
            }
            OptionFuture::from(earlier).await;
            if outcome.is_ok() && !dispatch.is_done() {
                let turn = order.lock().turn(ticket, sequence);
                outcome = match turn {
                    Turn::Refused => {
                        claim.iter().for_each(|claim| claim.on_failure(&out_of_turn()));
                        return Err(dispatch.explain(out_of_turn()));
                    }
                    Turn::Unproven(sequence) if !writes.runtime.sabotaged(Sabotage::DivideUnproven) => {
                        match Box::pin(writes.recall.precedent(topic, sequence, Precedent::Next)).await {
                            Err(refusal) if claim.as_ref().is_some_and(|claim| claim.overrules(&refusal)) => Ok(()),
                            verdict => verdict.map(drop),
                        }
                    }
                    Turn::Unproven(_) | Turn::Granted => Ok(()),
                };
                if outcome.is_ok() {
                    outcome = dispatch.run().await;
                }
            }
            match &outcome {
                Ok(()) => order.lock().on_stored(next),
                Err(error) => {
                    claim.iter().for_each(|claim| claim.on_failure(error));
                    order.lock().on_failed();
                }
            }
            dispatch.finish(outcome)
        };
        Ok(appended.boxed())
    }

    /// Waits for the divided batches of a partition, which a whole one must not pass.
    pub async fn finish(&mut self, topic: TopicId, partition: u32) {
        OptionFuture::from(self.0.remove(&(topic, Some(partition))).and_then(|stream| stream.last)).await;
    }

    fn of(&mut self, topic: TopicId, number: Option<u32>) -> &mut Stream {
        if self.0.len() >= STREAMS_KEPT && self.0.len() == self.0.capacity() {
            self.0.retain(|_, stream| Arc::strong_count(&stream.order) > 1);
        }
        self.0.entry((topic, number)).or_default()
    }
}

fn addressed_range(topic: &Topic, to: Addressee) -> Option<(u32, &Kin)> {
    let Addressee::Range { number, .. } = to else { return None };
    Some((number, topic.lineage.as_ref()?.get(number)?))
}
