//! The ranges that a subscription follows, and how far each has been sent.
//!
//! Invariant: a feed holds at most one fetch that has not been sent, and asks for no other until then. It can drop
//! all that it holds at any time, and fetch it again.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{FutureExt, future::BoxFuture};
use rangelog_broker::{Grant, ReadMemory, ReadPath, TailReader, Tailed};
use rangelog_cluster::{Cluster, Topic};
use rangelog_peer::RangeId;
use rangelog_protocol::{
    Error, ErrorKind, Offset, Result, batch::Batch, cursor::Cursor, elastic::Frontier, transaction::Isolation,
};
use tokio::time::timeout;

use super::{Event, HeldOffset, Pushed, Window};

/// How long a check of positions may hold up a member's other work.
const CHECK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Feed {
    cluster: Cluster,
    reads: Arc<ReadPath>,
    pub topic: Arc<Topic>,
    tail_reader: TailReader,
    passes: u64,
    followed: BTreeMap<RangeId, Followed>,
    unsent: Option<Unsent>,
    /// Its offsets in an elastic topic that it follows outside a group, with finished ranges that wait to merge.
    frontier: Option<Frontier>,
    /// Whether the frontier may be able to move on.
    may_advance: bool,
}

struct Unsent {
    range: RangeId,
    /// Never empty.
    batches: Vec<Batch>,
    /// The future that makes the next message. It outlives a dropped call, to keep its turn for the node's memory.
    cutting: Option<BoxFuture<'static, Result<(Pushed, Grant)>>>,
}

/// What a feed has for its subscriber.
pub(super) enum Fed {
    /// With the memory that they may take up until they have been sent.
    Records(Pushed, Grant),
    /// This range has no more records before this offset.
    Gap(u32, Offset),
    News(Option<Event>),
}

/// A range that is followed, and the next offset to send.
struct Followed {
    number: u32,
    next: Offset,
    if_deleted: IfDeleted,
}

/// What to do if the next record is deleted before it is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfDeleted {
    /// The subscriber asked only for the start, wherever that is.
    BeginLater,
    /// A group would otherwise be stuck until all of its members had been stopped for a reset.
    SkipAndTell,
    Fail,
}

impl Feed {
    pub fn new(cluster: &Cluster, reads: &Arc<ReadPath>, topic: Arc<Topic>, isolation: Isolation) -> Self {
        Self {
            cluster: cluster.clone(),
            reads: reads.clone(),
            topic,
            tail_reader: TailReader::new(reads, isolation),
            passes: 0,
            followed: BTreeMap::new(),
            unsent: None,
            frontier: None,
            may_advance: false,
        }
    }

    pub fn passes(&self) -> u64 {
        self.passes
    }

    /// Says how many passes of compaction the topic had had when the subscriber, or its group, began it (C4).
    pub fn set_passes(&mut self, passes: u64) {
        assert!(self.followed.is_empty(), "ranges that are followed already would keep the earlier passes");
        self.passes = passes;
        self.tail_reader.set_passes(passes);
    }

    pub fn start_of(&self, number: u32) -> Offset {
        self.cluster.metadata().start_of(&self.topic, number)
    }

    /// Follows all of the topic, outside a group. In an elastic topic, [`Feed::advance`] begins that.
    pub fn follow_all(&mut self, start: &Cursor) {
        self.frontier = start.frontier().cloned();
        self.may_advance = true;
        if self.frontier.is_none() {
            self.topic.clone().ranges.numbers().for_each(|number| self.follow_alone(number, start.position(number)));
        }
    }

    /// Takes a newer state of a topic that it follows all of.
    pub fn follow_changes(&mut self, topic: Arc<Topic>) {
        let known = std::mem::replace(&mut self.topic, topic).ranges.made();
        self.may_advance = true;
        if self.frontier.is_none() {
            (known..self.topic.ranges.made()).for_each(|number| self.follow_alone(number, None));
        }
    }

    /// Moves on from the ranges that have been sent to their ends, and tells of it.
    pub fn advance(&mut self) -> Result<Option<Event>> {
        let is_due = std::mem::take(&mut self.may_advance);
        let Some((lineage, before)) = self.topic.lineage.clone().zip(self.frontier.take_if(|_| is_due)) else {
            return Ok(None);
        };
        let mut frontier =
            if before.is_empty() { lineage.beginning(|number| self.start_of(number)) } else { before.clone() };
        lineage.advance(&mut frontier).map_err(|error| error.context(format_args!("topic {}", self.topic.name)))?;

        let has_more = |number: u32| frontier.get(&number).is_some_and(|&next| lineage.has_more(number, next));
        let finished = Vec::from_iter(self.followed.values().map(|it| it.number).filter(|&it| !has_more(it)));
        finished.into_iter().for_each(|number| self.stop(number));
        for (&number, &next) in frontier.iter().filter(|(number, _)| has_more(**number)) {
            if !self.followed.contains_key(&self.topic.ranges[number]) {
                self.follow(number, next, if before.is_empty() { IfDeleted::BeginLater } else { IfDeleted::Fail });
            }
        }
        let left = Vec::from_iter(before.keys().copied().filter(|number| !frontier.contains_key(number)));
        let entered = frontier.iter().filter(|(number, _)| !before.contains_key(number));
        let entered = Vec::from_iter(entered.map(|(&number, &next)| (number, next)));
        self.frontier = Some(frontier);
        Ok((!entered.is_empty()).then_some(Event::Moved { left, entered }))
    }

