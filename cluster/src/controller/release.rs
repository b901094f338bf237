//! Gives up the local copies of tiered segments, as their topics' `local.retention.*` say.
//!
//! Invariants: the object has just been seen in a store that every live member shares (S1). And a range's last segment
//! stays for as long as a new primary would take its producer table from it, so that no write waits for the store (S3).

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use rangelog_peer::{
    ObjectKind, SegmentObject,
    messages::control::{Command, range_command::Change},
};
use rangelog_protocol::{Result, tiering::Tiering};
use rangelog_runtime::{Sabotage, objects::ObjectError};
use tokio::time::sleep;

use super::{
    Controller,
    retention::{family_of, heirs, is_older, written},
};
use crate::{
    Metadata, Range, SealedSegment,
    sweep::Patrol,
    tier::{REQUESTS_AT_ONCE, sharing},
};

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let mut patrol = Patrol::new(context.metadata());
    loop {
        sleep(context.config.retention_interval).await;
        let metadata = context.metadata();
        let Some(now_ms) = controller.now_ms(&metadata) else { continue };
        let mut families = BTreeMap::new();
        let mut unwanted = Vec::new();
        let mut due = Vec::new();
        for range in patrol.next_ranges(&metadata).into_iter().filter(|it| it.sealed.tiered() > it.sealed.released()) {
            let Some(topic) = metadata.topic_by_id(range.topic) else { continue };
            let Some(tiering) = &topic.settings.tiering else {
                let tiered =
                    range.sealed.local().filter_map(|sealed| Some((sealed.segment.id, sealed.object.as_ref()?)));
                unwanted.extend(tiered.map(|(segment, object)| range.command(segment, Change::Untier(object.id.0))));
                continue;
            };
            let family = family_of(&mut families, &metadata, topic);
            let newer_bytes = family.map_or(0, |family| family.bytes_after(range));
            for sealed in past_local_retention(&metadata, range, tiering, newer_bytes, now_ms) {
                let is_needed = sealed.end == range.sealed_end()
                    && metadata.copies_of(sealed) > 0
                    && !context.runtime.sabotaged(Sabotage::ReleaseNeededTable);
                due.push((range, sealed, if is_needed { heirs(family, range) } else { Vec::new() }));
            }
        }
        controller.propose(unwanted).await;
        let written = written(context, &metadata, due.iter().flat_map(|(.., heirs)| heirs).copied()).await;
        due.retain(|(.., heirs)| heirs.iter().all(|heir| written.contains(heir)));
        let due = Vec::from_iter(due.into_iter().map(|(range, sealed, _)| (range, sealed)));
        if let Err(error) = release(controller, &metadata, &due).await {
            controller.note_store_failure("give up the local copies of tiered segments", &error);
        }
    }
}

/// A range's tiered segments whose local copies are too old or too many, or have all been lost. `newer_bytes` is the
/// size of its descendants.
pub(super) fn past_local_retention<'a>(
    metadata: &Metadata,
    range: &'a Range,
    tiering: &Tiering,
    newer_bytes: u64,
    now_ms: i64,
) -> Vec<&'a SealedSegment> {
    let mut bytes = newer_bytes;
    let past = range.sealed.local().filter(|sealed| {
        bytes += sealed.bytes;
        tiering.local_bytes.is_some_and(|limit| bytes > limit)
            || is_older(sealed.stored_at, tiering.local_age, now_ms)
            || metadata.copies_of(sealed) == 0
    });
    past.filter(|sealed| sealed.object.is_some()).collect()
}

async fn release(controller: &Controller, metadata: &Metadata, due: &[(&Range, &SealedSegment)]) -> Result<()> {
    if due.is_empty() {
        return Ok(());
    }
    sharing::check(&controller.context).await?;
    let checks = Vec::from_iter(due.iter().map(|&(range, sealed)| check(controller, metadata, range, sealed)));
    let mut checks = stream::iter(checks).buffered(REQUESTS_AT_ONCE);
    let mut commands = Vec::new();
    let mut outcome = Ok(());
    while outcome.is_ok()
        && let Some(checked) = checks.next().await
    {
        outcome = checked.map(|command| commands.push(command));
    }
    controller.propose(commands).await;
    outcome
}

/// The command that releases a segment or, if its object has been lost since it was verified, has it uploaded again.
async fn check(controller: &Controller, metadata: &Metadata, range: &Range, sealed: &SealedSegment) -> Result<Command> {
    let object: &SegmentObject = sealed.object.as_ref().expect("only a tiered segment is due");
    let name = metadata.object_name(ObjectKind::Segment, object.id);
    let change = match controller.context.runtime.objects().size_of(&name).await {
        Ok(size) if size == object.size() => Change::Release(object.id.0),
        // Whatever is left of the object is all that there is.
        Ok(_) | Err(ObjectError::Missing(_)) if metadata.copies_of(sealed) == 0 => Change::Release(object.id.0),
        Ok(_) | Err(ObjectError::Missing(_)) => {
            tracing::error!(object = name, "an object is missing or has the wrong size; it will be uploaded again");
            Change::Untier(object.id.0)
        }
        Err(error) => return Err(error.into()),
    };
    Ok(range.command(sealed.segment.id, change))
}
