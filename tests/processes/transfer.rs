//! `rangelog topic export` and `import`.

use rangelog_client::{Client, State, TopicDescription};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Cli, Cluster};

/// Everything that an export is to keep.
fn contents(cli: &Cli) -> Value {
    let records = |range| {
        let text = cli.run(&format!("consume orders --range {range} --format json")).success();
        Vec::from_iter(text.lines().map(|line| line.split_once(",\"cursor\"").unwrap().0.to_owned()))
    };
    let topic = cli.json("topic describe orders").unwrap();
    let ranges = Vec::from_iter(topic["ranges"].as_array().unwrap().iter().map(|it| [&it["start"], &it["end"]]));
    let groups = ["billing", "workers"].map(|group| cli.standing(group));
    let records = [0, 1, 2].map(records);
    json!([topic["settings"], ranges, records, groups])
}

#[test]
fn a_topic_arrives_in_another_cluster_with_its_offsets_its_settings_and_its_groups() {
    let (_old, from) = Cluster::of_one();
    let mut new = Cluster::start(3);
    let folder = TempDir::new().unwrap();
    let to = new.cli();
    let file = folder.path().join("orders.export").display().to_string();
    from.run("topic create orders --ranges 3 --set retention.ms=30d --set message.timestamp.type=LogAppendTime")
        .success();
    from.feed("produce orders --range 0", String::from_iter((0..500).map(|number| format!("{number}\n")))).success();
    let odd = r#"{"key":"","value":null}
                 {"key_base64":"/w==","value_base64":"AP8K","headers":[["h",null],["h",{"base64":"/g=="}]]}"#;
    from.feed("produce orders --range 0 --format json", odd).success();
    from.feed("produce orders --range 1", "gone\ngone\n").success();
    from.run("topic trim orders --range 0 --before 100").success();
    from.run("topic trim orders --range 1 --before 2").success();
    from.run("consume orders --group billing --count 150").success();
    from.run("queue take workers orders --ack").success();

    let exported = from.json(&format!("topic export orders {file}"));
    assert_eq!(exported, Ok(json!({"name": "orders", "records": 402, "groups": 2})));
    to.run(&format!("topic import {file} --replicas 3")).success();
    assert_eq!(contents(&to), contents(&from));
    assert_eq!(to.json("topic describe orders").unwrap()["settings"]["message.timestamp.type"], "LogAppendTime");

    new.kill([1, 2, 3]);
    new.start_nodes([1, 2, 3]);
    assert!(to.run("queue take workers orders").success().contains("\"offset\":101,"));
    to.feed("produce orders --range 1", "next\n").success();
    assert!(to.run("consume orders --range 1 --format json").success().contains("\"offset\":2,"));
    assert!(to.run("consume orders --group billing").success().lines().any(|line| line == "250"));
    to.run(&format!("topic import {file}")).assert_failure(1, &["exists already", "--name"]);
}

#[test]
fn a_bad_file_creates_nothing_and_a_failed_export_replaces_nothing() {
    let (_cluster, cli) = Cluster::of_one();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("orders.export").display().to_string();
    cli.feed("produce orders", "one\ntwo\n").success();
    cli.run(&format!("topic export orders {file}")).success();
    let sound = std::fs::read_to_string(&file).unwrap();

    cli.run(&format!("topic export missing {file}")).assert_failure(1, &["does not exist"]);
    assert_eq!(std::fs::read_to_string(&file).unwrap(), sound);
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);

    for (text, words) in [
        (sound.replace("two", "too"), "fails its checksum"),
        (sound.split_inclusive('\n').take(2).collect(), "cut short at line 3"),
        ("one\ntwo\n".to_owned(), "rangelog produce"),
    ] {
        std::fs::write(&file, text).unwrap();
        cli.run(&format!("topic import {file} --name copy")).assert_failure(1, &[words]);
    }
    cli.run("topic describe copy").assert_failure(1, &["does not exist"]);
}

#[test]
fn an_import_under_another_name_leaves_existing_groups_alone_unless_asked() {
    let (_cluster, cli) = Cluster::of_one();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("orders.export").display().to_string();
    cli.feed("produce orders", "one\ntwo\nthree\n").success();
    for group in ["billing", "gone"] {
        cli.run(&format!("consume orders --group {group} --count 1")).success();
    }
    cli.run(&format!("topic export orders {file}")).success();
    cli.run("group delete gone").success();
    let topics = |group| {
        let described = cli.json(&format!("group describe {group}")).unwrap();
        Value::from_iter(described["ranges"].as_array().unwrap().iter().map(|range| range["topic"].clone()))
    };

    let report = cli.json(&format!("topic import {file} --name drill")).unwrap();
    assert_eq!([topics("billing"), topics("gone")], [json!(["orders"]), json!(["drill"])]);
    assert_eq!(report["groups_left_alone"], json!(["billing"]));

    cli.run(&format!("topic import {file} --name moved --existing-groups")).success();
    assert_eq!(topics("billing"), json!(["moved", "orders"]));
}

