//! Native transactions: through the client, from the command line, and as an operator sees them.

mod client;
mod commands;
mod operator;

use rangelog_client::{Client, Record, Transaction, TransactionalProducer};

use crate::harness::{Cli, PATIENCE};

fn client_of(cli: &Cli) -> Client {
    Client::builder(cli.servers.split(',')).timeout(PATIENCE).build().unwrap()
}

/// Its transactions do not time out while a test runs.
async fn producer(cli: &Cli, id: &str) -> TransactionalProducer {
    client_of(cli).transactional_producer(id).timeout(PATIENCE * 10).open().await.unwrap()
}

/// An open transaction that has stored each of `values`, with itself as its key.
async fn storing<'a>(producer: &'a mut TransactionalProducer, topic: &str, values: &[&str]) -> Transaction<'a> {
    let mut transaction = producer.begin().await.unwrap();
    for &value in values {
        transaction.send(topic, Record::new(value.to_owned()).key(value.to_owned())).await.unwrap();
    }
    transaction.flush().await.unwrap();
    transaction
}

/// Leaves a transaction open in `topic`, as a producer does that is killed.
pub fn leave_open(cli: &Cli, id: &str, topic: &str) {
    let opening = async { std::mem::forget(storing(&mut producer(cli, id).await, topic, &["open"]).await) };
    tokio::runtime::Runtime::new().unwrap().block_on(opening);
}

/// What `consume` prints, sorted, since ranges take turns.
#[track_caller]
fn consumed(cli: &Cli, args: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(cli.run(&format!("consume {args}")).success().lines().map(str::to_owned));
    lines.sort_unstable();
    lines
}

/// Lines that sort as their numbers do.
fn numbered(count: u32) -> Vec<String> {
    (0..count).map(|number| format!("{number:07}")).collect()
}
