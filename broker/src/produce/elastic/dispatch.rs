//! Sees one batch into the ranges that its keys belong to, through any splits and merges on the way.
//!
//! Invariant (R6): a range is sent all of the batch's records in its span that no ancestor has. Its producer table then
//! speaks for the whole span, so after any failure nothing more is sent: a later range would vouch for what is missing.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use rangelog_cluster::Topic;
use rangelog_protocol::{
    Error, ErrorKind, Result, TopicId,
    batch::{Batch, Sequence},
    elastic::{KeySpan, Lineage, Piece},
};
use rangelog_replication::Numbering;

use super::{Placed, keyed::Keyed};
use crate::{
    Broker,
    produce::delivery::{Delivery, Outcome},
    topics::{deleted, in_range},
};

pub(super) struct Dispatch {
    broker: Broker,
    topic: TopicId,
    keyed: Keyed,
    stamp: Option<i64>,
    stored: Vec<Piece>,
    /// The ranges that have said what their ancestors have.
    consulted: BTreeSet<u32>,
    is_new: bool,
    /// Why some of it may be stored, beyond what is known to be.
    doubt: Option<Error>,
}

impl Dispatch {
    /// The batch is stored under `sequence`, if that is given.
    pub fn new(
        broker: Broker,
        topic: TopicId,
        mut keyed: Keyed,
        sequence: Option<Sequence>,
        stamp: Option<i64>,
    ) -> Self {
        if let Some(sequence) = sequence {
            keyed.batch = keyed.batch.renumbered(sequence);
        }
        Self { broker, topic, keyed, stamp, stored: Vec::new(), consulted: BTreeSet::new(), is_new: false, doubt: None }
    }

    /// The batch, as a range that takes all of it is to store it.
    pub fn whole(&self) -> Batch {
        self.stamped(self.keyed.batch.clone())
    }

    pub fn is_done(&self) -> bool {
        self.keyed.is_covered_by(&self.stored)
    }

    /// Takes the outcome of sending a range its part.
    pub fn note(&mut self, range: u32, span: KeySpan, outcome: Result<Outcome>) -> Result<()> {
        match outcome {
            Ok(Outcome::Stored(appended)) => {
                self.is_new |= !appended.duplicate;
                self.stored.push(Piece { range, span, offset: appended.offset });
            }
            Ok(Outcome::Earlier(pieces)) => {
                self.consulted.insert(range);
                self.stored.extend(pieces);
            }
            Ok(Outcome::Gone(doubt)) => self.doubt = self.doubt.take().or(doubt),
            Err(error) => {
                if error.kind() == ErrorKind::OutcomeUnknown {
                    self.doubt = Some(error.clone());
                }
                let metadata = self.broker.cluster().metadata();
                let id = metadata.topic_by_id(self.topic).and_then(|topic| topic.ranges.get(range));
                return Err(in_range(error, &metadata, id.unwrap_or_default()));
            }
        }
        Ok(())
    }

    /// Each round either stores something, or has met a range that is sealed or has not been consulted before.
    pub async fn run(&mut self) -> Result<()> {
        while !self.is_done() {
            let topic = self.broker.cluster().metadata().topic_by_id(self.topic).cloned().ok_or_else(deleted)?;
            let lineage = topic.lineage.clone().ok_or_else(deleted)?;
            let parts = self.divide(&lineage).await?;
            let sent = parts.into_iter().map(async |(number, part)| (number, self.send(&topic, number, part).await));
            let mut round = Ok(());
            for (number, outcome) in join_all(sent).await {
                round = round.and(self.note(number, lineage.get(number).expect("it was routed to").span, outcome));
            }
            round?;
        }
        Ok(())
    }

    async fn divide(&self, lineage: &Arc<Lineage>) -> Result<Vec<(u32, Batch)>> {
        let first = lineage.route(self.keyed.hashes[0]);
        if self.stored.is_empty() && lineage.get(first).is_some_and(|kin| self.keyed.lies_within(kin.span)) {
            return Ok(vec![(first, self.keyed.batch.clone())]);
        }
        let (keyed, lineage, stored) = (self.keyed.clone(), lineage.clone(), self.stored.clone());
        self.broker.decoding(std::slice::from_ref(&self.keyed.batch), move || keyed.divide(&lineage, &stored)).await
    }

    fn send(&self, topic: &Topic, number: u32, part: Batch) -> impl Future<Output = Result<Outcome>> + use<> {
        let numbering = if self.consulted.contains(&number) { Numbering::Remainder } else { Numbering::Sparse };
        Delivery::begin(self.broker.clone(), Arc::default(), topic.ranges[number], self.stamped(part), numbering)
            .finish()
    }

    fn stamped(&self, batch: Batch) -> Batch {
        self.stamp.map(|stamp| batch.stamped(stamp)).unwrap_or(batch)
    }

    /// Only a batch of which nothing is stored may be said to be refused, unless no retry could ever complete it
    /// and this try has stored none of it. Its client then has had reason to doubt an earlier one.
    pub fn explain(&self, error: Error) -> Error {
        let is_final = matches!(error.kind(), ErrorKind::OutOfSequence | ErrorKind::ProducerFenced);
        if self.stored.is_empty() && self.doubt.is_none() || error.kind() == ErrorKind::OutcomeUnknown {
            return error;
        }
        let kind =
            if is_final && !self.is_new && self.doubt.is_none() { error.kind() } else { ErrorKind::OutcomeUnknown };
        kind.error(format!("some of the records may be stored: {error}"))
    }

    pub fn finish(mut self, outcome: Result<()>) -> Result<Placed> {
        outcome.map_err(|error| self.explain(error))?;
        self.stored.sort_unstable();
        self.stored.dedup();
        let stamp = self.stamp.filter(|_| self.is_new);
        Ok(Placed { keyed: self.keyed, pieces: self.stored, duplicate: !self.is_new, stamp })
    }
}
