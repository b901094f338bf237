//! What an operator asks of the commands: sizes, lag in time, parts of a topic, and backups.

use std::{os::unix::fs::PermissionsExt, time::SystemTime};

use rangelog_client::{Client, GroupKind, GroupPosition, Place};
use rangelog_protocol::routing::range_for_key;
use serde_json::{Value, json};

use crate::harness::{Cli, Cluster, PROGRAM, Process, clean_command, eventually, secured::Secured};

const NOON: i64 = 1_798_200_000_000;

/// Record `n` has the value `n`, the key `n % 3` and the time `NOON + n`.
fn produce(cli: &Cli, target: &str, numbers: impl Iterator<Item = i64>) {
    let line =
        |n: i64| format!("{}\n", json!({ "key": (n % 3).to_string(), "value": n.to_string(), "timestamp": NOON + n }));
    cli.feed(&format!("produce {target} --format json"), String::from_iter(numbers.map(line))).success();
}

#[test]
fn consume_finds_a_key_a_span_of_time_and_the_newest_records() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create fixed --ranges 3").success();
    produce(&cli, "fixed --range 0", (0..100).filter(|n| n % 10 < 9));
    produce(&cli, "fixed --range 1", (0..100).filter(|n| n % 10 == 9));
    cli.run("topic create clicks --elastic").success();
    produce(&cli, "clicks", 0..97);
    cli.run("topic split clicks --range 0").success();
    (97..100).for_each(|n| produce(&cli, "clicks", n..=n));
    let consumed = |args: &str| {
        let mut numbers =
            Vec::from_iter(cli.run(&format!("consume {args}")).success().lines().map(|it| it.parse::<i64>().unwrap()));
        numbers.sort_unstable();
        numbers
    };

    for topic in ["fixed", "clicks"] {
        for (args, expected) in [
            ("--key 1 --count 2".to_owned(), vec![1, 4]),
            ("--key 3".to_owned(), vec![]),
            (format!("--from {} --until {}", NOON + 7, NOON + 11), vec![7, 8, 9, 10]),
            (format!("--until {NOON}"), vec![]),
            ("--tail 0".to_owned(), vec![]),
            ("--tail 1000".to_owned(), (0..100).collect()),
            (format!("--tail 2 --key 0 --until {}", NOON + 40), vec![36, 39]),
        ] {
            // Which range takes its turn first is not promised.
            let args = if args.contains("--count") { format!("{args} --range 0") } else { args };
            assert_eq!(consumed(&format!("{topic} {args}")), expected, "{topic} {args}");
        }
        assert_eq!(consumed(&format!("{topic} --tail 3")), [97, 98, 99]);
        let mut following = Process::spawn(&mut cli.command(&format!("consume {topic} --tail 1 --follow --count 2")));
        following.wait_for_line("99");
        produce(&cli, topic, 100..101);
        assert_eq!(following.wait().success(), "99\n100\n");
    }

    let early = cli.run(&format!("consume fixed --until {} --format json", NOON + 20)).success();
    let last: Value = early.lines().last().unwrap().parse().unwrap();
    assert_eq!(consumed(&format!("fixed --from {}", last["cursor"].as_str().unwrap())), Vec::from_iter(20..101));
    let first: Value =
        cli.run("consume clicks --count 97 --format json").success().lines().last().unwrap().parse().unwrap();
    assert_eq!(
        consumed(&format!("clicks --from {} --until {}", first["cursor"].as_str().unwrap(), NOON + 99)),
        [97, 98]
    );
    produce(&cli, "clicks", 3..4);
    assert_eq!(consumed("clicks --tail 1 --key 0"), [3], "it is the last, though not by its timestamp");
    cli.run("consume fixed --key 1 --group g").assert_failure(2, &["--group"]);
}

#[test]
fn sizes_are_given_for_each_topic_and_node_and_lag_in_time() {
    let cluster = Cluster::start(3);
    let cli = cluster.cli();
    cli.run("topic create big --ranges 2 --replicas 2 --set segment.bytes=64KiB").success();
    cli.feed("produce big", format!("{:.<1000}\n", "").repeat(300)).success();
    let an_hour_ago = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 - 3_600_000;
    let dated =
        [0, an_hour_ago, an_hour_ago + 1_800_000].map(|at| format!("{}\n", json!({ "value": "v", "timestamp": at })));
    cli.feed("produce small --format json", dated.concat()).success();
    cli.run("consume small --group late --count 1").success();
    cli.run("consume small --group on-time").success();

    eventually("the sizes are whole", || {
        let big = cli.json("topic list")?[0].take();
        let held: u64 = big["node_bytes"].as_object().unwrap().values().flat_map(Value::as_u64).sum();
        let status = cli.json("cluster status")?;
        let used: u64 = status["nodes"].as_array().unwrap().iter().flat_map(|node| node["used_bytes"].as_u64()).sum();
        let is_right =
            big["bytes"].as_u64().is_some_and(|bytes| (300_000..330_000).contains(&bytes) && held == 2 * bytes);
        if is_right && used >= held { Ok(()) } else { Err(format!("{big} {status}")) }
    });
    let groups = cli.json("group list").unwrap();
    assert_eq!(json!([groups[0]["lag"], groups[1]["lag"], groups[1]["lag_ms"]]), json!([2, 0, 0]));
    assert!((3_600_000..4_200_000).contains(&groups[0]["lag_ms"].as_u64().unwrap()), "{groups}");
}

