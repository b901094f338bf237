//! What a queue remembers of each of its topics: when it last took from it, and how many of its records it has lost.
//!
//! An account is a stored format of level 2. Below that level none is kept, and a loss is only logged and counted.

use std::time::Duration;

use prost::Message;
use rangelog_cluster::Metadata;
use rangelog_peer::decode_whole;
use rangelog_protocol::TopicId;

use crate::{
    GroupKind,
    coordinator::Context,
    table::{Table, topic_key},
};

/// The first byte of an account's key, among those that `rows` lists.
pub const ACCOUNT: u8 = 2;
/// The time of use is rewritten only once it is this old, so that takes do not each cost a row.
const NOTE_USE_AFTER_MS: i64 = 3_600_000;

#[derive(Clone, PartialEq, Message)]
pub struct Account {
    /// By the cluster's clock.
    #[prost(sint64, tag = "1")]
    used_at_ms: i64,
    /// The records that were deleted before the queue had finished with them.
    #[prost(uint64, tag = "2")]
    skipped: u64,
    /// How many of those records no take has reported yet.
    #[prost(uint64, tag = "3")]
    unreported: u64,
    /// The last take that reported any, and how many. If its answer is lost, its retry reports them again.
    #[prost(fixed64, tag = "4")]
    told_take: u64,
    #[prost(uint64, tag = "5")]
    told: u64,
}

impl Account {
    pub fn of(table: &Table, topic: TopicId) -> Option<Self> {
        Some(decode_whole(&table.get(&topic_key(ACCOUNT, topic))?[..]).expect("the table has been checked"))
    }

    /// Changes the account of one of the queue's topics, which is opened if need be.
    pub fn update<T>(cx: &mut Context, topic: TopicId, change: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let now_ms = cx.metadata.clock_ms().filter(|_| cx.has_topic(topic))?;
        let before = Self::of(cx, topic);
        let mut account = before.clone().unwrap_or(Self { used_at_ms: now_ms, ..Self::default() });
        let outcome = change(&mut account);
        if before.as_ref() != Some(&account) {
            cx.put(&topic_key(ACCOUNT, topic), account.encode_to_vec());
        }
        Some(outcome)
    }

    /// How long the queue has certainly not taken from the topic.
    pub fn idle(&self, metadata: &Metadata) -> Option<Duration> {
        let idle_ms = metadata.clock_ms()?.saturating_sub(self.used_at_ms).saturating_sub(NOTE_USE_AFTER_MS);
        u64::try_from(idle_ms).ok().map(Duration::from_millis)
    }
}

pub fn note_use(cx: &mut Context, topic: TopicId) {
    let Some(now_ms) = cx.metadata.clock_ms() else { return };
    Account::update(cx, topic, |account| {
        if now_ms.saturating_sub(account.used_at_ms) >= NOTE_USE_AFTER_MS {
            account.used_at_ms = now_ms;
        }
    });
}

pub fn note_skipped(cx: &mut Context, topic: TopicId, records: u64) {
    if records == 0 {
        return;
    }
    let name = cx.metadata.topic_by_id(topic).map(|topic| &*topic.name);
    tracing::warn!(queue = ?cx.name(), topic = name, records, "records were deleted before their queue had finished them");
    cx.runtime.counter("rangelog_queue_skipped_records_total").increment(records);
    Account::update(cx, topic, |account| {
        account.skipped += records;
        account.unreported += records;
    });
}

/// How many lost records of these topics the take with this id is to be told of.
pub fn tell(cx: &mut Context, topics: &[TopicId], take: u64) -> u64 {
    let tell = |account: &mut Account| {
        let again = if account.told_take == take { account.told } else { 0 };
        let told = again + std::mem::take(&mut account.unreported);
        if told > 0 {
            account.told_take = take;
            account.told = told;
        }
        told
    };
    topics.iter().filter_map(|&topic| Account::update(cx, topic, tell)).sum()
}

/// How many records of its present topics a group has lost, if it is a queue or a share group.
pub fn skipped(table: &Table) -> u64 {
    let topics = table.topics().filter(|_| GroupKind::of(table).is_some_and(GroupKind::leases_records));
    topics.filter_map(|topic| Account::of(table, topic)).map(|account| account.skipped).sum()
}

pub fn is_entry(key: &[u8], value: &[u8]) -> bool {
    matches!(key, [ACCOUNT, topic @ ..] if topic.len() == 8) && decode_whole::<Account>(value).is_ok()
}
