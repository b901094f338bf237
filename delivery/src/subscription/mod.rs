//! Subscriptions: pushing a topic's records to one subscriber, under its window.
//!
//! Promises: each range's records are sent in order, and none is skipped without an event that says so. A subscription
//! with nothing to send does no I/O and, outside a group, has no timer. One whose subscriber stalls stops fetching, and
//! gives up what it has fetched as soon as another reader needs the memory.
//!
//! A node may have many thousands that are idle, so what is needed only now and then is boxed, and freed after use.

mod feed;
mod holds;
mod member;
mod messages;
mod window;

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use futures::{Stream, StreamExt, future::OptionFuture};
pub use messages::{Command, Event, HeldOffset, Joining, Subscribe, Target};
use rangelog_broker::Grant;
use rangelog_cluster::Topic;
use rangelog_protocol::{Error, ErrorKind, Offset, Result};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep},
};
pub use window::{Credit, Pushed, Window};

use self::{
    feed::{Fed, Feed, IfDeleted},
    member::Member,
};
use crate::Delivery;

/// Events that may wait for a subscriber that does not read, beyond a few for each range.
const MAX_UNREAD: usize = 1024;
const UNREAD_PER_RANGE: usize = 4;

const READINESS_CHECK: Duration = Duration::from_secs(1);
/// Checks that a node may fail in a row before it ends its subscriptions. An election takes fewer.
const CHECKS_FORGIVEN: u32 = 3;

/// One subscriber's stream of a topic's records.
pub struct Subscription {
    delivery: Delivery,
    feed: Feed,
    window: Window,
    wants_batches: bool,
    follows_new_ranges: bool,
    member: Option<Box<Member>>,
    /// Where the ranges ended at first, until the subscriber has been told that it has reached that.
    ends: Option<BTreeMap<u32, Offset>>,
    unread: VecDeque<Event>,
    /// The memory for the records in `unread`. Only its first event can have any.
    memory: Grant,
    /// Ranges that were assigned at an offset which they are not known to have reached.
    unchecked: Vec<HeldOffset>,
    /// Whether the subscriber may still send commands.
    is_listening: bool,
    /// How the stream is to end, once that is decided. No more records are sent.
    ending: Option<Result<()>>,
    topic_changes: watch::Receiver<()>,
    cut_off: watch::Receiver<()>,
}

impl Delivery {
    /// Waits until there is a topic of this name.
    pub async fn await_topic(&self, name: &str) -> Result<Arc<Topic>> {
        let mut changes = self.0.coordinator.topic_changes();
        let mut cut_off = self.0.cut_off.subscribe();
        loop {
            if let Some(topic) = self.0.cluster.metadata().topic(name) {
                return Ok(topic.clone());
            }
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                _ = cut_off.changed() => return Err(out_of_touch()),
            }
        }
    }

    /// Opens a subscription. In a group it is then a member, and leaves only by being [run](Subscription::run).
    pub async fn subscribe(&self, request: Subscribe) -> Result<Subscription> {
        let Subscribe { topic, start, target, window, isolation, wants_batches, reports_end } = request;
        let mut topic_changes = self.0.coordinator.topic_changes();
        let cut_off = self.0.cut_off.subscribe();
        // The topic may have changed since the caller looked it up.
        topic_changes.mark_changed();
        let numbers = match target {
            Target::Range(number) => vec![number],
            _ => topic.ranges.numbers().collect(),
        };
        self.0.reads.check_reach(&topic, numbers.iter().copied())?;
        let ends =
            if reports_end { Some(self.0.reads.ends_by_number(&topic, &numbers, isolation).await?) } else { None };
        let mut subscription = Subscription {
            delivery: self.clone(),
            feed: Feed::new(&self.0.cluster, &self.0.reads, topic.clone(), isolation),
            window,
            wants_batches,
            follows_new_ranges: matches!(target, Target::All),
            member: None,
            ends,
            unread: VecDeque::new(),
            memory: Grant::default(),
            unchecked: Vec::new(),
            is_listening: true,
            ending: None,
            topic_changes,
            cut_off,
        };
        subscription.feed.set_passes(start.passes());
        let mut events = vec![Event::Opened { member: None, resumed: Vec::new() }];
        match target {
            Target::All => subscription.feed.follow_all(&start),
            Target::Range(number) => subscription.feed.follow_alone(number, start.position(number)),
            Target::Group(joining) => {
                let (member, first) = Member::join(self, &topic, &start, joining).await?;
                subscription.feed.set_passes(member.passes);
                subscription.member = Some(Box::new(member));
                events = first;
            }
        }
        events.extend(subscription.feed.advance()?);
        subscription.tell(events).map(|()| subscription)
    }

    /// A node that is cut off hears of no commit, and its subscribers would take the silence for a quiet topic.
    pub(crate) async fn watch_readiness(self) {
        let mut failures = 0;
        loop {
            sleep(READINESS_CHECK).await;
            failures = if self.0.cluster.readiness().is_ok() { 0 } else { failures + 1 };
            if failures > CHECKS_FORGIVEN {
                self.0.cut_off.send_replace(());
            }
        }
    }
}

