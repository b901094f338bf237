//! `rangelog queue`. A record is acknowledged only once the output is known to have received it.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow};
use clap::{Args, Subcommand};
use rangelog_client::{Client, Job, Taken};
use rangelog_protocol::lines::Tail;
use rangelog_protocol::units::{format_duration, parse_duration};
use serde_json::json;

use super::{Report, positive_duration, sink::Sink};
use crate::commands::{client::lines, text::counted};

const WAIT_RAN_OUT: u8 = 3;

#[derive(Subcommand)]
pub(crate) enum QueueCommand {
    /// Lease the next record of the first topic that has one, and print it as JSON
    Take(Take),
    /// Finish with records, so that they never come again
    #[command(after_help = "Example:\n  rangelog queue ack $RECEIPT")]
    Ack(Receipts),
    /// Give records back as failed. After the topic's queue.max_attempts, one goes to TOPIC.dead-letter
    #[command(after_help = "Example:\n  rangelog queue nack $RECEIPT --delay 1m")]
    Nack {
        /// How long until they come again [default: 100ms, doubling with each attempt up to 1m]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        delay: Option<Duration>,
        #[command(flatten)]
        receipts: Receipts,
    },
    /// Keep records for longer
    #[command(after_help = "Example:\n  rangelog queue extend $RECEIPT --lease 5m")]
    Extend {
        /// How long from now
        #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
        lease: Duration,
        #[command(flatten)]
        receipts: Receipts,
    },
}

#[derive(Args)]
#[command(after_help = "Exits 3 if the wait ran out. A record comes again unless it is acknowledged within its lease.

Examples:
  rangelog queue take mailers urgent newsletters
  rangelog queue take mailers urgent --wait 0s --count 10 --ack
  rangelog queue take ledger payments --ordered --lease 2m")]
pub(crate) struct Take {
    /// The queue's name. Its first take creates it, at the start of each topic
    group: String,
    /// The topics, most urgent first
    #[arg(value_name = "TOPIC", required = true)]
    topics: Vec<String>,
    /// If there is no record, how long to wait for one
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    wait: Duration,
    /// How long the record is yours
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = positive_duration)]
    lease: Duration,
    /// Take up to this many records of one topic, and print a line for each
    #[arg(long, short = 'n', value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    count: u32,
    /// Serve each key to one worker at a time, in order. A queue's first take decides this for good
    #[arg(long)]
    ordered: bool,
    /// Acknowledge the record once it is printed and, from a pipe, read
    #[arg(long)]
    ack: bool,
    #[command(flatten)]
    report: Report,
}

#[derive(Args)]
pub(crate) struct Receipts {
    /// The `receipt` that `queue take` printed
    #[arg(value_name = "RECEIPT", required = true)]
    receipts: Vec<String>,
    #[command(flatten)]
    report: Report,
}

impl QueueCommand {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Take(take) => take.run().await,
            Self::Ack(receipts) => receipts.settle("acknowledged", async |client, it| client.ack(it).await).await,
            Self::Nack { delay, receipts } => {
                receipts.settle("returned", async |client, it| client.nack(it, delay).await).await
            }
            Self::Extend { lease, receipts } => {
                receipts.settle("extended", async |client, it| client.extend(it, lease).await).await
            }
        }
    }
}

impl Take {
    async fn run(self) -> anyhow::Result<ExitCode> {
        let client = self.report.target.client()?;
        let queue = client.queue(&self.group, &self.topics).lease(self.lease);
        let queue = if self.ordered { queue.ordered(true) } else { queue };
        let Taken { jobs, skipped, .. } = queue.ack_and_take(None::<String>, self.count, self.wait).await?;
        if skipped > 0 {
            let records = counted(skipped, "record");
            _ = writeln!(io::stderr(), "warning: the queue skipped {records}, deleted before it had finished");
        }
        if jobs.is_empty() {
            _ = writeln!(io::stderr(), "no record came within {}", format_duration(self.wait));
            return Ok(ExitCode::from(WAIT_RAN_OUT));
        }
        let mut received = Vec::new();
        let printed = self.print(&jobs, &mut received).await;
        if self.ack
            && !received.is_empty()
            && let Some(refusal) = client.ack_all(received).await?.pop()
        {
            return Err(refusal.error).context("cannot acknowledge");
        }
        // Not even a closed pipe is a success here: the records are leased, and nobody has seen them.
        printed.map_err(|error| anyhow!("cannot write to standard output, so the record comes again: {error}"))?;
        Ok(ExitCode::SUCCESS)
    }

    /// Adds the receipts of the records that the output has received, and waits for that if they are to be used.
    async fn print<'a>(&self, jobs: &'a [Job], received: &mut Vec<&'a str>) -> io::Result<()> {
        let mut sink = Sink::open()?;
        for job in jobs {
            let tail = Tail::Taken { receipt: &job.receipt, attempt: job.attempt, skipped: job.skipped };
            sink.push(&*job.receipt, |out| lines::written(&job.topic, &job.record).to(out, tail))?;
        }
        sink.flush(|receipt| received.push(receipt)).await?;
        match jobs {
            _ if !self.ack || sink.in_doubt() == 0 => Ok(()),
            // Whoever reads the only line has wanted it, even if it then leaves at once.
            [only] => sink.drain().await.map(|()| received.push(&only.receipt)),
            _ => sink.settle(|receipt| received.push(receipt)).await,
        }
    }
}

impl Receipts {
    /// A receipt that is refused does not keep the others from being tried.
    async fn settle(
        self,
        done: &str,
        settle: impl AsyncFn(&Client, &str) -> rangelog_client::Result<()>,
    ) -> anyhow::Result<ExitCode> {
        let client = self.report.target.client()?;
        let mut settled = 0_u32;
        for (number, receipt) in (1..).zip(&self.receipts) {
            match settle(&client, receipt).await {
                Ok(()) => settled += 1,
                Err(error) if self.receipts.len() == 1 || error.kind().is_transient() => return Err(error.into()),
                Err(error) => _ = writeln!(io::stderr(), "error: receipt {number}: {error}"),
            }
        }
        self.report.print(&json!({ done: settled }), |_| format!("{} {done}.", counted(settled, "record")))?;
        Ok(if settled as usize == self.receipts.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
