//! One request of a share session: its acknowledgements and its fetch go to the group's coordinator in one call.

use std::{collections::BTreeMap, pin::pin, sync::Arc, time::Duration};

use rangelog_access::Need;
use rangelog_cluster::Topic;
use rangelog_delivery::check_group_name;
use rangelog_peer::messages::{LeasedPartition, PartitionAcks, ShareFetchReply, ShareFetchRequest, TopicPartitions};
use rangelog_protocol::{ErrorKind, TopicId, access::Permission, batch::Batch};
use tokio::time::{Instant, sleep_until};

use super::{
    acks::{AckBatch, acks_of},
    batches::{Acquired, acquired, batches},
    sessions::{CLOSING_EPOCH, Key, Named, Step},
};
use crate::kafka::{
    Call,
    code::{Code, Refusal, invalid},
    groups::{check_level, check_member_id},
    names::{Name, Partition, View},
    quotas,
};

const MAX_WAIT: Duration = Duration::from_secs(60);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// What the two requests have in common.
pub(super) struct Exchange {
    pub group: String,
    pub member: String,
    pub epoch: i32,
    pub may_renew: bool,
    pub acks: BTreeMap<Named, Vec<AckBatch>>,
    pub added: Vec<Named>,
    pub forgotten: Vec<Named>,
    /// `None` if no records are wanted.
    pub limits: Option<Limits>,
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub records: u32,
    pub bytes: usize,
    pub wait: Duration,
}

/// What is to be said of one partition. A refusal has only a code, since a few bytes can name a partition.
#[derive(Default)]
pub(super) struct Row {
    pub error: Code,
    pub ack_error: Code,
    pub batches: Vec<Batch>,
    pub acquired: Vec<Acquired>,
}

pub(super) type Rows = BTreeMap<Named, Row>;

impl Exchange {
    /// There is a row for each partition that the request names, or that has records or an error.
    pub async fn run(self, call: &Call) -> Result<Rows, Refusal> {
        let Self { group, member, epoch, may_renew, acks, added, forgotten, limits } = self;
        check_level(call)?;
        call.group(Permission::Read, &group)
            .await
            .map_err(|it| Code::GroupAuthorizationFailed.because(it.message()))?;
        check_group_name(&group).map_err(|error| invalid(error.message()))?;
        check_member_id(&member)?;
        let key = Key { user: call.who.name().map(str::to_owned), group: group.clone(), member: member.clone() };
        let step = Step { epoch, added: &added, forgotten: &forgotten, fresh_id: call.backend.runtime.random() };
        let (take, in_session) = call.shares.step(key, step)?;

        let mut asked = Asked { view: View::new(call, Permission::Read), rows: Rows::new(), topics: BTreeMap::new() };
        asked.rows.extend(added.into_iter().map(|named| (named, Row::default())));
        let closes_session = epoch == CLOSING_EPOCH;
        let mut request = ShareFetchRequest { group, member, take: Some(take), closes_session, ..Default::default() };
        for (named, batches) in acks {
            request.acks.extend(asked.acks(named, &batches, may_renew).await);
        }
        let Some(limits) = limits.filter(|_| !closes_session) else { return asked.send(call, request).await };

        let deadline = Instant::now() + limits.wait.min(MAX_WAIT);
        // Acknowledgements do not wait for a quota, or their leases might run out meanwhile.
        let allowance = match request.acks.is_empty() {
            true => quotas::fetch_allowance(call, deadline).await,
            false => call.read_turn.allowance(&call.who).ok(),
        };
        let Some(allowance) = allowance else { return asked.send(call, request).await };
        request.partitions = asked.wanted(in_session).await;
        request.max_records = limits.records;
        request.max_bytes = limits.bytes.min(allowance).try_into().unwrap_or(u32::MAX);
        request.wait_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u32;
        let has_acks = !request.acks.is_empty();
        let rows = asked.send(call, request).await?;
        // A client asks again at once, whatever has gone wrong.
        if !has_acks && rows.values().all(|row| row.batches.is_empty()) {
            sleep_until(deadline.min(Instant::now() + PAUSE_AFTER_ERROR)).await;
        }
        Ok(rows)
    }
}

/// The partitions of one request, while the coordinator is being asked.
struct Asked {
    view: View,
    rows: Rows,
    /// Those that the client may read.
    topics: BTreeMap<TopicId, Arc<Topic>>,
}

