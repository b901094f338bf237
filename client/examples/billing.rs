//! Turns each order into exactly one bill, however often it is killed. Store some orders with `rangelog produce orders`,
//! then:
//!
//! ```text
//! cargo run -p rangelog-client --example billing -- 127.0.0.1:7400
//! ```

use rangelog_client::{Client, ErrorKind, Record, Result, StoredRecord, Transaction};

const ORDERS_PER_TRANSACTION: usize = 1000;

#[tokio::main]
async fn main() -> Result<()> {
    let addresses = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:7400".to_owned());
    let client = Client::new(addresses.split(','))?;

    let mut producer = client.transactional_producer("billing-1").open().await?;
    let mut orders = client.subscription("orders").group("billing").follow(false).open().await?;
    while let Some(first) = orders.next().await? {
        match bill(first, producer.begin_with(&mut orders).await?).await {
            // The subscription goes back to the group's positions by itself, so the same orders come again.
            Err(error) if error.kind() == ErrorKind::RangeLost || error.kind().is_transient() => eprintln!("{error}"),
            outcome => outcome?,
        }
    }
    orders.close().await
}

/// Bills an order, and those that have come behind it.
async fn bill(first: StoredRecord, mut transaction: Transaction<'_>) -> Result<()> {
    transaction.send("bills", bill_for(&first)).await?;
    for _ in 1..ORDERS_PER_TRANSACTION {
        let Some(order) = transaction.next_buffered()? else { break };
        transaction.send("bills", bill_for(&order)).await?;
    }
    transaction.commit().await
}

fn bill_for(order: &StoredRecord) -> Record {
    Record::new([b"a bill for ", order.value.as_deref().unwrap_or_default()].concat())
}
