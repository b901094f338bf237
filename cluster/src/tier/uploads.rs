//! Puts uploads on their list before they begin, and abandons those that end in any way but by being adopted (S1, S2).

use std::{sync::Arc, time::Duration};

use rangelog_peer::{
    ObjectId, ObjectKind,
    messages::control::{BeginUploads, Command, NoteMultipart, ObjectIds, StoredKind, Upload, tier_command::Change},
};
use rangelog_protocol::{ErrorKind, Result};
use tokio::time::sleep;

use crate::{context::Context, metadata::tier_command};

const JANITOR_INTERVAL: Duration = Duration::from_secs(1);
/// The most objects that one command names.
pub(crate) const OBJECTS_PER_COMMAND: usize = 4096;

/// The right to store some objects. Once it is dropped, those that no segment or topic has adopted are deleted.
pub struct Uploads {
    context: Arc<Context>,
    ticket: u64,
    /// Each object's id, and its name in the store.
    pub objects: Vec<(ObjectId, String)>,
}

impl Uploads {
    pub(crate) async fn begin(context: &Arc<Context>, kind: ObjectKind, count: usize) -> Result<Self> {
        let ticket = context.runtime.random();
        context.upload_tickets.lock().insert(ticket);
        let mut uploads = Self { context: context.clone(), ticket, objects: Vec::new() };
        let unused = context.metadata().next_object_id();
        let upload = Upload {
            kind: StoredKind::from(kind).into(),
            node: context.me().0,
            run: context.run().0,
            ticket,
            ..Upload::default()
        };
        let begin = BeginUploads { upload: Some(upload), count: count as u32 };
        context.propose(vec![tier_command(Change::Begin(begin))]).await?;
        // A proposal that was repeated has been given more ids than it needs, and the rest are abandoned with these.
        let metadata = context.metadata();
        let given = metadata.uploads_from(unused).filter(|upload| upload.ticket == ticket).take(count);
        uploads.objects = given.map(|upload| (upload.id, metadata.object_name(kind, upload.id))).collect();
        let has_all = uploads.objects.len() == count;
        has_all.then_some(uploads).ok_or_else(|| ErrorKind::Unavailable.error("the upload was given up at once"))
    }

    /// Records what it takes to delete an object's parts. No part may be sent before this has returned.
    pub async fn note_multipart(&self, object: ObjectId, multipart: &str) -> Result<()> {
        let note = NoteMultipart { object: object.0, multipart: multipart.to_owned() };
        self.context.propose(vec![tier_command(Change::NoteMultipart(note))]).await
    }
}

impl Drop for Uploads {
    fn drop(&mut self) {
        self.context.upload_tickets.lock().remove(&self.ticket);
    }
}

/// Abandons this run's uploads that nothing is working on. The controller does the same for the runs that are over.
pub(crate) async fn abandon_ended(context: Arc<Context>) {
    loop {
        sleep(JANITOR_INTERVAL).await;
        let metadata = context.metadata();
        let working = context.upload_tickets.lock().clone();
        let own = metadata.uploads_from(ObjectId(0)).filter(|it| (it.node, it.run) == (context.me(), context.run()));
        let ended = own.filter(|upload| !working.contains(&upload.ticket)).map(|upload| upload.id);
        if let Some(command) = abandon(ended) {
            // If this fails, they are still on the list at the next turn.
            _ = context.propose(vec![command]).await;
        }
    }
}

/// The command that makes garbage of the first of these uploads, if there are any.
pub(crate) fn abandon(uploads: impl Iterator<Item = ObjectId>) -> Option<Command> {
    let objects = Vec::from_iter(uploads.take(OBJECTS_PER_COMMAND).map(|id| id.0));
    (!objects.is_empty()).then(|| tier_command(Change::Abandon(ObjectIds { objects })))
}
