//! The Rust client for Rangelog.
//!
//! A [`Client`] knows the addresses of some nodes and fails over among them. It manages topics and nodes, and makes
//! [`Producer`]s, [`TransactionalProducer`]s, [`Reader`]s and [`Subscription`]s. All of them need a Tokio runtime.
//!
//! ```no_run
//! use rangelog_client::{Client, Record};
//!
//! # async fn example() -> rangelog_client::Result<()> {
//! let client = Client::new(["127.0.0.1:7400", "127.0.0.1:7410"])?;
//!
//! let producer = client.producer("orders").open().await?;
//! producer.send(Record::new("two coffees").key("table-4")).await?;
//! producer.flush().await?;
//!
//! let mut reader = client.reader("orders").open().await?;
//! while let Some(record) = reader.next().await? {
//!     println!("{:?} at offset {}", record.value, record.offset);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! What can be retried safely is retried inside the client, until the timeout has passed without progress. Of the
//! errors that come out, only [`ErrorKind::OutcomeUnknown`] leaves open whether a request took effect.

mod admin;
mod client;
mod connection;
mod credentials;
mod groups;
mod mirrors;
mod partitions;
mod positions;
mod producer;
mod queue;
mod quotas;
mod reader;
mod record;
mod subscription;
#[cfg(test)]
mod tests;
mod tls;
mod transaction;
mod users;

pub use admin::{
    Assignment, Cleaning, ClusterStatus, Lineage, Loss, NodeStatus, OpenTransaction, RangeDescription, RangeOffsets,
    Recovery, RecoveryReport, RestorableTopic, Restorables, RestoreOptions, RestoredRange, RestoredTopic,
    SegmentDescription, State, Succession, Topic, TopicDescription, TopicOptions, TopicSize,
};
pub use client::{Client, ClientBuilder};
pub use connection::check_address;
pub use groups::{GroupDescription, GroupKind, GroupMember, GroupRange, GroupReset, GroupSummary, ResetRange, ResetTo};
pub use mirrors::{MirrorOptions, MirrorPlan, MirrorState, MirrorStatus, MirrorTopic};
pub use partitions::{Partition, PartitionOffset, Restorer, Run, SavedRecord};
pub use positions::{GroupPosition, Place};
pub use producer::{Delivery, Producer, ProducerBuilder};
pub use queue::{Job, Queue, RefusedReceipt, Taken};
pub use rangelog_protocol::{
    Error, ErrorKind, Result,
    access::{Acl, Grant, Host, Permission, Scope},
    batch::{Compression, Header},
    quota::{Quota, QuotaEntity, Rate},
};
pub use reader::{Reader, ReaderBuilder, Start};
pub use record::{Position, Record, StoredRecord};
pub use subscription::{Subscription, SubscriptionBuilder};
pub use transaction::{
    Transaction, TransactionDescription, TransactionState, TransactionSummary, TransactionTopic, TransactionalProducer,
    TransactionalProducerBuilder,
};
pub use users::{SavedUser, User};
