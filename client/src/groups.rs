//! Managing groups of every kind. The results serialize to the JSON that the `rangelog` command prints.

use std::{collections::BTreeMap, fmt};

use rangelog_protocol::{
    ErrorKind, Result,
    api::{self, reset_group_request::To},
};
use serde::Serialize;

use crate::{Client, client::Called, connection::attempt};

impl Client {
    /// Every group, by name.
    pub async fn list_groups(&self) -> Result<Vec<GroupSummary>> {
        let response = self.query(attempt!(groups.list_groups(api::ListGroupsRequest {}))).await?;
        let summary =
            |it: api::GroupSummary| GroupSummary { kind: kind(it.kind()), group: it.group, members: it.members };
        Ok(response.groups.into_iter().map(summary).collect())
    }

    /// A group's members, and its position and lag in every range of its topics.
    pub async fn describe_group(&self, group: &str) -> Result<GroupDescription> {
        let request = api::DescribeGroupRequest { group: group.to_owned() };
        let response = self.query(attempt!(groups.describe_group(request))).await?;
        let member = |api::GroupMember { member, host }| GroupMember { member, host };
        let range = |api::GroupRange { topic, range, committed, end, lag, lag_ms, holder }| {
            let (member, host) = holder.map(|holder| (holder.member, holder.host)).unzip();
            GroupRange { topic, range, committed, end, lag, lag_ms, member, host }
        };
        Ok(GroupDescription {
            group: request.group,
            kind: kind(response.kind()),
            members: response.members.into_iter().map(member).collect(),
            skipped: response.skipped,
            settings: response.settings.into_iter().collect(),
            ranges: response.ranges.into_iter().map(range).collect(),
        })
    }

    /// Changes some of a group's settings, and gives them all. An empty value stands for the default. The group need not
    /// exist.
    pub async fn alter_group(
        &self,
        group: &str,
        settings: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<BTreeMap<String, String>> {
        let settings = settings.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
        let request = api::AlterGroupRequest { group: group.to_owned(), settings };
        Ok(self.change(attempt!(groups.alter_group(request))).await.result?.settings.into_iter().collect())
    }

    /// Moves a group's positions in one topic. Fails with [`ErrorKind::Conflict`] while the group has members.
    pub async fn reset_group(&self, reset: GroupReset) -> Result<Vec<ResetRange>> {
        let response = self.change(attempt!(groups.reset_group(reset.0))).await.result?;
        let range = |api::ResetRange { range, before, after }| ResetRange { range, before, after };
        Ok(response.ranges.into_iter().map(range).collect())
    }

    /// Deletes a group and its positions. Fails with [`ErrorKind::Conflict`] while it has members, which for a queue
    /// are only the takes that are waiting.
    pub async fn delete_group(&self, group: &str) -> Result<()> {
        let request = api::DeleteGroupRequest { group: group.to_owned() };
        match self.change(attempt!(groups.delete_group(request))).await {
            Called { result: Err(error), in_doubt: true } if error.kind() == ErrorKind::UnknownGroup => Ok(()),
            called => called.result.map(drop),
        }
    }
}

/// How a group shares out records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum GroupKind {
    /// Its members are subscriptions.
    Native,
    /// Its members are Kafka's clients, in the classic protocol.
    Kafka,
    /// Workers take single records from it.
    Queue,
    /// A kind of a later release.
    Unknown,
    /// Its members are Kafka's clients, and some have `group.protocol=consumer`.
    Consumer,
    /// Its members are Kafka's share consumers.
    Share,
}

fn kind(kind: api::GroupKind) -> GroupKind {
    match kind {
        api::GroupKind::Native => GroupKind::Native,
        api::GroupKind::Kafka => GroupKind::Kafka,
        api::GroupKind::Queue => GroupKind::Queue,
        api::GroupKind::Consumer => GroupKind::Consumer,
        api::GroupKind::Share => GroupKind::Share,
        api::GroupKind::Unspecified => GroupKind::Unknown,
    }
}

