//! How much room topics take. Only a node knows how large its active segments are, so each counts for itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use rangelog_cluster::{Cluster, Metadata, Range, Topic};
use rangelog_peer::{
    Peers,
    messages::{UsageReply, UsageRequest},
};
use rangelog_protocol::{FormatLevel, NodeLabel, TopicId};
use rangelog_replication::Store;
use rangelog_runtime::Runtime;
use tokio::{task::consume_budget, time::sleep};

/// The background count looks at about this many ranges and segments between two pauses.
const LOOKS_PER_TURN: usize = 2048;
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// The room that one topic takes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicSize {
    /// One copy of it, with what only the object store has. `None` if one of its primaries has not answered.
    pub bytes: Option<u64>,
    /// What each node that has answered holds of it.
    pub by_node: BTreeMap<NodeLabel, u64>,
}

/// Counts the bytes of topics.
pub struct Usage {
    cluster: Cluster,
    peers: Peers,
    store: Store,
    /// What this node held of each topic at the last count.
    held: Mutex<BTreeMap<TopicId, u64>>,
}

impl Usage {
    pub(crate) fn start(
        runtime: &Runtime,
        peers: &Peers,
        cluster: &Cluster,
        store: &Store,
        pause: Duration,
    ) -> Arc<Self> {
        let usage = Arc::new(Self {
            cluster: cluster.clone(),
            peers: peers.clone(),
            store: store.clone(),
            held: Mutex::default(),
        });
        let asked = usage.clone();
        peers.handle(move |_, request| asked.clone().answer(request));
        runtime.spawn("usage", usage.clone().keep_count(pause));
        usage
    }

    /// What this node held of each topic at the last count, leaving out those of which it held nothing.
    pub fn held(&self) -> BTreeMap<TopicId, u64> {
        self.held.lock().clone()
    }

    /// This node's free disk, the size of that disk, and how much of it is kept from producers.
    pub fn disk(&self) -> [u64; 3] {
        [self.store.free_bytes(), self.store.disk_bytes(), self.store.reserve_bytes()]
    }

    /// The size of each of these topics as it is now. Nodes below format level 2 cannot be asked.
    pub async fn sizes(&self, topics: &[&Arc<Topic>]) -> Vec<TopicSize> {
        let metadata = self.cluster.metadata();
        let request = &UsageRequest { topics: topics.iter().map(|topic| topic.id.0).collect() };
        let may_ask = metadata.format_level() >= FormatLevel::TWO;
        let asked = metadata.members().filter(|member| may_ask && member.alive && !self.cluster.is_silent(member.id));
        let calls =
            asked.map(async |member| Some((member, self.peers.call(member.id, request, CALL_TIMEOUT).await.ok()?)));
        let replies = Vec::from_iter(join_all(Vec::from_iter(calls)).await.into_iter().flatten());
        let answered = BTreeSet::from_iter(replies.iter().map(|(member, _)| member.id));
        let mut sizes = Vec::with_capacity(topics.len());
        for (index, topic) in topics.iter().enumerate() {
            let is_known =
                |range: &Range| range.active.as_ref().is_none_or(|active| answered.contains(&active.primary));
            let sealed: Option<u64> =
                ranges(&metadata, topic).map(|range| is_known(range).then(|| range.sealed.bytes())).sum();
            let active: u64 = replies.iter().map(|(_, reply)| reply.led_bytes[index]).sum();
            let by_node = replies.iter().map(|(member, reply)| (member.label, reply.held_bytes[index])).collect();
            sizes.push(TopicSize { bytes: sealed.map(|sealed| sealed + active), by_node });
            consume_budget().await;
        }
        sizes
    }

    async fn answer(self: Arc<Self>, request: UsageRequest) -> rangelog_protocol::Result<UsageReply> {
        let metadata = self.cluster.metadata();
        let mut reply = UsageReply::default();
        for id in request.topics {
            let mut count = Count::default();
            for range in metadata.topic_by_id(TopicId(id)).map(|topic| ranges(&metadata, topic)).into_iter().flatten() {
                self.count(range, &mut count);
                consume_budget().await;
            }
            reply.held_bytes.push(count.held);
            reply.led_bytes.push(count.led);
        }
        Ok(reply)
    }

    /// Goes round all ranges, a fixed number in each turn.
    async fn keep_count(self: Arc<Self>, pause: Duration) {
        loop {
            sleep(pause).await;
            let mut held = BTreeMap::new();
            let mut next = Some(Default::default());
            while let Some(first) = next.take() {
                let metadata = self.cluster.metadata();
                let mut looks = 0;
                for range in metadata.ranges_from(first) {
                    if looks >= LOOKS_PER_TURN {
                        next = Some(range.id);
                        break;
                    }
                    looks += 1 + range.sealed.len() - range.sealed.released();
                    self.count(range, held.entry(range.topic).or_default());
                    consume_budget().await;
                }
                drop(metadata);
                if next.is_some() {
                    sleep(pause).await;
                }
            }
            self.cluster.note_used_bytes(held.values().map(|count| count.held).sum());
            *self.held.lock() =
                held.into_iter().map(|(topic, count)| (topic, count.held)).filter(|&(_, bytes)| bytes > 0).collect();
        }
    }

    fn count(&self, range: &Range, count: &mut Count) {
        let me = self.cluster.me();
        count.held +=
            range.sealed.local().filter(|sealed| sealed.holders.contains(&me)).map(|sealed| sealed.bytes).sum::<u64>();
        if let Some(active) = range.active.as_ref().filter(|active| active.replicas.contains(&me)) {
            let bytes = self.store.size_of(active.segment);
            count.held += bytes;
            count.led += if active.primary == me { bytes } else { 0 };
        }
    }
}

#[derive(Default)]
struct Count {
    held: u64,
    led: u64,
}

fn ranges<'a>(metadata: &'a Metadata, topic: &'a Topic) -> impl Iterator<Item = &'a Arc<Range>> {
    topic.ranges.ids().filter_map(|id| metadata.range(id))
}