impl Subscription {
    /// The passes that its cursors are to carry: those that it began with, or else its group's.
    pub fn passes(&self) -> u64 {
        self.feed.passes()
    }

    /// Obeys `commands`, and sends what `translate` makes of each event, until the stream is over. With an event comes
    /// the memory that it may take up, which is to be kept until the subscriber has taken it.
    ///
    /// Before records are fetched or sent, `allowance` says how many bytes they may be, or how soon to ask it again.
    /// All else goes on meanwhile, so a throttled member keeps its lease.
    ///
    /// After an error that may pass, or if the future is dropped, a member keeps its ranges for the rest of its lease,
    /// so that its subscriber can take them over on another stream. Otherwise it leaves its group.
    pub async fn run<T>(
        &mut self,
        mut commands: impl Stream<Item = Result<Command>> + Unpin,
        out: &mpsc::Sender<T>,
        mut translate: impl FnMut(Event, Grant) -> T,
        allowance: impl Fn() -> Result<usize, Duration>,
    ) -> Result<()> {
        // A subscriber that gave up while it was joining must not look alive to its own next try.
        if out.is_closed() {
            self.hang_up(Ok(()));
        }
        loop {
            self.prepare().await?;
            if let Some(outcome) = self.ending.take_if(|_| self.member.as_ref().is_none_or(|it| it.is_settled())) {
                if let Some(member) = self.member.take() {
                    Box::pin(member.leave()).await;
                }
                while let Some(event) = self.unread.pop_front() {
                    _ = out.send(translate(event, std::mem::take(&mut self.memory))).await;
                }
                return outcome;
            }
            let allowed = self.may_send().then(&allowance);
            let window = allowed.and_then(Result::ok).map(|bytes| self.window.narrowed_to(bytes));
            let throttled = allowed.and_then(Result::err).map(|pause| Box::pin(sleep(pause)));
            let is_heard = self.is_listening && self.unread.len() < MAX_UNREAD;
            let is_awaited = self.is_listening || self.ending.is_none();
            tokio::select! {
                biased;
                // First, so that nothing is sent under a lease that has run out.
                Some(events) = OptionFuture::from(self.member.as_mut().map(|it| Box::pin(it.next()))) => {
                    self.tell(events?)?;
                }
                _ = self.cut_off.changed() => return Err(out_of_touch()),
                () = out.closed(), if is_awaited => self.hang_up(Ok(())),
                Ok(room) = out.reserve(), if !self.unread.is_empty() => {
                    let event = self.unread.pop_front().expect("it is not empty");
                    if let (Event::Skipped(range, offsets), Some(member)) = (&event, &mut self.member) {
                        member.holds.on_told(*range, offsets.end);
                    }
                    room.send(translate(event, std::mem::take(&mut self.memory)));
                    if self.unread.is_empty() {
                        self.unread.shrink_to_fit();
                    }
                }
                command = commands.next(), if is_heard => match command {
                    Some(Ok(command)) => self.obey(command)?,
                    Some(Err(error)) => self.hang_up(Err(error)),
                    None if self.member.is_some() => self.hang_up(Ok(())),
                    None => self.is_listening = false,
                },
                _ = self.topic_changes.changed() => self.follow_topic(),
                Some(()) = OptionFuture::from(throttled) => {}
                fed = self.feed.next(window, self.wants_batches) => match fed {
                    Ok(Fed::Records(pushed, memory)) => self.push(pushed, memory)?,
                    Ok(Fed::Gap(range, end)) => self.pass_gap(range, end)?,
                    Ok(Fed::News(event)) => self.tell(event)?,
                    // Another node can go on from here.
                    Err(error) if error.kind().is_transient() => return Err(error),
                    Err(error) => self.fail(error),
                },
            }
        }
    }

