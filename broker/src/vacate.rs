//! Frees the disks of segments that are kept only for their producer table.
//!
//! A range's last sealed segment is kept after its records expire, until the next segment has a producer table of its
//! own (R6). A range that is idle, or whose disks are full, writes none. So one node reads the table and puts it into
//! the metadata, after which all the copies, and the segment's object, can be deleted.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rangelog_cluster::{Cluster, Metadata, SealedSegment, Sweep};
use rangelog_peer::{NodeId, RangeId, SegmentRef};
use rangelog_protocol::FormatLevel;
use rangelog_replication::Primary;
use tokio::time::sleep;

use crate::sources::predecessor;

/// A spent segment is left alone for one interval, in which a busy range writes a new table and so frees it anyway.
const INTERVAL: Duration = Duration::from_secs(1);
/// The largest table that goes into the metadata, enough for over 5,000 producers. Every node keeps the metadata in
/// memory, and a larger Raft entry would hold up heartbeats.
const MAX_TABLE_BYTES: usize = 1 << 20;
/// The limit for all tables together. Tables that other nodes propose at the same moment may overshoot it.
const MAX_KEPT_BYTES: usize = 32 << 20;
const SEGMENTS_PER_PROPOSAL: usize = 64;

pub(crate) async fn run(cluster: Cluster, primary: Primary) {
    let mut survey = Survey::of(cluster.metadata()).await;
    loop {
        let due = Vec::from_iter(survey.spent.values().map(|spent| spent.segment));
        sleep(INTERVAL).await;
        survey.follow(cluster.metadata());
        if survey.metadata.format_level() < FormatLevel::TWO {
            continue;
        }
        let mut due = due.into_iter().peekable();
        while due.peek().is_some() {
            let tables = survey.read_tables(&mut due, cluster.me(), &primary).await;
            if tables.is_empty() {
                continue;
            }
            if let Err(error) = cluster.vacate(tables).await {
                tracing::debug!(%error, "cannot vacate expired segments yet");
                break;
            }
            survey.follow(cluster.metadata());
        }
    }
}

/// The segments that lie wholly before the start of their range, kept up to date at the cost of what changes.
#[derive(Default)]
struct Survey {
    metadata: Arc<Metadata>,
    /// The spent segments that still have copies.
    spent: BTreeMap<RangeId, Spent>,
    /// The total size of the tables that the metadata already holds.
    kept_bytes: usize,
}

struct Spent {
    segment: SegmentRef,
    /// The size of its table once that has been read, so that one which does not fit is not read again and again.
    table_bytes: usize,
}

impl Survey {
    async fn of(metadata: Arc<Metadata>) -> Self {
        let mut survey = Self::default();
        Sweep::visit_all(&metadata, |range| survey.note(range.id, None, range.spent_segment())).await;
        Self { metadata, ..survey }
    }

    fn follow(&mut self, metadata: Arc<Metadata>) {
        let before = std::mem::replace(&mut self.metadata, metadata.clone());
        for range in metadata.changed_ranges(&before) {
            self.note(range, spent(&before, range), spent(&metadata, range));
        }
    }

    fn note(&mut self, range: RangeId, was: Option<&SealedSegment>, is: Option<&SealedSegment>) {
        let kept = |spent: Option<&SealedSegment>| spent.and_then(|it| it.producers.as_ref()).map_or(0, |it| it.len());
        self.kept_bytes = self.kept_bytes - kept(was) + kept(is);
        match is.filter(|sealed| sealed.producers.is_none()) {
            Some(sealed) => _ = self.spent.insert(range, Spent { segment: sealed.segment, table_bytes: 0 }),
            None => _ = self.spent.remove(&range),
        }
    }

    /// Takes segments from `due` until there are enough tables for one proposal.
    async fn read_tables(
        &mut self,
        due: &mut impl Iterator<Item = SegmentRef>,
        me: NodeId,
        primary: &Primary,
    ) -> Vec<(SegmentRef, Vec<u8>)> {
        let mut tables = Vec::new();
        let mut bytes = 0;
        while tables.len() < SEGMENTS_PER_PROPOSAL
            && bytes < MAX_TABLE_BYTES
            && let Some(segment) = due.next()
        {
            let room = MAX_TABLE_BYTES.min(MAX_KEPT_BYTES.saturating_sub(self.kept_bytes + bytes));
            let Some(known) = self.spent.get_mut(&segment.range).filter(|it| it.segment == segment) else { continue };
            let sealed = spent(&self.metadata, segment.range).expect("the survey follows this metadata");
            let reader = self.metadata.live_holders(sealed).next();
            let reader = reader.or_else(|| self.metadata.writer_for(sealed).filter(|_| sealed.is_released()));
            if known.table_bytes > room || reader != Some(me) {
                continue;
            }
            match primary.read_table(&predecessor(&self.metadata, sealed), Vec::new()).await {
                Ok(table) if table.len() > room => known.table_bytes = table.len(),
                Ok(table) => {
                    bytes += table.len();
                    tables.push((segment, table));
                }
                Err(error) => tracing::debug!(segment = %segment.id, %error, "cannot read a producer table yet"),
            }
        }
        tables
    }
}

fn spent(metadata: &Metadata, range: RangeId) -> Option<&SealedSegment> {
    metadata.range(range)?.spent_segment()
}
