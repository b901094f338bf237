//! Sends a dead letter to the topic that it came from, as the record that it was.

use rangelog_access::{Need, Principal};
use rangelog_delivery::LETTER_HEADERS;
use rangelog_protocol::{
    Result,
    access::Permission::{Read, Write},
    api,
    batch::{Header, Record},
};
use serde_json::{Value, json};

use super::{query::Query, records::find};
use crate::{
    Backend,
    http::records::{await_quota, sequence_for, store},
    native::invalid,
};

/// Where a dead letter came from.
pub(super) struct Origin<'a> {
    pub topic: &'a str,
    range: u32,
    offset: u64,
}

impl<'a> Origin<'a> {
    /// `None` unless the record is a dead letter.
    pub fn of(record: &'a Record) -> Option<Self> {
        let added = record
            .headers
            .last_chunk::<{ LETTER_HEADERS.len() }>()
            .filter(|added| added.iter().map(|it| &it.name).eq(LETTER_HEADERS))?;
        let [_, topic, range, offset, ..] = added.each_ref().map(|it| str::from_utf8(it.value.as_deref()?).ok());
        Some(Self { topic: topic?, range: range?.parse().ok()?, offset: offset?.parse().ok()? })
    }
}

/// A letter is sent once, however often this is asked for.
pub(super) async fn resend(backend: &Backend, who: &Principal, form: &Query) -> Result<Value> {
    who.check(Need::Topic(Read, form.name("topic")?)).await?;
    let (letters, range, offset, letter) = find(backend, form).await?;
    let origin = Origin::of(&letter).ok_or_else(|| invalid("that record is no dead letter of a queue"))?;
    let what =
        format!("send offset {offset} of range {range} of topic {:?} to topic {:?} again", letters.name, origin.topic);
    let sending = async {
        let topic = backend.topics.get(origin.topic).await?;
        // A letter is given this key if it has none and its topic is compacted.
        let made_up = format!("{}/{}/{}", origin.topic, origin.range, origin.offset);
        let own = &letter.headers[..letter.headers.len() - LETTER_HEADERS.len()];
        let record = api::Record {
            key: letter.key.clone().filter(|key| *key != made_up),
            value: letter.value.clone(),
            headers: own.iter().cloned().map(|Header { name, value }| api::Header { name, value }).collect(),
            timestamp: None,
        };
        let place = [letters.id.0, range.into(), offset.0].map(u64::to_be_bytes);
        let request = api::ProduceRequest {
            topic: topic.name.clone(),
            records: vec![record],
            // Its producer may place keys in another way than Rangelog does.
            range: (topic.lineage.is_none() && origin.range < topic.ranges.made()).then_some(origin.range),
            sequence: Some(sequence_for(&[place.as_flattened()])),
            ..Default::default()
        };
        await_quota(who, letter.content_len()).await?;
        store(backend, who, request).await
    };
    let stored = who.change(Need::Topic(Write, origin.topic), what, sending).await?;
    let api::Position { range, offset } = stored.positions[0];
    Ok(json!({ "topic": origin.topic, "range": range, "offset": offset, "duplicate": stored.duplicate }))
}
