//! The source's groups, and their positions. Each broker lists the groups that it coordinates, and is asked about
//! those.

use std::sync::Arc;

use bytes::Bytes;
use rangelog_protocol::{Offset, Result};
use rangelog_wire::{Layout, Reader, Uuid, messages};

use super::{Source, Survey, check, connection::requests};
use crate::conflict;

/// The group has been deleted since it was listed.
const GROUP_NOT_FOUND: i16 = 69;

messages! { Encode:
    struct ListRequest { states: Vec<String> [4..], kinds: Vec<String> [5..] }
    struct PositionsRequest { group: String, topics: Option<Vec<String>>, is_stable: bool [7..] }
    struct SharePositionsRequest { groups: Vec<WantedGroup> }
    struct WantedGroup { group: String, topics: Option<Vec<String>> }
    struct ClassicRequest { groups: Vec<String> }
    struct ConsumersRequest { groups: Vec<String>, with_operations: bool }
}

messages! { Decode:
    struct ListResponse { _throttle_ms: i32, error: i16, groups: Vec<Listed> }
    struct Listed { name: String, _protocol: String, state: String [4..], kind: String [5..] }
    struct PositionsResponse { _throttle_ms: i32, topics: Vec<CommittedTopic>, error: i16 }
    struct CommittedTopic { name: String, partitions: Vec<Committed> }
    struct Committed { index: i32, offset: i64, _leader_epoch: i32, metadata: String, error: i16 }
    struct SharePositionsResponse { _throttle_ms: i32, groups: Vec<SharedGroup> }
    struct SharedGroup { _group: String, topics: Vec<SharedTopic>, error: i16, _why: String }
    struct SharedTopic { name: String, _id: Uuid, partitions: Vec<Shared> }
    struct Shared { index: i32, start: i64, _leader_epoch: i32, error: i16, _why: String }

    struct ClassicResponse { groups: Vec<Classic> }
    struct Classic {
        error: i16,
        _name: String,
        _state: String,
        protocol: String,
        _assignor: String,
        members: Vec<Member>,
    }
    struct Member { _id: String, _client: String, _host: String, _subscription: Bytes, assignment: Bytes }
    struct Assignment { _version: i16, topics: Vec<Assigned> }
    struct Assigned { name: String, partitions: Vec<i32> }

    struct ConsumersResponse { _throttle_ms: i32, groups: Vec<Consumers> }
    struct Consumers {
        error: i16,
        _why: String,
        _name: String,
        _state: String,
        _epoch: i32,
        _assignment_epoch: i32,
        _assignor: String,
        members: Vec<Consumer>,
        _operations: i32,
    }
    struct Consumer {
        _id: String,
        _instance: String,
        _rack: String,
        _epoch: i32,
        _client: String,
        _host: String,
        _topics: Vec<String>,
        _pattern: String,
        _assignment: Held,
        target: Held,
    }
    struct Held { topics: Vec<HeldTopic> }
    struct HeldTopic { _id: Uuid, name: String, partitions: Vec<i32> }
}

requests! {
    16 ListGroups [1..=5] flexible 3: ListRequest => ListResponse;
    9 OffsetFetch [5..=7] flexible 6: PositionsRequest => PositionsResponse;
    90 DescribeShareGroupOffsets [0..=0] flexible 0: SharePositionsRequest => SharePositionsResponse;
    15 DescribeGroups [0..=0] flexible 5: ClassicRequest => ClassicResponse;
    69 ConsumerGroupDescribe [0..=0] flexible 0: ConsumersRequest => ConsumersResponse;
}

#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub name: String,
    coordinator: Arc<str>,
    /// Kafka's word for it in lower case, such as `classic`. It is empty before Kafka 3.8.
    pub kind: String,
    /// Kafka says so from 2.6 on.
    pub has_members: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position {
    pub topic: String,
    pub partition: u32,
    pub offset: Offset,
    pub metadata: String,
}

impl Group {
    pub fn is_share(&self) -> bool {
        self.kind == "share"
    }

    pub fn has_settings(&self) -> bool {
        self.is_share() || self.kind == "consumer"
    }
}

impl Source {
    pub async fn groups(&mut self, broker: &Arc<str>) -> Result<Vec<Group>> {
        let response = self.ask(broker, &ListRequest::default()).await?;
        check(response.error)?;
        let group = |Listed { name, state, kind, .. }| Group {
            name,
            coordinator: broker.clone(),
            kind: kind.to_lowercase(),
            has_members: !["", "empty", "dead"].contains(&&*state.to_lowercase()),
        };
        Ok(response.groups.into_iter().map(group).collect())
    }

