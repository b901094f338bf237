//! What an operator does in the console, with hostile text wherever a user may put any.

use futures::{StreamExt, TryStreamExt, stream};
use rangelog_client::{Client, TopicOptions};
use serde_json::{Value, json};

use super::{Checks, MARKUP, browsing::Desk};
use crate::harness::{Cluster, browser::Browser};

const HOSTILE: &str = "\"'></td><img/src=x/onerror=document.title=1>${1}&a=b#%00";

#[test]
fn an_operator_does_every_task_and_hostile_text_stays_text() {
    let Some(browser) = Browser::if_installed() else { return };
    let [cluster, other] = [(); 2].map(|()| {
        let mut cluster = Cluster::plan(1).with("--set liveness.timeout=1m");
        cluster.start_nodes([1]);
        cluster
    });
    let desk = Desk { browser, cli: cluster.cli(), site: cluster.http(1) };
    let mut checks = Checks::default();
    let mut check = |name, task: &dyn Fn(&Desk)| {
        checks.run(name, || {
            task(&desk);
            let injected =
                desk.browser.evaluate("[document.title, document.querySelectorAll('img, body script').length]");
            assert_eq!(injected, Ok(json!(["Rangelog", 1])), "the one image is the logo");
        });
    };
    check("topics", &a_topic_is_created_altered_and_deleted);
    check("records", &a_record_is_produced_and_looked_at);
    check("search", &records_are_found_by_key_text_and_time);
    check("groups", &a_group_is_reset_after_a_preview);
    check("dead letters", &a_dead_letter_is_sent_again_once);
    check("transactions", &a_transaction_is_aborted);
    check("mirrors", &|desk| a_mirror_is_shown(desk, &other));
    check("another site", &another_sites_page_changes_nothing);
    check("many topics", &ten_thousand_topics_are_filtered_and_paged);
    checks.finish();
}

fn consumed(desk: &Desk, topic: &str) -> Vec<Value> {
    desk.cli.run(&format!("consume {topic} --format json")).success().lines().map(|it| it.parse().unwrap()).collect()
}

fn a_topic_is_created_altered_and_deleted(desk @ Desk { browser, cli, .. }: &Desk) {
    desk.open("topics");
    browser.click("//button[.='Create a topic']");
    browser.answer(
        &[("topic", HOSTILE), ("ranges", "3"), ("settings", "retention.ms = 2d\nsegment.bytes=1MiB")],
        "Create",
    );
    browser.wait_for(&["not a legal topic name"]);
    browser.answer(&[("topic", "made")], "Create");
    browser.wait_for(&["Ranges\n3", "retention.ms\n2d", "Held by each node"]);

    browser.click("//button[.='Alter']");
    browser.answer(&[("ranges", "4"), ("settings", "segment.bytes=2MiB")], "Save");
    browser.wait_for(&["Ranges\n4", "retention.ms\n7d", "segment.bytes\n2MiB"]);

    browser.click("//button[.='Delete']");
    browser.answer(&[("name", "maid")], "Delete");
    browser.wait_for(&["not this topic's name"]);
    cli.run("topic describe made").success();
    browser.answer(&[("name", "made")], "Delete");
    browser.wait_for(&["Create a topic"]);
    cli.run("topic describe made").assert_failure(1, &["does not exist"]);
}

