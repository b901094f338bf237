//! The Rust client's transactions.

use std::time::Duration;

use rangelog_client::{Client, ErrorKind, GroupPosition, Place, Record, TransactionState};
use rustix::process::Signal;
use tokio::task::block_in_place;

use super::{client_of, consumed, numbered, producer, storing};
use crate::harness::{Cli, Cluster, Process, clean_command, eventually};

#[track_caller]
fn wait_until_aborted(cli: &Cli, id: &str) {
    block_in_place(|| {
        eventually("the transaction is aborted", || {
            let described = cli.json(&format!("transaction describe {id}"))?;
            if described["state"] == "aborted" { Ok(()) } else { Err(described.to_string()) }
        });
    });
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_transaction_that_commits_with_all_of_its_records_counts() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create t --ranges 3 --set max.message.bytes=1KiB").success();
    let mut producer = producer(&cli, "p").await;
    producer.begin().await.unwrap().commit().await.unwrap();
    storing(&mut producer, "t", &["aborted"]).await.abort().await.unwrap();
    drop(storing(&mut producer, "t", &["dropped"]).await);
    wait_until_aborted(&cli, "p");
    std::mem::forget(storing(&mut producer, "t", &["forgotten"]).await);

    let mut failed = storing(&mut producer, "t", &["beside a failure"]).await;
    failed.send("t", Record::new(vec![0; 2048])).await.unwrap_err();
    assert_eq!(failed.commit().await.unwrap_err().kind(), ErrorKind::RecordTooLarge);

    let mut committed = storing(&mut producer, "t", &["a", "b", "c"]).await;
    committed.send("other", Record::new("d")).await.unwrap();
    committed.commit().await.unwrap();
    assert_eq!([consumed(&cli, "t"), consumed(&cli, "other")].concat(), ["a", "b", "c", "d"]);
    assert_eq!(consumed(&cli, "t --uncommitted").len(), 7);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_producer_goes_on_after_a_timeout_but_not_after_another_has_taken_its_id() {
    let (_cluster, cli) = Cluster::of_one();
    let client = client_of(&cli);
    let mut hasty = client.transactional_producer("hasty").timeout(Duration::from_millis(1)).open().await.unwrap();
    for _ in 0..2 {
        let transaction = hasty.begin().await.unwrap();
        wait_until_aborted(&cli, "hasty");
        assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::InvalidTransactionState);
    }

    let mut zombie = producer(&cli, "p").await;
    let transaction = storing(&mut zombie, "t", &["zombie"]).await;
    storing(&mut producer(&cli, "p").await, "t", &["heir"]).await.commit().await.unwrap();
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::ProducerFenced);
    assert_eq!(zombie.begin().await.unwrap_err().kind(), ErrorKind::ProducerFenced);
    assert_eq!(consumed(&cli, "t"), ["heir"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_gets_no_answer_is_in_doubt_and_the_next_transaction_settles_it() {
    let mut cluster = Cluster::start(1);
    let cli = cluster.cli();
    let impatient = Client::builder([&cli.servers]).timeout(Duration::from_secs(5)).build().unwrap();
    let mut producer = impatient.transactional_producer("p").open().await.unwrap();
    let transaction = storing(&mut producer, "t", &["doubtful"]).await;
    cluster.process(1).signal(Signal::STOP);
    assert_eq!(transaction.commit().await.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    cluster.process(1).signal(Signal::CONT);
    cluster.wait_until_ready(1);
    storing(&mut producer, "t", &["next"]).await.commit().await.unwrap();
    assert_eq!(consumed(&cli, "t").last().unwrap(), "next");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_goes_back_after_an_abort_and_its_group_moves_only_with_a_commit() {
    let (_cluster, cli) = Cluster::of_one();
    let client = client_of(&cli);
    cli.feed("produce in --transaction", "a\nb\n").success();
    let mut producer = producer(&cli, "p").await;
    let mut input = client.subscription("in").group("g").follow(false).open().await.unwrap();
    for (offset, commits) in [(0, false), (0, true), (1, false), (1, true)] {
        let record = input.next().await.unwrap().unwrap();
        assert_eq!(record.offset, offset);
        let mut transaction = producer.begin_with(&mut input).await.unwrap();
        transaction.send("out", Record::new(record.value.unwrap())).await.unwrap();
        transaction.flush().await.unwrap();
        if commits {
            transaction.commit().await.unwrap();
        } else {
            drop(transaction);
            assert_eq!(input.next_buffered(), Ok(None));
            assert_eq!(producer.begin_with(&mut input).await.unwrap_err().kind(), ErrorKind::InvalidTransactionState);
        }
    }
    assert_eq!(input.next().await, Ok(None));
    input.close().await.unwrap();
    assert_eq!(consumed(&cli, "out"), ["a", "b"]);
    assert_eq!(consumed(&cli, "in --group g"), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_group_without_members_gives_its_settled_positions_only_once_the_transaction_has_ended() {
    let (_cluster, cli) = Cluster::of_one();
    let client = client_of(&cli);
    cli.feed("produce in", "a\nb\n").success();
    assert_eq!(client.settled_positions("g", "in").await, Ok(Vec::new()));
    let first = client.reader("in").open().await.unwrap().next().await.unwrap().unwrap().position();
    let mut producer = producer(&cli, "p").await;
    let mut transaction = producer.begin().await.unwrap();
    transaction.send_positions("g", "in", [first]).await.unwrap();

    let impatient = Client::builder([&cli.servers]).timeout(Duration::from_secs(2)).build().unwrap();
    assert_eq!(impatient.settled_positions("g", "in").await.unwrap_err().kind(), ErrorKind::Unavailable);
    let described = client.describe_transaction("p").await.unwrap();
    assert_eq!((described.summary.state, described.groups), (TransactionState::Open, vec!["g".to_owned()]));
    transaction.commit().await.unwrap();
    assert_eq!(client.settled_positions("g", "in").await, Ok(vec![GroupPosition::new(Place::Range(0), 1)]));

    let _member = client.subscription("in").group("g").open().await.unwrap();
    let mut transaction = producer.begin().await.unwrap();
    assert_eq!(transaction.send_positions("g", "in", [first]).await.unwrap_err().kind(), ErrorKind::RangeLost);
}

#[tokio::test(flavor = "multi_thread")]
async fn transactions_span_a_split_and_the_example_bills_what_they_committed_once() {
    let (_cluster, cli) = Cluster::of_one();
    cli.run("topic create orders --elastic --set kafka.partitions=4").success();
    let values = numbered(40);
    let values = Vec::from_iter(values.iter().map(String::as_str));
    let (before, after) = values.split_at(20);
    let [mut one, mut other] = [producer(&cli, "one").await, producer(&cli, "other").await];
    storing(&mut one, "orders", &before[..10]).await.commit().await.unwrap();
    let mut kept = storing(&mut one, "orders", &before[10..]).await;
    let mut lost = storing(&mut other, "orders", &["lost before"]).await;
    cli.run("topic split orders --range 0").success();
    for &value in after {
        kept.send("orders", Record::new(value.to_owned()).key(value.to_owned())).await.unwrap();
    }
    lost.send("orders", Record::new("lost after")).await.unwrap();
    kept.flush().await.and(lost.flush().await).unwrap();
    assert_eq!(consumed(&cli, "orders"), before[..10]);
    assert_eq!(consumed(&cli, "orders --group early"), before[..10]);

    kept.commit().await.and(lost.abort().await).unwrap();
    assert_eq!(consumed(&cli, "orders"), values);
    for _ in 0..2 {
        Process::run(clean_command(env!("CARGO_BIN_EXE_billing-example")).arg(&cli.servers), "").success();
        assert_eq!(consumed(&cli, "bills"), Vec::from_iter(values.iter().map(|it| format!("a bill for {it}"))));
    }
}
