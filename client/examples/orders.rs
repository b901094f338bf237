//! Stores a few records, reads them back, and handles them in a group. Start a node with `rangelog serve`, then:
//!
//! ```text
//! cargo run -p rangelog-client --example orders -- 127.0.0.1:7400
//! ```

use rangelog_client::{Client, Record, Result, Start};

#[tokio::main]
async fn main() -> Result<()> {
    let addresses = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:7400".to_owned());
    let client = Client::new(addresses.split(','))?;

    let producer = client.producer("orders").open().await?;
    let stored = producer.send(Record::new("two coffees").key("table-4")).await?.await?;
    println!("stored at offset {} of range {}", stored.offset, stored.range);

    for table in 1..=3 {
        producer.send(Record::new("the bill").key(format!("table-{table}")).header("waiter", "sam")).await?;
    }
    producer.flush().await?;

    let mut reader = client.reader("orders").open().await?;
    println!("first: {:?}", reader.next().await?);

    // A cursor is plain text: keep it anywhere, and resume from it later through any node.
    let mut resumed = client.reader("orders").start(Start::Cursor(reader.cursor())).open().await?;
    while let Some(record) = resumed.next().await? {
        println!("then: {:?} for {:?}", record.value, record.key);
    }

    // A group remembers its place, so a second run bills only the new orders. With `follow`, it would wait for more.
    let mut billing = client.subscription("orders").group("billing").follow(false).open().await?;
    while let Some(order) = billing.next().await? {
        println!("billed {:?}", order.key);
        billing.acknowledge(order.position());
    }
    billing.close().await
}