    /// Whether its frontier stands at the end of a sealed range.
    pub fn has_finished(&self, number: u32) -> bool {
        let next = self.frontier.as_ref().and_then(|frontier| frontier.get(&number));
        next.zip(self.topic.lineage.as_ref()).is_some_and(|(&next, lineage)| !lineage.has_more(number, next))
    }

    fn note_progress(&mut self, number: u32, next: Offset) {
        if let Some((frontier, lineage)) = self.frontier.as_mut().zip(self.topic.lineage.as_ref()) {
            frontier.insert(number, next);
            self.may_advance |= !lineage.has_more(number, next);
        }
    }

    /// Follows a range outside a group: from `position`, or else from its start.
    pub fn follow_alone(&mut self, number: u32, position: Option<Offset>) {
        match position {
            Some(next) => self.follow(number, next, IfDeleted::Fail),
            None => self.follow(number, self.start_of(number), IfDeleted::BeginLater),
        }
    }

    pub fn follow(&mut self, number: u32, next: Offset, if_deleted: IfDeleted) {
        // Retention may have removed it since the group's coordinator gave it out, and the coordinator will hear of
        // that too.
        let Some(id) = self.topic.ranges.get(number) else { return };
        self.unsent.take_if(|unsent| unsent.range == id);
        self.tail_reader.seek(id, next);
        self.followed.insert(id, Followed { number, next, if_deleted });
    }

    pub fn stop(&mut self, number: u32) {
        let forgotten = || self.followed.iter().find(|(_, it)| it.number == number).map(|(&id, _)| id);
        let Some(id) = self.topic.ranges.get(number).or_else(forgotten) else { return };
        self.unsent.take_if(|unsent| unsent.range == id);
        self.tail_reader.remove(id);
        self.followed.remove(&id);
    }

    /// Stops following a range that the group's coordinator knows to have been removed, which this node may not yet.
    pub fn stop_if_before(&mut self, number: u32, end: Offset) {
        if self.followed.values().any(|it| it.number == number && it.next < end) {
            self.stop(number);
        }
    }

    pub fn is_past_horizon(&self, at: HeldOffset) -> bool {
        let horizon = |id| self.reads.horizons.get(id).unwrap_or_default();
        self.topic.ranges.get(at.range).is_some_and(|id| at.offset > horizon(id).commit)
    }

    /// Refuses a position past its range's end, which would skip the records that are yet to come before it. Kafka's
    /// clients may commit any offset. A range whose end cannot be found out is given the benefit of the doubt.
    pub async fn check_reached(&mut self, positions: Vec<HeldOffset>) -> Result<()> {
        let numbers = Vec::from_iter(positions.iter().map(|at| at.range));
        let ends = timeout(CHECK_PATIENCE, self.reads.end_offsets(&self.topic, &numbers)).await.unwrap_or_default();
        for (at, end) in positions.into_iter().zip(ends) {
            if let Some(end) = end.ok().filter(|&end| at.offset > end) {
                let error = Error::past_end(at.offset, end).context("the group's position");
                return Err(self.in_range(at.range, error.adding("move it with `rangelog group reset`")));
            }
        }
        Ok(())
    }

    /// Waits until other readers need the memory of what has been fetched and not sent, and then drops that.
    async fn shed_when_short(&mut self) {
        let Some(&Unsent { range, .. }) = self.unsent.as_ref() else { return self.tail_reader.shed_when_short().await };
        self.reads.memory.shortage().await;
        self.unsent = None;
        self.tail_reader.shed();
        self.tail_reader.seek(range, self.followed[&range].next);
    }

    /// Whether everything below `ends`, which are by range number, has been sent. If it `goes_on` to children, that
    /// includes what they have, unless an open transaction holds their parent back.
    pub fn has_reached(&self, ends: &BTreeMap<u32, Offset>, goes_on: bool) -> bool {
        self.followed.values().all(|it| {
            let kin = self.topic.lineage.as_ref().and_then(|lineage| lineage.get(it.number)).filter(|_| goes_on);
            let end = ends.get(&it.number).copied();
            !kin.is_some_and(|kin| end >= kin.end && kin.children.iter().any(|child| ends.contains_key(child)))
                && end.is_none_or(|end| it.next >= end)
        })
    }

