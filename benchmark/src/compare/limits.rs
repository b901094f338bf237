//! What the machine does with no broker in the way. The public functions block, and give bytes a second.

use std::{
    fs::File,
    io::{self, Read, Seek, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::FileExt,
    path::Path,
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

const BLOCK_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4096;
const FILE_BLOCKS: u64 = 64;
/// A writer stops after so many, so that appending does not fill the disk.
const MAX_BLOCKS: u64 = 512;
/// There is a writer for each replica, since the three nodes of a local cluster share one disk.
const WRITERS: usize = 3;

/// Where a writer puts its blocks.
#[derive(Clone, Copy)]
pub enum Writing {
    /// Over a small file, again and again, which costs the file system nothing.
    Overwrite,
    /// At the end of a file, as a log must.
    Append,
}

/// What each of three writers gets when all three write and sync blocks of 1 MiB: through the page cache or past it,
/// whichever is faster.
pub fn disk(dir: &Path, writing: Writing, duration: Duration) -> Result<f64> {
    let buffer = [random_block(), random_block()].concat();
    // Direct I/O needs memory that is aligned.
    let block = &buffer[buffer.as_ptr().align_offset(PAGE_BYTES)..][..BLOCK_BYTES];
    let files = (0..WRITERS).map(|_| filled_file(dir, block)).collect::<Result<Vec<_>>>()?;
    let cached = write_side_by_side(&files, block, writing, duration / 2)?;
    #[cfg(target_os = "linux")]
    if files.iter().all(|file| rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT).is_ok()) {
        return Ok(cached.max(write_side_by_side(&files, block, writing, duration / 2)?));
    }
    Ok(cached)
}

fn write_side_by_side(files: &[File], block: &[u8], writing: Writing, duration: Duration) -> Result<f64> {
    let start = Barrier::new(WRITERS);
    let write = |file: &File| {
        start.wait();
        let end = file.metadata()?.len();
        let began = Instant::now();
        let mut blocks = 0;
        while began.elapsed() < duration && blocks < MAX_BLOCKS {
            let position = match writing {
                Writing::Overwrite => blocks % FILE_BLOCKS * BLOCK_BYTES as u64,
                Writing::Append => end + blocks * BLOCK_BYTES as u64,
            };
            file.write_all_at(block, position)?;
            file.sync_data()?;
            blocks += 1;
        }
        io::Result::Ok(rate(blocks, began))
    };
    thread::scope(|scope| {
        let writers: Vec<_> = files.iter().map(|file| scope.spawn(|| write(file))).collect();
        let rates = writers.into_iter().map(|writer| writer.join().expect("a writer does not panic"));
        Ok(rates.sum::<io::Result<f64>>()? / WRITERS as f64)
    })
}

/// A cached file, read and written to a loopback socket whose other end is read and dropped.
pub fn file_to_socket(dir: &Path, duration: Duration) -> Result<f64> {
    let mut block = random_block();
    let mut file = filled_file(dir, &block)?;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut sender = TcpStream::connect(listener.local_addr()?)?;
    let (mut receiver, _) = listener.accept()?;
    let receiving = thread::spawn(move || {
        let mut block = vec![0; BLOCK_BYTES];
        while receiver.read(&mut block).is_ok_and(|read| read > 0) {}
    });
    let began = Instant::now();
    let mut blocks = 0;
    while began.elapsed() < duration {
        if blocks % FILE_BLOCKS == 0 {
            file.rewind()?;
        }
        file.read_exact(&mut block)?;
        sender.write_all(&block)?;
        blocks += 1;
    }
    drop(sender);
    receiving.join().expect("the receiver does not panic");
    Ok(rate(blocks, began))
}

fn rate(blocks: u64, began: Instant) -> f64 {
    (blocks * BLOCK_BYTES as u64) as f64 / began.elapsed().as_secs_f64()
}

fn random_block() -> Vec<u8> {
    let mut block = vec![0; BLOCK_BYTES];
    rand::fill(&mut block[..]);
    block
}

fn filled_file(dir: &Path, block: &[u8]) -> Result<File> {
    let mut file = tempfile::tempfile_in(dir).context("cannot make a file; choose a place with --dir")?;
    (0..FILE_BLOCKS).try_for_each(|_| file.write_all(block))?;
    file.sync_all()?;
    Ok(file)
}
