//! Finding the transaction that holds readers back, and aborting it.

use rangelog_client::{ErrorKind, Record};
use serde_json::{Value, json};

use super::{consumed, producer, storing};
use crate::harness::{Cluster, browser::Browser, http_get, secured::Secured};

#[tokio::test(flavor = "multi_thread")]
async fn an_operator_sees_what_holds_readers_back_and_aborts_it() {
    let (cluster, cli) = Cluster::of_one();
    let api = |route: &str| http_get(&cluster.http(1), &format!("/api/{route}")).unwrap().1.parse::<Value>().unwrap();
    let values = |page: Value| {
        Value::from_iter(page["records"].as_array().unwrap().iter().map(|it| it["value"]["text"].clone()))
    };
    let age = || cluster.metric(1, "rangelog_open_transaction_age_seconds");
    assert_eq!(cli.json("transaction list"), Ok(json!([])));
    cli.feed("produce t", "a\n").success();
    let mut producer = producer(&cli, "stuck").await;
    let transaction = storing(&mut producer, "t", &["b"]).await;
    cli.feed("produce t", "c\n").success();

    for described in [cli.json("topic describe t").unwrap(), api("topic?topic=t")] {
        let range = &described["ranges"][0];
        assert_eq!(json!([range["stable"], range["end"], range["oldest_transaction"]["id"]]), json!([1, 3, "stuck"]));
    }
    assert!(cli.run("topic describe t").success().contains("stuck"));
    assert!(cli.run("transaction list").success().contains("stuck  open"));
    assert_eq!(cli.json("transaction describe stuck").unwrap()["topics"], json!([{ "topic": "t", "partitions": [0] }]));
    assert!(age().is_some());
    let tail = api("records?topic=t");
    let since = tail["cursor"].as_str().unwrap().to_owned();
    assert_eq!([values(tail), values(api("records?topic=t&range=0&before=9"))], [json!(["a"]), json!(["a"])]);

    cli.run("transaction abort nobody").assert_failure(1, &["rangelog transaction list"]);
    assert_eq!(cli.json("transaction abort stuck"), Ok(json!({ "id": "stuck", "aborted": true })));
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::ProducerFenced);
    assert_eq!(consumed(&cli, "t"), ["a", "c"]);
    assert_eq!(values(api(&format!("records?topic=t&since={since}"))), json!(["c"]));
    assert_eq!(values(api("records?topic=t&range=0&before=9")), json!(["a", "c"]));
    assert_eq!((age(), cluster.metric(1, "rangelog_transactions_aborted_total")), (None, Some(1.0)));

    cli.feed("produce t --transaction --transactional-id done", "d\n").success();
    cli.run("transaction abort done").assert_failure(1, &["\"done\"", "has been committed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_id_is_shown_only_to_those_who_may_describe_it_and_an_abort_is_audited() {
    let mut secured = Secured::start(1, "info");
    secured.add_user("reader", "--read --topic t");
    let mut producer = secured.client("admin", 1).transactional_producer("secret").open().await.unwrap();
    let mut transaction = producer.begin().await.unwrap();
    transaction.send("t", Record::new("v")).await.and(transaction.flush().await).unwrap();
    let reader = secured.client("reader", 1);
    let shown = async || reader.describe_topic("t").await.unwrap().ranges.remove(0).oldest_transaction.unwrap().id;

    assert_eq!(shown().await, None);
    secured.administer("acl grant reader --operation write --transactional-id secret");
    assert_eq!(shown().await.as_deref(), Some("secret"));
    reader.abort_transaction("secret").await.unwrap();
    assert!(secured.cluster.process(1).wait_for_line("abort the transaction").contains("reader"));
}

#[test]
fn the_console_shows_an_id_as_text() {
    const MARKUP: &str = "<img/src=x>&amp;";
    let Some(browser) = Browser::if_installed() else { return };
    let (cluster, cli) = Cluster::of_one();
    super::leave_open(&cli, MARKUP, "t");
    browser.open(&format!("http://{}/#topic?topic=t", cluster.http(1)));
    browser.wait_for(&[&format!("{MARKUP} open for")]);
    assert_eq!(browser.console(), json!([]));
}
