//! What the console says while nodes are frozen or dead.

use rustix::process::Signal;

use super::Checks;
use crate::harness::{Cluster, browser::Browser};

const IS_GREYED_OUT: &str = "getComputedStyle(document.getElementById('body')).filter === 'grayscale(1)'";

#[test]
fn the_console_claims_only_what_its_node_knows_now() {
    let Some(browser) = Browser::if_installed() else { return };
    let mut checks = Checks::default();
    let mut cluster = Cluster::start(3);
    let cli = cluster.cli();
    let site = cluster.http(1);
    let open = |page: &str| browser.open(&format!("http://{site}/#{page}"));
    cli.run("topic create orders").success();
    cli.feed("produce orders", "tea\n").success();

    open("overview");
    browser.wait_for(&["Healthy", "3 of 3"]);
    cluster.process(1).signal(Signal::STOP);
    checks.run("a frozen node's figures are marked", || {
        let text = browser.wait_for(&["This node does not answer", "Not current"]);
        assert!(!text.contains("Healthy"), "{text}");
        browser.wait_until(IS_GREYED_OUT);
        browser.photograph("frozen");
    });
    cluster.process(1).signal(Signal::CONT);
    cli.wait_until_whole(&[1, 2, 3]);
    browser.wait_for(&["Healthy"]);
    browser.wait_until(&format!("!({IS_GREYED_OUT})"));

    cli.run("topic create fragile --ranges 3 --replicas 1").success();
    for range in 0..3 {
        cli.feed(&format!("produce fragile --range {range}"), format!("one of {range}\ntwo of {range}\n")).success();
    }
    cli.run("consume fragile --group slow --count 1").success();
    let ranges = cli.json("topic describe fragile").unwrap()["ranges"].take();
    let lost = (0..3).find(|&range| ranges[range]["primary"] != 1).unwrap();
    let victim = ranges[lost]["primary"].as_u64().unwrap() as u32;
    let kept = (0..3).find(|&range| ranges[range]["primary"] != victim).unwrap();
    cluster.kill([victim]);
    checks.run("a range that is down is named, and hides no other", || {
        open("records?topic=fragile");
        browser.wait_for(&[&format!("two of {kept}"), &format!("range {lost} cannot be shown"), "partly live"]);
        browser.photograph("range-down");
    });
    checks.run("a lag that lacks a range is not given as the whole", || {
        open("groups");
        browser.wait_for(&["slow", "at least ", "a range is down"]);
    });

    cluster.kill([5 - victim]);
    checks.run("without a majority nothing is called alive or whole", || {
        open("overview");
        let text =
            browser.wait_for(&["No majority", "1 of 3", "no answer", "Under-replicated\nunknown", "cannot know"]);
        assert!(!text.contains("\talive"), "{text}");
        browser.photograph("no-majority");
        for page in ["topics", "topic?topic=orders"] {
            open(page);
            let text = browser.wait_for(&["orders", "not known"]);
            assert!(!text.contains("whole") && !text.contains("active"), "{text}");
        }
    });

    cluster.start_nodes([2, 3]);
    open("records?topic=orders");
    browser.wait_for(&["tea", "live"]);
    cluster.kill([1]);
    checks.run("a dead node's records are marked, and are not live", || {
        let text = browser.wait_for(&["This node does not answer", "Not current"]);
        assert!(!text.contains("live"), "{text}");
        browser.wait_until(IS_GREYED_OUT);
    });
    checks.finish();
}
