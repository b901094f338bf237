//! The requests of the members of consumer groups and share groups, each of which reads one topic.

use bytes::Buf;
use rangelog_protocol::{
    Offset,
    batch::{Record, Records},
};

use super::{
    Code, Request,
    connection::batches_in,
    request::{Answer, Body},
};

const CONSUMER_GROUP_HEARTBEAT: i16 = 68;
const SHARE_GROUP_HEARTBEAT: i16 = 76;
const SHARE_FETCH: i16 = 78;
/// Longer than any storm, so that only a session's end removes a member.
const REBALANCE_TIMEOUT_MS: i32 = 600_000;

/// Who sends a request.
pub(crate) struct Sender {
    pub group: &'static str,
    pub member: String,
    pub topic: &'static str,
}

/// A member's epoch and partitions.
#[derive(Clone, Default)]
pub(crate) struct Assigned {
    pub epoch: i32,
    pub topic: u128,
    pub partitions: Vec<i32>,
}

/// A record that a share consumer holds.
#[derive(Clone)]
pub(crate) struct Acquired {
    pub partition: i32,
    pub offset: i64,
    pub record: Record,
}

/// The answer to a share fetch.
#[derive(Clone, Default)]
pub(crate) struct Shared {
    pub records: Vec<Acquired>,
    /// The partitions whose acknowledgements are not known to have been made.
    pub unconfirmed: Vec<i32>,
}

impl Sender {
    /// It says what it `owns` only if that is given.
    pub fn consumer_heartbeat(&self, epoch: i32, owns: Option<(u128, &[i32])>) -> Request<Assigned> {
        let body = self.named().i32(epoch).null().null().i32(REBALANCE_TIMEOUT_MS);
        let body = body.count(1).bytes(self.topic).null().null();
        let body = match owns {
            None => body.null(),
            Some((_, [])) => body.count(0),
            Some((topic, owned)) => {
                owned.iter().fold(body.count(1).uuid(topic).count(owned.len()), |it, &n| it.i32(n)).end()
            }
        };
        body.request(CONSUMER_GROUP_HEARTBEAT, 1, assigned)
    }

    pub fn share_heartbeat(&self, epoch: i32) -> Request<Assigned> {
        self.named().i32(epoch).null().count(1).bytes(self.topic).request(SHARE_GROUP_HEARTBEAT, 1, assigned)
    }

    /// `acks` are each a record and Kafka's type of acknowledgement, in the order of their offsets.
    pub fn share_fetch(
        &self,
        session_epoch: i32,
        of: &Assigned,
        most: i32,
        acks: &[(&Acquired, u8)],
    ) -> Request<Shared> {
        let mut body = self.named().i32(session_epoch).i32(300).i32(1).i32(1 << 20).i32(most).i32(most);
        body = body.count(1).uuid(of.topic).count(of.partitions.len());
        for &partition in &of.partitions {
            let acks = Vec::from_iter(acks.iter().filter(|(it, _)| it.partition == partition));
            body = body.i32(partition).count(acks.len());
            body = acks
                .iter()
                .fold(body, |body, (it, kind)| body.i64(it.offset).i64(it.offset).bytes([*kind]).end())
                .end();
        }
        body.end().count(0).request(SHARE_FETCH, 1, shared)
    }

    fn named(&self) -> Body {
        Body::new().bytes(self.group).bytes(&self.member)
    }
}

fn assigned(mut answer: Answer) -> Result<Assigned, Code> {
    answer.skip_throttle_time().check()?;
    let (_message, _member) = (answer.bytes(), answer.bytes());
    let mut assigned = Assigned { epoch: answer.0.get_i32(), ..Assigned::default() };
    if answer.skip(4).0.get_i8() > 0 && answer.count() > 0 {
        assigned.topic = answer.0.get_u128();
        assigned.partitions = (0..answer.count()).map(|_| answer.0.get_i32()).collect();
    }
    Ok(assigned)
}

fn shared(mut answer: Answer) -> Result<Shared, Code> {
    answer.skip_throttle_time().check()?;
    answer.bytes();
    let mut shared = Shared::default();
    let partitions = if answer.skip(4).count() > 0 { answer.skip(16).count() } else { 0 };
    for _ in 0..partitions {
        let partition = answer.0.get_i32();
        answer.skip(2).bytes();
        shared.unconfirmed.extend(answer.check().err().map(|_| partition));
        answer.bytes();
        answer.skip(8).end();
        let mut records = Records::new(batches_in(answer.bytes()), Offset(0)).map(|it| it.expect("batches are whole"));
        for _ in 0..answer.count() {
            for offset in answer.0.get_i64()..=answer.0.get_i64() {
                let (at, record) = records.next().expect("each acquired offset has a record");
                assert_eq!(at.0, offset as u64, "only acquired records are sent");
                shared.records.push(Acquired { partition, offset, record });
            }
            answer.skip(2).end();
        }
        answer.end();
    }
    Ok(shared)
}
