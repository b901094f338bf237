//! DescribeLogDirs and AlterReplicaLogDirs. A node has one directory, and each answers for its own.

use std::collections::BTreeMap;

use rangelog_access::Need;
use rangelog_broker::{Log, ReadPath};
use rangelog_cluster::{Metadata, Range, Topic};
use rangelog_peer::NodeId;
use rangelog_protocol::access::Permission;
use rangelog_runtime::disk::Disk;

use super::{NamedPartitions, find_partition, selection};
use crate::{
    Backend,
    kafka::{Call, code::Code, names::View, wire::messages},
};

messages! { Decode:
    struct DescribeRequest { topics: Option<Vec<NamedPartitions>> }

    struct AlterRequest { directories: Vec<Destination> }
    struct Destination { path: String, topics: Vec<NamedPartitions> }
}

messages! { Encode:
    struct DescribeResponse { throttle_ms: i32, error: Code [3..], directories: Vec<Directory> }
    struct Directory {
        error: Code,
        path: String,
        topics: Vec<HeldTopic>,
        total_bytes: i64 [4..],
        usable_bytes: i64 [4..],
        is_cordoned: bool [5..],
    }
    struct HeldTopic { name: String, partitions: Vec<HeldPartition> }
    struct HeldPartition { index: i32, bytes: i64, offset_lag: i64, is_future: bool }

    struct AlterResponse { throttle_ms: i32, topics: Vec<AlteredTopic> }
    struct AlteredTopic { name: String, partitions: Vec<Altered> }
    struct Altered { index: i32, error: Code }
}

fn path(disk: &dyn Disk) -> String {
    disk.path().map_or_else(|| "/".to_owned(), |path| path.display().to_string())
}

pub(in crate::kafka) async fn describe(call: &Call, request: DescribeRequest) -> DescribeResponse {
    let Backend { runtime, cluster, reads, .. } = &*call.backend;
    let metadata = View::fresh(call, Permission::Describe).await.metadata;
    let is_wanted = selection(request.topics.as_deref());
    // Whoever may not describe the cluster is told of its own topics only, where Kafka would refuse.
    let sees_all = call.who.may(Need::Cluster(Permission::Describe));
    let describe = |topic: &Topic| {
        let mut partitions = held_partitions(reads, cluster.me(), &metadata, topic);
        partitions.retain(|held| is_wanted(&topic.name, held.index));
        (!partitions.is_empty()).then(|| HeldTopic { name: topic.name.clone(), partitions })
    };
    let seen = metadata.topics().filter(|topic| sees_all || call.who.sees_topic(&topic.name));
    let topics = seen.filter_map(|topic| describe(topic)).collect();

    let disk = runtime.disk().clone();
    let path = path(disk.as_ref());
    let space = runtime.blocking(move || disk.space()).await;
    let (total_bytes, usable_bytes) = space.map_or((-1, -1), |space| (space.total as i64, space.free as i64));
    let is_cordoned = metadata.member(cluster.me()).is_some_and(|me| me.leaving || me.disk_full);
    let directory = Directory { error: Code::None, path, topics, total_bytes, usable_bytes, is_cordoned };
    DescribeResponse { directories: vec![directory], ..Default::default() }
}

fn held_partitions(reads: &ReadPath, me: NodeId, metadata: &Metadata, topic: &Topic) -> Vec<HeldPartition> {
    let mut partitions = BTreeMap::new();
    for range in topic.ranges.ids().filter_map(|range| metadata.range(range)) {
        // A range of an elastic topic is shared evenly among its partitions.
        let numbers = match topic.lineage.as_ref().and_then(|lineage| lineage.get(range.number)) {
            Some(kin) => topic.settings.elasticity.partitions.overlapping(kin.span).collect(),
            None => vec![range.number],
        };
        let Some((bytes, offset_lag)) = copies(reads, me, range).reduce(|sum, it| (sum.0 + it.0, sum.1 + it.1)) else {
            continue;
        };
        for &number in &numbers {
            let index = number as i32;
            let held = partitions.entry(index).or_insert(HeldPartition { index, ..Default::default() });
            held.bytes += bytes.div_ceil(numbers.len() as u64) as i64;
            held.offset_lag += offset_lag.div_ceil(numbers.len() as u64) as i64;
        }
    }
    partitions.into_values().collect()
}

/// The size of each of this node's copies of a range's segments, and the offset lag of a copy that is still being made.
fn copies<'a>(reads: &'a ReadPath, me: NodeId, range: &'a Range) -> impl Iterator<Item = (u64, u64)> + 'a {
    let sealed = range.sealed.iter().filter_map(move |sealed| {
        let unfinished = || (reads.stored_bytes(sealed.segment), sealed.end.0 - sealed.segment.base.0);
        if sealed.holders.contains(&me) {
            Some((sealed.bytes, 0))
        } else {
            sealed.replicas.contains(&me).then(unfinished)
        }
    });
    let active = range.active.iter().filter(move |active| active.replicas.contains(&me));
    sealed.chain(active.map(|active| (reads.stored_bytes(active.segment), 0)))
}

/// A plan that names the directory that a replica is in anyway, as a plan for a rollback does, has nothing left to do.
pub(in crate::kafka) async fn alter(call: &Call, request: AlterRequest) -> AlterResponse {
    let Backend { runtime, cluster, reads, .. } = &*call.backend;
    let metadata = call.fresh_metadata(Permission::Alter).await;
    let own_path = path(runtime.disk().as_ref());
    let check = |path: &str, name: &str, index| {
        let metadata = metadata.as_ref().map_err(|refusal| refusal.code)?;
        if path != own_path {
            return Err(Code::LogDirNotFound);
        }
        let (topic, number) = find_partition(metadata, name, index).map_err(|refusal| refusal.code)?;
        let range = Log::of_partition(topic, number).and_then(|log| log.newest_range(metadata));
        let is_here = range.is_some_and(|range| copies(reads, cluster.me(), range).next().is_some());
        if is_here { Ok(()) } else { Err(Code::ReplicaNotAvailable) }
    };
    let mut topics = Vec::new();
    for Destination { path, topics: named } in request.directories {
        for NamedPartitions { name, partitions } in named {
            let altered = |index| Altered { index, error: check(&path, &name, index).err().unwrap_or_default() };
            topics.push(AlteredTopic { partitions: partitions.into_iter().map(altered).collect(), name });
        }
    }
    AlterResponse { throttle_ms: 0, topics }
}