impl GroupKind {
    pub(crate) fn to_api(self) -> api::GroupKind {
        match self {
            Self::Native => api::GroupKind::Native,
            Self::Kafka => api::GroupKind::Kafka,
            Self::Queue => api::GroupKind::Queue,
            Self::Consumer => api::GroupKind::Consumer,
            Self::Share => api::GroupKind::Share,
            Self::Unknown => api::GroupKind::Unspecified,
        }
    }
}

impl fmt::Display for GroupKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Kafka => "kafka",
            Self::Queue => "queue",
            Self::Consumer => "consumer",
            Self::Share => "share",
            Self::Unknown => "unknown",
        })
    }
}

/// A line in the list of groups.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GroupSummary {
    /// Its name.
    pub group: String,
    /// Its kind.
    pub kind: GroupKind,
    /// How many members it has.
    pub members: u32,
}

/// A group with its members and positions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GroupDescription {
    /// Its name.
    pub group: String,
    /// Its kind.
    pub kind: GroupKind,
    /// Those that hold no range too.
    pub members: Vec<GroupMember>,
    /// Every range of its topics, by topic and number.
    pub ranges: Vec<GroupRange>,
    /// For a queue or a share group, how many records were deleted before it had finished with them.
    pub skipped: u64,
    /// The settings that have been given a value.
    pub settings: BTreeMap<String, String>,
}

impl GroupDescription {
    /// The sum of its ranges' lags, if all are known.
    pub fn lag(&self) -> Option<u64> {
        self.ranges.iter().map(|range| range.lag).sum()
    }

    /// The age of the oldest record that it has yet to finish, if that is known in every range.
    pub fn lag_ms(&self) -> Option<u64> {
        self.ranges.iter().try_fold(0, |most, range| Some(range.lag_ms?.max(most)))
    }
}

/// A member of a group.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GroupMember {
    /// Unique in its group.
    pub member: String,
    /// Where it runs.
    pub host: String,
}

/// Where a group stands in one range.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GroupRange {
    /// The topic's name.
    pub topic: String,
    /// The range's number.
    pub range: u32,
    /// The group's position, if it has one: the next offset to deliver.
    pub committed: Option<u64>,
    /// Where the range ends, unless it is unavailable.
    pub end: Option<u64>,
    /// The records between the position, or else the range's start, and its end.
    pub lag: Option<u64>,
    /// The age of the oldest of those records, or 0 if there is none. It is missing if that record has no timestamp, or
    /// could not be read in time.
    pub lag_ms: Option<u64>,
    /// The member that holds it, if any does.
    pub member: Option<String>,
    /// Where that member runs.
    pub host: Option<String>,
}

/// Where a reset moves a group, in each range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ResetTo {
    /// To the oldest record.
    Beginning,
    /// Past the newest record.
    End,
    /// To the first record with this timestamp (milliseconds since the Unix epoch) or a later one.
    Time(i64),
    /// To this offset, which must lie within the range.
    Offset(u64),
}

/// A request to move a group's positions.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct GroupReset(api::ResetGroupRequest);

impl GroupReset {
    /// Moves `group` in every range of `topic`.
    pub fn new(group: impl Into<String>, topic: impl Into<String>, to: ResetTo) -> Self {
        let to = Some(match to {
            ResetTo::Beginning => To::Edge(api::Edge::Start.into()),
            ResetTo::End => To::Edge(api::Edge::End.into()),
            ResetTo::Time(timestamp) => To::Timestamp(timestamp),
            ResetTo::Offset(offset) => To::Offset(offset),
        });
        Self(api::ResetGroupRequest { group: group.into(), topic: topic.into(), to, ..Default::default() })
    }

    /// Only in this range.
    pub fn range(self, range: u32) -> Self {
        Self(api::ResetGroupRequest { range: Some(range), ..self.0 })
    }

    /// If the group does not exist, creates it as one of this kind.
    pub fn create(self, kind: GroupKind) -> Self {
        Self(api::ResetGroupRequest { create: kind.to_api().into(), ..self.0 })
    }

    /// Whether only to say what would be done.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self(api::ResetGroupRequest { dry_run, ..self.0 })
    }
}

/// What a reset did, or would do, to one range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ResetRange {
    /// The range's number.
    pub range: u32,
    /// The position before, if there was one.
    pub before: Option<u64>,
    /// The position after.
    pub after: u64,
}
