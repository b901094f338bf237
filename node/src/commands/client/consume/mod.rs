//! `rangelog consume`. Whatever has been read is written out before it waits, and before it fails. In a group it
//! commits only the lines that its output is known to have received, however it ends.

mod window;

use std::{
    ffi::OsString,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use clap::Args;
use rangelog_client::{Client, ErrorKind, Position, Reader, ReaderBuilder, Start, StoredRecord, Subscription};
use rangelog_protocol::lines::Tail;
use tokio::time::timeout;

use self::window::Window;
use super::{Format, Target, held, lines, sink, start};
use crate::commands::{process::StopRequests, text::counted};

const WRITING: &str = "cannot write to standard output";
/// `timeout` and its like send one request twice: to the process, and to its group.
const ECHO: Duration = Duration::from_secs(1);
/// How long the reader of a pipe has for its last lines, after a request to stop.
const LAST_CALL: Duration = Duration::from_secs(1);
const WINDOW_RECORDS: u32 = 100_000;
const WINDOW_BYTES: u32 = 4 << 20;

type Sink = sink::Sink<Position>;

#[derive(Args)]
#[command(after_help = "Records are in order within each range. In JSON, each has a cursor that resumes just after it.

Examples:
  rangelog consume orders
  rangelog consume orders --from end --follow
  rangelog consume orders --group billing --follow
  rangelog consume orders --from 15m --format json
  rangelog consume orders --key table-4 --from 2h --until 1h
  rangelog consume orders --tail 10 --follow
  rangelog consume orders --range 2 --offset 1000 --count 10")]
pub(crate) struct Consume {
    /// The topic
    topic: String,
    /// Where to begin. A time is written 2026-01-31T09:00:00Z, 2026-01-31, 15m (ago), or in milliseconds since 1970
    #[arg(long, value_name = "start|end|CURSOR|TIME", default_value = "start", value_parser = start::from)]
    from: Start,
    /// Read only this range
    #[arg(long, value_name = "N")]
    range: Option<u32>,
    /// Begin at this offset of --range
    #[arg(long, value_name = "N", requires = "range", conflicts_with = "from")]
    offset: Option<u64>,
    /// Print only records from before this time
    #[arg(long, value_name = "TIME", value_parser = start::time, conflicts_with_all = ["group", "follow"])]
    until: Option<i64>,
    /// Begin with the newest N records of the whole topic, or the newest N that have --key
    #[arg(long, value_name = "N", conflicts_with_all = ["group", "from", "offset"])]
    tail: Option<usize>,
    /// Print only the records that have this key
    #[arg(long, conflicts_with = "group")]
    key: Option<OsString>,
    /// Share the topic with this group's other members, and commit what is printed. Only a new group heeds --from
    #[arg(long, short, conflicts_with = "range")]
    group: Option<String>,
    /// Also print the records of open and aborted transactions
    #[arg(long, conflicts_with = "group")]
    uncommitted: bool,
    /// At the end, wait for more
    #[arg(long, short)]
    follow: bool,
    /// If the topic does not exist, wait until it does
    #[arg(long, requires = "follow")]
    wait_for_topic: bool,
    /// Stop after this many records
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// What a line is
    #[arg(long, value_enum, default_value_t = Format::Lines)]
    format: Format,
    #[command(flatten)]
    target: Target,
}

impl Consume {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let client = self.target.client()?;
        let mut source = self.open(&client).await?;
        let mut sink = Sink::open().context(WRITING)?;
        // Nothing has been printed yet. Without a group there is nothing to commit, and a signal may end the process.
        let mut stops = self.group.as_ref().map(|_| StopRequests::listen()).transpose()?;
        let copied = tokio::select! {
            biased;
            () = stop_requested(&mut stops) => timeout(LAST_CALL, source.settle(&mut sink)).await.unwrap_or(Ok(())),
            () = sink::closed() => Ok(()),
            copied = async {
                let copied = self.copy(&mut source, &mut sink).await;
                copied.and(source.settle(&mut sink).await)
            } => copied,
        };
        source.warn_of_skips();
        if self.group.is_some() && sink.in_doubt() > 0 {
            let lines = counted(sink.in_doubt() as u64, "line");
            _ = writeln!(io::stderr(), "warning: left {lines} uncommitted, which the output may not have read");
        }
        tokio::select! {
            // A failure to commit is reported before that of `copied`, which may be only a closed pipe.
            closed = source.close() => closed.context("not all that was printed has been committed")?,
            () = stop_insisted(&mut stops) => bail!("stopped before the last commit; some records may come again"),
        }
        if copied.is_ok() && !self.follow && !self.uncommitted && self.count.is_none() {
            held::warn(&client, &self.topic, self.range).await;
        }
        copied
    }

    async fn open(&self, client: &Client) -> anyhow::Result<Source> {
        let start = self.offset.map_or_else(|| self.from.clone(), Start::Offset);
        if self.tail.is_none() && self.until.is_none() {
            return self.open_at(client, start).await;
        }
        let window = match Window::find(client, self, start).await {
            // A topic that has yet to be made has no newest records.
            Err(error) if error.kind() == ErrorKind::UnknownTopic && self.wait_for_topic => {
                return self.open_at(client, Start::Beginning).await;
            }
            window => Box::new(window?),
        };
        let then = if self.follow { Some(Box::new(self.open_at(client, window.end()).await?)) } else { None };
        Ok(Source::Window { window, then })
    }

    fn reader(&self, client: &Client, range: Option<u32>, start: Start) -> ReaderBuilder {
        range
            .into_iter()
            .fold(client.reader(&self.topic), ReaderBuilder::range)
            .start(start)
            .uncommitted(self.uncommitted)
    }

    fn wants(&self, record: &StoredRecord) -> bool {
        let since = if let Start::Time(time) = self.from { time } else { i64::MIN };
        self.until.is_none_or(|until| (since..until).contains(&record.timestamp))
            && self.key.as_ref().is_none_or(|key| record.key.as_deref() == Some(key.as_bytes()))
    }

    async fn open_at(&self, client: &Client, start: Start) -> anyhow::Result<Source> {
        if !self.follow && self.group.is_none() {
            return Ok(Source::Read(Box::new(self.reader(client, self.range, start).open().await?)));
        }
        let builder = client.subscription(&self.topic).start(start).window(WINDOW_RECORDS, WINDOW_BYTES);
        let builder = self.range.into_iter().fold(builder, |builder, range| builder.range(range));
        let builder = self.group.iter().fold(builder, |builder, group| builder.group(group));
        let builder = builder.uncommitted(self.uncommitted);
        let subscription = builder.follow(self.follow).wait_for_topic(self.wait_for_topic).open().await?;
        Ok(Source::Pushed { subscription: Box::new(subscription), acknowledges: self.group.is_some(), skips_told: 0 })
    }

    async fn copy(&self, source: &mut Source, sink: &mut Sink) -> anyhow::Result<()> {
        let mut left = self.count.unwrap_or(u64::MAX);
        while left > 0 {
            // An error is met again below, once the records before it have been written.
            let mut next = if sink.is_full() { None } else { source.next_buffered().unwrap_or_default() };
            if next.is_none() {
                source.flush(sink).await?;
                // Writing to a file never waits, and a signal is heard only while the task yields.
                tokio::task::yield_now().await;
                next = source.next_while_settling(sink).await?;
            }
            let Some(record) = next else { break };
            if self.wants(&record) {
                sink.push(record.position(), |out| self.write(out, &record, source))?;
                left -= 1;
            }
        }
        source.flush(sink).await
    }

    fn write(&self, out: &mut impl Write, record: &StoredRecord, source: &mut Source) -> io::Result<()> {
        match self.format {
            Format::Lines => {
                out.write_all(record.value.as_deref().unwrap_or_default()).and_then(|()| out.write_all(b"\n"))
            }
            Format::Json => {
                lines::written(&self.topic, record).to(out, Tail::Consumed { cursor: &source.cursor_after(record) })
            }
        }
    }
}

