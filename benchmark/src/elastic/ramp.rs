//! Raises the load on an elastic topic step by step and lowers it again, and watches the number of ranges.

use std::time::Duration;

use anyhow::{Context, Result};
use rangelog_client::{Client, TopicOptions};
use tokio::time::{Instant, sleep_until};

use super::{RECORD_BYTES, offer};
use crate::{
    cluster::Cluster,
    report::{Bound, Figure, Report, Row, Unit},
    timings::Timings,
    topic::Topic,
};

/// Each step's load, in 48ths of the peak.
const STEPS: [u64; 12] = [2, 12, 24, 48, 48, 24, 6, 6, 3, 3, 1, 1];
const SAMPLES_PER_STEP: u32 = 5;
const TICKS_PER_SECOND: u32 = 500;

/// A stretch of the ramp.
pub(super) struct Sample {
    /// When it ended.
    pub at: Duration,
    pub throughput: Figure,
    pub p99: Figure,
    pub ranges: u32,
}

pub(super) async fn measure(cluster: &Cluster, peak: u64, step: Duration, report: &mut Report) -> Result<Vec<Sample>> {
    let client = cluster.client()?;
    let options = TopicOptions::new().elastic(true).set("split.bytes_per_second", (peak / 6).to_string());
    let options = options.set("split.after.ms", "1s").set("merge.after.ms", "2s");
    let topic = Topic::create(&client, options, RECORD_BYTES).await?;
    let began = Instant::now();

    let mut owed = 0;
    let records = |due: Instant| {
        owed +=
            peak * STEPS.get(((due - began).as_nanos() / step.as_nanos()) as usize)? / 48 / u64::from(TICKS_PER_SECOND);
        let records = owed / RECORD_BYTES as u64;
        owed %= RECORD_BYTES as u64;
        Some(records as u32)
    };
    let stretch = step / SAMPLES_PER_STEP;
    let ends = Vec::from_iter((1..=STEPS.len() as u32 * SAMPLES_PER_STEP).map(|number| began + stretch * number));
    let (writes, counts) =
        tokio::try_join!(offer(cluster, &topic, TICKS_PER_SECOND, records), watch(&client, topic.name(), &ends))?;

    let between = |from: Instant, until: Instant, ranges| {
        let answered = writes.iter().filter(|write| (from..until).contains(&write.answered));
        let bytes = answered.map(|write| write.records as usize * RECORD_BYTES).sum::<usize>() as f64;
        let throughput = Figure::new(Unit::BytesPerSecond, bytes / (until - from).as_secs_f64());
        let due = writes.iter().filter(|write| write.records > 0 && (from..until).contains(&write.due));
        let p99 = Timings::from_iter(due.map(|write| write.answered - write.due)).p99().into();
        Sample { at: until - began, throughput, p99, ranges }
    };
    let samples = Vec::from_iter(ends.iter().zip(&counts).map(|(&end, &ranges)| between(end - stretch, end, ranges)));
    let step_ends = ends.iter().zip(&counts).skip(SAMPLES_PER_STEP as usize - 1).step_by(SAMPLES_PER_STEP as usize);
    for (&end, &ranges) in step_ends {
        let Sample { at, throughput, p99, ranges } = between(end - step, end, ranges);
        let row = Row::default().figure("until", Some(at)).figure("throughput", throughput);
        report.row("The ramp", row.figure("p99", p99).figure("ranges", ranges));
    }
    report.target("ranges at the peak", counts.iter().copied().max().unwrap_or(0).into(), Bound::AtLeast(6.0));
    report.target("ranges at the end", counts.last().copied().unwrap_or(0).into(), Bound::AtMost(1.0));
    topic.finish().await.map(|()| samples)
}

/// How many active ranges the topic has at each of these times.
async fn watch(client: &Client, name: &str, times: &[Instant]) -> Result<Vec<u32>> {
    let mut counts = Vec::new();
    for &time in times {
        sleep_until(time).await;
        let topic = client.list_topics().await?.into_iter().find(|topic| topic.name == name);
        counts.push(topic.context("the topic has been deleted")?.ranges);
    }
    Ok(counts)
}
