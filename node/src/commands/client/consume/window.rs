//! The records that `--until` and `--tail` select: some offsets of each range, which are read one range after another.
//!
//! A range's number is above those of its ancestors, so each key keeps its order in an elastic topic too.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    ops::Range,
};

use futures::{StreamExt, TryStreamExt, stream};
use rangelog_client::{Client, Reader, ReaderBuilder, Result, Start, StoredRecord};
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
        let end = cursor_at(asked.range, Start::End).await?;
        let bounded = stream::iter(ranges).map(async |it| {
            let offset_of = async |start| {
                cursor_at(Some(it.range), start)
                    .await
                    .map(|at| at.position(it.range).map_or(it.start, |offset| offset.0))
            };
            let from = if start == Start::Beginning { it.start } else { offset_of(start.clone()).await? };
            let to = match asked.until {
                Some(time) => offset_of(Start::Time(time.saturating_add(DISORDER_MS))).await?,
                None => end.position(it.range).map_or(it.end, |offset| offset.0),
            };
            Result::<_>::Ok((it.range, from..to))
        });
        let mut window: BTreeMap<_, _> = bounded.buffered(RANGES_AT_ONCE).try_collect().await?;
        if let Some(count) = asked.tail {
            narrow(client, asked, &mut window, count).await?;
        }
        let mut resume = end.frontier().is_none().then(|| end.clone());
        let mut left = VecDeque::new();
        for (range, offsets) in window {
            resume.iter_mut().for_each(|cursor| cursor.set_position(range, Offset(offsets.start)));
            if !offsets.is_empty() {
                // The beginning moves with retention, and an offset would be left behind by it.
                let start = if asked.tail.is_none() { start.clone() } else { Start::Offset(offsets.start) };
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

/// Moves the ranges' starts up, until they hold only the newest `count` records that are wanted.
async fn narrow(client: &Client, asked: &Consume, window: &mut BTreeMap<u32, Range<u64>>, count: usize) -> Result<()> {
    let mut newest = BinaryHeap::new();
    let tails = window.clone().into_iter().map(|(range, offsets)| tail_of(client, asked, range, offsets, count));
    let mut tails = stream::iter(tails).buffered(RANGES_AT_ONCE);
    while let Some(tail) = tails.try_next().await? {
        // Producers' clocks differ. No record counts as newer than one after it, so that what is kept has no holes.
        let mut latest = i64::MAX;
        for (timestamp, range, offset) in tail.into_iter().rev() {
            latest = latest.min(timestamp);
            newest.push(Reverse((latest, range, offset)));
            if newest.len() > count {
                newest.pop();
            }
        }
    }
    window.values_mut().for_each(|offsets| offsets.start = offsets.end);
    for Reverse((_, range, offset)) in newest {
        window.entry(range).and_modify(|offsets| offsets.start = offsets.start.min(offset));
    }
    Ok(())
}

/// The timestamp and the place of the last `count` wanted records among `offsets`, in order.
async fn tail_of(
    client: &Client,
    asked: &Consume,
    range: u32,
    mut offsets: Range<u64>,
    count: usize,
) -> Result<VecDeque<(i64, u32, u64)>> {
    let mut tail = VecDeque::new();
    // Offsets have gaps, and few records may have the key, so it steps back ever further.
    let mut step = count as u64;
    while tail.len() < count && !offsets.is_empty() {
        let from = offsets.end.saturating_sub(step).max(offsets.start);
        let mut reader = asked.reader(client, Some(range), Start::Offset(from)).open().await?;
        let mut earlier = VecDeque::new();
        while let Some(record) = reader.next().await?.filter(|record| record.offset < offsets.end) {
            if asked.wants(&record) {
                earlier.push_back((record.timestamp, range, record.offset));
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
