//! Deletes the objects that are on the list of garbage, and only then takes them off it (S2).
//!
//! An object waits for `tier.delete_delay` first. By then no request that would store it is still on its way, and no
//! reader is in the middle of it.

use futures::{StreamExt, stream};
use rangelog_peer::{
    ObjectId,
    messages::control::{GarbageList, tier_command::Change},
};
use rangelog_protocol::Result;
use rangelog_runtime::Sabotage;
use tokio::time::sleep;

use super::Controller;
use crate::{
    Metadata,
    metadata::{Garbage, tier_command},
    tier::{
        REQUESTS_AT_ONCE, sharing,
        uploads::{OBJECTS_PER_COMMAND, abandon},
    },
};

pub(super) async fn run(controller: &Controller) {
    let context = &controller.context;
    let delay_ms = context.config.object_delete_delay.as_millis() as i64;
    loop {
        let metadata = context.metadata();
        // A node that only looks dead may wake and finish its upload, so that stays on the list until the run is over.
        let uploads = metadata.uploads_from(ObjectId(0));
        let orphans = uploads.filter(|upload| metadata.member(upload.node).is_none_or(|it| it.run != upload.run));
        controller.propose(Vec::from_iter(abandon(orphans.map(|upload| upload.id)))).await;

        let lone = metadata.lone_landmark().map(|landmark| tier_command(Change::DiscardLandmark(landmark.0)));
        controller.propose(Vec::from_iter(lone)).await;

        let cutoff_ms = controller.now_ms(&metadata).map_or(i64::MIN, |now_ms| now_ms - delay_ms);
        let due = Vec::from_iter(metadata.garbage_before(cutoff_ms).take(OBJECTS_PER_COMMAND));
        let outcome = delete(controller, &metadata, &due).await;
        if let Err(error) = &outcome {
            controller.note_store_failure("delete objects", error);
        }
        if outcome.is_err() || due.len() < OBJECTS_PER_COMMAND {
            sleep(context.config.retention_interval).await;
        }
    }
}

async fn delete(controller: &Controller, metadata: &Metadata, due: &[&Garbage]) -> Result<()> {
    if due.is_empty() {
        return Ok(());
    }
    // A deletion from the wrong store would succeed.
    sharing::check_own(&controller.context, metadata.landmark().as_deref()).await?;
    let mut deleted = GarbageList::default();
    let mut outcome = Ok(());
    // One that cannot be deleted holds up no other. Only a piece that fails altogether shows that the store is down.
    for piece in due.chunks(16 * REQUESTS_AT_ONCE) {
        let deletions = Vec::from_iter(piece.iter().map(|garbage| delete_one(controller, metadata, garbage)));
        let outcomes: Vec<_> = stream::iter(deletions).buffered(REQUESTS_AT_ONCE).collect().await;
        let is_down = outcomes.iter().all(Result::is_err);
        for (&garbage, result) in piece.iter().zip(outcomes) {
            outcome = result.map(|()| deleted.garbage.push(garbage.into())).and(outcome);
        }
        if is_down {
            break;
        }
    }
    if !deleted.garbage.is_empty() {
        controller.propose(vec![tier_command(Change::Forget(deleted))]).await;
    }
    outcome
}

async fn delete_one(controller: &Controller, metadata: &Metadata, garbage: &Garbage) -> Result<()> {
    let runtime = &controller.context.runtime;
    if runtime.sabotaged(Sabotage::ForgetLostUploads) && garbage.multipart.is_some() {
        return Ok(());
    }
    let name = metadata.object_name(garbage.kind, garbage.id);
    match runtime.objects().delete(&name, garbage.multipart.as_deref()).await {
        Err(_) if runtime.sabotaged(Sabotage::IgnoreFailedDeletion) => Ok(()),
        outcome => Ok(outcome?),
    }
}
