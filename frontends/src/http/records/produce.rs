//! Stores the records of a POST.
//!
//! An `Idempotency-Key` stands for a producer that sends this one request. So the ranges' producer tables recognise a
//! retry, through any node and after any failover (R6).

use std::time::Duration;

use axum::{body::HttpBody, extract::Request, http::HeaderMap};
use bytes::Bytes;
use rangelog_access::{Need, Principal};
use rangelog_broker::Session;
use rangelog_protocol::{
    ErrorKind, Result,
    access::Permission::Write,
    api,
    batch::{Header, Sequence},
    lines::{Format, Input, Line},
    topic::{MAX_BATCH_BYTES, check_name},
};
use ring::digest;
use serde_json::{Value, json};

use super::{Records, retries};
use crate::{
    Backend,
    http::{answers::read_body, query::Query},
    native::invalid,
};

/// A record takes ten times the memory of the shortest line.
const MAX_RECORDS: usize = 100_000;
const MAX_KEY_BYTES: usize = 256;

/// Well within the life of a connection.
const MAX_THROTTLE: Duration = Duration::from_secs(20);

impl Records {
    pub(super) async fn produce(
        &self,
        (backend, who): (Backend, Principal),
        topic: String,
        query: &Query,
        request: Request,
    ) -> Result<Value> {
        check_name(&topic)?;
        query.check_keys(&["format", "key", "range"])?;
        who.check(Need::Topic(Write, &topic)).await?;
        let format = match query.text("format") {
            "" | "json" => Some(Format::Json),
            "lines" => Some(Format::Lines),
            "raw" => None,
            _ => return Err(invalid("format is json, lines, or raw for one record that is the whole body")),
        };
        let key = query.exact("key").map(|key| Bytes::from(key.to_owned()));
        let range = query.number("range")?;
        let sequence = idempotency_key(request.headers())?
            .map(|key| sequence_for(&[who.name().unwrap_or_default().as_bytes(), key]));

        // The wait comes before the body is read, so that a user who is over its quota holds none of the node's memory.
        let declared = request.body().size_hint().lower().min(MAX_BATCH_BYTES as u64) as usize;
        await_quota(&who, declared).await?;
        let (body, _memory) = read_body(request.into_body(), MAX_BATCH_BYTES, &self.bodies).await?;
        who.reserve(body.len().saturating_sub(declared)).into_iter().for_each(|turn| turn.redeem());
        let records = backend.runtime.blocking(move || records_in(body, format, key)).await?;
        let request = api::ProduceRequest { topic: topic.clone(), records, range, sequence, ..Default::default() };
        let api::ProduceResponse { positions, duplicate, .. } = store(&backend, &who, request).await?;
        let records = positions.len();
        let positions = Vec::from_iter(positions.iter().map(|at| json!({ "range": at.range, "offset": at.offset })));
        Ok(json!({ "topic": topic, "records": records, "duplicate": duplicate, "positions": positions }))
    }
}

pub(in crate::http) async fn await_quota(who: &Principal, bytes: usize) -> Result<()> {
    if who.produce_throttle_time() > MAX_THROTTLE {
        return Err(ErrorKind::Overloaded.error("your user is far over its producer_byte_rate; try again later"));
    }
    if let Some(turn) = who.reserve(bytes) {
        turn.wait(|| ()).await;
        turn.redeem();
    }
    Ok(())
}

pub(in crate::http) async fn store(
    backend: &Backend,
    who: &Principal,
    request: api::ProduceRequest,
) -> Result<api::ProduceResponse> {
    let sent = request.sequence.is_some().then(|| request.clone());
    let storing = async {
        let stored = backend.admit_records(who, &mut Session::new(&backend.writes), request).await?.await?;
        if let Some(sent) = sent {
            retries::check(backend, &sent, &stored).await?;
        }
        Ok(stored)
    };
    storing.await.map_err(|error: rangelog_protocol::Error| match error.kind() {
        ErrorKind::OutOfSequence => {
            error.kind().error("other records are stored under that Idempotency-Key; give each request its own")
        }
        _ => error,
    })
}

/// The sequence of the request that these parts name.
pub(in crate::http) fn sequence_for(parts: &[&[u8]]) -> api::Sequence {
    let mut hash = digest::Context::new(&digest::SHA256);
    for part in parts {
        hash.update(&(part.len() as u64).to_be_bytes());
        hash.update(part);
    }
    let id = i64::from_be_bytes(*hash.finish().as_ref().first_chunk().expect("SHA-256 has 32 bytes")) & i64::MAX;
    let Sequence { producer, first, .. } = Sequence::of_one_request(id.max(1));
    api::Sequence { producer_id: producer, number: first }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<&[u8]>> {
    match Vec::from_iter(headers.get_all("idempotency-key"))[..] {
        [] => Ok(None),
        [key] if (1..=MAX_KEY_BYTES).contains(&key.len()) => Ok(Some(key.as_bytes())),
        _ => Err(invalid(format!("give one Idempotency-Key, of 1 to {MAX_KEY_BYTES} bytes"))),
    }
}

/// With no format, the body is one record's value. `key` is for the records that have none of their own.
fn records_in(body: Vec<u8>, format: Option<Format>, key: Option<Bytes>) -> Result<Vec<api::Record>> {
    let record = |line: Line| api::Record {
        key: line.key.or_else(|| key.clone()),
        value: line.value,
        headers: line.headers.into_iter().map(|Header { name, value }| api::Header { name, value }).collect(),
        timestamp: line.timestamp,
    };
    let Some(format) = format else { return Ok(vec![record(Line { value: Some(body.into()), ..Line::default() })]) };
    let mut input = Input::new(&body[..], format);
    let mut records = Vec::new();
    let hint =
        |error: rangelog_protocol::Error| error.adding("or store the whole body as one record, with ?format=raw");
    while let Some((_, line)) = input.next_record().map_err(hint)? {
        if records.len() == MAX_RECORDS {
            return Err(ErrorKind::RecordTooLarge.error("a request has at most 100,000 records; send fewer at a time"));
        }
        records.push(record(line));
    }
    Ok(records)
}
