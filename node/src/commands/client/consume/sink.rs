//! Standard output, for a consumer that must know exactly which records it has written.
//!
//! Invariant: a record is reported only once the system has taken the whole of its line.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
};

use rangelog_client::Position;
use tokio::{io::Interest, net::unix::pipe};

const BUFFER_BYTES: usize = 64 << 10;
/// Linux writes this much to a pipe wholly or not at all, so an interrupted consumer leaves no half of a short line.
const ATOMIC_BYTES: usize = 4096;

pub(super) struct Sink {
    output: Output,
    buffer: Vec<u8>,
    /// How much of the buffer has been written.
    written: usize,
    /// The records that have not been, each with where its line ends.
    lines: VecDeque<(usize, Position)>,
}

enum Output {
    /// It never blocks, so that Ctrl-C is heard while its reader is stalled.
    Pipe(pipe::Sender),
    Other(File),
}

impl Sink {
    pub fn open() -> io::Result<Self> {
        let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let is_pipe = std::os::unix::fs::FileTypeExt::is_fifo(&file.metadata()?.file_type());
        // Opened anew, because making the inherited handle non-blocking would affect all who share it.
        let pipe = is_pipe.then(|| pipe::OpenOptions::new().open_sender("/proc/self/fd/1").ok()).flatten();
        let output = pipe.map_or(Output::Other(file), Output::Pipe);
        Ok(Self { output, buffer: Vec::new(), written: 0, lines: VecDeque::new() })
    }

    /// Buffers the line that `write` makes.
    pub fn push(&mut self, record: Position, write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        write(&mut self.buffer).map(|()| self.lines.push_back((self.buffer.len(), record)))
    }

    pub fn is_full(&self) -> bool {
        self.buffer.len() >= BUFFER_BYTES
    }

    /// Writes all that is buffered. If it fails or is dropped, `on_written` has still heard of every whole line.
    pub async fn flush(&mut self, mut on_written: impl FnMut(Position)) -> io::Result<()> {
        while let Some(&(first_end, _)) = self.lines.front() {
            let wrote = match &mut self.output {
                Output::Other(file) => file.write(&self.buffer[self.written..]),
                Output::Pipe(pipe) => {
                    let ends = self.lines.iter().map(|&(end, _)| end);
                    let end = ends.take_while(|end| end - self.written <= ATOMIC_BYTES).last().unwrap_or(first_end);
                    pipe.writable().await?;
                    pipe.try_write(&self.buffer[self.written..end])
                }
            };
            match wrote {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(bytes) => self.written += bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock && matches!(self.output, Output::Pipe(_)) => {}
                Err(error) => return Err(error),
            }
            while let Some((_, record)) = self.lines.pop_front_if(|(end, _)| *end <= self.written) {
                on_written(record);
            }
        }
        self.buffer.clear();
        self.written = 0;
        Ok(())
    }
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
