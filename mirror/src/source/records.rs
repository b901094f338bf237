//! Fetches committed records. It keeps no session, so every fetch says all that it wants.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use rangelog_protocol::{Offset, Result};
use rangelog_wire::{Uuid, messages};

use super::{Partition, Source, check, connection::requests};
use crate::conflict;

const MAX_WAIT: Duration = Duration::from_millis(500);
const PARTITION_BYTES: i32 = 4 << 20;

messages! { Encode:
    struct FetchRequest {
        replica: i32 = -1,
        max_wait_ms: i32,
        min_bytes: i32 = 1,
        max_bytes: i32,
        reads_committed: bool = true,
        session: i32,
        session_epoch: i32 = -1,
        topics: Vec<WantedTopic>,
        forgotten: Vec<WantedTopic>,
        rack: String [11..],
    }
    struct WantedTopic { name: String [..=12], id: Uuid [13..], partitions: Vec<WantedPartition> }
    struct WantedPartition {
        index: i32,
        leader_epoch: i32,
        offset: i64,
        last_fetched_epoch: i32 [12..] = -1,
        log_start: i64 = -1,
        max_bytes: i32 = PARTITION_BYTES,
    }
}

messages! { Decode:
    struct FetchResponse { _throttle_ms: i32, error: i16, _session: i32, topics: Vec<FetchedTopic> }
    struct FetchedTopic { name: String [..=12], id: Uuid [13..], partitions: Vec<FetchedPartition> }
    struct FetchedPartition {
        index: i32,
        error: i16,
        high_watermark: i64,
        _stable: i64,
        _log_start: i64,
        aborted: Vec<Aborted>,
        _preferred_replica: i32 [11..],
        records: Bytes,
    }
    struct Aborted { producer: i64, first: i64 }
}

requests! {
    1 Fetch [10..=13] flexible 12: FetchRequest => FetchResponse;
}

/// What a broker has sent of one partition.
#[derive(Default)]
pub(crate) struct Fetched {
    /// Batches, back to back. The first may begin before the offset that was asked for, and the last may be cut short.
    pub records: Bytes,
    /// The first offset and the producer of each aborted transaction among them.
    pub aborted: Vec<(Offset, i64)>,
    /// Absent if the broker has left the partition out, as it does when it throttles.
    pub high_watermark: Option<Offset>,
}

impl Source {
    /// One for each partition, in their order. Earlier ones have first claim on `max_bytes`.
    pub async fn fetch(
        &mut self,
        broker: &Arc<str>,
        wanted: &[(&Partition, Offset)],
        max_bytes: usize,
    ) -> Result<Vec<Result<Fetched>>> {
        let partition = |&(it, offset): &(&Partition, Offset)| WantedPartition {
            index: it.number as i32,
            leader_epoch: it.leader_epoch,
            offset: offset.0 as i64,
            ..Default::default()
        };
        let topics = wanted.chunk_by(|(one, _), (next, _)| one.topic == next.topic).map(|wanted| WantedTopic {
            name: wanted[0].0.topic.to_string(),
            id: Uuid(wanted[0].0.topic_id),
            partitions: wanted.iter().map(partition).collect(),
        });
        let request = FetchRequest {
            max_wait_ms: MAX_WAIT.as_millis() as i32,
            max_bytes: max_bytes as i32,
            topics: topics.collect(),
            ..Default::default()
        };
        let response = self.ask(broker, &request).await?;
        check(response.error)?;

        // A topic comes back by its name or by its id, as the version has it.
        let mut rows = BTreeMap::new();
        for FetchedTopic { name, id, partitions } in &response.topics {
            rows.extend(partitions.iter().map(|row| ((name.as_str(), id.0, row.index as u32), row)));
        }
        let outcome = |(partition, _): &(&Partition, Offset)| {
            let Partition { topic, topic_id, number, .. } = partition;
            let row = rows.get(&("", *topic_id, *number)).or_else(|| rows.get(&(topic, 0, *number)));
            row.map_or_else(|| Ok(Fetched::default()), |row| fetched(row))
                .map_err(|error| error.in_range(topic, *number))
        };
        Ok(wanted.iter().map(outcome).collect())
    }
}

fn fetched(row: &FetchedPartition) -> Result<Fetched> {
    check(row.error)?;
    let offset =
        |number: i64| number.try_into().map(Offset).map_err(|_| conflict("the source names a negative offset"));
    Ok(Fetched {
        records: row.records.clone(),
        aborted: row.aborted.iter().map(|it| Ok((offset(it.first)?, it.producer))).collect::<Result<_>>()?,
        high_watermark: offset(row.high_watermark).ok(),
    })
}
