//! The requests with which Kafka's tools operate the cluster itself, rather than its topics and groups.

pub(super) mod elections;
pub(super) mod features;
pub(super) mod log_dirs;
pub(super) mod quorum;
pub(super) mod reassignments;
pub(super) mod unregister;

use std::collections::BTreeSet;

use rangelog_cluster::{Metadata, Topic};

use super::{
    code::{Code, Refusal},
    wire::messages,
};

messages! { Decode:
    struct NamedPartitions { name: String, partitions: Vec<i32> }
}

messages! { Encode:
    struct TopicOutcomes { name: String, partitions: Vec<Outcome> }
    struct Outcome { index: i32, refusal: Refusal }
}

/// The topic and the number of a partition that exists.
fn find_partition<'a>(metadata: &'a Metadata, name: &str, index: i32) -> Result<(&'a Topic, u32), Refusal> {
    // The name is not quoted, since it may be long and each of the request's partitions gets the message.
    let topic = metadata.topic(name).ok_or_else(|| Code::UnknownTopicOrPartition.because("there is no such topic"))?;
    let number = u32::try_from(index).ok().filter(|&number| number < topic.partition_count());
    Ok((topic, number.ok_or_else(|| Code::UnknownTopicOrPartition.because("the topic has no such partition"))?))
}

/// Tells whether a request asks about a partition. A request with no list asks about all of them.
fn selection(topics: Option<&[NamedPartitions]>) -> impl Fn(&str, i32) -> bool {
    let named = topics.into_iter().flatten().flat_map(|it| it.partitions.iter().map(|&index| (&*it.name, index)));
    let named = BTreeSet::from_iter(named);
    move |name, index| topics.is_none() || named.contains(&(name, index))
}
