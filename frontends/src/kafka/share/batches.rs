//! Puts leased records into batches. A member is sent only what it holds, so a stored batch is seldom what it needs.

use prost::Message;
use rangelog_peer::messages::LeasedRun;
use rangelog_protocol::{
    ErrorKind, Offset, Result, api,
    batch::{Batch, BatchBuilder, Compression, Header, Record},
};

use crate::kafka::wire::messages;

messages! { Encode:
    struct Acquired { first: i64, last: i64, deliveries: i16 }
}

/// The runs, with those joined that follow one another on the same attempt.
pub(super) fn acquired(runs: &[LeasedRun]) -> Vec<Acquired> {
    let end = |run: &LeasedRun| run.first + run.records.len() as u64;
    let joined =
        runs.chunk_by(|one, next| end(one) == next.first && one.attempt == next.attempt).map(|runs| Acquired {
            first: runs[0].first.cast_signed(),
            last: end(&runs[runs.len() - 1]).cast_signed() - 1,
            deliveries: runs[0].attempt.try_into().unwrap_or(i16::MAX),
        });
    joined.collect()
}

/// Where the topic `stamps_records`, a batch says so, and can have only one timestamp.
pub(super) fn batches(runs: Vec<LeasedRun>, stamps_records: bool) -> Result<Vec<Batch>> {
    let decode = |encoded| {
        let malformed = |_| ErrorKind::Internal.error("the group's coordinator sent a malformed record");
        let api::StoredRecord { offset, timestamp, key, value, headers, .. } =
            Message::decode(encoded).map_err(malformed)?;
        let headers = headers.into_iter().map(|api::Header { name, value }| Header { name, value }).collect();
        Ok((offset, Record { timestamp, key, value, headers }))
    };
    let records = runs.into_iter().flat_map(|run| run.records).map(decode).collect::<Result<Vec<_>>>()?;
    // Offsets that agree in all but their low 30 bits are near enough for one batch to span them.
    let belong_together = |(offset, one): &(u64, Record), (next_offset, next): &(u64, Record)| {
        offset >> 30 == next_offset >> 30 && (!stamps_records || one.timestamp == next.timestamp)
    };
    let batches = records.chunk_by(belong_together).map(|records| {
        let ((base, first), (last, _)) = (&records[0], &records[records.len() - 1]);
        let mut builder = BatchBuilder::with_capacity(records.iter().map(|(_, it)| it.content_len() + 16).sum());
        records.iter().for_each(|(offset, record)| builder.push_at((offset - base) as u32, record));
        let batch = builder.finish_spanning(Offset(*base), (last - base + 1) as u32, Compression::None, None);
        if stamps_records { batch.stamped(first.timestamp) } else { batch }
    });
    Ok(batches.collect())
}
