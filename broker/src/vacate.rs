//! Frees the disks of segments that are kept only for their producer table.
//!
//! A range's last segment outlives its records until the next one has a table of its own (R6). A range that is idle, or
//! whose disks are full, writes none. So one holder of the segment reads the table, and puts it into the metadata in the
//! place of all the copies.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rangelog_cluster::{Cluster, Metadata, SealedSegment};
use rangelog_peer::{NodeId, RangeId, SegmentRef};
use rangelog_protocol::FormatLevel;
use rangelog_replication::Primary;
use tokio::time::sleep;

use crate::duties::predecessor;

/// A segment is left alone for one of these, in which that of a busy range goes by itself.
const INTERVAL: Duration = Duration::from_secs(1);
/// Every node keeps the metadata in memory, and a larger entry would hold up heartbeats. It is over 5,000 producers.
const MAX_TABLE_BYTES: usize = 1 << 20;
/// The most for all tables together, but for those that other nodes propose at the same moment.
const MAX_KEPT_BYTES: usize = 32 << 20;
const SEGMENTS_PER_PROPOSAL: usize = 64;

pub(crate) async fn run(cluster: Cluster, primary: Primary) {
    let mut survey = Survey::default();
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
    /// Those that still have copies.
    spent: BTreeMap<RangeId, Spent>,
    /// The size of the others' tables.
    kept_bytes: usize,
}

struct Spent {
    segment: SegmentRef,
    /// The size of its table once that has been read, so that one which does not fit is not read again and again.
    table_bytes: usize,
}

impl Survey {
    fn follow(&mut self, metadata: Arc<Metadata>) {
        for range in metadata.changed_ranges(&self.metadata) {
            let kept =
                |of| spent(of, range).and_then(|sealed| sealed.producers.as_ref()).map_or(0, |table| table.len());
            self.kept_bytes = self.kept_bytes - kept(&self.metadata) + kept(&metadata);
            match spent(&metadata, range).filter(|sealed| sealed.producers.is_none()) {
                Some(sealed) => _ = self.spent.insert(range, Spent { segment: sealed.segment, table_bytes: 0 }),
                None => _ = self.spent.remove(&range),
            }
        }
        self.metadata = metadata;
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
            let is_alive = |&&holder: &&NodeId| self.metadata.member(holder).is_some_and(|member| member.alive);
            if known.table_bytes > room || sealed.holders.iter().find(is_alive) != Some(&me) {
                continue;
            }
            match primary.read_table(&predecessor(&self.metadata, sealed)).await {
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
