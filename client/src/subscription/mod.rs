//! Following a topic as its records are pushed, alone or as a member of a group.

mod doubts;
mod driver;
mod state;
mod transacted;

use std::{fmt, sync::Arc};

use parking_lot::Mutex;
use rangelog_protocol::{
    Result,
    api::{self, subscription::From},
};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use self::{doubts::Doubts, driver::Shared, state::State};
use crate::{Client, Position, Start, StoredRecord};

const WINDOW_RECORDS: u32 = 10_000;
const WINDOW_BYTES: u32 = 1 << 20;

/// Sets up a [`Subscription`].
#[derive(Debug)]
#[must_use]
pub struct SubscriptionBuilder {
    client: Client,
    request: api::Subscription,
}

impl Client {
    /// Sets up a subscription to `topic`.
    pub fn subscription(&self, topic: impl Into<String>) -> SubscriptionBuilder {
        let request =
            api::Subscription { topic: topic.into(), batches: true, omit_cursors: true, ..Default::default() };
        SubscriptionBuilder { client: self.clone(), request }.window(WINDOW_RECORDS, WINDOW_BYTES)
    }
}

impl SubscriptionBuilder {
    /// Shares the topic's ranges with the other members of `group`, and begins where that has come to.
    pub fn group(mut self, group: impl Into<String>) -> Self {
        self.request.membership = Some(api::Membership { group: group.into(), ..Default::default() });
        self
    }

    /// Where to begin. The default is the beginning. A group heeds it only if it is new to the topic.
    pub fn start(mut self, start: Start) -> Self {
        self.request.from = Some(match start {
            Start::Beginning => From::Edge(api::Edge::Start.into()),
            Start::End => From::Edge(api::Edge::End.into()),
            Start::Time(timestamp) => From::Timestamp(timestamp),
            Start::Cursor(cursor) => From::Cursor(cursor),
            Start::Offset(offset) => From::Offset(offset),
        });
        self
    }

    /// Follows only this range. A member of a group cannot choose.
    pub fn range(mut self, range: u32) -> Self {
        self.request.range = Some(range);
        self
    }

    /// Whether to follow the records of open and aborted transactions too. A member of a group cannot.
    pub fn uncommitted(mut self, uncommitted: bool) -> Self {
        self.request.uncommitted = uncommitted;
        self
    }

    /// How far the node may run ahead of [`Subscription::next`]: 10,000 records and 1 MiB by default, and at most
    /// 1,000,000 and 64 MiB. One batch may overdraw it.
    pub fn window(mut self, records: u32, bytes: u32) -> Self {
        self.request.window_records = Some(records);
        self.request.window_bytes = Some(bytes);
        self
    }

    /// Whether to wait for a topic that does not exist, and then read it from its beginning. The default is to fail.
    pub fn wait_for_topic(mut self, wait: bool) -> Self {
        self.request.wait_for_topic = wait;
        self
    }

    /// Whether to wait at the end for more records, which is the default.
    pub fn follow(mut self, follow: bool) -> Self {
        self.request.report_end = !follow;
        self
    }

    /// Fixes the starting place and joins the group, unless the topic must be waited for.
    pub async fn open(self) -> Result<Subscription> {
        let Self { client, request } = self;
        let state = Mutex::new(State::new(request.clone()));
        let shared = Arc::new(Shared { state, wake_user: Notify::new(), wake_driver: Notify::new() });
        let stream = driver::connect(&client, &shared).await?;
        let _driver = AbortOnDropHandle::new(tokio::spawn(driver::drive(client.clone(), shared.clone(), stream)));
        Ok(Subscription { client, request, shared, doubts: Doubts::default(), must_rewind: false, _driver })
    }
}

/// A topic's records, as they are committed. Order holds within each range. If a node fails, it goes on through
/// another from just after the last record that it returned.
///
/// In a group, a record is delivered again, to this member or another, until it has been acknowledged. In an elastic
/// topic, a range's records come only once all those of its parents have been acknowledged:
///
/// ```no_run
/// # async fn example(client: rangelog_client::Client) -> rangelog_client::Result<()> {
/// let mut orders = client.subscription("orders").group("billing").follow(false).open().await?;
/// while let Some(order) = orders.next().await? {
///     println!("{:?}", order.value);
///     orders.acknowledge(order.position());
/// }
/// orders.close().await
/// # }
/// ```
pub struct Subscription {
    client: Client,
    /// As the user asked.
    request: api::Subscription,
    shared: Arc<Shared>,
    /// Acknowledgements in doubt. They stay here if a commit is cancelled, so that the next one reports them.
    doubts: Doubts,
    /// It has returned records to a transaction that has not committed.
    must_rewind: bool,
    _driver: AbortOnDropHandle<()>,
}

