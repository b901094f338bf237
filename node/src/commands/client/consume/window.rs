//! The records that `--until` and `--tail` select: some offsets of each range, which are read one range after another.
//!
//! A range's number is above those of its ancestors, so each key keeps its order in an elastic topic too.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap, VecDeque},
    ops::Range,
};

use futures::{StreamExt, TryStreamExt, stream};
use rangelog_client::{Client, Reader, ReaderBuilder, Result, Start, StoredRecord, TopicDescription};
use rangelog_protocol::{Offset, cursor::Cursor};

use super::Consume;

const RANGES_AT_ONCE: usize = 16;

/// Timestamps are not quite in order, so a range is read until they are this far past `--until`.
const DISORDER_MS: i64 = 60_000;

pub(super) struct Window {
    /// The ranges that are yet to be read, each with the offset at which it stops.
    left: VecDeque<(ReaderBuilder, u64)>,
    reading: Option<(Reader, u64)>,
    /// The end of the topic, when the window was found.
    end: Cursor,
    /// Resumes after the last record, if one cursor can: in an elastic topic each range has its own.
    resume: Option<Cursor>,
}

impl Window {
    pub async fn find(client: &Client, asked: &Consume, start: Start) -> Result<Self> {
        let cursor_at = async |range, start| {
            asked.reader(client, range, start).fetch_bytes(1).open().await?.cursor().parse::<Cursor>()
        };
        let mut ranges = client.offsets(&asked.topic).await?;
        ranges.retain(|it| asked.range.is_none_or(|range| range == it.range));
        let begin = cursor_at(asked.range, start.clone()).await?;
        let end = cursor_at(asked.range, Start::End).await?;
        let family = if end.frontier().is_some() {
            Family::of(client.describe_topic(&asked.topic).await?)
        } else {
            Family::default()
        };
        let finished = family.ancestors(begin.frontier().into_iter().flat_map(|frontier| frontier.keys().copied()));
        let bounded = stream::iter(ranges.into_iter().filter(|it| !finished.contains(&it.range))).map(async |it| {
            let offset_in = |cursor: &Cursor| cursor.position(it.range).map(|offset| offset.0);
            let to = match asked.until {
                Some(time) => {
                    offset_in(&cursor_at(Some(it.range), Start::Time(time.saturating_add(DISORDER_MS))).await?)
                }
                None => offset_in(&end),
            };
            Result::<_>::Ok((it.range, offset_in(&begin).unwrap_or(it.start)..to.unwrap_or(it.end)))
        });
        let mut window: BTreeMap<_, _> = bounded.buffered(RANGES_AT_ONCE).try_collect().await?;
        if let Some(count) = asked.tail {
            narrow(client, asked, &family, &mut window, count).await?;
        }
        let mut resume = end.frontier().is_none().then(|| end.clone());
        let mut left = VecDeque::new();
        for (range, offsets) in window {
            resume.iter_mut().for_each(|cursor| cursor.set_position(range, Offset(offsets.start)));
            if !offsets.is_empty() {
                // The beginning moves with retention, and an offset would be left behind by it.
                let is_whole = asked.tail.is_none() && start == Start::Beginning;
                let start = if is_whole { Start::Beginning } else { Start::Offset(offsets.start) };
                left.push_back((asked.reader(client, Some(range), start), offsets.end));
            }
        }
        Ok(Self { left, reading: None, end, resume })
    }

    /// Where a reader that follows the topic goes on.
    pub fn end(&self) -> Start {
        Start::Cursor(self.end.to_string())
    }

    pub async fn next(&mut self) -> Result<Option<StoredRecord>> {
        loop {
            if let Some((reader, _)) = &mut self.reading {
                match reader.next().await?.and_then(|record| self.admit(record)) {
                    None => self.reading = None,
                    record => return Ok(record),
                }
            }
            let Some((reader, stop)) = self.left.pop_front() else { return Ok(None) };
            self.reading = Some((reader.open().await?, stop));
        }
    }

    pub fn next_buffered(&mut self) -> Result<Option<StoredRecord>> {
        let Some((reader, _)) = &mut self.reading else { return Ok(None) };
        Ok(reader.next_buffered()?.and_then(|record| self.admit(record)))
    }