#[tokio::test]
async fn the_gaps_that_a_recovery_leaves_are_made_again() {
    let (_cluster, cli) = Cluster::of_one();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("orders.export").display().to_string();
    let client = Client::builder([cli.servers.clone()]).build().unwrap();
    for (value, end) in [("one", 1 << 32), ("two", 1 << 33)] {
        cli.feed("produce orders", value).success();
        client.advance_end("orders", 0, end).await.unwrap();
    }

    cli.run(&format!("topic export orders {file}")).success();
    cli.run(&format!("topic import {file} --name copy")).success();
    cli.feed("produce copy", "three").success();

    let records = cli.run("consume copy --format json").success();
    let offsets = records.lines().map(|line| line.parse::<Value>().unwrap()["offset"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(offsets), [0, 1 << 32, 1 << 33]);
}

/// Each record of a topic or a group as JSON, without its topic and its cursor.
fn records(cli: &Cli, args: &str) -> Vec<String> {
    let text = cli.run(&format!("consume {args} --format json")).success();
    let plain = |line: &str| line[line.find("\"range\"").unwrap()..line.find(",\"cursor\"").unwrap()].to_owned();
    let mut records = Vec::from_iter(text.lines().map(plain));
    records.sort_unstable();
    records
}

#[tokio::test]
async fn a_compacted_topic_keeps_its_offsets_its_tombstones_and_its_older_records_without_keys() {
    let (_cluster, cli) = Cluster::of_one();
    let folder = TempDir::new().unwrap();
    let client = Client::builder([cli.servers.clone()]).build().unwrap();
    // Each round writes the even keys of the one before again, and deletes one of them.
    let round = |round: u32| {
        let line = |key: u32| {
            let key = if key.is_multiple_of(2) { key } else { key + 1000 * round };
            format!("{}\n", json!({ "key": key.to_string(), "value": (key != 4).then(|| round.to_string()) }))
        };
        String::from_iter((0..200).map(line))
    };
    for (topic, shape) in [("fixed", "--ranges 2"), ("elastic", "--elastic --set kafka.partitions=4")] {
        let file = folder.path().join(topic).display().to_string();
        let copy = format!("{topic}-copy");
        cli.run(&format!("topic create {topic} {shape}")).success();
        cli.feed(&format!("produce {topic}"), "keyless\n").success();
        cli.feed(&format!("produce {topic} --format json"), round(0) + "{\"key\":\"0\",\"value\":\"last\"}").success();
        cli.run(&format!("consume {topic} --group {topic}")).success();
        if topic == "elastic" {
            client.split_range(topic, 0).await.unwrap();
        }
        cli.feed(&format!("produce {topic} --format json"), round(1) + &round(2)).success();
        cli.run(&format!("topic alter {topic} --set cleanup.policy=compact")).success();
        cli.run(&format!("topic compact {topic}")).success();

        assert_eq!(cli.json(&format!("topic export {topic} {file}")).unwrap()["records"], 401);
        cli.run(&format!("topic import {file} --name {copy} --existing-groups")).success();

        assert_eq!(records(&cli, &copy), records(&cli, topic));
        assert_eq!(records(&cli, &copy).iter().filter(|it| it.contains("\"value\":null")).count(), 1);
        let unread = [&copy, topic].map(|name| records(&cli, &format!("{name} --group {topic}")));
        assert_eq!((unread[0].len(), &unread[0]), (300, &unread[1]));
        let [old, new] = [client.describe_topic(topic).await.unwrap(), client.describe_topic(&copy).await.unwrap()];
        let ends = |it: &TopicDescription| {
            Vec::from_iter(it.ranges.iter().filter(|range| range.state == State::Active).map(|range| range.end))
        };
        assert_eq!((&new.settings, ends(&new)), (&old.settings, ends(&old)));
        assert!(new.ranges.iter().all(|range| range.segments.len() <= 3), "gaps have sealed segments: {new:?}");
        if topic == "elastic" {
            assert_eq!(client.partitions(&copy).await, client.partitions(topic).await);
            assert_eq!(client.runs(&copy, 1, 0).await.unwrap(), client.runs(topic, 1, 0).await.unwrap());
        }
    }
}
