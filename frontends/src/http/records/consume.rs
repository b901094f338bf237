//! Reads records for a GET, and for the console's search. An answer is bounded, and says where to go on.

use std::{pin::pin, sync::Arc, time::Duration};

use axum::{
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use rangelog_access::{Need, Principal, ReadTurn};
use rangelog_broker::Grant;
use rangelog_protocol::{
    ErrorKind, Offset, Result,
    access::Permission::Read,
    api::{self, read_request::From},
    batch::Record,
    cursor::Cursor,
    lines::{Tail, Written},
    start::parse_from,
    topic::check_name,
    units::parse_duration,
};
use regex::bytes::{Regex, RegexBuilder};
use tokio::time::Instant;

use super::Records;
use crate::{Backend, http::query::Query, native::invalid};

const PARAMETERS: [&str; 8] = ["from", "count", "range", "offset", "key", "text", "wait", "uncommitted"];
/// Well within the life of a connection.
const MAX_WAIT: Duration = Duration::from_secs(30);
const ANSWER_BYTES: usize = 8 << 20;
/// No further page is read for one answer after this long.
const SEARCH_TIME: Duration = Duration::from_secs(2);
/// The first page is small, since a few records may be all that is wanted.
const PAGE_BYTES: [u32; 2] = [256 << 10, 4 << 20];
const MAX_TEXT_BYTES: usize = 1024;

/// What to read, and which of it is wanted.
#[derive(Clone)]
pub(in crate::http) struct Search {
    request: api::ReadRequest,
    filter: Filter,
}

#[derive(Clone)]
struct Filter {
    key: Option<Bytes>,
    /// It is looked for in the key, the value and the headers, in any letter case.
    text: Option<Regex>,
}

/// An answer ends with the record that reaches either.
#[derive(Clone, Copy)]
pub(in crate::http) struct Limits {
    pub records: usize,
    pub bytes: usize,
}

pub(in crate::http) struct Collected<T> {
    pub records: Vec<T>,
    pub bytes: usize,
    /// How many were looked at, wanted or not.
    pub searched: u64,
    /// After all of those.
    pub cursor: String,
    pub at_end: bool,
    /// Later records wait for an open transaction.
    pub is_held: bool,
}

impl Search {
    pub fn parse(topic: &str, query: &Query, now_ms: i64) -> Result<Self> {
        check_name(topic)?;
        let from = match (query.exact("from"), query.number("offset")?) {
            (Some(_), Some(_)) => return Err(invalid("give from or offset, not both")),
            (Some(from), None) => Some(parse_from(from, now_ms).map_err(|error| error.context("from"))?),
            (None, offset) => offset.map(From::Offset),
        };
        let text = query.exact("text").map(|text| {
            let too_long = || invalid(format!("text has at most {MAX_TEXT_BYTES} bytes"));
            let pattern = (text.len() <= MAX_TEXT_BYTES).then(|| regex::escape(text)).ok_or_else(too_long)?;
            RegexBuilder::new(&pattern).case_insensitive(true).build().map_err(|_| too_long())
        });
        let filter = Filter { key: query.exact("key").map(|key| key.to_owned().into()), text: text.transpose()? };
        let request = api::ReadRequest {
            topic: topic.to_owned(),
            from,
            range: query.number("range")?,
            uncommitted: query.flag("uncommitted")?,
            ..Default::default()
        };
        Ok(Self { request, filter })
    }
}

impl Filter {
    fn takes(&self, record: &Record) -> bool {
        let headers = record.headers.iter().flat_map(|it| [Some(it.name.as_bytes()), it.value.as_deref()]);
        let mut fields = [record.key.as_deref(), record.value.as_deref()].into_iter().chain(headers).flatten();
        (self.key.is_none() || record.key == self.key)
            && self.text.as_ref().is_none_or(|text| fields.any(|it| text.is_match(it)))
    }
}

impl Records {
    pub(super) async fn consume(
        &self,
        (backend, who): (Backend, Principal),
        topic: String,
        query: &Query,
    ) -> Result<Response> {
        query.check_keys(&PARAMETERS)?;
        let mut search = Search::parse(&topic, query, backend.runtime.now_ms())?;
        let wait = query.exact("wait").map(parse_duration).transpose().map_err(|error| error.context("wait"))?;
        if wait > Some(MAX_WAIT) {
            return Err(invalid("wait is at most 30s"));
        }

        let crowded = |_| ErrorKind::Overloaded.error("too many reads are waiting on this node; try again");
        let _waiting = wait.map(|_| self.waits.try_acquire()).transpose().map_err(crowded)?;
        let count = query.number("count")?.unwrap_or(usize::MAX);
        if count == 0 {
            return Err(invalid("count is 1 or more"));
        }
        let name = topic.clone();
        let line = move |range, Offset(offset), record: &Record, cursor: &Cursor| {
            let mut line = Vec::new();
            let tail = Tail::Consumed { cursor: &cursor.to_string() };
            Written::of(&name, range, offset, record).to(&mut line, tail).expect("a vector grows as needed");
            let bytes = line.len();
            (line, bytes)
        };
        let limits = Limits { records: count, bytes: ANSWER_BYTES };
        let deadline = Instant::now() + wait.unwrap_or_default();
        let answering = pin!(async {
            loop {
                // The wait comes before the turn, so that idle readers keep nobody from theirs.
                if wait.is_some() {
                    search.request.from =
                        Some(From::Cursor(wait_for_records(&backend, &who, &search.request, deadline).await?));
                }
                let _turn = self.answers.acquire().await;
                let collected = collect(&backend, &who, search.clone(), limits, line.clone()).await?;
                if !collected.records.is_empty() || Instant::now() >= deadline {
                    let memory = backend.reads.memory.for_answer(collected.bytes).await;
                    return Ok((collected, memory));
                }
                search.request.from = Some(From::Cursor(collected.cursor));
            }
        });
        let (collected, memory) = who.while_allowed(&[Need::Topic(Read, &topic)], answering).await?;
        let body = Bytes::from_owner(Charged { body: collected.records.concat(), _memory: memory });
        let headers = [("rangelog-cursor", collected.cursor), ("rangelog-at-end", collected.at_end.to_string())];
        Ok(([(CONTENT_TYPE, "application/x-ndjson")], headers, body).into_response())
    }
}

/// Waits until there is a record where `request` begins, or until `deadline`, and gives the cursor of that place.
async fn wait_for_records(
    backend: &Backend,
    who: &Principal,
    request: &api::ReadRequest,
    deadline: Instant,
) -> Result<String> {
    let cursor = backend.starting_cursor(request).await?.1.to_string();
    let wait_ms = deadline.saturating_duration_since(Instant::now()).as_millis() as u32 + 1;
    let request =
        api::ReadRequest { from: Some(From::Cursor(cursor.clone())), max_bytes: 1, wait_ms, ..request.clone() };
    backend.read_page(who, &ReadTurn::default(), &request).await.map(|_| cursor)
}

/// A body that keeps its part of the node's memory for readers until it has been sent.
struct Charged {
    body: Vec<u8>,
    _memory: Grant,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Reads page after page, until the `limits`, the end, or its time is reached. `render` gives what is kept of a record,
/// and its size. The caller has checked the permission.
pub(in crate::http) async fn collect<T: Send + 'static>(
    backend: &Backend,
    who: &Principal,
    Search { mut request, filter }: Search,
    limits: Limits,
    render: impl Fn(u32, Offset, &Record, &Cursor) -> (T, usize) + Send + Sync + 'static,
) -> Result<Collected<T>> {
    let render = Arc::new(render);
    let turn = ReadTurn::default();
    let mut all =
        Collected { records: Vec::new(), bytes: 0, searched: 0, cursor: String::new(), at_end: false, is_held: false };
    let deadline = Instant::now() + SEARCH_TIME;
    request.max_bytes = PAGE_BYTES[0];
    loop {
        let is_first = all.cursor.is_empty();
        let page = match backend.read_page(who, &turn, &request).await {
            Ok((page, 1..)) => page,
            Ok(_) if is_first => {
                return Err(ErrorKind::Overloaded.error("your user is over its consumer_byte_rate; try again"));
            }
            Err(error) if is_first => return Err(error),
            // What has been read is returned, and the next request meets the obstacle again.
            _ => return Ok(all),
        };
        let batches = page.batches();
        let (filter, render) = (filter.clone(), render.clone());
        let searching = move || {
            let mut looked_at = 0;
            let (cursor, at_end) = page.walk(|range, offset, record, cursor| {
                all.searched += 1;
                looked_at += record.content_len();
                if filter.takes(record) {
                    let (kept, bytes) = render(range, offset, record, cursor);
                    all.records.push(kept);
                    all.bytes += bytes;
                }
                !all.has_reached(limits)
            })?;
            Ok::<_, rangelog_protocol::Error>((
                Collected { cursor: cursor.to_string(), at_end, is_held: page.is_held, ..all },
                looked_at,
            ))
        };
        let looked_at;
        (all, looked_at) = backend.reads.memory.decode(&batches, searching).await?;
        turn.charge(who, || looked_at);
        if all.at_end || all.has_reached(limits) || Instant::now() >= deadline {
            return Ok(all);
        }
        request =
            api::ReadRequest { from: Some(From::Cursor(all.cursor.clone())), max_bytes: PAGE_BYTES[1], ..request };
    }
}

impl<T> Collected<T> {
    fn has_reached(&self, limits: Limits) -> bool {
        self.records.len() >= limits.records || self.bytes >= limits.bytes
    }
}
