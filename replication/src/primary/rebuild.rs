//! Rebuilds a range's producer table as of a sealed end (R6).
//!
//! With less than that, a retry would be stored twice. With more, the retry of a batch that died past the sealed end
//! would be acknowledged as a duplicate, and lost.

use rangelog_protocol::{Offset, Result};
use rangelog_runtime::{Runtime, Sabotage};
use tokio::time::Instant;

use super::{
    active::{Assignment, Inheritance, Predecessor},
    producers::{ProducerTable, Transactions},
};
use crate::{Replica, frame::Frame};

const READ_BYTES: usize = 1 << 20;

pub(super) async fn rebuild(runtime: &Runtime, replica: &Replica, assignment: &Assignment) -> Result<ProducerTable> {
    if let Some(predecessor) = &assignment.predecessor {
        let mut table = read(runtime, replica, predecessor).await?;
        if runtime.sabotaged(Sabotage::ForgetOpenTransactions) {
            table.transactions = Transactions::default();
        }
        return Ok(table);
    }
    let mut table = ProducerTable::default();
    if let Some(Inheritance { span, donors }) = &assignment.inheritance
        && !runtime.sabotaged(Sabotage::InheritNoProducers)
    {
        for (at, (ancestor, last)) in donors.iter().enumerate() {
            let mut inherited = read(runtime, replica, last).await?;
            // A donor may be the ancestor of a newer one, in which its transactions have ended since.
            let has_newer = |partition| donors[..at].iter().any(|((_, newer), _)| newer.has_partition(partition));
            let came_from_it = |partition| span.has_partition(partition) && !has_newer(partition);
            table.transactions.inherit(std::mem::take(&mut inherited.transactions), came_from_it);
            table.inherit(*span, *ancestor, inherited);
        }
    }
    Ok(table)
}

pub(super) async fn read(runtime: &Runtime, replica: &Replica, from: &Predecessor) -> Result<ProducerTable> {
    let Predecessor { segment, end, ref sources, .. } = *from;
    let mut table = ProducerTable::default();
    if runtime.sabotaged(Sabotage::DropProducerTable) {
        return Ok(table);
    }
    if let Some(kept) = &from.table {
        return ProducerTable::decode(kept, Instant::now());
    }
    let mut next = replica.last_table(segment, end, sources).await?;
    if from.is_rewritten {
        return ProducerTable::decode(&replica.read(segment, next, end, 1, sources).await?[0].table, Instant::now());
    }
    while next < end {
        next = replay(&mut table, replica.read(segment, next, end, READ_BYTES, sources).await?, next)?;
    }
    if runtime.sabotaged(Sabotage::ProducerTablePastSealedEnd) {
        let dead = replica.read(segment, end, Offset(u64::MAX), READ_BYTES, sources).await;
        replay(&mut table, dead.unwrap_or_default(), end)?;
    }
    Ok(table)
}

/// Carries `table` forward from `next` over `frames`, and returns the offset after them.
fn replay(table: &mut ProducerTable, frames: Vec<Frame>, mut next: Offset) -> Result<Offset> {
    let now = Instant::now();
    for frame in frames {
        if !frame.table.is_empty() {
            *table = ProducerTable::decode(&frame.table, now)?;
        }
        table.record(&frame.batch, frame.label, frame.batch.base_offset(), now);
        if let Some(transaction) = &frame.transaction {
            table.transactions.record(&frame.batch, frame.label, frame.batch.base_offset(), transaction, now);
        }
        next = frame.batch.end_offset();
    }
    Ok(next)
}
