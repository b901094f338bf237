//! `rangelog inspect`.

use std::{fs, path::Path};

use serde_json::Value;

use crate::harness::{Cluster, Output, Process, rangelog};

fn inspect(dir: &Path, args: &str) -> Output {
    Process::run(rangelog(&format!("inspect {args}")).arg(dir), "")
}

#[test]
fn what_a_killed_node_acknowledged_is_dumped_and_nothing_is_changed() {
    let (mut cluster, cli) = Cluster::of_one();
    let dir = cluster.data_dir(1);
    cli.run("topic create orders --ranges 2").success();
    cli.feed("produce orders --range 1", "a\nb\nc\n").success();
    cli.run("topic trim orders --range 1 --before 1").success();
    inspect(&dir, "").assert_failure(1, &["a node is running"]);
    cli.feed("produce orders --range 1", "d\n").success();
    cluster.kill([1]);

    let before = cluster.files(1);
    let dumped = inspect(&dir, "--records orders --range 1").success();
    let records = dumped.lines().map(|line| line.parse::<Value>().unwrap());
    let records = Vec::from_iter(records.map(|record| format!("{} {}", record["offset"], record["value"])));
    assert_eq!(records, [r#"1 "b""#, r#"2 "c""#, r#"3 "d""#]);
    assert!(inspect(&dir, "").success().contains("orders  1"));
    assert!(cluster.files(1) == before);

    inspect(&dir, "--records missing").assert_failure(1, &["no topic \"missing\""]);
    inspect(&dir.join("raft"), "").assert_failure(1, &["no node has run"]);
    inspect(&dir.join("nowhere"), "").assert_failure(1, &["cannot open"]);
}

#[test]
fn damage_to_any_kind_of_file_is_found_and_named() {
    let mut cluster = Cluster::start(1);
    let dir = cluster.data_dir(1);
    cluster.cli().feed("produce orders", "a\n").success();
    // A start empties the journal into the segment files.
    cluster.terminate(1).success();
    cluster.start_nodes([1]);
    cluster.terminate(1).success();
    let report: Value = inspect(&dir, "--json").success().parse().unwrap();
    assert_eq!((&report["copies"][0]["topic"], &report["copies"][0]["end"]), (&"orders".into(), &1.into()));
    let segment = format!("segments/{}", report["copies"][0]["file"].as_str().unwrap());

    for (file, words) in [(&*segment, "damaged at offset 0"), ("raft/log", "raft/log"), ("identity", "identity")] {
        let path = dir.join(file);
        let sound = fs::read(dir.join(file)).unwrap();
        let mut damaged = sound.clone();
        *damaged.last_mut().unwrap() ^= 1;
        fs::write(&path, damaged).unwrap();
        inspect(&dir, "").assert_failure(1, &[words]);
        fs::write(&path, sound).unwrap();
    }
    for (file, words) in [(&*segment, "missing"), ("journal", "journal"), ("catalog", "catalog")] {
        fs::rename(dir.join(file), dir.join("aside")).unwrap();
        inspect(&dir, "").assert_failure(1, &[words]);
        fs::rename(dir.join("aside"), dir.join(file)).unwrap();
    }
    inspect(&dir, "").success();
}
