//! NATS JetStream, with a stream for each range. It has no batches: a batch is as many messages, sent in one write.
//!
//! Writes use the plain protocol, so that this generator is no dearer than the others.

use std::{io::Write, ops::Range};

use anyhow::{Context, Result, bail, ensure};
use async_nats::jetstream::{
    self,
    consumer::{AckPolicy, pull},
    stream,
};
use futures::{StreamExt, TryStreamExt, future::try_join_all};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::{
    compare::generator::{Connection, Log, Until},
    ledger::Values,
    nats::Nats,
    topic::fresh_name,
};

const MESSAGES_PER_PULL: usize = 2048;

pub struct Streams {
    jetstream: jetstream::Context,
    topic: String,
    /// Each range's stream, with the address of its leader. A stream's subject is its name.
    streams: Vec<(stream::Stream, String)>,
}

impl Streams {
    pub async fn create(nats: &Nats, ranges: u32) -> Result<Self> {
        let topic = fresh_name();
        let create = |range| nats.create_stream(format!("{topic}-{range}").as_str().into());
        let streams = try_join_all((0..ranges).map(create)).await?;
        Ok(Self { jetstream: nats.jetstream.clone(), topic, streams })
    }
}

impl Log for Streams {
    type Connection = Publisher;

    fn name(&self) -> &str {
        &self.topic
    }

    async fn connect(&self, range: u32) -> Result<Publisher> {
        let (stream, leader) = &self.streams[range as usize];
        let mut socket = BufReader::with_capacity(64 << 10, TcpStream::connect(leader).await?);
        socket.get_ref().set_nodelay(true)?;
        let inbox = format!("i{:x}", rand::random::<u32>());
        socket.write_all(format!("CONNECT {{\"verbose\":false}}\r\nSUB {inbox}.* 1\r\n").as_bytes()).await?;
        let subject = stream.cached_info().config.name.clone();
        Ok(Publisher { socket, subject, inbox, out: Vec::new(), line: String::new() })
    }

    async fn read(&self, range: u32, until: Until, found: &mut dyn FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let (stream, _) = &self.streams[range as usize];
        let wanted = match until {
            Until::End => stream.get_info().await?.state.messages as usize,
            Until::Dropped => usize::MAX,
        };
        let config = pull::Config { ack_policy: AckPolicy::None, memory_storage: true, ..Default::default() };
        let consumer = stream.create_consumer(config).await?;
        let mut messages = consumer.stream().max_messages_per_batch(MESSAGES_PER_PULL).messages().await?.take(wanted);
        while let Some(message) = messages.try_next().await? {
            found(message.info().map_err(anyhow::Error::from_boxed)?.stream_sequence, &message.payload)?;
        }
        Ok(())
    }

    async fn delete(self) -> Result<()> {
        for (stream, _) in &self.streams {
            self.jetstream.delete_stream(&stream.cached_info().config.name).await?;
        }
        Ok(())
    }
}

pub struct Publisher {
    socket: BufReader<TcpStream>,
    subject: String,
    /// A message's acknowledgement comes to this subject, followed by the record's id.
    inbox: String,
    out: Vec<u8>,
    line: String,
}

impl Publisher {
    async fn next_line(&mut self) -> Result<&str> {
        self.line.clear();
        ensure!(self.socket.read_line(&mut self.line).await? > 0, "NATS closed the connection");
        Ok(self.line.trim_end())
    }
}

impl Connection for Publisher {
    async fn send(&mut self, ids: Range<u64>, values: &Values) -> Result<()> {
        self.out.clear();
        for (id, value) in ids.clone().zip(values.make(ids)) {
            write!(self.out, "PUB {} {}.{id} {}\r\n", self.subject, self.inbox, value.len())?;
            self.out.extend_from_slice(&value);
            self.out.extend_from_slice(b"\r\n");
        }
        Ok(self.socket.write_all(&self.out).await?)
    }

    async fn receive(&mut self, mut records: u32, stored: &mut dyn FnMut(u64, u64)) -> Result<()> {
        while records > 0 {
            match self.next_line().await? {
                "PING" => self.socket.write_all(b"PONG\r\n").await?,
                line if line.starts_with("INFO ") => {}
                line => {
                    let Some(id) = acknowledged_id(line) else { bail!("NATS said {line:?}") };
                    let answer = self.next_line().await?;
                    stored(sequence(answer).with_context(|| format!("NATS answered {answer:?}"))?, id);
                    records -= 1;
                }
            }
        }
        Ok(())
    }
}

fn acknowledged_id(line: &str) -> Option<u64> {
    line.strip_prefix("MSG ")?.split_once('.')?.1.split_once(' ')?.0.parse().ok()
}

/// The sequence number in an acknowledgement. A refusal has the number 0, which gives `None`.
fn sequence(answer: &str) -> Option<u64> {
    answer.rsplit_once("\"seq\":")?.1.strip_suffix('}')?.parse().ok().filter(|&sequence| sequence > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_acknowledgement_counts_as_one() {
        assert_eq!([acknowledged_id("MSG i1f.42 1 25"), acknowledged_id("-ERR 'Slow Consumer'")], [Some(42), None]);
        assert_eq!(sequence(r#"{"stream":"s", "seq":7}"#), Some(7));
        assert_eq!(sequence(r#"{"error":{"code":503},"stream":"s","seq":0}"#), None);
    }
}