    /// Waits until there is something to send, or to tell. Without a `window` to send under, it only gives way to other
    /// readers. Dropping the future loses nothing.
    pub async fn next(&mut self, window: Option<Window>, wants_batches: bool) -> Result<Fed> {
        let Some(window) = window else {
            self.shed_when_short().await;
            return Ok(Fed::News(None));
        };
        match self.unsent {
            Some(_) => self.cut(window, wants_batches).await,
            None => self.fetch(window.fetch_bytes()).await,
        }
    }

    async fn fetch(&mut self, max_bytes: usize) -> Result<Fed> {
        let (id, tailed) = self.tail_reader.next(max_bytes).await;
        let &Followed { number, next, if_deleted } = &self.followed[&id];
        let metadata = self.cluster.metadata();
        let without_range = metadata.topic_by_id(self.topic.id).filter(|topic| topic.ranges.get(number).is_none());
        match tailed {
            Ok(Tailed { batches, next }) if batches.is_empty() => {
                self.followed.get_mut(&id).expect("it was just seen").next = next;
                self.note_progress(number, next);
                return Ok(Fed::Gap(number, next));
            }
            Ok(Tailed { batches, .. }) => self.unsent = Some(Unsent { range: id, batches, cutting: None }),
            Err(error) if let Some(start) = error.log_start().map(Offset).filter(|_| if_deleted != IfDeleted::Fail) => {
                self.follow(number, start, if_deleted);
                self.note_progress(number, start);
                return Ok(Fed::News(
                    (if_deleted == IfDeleted::SkipAndTell).then_some(Event::Skipped(number, next..start)),
                ));
            }
            Err(_) if let Some(topic) = without_range.filter(|_| self.frontier.is_some()) => {
                self.follow_changes(topic.clone())
            }
            Err(_) if let Some(topic) = without_range => {
                self.stop(number);
                let end = [topic, &self.topic].into_iter().find_map(|topic| topic.lineage.as_ref()?.end_of(number));
                if if_deleted == IfDeleted::SkipAndTell {
                    return Ok(Fed::News(end.filter(|&end| end > next).map(|end| Event::Skipped(number, next..end))));
                }
                if if_deleted == IfDeleted::Fail && end.is_none_or(|end| end > next) {
                    let why = format!("offset {next} has been removed, and so has the whole range");
                    return Err(self.in_range(number, ErrorKind::OffsetOutOfRange.error(why)));
                }
            }
            Err(error) => return Err(self.in_range(number, error)),
        }
        Ok(Fed::News(None))
    }

    /// Takes what `window` has room for, of what has been fetched.
    async fn cut(&mut self, window: Window, wants_batches: bool) -> Result<Fed> {
        let Unsent { range, batches, cutting } = self.unsent.as_mut().expect("the caller has looked");
        let Followed { number, next: from, .. } = self.followed[range];
        let begin = || message(self.reads.memory.clone(), batches.clone(), from, window, wants_batches).boxed();
        let cut = cutting.get_or_insert_with(begin).await;
        let Unsent { range: id, mut batches, .. } = self.unsent.take().expect("it was just seen");
        let (pushed, memory) = cut.map_err(|error| self.in_range(number, error))?;
        let pushed = Pushed { range: number, ..pushed };

        let followed = self.followed.get_mut(&id).expect("it was just seen");
        followed.next = pushed.next;
        if followed.if_deleted == IfDeleted::BeginLater {
            followed.if_deleted = IfDeleted::Fail;
        }
        self.note_progress(number, pushed.next);
        batches.retain(|batch| batch.end_offset() > pushed.next);
        self.unsent = (!batches.is_empty()).then_some(Unsent { range: id, batches, cutting: None });
        Ok(Fed::Records(pushed, memory))
    }

    fn in_range(&self, number: u32, error: Error) -> Error {
        error.in_range(&self.topic.name, number)
    }
}

/// The next message, once the node has room for it.
async fn message(
    memory: ReadMemory,
    batches: Vec<Batch>,
    from: Offset,
    window: Window,
    wants_batches: bool,
) -> Result<(Pushed, Grant)> {
    if wants_batches {
        let pushed = window.cut_batches(&batches, from);
        let grant = memory.for_answer(pushed.cost.bytes as usize).await;
        return Ok((pushed, grant));
    }
    let source = batches.clone();
    let decode = move || {
        let pushed = window.cut_records(&source, from)?;
        let bytes = pushed.cost.bytes as usize;
        Ok((pushed, bytes))
    };
    memory.decode_answer(&batches, decode).await
}