#[test]
fn lag_in_time_sees_one_stuck_partition_and_what_a_transaction_holds_back() {
    let (cluster, cli) = Cluster::of_one();
    let an_hour_ago = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64 - 3_600_000;
    let keys = |partition| {
        (0..).map(|it: u32| it.to_string()).find(|key| range_for_key(key.as_bytes(), 2) == partition).unwrap()
    };
    cli.run("topic create clicks --elastic --set kafka.partitions=2").success();
    let old = json!({ "key": keys(0), "value": "old", "timestamp": an_hour_ago }).to_string();
    cli.feed("produce clicks --format json", &old).success();
    cli.feed(&format!("produce clicks --key {}", keys(1)), "new\n".repeat(50)).success();
    let positions =
        [(0, 0), (1, 50)].map(|(partition, offset)| GroupPosition::new(Place::Partition(partition), offset));
    let setting = async {
        Client::new([&cli.servers])?.set_group_positions("stuck", GroupKind::Kafka, "clicks", positions).await
    };
    tokio::runtime::Runtime::new().unwrap().block_on(setting).unwrap();

    let is_an_hour = |seconds: Option<f64>| seconds.is_some_and(|seconds| (3600.0..4200.0).contains(&seconds));
    let stuck = cli.json("group list").unwrap()[0].take();
    assert!(stuck["lag"] == 1 && is_an_hour(stuck["lag_ms"].as_f64().map(|ms| ms / 1000.0)), "{stuck}");
    eventually("the metric agrees", || {
        is_an_hour(cluster.metric(1, "rangelog_group_lag_seconds")).then_some(()).ok_or_else(String::new)
    });

    cli.feed("produce bills", "paid\n").success();
    cli.run("consume bills --group held").success();
    crate::transactions::leave_open(&cli, "slow", "bills");
    eventually("the wait counts", || {
        let held = cli.json("group list")?[0].take();
        if held["lag_ms"].as_u64() > Some(0) { Ok(()) } else { Err(held.to_string()) }
    });
}

#[test]
fn a_topic_goes_through_a_pipe_and_a_cut_one_is_never_taken_for_whole() {
    let (_cluster, cli) = Cluster::of_one();
    produce(&cli, "t", 0..5000);
    let shell = |script: &str| {
        let mut command = clean_command("bash");
        Process::run(command.args(["-o", "pipefail", "-c", script, PROGRAM]).env("RANGELOG_SERVER", &cli.servers), "")
    };

    shell("$0 topic export t - | gzip | gunzip | $0 topic import - --name copy").success();
    shell("$0 topic import <($0 topic export t /dev/stdout) --name other").success();
    for name in ["copy", "other"] {
        assert_eq!(cli.run(&format!("consume {name}")).success(), cli.run("consume t").success());
    }
    shell("$0 topic export t - | head -c 1").assert_failure(1, &["cannot write"]);
    shell("$0 topic export t - | sed '$d' | $0 topic import - --name cut").assert_failure(1, &["cut short"]);
    shell("$0 topic import - --name cut < <(yes)").assert_failure(1, &["did not write it"]);
    cli.run("topic describe cut").assert_failure(1, &["does not exist"]);
}

#[test]
fn users_come_back_in_a_new_cluster_with_their_passwords_grants_and_quotas() {
    let [old, new] = [(); 2].map(|()| Secured::start(1, "warn"));
    old.add_user("shop", "--write --topic orders");
    old.administer("acl grant shop --operation write --topic orders --deny --host 10.0.0.0/8");
    old.administer("quota set --user shop producer_byte_rate=10MiB");
    new.administer("topic create orders");
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("users.json");

    old.feed("shop", "user export -", "").assert_failure(1, &["administrator"]);
    old.administer(&format!("user export {}", file.display()));
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0);
    let saved = std::fs::read_to_string(&file).unwrap();
    new.feed("admin", "user import -", &saved.replace("deny-write", "deny-wrote"))
        .assert_failure(1, &["no permission"]);
    new.feed("admin", "user import -", &saved[..saved.len() / 2]).assert_failure(1, &["not the JSON"]);
    assert!(!new.administer("user list").contains("shop"));

    for _ in 0..2 {
        new.feed("admin", "user import -", &format!("\u{feff}{}", saved.replace('\n', "\r\n"))).success();
    }
    for list in ["user list --json", "acl list --json", "quota list --json"] {
        assert_eq!(new.administer(list), old.administer(list));
    }
    new.feed("shop", "produce orders", "hello\n").success();
}
