//! `consume --group` and `group`, against a real node: what is committed is what the output has received.

use std::{
    io::{BufRead, BufReader, Read},
    process::{Child, ChildStdout, Stdio},
};

use rustix::{
    io::ioctl_fionread,
    process::{Pid, Signal, kill_process},
};
use serde_json::json;

use crate::harness::{Cli, Cluster, Process, eventually, http_get};

/// A number of records whose lines are far more than a pipe holds.
const MANY: u64 = 40_000;

fn lines(numbers: std::ops::Range<u64>) -> String {
    numbers.map(|number| format!("record {number}\n")).collect()
}

fn with_records(count: u64) -> (Cluster, Cli) {
    let (cluster, cli) = Cluster::of_one();
    cli.feed("produce orders", lines(0..count)).success();
    (cluster, cli)
}

fn committed(cli: &Cli) -> Result<u64, String> {
    let described = cli.json("group describe billing")?;
    described["ranges"][0]["committed"].as_u64().ok_or_else(|| described.to_string())
}

/// A consumer whose output is in the test's hands, once it has written something. It ends when its pipe is dropped.
fn piped_consumer(cli: &Cli, flags: &str) -> (Child, ChildStdout) {
    let mut command = cli.command(&format!("consume orders --group billing {flags}"));
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let pipe = child.stdout.take().unwrap();
    eventually("it has written", || (ioctl_fionread(&pipe).unwrap() > 0).then_some(()).ok_or_else(String::new));
    (child, pipe)
}

fn exit_code(mut child: Child) -> Option<i32> {
    eventually("it exits", || child.try_wait().unwrap().ok_or_else(String::new)).code()
}

#[test]
fn a_group_commits_what_count_let_it_print_and_is_described_reset_and_deleted() {
    let (cluster, cli) = with_records(10);
    let lag = || {
        let metrics = http_get(&cluster.http(1), "/metrics").unwrap().1;
        metrics.lines().find(|line| line.starts_with("rangelog_group_lag{")).map(str::to_owned)
    };
    assert_eq!(cli.run("consume orders --group billing --count 3").success(), lines(0..3));
    let row = json!({"topic": "orders", "range": 0, "committed": 3, "end": 10, "lag": 7, "member": null, "host": null});
    assert_eq!(cli.standing("billing")["ranges"], json!([row]));
    assert_eq!(lag().as_deref(), Some(r#"rangelog_group_lag{node="1",group="billing",topic="orders"} 7"#));
    assert_eq!(cli.run("consume orders --group billing").success(), lines(3..10));
    assert_eq!(cli.run("consume orders --group billing").success(), "");

    cli.run("group reset billing --topic orders --to start --dry-run").success();
    cli.run("group reset billing --topic orders --to 11").assert_failure(1, &["use 0 to 10"]);
    assert_eq!(committed(&cli), Ok(10));
    cli.run("group reset billing --topic orders --to 8").success();
    assert_eq!(cli.run("consume orders --group billing").success(), lines(8..10));

    assert_eq!(
        cli.run("group list").success(),
        "GROUP    KIND    MEMBERS  LAG  BEHIND\nbilling  native  0        0    0.0s\n"
    );
    cli.run("group delete billing").success();
    cli.run("group describe billing").assert_failure(1, &["does not exist"]);
    cli.run("consume nothing --group billing").assert_failure(1, &["does not exist"]);
    assert_eq!((cli.json("group list"), lag()), (Ok(json!([])), None));
}

#[test]
fn ctrl_c_commits_what_was_read_and_not_what_lies_in_the_pipe() {
    let (_cluster, cli) = with_records(MANY);
    let (consumer, mut pipe) = piped_consumer(&cli, "");
    let mut read = 0;
    eventually("the lines that were read are committed", || {
        pipe.read_exact(&mut vec![0; lines(read..read + 1).len()]).unwrap();
        read += 1;
        committed(&cli).and_then(|committed| if committed > 0 { Ok(()) } else { Err("0".to_owned()) })
    });
    kill_process(Pid::from_child(&consumer), Signal::INT).unwrap();
    assert_eq!(exit_code(consumer), Some(0));

    let committed = committed(&cli).unwrap();
    assert!(committed <= read, "{committed} committed, {read} read");
    assert!(cli.run("consume orders --group billing").success() == lines(committed..MANY));
}

#[test]
fn a_reader_that_takes_one_block_and_leaves_as_head_does_commits_nothing() {
    let (_cluster, cli) = with_records(MANY);
    let (consumer, pipe) = piped_consumer(&cli, "");
    assert_eq!(BufReader::new(pipe).lines().next().unwrap().unwrap(), "record 0");
    assert_eq!(exit_code(consumer), Some(0));
    assert_eq!(cli.run("consume orders --group billing --count 1").success(), lines(0..1));
}

#[test]
fn lines_that_all_fit_the_pipe_are_not_committed_if_its_reader_never_takes_them() {
    let (_cluster, cli) = with_records(10);
    for flags in ["", "--count 3", "--follow"] {
        let (consumer, pipe) = piped_consumer(&cli, flags);
        drop(pipe);
        assert_eq!(exit_code(consumer), Some(0));
    }
    assert_eq!(cli.run("consume orders --group billing").success(), lines(0..10));
}

#[test]
fn a_follower_waits_for_its_topic_and_is_an_active_member_until_it_is_stopped() {
    let (_cluster, cli) = Cluster::of_one();
    let mut follower = Process::spawn(&mut cli.command("consume orders --group billing --follow --wait-for-topic"));
    cli.feed("produce orders", lines(0..2)).success();
    follower.wait_for_line("record 1");
    let host = cli.json("group describe billing").unwrap()["ranges"][0]["host"].clone();
    assert!(host.as_str().is_some_and(|host| host.starts_with("127.0.0.1:")), "{host}");
    cli.run("group reset billing --topic orders --to start").assert_failure(1, &["active members"]);

    // Two signals that arrive together, as they do from `timeout`, must count as one request to stop.
    follower.signal(Signal::STOP);
    [Signal::TERM, Signal::INT, Signal::CONT].into_iter().for_each(|signal| follower.signal(signal));
    assert_eq!((follower.wait().success(), committed(&cli)), (lines(0..2), Ok(2)));
    cli.run("group delete billing").success();
}