    /// `record` is the last that was handed out. Those that were not printed before it in other ranges stay ahead.
    pub fn cursor_after(&mut self, record: &StoredRecord) -> String {
        self.resume.iter_mut().for_each(|cursor| cursor.set_position(record.range, Offset(record.offset + 1)));
        let of_range = || self.reading.as_ref().map(|(reader, _)| reader.cursor());
        self.resume.as_ref().map(Cursor::to_string).or_else(of_range).unwrap_or_default()
    }

    fn admit(&mut self, record: StoredRecord) -> Option<StoredRecord> {
        self.reading.take_if(|(_, stop)| record.offset >= *stop);
        self.reading.is_some().then_some(record)
    }
}

/// The parents of each range of an elastic topic.
#[derive(Default)]
struct Family(BTreeMap<u32, Vec<u32>>);

impl Family {
    fn of(topic: TopicDescription) -> Self {
        Self(topic.ranges.into_iter().filter_map(|it| Some((it.range, it.lineage?.parents))).collect())
    }

    fn parents(&self, range: u32) -> impl Iterator<Item = u32> {
        self.0.get(&range).into_iter().flatten().copied()
    }

    fn ancestors(&self, of: impl Iterator<Item = u32>) -> BTreeSet<u32> {
        let mut ancestors = BTreeSet::new();
        let mut next = Vec::from_iter(of);
        while let Some(range) = next.pop() {
            next.extend(self.parents(range).filter(|&parent| ancestors.insert(parent)));
        }
        ancestors
    }
}

/// Moves the ranges' starts up, until they hold only the newest `count` records that are wanted.
async fn narrow(
    client: &Client,
    asked: &Consume,
    family: &Family,
    window: &mut BTreeMap<u32, Range<u64>>,
    count: usize,
) -> Result<()> {
    let mut newest = BinaryHeap::new();
    let mut ceilings = BTreeMap::<u32, i64>::new();
    let tails =
        window.clone().into_iter().rev().map(async |(range, offsets)| {
            tail_of(client, asked, range, offsets, count).await.map(|tail| (range, tail))
        });
    let mut tails = stream::iter(tails).buffered(RANGES_AT_ONCE);
    while let Some((range, tail)) = tails.try_next().await? {
        // Producers' clocks differ. No record counts as newer than one after it, in its range or in a descendant.
        let mut latest = ceilings.remove(&range).unwrap_or(i64::MAX);
        for (timestamp, offset) in tail.into_iter().rev() {
            latest = latest.min(timestamp);
            newest.push(Reverse((latest, range, offset)));
            if newest.len() > count {
                newest.pop();
            }
        }
        for parent in family.parents(range) {
            ceilings.entry(parent).and_modify(|ceiling| *ceiling = latest.min(*ceiling)).or_insert(latest);
        }
    }
    window.values_mut().for_each(|offsets| offsets.start = offsets.end);
    for Reverse((_, range, offset)) in newest {
        window.entry(range).and_modify(|offsets| offsets.start = offsets.start.min(offset));
    }
    Ok(())
}

/// The timestamp and the offset of the last `count` wanted records among `offsets`, in order.
async fn tail_of(
    client: &Client,
    asked: &Consume,
    range: u32,
    mut offsets: Range<u64>,
    count: usize,
) -> Result<VecDeque<(i64, u64)>> {
    let mut tail = VecDeque::new();
    // Offsets have gaps, and few records may have the key, so it steps back ever further.
    let mut step = count as u64;
    while tail.len() < count && !offsets.is_empty() {
        let from = offsets.end.saturating_sub(step).max(offsets.start);
        let mut reader = asked.reader(client, Some(range), Start::Offset(from)).open().await?;
        let mut earlier = VecDeque::new();
        while let Some(record) = reader.next().await?.filter(|record| record.offset < offsets.end) {
            if asked.wants(&record) {
                earlier.push_back((record.timestamp, record.offset));
                if earlier.len() + tail.len() > count {
                    earlier.pop_front();
                }
            }
        }
        earlier.append(&mut tail);
        (tail, offsets.end, step) = (earlier, from, step.saturating_mul(4));
    }
    Ok(tail)
}
