//! The live tail: the newest records of some ranges, or only those that have come since the browser last asked.
//!
//! Records are chosen by offset and never by timestamp, which is whatever their producer said.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use rangelog_broker::ReadPath;
use rangelog_cluster::{Range, Topic};
use rangelog_protocol::{Error, ErrorKind, Offset, TopicId};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{RECORDS_SHOWN, end_of, scan::Scanner, stable_of};
use crate::Backend;

/// A topic's newest records are sought in no more than this many of its ranges.
const RANGES_READ: usize = 16;
/// A primary that takes longer to say where its range ends does not hold back the other ranges.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// The same, for the reads of one range.
const SCAN_TIMEOUT: Duration = Duration::from_secs(3);

/// `since` is the cursor of the answer before, if the browser still has its records.
pub(super) async fn newest(backend: &Backend, topic: &Arc<Topic>, mut ranges: Vec<Arc<Range>>, since: &str) -> Value {
    let reads = &*backend.reads;
    let metadata = backend.cluster.metadata();
    let kept = |range: &Range| metadata.records_from(range, range.start, end_of(reads, range));
    // Active ranges that are known to have records come first. The probe shows whether the other chosen ones have any.
    ranges.sort_by_cached_key(|range| (range.active.is_none(), kept(range) == 0));
    let left_out = ranges.split_off(ranges.len().min(RANGES_READ)).len();
    ranges.sort_by_key(|range| range.number);
    let troubles = join_all(Vec::from_iter(ranges.iter().map(|range| trouble_of(reads, topic, range)))).await;

    let earlier = parse_cursor(since, topic.id);
    let unseen = Vec::from_iter(ranges.iter().zip(&troubles).map(|(range, trouble)| {
        let from = earlier.get(&range.number).map_or(range.start, |&seen| seen.max(range.start));
        from..if trouble.is_some() { from } else { stable_of(reads, range).max(from) }
    }));
    let wanted = |(range, unseen): (&Arc<Range>, &std::ops::Range<Offset>)| {
        if unseen.is_empty() { 0 } else { metadata.records_from(range, unseen.start, unseen.end) }
    };
    let wants = Vec::from_iter(ranges.iter().zip(&unseen).map(wanted));
    let quotas = fair_shares(RECORDS_SHOWN, &wants);

    let mut scanner = Scanner::new(reads, topic);
    let mut cursor = earlier.clone();
    let mut runs = Vec::new();
    let mut states = Vec::new();
    let mut passed_over = 0;
    let shares = quotas.into_iter().zip(wants);
    for (((range, mut trouble), unseen), (quota, wanted)) in ranges.iter().zip(troubles).zip(unseen).zip(shares) {
        let scan = timeout(SCAN_TIMEOUT, scanner.backwards(range.number, unseen.clone(), quota));
        match scan.await.unwrap_or_else(|_| Err(ErrorKind::Unavailable.error("its records cannot be read in time"))) {
            Ok(_) if trouble.is_some() => {}
            Ok(scanned) => {
                if cursor.insert(range.number, unseen.end).is_some() && scanned.offsets.start > unseen.start {
                    passed_over += wanted.saturating_sub(scanned.records.len() as u64);
                }
                runs.push(scanned.records.into());
            }
            Err(error) => trouble = Some(error),
        }
        let trouble = trouble.as_ref().map(Error::message);
        states.push(json!({
            "range": range.number,
            "start": range.start,
            "end": unseen.end,
            "records": metadata.records_from(range, range.start, unseen.end),
            "is_held": stable_of(reads, range) < end_of(reads, range),
            "trouble": trouble,
        }));
    }
    cursor.retain(|number, _| ranges.iter().any(|range| range.number == *number));
    json!({
        "topic_id": topic.id.0,
        "records": newest_first(runs),
        "cursor": format_cursor(topic.id, &cursor),
        "ranges": states,
        "passed_over": passed_over,
        "ranges_left_out": left_out,
    })
}

/// Brings a range's horizon up to date, or says why it cannot.
pub(super) async fn trouble_of(reads: &ReadPath, topic: &Topic, range: &Range) -> Option<Error> {
    match timeout(PROBE_TIMEOUT, reads.end_offsets(topic, &[range.number])).await {
        Ok(mut ends) => ends.remove(0).err(),
        Err(_) => Some(ErrorKind::Unavailable.error("its primary does not answer")),
    }
}

/// Deals out `rows` one at a time, to each range that has not yet got as many as it `wants`.
fn fair_shares(rows: usize, wants: &[u64]) -> Vec<usize> {
    let mut shares = vec![0; wants.len()];
    let turns = (0..rows as u64).flat_map(|turn| (0..wants.len()).filter(move |&index| wants[index] > turn));
    turns.take(rows).for_each(|index| shares[index] += 1);
    shares
}

/// Merges ranges by time, and keeps each in the order of its offsets: no record counts as older than one before it.
fn newest_first(runs: Vec<Vec<Value>>) -> Vec<Value> {
    let mut timed = Vec::new();
    for run in runs {
        let mut latest = None;
        for (index, record) in run.into_iter().enumerate() {
            latest = latest.max(record["timestamp"].as_i64());
            timed.push((Reverse((latest, index)), record));
        }
    }
    timed.sort_by_key(|&(time, _)| time);
    timed.into_iter().map(|(_, record)| record).collect()
}

fn format_cursor(topic: TopicId, ends: &BTreeMap<u32, Offset>) -> String {
    String::from_iter(ends.iter().map(|(range, end)| format!("{}-{range}-{end}_", topic.0)))
}

/// Whatever is not for this topic is ignored: it may be for a deleted one of the same name.
fn parse_cursor(text: &str, topic: TopicId) -> BTreeMap<u32, Offset> {
    let prefix = format!("{}-", topic.0);
    let ends = text.split('_').filter_map(|part| part.strip_prefix(&prefix)?.split_once('-'));
    ends.filter_map(|(range, end)| Some((range.parse().ok()?, Offset(end.parse().ok()?)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_range_takes_only_the_rows_that_the_others_leave() {
        assert_eq!(fair_shares(10, &[1000, 0, 1, 1000]), [5, 0, 1, 4]);
        assert_eq!(fair_shares(10, &[2, 3]), [2, 3]);
    }
}
