//! What readers that have stalled cost a real node.

use std::{
    fs,
    io::Read,
    process::{Child, Stdio},
};

use crate::harness::{Cluster, eventually};

const RECORD_BYTES: usize = 5 << 20;
const READERS: usize = 12;

/// The memory of node 1 that is not backed by a file.
fn resident_bytes(cluster: &mut Cluster) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", cluster.process(1).pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[test]
fn a_node_keeps_no_copy_of_a_large_record_for_each_subscriber_that_has_stalled() {
    let (mut cluster, cli) = Cluster::of_one();
    cli.feed("produce orders", vec![b'x'; RECORD_BYTES]).success();
    // Each ends by itself when its pipe is dropped.
    let stall = |_| -> Child {
        let mut reader = cli.command("consume orders --follow").stdout(Stdio::piped()).spawn().unwrap();
        reader.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        reader
    };
    let mut stalled = vec![stall(0)];
    let with_one = resident_bytes(&mut cluster);
    stalled.extend((0..READERS).map(stall));

    eventually("the node has freed what it sent", || {
        let growth = resident_bytes(&mut cluster).saturating_sub(with_one);
        let charged = cluster.metric(1, "rangelog_reader_memory_bytes");
        let is_freed = growth < READERS * RECORD_BYTES / 2 && charged == Some(0.0);
        is_freed.then_some(()).ok_or_else(|| format!("it has grown by {growth} bytes, and {charged:?} are charged"))
    });
    for mut reader in stalled {
        drop(reader.stdout.take());
        assert!(reader.wait().unwrap().success());
    }
}
