//! Tells the user when open transactions hold records back, and waits for them to end.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    time::Duration,
};

use rangelog_client::{Client, RangeDescription};
use rangelog_runtime::Backoff;

use crate::commands::text::counted;

const POLL: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(1));

/// Says so if a read of one range, or else of all, has ended before records that are stored.
pub(super) async fn warn(client: &Client, topic: &str, only: Option<u32>) {
    // The read has succeeded, so a failure here is no reason to fail the command.
    let ranges = client.describe_topic(topic).await.map(|found| found.ranges).unwrap_or_default();
    let was_read = |range: &&RangeDescription| only.is_none_or(|only| only == range.range);
    if let held @ 1.. = ranges.iter().filter(was_read).filter(|range| range.stable < range.end).count() {
        _ = writeln!(io::stderr(), "warning: {}", holding(topic, held));
    }
}

/// Returns once every record that the topic has now can be read as committed, or is aborted. Transactions that begin
/// meanwhile are not waited for, so it takes no longer than the longest timeout.
pub(super) async fn wait(client: &Client, topic: &str) -> anyhow::Result<()> {
    let mut ends = BTreeMap::new();
    let mut ranges = client.describe_topic(topic).await?.ranges;
    for range in &ranges {
        ends.insert(range.range, range.end.ok_or_else(|| anyhow::anyhow!(range.error.clone().unwrap_or_default()))?);
    }
    let is_held = |range: &&RangeDescription| ends.get(&range.range).is_some_and(|&end| range.stable < Some(end));
    if let held @ 1.. = ranges.iter().filter(is_held).count() {
        _ = writeln!(io::stderr(), "waiting, because {}", holding(topic, held));
    }
    let mut backoff = POLL;
    while ranges.iter().any(|range| is_held(&range)) {
        backoff.wait().await;
        ranges = client.describe_topic(topic).await?.ranges;
    }
    Ok(())
}

fn holding(topic: &str, ranges: usize) -> String {
    let ranges = counted(ranges as u64, "range");
    format!("an open transaction holds back records in {ranges}; `rangelog topic describe {topic}` names it")
}
