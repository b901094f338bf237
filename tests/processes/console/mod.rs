//! The console, in a real browser, and the routes behind it.

mod browsing;
mod outages;
mod tasks;

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::{Value, json};

use crate::harness::{Cluster, browser::Browser, eventually, http_get};

const MARKUP: &str = "<img/src=x/onerror=document.title=1>&amp;";

/// Checks that share a cluster and a browser, which are slow to start. One that fails does not hide the others.
#[derive(Default)]
struct Checks {
    failed: Vec<&'static str>,
}

impl Checks {
    fn run(&mut self, name: &'static str, check: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(check)).is_err() {
            self.failed.push(name);
        }
    }

    #[track_caller]
    fn finish(self) {
        assert!(self.failed.is_empty(), "these checks failed: {:#?}", self.failed);
    }
}

#[test]
fn an_operator_finds_a_lagging_group_tails_its_topic_and_sees_a_node_die() {
    let Some(browser) = Browser::if_installed() else { return };
    let mut cluster = Cluster::start(3);
    let cli = cluster.cli();
    cli.run("topic create orders --ranges 2 --set segment.bytes=64KiB").success();
    for _ in 0..3 {
        cli.feed("produce orders --range 1", format!("{:.<700}\n", "tea").repeat(100)).success();
    }
    cli.run("consume orders --group all-done").success();
    cli.run(&format!("consume orders --group {MARKUP} --count 23")).success();
    cli.wait_until_whole(&[1, 2, 3]);

    browser.open(&format!("http://{}/", cluster.http(1)));
    browser.wait_for(&["Healthy", "3 of 3", "leader", "Produce latency", "Reconcile cycle"]);
    eventually("the plots have lines", || browser.evaluate("document.querySelector('.line.c1').tagName"));
    let background = |scheme| {
        browser.prefer(scheme);
        browser.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    };
    assert_ne!(background("dark"), background("light"));

    browser.click("//nav/a[.='Groups']");
    let text = browser.wait_for(&["all-done", MARKUP, "277"]);
    assert!(text.find(MARKUP) < text.find("all-done"), "the group that lags is to come first: {text}");
    browser.photograph("groups");
    browser.click("//tbody/tr[1]/td[1]/a");
    browser.wait_for(&[MARKUP, "23\t300\t277"]);
    browser.click("//tbody/tr[1]/td[1]/a[.='orders']");
    browser.wait_for(&["64KiB", "Ranges by primary"]);
    let replicas = "document.querySelector('.segment:not(.active)').querySelectorAll('.chip:not(.lacking)').length";
    assert_eq!(eventually("a sealed segment is drawn", || browser.evaluate(replicas)), 3);

    browser.click("//a[.='Browse records']");
    browser.wait_for(&["live", "1\t299\t"]);
    let record =
        json!({ "key": MARKUP, "value": "<script>1</script>\u{202e}", "headers": [[MARKUP, { "base64": "/wA=" }]] });
    cli.feed("produce orders --range 0 --format json", record.to_string()).success();
    browser.wait_for(&[&format!("{MARKUP}\n\t\n<script>1</script>\\u{{202e}}"), &format!("{MARKUP}: 0x ff 00")]);
    assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length"), Ok(json!(0)));
    browser.photograph("records");
    assert_eq!(browser.console(), json!([]));
    let refusal = browser.evaluate("document.body.innerHTML = '<b>markup</b>'").unwrap_err();
    assert!(refusal.contains("TrustedHTML"), "{refusal}");

    cli.run("topic create clicks --elastic").success();
    cli.feed("produce clicks", "before\n").success();
    cli.run("topic split clicks --range 0").success();
    cli.feed("produce clicks", "after\n").success();
    browser.open(&format!("http://{}/#topic?topic=clicks", cluster.http(1)));
    browser.wait_for(&["Followed by", "sealed", "1, 2"]);
    browser.photograph("elastic");
    browser.click("//a[.='Browse records']");
    browser.wait_for(&["before", "after"]);
    cli.run("topic alter clicks --set cleanup.policy=compact").success();
    browser.click("//h1/a");
    browser.wait_for(&["cleanup.policy", "Followed by", "Cleaned to"]);

    cluster.kill([3]);
    browser.prefer("dark");
    browser.open(&format!("http://{}/#topic?topic=orders", cluster.http(1)));
    browser.wait_for(&["1 node down", "under-replicated"]);
    browser.photograph("topic");
    cluster.kill([1]);
    browser.wait_for(&["This node does not answer"]);
}

#[test]
fn a_topic_of_ten_thousand_ranges_is_mapped_whole_and_listed_by_the_page() {
    let Some(browser) = Browser::if_installed() else { return };
    let mut cluster = Cluster::plan(1).with("--set liveness.timeout=1m");
    cluster.start_nodes([1]);
    cluster.cli().run("topic create wide --ranges 10000").success();
    cluster.cli().feed("produce wide --range 9999", "the last one\n").success();
    assert!(http_get(&cluster.http(1), "/api/topic?topic=wide").unwrap().1.len() < 100_000);

    browser.open(&format!("http://{}/#topics", cluster.http(1)));
    browser.click("//a[.='wide']");
    browser.wait_for(&["1 to 100 of 10,000"]);
    assert!(browser.evaluate("document.querySelectorAll('*').length").unwrap().as_u64() < Some(2000));
    browser.click("//canvas");
    let text = browser.wait_for(&["01 to "]);
    assert!(text.contains("01 to 5,") || text.contains("01 to 4,9"), "the map's middle is the topic's: {text}");
    browser.photograph("wide");
    browser.click("//a[.='Browse records']");
    browser.wait_for(&["the last one", "leaves out 9,984 ranges"]);
    browser.submit("range", "10000");
    browser.wait_for(&["Topic wide has no range 10000"]);
}

#[test]
fn the_routes_bound_what_they_show_and_explain_a_bad_request() {
    let cluster = Cluster::start(1);
    let get = |path: &str| {
        let (status, body) = http_get(&cluster.http(1), &format!("/api/{path}")).unwrap();
        (status, body.parse::<Value>().unwrap())
    };
    cluster.cli().run("topic create t --ranges 2").success();
    cluster.cli().feed("produce t --range 0", "small\n".repeat(120)).success();
    cluster.cli().feed("produce t --range 1", format!("{}\n", "x".repeat(600_000)).repeat(5)).success();

    let (_, page) = get("records?topic=t&range=0&offset=7");
    assert_eq!((&page["records"][0]["offset"], &page["next"]), (&json!(7), &json!(57)));
    let newest = &get("records?topic=t&range=1").1["records"][0];
    assert_eq!((&newest["offset"], &newest["value"]["cut"]), (&json!(4), &json!(600_000 - 1024)));
    assert_eq!(get("topics?page=18446744073709551615").1["topics"][0]["records"], 125);
    for (path, status, words) in [
        ("topic", 400, "add ?topic="),
        ("topic?topic=%23groups", 400, "not a legal topic name"),
        ("topic?topic=gone", 404, "does not exist"),
        ("topics?page=-1", 400, "use 0 or more"),
        ("records?topic=t&offset=1", 400, "name the range"),
        ("records?topic=t&range=0&offset=18446744073709551615", 400, "120"),
        ("group?group=%FF%00", 404, "does not exist"),
    ] {
        let (found, answer) = get(path);
        assert!(found == status && answer["error"].as_str().unwrap().contains(words), "{path}: {found} {answer}");
    }
}
