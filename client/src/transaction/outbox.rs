//! Gathers a transaction's records into requests, each of which is stored once however often it is sent.
//!
//! A request to a partitioned topic names its range. A node that divided a retry afresh, after the topic had gained
//! ranges, would store some of it twice. An elastic topic recognises a retry whatever has been split or merged.

use std::{collections::BTreeMap, mem};

use rangelog_protocol::{
    ErrorKind, Result, api,
    batch::{self, BatchBuilder, Header},
    topic::keyless_refusal,
};

use crate::{Record, producer::Routes};

/// This keeps a request within the node's limit on records and headers, however small they are.
const REQUEST_BYTES: usize = 256 << 10;
const OUTBOX_BYTES: usize = 8 << 20;

/// Where a request goes. Only one is on its way there at a time, so records keep their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Lane {
    pub topic: String,
    /// `None` in an elastic topic.
    pub range: Option<u32>,
}

/// A record that its topic will take. It has its timestamp, so every try is the same.
pub(super) struct Outgoing {
    record: batch::Record,
    range: Option<u32>,
    /// More than it adds to any batch.
    len_alone: usize,
}

impl Outgoing {
    pub fn new(topic: &str, routes: &Routes, record: Record) -> Result<Self> {
        let range = record.range;
        if range.is_some() && routes.is_elastic() {
            let why = format!("topic {topic} is elastic, so in a transaction keys choose the ranges; name none");
            return Err(ErrorKind::InvalidArgument.error(why));
        }
        if routes.0.needs_keys && record.key.is_none() {
            return Err(keyless_refusal(topic));
        }
        range.map_or(Ok(()), |range| routes.check(range, record.key.is_some()))?;
        let record = record.checked()?;
        let len_alone = BatchBuilder::len_alone(&record);
        routes.check_size(len_alone).map(|()| Self { record, range, len_alone })
    }
}

#[derive(Default)]
struct Gathered {
    records: Vec<api::Record>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Outbox {
    lanes: BTreeMap<Lane, Gathered>,
    bytes: usize,
    /// Which of the ranges keyless records go to. It moves on whenever the outbox is emptied.
    keyless: u32,
    /// The number of the last request.
    number: i32,
}

impl Outbox {
    pub fn new(keyless: u32) -> Self {
        Self { keyless, ..Self::default() }
    }

    pub fn range_for(&self, routes: &Routes, outgoing: &Outgoing) -> Option<u32> {
        let chosen = outgoing.range.or_else(|| Some(routes.for_key(outgoing.record.key.as_ref()?)));
        (!routes.is_elastic()).then(|| chosen.unwrap_or_else(|| routes.nth(self.keyless)))
    }

    pub fn has_room(&self, lane: &Lane, outgoing: &Outgoing, max_batch_bytes: usize) -> bool {
        let fits = |gathered: &Gathered| gathered.bytes + outgoing.len_alone <= max_batch_bytes.min(REQUEST_BYTES);
        self.bytes < OUTBOX_BYTES && self.lanes.get(lane).is_none_or(fits)
    }

    pub fn push(&mut self, lane: Lane, Outgoing { record, len_alone, .. }: Outgoing) {
        let batch::Record { timestamp, key, value, headers } = record;
        let headers = headers.into_iter().map(|Header { name, value }| api::Header { name, value }).collect();
        let gathered = self.lanes.entry(lane).or_default();
        gathered.records.push(api::Record { key, value, headers, timestamp: Some(timestamp) });
        gathered.bytes += len_alone;
        self.bytes += len_alone;
    }

    /// Empties the outbox, into one request for each lane.
    pub fn take(&mut self, transactor: &api::Transactor) -> Vec<api::ProduceRequest> {
        self.bytes = 0;
        self.keyless = self.keyless.wrapping_add(1);
        self.number += 1;
        let request = |(Lane { topic, range }, Gathered { records, .. })| api::ProduceRequest {
            topic,
            records,
            range,
            sequence: Some(api::Sequence { producer_id: 0, number: self.number }),
            request_id: 0,
            transactor: Some(transactor.clone()),
        };
        mem::take(&mut self.lanes).into_iter().map(request).collect()
    }
}
