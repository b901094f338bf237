//! `rangelog produce`. It succeeds only once every record is acknowledged, and otherwise says how many were.
//!
//! Three stages overlap, joined by bounded queues: a thread parses the input, `send` queues the records, and `count`
//! awaits their outcomes.

mod whole;

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read},
    mem,
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::{Context, bail};
use bytes::Bytes;
use clap::Args;
use rangelog_client::{Client, Compression, Delivery, Error, ErrorKind, Producer, Record};
use rangelog_protocol::lines::Input;
use rangelog_protocol::{
    topic::{TopicSettings, check_name},
    units::format_size,
};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Format, Target, lines, positive_duration};
use crate::commands::{progress, text::counted};

/// Records move between the stages in chunks of at most this many.
const CHUNK_RECORDS: usize = 4096;
const CHUNKS_AWAITED: usize = 64;

/// Records with the numbers of their lines, and what stopped the input after them, if anything did.
type Chunk = (Vec<(u64, Record)>, anyhow::Result<()>);

#[derive(Args)]
#[command(after_help = r#"A missing topic is created, unless the cluster forbids it.

Examples:
  echo hello | rangelog produce orders
  rangelog produce logs server.log --key web-1 --compression zstd
  echo '{"key":"k","value":"v","headers":[["h","1"]]}' | rangelog produce orders --format json
  echo '{"key":"tea","value":null}' | rangelog produce prices --format json    # a tombstone
  rangelog produce orders today.txt --transaction
  rangelog consume orders --format json | rangelog produce copy --format json"#)]
pub(crate) struct Produce {
    /// The topic
    topic: String,
    /// The file to read. The default, or -, is standard input
    file: Option<PathBuf>,
    /// The key of every record that has none. Records keep their order only within a key, or within a range
    #[arg(long)]
    key: Option<OsString>,
    /// Send every record to this range, whatever its key
    #[arg(long, value_name = "N")]
    range: Option<u32>,
    /// What a line is
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
    /// none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compression: Compression,
    /// Store all of the input or none of it. A pipe is first read to its end, into a temporary file
    #[arg(long, conflicts_with = "compression")]
    transaction: bool,
    /// The id to use, which aborts the transaction of any other producer that has it. The default is produce-RANDOM
    #[arg(long, value_name = "ID", requires = "transaction")]
    transactional_id: Option<String>,
    /// How long storing may take. The default is a minute, and a second more for each MiB of input
    #[arg(long, value_name = "DURATION", requires = "transaction", value_parser = positive_duration)]
    transaction_timeout: Option<Duration>,
    #[command(flatten)]
    target: Target,
}

#[derive(Default)]
struct Outcomes {
    stored: u64,
    in_doubt: u64,
    /// The first record that failed, by the number of its line.
    failure: Option<(u64, Error)>,
}

impl Produce {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        check_name(&self.topic)?;
        let client = self.target.client()?;
        if self.transaction {
            return self.store_whole(&client).await;
        }
        let input = Input::new(self.open_input()?, self.format.into());
        let (parsed, chunks) = mpsc::channel(1);
        thread::spawn(move || parse(input, &parsed));

