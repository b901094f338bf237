//! What transactions mean for `produce`, `consume`, `queue` and `topic export`.

use std::io::Write;

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{consumed, numbered, producer, storing};
use crate::harness::{Cli, Cluster, Process, eventually};

/// Starts storing enough lines to take a while, and waits until some are in the topic.
fn begin_storing(cli: &Cli, lines: &[String]) -> Process {
    let before = cli.committed("t").unwrap();
    let mut producing = Process::spawn(&mut cli.command("produce t --transaction"));
    producing.stdin().write_all(lines.join("\n").as_bytes()).unwrap();
    eventually("some are stored", || (cli.committed("t")? > before).then_some(()).ok_or_else(String::new));
    producing
}

#[test]
fn a_bad_line_or_a_signal_leaves_nothing_and_holds_no_reader_back() {
    let (_cluster, cli) = Cluster::of_one();
    // Small batches make for many requests.
    cli.run("topic create t --set max.message.bytes=1KiB").success();
    cli.run("produce t . --transaction").assert_failure(1, &["is a directory"]);
    let bad = "{\"value\":\"v\"}\n".repeat(5000) + "oops\n";
    cli.feed("produce t --transaction --format json", bad).assert_failure(1, &["line 5001", "no record was stored"]);
    assert!(cli.committed("t").unwrap() > 0, "the bad line came before anything was sent");

    let mut producing = begin_storing(&cli, &numbered(1_000_000));
    producing.signal(Signal::INT);
    producing.wait().assert_failure(1, &["stopped", "no record was stored"]);

    cli.feed("produce t --transaction", "").success();
    cli.feed("produce t --transaction", "a\nb\n").success();
    assert_eq!(consumed(&cli, "t"), ["a", "b"]);
}

#[test]
fn every_line_is_stored_once_though_a_node_is_killed_and_the_topic_gains_ranges() {
    let mut cluster = Cluster::start(3);
    let cli = cluster.cli();
    cli.run("topic create t --ranges 3 --set max.message.bytes=4KiB").success();
    let lines = numbered(100_000);
    let mut producing = begin_storing(&cli, &lines);
    cluster.kill([1]);
    cli.run("topic alter t --ranges 5").success();
    producing.wait().success();
    let stored = eventually("the markers are written", || {
        Some(consumed(&cli, "t")).filter(|stored| stored.len() >= lines.len()).ok_or_else(String::new)
    });
    assert!(stored == lines, "{} lines came back", stored.len());
}

#[tokio::test(flavor = "multi_thread")]
async fn readers_groups_and_queues_stop_at_an_open_transaction_and_skip_an_aborted_one() {
    let (_cluster, cli) = Cluster::of_one();
    cli.feed("produce t", "a\n").success();
    let mut producer = producer(&cli, "p").await;
    let transaction = storing(&mut producer, "t", &["b"]).await;
    cli.feed("produce t", "c\n").success();
    let take = |wait| cli.run(&format!("queue take workers t --count 9 --ack --wait {wait}")).success();
    let value = |line: String| line.parse::<Value>().unwrap()["value"].clone();

    assert_eq!([consumed(&cli, "t"), consumed(&cli, "t --group g")], [["a"], ["a"]]);
    assert_eq!(value(take("1m")), "a");
    assert_eq!(consumed(&cli, "t --uncommitted"), ["a", "b", "c"]);
    assert_eq!(consumed(&cli, "t --uncommitted --follow --count 3"), ["a", "b", "c"]);
    cli.run("consume t --uncommitted --group g").assert_failure(2, &["--uncommitted"]);

    transaction.abort().await.unwrap();
    assert_eq!(consumed(&cli, "t --group g"), ["c"]);
    assert_eq!(value(take("1m")), "c");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_export_has_the_committed_records_that_a_reader_gets_at_their_offsets() {
    let (_cluster, cli) = Cluster::of_one();
    let folder = TempDir::new().unwrap();
    let mut producer = producer(&cli, "p").await;
    let placed = |topic: &str| {
        let place = |line: &String| {
            let record: Value = line.parse().unwrap();
            ["range", "offset", "value"].map(|field| record[field].clone())
        };
        Vec::from_iter(consumed(&cli, &format!("{topic} --format json")).iter().map(place))
    };
    for (topic, shape) in [("fixed", ""), ("elastic", "--elastic --set kafka.partitions=4")] {
        let file = folder.path().join(topic).display().to_string();
        cli.run(&format!("topic create {topic} {shape}")).success();
        storing(&mut producer, topic, &["a", "b"]).await.commit().await.unwrap();
        storing(&mut producer, topic, &["aborted"]).await.abort().await.unwrap();
        storing(&mut producer, topic, &["c"]).await.commit().await.unwrap();
        let open = storing(&mut producer, topic, &["open"]).await;
        let behind = String::from_iter((0..20).map(|key| format!("{{\"key\":\"{key}\",\"value\":\"behind\"}}\n")));
        cli.feed(&format!("produce {topic} --format json"), &behind).success();
        if topic == "elastic" {
            cli.run("topic split elastic --range 0").success();
            cli.feed("produce elastic --format json", &behind).success();
        }

        assert_eq!(cli.json(&format!("topic export {topic} {file} --no-wait")).unwrap()["records"], 3);
        assert!(cli.run(&format!("consume {topic}")).stderr.contains("an open transaction holds back records"));
        cli.run(&format!("topic import {file} --name {topic}-copy")).success();
        assert_eq!(placed(&format!("{topic}-copy")), placed(topic));

        let mut exporting = Process::spawn(&mut cli.command(&format!("topic export {topic} {file}")));
        exporting.wait_for_line("waiting, because an open transaction");
        open.commit().await.unwrap();
        exporting.wait().success();
        assert_eq!(cli.run(&format!("consume {topic}")).stderr, "");
        cli.run(&format!("topic import {file} --name {topic}-whole")).success();
        assert_eq!(placed(&format!("{topic}-whole")), placed(topic));
    }
}
