//! Holds the files on the nodes' disks against the metadata, to show that replacements leave nothing behind (X2).

use std::{collections::BTreeSet, time::Duration};

use rangelog_peer::SegmentRef;

use super::{Host, PATIENCE, Simulation};

/// A check reads every file, which is too much for each tick.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
const FILE_HEADER_LEN: usize = 44;

/// Where a node keeps its copy of a segment.
pub fn path_of(segment: SegmentRef) -> String {
    format!("segments/{}-{}-{}.log", segment.range, segment.id, segment.base)
}

impl Simulation {
    /// The size of a node's file of a segment, if it has one.
    pub fn file_size(&self, node: Host, segment: SegmentRef) -> Option<u64> {
        self.disk(node).inspect().open(&path_of(segment)).and_then(|file| file.size()).ok()
    }

    /// Lets time pass until nothing is staged, no node has a file of a segment that is gone, and all replicas of each
    /// sealed segment have the same bytes. Says what is amiss if that never comes about.
    pub fn run_until_tidy(&mut self) -> Result<(), String> {
        let deadline = self.now() + PATIENCE / 2;
        loop {
            match self.check_copies() {
                Err(_) if self.now() < deadline => self.run_for(CHECK_INTERVAL),
                verdict => return verdict,
            }
        }
    }

    fn check_copies(&self) -> Result<(), String> {
        let metadata = self.metadata();
        let mut paths = BTreeSet::new();
        for range in metadata.ranges() {
            if let Some(staged) = &range.replacement {
                return Err(format!("{staged:?} is still staged"));
            }
            paths.extend(range.active.iter().map(|active| path_of(active.segment)));
            for sealed in range.sealed.iter().filter(|sealed| !sealed.is_released()) {
                let path = path_of(sealed.segment);
                let nodes = self.labels(&sealed.replicas);
                // A crash may leave an append that was never acknowledged in a file, past the segment's end (R5).
                let live_len = FILE_HEADER_LEN + sealed.bytes as usize;
                let read =
                    |&node: &Host| Some(self.disk(node).inspect().read_whole(&path).ok()??.get(..live_len)?.to_vec());
                let copies = BTreeSet::from_iter(nodes.iter().map(read));
                if copies.len() > 1 || copies.contains(&None) {
                    return Err(format!("nodes {nodes:?} do not all have the same bytes in {path}"));
                }
                paths.insert(path);
            }
        }
        for node in self.nodes() {
            let mut files = self.disk(node).files().into_iter().map(|(path, _)| path);
            let is_left =
                |path: &String| path.starts_with("segments/") && !paths.contains(&path.replace("index", "log"));
            if let Some(path) = files.find(is_left) {
                return Err(format!("node {node} still has {path}"));
            }
        }
        Ok(())
    }
}
