//! A fetch with `read_committed`. The client itself leaves out what was aborted, and does so here as Java's does.

use std::collections::BTreeSet;

use bytes::Buf;
use rangelog_protocol::{
    Offset,
    batch::{Batch, Decision, Record, Records},
};

use super::{
    connection::{FETCH, batches_in},
    request::{Answer, Body, Code, Request},
};

const MAX_WAIT_MS: i32 = 300;

/// What a fetch brought of one partition.
#[derive(Clone, Debug)]
pub struct Committed {
    /// The high watermark.
    pub end: u64,
    /// The stable offset.
    pub stable: u64,
    /// Each aborted transaction's producer and first offset.
    aborted: Vec<(i64, u64)>,
    batches: Vec<Batch>,
}

/// The answer for each partition, by its number.
pub type CommittedPartitions = Vec<(u32, Result<Committed, Code>)>;

/// Fetches up to `max_bytes` of each of these partitions, from these offsets.
pub fn fetch_committed(topic: &str, positions: &[(u32, u64)], max_bytes: i32) -> Request<CommittedPartitions> {
    // It is no replica, waits for one byte, reads what is committed, and has no session.
    let body = Body::new().i32(-1).i32(MAX_WAIT_MS).i32(1).i32(1 << 20).flag(true).i32(0).i32(-1);
    let wanted = |body: Body, &(partition, offset): &(u32, u64)| {
        body.i32(partition as i32).i32(-1).i64(offset as i64).i32(-1).i64(-1).i32(max_bytes).end()
    };
    let body = positions.iter().fold(body.count(1).bytes(topic).count(positions.len()), wanted).end();
    body.count(0).bytes("").request(FETCH, 12, |mut answer| {
        answer.skip_throttle_time().check()?;
        let mut partitions = Vec::new();
        for _ in 0..answer.skip(4).count() {
            let _topic = answer.bytes();
            partitions.extend((0..answer.count()).map(|_| take_partition(&mut answer)));
            answer.end();
        }
        Ok(partitions)
    })
}

fn take_partition(answer: &mut Answer) -> (u32, Result<Committed, Code>) {
    let index = answer.0.get_u32();
    let outcome = answer.check();
    let [end, stable, _start] = [(); 3].map(|()| answer.0.get_u64());
    let mut aborted = Vec::new();
    for _ in 0..answer.count() {
        aborted.push((answer.0.get_i64(), answer.0.get_u64()));
        answer.end();
    }
    let batches = batches_in(answer.skip(4).bytes());
    answer.end();
    (index, outcome.map(|()| Committed { end, stable, aborted, batches }))
}

impl Committed {
    /// The records that an application at `position` is handed. It moves that past all that was fetched.
    pub fn consume(mut self, position: &mut u64) -> Vec<Record> {
        let from = Offset(*position);
        *position = self.batches.last().map_or(*position, |last| last.end_offset().0);
        let mut skipped = BTreeSet::new();
        self.batches.retain(|batch| {
            let begun = self.aborted.extract_if(.., |(_, first)| *first < batch.end_offset().0);
            skipped.extend(begun.map(|(producer, _)| producer));
            let Some(sequence) = batch.sequence().filter(|_| batch.is_transactional()) else { return true };
            if batch.decision() == Some(Decision::Abort) {
                skipped.remove(&sequence.producer);
            }
            !batch.is_marker() && !skipped.contains(&sequence.producer)
        });
        Records::new(self.batches, from).map(|record| record.expect("a node sends valid batches").1).collect()
    }
}
