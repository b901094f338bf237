//! A group's positions exactly as they are stored, for a backup or for a producer that keeps its place in them.

use rangelog_protocol::{ErrorKind, Result, api};

use crate::{Client, GroupKind, connection::attempt};

impl Client {
    /// All the positions that a group has in a topic.
    pub async fn group_positions(&self, group: &str, topic: &str) -> Result<Vec<GroupPosition>> {
        self.positions(group, topic, false).await
    }

    /// Where a producer that [sends positions](crate::Transaction::send_positions) is to go on. It waits for any open
    /// transaction that has sent some. A group that does not exist yet has none.
    pub async fn settled_positions(&self, group: &str, topic: &str) -> Result<Vec<GroupPosition>> {
        match self.positions(group, topic, true).await {
            Err(error) if error.kind() == ErrorKind::UnknownGroup => Ok(Vec::new()),
            positions => positions,
        }
    }

    async fn positions(&self, group: &str, topic: &str, settled: bool) -> Result<Vec<GroupPosition>> {
        let request = api::GetPositionsRequest { group: group.to_owned(), topic: topic.to_owned(), settled };
        let response = self.query(attempt!(groups.get_positions(request))).await?;
        response.positions.into_iter().map(GroupPosition::from_api).collect()
    }

    /// Stores positions for a group that has no members. If there is no such group, it is created as one of `kind`.
    pub async fn set_group_positions(
        &self,
        group: &str,
        kind: GroupKind,
        topic: &str,
        positions: impl IntoIterator<Item = GroupPosition>,
    ) -> Result<()> {
        let request = api::SetPositionsRequest {
            group: group.to_owned(),
            topic: topic.to_owned(),
            create: kind.to_api().into(),
            positions: positions.into_iter().map(GroupPosition::into_api).collect(),
        };
        self.change(attempt!(groups.set_positions(request))).await.result.map(drop)
    }
}

/// What a position is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// The range with this number.
    Range(u32),
    /// One of the partitions that Kafka's clients see in an elastic topic.
    Partition(u32),
}

/// Where a group stands in one range or partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupPosition {
    /// Which one.
    pub place: Place,
    /// The next offset to deliver. Only Kafka's clients commit negative ones.
    pub offset: i64,
    /// What a Kafka client committed with the offset.
    pub metadata: Option<String>,
    /// The leader epoch that a Kafka client committed with the offset.
    pub leader_epoch: Option<i32>,
}

impl GroupPosition {
    /// A position that is only an offset.
    pub fn new(place: Place, offset: i64) -> Self {
        Self { place, offset, metadata: None, leader_epoch: None }
    }

    fn from_api(api::GroupPosition { place, offset, metadata, leader_epoch }: api::GroupPosition) -> Result<Self> {
        let newer = || ErrorKind::Internal.error("the group has a position of a newer kind; use a newer client");
        let place = match place.ok_or_else(newer)? {
            api::group_position::Place::Range(number) => Place::Range(number),
            api::group_position::Place::Partition(number) => Place::Partition(number),
        };
        Ok(Self { place, offset, metadata, leader_epoch })
    }

    fn into_api(self) -> api::GroupPosition {
        let Self { place, offset, metadata, leader_epoch } = self;
        let place = Some(match place {
            Place::Range(number) => api::group_position::Place::Range(number),
            Place::Partition(number) => api::group_position::Place::Partition(number),
        });
        api::GroupPosition { place, offset, metadata, leader_epoch }
    }
}