impl Subscription {
    /// The next record. Unless it follows, it returns `None` once it has returned every record of its ranges that was
    /// stored before it opened.
    ///
    /// An error is final, and names the record's place if that cannot be decoded. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<StoredRecord>> {
        if self.must_rewind {
            Box::pin(self.rewind()).await?;
        }
        self.wait_for(|state| match state.take() {
            Ok(None) if state.is_caught_up => Some(Ok(None)),
            Ok(None) => state.outcome.clone().map(|outcome| outcome.map(|()| None)),
            taken => Some(taken.map_err(|error| error.context(format_args!("topic {:?}", self.topic())))),
        })
        .await
    }

    /// As [`Subscription::next`], but `None` if it would have to wait: the moment to flush whatever you buffer.
    pub fn next_buffered(&mut self) -> Result<Option<StoredRecord>> {
        if self.must_rewind { Ok(None) } else { self.take() }
    }

    /// Tells the group, without waiting, that this record and those before it in its range have been handled.
    ///
    /// A range that is to move to another member waits up to 10 seconds for the records that were returned from it.
    pub fn acknowledge(&mut self, position: Position) {
        self.with(|state| state.acknowledge(position));
    }

    /// Waits until every acknowledgement so far is durable, so that those records never come again.
    ///
    /// It fails with [`RangeLost`](crate::ErrorKind::RangeLost) or [`OutcomeUnknown`](crate::ErrorKind::OutcomeUnknown)
    /// if one since the last call was not stored, or may not have been. That alone does not end the subscription.
    pub async fn commit(&mut self) -> Result<()> {
        self.await_answers().await?;
        if let Err(refusal) = self.doubts.check_refusals() {
            self.doubts = Doubts::default();
            return Err(refusal);
        }
        self.resolve_doubts().await
    }

    /// Commits, and leaves the group. Dropping a subscription leaves it too, but may lose the last acknowledgements.
    ///
    /// It fails only if a record that was acknowledged since the last commit may come again. So unlike
    /// [`Subscription::commit`], it does not report a refusal whose records the group has committed since.
    pub async fn close(mut self) -> Result<()> {
        // A subscription that still waits for its topic has joined nothing.
        if self.with(|state| state.is_member() && state.cursor.is_some()) {
            self.leave().await;
        }
        self.await_answers().await?;
        self.resolve_doubts().await
    }

    /// Text from which [`Start::Cursor`] resumes just after the last record returned, in every range that this
    /// subscription has followed. There is none while it waits for its topic.
    pub fn cursor(&self) -> Option<String> {
        self.shared.state.lock().cursor.as_ref().map(ToString::to_string)
    }

    /// How many records this member has had to skip, because they were deleted before its group came to them.
    pub fn skipped(&self) -> u64 {
        self.shared.state.lock().skipped
    }

    fn topic(&self) -> &str {
        &self.request.topic
    }

    pub(crate) fn take(&mut self) -> Result<Option<StoredRecord>> {
        self.with(State::take).map_err(|error| error.context(format_args!("topic {:?}", self.topic())))
    }

    async fn leave(&self) {
        self.with(|state| state.is_closing = true);
        self.shared.wake_driver.notify_one();
        self.wait_for(|state| state.outcome.as_ref().map(drop)).await;
    }

    async fn await_answers(&mut self) -> Result<()> {
        self.wait_for(|state| state.verdict()).await?;
        let doubts = self.with(|state| std::mem::take(&mut state.doubts));
        self.doubts.extend(doubts);
        Ok(())
    }

    async fn resolve_doubts(&mut self) -> Result<()> {
        if self.doubts.is_empty() {
            return Ok(());
        }
        let group = self.with(|state| state.group().to_owned());
        let verdict = Box::pin(self.doubts.clone().resolve(&self.client, &group, self.topic())).await;
        self.doubts = Doubts::default();
        verdict
    }

    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.shared.state.lock();
        let had_news = state.has_news;
        let outcome = act(&mut state);
        if !had_news && state.has_news {
            self.shared.wake_driver.notify_one();
        }
        outcome
    }

    async fn wait_for<T>(&self, look: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            match self.with(&look) {
                Some(found) => return found,
                None => self.shared.wake_user.notified().await,
            }
        }
    }
}

impl fmt::Debug for Subscription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscription").field("topic", &self.topic()).finish_non_exhaustive()
    }
}
