//! Kafka's own `kafka-producer-perf-test` and `kafka-consumer-perf-test`, with their default settings.

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
use rand::{
    distr::{Alphanumeric, SampleString},
    seq::SliceRandom,
};

use super::{
    Session, settle_disk,
    systems::{Route, Running, System},
    workload::BATCHED,
};
use crate::{
    apache_kafka::Jars,
    cluster,
    report::{Row, Unit, median, spread},
};

const PRODUCER: &str = "org.apache.kafka.tools.ProducerPerformance";
const CONSUMER: &str = "org.apache.kafka.tools.ConsumerPerformance";
/// The producer picks its values from a file of so many. Left to make them up, it spends most of its time on that.
const PAYLOADS: usize = 4096;

impl Session<'_> {
    pub(super) async fn tools(&mut self) -> Result<()> {
        let jars = self.jars.clone().context("there are no jars")?;
        let scratch = cluster::scratch(self.bench)?;
        let payloads = (0..PAYLOADS).map(|_| Alphanumeric.sample_string(&mut rand::rng(), BATCHED.record_bytes));
        fs::write(scratch.path().join("payloads"), Vec::from_iter(payloads).join("\n"))?;
        let records = self.args.backlog / 4 / BATCHED.record_bytes as u64;

        let mut running = self.start_all(&self.systems_but(&[System::Grpc, System::Nats])).await;
        let mut rates: BTreeMap<System, Vec<[f64; 2]>> = BTreeMap::new();
        for _ in 0..self.args.repeats {
            for (system, running) in &running {
                settle_disk();
                let measured = produce_and_consume(&jars, running, records, scratch.path()).await;
                let measured = self.report.unless_failed(&format!("Kafka's tools ({})", system.name()), measured);
                rates.entry(*system).or_default().extend(measured);
            }
            running.shuffle(&mut rand::rng());
        }
        for (index, tool) in ["kafka-producer-perf-test", "kafka-consumer-perf-test"].into_iter().enumerate() {
            for (system, rates) in &rates {
                let rates = || rates.iter().map(|rates| rates[index]);
                let row = Row::default().text("tool", tool).text("system", system.name());
                let row = row.figure("records/s", median(Unit::Count, rates())).figure("spread", spread(rates()));
                self.report.row("Kafka's tools", row);
            }
        }
        self.report.note(format!("Kafka's tools each moved {records} records of {} B.", BATCHED.record_bytes));
        Ok(())
    }
}

/// The records a second of each tool, on a new topic.
async fn produce_and_consume(jars: &Jars, running: &Running, records: u64, dir: &Path) -> Result<[f64; 2]> {
    let topic = running.kafka_topic(BATCHED.ranges, Route::ToPrimary).await?;
    let count = records.to_string();
    let payloads = dir.join("payloads").display().to_string();
    let common = ["--bootstrap-server", &topic.bootstrap, "--topic", &topic.name, "--num-records", &count];
    let producing = [&common[..], &["--throughput", "-1", "--payload-file", &payloads]].concat();
    let log = |tool| dir.join(format!("{}-{tool}.log", topic.name));
    let produced = jars.run(PRODUCER, &producing, log("producer")).await?;
    let consumed = jars.run(CONSUMER, &common, log("consumer")).await?;

    let mut rates = [0.0; 2];
    for (rate, (tool, total)) in rates.iter_mut().zip([(PRODUCER, sent(&produced)), (CONSUMER, fetched(&consumed))]) {
        let total = total.with_context(|| format!("{tool} printed no total"))?;
        ensure!(total.records == records, "{tool} moved {} records of {records}", total.records);
        *rate = total.per_second;
    }
    running.delete(topic).await.map(|()| rates)
}

#[derive(Debug, PartialEq)]
struct Total {
    records: u64,
    per_second: f64,
}

/// The producer's last line of progress is its total.
fn sent(output: &str) -> Option<Total> {
    let (records, rest) = output.lines().rev().find_map(|line| line.split_once(" records sent, "))?;
    Some(Total { records: records.parse().ok()?, per_second: rest.split_once(' ')?.0.parse().ok()? })
}

/// The consumer prints a table of one row. Its rate here leaves out the time in which it joined its group.
fn fetched(output: &str) -> Option<Total> {
    let headings = output.lines().find(|line| line.starts_with("start.time, "))?;
    let row = output.lines().rfind(|line| line.starts_with(|it: char| it.is_ascii_digit()))?;
    let cells: BTreeMap<&str, &str> = headings.split(", ").zip(row.split(", ")).collect();
    let records = cells.get("data.consumed.in.nMsg")?.parse().ok()?;
    Some(Total { records, per_second: cells.get("fetch.nMsg.sec")?.parse().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tools_total_is_found_among_its_progress_and_its_log() {
        let producer = "40 records sent, 8.0 records/sec (0.1 MB/sec), 3.0 ms avg latency\n\
                        90 records sent, 9.5 records/sec (0.1 MB/sec), 3.0 ms avg latency, 4 ms 99th.\n\
                        [main] INFO Metrics reporters closed\n";
        assert_eq!(sent(producer), Some(Total { records: 90, per_second: 9.5 }));
        let consumer = "start.time, data.consumed.in.nMsg, nMsg.sec, fetch.nMsg.sec\n\
                        [main] INFO Subscribed\n\
                        2027-01-01 10:00:00:000, 90, 20.0, 45.5\n";
        assert_eq!(fetched(consumer), Some(Total { records: 90, per_second: 45.5 }));
        assert_eq!([sent(consumer), fetched(producer)], [None, None]);
    }
}