impl Asked {
    async fn acks(&mut self, named: Named, batches: &[AckBatch], may_renew: bool) -> Option<PartitionAcks> {
        let checked = async {
            let acks = acks_of(batches, may_renew)?;
            let mut topic = self.view.topic(Name::Id(named.0)).await;
            let Partition { topic, number } = self.view.partition(&mut topic, named.1).await?;
            let acks = PartitionAcks { topic: topic.id.0, partition: number, acks };
            self.topics.insert(topic.id, topic);
            Ok::<_, Refusal>(acks)
        };
        let checked = checked.await;
        self.rows.entry(named).or_default().ack_error = checked.as_ref().err().map(|it| it.code).unwrap_or_default();
        checked.ok()
    }

    async fn wanted(&mut self, partitions: Vec<Named>) -> Vec<TopicPartitions> {
        let mut wanted = Vec::new();
        for of_topic in partitions.chunk_by(|one, next| one.0 == next.0) {
            let mut topic = self.view.topic(Name::Id(of_topic[0].0)).await;
            let mut partitions = Vec::new();
            for &named in of_topic {
                match self.view.partition(&mut topic, named.1).await {
                    Ok(partition) => partitions.push(partition.number),
                    Err(refusal) => self.rows.entry(named).or_default().error = refusal.code,
                }
            }
            if let Ok(topic) = topic {
                wanted.push(TopicPartitions { topic: topic.id.0, partitions });
                self.topics.insert(topic.id, topic);
            }
        }
        wanted
    }

    async fn send(mut self, call: &Call, request: ShareFetchRequest) -> Result<Rows, Refusal> {
        if request.acks.is_empty() && request.partitions.is_empty() && !request.closes_session {
            return Ok(self.rows);
        }
        let acked = Vec::from_iter(request.acks.iter().map(|it| (it.topic, it.partition)));
        let (group, wanted) = (request.group.clone(), request.partitions.clone());
        let needs = self.topics.values().map(|topic| Need::Topic(Permission::Read, &topic.name));
        let needs = Vec::from_iter(needs.chain([Need::Group(Permission::Read, &group)]));
        match call.who.while_allowed(&needs, pin!(call.backend.delivery.share_fetch(request))).await {
            Ok(reply) => self.take(reply, &acked)?,
            Err(error) => {
                let (error, ack_error) = match error.kind() {
                    ErrorKind::UnknownGroup => (Code::UnknownTopicOrPartition, Code::InvalidRecordState),
                    // Of a fetch, clients retry only the first code.
                    kind if kind.is_transient() => (Code::NotLeaderOrFollower, Refusal::from(error).code),
                    ErrorKind::PermissionDenied => (Code::TopicAuthorizationFailed, Code::TopicAuthorizationFailed),
                    ErrorKind::DiskFull => (Code::KafkaStorageError, Code::KafkaStorageError),
                    _ => return Err(Code::UnknownServerError.because(error.message())),
                };
                acked.into_iter().for_each(|(topic, partition)| self.row(topic, partition).ack_error = ack_error);
                self.refuse(wanted, error);
            }
        }
        Ok(self.rows)
    }

    fn take(&mut self, reply: ShareFetchReply, acked: &[(u64, u32)]) -> Result<(), Refusal> {
        for &(topic, partition) in reply.refused.iter().filter_map(|&index| acked.get(index as usize)) {
            self.row(topic, partition).ack_error = Code::InvalidRecordState;
        }
        self.refuse(reply.faulty, Code::KafkaStorageError);
        self.refuse(reply.unread, Code::UnknownTopicOrPartition);
        for LeasedPartition { topic, partition, runs } in reply.partitions {
            let stamps_records = self.topics.get(&TopicId(topic)).is_some_and(|topic| topic.settings.stamps_records);
            let row = self.row(topic, partition);
            row.acquired = acquired(&runs);
            row.batches = batches(runs, stamps_records)?;
        }
        Ok(())
    }

    fn refuse(&mut self, topics: Vec<TopicPartitions>, error: Code) {
        for TopicPartitions { topic, partitions } in topics {
            partitions.into_iter().for_each(|partition| self.row(topic, partition).error = error);
        }
    }

    fn row(&mut self, topic: u64, partition: u32) -> &mut Row {
        self.rows.entry((self.view.id_of(TopicId(topic)), partition.cast_signed())).or_default()
    }
}
