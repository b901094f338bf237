//! ElectLeaders. A preferred election rolls the segment onto the first node of the partition's assignment.
//!
//! Promise: no election loses a record. An unclean one is refused, and says how an operator can accept the loss.

use std::collections::BTreeSet;

use rangelog_access::Need;
use rangelog_broker::Log;
use rangelog_cluster::{Metadata, Preference, Range, Topic};
use rangelog_protocol::access::Permission;

use super::{NamedPartitions, Outcome, TopicOutcomes, find_partition};
use crate::kafka::{
    Call,
    code::{Code, Refusal},
    metadata::is_served,
    wire::messages,
};

const PREFERRED: i8 = 0;
const UNCLEAN: i8 = 1;

messages! { Decode:
    struct ElectLeadersRequest { kind: i8 [1..] = PREFERRED, topics: Option<Vec<NamedPartitions>>, _timeout_ms: i32 }
}

messages! { Encode:
    struct ElectLeadersResponse { throttle_ms: i32, error: Code [1..], topics: Vec<TopicOutcomes> }
}

pub(in crate::kafka) async fn elect(call: &Call, request: ElectLeadersRequest) -> ElectLeadersResponse {
    match elect_all(call, &request).await {
        Ok(topics) => ElectLeadersResponse { topics, ..Default::default() },
        // Version 0 has no code for the whole request.
        Err(Refusal { code, .. }) => {
            let refuse = |topic: NamedPartitions| TopicOutcomes {
                name: topic.name,
                partitions: topic.partitions.into_iter().map(|index| Outcome { index, refusal: code.into() }).collect(),
            };
            let topics = request.topics.into_iter().flatten().map(refuse).collect();
            ElectLeadersResponse { throttle_ms: 0, error: code, topics }
        }
    }
}

async fn elect_all(call: &Call, request: &ElectLeadersRequest) -> Result<Vec<TopicOutcomes>, Refusal> {
    let before = call.fresh_metadata(Permission::Alter).await?;
    if !matches!(request.kind, PREFERRED | UNCLEAN) {
        return Err(Code::InvalidRequest.into());
    }
    let asked = request.topics.clone().unwrap_or_else(|| every_partition(&before));
    let partitions = asked.iter().flat_map(|topic| topic.partitions.iter().map(|&index| (&*topic.name, index)));
    let due = partitions.filter_map(|(name, index)| candidate(&before, request.kind, name, index).ok());
    let due = Vec::from_iter(BTreeSet::from_iter(due.map(|range| range.id)));
    let what = format!("elect the preferred primaries of {} ranges", due.len());
    let electing = call.who.change(Need::Cluster(Permission::Alter), what, call.backend.cluster.elect_preferred(&due));
    let after = electing.await.map_err(Refusal::on_cluster)?;

    let outcomes = |NamedPartitions { name, partitions }| {
        let outcome = |index| {
            let elected = candidate(&before, request.kind, &name, index).and_then(|range| result(&after, range));
            Outcome { index, refusal: elected.err().unwrap_or_default() }
        };
        // A request for every partition is not told of those that needed no election.
        let is_told = |outcome: &Outcome| request.topics.is_some() || outcome.refusal.code != Code::ElectionNotNeeded;
        TopicOutcomes { partitions: partitions.into_iter().map(outcome).filter(is_told).collect(), name }
    };
    Ok(asked.into_iter().map(outcomes).collect())
}

fn every_partition(metadata: &Metadata) -> Vec<NamedPartitions> {
    let all = |topic: &Topic| (0..topic.partition_count() as i32).collect();
    metadata.topics().map(|topic| NamedPartitions { name: topic.name.clone(), partitions: all(topic) }).collect()
}

/// The partition's range, if it is to get another primary.
fn candidate<'a>(metadata: &'a Metadata, kind: i8, name: &str, index: i32) -> Result<&'a Range, Refusal> {
    let (topic, number) = find_partition(metadata, name, index)?;
    let range = Log::of_partition(topic, number).and_then(|log| log.newest_range(metadata));
    let range = range.ok_or(Code::UnknownTopicOrPartition)?;
    match (kind, is_served(metadata, range), metadata.preference(range)) {
        (UNCLEAN, true, _) | (PREFERRED, true, Preference::Met) => Err(Code::ElectionNotNeeded.into()),
        (UNCLEAN, false, _) => Err(Code::EligibleLeadersNotAvailable.because(
            "too few of its replicas are left to elect one without a loss; bring them back, or see what \
             `rangelog cluster recover` would give up",
        )),
        (_, true, Preference::Unmet) => Ok(range),
        _ => Err(Code::PreferredLeaderNotAvailable.into()),
    }
}

fn result(after: &Metadata, range: &Range) -> Result<(), Refusal> {
    match after.preference(after.range(range.id).ok_or(Code::UnknownTopicOrPartition)?) {
        Preference::Met => Ok(()),
        Preference::Unmet => Err(Code::RequestTimedOut.because("its present primary has not handed over yet")),
        Preference::Unavailable => Err(Code::PreferredLeaderNotAvailable.into()),
    }
}