    /// All the positions of each group. If they must be `stable`, one that a transaction may yet move is an error.
    pub async fn positions(
        &mut self,
        broker: &Arc<str>,
        groups: &[Group],
        stable: bool,
    ) -> Result<Vec<Result<Vec<Position>>>> {
        let of_consumers = groups.iter().filter(|group| !group.is_share());
        let of_consumers =
            of_consumers.map(|it| PositionsRequest { group: it.name.clone(), topics: None, is_stable: stable });
        let of_sharers = groups.iter().filter(|group| group.is_share());
        let of_sharers = of_sharers
            .map(|it| SharePositionsRequest { groups: vec![WantedGroup { group: it.name.clone(), topics: None }] });
        let (of_consumers, of_sharers) = (Vec::from_iter(of_consumers), Vec::from_iter(of_sharers));
        let mut committed = self.ask_all(broker, &of_consumers).await?.into_iter().map(committed);
        let mut shared = self.ask_all(broker, &of_sharers).await?.into_iter().map(shared);
        Ok(groups.iter().filter_map(|group| if group.is_share() { shared.next() } else { committed.next() }).collect())
    }

    /// The positions of a group whose coordinator is not known. The other brokers refuse the question.
    pub async fn find_positions(&mut self, survey: &Survey, group: &str) -> Result<Vec<Position>> {
        let request = PositionsRequest { group: group.to_owned(), topics: None, is_stable: true };
        let mut outcome = Err(conflict("the source has no brokers"));
        for broker in survey.brokers.values() {
            outcome = self.ask(broker, &request).await.and_then(committed);
            if outcome.is_ok() {
                break;
            }
        }
        outcome.map_err(|error| error.context(format_args!("group {group:?}")))
    }

    /// The partitions that the members of a group of consumers have been given, by topic.
    pub async fn assigned(&mut self, group: &Group) -> Result<Vec<(String, Vec<i32>)>> {
        let groups = vec![group.name.clone()];
        let mut assigned = Vec::new();
        if group.kind == "consumer" {
            let request = ConsumersRequest { groups, with_operations: false };
            for Consumers { error, members, .. } in self.ask(&group.coordinator, &request).await?.groups {
                check_group(error)?;
                assigned.extend(
                    members.into_iter().flat_map(|member| member.target.topics).map(|it| (it.name, it.partitions)),
                );
            }
        } else if ["", "classic"].contains(&&*group.kind) {
            for Classic { error, protocol, members, .. } in
                self.ask(&group.coordinator, &ClassicRequest { groups }).await?.groups
            {
                check_group(error)?;
                // A member that is waiting for its first assignment has an empty one.
                let read = |member: Member| {
                    Reader::of_response(member.assignment, Layout { version: 0, flexible: false })
                        .read::<Assignment>()
                        .ok()
                };
                let assignments = members.into_iter().filter(|_| protocol == "consumer").filter_map(read);
                assigned.extend(assignments.flat_map(|it| it.topics).map(|it| (it.name, it.partitions)));
            }
        }
        Ok(assigned)
    }
}

fn committed(response: PositionsResponse) -> Result<Vec<Position>> {
    check_group(response.error)?;
    let mut positions = Vec::new();
    for CommittedTopic { name, partitions } in response.topics {
        for Committed { index, offset, metadata, error, .. } in partitions {
            check(error)?;
            positions.extend(position(&name, index, offset, metadata));
        }
    }
    Ok(positions)
}

fn shared(mut response: SharePositionsResponse) -> Result<Vec<Position>> {
    let group = response.groups.pop().ok_or_else(|| conflict("the source does not give its positions"))?;
    check_group(group.error)?;
    let mut positions = Vec::new();
    for SharedTopic { name, partitions, .. } in group.topics {
        for Shared { index, start, error, .. } in partitions {
            check(error)?;
            positions.extend(position(&name, index, start, String::new()));
        }
    }
    Ok(positions)
}

fn check_group(code: i16) -> Result<()> {
    if code == GROUP_NOT_FOUND { Ok(()) } else { check(code) }
}

/// A negative offset stands for no position.
fn position(topic: &str, index: i32, offset: i64, metadata: String) -> Option<Position> {
    Some(Position {
        topic: topic.to_owned(),
        partition: index.try_into().ok()?,
        offset: Offset(offset.try_into().ok()?),
        metadata,
    })
}
