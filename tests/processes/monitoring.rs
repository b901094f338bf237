//! Metrics and logs, and the files that are made from them.

use std::{collections::BTreeSet, fs, path::Path};

use serde_json::{Value, json};

use crate::harness::{Cluster, Process, SOURCE, clean_command, eventually, http_get, pytest::is_installed};

const GRAFANA: &str = include_str!("../../deploy/grafana.json");
const ALERTS: &str = include_str!("../../deploy/alerts.yaml");

/// Every metric's name that comes straight after `opening`.
fn names(text: &str, opening: &str) -> BTreeSet<String> {
    let name = |rest: &str| rest.chars().take_while(|c| c.is_ascii_lowercase() || *c == '_').collect::<String>();
    text.split(&format!("{opening}rangelog_")).skip(1).map(|rest| format!("rangelog_{}", name(rest))).collect()
}

/// The code under `path`, but for the list of metrics itself.
fn code(path: &Path) -> String {
    match path.read_dir() {
        Ok(entries) => entries.map(|entry| code(&entry.unwrap().path())).collect(),
        Err(_) if path.ends_with("http/catalog.rs") => String::new(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// What a node that has had some work gives a scrape.
fn scrape() -> String {
    let cluster = Cluster::start(1);
    cluster.cli().feed("produce orders", "one\ntwo\n").success();
    cluster.cli().run("consume orders --count 1 --group a\"b\\").success();
    crate::transactions::leave_open(&cluster.cli(), "stuck", "bills");
    let source = Cluster::start(1);
    cluster.cli().run(&format!("mirror start old --from {}", source.kafka())).success();
    for (name, least) in [
        ("rangelog_produce_seconds_count", 1.0),
        ("rangelog_produced_records_total", 2.0),
        ("rangelog_fetched_bytes_total", 6.0),
        ("rangelog_group_lag", 1.0),
        ("rangelog_group_lag_seconds", 0.0),
        ("rangelog_topic_bytes", 6.0),
        ("rangelog_disk_used_bytes", 6.0),
        ("rangelog_mirror_problems", 0.0),
        ("rangelog_ready", 1.0),
    ] {
        eventually(name, || cluster.metric(1, name).filter(|&value| value >= least).ok_or_else(String::new));
    }
    http_get(&cluster.http(1), "/metrics").unwrap().1
}

#[test]
fn the_code_the_manual_the_alerts_and_grafana_agree_on_which_metrics_exist() {
    let scraped = scrape();
    let crates = ["access", "broker", "cluster", "delivery", "frontends", "mirror", "node", "replication", "runtime"];
    let recorded = names(&crates.map(|name| code(&Path::new(SOURCE).join(name).join("src"))).concat(), "(\"");
    let series = names(&scraped, "\n");
    let metrics = names(&scraped, "# TYPE ");
    assert_eq!(Vec::from_iter(metrics.difference(&recorded)), [""; 0], "nothing records these");
    assert_eq!(Vec::from_iter(recorded.iter().filter(|it| !metrics.contains(*it) && !series.contains(*it))), [""; 0]);
    assert_eq!(names(&scraped, "# HELP "), metrics, "frontends/src/http/catalog.rs is to list every metric");
    assert_eq!(names(include_str!("../../docs/monitoring.md"), "| `"), metrics);
    for used in [GRAFANA, ALERTS].map(|file| names(file, "")) {
        assert!(used.len() > 5 && used.is_subset(&series), "{:?}", used.difference(&series));
    }
}

#[test]
fn promtool_passes_the_metrics_the_alerts_and_grafanas_queries() {
    if !is_installed("promtool", &["--version"], "apt-get install prometheus") {
        return;
    }
    let check =
        |what: &[&str], input: &str| Process::run(clean_command("promtool").arg("check").args(what), input).success();
    check(&["metrics"], &scrape());

    let grafana: Value = GRAFANA.parse().unwrap();
    let targets = grafana["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"));
    let rules = Vec::from_iter(queries.map(|query| json!({ "record": "panel", "expr": query })));
    let file = tempfile::NamedTempFile::new().unwrap();
    for rules in [ALERTS.to_owned(), json!({ "groups": [{ "name": "grafana", "rules": rules }] }).to_string()] {
        fs::write(&file, rules).unwrap();
        assert!(check(&["rules", "--lint=none", file.path().to_str().unwrap()], "").contains("SUCCESS"));
    }
}

#[test]
fn an_absent_cluster_is_critical_under_any_jobs_name() {
    if is_installed("promtool", &["--version"], "apt-get install prometheus") {
        let cases = format!("{SOURCE}/tests/alerts.yaml");
        Process::run(clean_command("promtool").args(["test", "rules", &cases]), "").success();
    }
}

#[test]
fn a_json_log_has_an_object_for_each_line() {
    let mut cluster = Cluster::plan(1).with("--set log.format=json");
    cluster.start_nodes([1]);
    let events = Vec::from_iter(cluster.terminate(1).stderr.lines().map(|line| line.parse::<Value>().unwrap()));
    assert!(events.iter().all(|event| ["timestamp", "level", "message"].iter().all(|key| event[key].is_string())));
    assert!(events.iter().any(|event| event["spans"][0] == json!({ "name": "node", "id": 1 })), "{events:?}");
}

#[test]
fn a_forwarded_batch_has_spans_of_one_name_on_both_nodes() {
    let mut cluster = Cluster::plan(2).with("--set log.format=json --set liveness.timeout=1m");
    for node in [1, 2] {
        let mut command = cluster.command(node);
        cluster.spawn_with(node, command.env("RANGELOG_LOG", "rangelog_broker::produce::trace=debug"));
    }
    [1, 2].into_iter().for_each(|node| cluster.wait_until_ready(node));
    cluster.cli().run("topic create t").success();
    let primary = cluster.cli().json("topic describe t").unwrap()["ranges"][0]["primary"].as_u64().unwrap() as u32;
    cluster.via(3 - primary).feed("produce t", "one\n").success();

    let [sent, stored] = [3 - primary, primary].map(|node| {
        let line: serde_json::Value = cluster.process(node).wait_for_line("ended").parse().unwrap();
        line["spans"].as_array().unwrap().last().unwrap().clone()
    });
    assert_eq!([&sent["name"], &stored["name"]], ["forward", "append"]);
    assert!(sent["batch"].is_u64() && sent["batch"] == stored["batch"], "{sent} {stored}");
}
