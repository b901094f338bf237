//! Reading a backlog: how fast it goes, and what it does to writes when it has to come from the disk.

use std::{collections::BTreeMap, fs, io, path::Path, thread, time::Duration};

use anyhow::Result;
use rangelog_client::{Client, TopicOptions};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{
    Session,
    generator::{Generator, Log, Span},
    limits, settle_disk,
    summary::Runs,
    systems::{Route, Running, System, grpc, kafka},
    workload::{BULK, PACED, Workload},
};
use crate::{cluster::Cluster, load::Flood, report::Bound, topic::Topic};

/// The pause after emptying the page cache, since a virtual machine's disk may stall as it gives that memory back.
const AFTER_EVICTION: Duration = Duration::from_secs(3);

impl Session<'_> {
    pub(super) async fn reading(&mut self) -> Result<()> {
        self.backlog().await?;
        self.cold_reader().await
    }

    /// Times the reading of a backlog. That read also checks it, since it compares every byte.
    pub(super) async fn backlog(&mut self) -> Result<()> {
        let cluster = Cluster::open(self.bench, 3).await?;
        let kafka_topic = |bootstrap| kafka::Topic::create(bootstrap, BULK.ranges, Route::ToPrimary, &[]);
        let grpc = self.filled(grpc::Topic::create(&cluster, BULK.ranges, Route::ToPrimary).await?).await?;
        let kafka = self.filled(kafka_topic(&cluster.nodes[0].kafka).await?).await?;
        let apache = match &self.apache {
            Some(apache) => Some(self.filled(kafka_topic(&apache.bootstrap).await?).await?),
            None => None,
        };
        cluster.settle().await;
        settle_disk();

        let mut copies = Vec::new();
        let mut rates: BTreeMap<System, Vec<f64>> = BTreeMap::new();
        // The first pass is told apart, since Rangelog makes it from the disk.
        for _ in 0..=self.args.repeats {
            copies
                .push(limits::file_to_socket(&self.bench.options.dir, self.span.measured.min(Duration::from_secs(1)))?);
            rates.entry(System::Grpc).or_default().push(read_rate(&grpc).await?);
            rates.entry(System::Kafka).or_default().push(read_rate(&kafka).await?);
            if let Some(apache) = &apache {
                rates.entry(System::Apache).or_default().push(read_rate(apache).await?);
            }
        }
        self.note_memory(&cluster);
        if let Some((generator, apache)) = apache.zip(self.apache.as_ref()) {
            Running::Apache(apache.clone(), &[]).delete(generator.log).await?;
        }
        let limit = self.report_rates("The machine", ("limit", "a cached file, copied to a loopback socket"), copies);
        for (system, mut first) in rates {
            let again = first.split_off(1);
            let passes = [("Reading a backlog for the first time", first), ("Reading it again", again)];
            for (index, (table, rates)) in passes.into_iter().enumerate() {
                let rate = self.report_rates(table, ("system", system.name()), rates);
                self.backlogs[index].insert(system, rate);
            }
        }
        for (pass, rates) in ["first", "again"].into_iter().zip(&self.backlogs) {
            for system in System::RANGELOG {
                let what = |base| format!("backlog, {pass}: throughput over {base} ({})", system.name());
                self.report.target(what("a plain copy's"), rates[&system].over(limit), Bound::AtLeast(0.5));
                if let Some(&theirs) = rates.get(&System::Apache) {
                    self.report.target(what("Kafka's"), rates[&system].over(theirs), Bound::AtLeast(1.2));
                }
            }
        }
        Ok(())
    }

    async fn filled<L: Log>(&self, log: L) -> Result<Generator<L>> {
        let generator = Generator::new(log, BULK);
        let span = Span { warm_up: Duration::ZERO, measured: crate::LONGEST_DURATION, max_bytes: self.args.backlog };
        generator.run(span, Vec::new).await?;
        Ok(generator)
    }

    async fn cold_reader(&mut self) -> Result<()> {
        let cluster = Cluster::open(self.bench, 3).await?;
        let backlog = stored_backlog(&cluster, self.args.backlog).await?;
        cluster.settle().await;

        let data = cluster.scratch().unwrap_or_default();
        let server = cluster.nodes[0].grpc.clone();
        let running = Running::Grpc(cluster);
        let [mut alone, mut beside] = ["500/s, alone", "500/s, beside a cold reader"]
            .map(|name| Runs { workload: Workload { name, ..PACED }, runs: Vec::new() });
        let mut rates = Vec::new();
        for _ in 0..self.args.repeats {
            settle_disk();
            evict(&data)?;
            sleep(self.span.measured.min(AFTER_EVICTION)).await;
            alone.runs.push(running.measure(PACED, Route::ToPrimary, self.span).await?);

            let (stop, stopped) = oneshot::channel::<()>();
            let data = data.clone();
            let server = server.clone();
            let topic = backlog.name().to_owned();
            // The reader has its own thread, since on the generator's it would delay the answers that are being timed.
            let reader = thread::spawn(move || {
                tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                    let began = Instant::now();
                    let mut records = 0;
                    tokio::select! {
                        failed = read_cold(&data, &server, &topic, &mut records) => failed?,
                        _ = stopped => {}
                    }
                    anyhow::Ok((records * BULK.record_bytes) as f64 / began.elapsed().as_secs_f64())
                })
            });
            let run = running.measure(PACED, Route::ToPrimary, self.span).await;
            drop(stop);
            rates.push(reader.join().expect("the reader does not panic")?);
            beside.runs.push(run?);
        }
        self.report_rates("Reading cold data beside those writes", ("system", System::Grpc.name()), rates);
        let workload = beside.workload;
        let p99 = |runs: &Runs| runs.latency(0.99);
        let base = p99(&alone);
        self.keep(System::Grpc, [alone, beside]);
        self.hold((workload, "p99 over that with no reader"), p99, |_, _| base, Bound::AtMost(2.0));
        Ok(())
    }
}

async fn read_rate(generator: &Generator<impl Log>) -> Result<f64> {
    let began = Instant::now();
    generator.verify().await?;
    Ok(generator.written() as f64 / began.elapsed().as_secs_f64())
}

/// A new topic with about `bytes` in it, all of which has been read back.
pub(super) async fn stored_backlog(cluster: &Cluster, bytes: u64) -> Result<Topic> {
    let backlog = Topic::create(&cluster.client()?, TopicOptions::new().ranges(BULK.ranges), BULK.record_bytes).await?;
    Flood::fill(cluster, &backlog, bytes).await?;
    backlog.verify().await.map(|()| backlog)
}

/// Reads the topic as fast as it can, over and over, emptying the cache in between. It ends only if it fails.
async fn read_cold(data: &Path, server: &str, topic: &str, records: &mut usize) -> Result<()> {
    let client = Client::new([server])?;
    loop {
        let mut reader = client.reader(topic).open().await?;
        while reader.next().await?.is_some() {
            *records += 1;
        }
        evict(data)?;
    }
}

/// Drops the segment files under `path` from the page cache. Only Linux can be asked to.
fn evict(path: &Path) -> io::Result<()> {
    for entry in fs::read_dir(path)? {
        let path = entry?.path();
        if path.is_dir() {
            evict(&path)?;
        }
        #[cfg(target_os = "linux")]
        if path.extension().is_some_and(|extension| extension == "log")
            && let Ok(file) = fs::File::open(path)
        {
            rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?;
        }
    }
    Ok(())
}
