//! Splits one range after another under a steady load, and merges each again before the next.

use std::{cell::Cell, ops::Range, time::Duration};

use anyhow::{Context, Result};
use rangelog_client::{Client, State, TopicOptions};
use rangelog_protocol::{elastic::KeySpan, routing::key_hash};
use tokio::time::{Instant, sleep};

use super::{RECORD_BYTES, Write, offer};
use crate::{
    cluster::Cluster,
    report::{Bound, Figure, Report, Row, Unit, median},
    timings::Timings,
    topic::Topic,
};

const RANGES: u32 = 4;
const RECORDS_PER_SECOND: u32 = 2000;
/// A split counts as going on for this long after it is reported done, since producers have yet to hear of it.
const WAKE: Duration = Duration::from_millis(50);
const REST: Duration = Duration::from_millis(300);

/// A split or a merge.
struct Change {
    span: KeySpan,
    during: Range<Instant>,
}

/// What a kind of change cost, as multiples of the usual p99.
struct Cost {
    own: Figure,
    others: Figure,
}

/// Measures `repeats` times, since one stall of the machine during a split would decide the p99 of so few writes.
pub(super) async fn measure(cluster: &Cluster, count: u32, repeats: u32, report: &mut Report) -> Result<()> {
    let mut splits = Vec::new();
    for _ in 0..repeats {
        splits.push(measure_once(cluster, count, report).await?);
    }
    let all = |of: fn(&Cost) -> Figure| splits.iter().map(|cost| of(cost).value).collect::<Option<Vec<f64>>>();
    let own = Figure::new(Unit::Ratio, all(|it| it.own).and_then(|own| own.into_iter().reduce(f64::max)));
    report.target("a splitting range's longest wait, over the usual p99: the worst repeat", own, Bound::AtMost(10.0));
    let others = median(Unit::Ratio, all(|it| it.others).unwrap_or_default());
    report.target("other ranges' p99 meanwhile, over the usual p99: the median repeat", others, Bound::AtMost(1.5));
    Ok(())
}

/// Reports splits and merges, and gives the cost of the splits.
async fn measure_once(cluster: &Cluster, count: u32, report: &mut Report) -> Result<Cost> {
    let client = cluster.client()?;
    let options = TopicOptions::new().elastic(true).ranges(RANGES).set("split.bytes_per_second", "-1");
    let topic = Topic::create(&client, options, RECORD_BYTES).await?;
    let is_over = Cell::new(false);
    let changing = async {
        let changes = reshape(&client, topic.name(), count).await;
        is_over.set(true);
        changes
    };
    let (writes, changes) =
        tokio::join!(offer(cluster, &topic, RECORDS_PER_SECOND, |_| (!is_over.get()).then_some(1)), changing);
    let writes = writes?;
    let [splits, merges] = changes?;

    let wait = |write: &Write| write.answered - write.due;
    let is_calm = |write: &&Write| splits.iter().chain(&merges).all(|change| !change.during.contains(&write.due));
    let usual = Figure::from(Timings::from_iter(writes.iter().filter(is_calm).map(wait)).p99());
    let [split, _merge] = [("split", &splits), ("merge", &merges)].map(|(name, changes)| {
        let meeting = |change: &Change, is_own: bool| {
            let is_meant = |write: &&Write| change.span.contains(key_hash(&write.first_id.to_le_bytes())) == is_own;
            Vec::from_iter(writes.iter().filter(|write| change.during.contains(&write.due)).filter(is_meant).map(wait))
        };
        let longest = Timings::from_iter(changes.iter().filter_map(|change| meeting(change, true).into_iter().max()));
        let others = Figure::from(Timings::from_iter(changes.iter().flat_map(|change| meeting(change, false))).p99());
        let row = Row::default().text("change", name).figure("times", count).figure("usual p99", usual);
        let row =
            row.figure("own longest wait, median", longest.p50()).figure("own longest wait, worst", longest.max());
        report.row("Splits and merges", row.figure("others' p99", others).figure("over the usual", others.over(usual)));
        Cost { own: Figure::from(longest.max()).over(usual), others: others.over(usual) }
    });
    topic.finish().await.map(|()| split)
}

/// Splits and merges `count` times, and gives the splits and then the merges.
async fn reshape(client: &Client, topic: &str, count: u32) -> Result<[Vec<Change>; 2]> {
    let mut splits = Vec::new();
    let mut merges = Vec::new();
    for _ in 0..count {
        let mut ranges = client.describe_topic(topic).await?.ranges.into_iter();
        let oldest = ranges.find(|range| range.state == State::Active).context("the topic has no active range")?;
        let [first, last] = oldest.lineage.context("the topic is not elastic")?.span;
        let change = |began| Change { span: KeySpan::between(first, last), during: began..Instant::now() + WAKE };

        sleep(REST).await;
        let began = Instant::now();
        let halves = client.split_range(topic, oldest.range).await?.children;
        splits.push(change(began));
        sleep(REST).await;
        let began = Instant::now();
        client.merge_range(topic, halves[0]).await?;
        merges.push(change(began));
    }
    sleep(REST).await;
    Ok([splits, merges])
}
