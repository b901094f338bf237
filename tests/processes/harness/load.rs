//! A steady stream of numbered records through `rangelog produce`, and the proof that none was lost.

use std::{
    collections::BTreeMap,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use serde_json::Value;

use super::{Cli, PATIENCE, Process, eventually};

const KEYS: u64 = 16;
/// The gap between records: short enough that a fault finds some in flight.
const PACE: Duration = Duration::from_millis(2);
/// The load ends by itself after this many, whatever becomes of its test.
const MAX_RECORDS: u64 = 200_000;

pub struct Load {
    cli: Cli,
    topic: String,
    producer: Process,
    fed: Arc<AtomicU64>,
    stop: mpsc::Sender<()>,
    feeder: JoinHandle<()>,
}

impl Load {
    /// Creates a topic of six ranges, produces to it, and waits until records are being committed.
    #[track_caller]
    pub fn start(cli: Cli, topic: &str) -> Self {
        cli.run(&format!("topic create {topic} --ranges 6 --set segment.bytes=64KiB")).success();
        let patience = PATIENCE.as_secs();
        let mut producer =
            Process::spawn(&mut cli.command(&format!("produce {topic} --format json --timeout {patience}s")));
        let mut stdin = producer.stdin();
        let fed = Arc::new(AtomicU64::new(0));
        let (stop, stopped) = mpsc::channel();
        let count = fed.clone();
        let feeder = thread::spawn(move || {
            for number in 0..MAX_RECORDS {
                let line = format!("{{\"key\":\"k{}\",\"value\":\"{number:0>200}\"}}\n", number % KEYS);
                if stopped.recv_timeout(PACE) != Err(RecvTimeoutError::Timeout)
                    || stdin.write_all(line.as_bytes()).is_err()
                {
                    return;
                }
                count.fetch_add(1, Ordering::Relaxed);
            }
        });
        let mut load = Self { cli, topic: topic.to_owned(), producer, fed, stop, feeder };
        load.wait_for_progress();
        load
    }

    /// Waits until more is committed than had been sent before this call.
    #[track_caller]
    pub fn wait_for_progress(&mut self) {
        let wanted = self.fed.load(Ordering::Relaxed) + 10 * KEYS;
        eventually(&format!("{wanted} records are committed"), || {
            assert!(self.producer.is_running(), "the producer gave up: {}", self.producer.stderr());
            let committed = self.cli.committed(&self.topic)?;
            if committed >= wanted { Ok(()) } else { Err(committed.to_string()) }
        });
    }

    /// Ends the load, and asserts that every record was acknowledged with no error.
    #[track_caller]
    pub fn finish(mut self) -> Acknowledged {
        drop(self.stop);
        self.feeder.join().unwrap();
        self.producer.wait().success();
        Acknowledged { topic: self.topic, records: self.fed.load(Ordering::Relaxed) }
    }
}

/// What a finished [`Load`] was told is stored.
#[must_use]
pub struct Acknowledged {
    topic: String,
    records: u64,
}

impl Acknowledged {
    /// Asserts that `cli` reads every record once, each key's in order, at consecutive offsets.
    #[track_caller]
    pub fn assert_read_by(&self, cli: &Cli) {
        let text = cli.run(&format!("consume {} --format json", self.topic)).success();
        let mut next_offsets = BTreeMap::new();
        let mut next_numbers = Vec::from_iter(0..KEYS);
        for line in text.lines() {
            let record: Value = serde_json::from_str(line).unwrap();
            let number: u64 = record["value"].as_str().unwrap().parse().unwrap();
            let next_offset = next_offsets.entry(record["range"].as_u64().unwrap()).or_insert(0_u64);
            let next_number = &mut next_numbers[(number % KEYS) as usize];
            assert_eq!(record["offset"], *next_offset, "offsets are not consecutive at {line}");
            assert_eq!(number, *next_number, "a record is lost, repeated or out of order at {line}");
            *next_offset += 1;
            *next_number = number + KEYS;
        }
        assert_eq!(text.lines().count() as u64, self.records, "records are missing at the end");
    }
}
