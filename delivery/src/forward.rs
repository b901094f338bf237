//! Takes a request from any node to the coordinator of its group or its transaction, and sees it through a failover.

use std::{ops::Range, sync::Arc, time::Duration};

use rangelog_cluster::{InternalTopic, Topic};
use rangelog_peer::{NodeId, RunId, messages::Call};
use rangelog_protocol::{ErrorKind, Result};
use rangelog_runtime::Backoff;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    Delivery,
    coordinator::{HOMES, coordinator_at, home_of, unknown_group},
};

const MAX_NAME_BYTES: usize = 255;
/// How long a request waits for its group to have a coordinator. It outlasts a failover.
const PATIENCE: Duration = Duration::from_secs(10);
/// Covers the coordinator's rebuild, and its round trip to its followers.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a replaced coordinator may still answer. If it is alive it answers at once, and the outcome is known.
const HANDOVER_GRACE: Duration = Duration::from_millis(100);

/// How a request may be forwarded.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    /// Where its group is kept.
    pub topic: InternalTopic,
    /// The request may create a group, and so the internal topic.
    pub create: bool,
    /// The request does no harm if it is made twice.
    pub repeatable: bool,
    /// How long the coordinator may keep the request waiting on purpose.
    pub wait: Duration,
}

impl Route {
    pub const READ: Self = Self { topic: InternalTopic::Groups, create: false, repeatable: true, wait: Duration::ZERO };
    pub const WRITE: Self = Self { create: true, ..Self::READ };
}

/// Checks a group's name. Like Kafka's, it may be any text.
pub fn check_group_name(name: &str) -> Result<()> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    let why = format!("a group's name cannot be {} bytes long; use 1 to {MAX_NAME_BYTES}", name.len());
    Err(ErrorKind::InvalidArgument.error(why))
}

impl Delivery {
    /// The coordinator of `group`, existing or not, by this node's metadata. There is none until some group is used.
    pub fn coordinator_of(&self, group: &str) -> Option<NodeId> {
        coordinator_at(&self.0.cluster.metadata(), InternalTopic::Groups, home_of(group)).map(|(node, _)| node)
    }

    /// Answers calls of type `C`, from whichever node forwards them.
    pub(crate) fn handle<C: Call, F>(&self, handler: impl Fn(Delivery, C) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<C::Reply>> + Send + 'static,
    {
        let delivery = self.clone();
        self.0.peers.handle(move |_, request| handler(delivery.clone(), request));
    }

    /// Calls the coordinator of `group`, which may be this node.
    pub(crate) async fn forward<C: Call>(&self, group: &str, request: &C, route: Route) -> Result<C::Reply> {
        check_group_name(group)?;
        self.internal_topic(route.topic, route.create).await?.ok_or_else(|| unknown_group(group))?;
        self.forward_to(home_of(group), request, route).await
    }

    /// The homes that may have groups, which are none until there is an internal topic.
    pub(crate) async fn homes(&self) -> Result<Range<u32>> {
        Ok(0..self.internal_topic(InternalTopic::Groups, false).await?.map_or(0, |_| HOMES))
    }

    /// An internal topic. It is reported absent only if fresh metadata lacks it too.
    pub(crate) async fn internal_topic(&self, which: InternalTopic, create: bool) -> Result<Option<Arc<Topic>>> {
        let cluster = &self.0.cluster;
        if let Some(topic) = cluster.metadata().internal_topic(which) {
            return Ok(Some(topic.clone()));
        }
        let found = if create {
            cluster.create_internal_topic(which, HOMES).await.map(Some)
        } else {
            cluster.refresh().await.map(|fresh| fresh.internal_topic(which).cloned())
        };
        // Whatever became of the topic, the request has not been sent.
        found.map_err(|error| {
            ErrorKind::Unavailable.error(format!("cannot find where {}s are kept: {error}", noun(which)))
        })
    }

    pub(crate) async fn forward_to<C: Call>(&self, home: u32, request: &C, route: Route) -> Result<C::Reply> {
        let deadline = Instant::now() + PATIENCE;
        let mut changes = self.0.cluster.subscribe();
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
        let mut is_in_doubt = false;
        loop {
            let coordinator = coordinator_at(&changes.borrow_and_update(), route.topic, home);
            let error = match self.call_coordinator(home, coordinator, request, route).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => error,
                Err(error) if error.kind() == ErrorKind::OutcomeUnknown && route.repeatable => {
                    is_in_doubt = true;
                    error
                }
                // An earlier try may have committed, before another producer took the id.
                Err(error)
                    if is_in_doubt
                        && matches!(error.kind(), ErrorKind::ProducerFenced | ErrorKind::UnknownTransaction) =>
                {
                    return Err(ErrorKind::OutcomeUnknown.error(error.message()));
                }
                outcome => return outcome,
            };
            if Instant::now() >= deadline {
                let kind = if is_in_doubt { ErrorKind::OutcomeUnknown } else { ErrorKind::Unavailable };
                return Err(kind.error(format!("cannot reach the {}'s coordinator: {error}", noun(route.topic))));
            }
            _ = timeout(backoff.fail(), changes.changed()).await;
        }
    }

    /// A frozen coordinator never answers, so the wait also ends when the metadata names another.
    async fn call_coordinator<C: Call>(
        &self,
        home: u32,
        coordinator: Option<(NodeId, RunId)>,
        request: &C,
        Route { topic, wait, .. }: Route,
    ) -> Result<C::Reply> {
        let none = || ErrorKind::Unavailable.error(format!("the {} has no coordinator just now", noun(topic)));
        let (node, _) = coordinator.ok_or_else(none)?;
        let mut changes = self.0.cluster.subscribe();
        let replaced = async {
            _ = changes.wait_for(|metadata| coordinator_at(metadata, topic, home) != coordinator).await;
            sleep(HANDOVER_GRACE).await;
        };
        tokio::select! {
            biased;
            answer = self.0.peers.call(node, request, wait + ANSWER_TIMEOUT) => answer,
            () = replaced => Err(ErrorKind::OutcomeUnknown.error("the coordinator was replaced before it answered")),
        }
    }
}

fn noun(topic: InternalTopic) -> &'static str {
    match topic {
        InternalTopic::Groups => "group",
        InternalTopic::Transactions => "transaction",
    }
}
