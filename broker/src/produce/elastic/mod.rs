//! Producing to an elastic topic by key: a batch goes wherever its keys belong by the time that it is stored.
//!
//! A client's batches for one [`Addressee`] are a *stream*. While they are addressed to an active range, they are
//! pipelined to it as in any topic, and its primary sees a gap in their numbers. Any other batch is divided by key, so
//! no primary sees all the numbers.
//!
//! Invariant (R6): such a batch is sent only on proof that the one numbered before it is wholly stored. Either this
//! stream saw it stored ([`order`]), or the ranges say so ([`succession`]). Clients rely on it: librdkafka takes one
//! batch's acknowledgement for that of all before it.

mod dispatch;
mod divided;
mod keyed;
mod order;
mod recall;
mod succession;
mod traffic;

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, OptionFuture, ready},
};
use parking_lot::Mutex;
use rangelog_cluster::Topic;
use rangelog_peer::Piece;
use rangelog_protocol::{
    ErrorKind, Offset, Result, TopicId,
    batch::{Batch, Sequence},
    elastic::KeySpan,
    routing::sequence_hash,
};
use rangelog_replication::Numbering;
use rangelog_runtime::Sabotage;
pub(crate) use recall::Recall;
use rustc_hash::FxHashMap;
pub(super) use succession::Precedent;
use tokio::sync::oneshot;
pub(crate) use traffic::Traffic;

use self::{
    dispatch::Dispatch,
    keyed::Keyed,
    order::{Order, Turn},
};
use super::{SEND_QUEUES_KEPT, Session, Submission, check_size};
use crate::Log;

/// What a client sent a batch to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    /// The topic. Its producer numbers requests, and may skip.
    Topic,
    /// A range, active or not, whose span has the batch's keys and this hash for its keyless records.
    Range(u32, u32),
    /// A partition, before format level 2, whatever the batch's keys.
    Partition(u32),
    /// The same, for a batch that was first sent then and is sent again after.
    Retried(u32),
}

/// Where a batch's records are stored.
#[derive(Clone, Debug)]
pub struct Placed {
    keyed: Keyed,
    /// By range number.
    pieces: Vec<Piece>,
    /// All of them had been stored before.
    pub duplicate: bool,
    /// The timestamp that they were given, if the topic gives them one and they are no duplicates.
    pub stamp: Option<i64>,
}

impl Placed {
    /// The range and the offset of each, in the batch's order.
    pub fn positions(&self) -> Vec<(u32, Offset)> {
        self.keyed.positions(&self.pieces)
    }
}

/// A session's streams, by topic and by the number that they address.
pub(super) type Streams = FxHashMap<(TopicId, Option<u32>), Stream>;

#[derive(Default)]
pub(super) struct Stream {
    order: Arc<Mutex<Order>>,
    /// Closes when the newest batch has its outcome.
    last: Option<oneshot::Receiver<()>>,
}

impl Session {
    /// As [`Session::append`], for an elastic topic. A key's records are stored in the order in which they were given
    /// for one addressee, and a retry is stored once, whatever has been split or merged in between.
    pub async fn append_by_key(
        &mut self,
        topic: &Topic,
        to: Addressee,
        batch: Batch,
    ) -> BoxFuture<'static, Result<Placed>> {
        let broker = self.broker.clone();
        let sequence = batch.sequence();
        let (label, keyless) = match to {
            Addressee::Topic => (None, sequence.map_or_else(|| broker.runtime().random() as u32, sequence_hash)),
            Addressee::Range(number, keyless) => (Some(number), keyless),
            Addressee::Partition(index) | Addressee::Retried(index) => {
                (Some(index), topic.settings.elasticity.partitions.span(index).first())
            }
        };
        let kin =
            label.filter(|_| matches!(to, Addressee::Range(..))).and_then(|number| topic.lineage.as_ref()?.get(number));
        let claim = label.and_then(|number| self.claim(number, &batch));
        let keyed = match self.admit(topic, batch, keyless, kin.map(|kin| kin.span)).await {
            Ok(keyed) => keyed,
            Err(refusal) => return ready(Err(refusal)).boxed(),
        };
        let room = self.reserve(keyed.size()).await;
        broker.0.traffic.count(topic, &keyed);
        let meter = super::meter::start(&broker, &keyed.batch);

        let sequence = label.zip(sequence).map(own_sequence);
        let next = sequence.map(|sequence| sequence.after(keyed.batch.span()));
        let stamp = topic.settings.stamps_records.then(|| broker.runtime().now_ms());
        let mut dispatch = Dispatch::new(broker.clone(), topic.id, to, keyed, sequence, stamp);
        let mut direct = None;
        if let Some((number, kin)) = label.zip(kin.filter(|kin| kin.end.is_none())) {
            let content = match dispatch.whole(topic, number).await {
                Ok(content) => content,
                Err(refusal) => return ready(Err(refusal)).boxed(),
            };
            let log = Log::Range(topic.ranges[number]);
            let submission =
                Submission::begin(broker.clone(), self.send_queue(log), log, content, Numbering::Consecutive);
            direct = Some((number, kin.span, submission));
        }
        let topic = topic.id;
        let stream = self.stream(topic, label);
        let (done, last) = oneshot::channel();
        let order = stream.order.clone();
        let earlier = stream.last.replace(last);
        let ticket = order.lock().enter();

        let placed = async move {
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
                        claim.iter().for_each(|claim| claim.on_failure(&order::out_of_turn()));
                        return Err(dispatch.explain(order::out_of_turn()));
                    }
                    Turn::Unproven(sequence) if !broker.runtime().sabotaged(Sabotage::DivideUnproven) => {
                        match Box::pin(broker.precedent(topic, sequence, Precedent::Next)).await {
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
        placed.inspect(|placed| meter(placed.is_ok())).boxed()
    }

    /// Refuses what is wrong in itself, and finds the batch's keys.
    async fn admit(&self, topic: &Topic, batch: Batch, keyless: u32, span: Option<KeySpan>) -> Result<Keyed> {
        check_size(topic, &batch)?;
        let work = batch.clone();
        let partitions = topic.settings.elasticity.partitions;
        let keyed = self.broker.decoding(&[batch], move || Keyed::of(work, keyless, partitions)).await?;
        match span.filter(|&span| !keyed.lies_within(span)) {
            Some(span) => Err(ErrorKind::InvalidArgument
                .error(format!("the batch has a hash outside its range's span, {span}; divide it by the routes"))),
            None => Ok(keyed),
        }
    }

    fn stream(&mut self, topic: TopicId, label: Option<u32>) -> &mut Stream {
        if self.streams.len() >= SEND_QUEUES_KEPT && self.streams.len() == self.streams.capacity() {
            self.streams.retain(|_, stream| Arc::strong_count(&stream.order) > 1);
        }
        self.streams.entry((topic, label)).or_default()
    }
}

/// A producer numbers each addressee's batches from 0, and those of several meet in one range. So each stream is a
/// producer of its own there.
fn own_sequence((label, sequence): (u32, Sequence)) -> Sequence {
    let salt = (u64::from(label) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 1;
    Sequence { producer: sequence.producer ^ salt as i64, ..sequence }
}