fn a_record_is_produced_and_looked_at(desk @ Desk { browser, .. }: &Desk) {
    desk.produce("notes --format json", [json!({ "value_base64": "PGI+/wAbAQ==" })]);
    desk.open("records?topic=notes");
    browser.click("//a[.='Open']");
    browser.wait_for(&["Value, binary", "000000  3c 62 3e ff 00 1b 01", "<b>...."]);

    let value = format!(r#"{{"id":12345678901234567890,"note":{},"tags":[ ]}}"#, json!(HOSTILE));
    desk.open("records?topic=notes");
    browser.click("//button[.='Produce']");
    browser.answer(&[("key", HOSTILE), ("value", &value), ("headers", &format!("<b>={HOSTILE}"))], "Produce");
    browser.click("//dialog//a[.='offset 1 of range 0']");
    browser.wait_for(&[
        "Value, JSON",
        "{\n  \"id\": 12345678901234567890,\n  \"note\": ",
        "\"tags\": []\n}",
        &format!("<b>: {HOSTILE}"),
    ]);
    browser.photograph("record");
    let stored = consumed(desk, "notes").remove(1);
    assert_eq!(json!([stored["key"], stored["value"], stored["headers"]]), json!([HOSTILE, value, [["<b>", HOSTILE]]]));
}

fn records_are_found_by_key_text_and_time(desk @ Desk { browser, .. }: &Desk) {
    let record = |n: i64| {
        let key = if n == 7 { HOSTILE } else { "plain" };
        let value = format!("number {n}{}", if n % 50 == 0 { MARKUP } else { "" });
        json!({ "key": key, "value": value, "timestamp": 1_798_200_000_000 + n * 1000 })
    };
    desk.produce("hay --format json", (0..3000).map(record));
    desk.open("records?topic=hay");
    browser.submit("key", HOSTILE);
    browser.wait_for(&["Found 1 in 3,000 records, which is all", "number 7"]);

    desk.open("records?topic=hay");
    browser.submit("text", MARKUP);
    browser.click("//button[.='Find more']");
    desk.offsets(|offsets| offsets.iter().copied().eq((0..3000).step_by(50)));

    desk.open("records?topic=hay");
    browser.submit("from", "2026-12-25T12:49:58Z");
    desk.offsets(|offsets| offsets == [2998, 2999]);
}

fn a_group_is_reset_after_a_preview(desk @ Desk { browser, cli, .. }: &Desk) {
    let committed = || cli.json(&format!("group describe {HOSTILE}")).map(|it| it["ranges"][0]["committed"].clone());
    desk.produce("bills", 0..30);
    cli.run(&format!("consume bills --group {HOSTILE} --count 20")).success();
    desk.open("overview");
    browser.wait_for(&[&format!("{HOSTILE} in bills 10")]);

    desk.open("groups");
    browser.click("//tbody/tr[1]/td[1]/a");
    browser.wait_for(&[HOSTILE, "20\t30\t10"]);
    browser.click("//button[.='Reset']");
    browser.answer(&[("to", "5")], "Preview");
    browser.wait_for(&["20\t5\treads 15 again"]);
    browser.photograph("reset");
    assert_eq!(committed(), Ok(json!(20)));
    browser.answer(&[], "Reset");
    browser.wait_for(&["has been reset"]);
    assert_eq!(committed(), Ok(json!(5)));

    browser.answer(&[], "Close");
    browser.click("//button[.='Delete']");
    browser.answer(&[], "Delete");
    browser.wait_for(&["No groups yet"]);
}

fn a_dead_letter_is_sent_again_once(desk @ Desk { browser, cli, .. }: &Desk) {
    cli.run("topic create jobs --set queue.max_attempts=1").success();
    desk.produce("jobs --format json", [json!({ "key": HOSTILE, "value": MARKUP, "headers": [[HOSTILE, "1"]] })]);
    let job: Value = cli.run("queue take workers jobs --wait 30s").success().parse().unwrap();
    cli.run(&format!("queue nack {}", job["receipt"].as_str().unwrap())).success();

    desk.open("letters");
    browser.click("//a[.='jobs.dead-letter']");
    for outcome in ["Stored in topic jobs", "It had been sent before"] {
        browser.click("//button[.='Send again']");
        browser.answer(&[], "Send");
        browser.wait_for(&[outcome, "offset 1 of range 0"]);
        browser.answer(&[], "Close");
    }
    let contents =
        Vec::from_iter(consumed(desk, "jobs").iter().map(|it| json!([it["key"], it["value"], it["headers"]])));
    assert_eq!(contents, vec![json!([HOSTILE, MARKUP, [[HOSTILE, "1"]]]); 2]);
}

fn a_transaction_is_aborted(desk @ Desk { browser, cli, .. }: &Desk) {
    crate::transactions::leave_open(cli, HOSTILE, "ledger");
    desk.open("transactions");
    browser.click("//button[.='Abort']");
    browser.wait_for(&[&format!("Abort the transaction of {HOSTILE}")]);
    browser.answer(&[], "Abort");
    browser.wait_for(&["aborted"]);
    assert_eq!(cli.json("transaction list").unwrap()[0]["state"], "aborted");
}

fn a_mirror_is_shown(desk @ Desk { browser, cli, .. }: &Desk, source: &Cluster) {
    source.cli().feed("produce far", "away\n").success();
    cli.run(&format!("mirror start old --from {}", source.kafka())).success();
    desk.open("mirrors");
    browser.wait_for(&["running", "Lag 0", "far"]);
    desk.open("records?topic=far");
    browser.click("//button[.='Produce']");
    browser.answer(&[], "Produce");
    browser.wait_for(&["mirror promote old"]);
}

fn another_sites_page_changes_nothing(desk @ Desk { browser, cli, site }: &Desk) {
    desk.produce("guarded", ["one"]);
    for (route, body) in [("topic/delete", "topic=guarded"), ("topics/guarded/records?format=lines", "two")] {
        browser.open("data:text/html,<p>Another site");
        let form = format!(
            "Object.assign(document.createElement('form'), {{ method: 'POST', action: 'http://{site}/api/{route}' }})"
        );
        let (name, value) = body.split_once('=').unwrap_or((body, ""));
        let field = format!("Object.assign(document.createElement('input'), {{ name: '{name}', value: '{value}' }})");
        browser.evaluate(&format!("document.body.appendChild({form}).appendChild({field}).form.submit()")).unwrap();
        browser.wait_for(&["a page of another site may change nothing"]);
    }
    assert_eq!(cli.committed("guarded"), Ok(1));
    desk.open("topics");
}

fn ten_thousand_topics_are_filtered_and_paged(desk @ Desk { browser, cli, .. }: &Desk) {
    let creating = async {
        let client = &Client::new([&cli.servers])?;
        let create =
            async |number| client.create_topic(&format!("many-{number:04}"), TopicOptions::new()).await.map(drop);
        stream::iter(0..10_000).map(create).buffer_unordered(100).try_collect::<()>().await
    };
    tokio::runtime::Runtime::new().unwrap().block_on(creating).unwrap();
    desk.open("topics?filter=many");
    browser.wait_for(&["1 to 100 of 10,000"]);
    browser.click("//a[.='Last']");
    browser.wait_for(&["9,901 to 10,000 of 10,000", "many-9999"]);
    browser.submit("filter", "-421");
    browser.wait_until("document.querySelectorAll('tbody tr').length === 10");
}
