//! What the machine does with no broker in the way. Both functions block, and give bytes a second.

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
const FILE_BLOCKS: u64 = 64;
/// There is a writer for each replica, since the three nodes of a local cluster share one disk.
const WRITERS: usize = 3;

/// What each of three writers gets when all three overwrite and sync blocks of 1 MiB.
pub fn disk(dir: &Path, duration: Duration) -> Result<f64> {
    let block = random_block();
    let files = (0..WRITERS).map(|_| filled_file(dir, &block)).collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(WRITERS);
    let write = |file: &File| {
        start.wait();
        let began = Instant::now();
        let mut blocks = 0;
        while began.elapsed() < duration {
            file.write_all_at(&block, blocks % FILE_BLOCKS * BLOCK_BYTES as u64)?;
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
