//! Stores one batch in the ranges that its keys belong to, through any splits and merges on the way.
//!
//! Invariant (R6): a range is sent all of the batch's records in its span that no ancestor has. Its producer table then
//! speaks for the whole span, so after any failure nothing more is sent: a later range would vouch for what is missing.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use rangelog_cluster::{Metadata, Topic};
use rangelog_peer::{Piece, Transaction};
use rangelog_protocol::{Error, ErrorKind, Result, TopicId, elastic::KeySpan};
use rangelog_replication::{Content, Numbering};

use super::keyed::{Keyed, Placed};
use crate::{
    Log,
    produce::{
        Addressee, Appended, Placement, WritePath,
        submission::{Outcome, Submission},
    },
    topics::{deleted, in_range},
};

pub(in crate::produce) struct Dispatch {
    pub writes: Arc<WritePath>,
    pub topic: TopicId,
    pub to: Addressee,
    /// A part of the batch was known to be stored before this dispatch began.
    pub is_retry: bool,
    pub keyed: Keyed,
    pub stamp: Option<i64>,
    pub transaction: Option<Transaction>,
    pub progress: Progress,
}

#[derive(Default)]
pub(in crate::produce) struct Progress {
    stored: Vec<Piece>,
    /// The ranges that have reported which parts of the batch their ancestors have stored.
    consulted: BTreeSet<u32>,
    is_new: bool,
    /// The error of an attempt with an unknown outcome, which may have stored more than `stored` lists.
    doubt: Option<Error>,
}

impl Dispatch {
    /// The whole batch in the form in which range `number` stores it. All of its keys must lie in that range.
    pub async fn whole(&self, topic: &Topic, number: u32) -> Result<Content> {
        let is_labelled = self.writes.cluster.metadata().labels(topic, number);
        let content = match self.keyed.undivided(is_labelled) {
            Some(content) => content,
            None => self.divide(move |_| (number, is_labelled)).await?.swap_remove(0).1,
        };
        Ok(self.stamped(content))
    }

    pub fn is_done(&self) -> bool {
        self.keyed.is_covered_by(&self.progress.stored)
    }

    /// Takes the outcome of sending a range its part.
    pub fn note(&mut self, range: u32, span: KeySpan, outcome: Result<Outcome>) -> Result<()> {
        match outcome {
            Ok(Outcome::Stored { offset, duplicate, is_parted }) => {
                self.progress.is_new |= !duplicate;
                self.progress.stored.push(Piece { range, span, offset, is_parted });
            }
            Ok(Outcome::Earlier(pieces)) => {
                self.progress.consulted.insert(range);
                self.progress.stored.extend(pieces);
            }
            Ok(Outcome::Gone(doubt)) => self.progress.doubt = self.progress.doubt.take().or(doubt),
            Ok(Outcome::Divided) => unreachable!("it was sent to a range"),
            Err(error) => {
                if error.kind() == ErrorKind::OutcomeUnknown {
                    self.progress.doubt = Some(error.clone());
                }
                let metadata = self.writes.cluster.metadata();
                let id = metadata.topic_by_id(self.topic).and_then(|topic| topic.ranges.get(range));
                return Err(in_range(error, &metadata, id.unwrap_or_default()));
            }
        }
        Ok(())
    }

    /// Sends the remaining parts until all are stored. The loop ends, because each turn stores a part or learns something
    /// new of a range: that it is sealed, that it labels its segments, or what its ancestors have.
    pub async fn run(&mut self) -> Result<()> {
        while !self.is_done() {
            let metadata = self.writes.cluster.metadata();
            // Its producer may already have stored the batch whole through another node, so it must not be divided now.
            let is_untouched = !self.is_retry && self.progress.stored.is_empty() && self.progress.doubt.is_none();
            if is_untouched && metadata.is_labelling() && matches!(self.to, Addressee::Partition(_)) {
                let why = "the topic has just begun to store batches whole; send it again";
                return Err(ErrorKind::Unavailable.error(why));
            }
            let topic = metadata.topic_by_id(self.topic).cloned().ok_or_else(deleted)?;
            let lineage = topic.lineage.clone().ok_or_else(deleted)?;
            let parts = self.next_parts(metadata, topic.clone()).await?;
            if self.transaction.is_some() && parts.iter().any(|(_, part)| !part.is_labelled()) {
                let why = "a range that is narrower than a partition takes no transaction; merge it";
                return Err(ErrorKind::InvalidArgument.error(why));
            }
            let sent = parts.into_iter().map(async |(number, part)| (number, self.send(&topic, number, part).await));
            let mut outcomes = Ok(());
            for (number, outcome) in join_all(sent).await {
                outcomes =
                    outcomes.and(self.note(number, lineage.get(number).expect("it was routed to").span, outcome));
            }
            outcomes?;
        }
        Ok(())
    }

