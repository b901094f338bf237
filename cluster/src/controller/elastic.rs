//! Has elastic topics follow their load, and calls off the merges that keep one half waiting.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use rangelog_peer::{
    RangeId,
    messages::{
        TrafficReply, TrafficRequest,
        control::{Fate, Flag, Reshape, command::Kind, range_command::Change},
    },
};
use rangelog_protocol::TopicId;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Controller, POLL_INTERVAL,
    autoscaler::{Autoscaler, Rates},
};
use crate::{ActiveSegment, Metadata, Topic, metadata::command};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a half's writes wait for the other half to be sealed.
const LONGEST_HOLD: Duration = Duration::from_secs(1);

pub(super) async fn follow_load(controller: &Controller) {
    let context = &controller.context;
    let mut autoscalers = BTreeMap::<TopicId, Autoscaler>::new();
    let mut seen = Arc::<Metadata>::default();
    loop {
        sleep(SAMPLE_INTERVAL).await;
        let metadata = context.metadata();
        let before = std::mem::replace(&mut seen, metadata.clone());
        for id in metadata.changed_topics(&before) {
            if metadata.topic_by_id(id).is_some_and(|topic| topic.follows_load()) {
                autoscalers.entry(id).or_default();
            } else {
                autoscalers.remove(&id);
            }
        }
        if autoscalers.is_empty() {
            continue;
        }
        let frontends = metadata.members().filter(|member| member.alive);
        let replies = join_all(frontends.map(|it| context.peers.call(it.id, &TrafficRequest {}, SAMPLE_TIMEOUT))).await;
        // Without every node's figures, a busy topic could look cold.
        let Ok(replies) = replies.into_iter().collect::<Result<Vec<_>, _>>() else { continue };

        let rates = rates(&replies);
        let mut commands = Vec::new();
        for (&id, autoscaler) in &mut autoscalers {
            let topic = metadata.topic_by_id(id).expect("it has an autoscaler");
            let Some(lineage) = topic.lineage.as_ref().filter(|_| is_at_rest(&metadata, topic)) else { continue };
            let load = rates.get(&id).cloned().unwrap_or_default();
            for (range, fate) in autoscaler.decide(lineage, &topic.settings.elasticity, &load, Instant::now()) {
                let doing = if fate == Fate::Merge { "merging" } else { "splitting" };
                tracing::info!(topic = topic.name, range, "{doing}");
                commands.push(command(Kind::Reshape(Reshape { topic: id.0, range, fate: fate.into() })));
            }
        }
        controller.propose(commands).await;
    }
}

fn rates(replies: &[TrafficReply]) -> BTreeMap<TopicId, Rates> {
    let mut rates = BTreeMap::<TopicId, Rates>::new();
    for reply in replies {
        for traffic in &reply.topics {
            rates.entry(TopicId(traffic.topic)).or_default().add(traffic, Duration::from_millis(reply.elapsed_ms));
        }
    }
    rates
}

/// Whether a topic has no failover, split or merge under way. The limits on its ranges would miscount the last two.
fn is_at_rest(metadata: &Metadata, topic: &Topic) -> bool {
    let mut active = topic.ranges.ids().filter_map(|id| metadata.active_in(id));
    active.all(|active| active.fate == Fate::Roll && !metadata.needs_fence(active))
}

pub(super) async fn end_long_holds(controller: &Controller) {
    let mut published = controller.context.published.subscribe();
    let mut seen = Arc::<Metadata>::default();
    let mut held_since = BTreeMap::<RangeId, Instant>::new();
    loop {
        let metadata = published.borrow_and_update().clone();
        let before = std::mem::replace(&mut seen, metadata.clone());
        for id in metadata.changed_ranges(&before) {
            if metadata.active_in(id).is_some_and(ActiveSegment::is_held) {
                held_since.entry(id).or_insert_with(Instant::now);
            } else {
                held_since.remove(&id);
            }
        }
        let overdue = held_since.iter().filter(|(_, since)| since.elapsed() >= LONGEST_HOLD);
        let call_offs =
            overdue.filter_map(|(&id, _)| metadata.range(id)?.active_command(Change::CallOffMerge(Flag {})));
        controller.propose(call_offs.collect()).await;
        if held_since.is_empty() {
            _ = published.changed().await;
        } else {
            _ = timeout(POLL_INTERVAL, published.changed()).await;
        }
    }
}
