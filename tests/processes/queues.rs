//! The `queue` commands, against a real node.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Cluster, eventually};

#[test]
fn a_worker_takes_fails_extends_and_acknowledges() {
    let (_cluster, cli) = Cluster::of_one();
    let take = |args: &str| serde_json::from_str::<Value>(&cli.run(&format!("queue take w {args}")).success()).unwrap();
    let receipt = |job: &Value| job["receipt"].as_str().unwrap().to_owned();
    cli.run("topic create a").success();
    cli.run("topic create b --set queue.max_attempts=2").success();
    cli.feed("produce b", "B1\nB2\nB3\nB4\n").success();
    cli.run("queue take w b missing").assert_failure(1, &["missing does not exist"]);
    cli.run("queue take w b --lease 0s").assert_failure(2, &["more than zero"]);

    let first = take("a b b --lease 1h");
    assert_eq!([&first["topic"], &first["value"], &first["attempt"]], [&json!("b"), &json!("B1"), &json!(1)]);
    cli.run(&format!("queue extend {} --lease 2h", receipt(&first))).success();
    assert_eq!(cli.json(&format!("queue nack {} --delay 0s", receipt(&first))), Ok(json!({"returned": 1})));
    let again = take("b --lease 1h");
    assert_eq!([&again["value"], &again["attempt"]], [&json!("B1"), &json!(2)]);
    cli.run(&format!("queue ack {}", receipt(&first))).assert_failure(1, &["expired"]);
    cli.run("queue ack forged").assert_failure(1, &["not a receipt"]);
    cli.run(&format!("queue nack {}", receipt(&again))).success();

    cli.run(&format!("queue ack {}", receipt(&take("b --lease 1h")))).success();
    assert_eq!(cli.run("queue take w b --count 5 --lease 1h --ack").success().lines().count(), 2);
    cli.run("queue take w a b --wait 0s").assert_failure(3, &["no record"]);
    eventually("the dead letter is stored", || {
        cli.run("consume b.dead-letter").ok().and_then(|text| if text == "B1\n" { Ok(()) } else { Err(text) })
    });
    cli.feed("produce a --format json", first.to_string()).success();
}

#[test]
fn a_record_that_lies_unread_in_a_pipe_is_not_acknowledged() {
    let (_cluster, cli) = Cluster::of_one();
    for (topic, records) in [("one", "A\n"), ("two", "A\nB\n")] {
        cli.feed(&format!("produce {topic}"), records).success();
        let mut command = cli.command(&format!("queue take w {topic} --count 2 --ack --lease 1s --wait 1m"));
        let mut taker = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let pipe = taker.stdout.take().unwrap();
        let unread = || rustix::io::ioctl_fionread(&pipe).unwrap();
        eventually("it has written", || (unread() > 0).then_some(()).ok_or_else(String::new));
        drop(pipe);
        assert_eq!(taker.wait().unwrap().code(), Some(1));
    }
    for topic in ["one", "two"] {
        assert!(cli.run(&format!("queue take w {topic} --wait 1m")).success().contains(r#""attempt":2"#));
    }
}

#[test]
fn one_name_cannot_be_both_a_queue_and_a_consumer_group() {
    let (_cluster, cli) = Cluster::of_one();
    cli.feed("produce t", "T1\nT2\n").success();
    cli.run("consume t --group readers --count 1").success();
    cli.run("queue take workers t --lease 1h --ack").success();

    cli.run("queue take readers t").assert_failure(1, &["is a consumer group"]);
    cli.run("consume t --group workers").assert_failure(1, &["is a queue"]);
    assert_eq!(cli.run("consume t --group readers").success(), "T2\n");
    assert!(cli.run("queue take workers t").success().contains("T2"));
}
