//! Checks that what a range took for a retry is one.
//!
//! A range compares only keys and values, and of what its ancestors have, nothing. Without this, a request under a key
//! that was used before could be acknowledged and not stored.

use std::collections::BTreeMap;

use rangelog_broker::RangeRead;
use rangelog_protocol::{
    Offset, Result, api,
    batch::{Record, Records},
};

use crate::{Backend, native::reused};

const READ_BYTES: usize = 1 << 20;

/// Fails with `OutOfSequence` if another record stands where one of `sent` is said to be. One that has since been
/// deleted or compacted away passes.
pub(super) async fn check(backend: &Backend, sent: &api::ProduceRequest, stored: &api::ProduceResponse) -> Result<()> {
    let topic = backend.topics.get(&sent.topic).await?;
    let sealed_end = |range| topic.lineage.as_ref().and_then(|lineage| lineage.end_of(range));

    let mut claims = BTreeMap::<u32, BTreeMap<Offset, api::Record>>::new();
    for (at, record) in
        stored.positions.iter().zip(&sent.records).filter(|(at, _)| stored.duplicate || sealed_end(at.range).is_some())
    {
        if sealed_end(at.range).is_some_and(|end| at.offset >= end.0) {
            return Err(reused());
        }
        claims.entry(at.range).or_default().insert(Offset(at.offset), record.clone());
    }
    for (range, mut claims) in claims {
        while let Some((&first, _)) = claims.first_key_value() {
            // The records are stored, as far as is known, so a failure to read them back is no reason to deny it.
            let Ok(RangeRead { batches, next, .. }) = backend.reads.read_range(&topic, range, first, READ_BYTES).await
            else {
                break;
            };
            let later = claims.split_off(&next);
            let work = batches.clone();
            let differs = move || {
                Records::new(work, first)
                    .flatten()
                    .any(|(offset, found)| claims.get(&offset).is_some_and(|sent| !is_same(sent, &found)))
            };
            if backend.reads.memory.decode(&batches, differs).await {
                return Err(reused());
            }
            claims = if next > first { later } else { BTreeMap::new() };
        }
    }
    Ok(())
}

/// Timestamps are left out, since a node may have set them.
fn is_same(sent: &api::Record, found: &Record) -> bool {
    (&sent.key, &sent.value) == (&found.key, &found.value)
        && sent.headers.iter().map(|it| (&it.name, &it.value)).eq(found.headers.iter().map(|it| (&it.name, &it.value)))
}
