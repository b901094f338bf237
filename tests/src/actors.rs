//! What the producers, readers and workers of every workload have in common.

use std::time::Duration;

use rand::{rngs::StdRng, seq::IndexedRandom};
use rangelog_client::{ReaderBuilder, Result, StoredRecord};
use tokio::{task::JoinSet, time::sleep};

pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Stops tasks that were to run for ever. If one has ended by itself, it panics and says that `who` died.
pub(crate) async fn halt(actors: &mut JoinSet<()>, who: &str) {
    actors.abort_all();
    while let Some(ended) = actors.join_next().await {
        assert!(ended.is_err_and(|error| error.is_cancelled()), "{who} died");
    }
}

/// Tries until it works, however long that takes.
pub(crate) async fn persist<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}

/// Every record from the reader's start to the end.
pub async fn read_all(reader: ReaderBuilder) -> Result<Vec<StoredRecord>> {
    let mut reader = reader.open().await?;
    let mut records = Vec::new();
    while let Some(record) = reader.next().await? {
        records.push(record);
    }
    Ok(records)
}

pub(crate) fn one_of<T: Copy>(random: &mut StdRng, choices: &[T]) -> T {
    *choices.choose(random).expect("there are choices")
}

/// One of these numbers of milliseconds.
pub(crate) fn milliseconds(random: &mut StdRng, choices: &[u64]) -> Duration {
    Duration::from_millis(one_of(random, choices))
}