    async fn next_parts(&self, metadata: Arc<Metadata>, topic: Arc<Topic>) -> Result<Vec<(u32, Content)>> {
        let lineage = topic.lineage.clone().ok_or_else(deleted)?;
        let first = lineage.route(self.keyed.hashes[0]);
        if self.progress.stored.is_empty()
            && lineage.get(first).is_some_and(|kin| self.keyed.lies_within(kin.span))
            && let Some(content) = self.keyed.undivided(metadata.labels(&topic, first))
        {
            return Ok(vec![(first, content)]);
        }
        let route = move |hash| {
            let number = lineage.route(hash);
            (number, metadata.labels(&topic, number))
        };
        self.divide(route).await
    }

    async fn divide(&self, route: impl Fn(u32) -> (u32, bool) + Send + 'static) -> Result<Vec<(u32, Content)>> {
        let keyed = self.keyed.clone();
        let stored = self.progress.stored.clone();
        self.writes.decoder.run(std::slice::from_ref(&self.keyed.batch), move || keyed.divide(route, &stored)).await
    }

    fn send(&self, topic: &Topic, number: u32, part: Content) -> impl Future<Output = Result<Outcome>> + use<> {
        let is_consulted = self.progress.consulted.contains(&number);
        let numbering = if is_consulted { Numbering::Remainder } else { Numbering::Sparse };
        let log = Log::Range(topic.ranges[number]);
        let part = if self.transaction.is_some() { part.in_transaction() } else { part };
        Submission::begin(&self.writes, Arc::default(), log, self.stamped(part), numbering, self.transaction.clone())
            .finish()
    }

    fn stamped(&self, content: Content) -> Content {
        self.stamp.map(|stamp| content.stamped(stamp)).unwrap_or(content)
    }

    /// Turns the error into `OutcomeUnknown` if any part may be stored. A refusal that no retry could overcome keeps its
    /// kind if this attempt stored nothing, since the client already doubts the attempt that did.
    pub fn explain(&self, error: Error) -> Error {
        let Progress { stored, is_new, doubt, .. } = &self.progress;
        let is_final = matches!(error.kind(), ErrorKind::OutOfSequence | ErrorKind::ProducerFenced);
        if stored.is_empty() && doubt.is_none() || error.kind() == ErrorKind::OutcomeUnknown {
            return error;
        }
        let kind = if is_final && !is_new && doubt.is_none() { error.kind() } else { ErrorKind::OutcomeUnknown };
        kind.error(format!("some of the records may be stored: {error}"))
    }

    pub fn finish(self, outcome: Result<()>) -> Result<Appended> {
        let partition = if let Addressee::Partition(number) = self.to { Some(number) } else { None };
        outcome.map_err(|error| match self.explain(error) {
            // Told that it is out of sequence, Kafka's client would number it afresh and send it again, behind later ones.
            error if error.kind() == ErrorKind::OutOfSequence && partition.is_some() => {
                ErrorKind::CorruptBatch.error(error.message())
            }
            error => error,
        })?;
        let Progress { mut stored, is_new, .. } = self.progress;
        assert!(self.keyed.is_covered_by(&stored), "a batch was acknowledged with only these parts stored: {stored:?}");
        stored.sort_unstable();
        stored.dedup();
        let placed = Placed { keyed: self.keyed, pieces: stored };
        let offset =
            partition.and_then(|it| placed.offset_in(self.writes.cluster.metadata().topic_by_id(self.topic)?, it));
        let placement = offset.map_or(Placement::ByKey(placed), Placement::At);
        Ok(Appended { placement, duplicate: !is_new, stamp: self.stamp.filter(|_| is_new) })
    }
}