async fn stop_requested(stops: &mut Option<StopRequests>) {
    match stops {
        Some(stops) => stops.next().await,
        None => std::future::pending().await,
    }
}

async fn stop_insisted(stops: &mut Option<StopRequests>) {
    let began = Instant::now();
    while began.elapsed() < ECHO {
        stop_requested(stops).await;
    }
}

enum Source {
    Read(Box<Reader>),
    Window { window: Box<Window>, then: Option<Box<Self>> },
    Pushed { subscription: Box<Subscription>, acknowledges: bool, skips_told: u64 },
}

impl Source {
    async fn next(&mut self) -> rangelog_client::Result<Option<StoredRecord>> {
        loop {
            match self {
                Self::Read(reader) => return reader.next().await,
                Self::Pushed { subscription, .. } => return subscription.next().await,
                Self::Window { window, then } => match (window.next().await?, then.take()) {
                    (None, Some(following)) => *self = *following,
                    (record, following) => {
                        *then = following;
                        return Ok(record);
                    }
                },
            }
        }
    }

    /// A group may give no more records until those that have been written are acknowledged.
    async fn next_while_settling(&mut self, sink: &mut Sink) -> anyhow::Result<Option<StoredRecord>> {
        while self.acknowledges() && sink.in_doubt() > 0 {
            let mut received = Vec::new();
            tokio::select! {
                biased;
                next = self.next() => return Ok(next?),
                looked = sink.look_later(|line| received.push(line)) => looked.context(WRITING)?,
            }
            received.into_iter().for_each(|line| self.acknowledge(line));
        }
        Ok(self.next().await?)
    }

