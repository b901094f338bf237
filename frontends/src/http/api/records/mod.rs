//! A screenful of committed records: a page of one range, or the newest of a topic.
//!
//! Promise: a page has no holes, and names its own bounds. So paging either way from it reaches every record.

mod scan;
mod shown;
mod tail;

use std::sync::Arc;

use rangelog_broker::ReadPath;
use rangelog_cluster::{Range, Topic};
use rangelog_protocol::{ErrorKind, Offset, Result};
use serde_json::{Value, json};

use self::scan::Scanner;
use super::{
    query::Query,
    topics::{end_of, ranges_of, stable_of},
};
use crate::Backend;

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
