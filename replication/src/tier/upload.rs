//! Makes an object of a sealed segment.
//!
//! Promise (S1): an object is reported only once all of it has been read back from the store, and found to be what was
//! sent. No more than a part of it is in memory at a time.

use bytes::{Bytes, BytesMut};
use rangelog_peer::{NodeId, ObjectId, SegmentObject, SegmentRef};
use rangelog_protocol::{ErrorKind, Offset, Result, checksum};
use rangelog_runtime::{
    Sabotage,
    objects::{Multipart, ObjectStore},
};
use tokio::time::sleep;

use crate::{
    Replica,
    store::{Index, Read, Slice},
};

const READ_BYTES: usize = 1 << 20;

impl Replica {
    /// Stores the frames below `end`, and their index, as the object that has this id and name. If that takes several
    /// parts, and the store needs an id to delete them, `note_multipart` is given it before any is sent (S2).
    pub async fn upload<F: Future<Output = Result<()>>>(
        &self,
        segment: SegmentRef,
        end: Offset,
        sources: &[NodeId],
        (id, name): &(ObjectId, String),
        note_multipart: impl Fn(String) -> F,
    ) -> Result<SegmentObject> {
        let runtime = &self.tier.0.runtime;
        let store = &**runtime.objects();
        let mut writer =
            Writer { store, name, note_multipart, unsent: BytesMut::new(), multipart: None, sums: Vec::new() };
        let mut index = Index::new(segment);
        while index.covered.offset < end {
            let from = index.covered;
            let read = Read { segment, from: from.offset, until: end, max_bytes: READ_BYTES, is_patient: true };
            let (slice, pause) = self.read_from_nodes(read, sources).await?;
            assert_eq!(slice.from.offset, from.offset, "a read of {segment:?} from a boundary began elsewhere");
            // Another node's answer does not say where in the segment its frames lie.
            let slice = Slice { from, ..slice };
            index.extend(&slice);
            writer.write(&slice.bytes).await?;
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
        let encoded = index.encode();
        writer.write(&encoded).await?;
        let sums = writer.finish().await?;
        let frames_len = index.covered.position;
        let object =
            SegmentObject { id: *id, frames_len, index_len: encoded.len() as u32, index_checksum: checksum(&encoded) };
        if !runtime.sabotaged(Sabotage::SkipVerifyingUpload) {
            verify(store, name, object.size(), &sums).await?;
        }
        runtime.counter("rangelog_tier_uploaded_bytes_total").increment(object.size());
        Ok(object)
    }
}

struct Writer<'a, N> {
    store: &'a dyn ObjectStore,
    name: &'a str,
    note_multipart: N,
    unsent: BytesMut,
    multipart: Option<Box<dyn Multipart>>,
    /// The checksum of each part.
    sums: Vec<u32>,
}

impl<F: Future<Output = Result<()>>, N: Fn(String) -> F> Writer<'_, N> {
    async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.unsent.extend_from_slice(bytes);
        while self.unsent.len() > self.store.part_bytes() {
            let part = self.take(self.store.part_bytes());
            let multipart = match &mut self.multipart {
                Some(multipart) => multipart,
                unbegun => {
                    let multipart = unbegun.insert(self.store.put_in_parts(self.name).await?);
                    if let Some(id) = multipart.id().map(str::to_owned) {
                        (self.note_multipart)(id).await?;
                    }
                    multipart
                }
            };
            multipart.add(part).await?;
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<Vec<u32>> {
        let rest = self.take(self.unsent.len());
        match &mut self.multipart {
            Some(multipart) => {
                multipart.add(rest).await?;
                multipart.finish().await?;
            }
            None => self.store.put(self.name, rest).await?,
        }
        Ok(self.sums)
    }

    fn take(&mut self, len: usize) -> Bytes {
        let part = self.unsent.split_to(len).freeze();
        self.sums.push(checksum(&part));
        part
    }
}

async fn verify(store: &dyn ObjectStore, name: &str, size: u64, sums: &[u32]) -> Result<()> {
    let part_bytes = store.part_bytes();
    for (start, &sum) in (0..size).step_by(part_bytes).zip(sums) {
        let part = store.get(name, Some(start..size.min(start + part_bytes as u64))).await?;
        if checksum(&part) != sum {
            return Err(ErrorKind::Unavailable.error(format!("object {name} came back from {store} with other bytes")));
        }
    }
    Ok(())
}
