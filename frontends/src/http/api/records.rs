//! A screenful of records: from an offset of one range, or the newest of a topic. Long fields are cut.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use rangelog_broker::{Broker, ReadRequest};
use rangelog_cluster::{Range, Topic};
use rangelog_protocol::{ErrorKind, Offset, Result, batch::Record};
use serde_json::{Value, json};

use super::topics::{end_of, probe, ranges_of};

const RECORDS_SHOWN: usize = 50;
/// A topic's newest records are sought in no more than this many of its ranges.
const RANGES_READ: usize = 16;
const READ_BYTES: usize = 512 << 10;
const FIELD_BYTES: usize = 1024;
const HEADER_BYTES: usize = 128;
const HEADERS_SHOWN: usize = 16;

pub(super) async fn browse(broker: &Broker, name: &str, range: Option<u32>, offset: Option<u64>) -> Result<Value> {
    let topic = broker.topic(name).await?;
    let mut ranges = ranges_of(&broker.cluster().metadata(), &topic);
    ranges.retain(|it| range.is_none_or(|number| number == it.number));
    if let (Some(number), []) = (range, &ranges[..]) {
        return Err(ErrorKind::UnknownRange.error(format!("topic {name} has no range {number}; choose another")));
    }
    if let Some(offset) = offset {
        let [range] = &ranges[..] else {
            return Err(ErrorKind::InvalidArgument.error("an offset belongs to one range; name the range too"));
        };
        let (records, next) = read(broker, &topic, range, Offset(offset).max(range.start), RECORDS_SHOWN).await?;
        return Ok(json!({ "records": records, "next": next, "ranges_left_out": 0 }));
    }

    // Those that can still grow, and are known to have records, come first. The probe reveals any others that fit.
    ranges.sort_by_cached_key(|range| (range.active.is_none(), end_of(broker, range) == range.start));
    let left_out = ranges.split_off(ranges.len().min(RANGES_READ)).len();
    probe(broker, &topic, &ranges).await;
    let mut records = Vec::new();
    for range in &ranges {
        records.extend(newest(broker, &topic, range).await?.into_iter().rev());
    }
    if ranges.len() > 1 {
        records.sort_by_key(|record| std::cmp::Reverse(record["timestamp"].as_i64()));
    }
    records.truncate(RECORDS_SHOWN);
    Ok(json!({ "records": records, "ranges_left_out": left_out }))
}

/// Large records may fill a read before it reaches the end, and then fewer are asked for.
async fn newest(broker: &Broker, topic: &Arc<Topic>, range: &Range) -> Result<Vec<Value>> {
    let end = end_of(broker, range);
    let mut count = (end.0 - range.start.0).min(RECORDS_SHOWN as u64) as usize;
    while count > 0 {
        let (records, next) = read(broker, topic, range, Offset(end.0 - count as u64), count).await?;
        if next >= end || count == 1 {
            return Ok(records);
        }
        count = records.len().clamp(1, count / 2);
    }
    Ok(Vec::new())
}

/// Up to `count` records, and the offset after them.
async fn read(
    broker: &Broker,
    topic: &Arc<Topic>,
    range: &Range,
    from: Offset,
    count: usize,
) -> Result<(Vec<Value>, Offset)> {
    let (topic, positions) = (topic.clone(), vec![(range.number, from)]);
    let request = ReadRequest { topic, positions, max_bytes: READ_BYTES, wait: Duration::ZERO };
    let (read, mut records) = (broker.read(request).await?.ranges.remove(0)?, Vec::new());
    for batch in &read.batches {
        for record in batch.records()? {
            let (offset, record) = record?;
            if records.len() == count {
                return Ok((records, offset));
            }
            records.extend((offset >= from).then(|| shown(range.number, offset, &record)));
        }
    }
    Ok((records, read.next))
}

fn shown(range: u32, offset: Offset, record: &Record) -> Value {
    let headers = record.headers.iter().take(HEADERS_SHOWN).map(|header| {
        let name = &header.name[..header.name.floor_char_boundary(HEADER_BYTES)];
        json!([name, field(header.value.as_ref(), HEADER_BYTES)])
    });
    json!({
        "range": range,
        "offset": offset,
        "timestamp": record.timestamp,
        "key": field(record.key.as_ref(), FIELD_BYTES),
        "value": field(record.value.as_ref(), FIELD_BYTES),
        "headers": Vec::from_iter(headers),
        "more_headers": record.headers.len().saturating_sub(HEADERS_SHOWN),
    })
}

/// The start of a field, as text if it is UTF-8 and otherwise in hexadecimal, with how many bytes were cut.
fn field(bytes: Option<&Bytes>, limit: usize) -> Value {
    let Some(bytes) = bytes else { return Value::Null };
    if let Ok(text) = str::from_utf8(bytes) {
        let (kept, cut) = text.split_at(text.floor_char_boundary(limit));
        return json!({ "text": kept, "cut": cut.len() });
    }
    let (kept, cut) = bytes.split_at(bytes.len().min(limit / 4));
    json!({ "hex": Vec::from_iter(kept.iter().map(|byte| format!("{byte:02x}"))).join(" "), "cut": cut.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_cut_between_characters_and_binary_is_shown_in_hexadecimal() {
        assert_eq!(field(Some(&"aéé".into()), 4), json!({ "text": "aé", "cut": 2 }));
        assert_eq!(field(Some(&Bytes::from_static(b"\xff\x00\x01")), 8), json!({ "hex": "ff 00", "cut": 1 }));
        assert_eq!(field(None, 4), Value::Null);
    }
}