        let (sent, deliveries) = mpsc::channel(CHUNKS_AWAITED);
        let failed = CancellationToken::new();
        // Counting goes first, so that a failure stops the sending before more records follow it.
        let (outcomes, sending) = futures::join!(count(deliveries, &failed), self.send(&client, chunks, sent, &failed));
        let cause = match (outcomes.failure, sending) {
            (Some((line, error)), _) => format!("line {line}: {error}"),
            (None, Err(error)) => format!("{error:#}"),
            (None, Ok(())) => return Ok(()),
        };
        let verb = if outcomes.stored == 1 { "was" } else { "were" };
        let stored = format!("{} {verb} stored", counted(outcomes.stored, "record"));
        match outcomes.in_doubt {
            0 => bail!("{cause}\n{stored}"),
            in_doubt => bail!("{cause}\n{stored}, and {in_doubt} more may have been"),
        }
    }

    /// `None` stands for standard input.
    fn open_file(&self) -> anyhow::Result<Option<File>> {
        let path = self.file.as_ref().filter(|path| path.as_os_str() != "-");
        let Some(path) = path else { return Ok(None) };
        anyhow::ensure!(!path.is_dir(), "{path:?} is a directory; name a file");
        File::open(path).map(Some).with_context(|| format!("cannot open {path:?}"))
    }

    fn open_input(&self) -> anyhow::Result<Box<dyn Read + Send>> {
        Ok(match self.open_file()? {
            Some(file) => match file.metadata().ok().filter(|found| found.is_file()) {
                Some(found) => Box::new(progress::of_bytes(found.len(), "producing").wrap_read(file)),
                None => Box::new(file),
            },
            None => Box::new(io::stdin()),
        })
    }

    /// Gives a record the key and the range that the flags name.
    fn addresser(&self) -> impl Fn(Record) -> Record {
        let key = self.key.clone().map(|key| Bytes::from(key.into_encoded_bytes()));
        move |mut record| {
            record.key = record.key.or_else(|| key.clone());
            record.range = self.range;
            record
        }
    }

    /// However it stops, every record that it has queued is passed on to be counted.
    async fn send(
        &self,
        client: &Client,
        mut chunks: mpsc::Receiver<Chunk>,
        sent: mpsc::Sender<Vec<(u64, Delivery)>>,
        failed: &CancellationToken,
    ) -> anyhow::Result<()> {
        let address = self.addresser();
        // A missing topic is left for the first good record to create, so that bad input changes nothing.
        let mut producer = match self.open_producer(client, false).await {
            Err(error) if error.kind() == ErrorKind::UnknownTopic && self.range.unwrap_or(0) == 0 => None,
            opened => Some(opened?),
        };
        while let Some((records, input)) = failed.run_until_cancelled(chunks.recv()).await.flatten() {
            let mut deliveries = Vec::with_capacity(records.len());
            let sending = async {
                for (line, record) in records {
                    let delivery = self.send_one(client, &mut producer, address(record)).await;
                    deliveries.push((line, delivery.with_context(|| format!("line {line}"))?));
                }
                input
            };
            let sending = tokio::select! {
                biased;
                () = failed.cancelled() => Ok(()),
                sending = sending => sending,
            };
            _ = sent.send(deliveries).await;
            sending?;
        }
        Ok(())
    }

    async fn send_one(
        &self,
        client: &Client,
        producer: &mut Option<Producer>,
        record: Record,
    ) -> anyhow::Result<Delivery> {
        let producer = match producer {
            Some(producer) => producer,
            None => {
                let size = record.stored_len()?;
                let limit = TopicSettings::default().max_message_bytes;
                if size as u64 > limit {
                    let limit = format_size(limit);
                    bail!(
                        "the record takes {size} bytes; create the topic with a max.message.bytes above {limit} first"
                    );
                }
                producer.insert(self.open_producer(client, true).await?)
            }
        };
        Ok(producer.send(record).await?)
    }

    async fn open_producer(&self, client: &Client, create: bool) -> Result<Producer, Error> {
        client.producer(&self.topic).create_topic(create).compression(self.compression).open().await
    }
}

/// Passes records on before it would wait for input, so that a line typed by hand is stored at once.
fn parse(mut input: Input<impl Read>, parsed: &mpsc::Sender<Chunk>) {
    let mut records = Vec::new();
    let ended = loop {
        match input.next_record() {
            Ok(Some((number, line))) => records.push((number, lines::record(line))),
            ended => break ended.map(drop).map_err(Into::into),
        }
        let is_due = records.len() == CHUNK_RECORDS || !input.has_more_at_hand();
        if is_due && parsed.blocking_send((mem::take(&mut records), Ok(()))).is_err() {
            return;
        }
    };
    _ = parsed.blocking_send((records, ended));
}

async fn count(mut deliveries: mpsc::Receiver<Vec<(u64, Delivery)>>, failed: &CancellationToken) -> Outcomes {
    let mut outcomes = Outcomes::default();
    while let Some(chunk) = deliveries.recv().await {
        for (line, delivery) in chunk {
            match delivery.await {
                Ok(_) => outcomes.stored += 1,
                Err(error) => {
                    outcomes.in_doubt += u64::from(error.kind() == ErrorKind::OutcomeUnknown);
                    outcomes.failure.get_or_insert((line, error));
                    failed.cancel();
                }
            }
        }
    }
    outcomes
}
