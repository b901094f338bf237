//! A compacted topic from the command line, against a real node.

use serde_json::{Value, json};

use crate::harness::{Cluster, http_get};

const KEYS: u64 = 60;
const ROUNDS: u64 = 40;

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_topic_is_compacted_on_request_and_every_command_copes_with_its_gaps_and_tombstones() {
    let (cluster, cli) = Cluster::of_one();
    cli.run("topic create prices").success();
    cli.run("topic compact prices").assert_failure(1, &["is not compacted", "cleanup.policy=compact"]);
    cli.run("topic alter prices --set cleanup.policy=compact").success();
    let keyless = "{\"key\":\"tea\",\"value\":\"1\"}\n{\"value\":\"2\"}\n";
    cli.feed("produce prices --format json", keyless).assert_failure(1, &["line 2", "has no key", "1 record was"]);
    let first = lines(&cli.run("consume prices --group slow --format json").success());

    // Each lasting key is followed by many records of one that keeps changing.
    let keys = (0..KEYS).flat_map(|key| (0..ROUNDS).map(move |round| if round == 0 { key } else { KEYS }));
    let input = String::from_iter(keys.map(|key| format!("{}\n", json!({ "key": key.to_string(), "value": "v" }))));
    cli.feed("produce prices --format json", input).success();
    cli.feed("produce prices --format json", r#"{"key":"tea","value":null}"#).success();
    cli.feed("produce prices --key empty", "\n").success();
    assert_eq!(cli.json("topic compact prices"), Ok(json!({ "name": "prices", "compacted": true })));

    let kept = KEYS + 3;
    let end = KEYS * ROUNDS + 3;
    let range = &cli.json("topic describe prices").unwrap()["ranges"][0];
    assert_eq!(range["cleaning"], json!({ "cleaned_to": end, "obstacle": null, "purged_to": 0 }));
    assert_eq!(range["segments"][0]["records"], kept);
    let described = cli.run("topic describe prices").success();
    assert!(
        described.split_whitespace().collect::<String>().ends_with(&format!("OBSTACLE0{end}{kept}-")),
        "{described}"
    );
    assert_eq!(cli.json("group describe slow").unwrap()["ranges"][0]["lag"], kept);
    assert_eq!(cluster.metric(1, "rangelog_uncleanable_ranges"), Some(0.0));

    let page: Value = http_get(&cluster.http(1), "/api/records?topic=prices").unwrap().1.parse().unwrap();
    assert_eq!(page["ranges"][0]["records"], kept);
    assert_eq!(page["records"].as_array().unwrap().len(), 50);

    cli.feed("produce copy --format json", cli.run("consume prices --format json").success()).success();
    let copied = lines(&cli.run("consume copy --format json").success());
    let [.., tombstone, empty] = &copied[..] else { panic!("{copied:?}") };
    assert_eq!(copied.len() as u64, kept);
    assert_eq!([tombstone.get("value"), empty.get("value")], [Some(&Value::Null), Some(&json!(""))]);

    cli.run("topic alter prices --set delete.retention.ms=0").success();
    cli.run("topic compact prices").success();
    let resume = format!("consume prices --from {}", first[0]["cursor"].as_str().unwrap());
    for slow in [&resume, "consume prices --group slow"] {
        cli.run(slow).assert_failure(1, &["removed tombstones", "rebuild from the start"]);
    }
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("prices.export");
    cli.run(&format!("topic export prices {}", file.display())).success();
    cli.run(&format!("topic import {} --name restored --existing-groups", file.display())).success();
    cli.run("consume restored --group slow").assert_failure(1, &["removed tombstones"]);
    assert_eq!(cli.run("consume restored --group new").success().lines().count() as u64, kept - 1);

    cli.run("group reset slow --topic prices --to start").success();
    assert_eq!(cli.run("consume prices --group slow").success().lines().count() as u64, kept - 1);
}
