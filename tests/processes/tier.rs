//! Tiered storage on a real S3 server, and in a directory.

use std::{
    process::Command,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::harness::{
    Cli, Cluster, Process, eventually,
    s3::{BUCKET, KEY, S3, SECRET},
};

/// A segment has two parts, and the topic ends up with more than ten times its local limit.
const TIERED: &str = "--set remote.storage.enable=true --set segment.bytes=9MiB --set local.retention.bytes=4MiB";
const LINES: usize = 6000;

fn planned(s3: &S3, nodes: u32) -> Cluster {
    let flags =
        format!("--set tier.url=s3://{BUCKET}/eu --set tier.endpoint={} --set tier.delete_delay=1s", s3.endpoint);
    Cluster::plan(nodes)
        .with(&flags)
        .with_variable("AWS_ACCESS_KEY_ID", KEY)
        .with_variable("AWS_SECRET_ACCESS_KEY", SECRET)
}

fn lines(numbers: std::ops::Range<usize>) -> String {
    numbers.map(|number| format!("{number:08191}\n")).collect()
}

/// Waits until the object store alone has all sealed segments but the newest, and gives the end of the last.
fn wait_until_released(cli: &Cli) -> u64 {
    eventually("the local copies have gone", || {
        let described = cli.json("topic describe archive")?;
        let segments = described["ranges"][0]["segments"].as_array().unwrap();
        let sealed = Vec::from_iter(segments.iter().filter(|segment| segment["state"] == "sealed"));
        let is_released = |segment: &&Value| segment["replicas"] == json!([]);
        let is_done = sealed.iter().all(|it| it["tiered"] == true) && sealed.iter().rev().skip(1).all(is_released);
        sealed.last().filter(|_| is_done).and_then(|last| last["end"].as_u64()).ok_or_else(|| described.to_string())
    })
}

/// Set `OUTAGE_SECONDS` to keep the store down for longer than it takes to see that nothing else waits for it.
#[test]
fn a_topic_outlives_killed_uploaders_an_outage_and_its_cluster_and_leaves_no_object_behind() {
    let Some(s3) = S3::start() else { return };
    refuses_a_wrong_bucket_or_key_by_name(&s3);
    let mut cluster = planned(&s3, 3);
    cluster.start_nodes(1..=3);
    let cli = cluster.cli();
    cli.run(&format!("topic create archive {TIERED}")).success();
    s3.weather.is_rough.store(true, Relaxed);

    let parts = s3.weather.parts.load(Relaxed);
    cli.feed("produce archive", lines(0..1400)).success();
    eventually("an upload has begun", || {
        (s3.weather.parts.load(Relaxed) > parts).then_some(()).ok_or_else(String::new)
    });
    cluster.kill(1..=3);
    cluster.start_nodes(1..=3);
    cli.feed("produce archive", lines(1400..3000)).success();
    cluster.kill([2]);
    cluster.start_nodes([2]);
    wait_until_released(&cli);

    s3.weather.is_down.store(true, Relaxed);
    let began = Instant::now();
    let mut cold = Process::spawn(&mut cli.command("consume archive --count 3000 --timeout 10m"));
    cli.feed("produce archive", lines(3000..LINES)).success();
    assert!(cli.run("consume archive --range 0 --offset 3000").success() == lines(3000..LINES));
    let outage = std::env::var("OUTAGE_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    std::thread::sleep(Duration::from_secs(outage).saturating_sub(began.elapsed()));
    assert!(cold.is_running() && cold.stdout().is_empty());
    s3.weather.is_down.store(false, Relaxed);
    assert!(cold.wait().success() == lines(0..3000));

    let tiered_to = wait_until_released(&cli);
    let kcat = ["-C", "-b", &cluster.kafka(), "-t", "archive", "-e", "-q"];
    assert!(Process::run(Command::new("kcat").args(kcat), "").success() == lines(0..LINES));
    assert!((1..=3).all(|node| cluster.stored_bytes(node) < 30 << 20));

    s3.weather.is_rough.store(false, Relaxed);
    let successor = restores(&s3, tiered_to);
    for cli in [&cli, &successor.cli()] {
        cli.run("topic delete archive").success();
    }
    eventually("the topic's objects have gone", || {
        // A new SeaweedFS holds its first writes for many seconds, so those of a killed node may come after their deletion.
        let is_among_the_first = |name: &String| name.contains("/probes/") || name.contains("/landmarks/");
        let left = Vec::from_iter(s3.contents().into_iter().filter(|name| !is_among_the_first(name)));
        if left.is_empty() { Ok(()) } else { Err(left.join(" ")) }
    });

    cluster.kill(1..=3);
    let has_secret = |bytes: &Vec<u8>| bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes());
    assert!(!cluster.output().contains(SECRET));
    assert!(!cluster.files(1).iter().any(|(path, bytes)| !path.ends_with("journal") && has_secret(bytes)));
}

fn refuses_a_wrong_bucket_or_key_by_name(s3: &S3) {
    for (name, value, words) in [
        ("AWS_ACCESS_KEY_ID", "nobody", "does not know the key in AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "AWS_SECRET_ACCESS_KEY is not"),
    ] {
        let mut command = planned(s3, 1).with_variable(name, value);
        Process::run(&mut command.command(1), "").assert_failure(1, &["s3://logs/eu", words]);
    }
    let mut misspelt = planned(s3, 1).with("--set tier.url=s3://lgos");
    Process::run(&mut misspelt.command(1), "").assert_failure(1, &["s3://lgos", "the bucket does not exist"]);
}

/// Has a new cluster restore the topic, once the old one's manifest has all that it has uploaded.
fn restores(s3: &S3, tiered_to: u64) -> Cluster {
    let mut successor = planned(s3, 1);
    successor.start_nodes([1]);
    let cli = successor.cli();
    cli.run("cluster restore").assert_failure(1, &["archive", "3 replicas"]);
    eventually("the topic has come back", || {
        let ranges = cli.json("cluster restore --replicas 1")?["topics"][0]["ranges"].take();
        if ranges == json!([{ "range": 0, "start": 0, "end": tiered_to }]) {
            return Ok(());
        }
        cli.run("topic delete archive").success();
        Err(ranges.to_string())
    });
    assert!(cli.run("consume archive").success() == lines(0..tiered_to as usize));
    successor
}

#[test]
fn one_node_tiers_into_its_own_directory_and_several_must_be_given_one_to_share() {
    let (cluster, cli) = Cluster::of_one();
    cli.run(&format!("topic create archive {TIERED} --set segment.bytes=64KiB --set local.retention.bytes=0"))
        .success();
    (0..3).for_each(|nth| drop(cli.feed("produce archive", lines(nth * 10..nth * 10 + 10)).success()));
    wait_until_released(&cli);
    assert!(cli.run("consume archive").success() == lines(0..30));
    assert!(cluster.data_dir(1).join("tier").is_dir());

    let several = Cluster::start(2);
    several.cli().run(&format!("topic create archive {TIERED}")).assert_failure(1, &["tier.url", "shared directory"]);
}
