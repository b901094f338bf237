//! A screenful of committed records: a page of one range, the newest of a topic, or those that a search finds.
//!
//! Promise: a page has no holes, and names its own bounds. So paging either way from it reaches every record.

mod scan;
mod shown;
mod tail;

use std::sync::Arc;

use rangelog_access::Principal;
use rangelog_broker::ReadPath;
use rangelog_cluster::{Range, Topic};
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    batch::{Record, Records},
    cursor::Cursor,
};
use serde_json::{Value, json};

use self::{
    scan::Scanner,
    shown::{ALONE, IN_A_LIST, shown},
};
use super::{
    query::Query,
    topics::{end_of, ranges_of, stable_of},
};
use crate::{
    Backend,
    http::records::{Collected, Limits, Search, collect},
    native::invalid,
};

const RECORDS_SHOWN: usize = 50;

pub(super) async fn browse(backend: &Backend, name: &str, query: &Query) -> Result<Value> {
    let topic = backend.topics.get(name).await?;
    let number: Option<u32> = query.number("range")?;
    let mut ranges = ranges_of(&backend.cluster.metadata(), &topic);
    ranges.retain(|range| number.is_none_or(|number| number == range.number));
    if let (Some(number), []) = (number, &ranges[..]) {
        return Err(ErrorKind::UnknownRange.error(format!("topic {name} has no range {number}; choose another")));
    }
    let edge = match (query.number("offset")?, query.number("before")?) {
        (Some(offset), _) => Edge::From(Offset(offset)),
        (None, Some(offset)) => Edge::Before(Offset(offset)),
        (None, None) => return Ok(tail::newest(backend, &topic, ranges, query.text("since")).await),
    };
    let [range] = &ranges[..] else {
        return Err(ErrorKind::InvalidArgument.error("an offset belongs to one range; name the range too"));
    };
    // A browser asks for no rows to learn whether the page that it has is still good.
    let rows = query.number("rows")?.unwrap_or(RECORDS_SHOWN).min(RECORDS_SHOWN);
    page(&backend.reads, &topic, range, edge, rows).await
}

/// The next few records that match. The browser goes on from the cursor.
pub(super) async fn search(backend: &Backend, who: &Principal, query: &Query) -> Result<Value> {
    let search = Search::parse(query.name("topic")?, query, backend.runtime.now_ms())?;
    let limits = Limits { records: RECORDS_SHOWN, bytes: usize::MAX };
    let render = |range, offset, record: &Record, _: &Cursor| (shown(range, offset, record, IN_A_LIST), 0);
    let Collected { records, searched, cursor, at_end, is_held, .. } =
        collect(backend, who, search, limits, render).await?;
    Ok(json!({ "records": records, "searched": searched, "cursor": cursor, "at_end": at_end, "is_held": is_held }))
}

/// One record, at far greater length than in a list.
pub(super) async fn one(backend: &Backend, query: &Query) -> Result<Value> {
    let (_, range, offset, record) = find(backend, query).await?;
    Ok(json!({ "records": [shown(range, offset, &record, ALONE)] }))
}

/// The committed record at a topic, a range and an offset.
pub(super) async fn find(backend: &Backend, query: &Query) -> Result<(Arc<Topic>, u32, Offset, Record)> {
    let topic = backend.topics.get(query.name("topic")?).await?;
    let (range, offset) = query
        .number("range")?
        .zip(query.number("offset")?.map(Offset))
        .ok_or_else(|| invalid("name a range and an offset"))?;
    let batches = backend.reads.read_range(&topic, range, offset, 1).await?.batches;
    let work = batches.clone();
    let first =
        backend.reads.memory.decode(&batches, move || Records::new(work, offset).kept().next()).await.transpose()?;
    let absent =
        || ErrorKind::OffsetOutOfRange.error(format!("range {range} has no committed record at offset {offset}"));
    let (_, record) = first.filter(|&(at, _)| at == offset).ok_or_else(absent)?;
    Ok((topic, range, offset, record))
}

#[derive(Clone, Copy)]
enum Edge {
    From(Offset),
    Before(Offset),
}

async fn page(reads: &ReadPath, topic: &Arc<Topic>, range: &Range, edge: Edge, rows: usize) -> Result<Value> {
    let trouble = tail::trouble_of(reads, topic, range).await;
    let end = stable_of(reads, range);
    let mut scanner = Scanner::new(reads, topic);
    let scanned = match edge {
        Edge::From(offset) => scanner.forwards(range.number, offset.max(range.start), rows).await?,
        Edge::Before(offset) => {
            scanner.backwards(range.number, range.start..offset.clamp(range.start, end), rows).await?
        }
    };
    Ok(json!({
        "topic_id": topic.id.0,
        "start": range.start,
        "end": end,
        "is_down": trouble.is_some(),
        "first": scanned.offsets.start,
        "next": scanned.offsets.end,
        "is_cut_short": scanned.is_cut_short,
        "records": scanned.records,
    }))
}
