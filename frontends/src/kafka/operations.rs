//! Kafka's numbers for ACL operations, and the bit sets of them by which some responses say what a client may do.

use rangelog_access::{Need, Principal};
use rangelog_protocol::access::Permission::{self, *};

/// Stands for the operations when the request did not ask for them.
pub(super) const OMITTED: i32 = i32::MIN;

pub(super) fn operation_of(permission: Permission) -> i8 {
    match permission {
        Admin => 2,
        Read => 3,
        Write => 4,
        Create => 5,
        Delete => 6,
        Alter => 7,
        Describe => 8,
        ClusterAction => 9,
        DescribeConfigs => 10,
        AlterConfigs => 11,
        IdempotentWrite => 12,
        _ => unreachable!("{permission} has no number of Kafka's"),
    }
}

pub(super) fn on_cluster(who: &Principal, were_asked_for: bool) -> i32 {
    let all = [Create, Alter, Describe, ClusterAction, DescribeConfigs, AlterConfigs, IdempotentWrite];
    allowed(were_asked_for, &all, |it| who.may(Need::Cluster(it)))
}

pub(super) fn on_topic(who: &Principal, were_asked_for: bool, name: &str) -> i32 {
    let all = [Read, Write, Create, Delete, Alter, Describe, DescribeConfigs, AlterConfigs];
    allowed(were_asked_for, &all, |it| who.may(Need::Topic(it, name)))
}

pub(super) fn on_group(who: &Principal, were_asked_for: bool, name: &str) -> i32 {
    let all = [Read, Delete, Describe, DescribeConfigs, AlterConfigs];
    allowed(were_asked_for, &all, |it| who.may(Need::Group(it, name)))
}

fn allowed(were_asked_for: bool, all: &[Permission], may: impl Fn(Permission) -> bool) -> i32 {
    if were_asked_for { all.iter().filter(|&&it| may(it)).map(|&it| 1 << operation_of(it)).sum() } else { OMITTED }
}
