//! A manifest as an object: the control plane's envelope, around a `Manifest` message.

use bytes::Bytes;
use prost::Message;
use rangelog_peer::messages::control::Manifest;
use rangelog_protocol::{ErrorKind, FormatLevel, Result};
use rangelog_runtime::objects::ObjectStore;

use crate::files::Envelope;

const ENVELOPE: Envelope = Envelope { path: "a manifest", magic: *b"RLMANFST" };

pub(crate) fn encode(manifest: &Manifest) -> Bytes {
    ENVELOPE.wrap(FormatLevel::TWO, &manifest.encode_to_vec()).into()
}

pub(crate) async fn read(store: &dyn ObjectStore, name: &str) -> Result<Manifest> {
    let decoded = ENVELOPE.decode(&store.get(name, None).await?);
    decoded.map(|(_, manifest)| manifest).map_err(|error| {
        let fault = if error.kind() == ErrorKind::Damaged { "is damaged" } else { "was written by a newer release" };
        error.kind().error(format!("object {name} in the object store {store} {fault}"))
    })
}
