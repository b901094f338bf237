//! What an operator asks of a log's transactions and producers.

use rangelog_cluster::Range;
use rangelog_peer::{OpenTransaction, messages::KnownProducer};
use rangelog_protocol::{FormatLevel, Result};

use super::{PATIENCE, ReadPath};
use crate::{Log, retry::Retry, topics::deleted, transactions::Inquiry};

/// A producer that a log remembers.
#[derive(Clone, Debug)]
pub struct LogProducer {
    /// Its id, its epoch and its last batch.
    pub known: KnownProducer,
    /// Its transaction there.
    pub open: Option<OpenTransaction>,
}

impl ReadPath {
    /// The transaction that holds back the readers of a range, if there is one. No node is asked if the horizon shows none.
    pub async fn oldest_open_transaction(&self, range: &Range) -> Result<Option<OpenTransaction>> {
        if self.horizons.get(range.id).is_some_and(|horizon| horizon.is_settled) {
            return Ok(None);
        }
        let index = &self.prober.index;
        let open = match (&range.active, range.sealed.last()) {
            (Some(active), _) => index.ask(active, Inquiry::Open).await?.open,
            (None, Some(last)) => {
                index.outcomes(&self.cluster.metadata(), last.segment, Inquiry::Open).await?.open().cloned().collect()
            }
            (None, None) => Vec::new(),
        };
        Ok(open.into_iter().min_by_key(|open| (open.range_first, open.transaction.began_ms)))
    }

    /// The idempotent and transactional producers that a log remembers, by id.
    pub async fn producers(&self, log: Log) -> Result<Vec<LogProducer>> {
        self.cluster.metadata().require_level(FormatLevel::TWO, "describing producers")?;
        let partition = if let Log::Partition(_, number) = log { Some(number) } else { None };
        let mut retry = Retry::within(PATIENCE, &self.cluster);
        let active = loop {
            let metadata = self.cluster.metadata();
            let active = log.newest_range(&metadata).and_then(|range| range.active.as_ref()).ok_or_else(deleted)?;
            match self.prober.index.ask(active, Inquiry::Producers).await {
                Err(_) if retry.pause().await => {}
                answer => break answer?,
            }
        };
        let open_of =
            |producer| active.open.iter().find(|it| (it.writer.producer, it.writer.partition) == (producer, partition));
        // A native producer's batches are numbered by range, so its transaction is all that a partition has of it.
        let own = active.producers.iter().filter(|it| it.partition == partition || open_of(it.producer).is_some());
        let mut producers =
            Vec::from_iter(own.map(|&known| LogProducer { known, open: open_of(known.producer).cloned() }));
        producers.sort_by_key(|it| (it.known.producer, it.known.partition != partition));
        producers.dedup_by_key(|it| it.known.producer);
        Ok(producers)
    }
}