    /// Does what is due before anything more is heard or sent.
    async fn prepare(&mut self) -> Result<()> {
        if !self.unchecked.is_empty()
            && let Err(error) = Box::pin(self.feed.check_reached(std::mem::take(&mut self.unchecked))).await
        {
            self.hang_up(Err(error));
        }
        match self.feed.advance() {
            Ok(moved) => self.tell(moved)?,
            Err(error) => self.fail(error),
        }
        let goes_on = self.follows_new_ranges || self.member.is_some();
        let has_its_share = self.ending.is_none() && self.member.as_ref().is_none_or(|member| member.has_its_share());
        if self.ends.take_if(|ends| has_its_share && self.feed.has_reached(ends, goes_on)).is_some() {
            self.tell([Event::CaughtUp])?;
        }
        if !self.is_listening && !self.window.is_open() {
            self.ending.get_or_insert(Ok(()));
        }
        Ok(())
    }

    fn may_send(&self) -> bool {
        self.ending.is_none() && self.unread.is_empty() && self.window.is_open()
    }

    fn push(&mut self, mut pushed: Pushed, memory: Grant) -> Result<()> {
        assert!(self.unread.is_empty(), "records were cut while {} events were unread", self.unread.len());
        self.window.charge(pushed.cost);
        self.memory = memory;
        if let Some(member) = &mut self.member {
            pushed.grant = member.holds.on_sent(pushed.range, pushed.next);
        }
        self.tell([Event::Pushed(pushed)])
    }

    /// A gap is not told of, except where a cursor needs it to finish a range that may stay in its frontier.
    fn pass_gap(&mut self, range: u32, end: Offset) -> Result<()> {
        self.member.iter_mut().for_each(|member| member.holds.on_gap(range, end));
        let moved = || Event::Moved { left: vec![range], entered: vec![(range, end)] };
        self.tell(self.feed.has_finished(range).then(moved))
    }

    fn obey(&mut self, Command { credit, acknowledge, release }: Command) -> Result<()> {
        self.window.credit(credit);
        for acknowledged in acknowledge {
            let answer = match &mut self.member {
                Some(member) => member.holds.acknowledge(acknowledged),
                None => {
                    let why = "only a member of a group can acknowledge; keep the cursor, or subscribe with a group";
                    Some(Event::Refused(acknowledged, ErrorKind::InvalidArgument.error(why)))
                }
            };
            self.tell(answer)?;
        }
        if let Some(member) = &mut self.member {
            release.into_iter().for_each(|held| member.holds.release(held));
        }
        Ok(())
    }

    /// Queues events for the subscriber, and follows the ranges that they say it holds.
    fn tell(&mut self, events: impl IntoIterator<Item = Event>) -> Result<()> {
        if let Some(member) = self.member.as_ref().filter(|it| it.topic.ranges.made() > self.feed.topic.ranges.made()) {
            self.feed.topic = member.topic.clone();
        }
        for event in events {
            match event {
                Event::Assigned(held) => {
                    self.feed.follow(held.range, held.offset, IfDeleted::SkipAndTell);
                    self.unchecked.extend(self.feed.is_past_horizon(held).then_some(held));
                }
                Event::Skipped(range, ref offsets) => {
                    self.member.iter_mut().for_each(|member| member.holds.on_skipped(range, offsets.end));
                    self.feed.stop_if_before(range, offsets.end);
                }
                Event::Recalled(held) | Event::Revoked(held) => self.feed.stop(held.range),
                _ => {}
            }
            self.unread.push_back(event);
        }
        if self.unread.len() > 2 * MAX_UNREAD + UNREAD_PER_RANGE * self.feed.topic.ranges.iter().len() {
            return Err(ErrorKind::Overloaded.error("too many answers are unread; keep reading while you send"));
        }
        Ok(())
    }

    fn follow_topic(&mut self) {
        match self.delivery.0.cluster.metadata().topic_by_id(self.feed.topic.id) {
            None => {
                let why = format!("topic {} has been deleted", self.feed.topic.name);
                self.hang_up(Err(ErrorKind::UnknownTopic.error(why)));
            }
            Some(topic) if self.follows_new_ranges => self.feed.follow_changes(topic.clone()),
            Some(topic) => self.feed.topic = topic.clone(),
        }
    }

    /// Ends the stream once the acknowledgements that have come are stored.
    fn hang_up(&mut self, outcome: Result<()>) {
        self.is_listening = false;
        self.ending.get_or_insert(outcome);
        self.member.iter_mut().for_each(|member| member.holds.give_up_all());
    }

    /// Ends the stream, but lets a member first acknowledge the records that it was sent before the failure.
    fn fail(&mut self, error: Error) {
        self.ending.get_or_insert(Err(error));
        self.member.iter_mut().for_each(|member| member.holds.wind_down(Instant::now()));
    }
}

fn out_of_touch() -> Error {
    ErrorKind::Unavailable.error("this node is out of touch with its cluster; subscribe through another")
}
