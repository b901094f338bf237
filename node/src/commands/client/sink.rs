//! Standard output, for a command that must know which of its lines have been received.
//!
//! Invariant: a line is reported only once the system has taken the whole of it and, in a pipe, once the reader has
//! shown that it went through it. Nothing is reported after that reader has gone.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
    os::{fd::AsFd, unix::fs::FileTypeExt},
    time::{Duration, Instant},
};

use futures::FutureExt;
use tokio::{
    io::Interest,
    net::unix::pipe,
    time::{sleep, timeout},
};

const BUFFER_BYTES: usize = 64 << 10;
/// Linux writes this much to a pipe wholly or not at all, so an interrupted command leaves no half of a short line.
const ATOMIC_BYTES: u64 = 4096;
/// A reader that has emptied the pipe and is still there after this long is taken to be waiting for more.
const SETTLING: Duration = Duration::from_millis(250);
/// No event says that a pipe has been read from, so it is looked at this often while lines are in doubt.
const LOOK_INTERVAL: Duration = Duration::from_millis(25);

/// Takes lines, each with a `T` by which it is reported.
pub(super) struct Sink<T> {
    output: Output,
    buffer: Vec<u8>,
    /// How many bytes were written before those in the buffer.
    flushed: u64,
    progress: Progress,
    /// The lines that have not been reported, each with where it ends.
    lines: VecDeque<(u64, T)>,
}

enum Output {
    /// Writes never block, so that Ctrl-C is heard while its reader is stalled.
    Pipe(pipe::Sender),
    Other(File),
}

/// How many bytes have reached each stage.
///
/// To read is not to receive: `head -1` reads a whole block, prints one line of it and leaves.
struct Progress {
    written: u64,
    read: u64,
    read_at: Instant,
    received: u64,
}

impl Progress {
    fn new(now: Instant) -> Self {
        Self { written: 0, read: 0, read_at: now, received: 0 }
    }

    /// Takes in how much lies in a pipe that still has its reader. Some of that may be another writer's.
    fn on_look(&mut self, unread: u64, now: Instant) {
        let read = self.written.saturating_sub(unread);
        if read > self.read {
            // The reader came back for more, so it has finished with what it had.
            self.received = self.read;
            self.read = read;
            self.read_at = now;
        } else if self.read == self.written && now >= self.read_at + SETTLING {
            self.received = self.read;
        }
    }
}

