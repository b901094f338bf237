//! `rangelog consume`. Whatever has been read is written out before it waits, and before it fails.

use std::{
    io::{self, BufWriter, Write},
    os::fd::AsFd,
};

use anyhow::Context;
use clap::Args;
use rangelog_client::{Reader, Start, StoredRecord};
use tokio::{io::Interest, net::unix::pipe};

use super::{Format, Target, json, start};

const BUFFER_BYTES: usize = 64 << 10;
const WRITING: &str = "cannot write to standard output";

#[derive(Args)]
#[command(after_help = "Records are in order within each range. In JSON, each has a cursor that resumes just after it.

Examples:
  rangelog consume orders
  rangelog consume orders --from end --follow
  rangelog consume orders --from 15m --format json
  rangelog consume orders --range 2 --offset 1000 --count 10")]
pub(crate) struct Consume {
    /// The topic
    topic: String,
    /// Where to begin. A time is written 2026-01-31T09:00:00Z, 2026-01-31, 15m (ago), or in milliseconds since 1970
    #[arg(long, value_name = "start|end|CURSOR|TIME", default_value = "start", value_parser = start::parse)]
    from: Start,
    /// Read only this range
    #[arg(long, value_name = "N")]
    range: Option<u32>,
    /// Begin at this offset of --range
    #[arg(long, value_name = "N", requires = "range", conflicts_with = "from")]
    offset: Option<u64>,
    /// At the end, wait for more
    #[arg(long, short)]
    follow: bool,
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
        let start = self.offset.map_or_else(|| self.from.clone(), Start::Offset);
        let builder = self.target.client()?.reader(&self.topic).start(start).follow(self.follow);
        let mut reader = self.range.into_iter().fold(builder, |builder, range| builder.range(range)).open().await?;
        let mut out = BufWriter::with_capacity(BUFFER_BYTES, io::stdout().lock());
        let copied = tokio::select! {
            copied = self.copy(&mut reader, &mut out) => copied,
            () = output_closed() => Ok(()),
        };
        copied.and(out.flush().context(WRITING))
    }

    async fn copy(&self, reader: &mut Reader, out: &mut impl Write) -> anyhow::Result<()> {
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            let mut next = reader.next_buffered()?;
            if next.is_none() {
                out.flush().context(WRITING)?;
                next = reader.next().await?;
            }
            let Some(record) = next else { break };
            self.write(out, &record, reader).context(WRITING)?;
        }
        Ok(())
    }

    fn write(&self, out: &mut impl Write, record: &StoredRecord, reader: &Reader) -> io::Result<()> {
        match self.format {
            Format::Lines => {
                out.write_all(record.value.as_deref().unwrap_or_default()).and_then(|()| out.write_all(b"\n"))
            }
            Format::Json => json::write(out, &self.topic, record, &reader.cursor()),
        }
    }
}

/// Resolves when the reader of a pipe has gone, so that `--follow | head` ends without waiting for another record.
async fn output_closed() {
    // Unchecked, because checking would make the pipe non-blocking. Nothing is written through this handle.
    match io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked) {
        Ok(output) if output.ready(Interest::ERROR).await.is_ok() => {}
        // A file cannot be watched, and has no reader to lose.
        _ => std::future::pending().await,
    }
}
