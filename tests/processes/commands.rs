//! The client commands, against real nodes.

use std::{
    io::{BufRead, BufReader, Write},
    process::Stdio,
};

use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, Process, eventually};

fn records(cli: &Cli, args: &str) -> Vec<Value> {
    let text = cli.run(&format!("consume {args} --format json")).success();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn values(records: &[Value]) -> Vec<&str> {
    let mut values: Vec<_> = records.iter().map(|record| record["value"].as_str().unwrap()).collect();
    values.sort_unstable();
    values
}

#[test]
fn a_topic_is_created_altered_trimmed_and_deleted() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create orders --set retention.ms=1h").success();
    cli.run("topic create orders").assert_failure(1, &["exists"]);
    cli.feed("produce orders", "a\nb\nc\n").success();
    cli.run("topic trim orders --range 0 --before 4").assert_failure(1, &["past the end"]);
    cli.run("topic trim orders --range 0 --before 1").success();
    cli.run("topic alter orders --partitions 2").success();

    let described = cli.json("topic describe orders").unwrap();
    assert_eq!((&described["elastic"], &described["settings"]["retention.ms"]), (&json!(false), &json!("1h")));
    let added = json!({"range": 1, "state": "active", "primary": 1, "start": 0, "end": 0, "stable": 0,
        "segments": [{"base": 0, "end": 0, "state": "active", "replicas": [1], "bytes": null, "records": 0,
            "tiered": false}]});
    assert_eq!((&described["ranges"][0]["start"], &described["ranges"][1]), (&json!(1), &added));
    let listed = cli.run("topic list").success();
    assert!(
        listed.starts_with("TOPIC   RANGES  REPLICAS  KIND         SIZE\norders  2       1         partitioned  "),
        "{listed}"
    );
    assert_eq!(cli.run("consume orders").success(), "b\nc\n");

    cli.run("topic delete orders").success();
    cli.run("consume orders").assert_failure(1, &["does not exist"]);
}

#[test]
fn bad_input_is_explained_and_changes_nothing() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create a/b").assert_failure(1, &["not a legal topic name"]);
    cli.run("topic create t --set retension.ms=1d").assert_failure(1, &["did you mean retention.ms"]);
    cli.feed("produce t --format json", "oops\n").assert_failure(1, &["line 1", "0 records were stored"]);
    cli.feed("produce t --format json", r#"{"value":"v","timestamp":-5}"#).assert_failure(1, &["negative"]);
    cli.feed("produce t", vec![b'x'; 8 << 20]).assert_failure(1, &["line 1", "max.message.bytes"]);
    cli.run("produce t no-such-file").assert_failure(1, &["cannot open"]);
    for wrong_call in ["topic alter t", "consume t --offset 1", "consume t --from 31/1", "topic list --server nowhere"]
    {
        cli.run(wrong_call).assert_failure(2, &["error"]);
    }
    assert_eq!(cli.json("topic list"), Ok(json!([])));
}

#[test]
fn produce_stores_every_line_before_a_bad_one_and_none_after() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create t --set max.message.bytes=1KiB").success();
    let input = "{\"value\":\"a\"}\n\n{\"value\":\"b\"}\n{\"value\":\n{\"value\":\"never\"}\n";
    cli.feed("produce t --format json", input).assert_failure(1, &["line 4", "2 records were stored"]);
    let input = format!("c\n{}\nnever\n", "x".repeat(1024));
    cli.feed("produce t", input).assert_failure(1, &["line 2", "max.message.bytes", "1 record was stored"]);
    assert_eq!(cli.run("consume t").success(), "a\nb\nc\n");
}

#[test]
fn produce_reads_what_consume_writes() {
    let (_cluster, cli) = Cluster::of_one();
    cli.feed("produce original --key k", b"\xef\xbb\xbftext\r\n\xff\xfe").success();
    let input =
        r#"{"key_base64":"/w==","value":null,"timestamp":7,"headers":[["a","\n"],["a",null],["b",{"base64":"/w=="}]]}"#;
    cli.feed("produce original --format json", input).success();
    cli.feed("produce copy --format json --compression zstd", cli.run("consume original --format json").success())
        .success();

    let contents = |topic| {
        let mut records = records(&cli, topic);
        let is_content = |field: &str| !["topic", "range", "offset", "cursor"].contains(&field);
        records.iter_mut().for_each(|record| record.as_object_mut().unwrap().retain(|field, _| is_content(field)));
        records
    };
    let copy = contents("copy");
    assert_eq!(copy, contents("original"));
    assert_eq!([&copy[0]["key"], &copy[0]["value"], &copy[1]["value_base64"]], ["k", "text", "//4="]);
    assert_eq!(copy[2], serde_json::from_str::<Value>(input).unwrap());
}

#[test]
fn every_records_cursor_resumes_exactly_until_what_follows_is_deleted() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create t --ranges 3").success();
    let record = |n: i64| json!({"key": n.to_string(), "value": n.to_string(), "timestamp": 1_000_000_000_000 + n});
    let input: String = (0..9).map(|n| format!("{}\n", record(n))).collect();
    cli.feed("produce t --format json", input).success();
    let all = records(&cli, "t");
    let cursor = |index: usize| all[index]["cursor"].as_str().unwrap();
    for index in 0..9 {
        assert_eq!(values(&records(&cli, &format!("t --from {}", cursor(index)))), values(&all[index + 1..]));
    }
    assert_eq!(values(&records(&cli, "t --from 1000000000007")), ["7", "8"]);
    assert_eq!(values(&records(&cli, "t --range 0 --offset 1 --count 1")), values(&all[1..2]));

    cli.run("topic alter t --ranges 4").success();
    cli.feed("produce t --range 3", "added\n").success();
    assert_eq!(cli.run(&format!("consume t --from {}", cursor(8))).success(), "added\n");

    cli.run("topic trim t --range 0 --before 2").success();
    cli.run(&format!("consume t --from {}", cursor(0))).assert_failure(1, &["range 0", "begins at 2"]);
    cli.run(&format!("consume t --from {}", &cursor(8)[..20])).assert_failure(1, &["damaged"]);
    cli.run("topic delete t").success();
    cli.run("topic create t --ranges 4").success();
    cli.run(&format!("consume t --from {}", cursor(8))).assert_failure(1, &["deleted one of that name"]);
}

#[test]
fn a_typed_line_reaches_a_follower_which_ends_quietly_when_its_pipe_closes() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create t").success();
    let mut producer = Process::spawn(&mut cli.command("produce t"));
    let mut follower = cli.command("consume t --follow").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut typed = producer.stdin();
    let mut printed = BufReader::new(follower.stdout.take().unwrap()).lines();
    for line in ["one", "two"] {
        writeln!(typed, "{line}").unwrap();
        assert_eq!(printed.next().unwrap().unwrap(), line);
    }
    drop(printed);
    eventually("the follower exits", || follower.try_wait().unwrap().ok_or_else(String::new));
    let output = follower.wait_with_output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(0), Vec::new()));
}