impl<T> Sink<T> {
    pub fn open() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let is_pipe = file.metadata()?.file_type().is_fifo();
        // Opened anew, because making the inherited handle non-blocking would affect all who share it.
        let pipe = is_pipe.then(|| pipe::OpenOptions::new().open_sender("/proc/self/fd/1").ok()).flatten();
        let output = pipe.map_or(Output::Other(file), Output::Pipe);
        let progress = Progress::new(Instant::now());
        Ok(Self { output, buffer: Vec::new(), flushed: 0, progress, lines: VecDeque::new() })
    }

    /// Buffers the line that `write` makes.
    pub fn push(&mut self, line: T, write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        write(&mut self.buffer).map(|()| self.lines.push_back((self.flushed + self.buffer.len() as u64, line)))
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= BUFFER_BYTES
    }

    /// How many lines have been written in full, and are not known to have been received.
    pub fn in_doubt(&self) -> usize {
        self.lines.partition_point(|&(end, _)| end <= self.progress.written)
    }

    /// Writes all that is buffered. If it fails or is dropped, `on_received` has still heard of every line up to then.
    pub async fn flush(&mut self, mut on_received: impl FnMut(T)) -> io::Result<()> {
        while self.progress.written < self.flushed + self.buffer.len() as u64 {
            match self.write() {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(bytes) => self.progress.written += bytes as u64,
                Err(error) => match (error.kind(), &self.output) {
                    (io::ErrorKind::Interrupted, _) => {}
                    (io::ErrorKind::WouldBlock, Output::Pipe(pipe)) => {
                        timeout(SETTLING, pipe.writable()).await.unwrap_or(Ok(()))?;
                        self.look(&mut on_received)?;
                    }
                    _ => return self.look(on_received).and(Err(error)),
                },
            }
        }
        self.buffer.clear();
        self.flushed = self.progress.written;
        // All has been written. If the reader has gone since, the next call says so.
        _ = self.look(on_received);
        Ok(())
    }

    /// Waits until every line that has been written has been received. Dropping the future loses nothing.
    pub async fn settle(&mut self, mut on_received: impl FnMut(T)) -> io::Result<()> {
        while self.in_doubt() > 0 {
            self.look_later(&mut on_received).await?;
        }
        Ok(())
    }

    /// One step of [`Sink::settle`].
    pub async fn look_later(&mut self, on_received: impl FnMut(T)) -> io::Result<()> {
        sleep(LOOK_INTERVAL).await;
        self.look(on_received)
    }

    /// Waits until all that has been written has been read, whether or not the reader then stays.
    pub async fn drain(&self) -> io::Result<()> {
        let Output::Pipe(pipe) = &self.output else { return Ok(()) };
        loop {
            let has_gone = has_lost_reader(pipe);
            match rustix::io::ioctl_fionread(pipe)? {
                0 => return Ok(()),
                _ if has_gone => return Err(io::ErrorKind::BrokenPipe.into()),
                _ => sleep(LOOK_INTERVAL).await,
            }
        }
    }

    fn write(&mut self) -> io::Result<usize> {
        let written = self.progress.written;
        let rest = &self.buffer[(written - self.flushed) as usize..];
        let first = self.in_doubt();
        match &mut self.output {
            Output::Other(file) => file.write(rest),
            Output::Pipe(pipe) => {
                let fitting = self.lines.partition_point(|&(end, _)| end <= written + ATOMIC_BYTES);
                let (end, _) = self.lines[fitting.saturating_sub(1).max(first)];
                pipe.try_write(&rest[..(end - written) as usize])
            }
        }
    }

    fn look(&mut self, mut on_received: impl FnMut(T)) -> io::Result<()> {
        match &self.output {
            Output::Pipe(pipe) if has_lost_reader(pipe) => return Err(io::ErrorKind::BrokenPipe.into()),
            Output::Pipe(pipe) => self.progress.on_look(rustix::io::ioctl_fionread(pipe)?, Instant::now()),
            Output::Other(_) => self.progress.received = self.progress.written,
        }
        let Progress { received, written, .. } = self.progress;
        assert!(received <= written, "{received} bytes count as received, and only {written} were written");
        while let Some((_, line)) = self.lines.pop_front_if(|(end, _)| *end <= received) {
            on_received(line);
        }
        Ok(())
    }
}

fn has_lost_reader(pipe: &pipe::Sender) -> bool {
    pipe.ready(Interest::ERROR).now_or_never().is_some()
}

/// Resolves when the reader of a pipe has gone, so that `--follow | head` ends without waiting for another record.
pub(super) async fn closed() {
    // Unchecked, because checking would make the pipe non-blocking. Nothing is written through this handle.
    match io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked) {
        Ok(output) if output.ready(Interest::ERROR).await.is_ok() => {}
        // A file cannot be watched, and has no reader to lose.
        _ => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What counts as received of 100 bytes, after each look: how much is unread, and how many settlings have passed.
    fn received<const N: usize>(looks: [(u64, u32); N]) -> [u64; N] {
        let began = Instant::now();
        let mut progress = Progress { written: 100, ..Progress::new(began) };
        looks.map(|(unread, settlings)| {
            progress.on_look(unread, began + SETTLING * settlings);
            progress.received
        })
    }

    #[test]
    fn a_block_is_received_only_when_its_reader_comes_back_for_more() {
        assert_eq!(received([(100, 9), (60, 10), (60, 20), (20, 21)]), [0, 0, 0, 40]);
    }

    #[test]
    fn the_last_block_is_received_once_its_reader_has_stayed_for_a_while() {
        assert_eq!(received([(0, 9), (0, 9), (0, 10)]), [0, 0, 100]);
    }

    #[test]
    fn another_writers_bytes_can_only_delay_it() {
        assert_eq!(received([(500, 0), (60, 1), (90, 2), (0, 3)]), [0, 0, 0, 40]);
    }
}
