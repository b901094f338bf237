//! Counts what this frontend is offered for each elastic topic, and by which keys, until the controller asks.

use std::{collections::BTreeMap, future::ready, sync::Arc};

use parking_lot::Mutex;
use rangelog_cluster::Topic;
use rangelog_peer::{
    Peers,
    messages::{TopicTraffic, TrafficReply, TrafficRequest},
};
use rangelog_protocol::{TopicId, batch::Batch};
use tokio::time::Instant;

pub(super) struct Traffic(Mutex<(Instant, BTreeMap<TopicId, TopicTraffic>)>);

impl Traffic {
    pub fn serve(peers: &Peers) -> Arc<Self> {
        let traffic = Arc::new(Self(Mutex::new((Instant::now(), BTreeMap::new()))));
        let asked = traffic.clone();
        peers.handle(move |_, TrafficRequest {}| {
            let (since, topics) = std::mem::replace(&mut *asked.0.lock(), (Instant::now(), BTreeMap::new()));
            let elapsed_ms = since.elapsed().as_millis() as u64;
            ready(Ok(TrafficReply { elapsed_ms, topics: topics.into_values().collect() }))
        });
        traffic
    }

    /// `hashes` are those of the batch's keys, with `keyless` for each record that has none.
    pub fn count(&self, topic: &Topic, batch: &Batch, hashes: &[u32], keyless: u32) {
        let partitions = topic.settings.elasticity.partitions;
        let each = batch.bytes().len().div_ceil(hashes.len());
        self.update(topic, |traffic| {
            for hash in hashes {
                let bytes = if *hash == keyless { &mut traffic.keyless } else { &mut traffic.keyed };
                bytes[partitions.of_hash(*hash) as usize] += each as u64;
            }
        });
    }

    /// A partition's batch counts as keyed load, because its records cannot move to another partition.
    pub fn count_partition(&self, topic: &Topic, partition: u32, batch: &Batch) {
        self.update(topic, |traffic| traffic.keyed[partition as usize] += batch.bytes().len() as u64);
    }

    fn update(&self, topic: &Topic, add: impl FnOnce(&mut TopicTraffic)) {
        if topic.follows_load() {
            let none = || vec![0; topic.settings.elasticity.partitions.count() as usize];
            let first = || TopicTraffic { topic: topic.id.0, keyed: none(), keyless: none() };
            add(self.0.lock().1.entry(topic.id).or_insert_with(first));
        }
    }
}
