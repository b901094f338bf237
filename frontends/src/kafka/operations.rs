//! What a client may do, as the bit sets of Kafka's ACL operations that some responses carry.

use rangelog_access::{Need, Principal};
use rangelog_protocol::access::Permission::{Admin, Describe, Read, Write};

/// Says that they were not asked for.
pub(super) const OMITTED: i32 = i32::MIN;

const READ: i32 = 1 << 3;
const WRITE: i32 = 1 << 4;
const CREATE: i32 = 1 << 5;
const DELETE: i32 = 1 << 6;
const ALTER: i32 = 1 << 7;
const DESCRIBE: i32 = 1 << 8;
const CLUSTER_ACTION: i32 = 1 << 9;
const DESCRIBE_CONFIGS: i32 = 1 << 10;
const ALTER_CONFIGS: i32 = 1 << 11;
const IDEMPOTENT_WRITE: i32 = 1 << 12;

pub(super) fn on_cluster(who: &Principal, were_asked_for: bool) -> i32 {
    let anyones = (Need::Login, DESCRIBE | DESCRIBE_CONFIGS | IDEMPOTENT_WRITE);
    allowed(who, were_asked_for, [anyones, (Need::Administrator, CREATE | ALTER | CLUSTER_ACTION | ALTER_CONFIGS)])
}

pub(super) fn on_topic(who: &Principal, were_asked_for: bool, name: &str) -> i32 {
    let changes = CREATE | DELETE | ALTER | ALTER_CONFIGS;
    let all = [(Describe, DESCRIBE | DESCRIBE_CONFIGS), (Read, READ), (Write, WRITE), (Admin, changes)];
    allowed(who, were_asked_for, all.map(|(permission, bits)| (Need::Topic(permission, name), bits)))
}

pub(super) fn on_group(who: &Principal, were_asked_for: bool, name: &str) -> i32 {
    let all = [(Describe, DESCRIBE), (Read, READ), (Admin, DELETE)];
    allowed(who, were_asked_for, all.map(|(permission, bits)| (Need::Group(permission, name), bits)))
}

fn allowed<const N: usize>(who: &Principal, were_asked_for: bool, all: [(Need<'_>, i32); N]) -> i32 {
    if were_asked_for {
        all.into_iter().filter(|&(need, _)| who.may(need)).map(|(_, bits)| bits).sum()
    } else {
        OMITTED
    }
}
