//! `rangelog produce --transaction`. It stores all of its input or none, and says which.
//!
//! The transaction begins only once all of the input is at hand. So a slow pipe holds no reader back, and the timeout,
//! which is how long a command that has been killed does, can be short.

use std::{
    env,
    fs::File,
    hash::{BuildHasher, RandomState},
    io::{self, Read, Seek},
    thread,
    time::Duration,
};

use anyhow::{Context, anyhow, bail};
use rangelog_client::{Client, ErrorKind, Transaction};
use rangelog_protocol::transaction::MAX_TIMEOUT;
use tokio::{sync::mpsc, time::timeout};

use super::{Chunk, Input, Produce, parse};
use crate::commands::{process::StopRequests, progress};

const LEAST_TIMEOUT: Duration = Duration::from_secs(60);
/// The default timeout lets the cluster be as slow as this.
const LEAST_BYTES_PER_SECOND: u64 = 1 << 20;
/// An abort only spares readers the wait for the timeout, so it is not worth keeping the user waiting for long.
const ABORT_PATIENCE: Duration = Duration::from_secs(10);
const NOTHING_STORED: &str = "no record was stored";
const MORE_TIME: &str = "if it timed out, raise --transaction-timeout";

impl Produce {
    pub(super) async fn store_whole(&self, client: &Client) -> anyhow::Result<()> {
        let file = match self.open_file()? {
            Some(file) if file.metadata().is_ok_and(|found| found.is_file()) => file,
            Some(pipe) => spooled(pipe)?,
            None => spooled(io::stdin())?,
        };
        let bytes = file.metadata()?.len();
        let input = Input::new(progress::of_bytes(bytes, "producing").wrap_read(file), self.format.into());
        let (parsed, chunks) = mpsc::channel(1);
        thread::spawn(move || parse(input, &parsed));

        let id = self.transactional_id.clone().unwrap_or_else(random_id);
        let allowed = self.transaction_timeout.unwrap_or_else(|| timeout_for(bytes));
        let mut producer = client.transactional_producer(&id).timeout(allowed).open().await?;
        let mut transaction = producer.begin().await?;
        // Not earlier: Ctrl-C ends a pipe's writer too, and what that had written would pass for the whole input.
        let mut stop = StopRequests::listen()?;
        let sent = tokio::select! {
            biased;
            () = stop.next() => Err(anyhow!("stopped")),
            sent = self.send_all(&mut transaction, chunks) => sent,
        };
        if let Err(cause) = sent {
            match timeout(ABORT_PATIENCE, transaction.abort()).await {
                _ if cause.downcast_ref().is_some_and(is_fencing) => bail!("{cause:#}\n{NOTHING_STORED}; {MORE_TIME}"),
                Ok(Ok(())) => bail!("{cause:#}\n{NOTHING_STORED}"),
                _ => {
                    bail!("{cause:#}\n{NOTHING_STORED}; if {id:?} holds readers back, see `rangelog transaction abort`")
                }
            }
        }
        match transaction.commit().await {
            Ok(()) => Ok(()),
            Err(error) if error.kind() == ErrorKind::OutcomeUnknown => {
                bail!("{error}\nall records were stored or none; `rangelog transaction describe {id:?}` says which")
            }
            Err(error) if is_fencing(&error) => bail!("{error}\n{NOTHING_STORED}; {MORE_TIME}"),
            Err(error) => bail!("{error}\n{NOTHING_STORED}"),
        }
    }

    async fn send_all(
        &self,
        transaction: &mut Transaction<'_>,
        mut chunks: mpsc::Receiver<Chunk>,
    ) -> anyhow::Result<()> {
        let address = self.addresser();
        while let Some((records, input)) = chunks.recv().await {
            // Before the records are sent, so that a short input with a bad line leaves no trace.
            input?;
            for (line, record) in records {
                transaction.send(&self.topic, address(record)).await.with_context(|| format!("by line {line}"))?;
            }
        }
        Ok(transaction.flush().await?)
    }
}

/// The file has no name, so it goes with the process however that ends.
fn spooled(mut pipe: impl Read) -> anyhow::Result<File> {
    let mut spool = || -> io::Result<File> {
        let mut file = tempfile::tempfile()?;
        io::copy(&mut pipe, &mut file)?;
        file.rewind().map(|()| file)
    };
    let folder = env::temp_dir();
    spool().with_context(|| {
        format!("cannot copy the input to {folder:?}; name a file, or set TMPDIR to a directory with room")
    })
}

fn is_fencing(error: &rangelog_client::Error) -> bool {
    error.kind() == ErrorKind::ProducerFenced
}

fn random_id() -> String {
    format!("produce-{:016x}", RandomState::new().hash_one(()))
}

fn timeout_for(bytes: u64) -> Duration {
    (LEAST_TIMEOUT + Duration::from_secs(bytes / LEAST_BYTES_PER_SECOND)).min(MAX_TIMEOUT)
}