    fn acknowledges(&self) -> bool {
        matches!(self, Self::Pushed { acknowledges: true, .. })
    }

    fn acknowledge(&mut self, line: Position) {
        if let Self::Pushed { subscription, acknowledges: true, .. } = self {
            subscription.acknowledge(line);
        }
    }

    fn next_buffered(&mut self) -> rangelog_client::Result<Option<StoredRecord>> {
        match self {
            Self::Read(reader) => reader.next_buffered(),
            Self::Window { window, .. } => window.next_buffered(),
            Self::Pushed { subscription, .. } => subscription.next_buffered(),
        }
    }

    fn cursor_after(&mut self, record: &StoredRecord) -> String {
        match self {
            Self::Read(reader) => reader.cursor(),
            Self::Window { window, .. } => window.cursor_after(record),
            Self::Pushed { subscription, .. } => subscription.cursor().unwrap_or_default(),
        }
    }

    fn warn_of_skips(&mut self) {
        if let Self::Pushed { subscription, skips_told, .. } = self
            && let skipped @ 1.. = subscription.skipped() - *skips_told
        {
            *skips_told += skipped;
            let records = counted(skipped, "record");
            _ = writeln!(io::stderr(), "warning: skipped {records}, deleted before the group read them");
        }
    }

    async fn flush(&mut self, sink: &mut Sink) -> anyhow::Result<()> {
        self.warn_of_skips();
        sink.flush(|line| self.acknowledge(line)).await.context(WRITING)
    }

    /// Outside a group, nothing depends on what becomes of a line.
    async fn settle(&mut self, sink: &mut Sink) -> anyhow::Result<()> {
        if !self.acknowledges() {
            return Ok(());
        }
        sink.settle(|line| self.acknowledge(line)).await.context(WRITING)
    }

    async fn close(self) -> rangelog_client::Result<()> {
        match self {
            Self::Read(_) | Self::Window { .. } => Ok(()),
            Self::Pushed { subscription, .. } => subscription.close().await,
        }
    }
}
