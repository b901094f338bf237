//! The gauges that are written out afresh for each scrape. The recorder can never forget a series, and a group that is
//! deleted, or has moved to another coordinator, must leave none behind.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Write};

use rangelog_access::{Principal, Throttled};
use rangelog_delivery::Lag;
use rangelog_peer::RangeId;
use rangelog_protocol::NodeLabel;

use super::catalog;
use crate::{Backend, shared::age_ms};

/// Clients choose how many groups there are, and must not be able to swamp the monitoring.
const MAX_LAG_SERIES: usize = 2000;
const MAX_THROTTLED_SERIES: usize = 2000;
const MAX_TRANSACTION_SERIES: usize = 2000;

pub(super) async fn render(node: NodeLabel, is_ready: bool, serving: Option<(&Backend, &Principal)>) -> String {
    let gauge = |name, value: u64| format!("{}{name}{{node=\"{node}\"}} {value}\n", heading(name));
    let ready = gauge("rangelog_ready", is_ready.into());
    let Some((backend @ Backend { cluster, delivery, .. }, who)) = serving else { return ready };
    let metadata = cluster.metadata();
    let me = cluster.me();
    let lags = delivery.lags().await;
    let ailments = cluster.ailments().await;
    let is_seen = |lag: &Lag| who.sees_group(&lag.group) && who.sees_topic(&lag.topic);
    [
        ready,
        gauge("rangelog_dead_nodes", metadata.members().filter(|member| !member.alive).count() as u64),
        gauge("rangelog_wrong_clock", metadata.clock_skew_ms(me).is_some().into()),
        gauge("rangelog_disk_full", metadata.member(me).is_some_and(|member| member.disk_full).into()),
        gauge("rangelog_primaries", metadata.load(me).primaries),
        gauge("rangelog_uncleanable_ranges", ailments.uncleanable),
        gauge("rangelog_incoming_bytes", metadata.load(me).incoming_bytes),
        gauge("rangelog_tier_objects_to_delete", metadata.garbage_count() as u64),
        lag(node, lags.into_iter().filter(is_seen).collect()),
        throttled(node, who.throttled_users()),
        transaction_ages(node, backend, who).await,
    ]
    .concat()
}

fn heading(name: &str) -> String {
    format!("# HELP {name} {}\n# TYPE {name} gauge\n", catalog::help(name))
}

fn lag(node: NodeLabel, mut lags: Vec<Lag>) -> String {
    let mut text = heading("rangelog_group_lag");
    lags.sort_by_key(|lag| Reverse(lag.records));
    for Lag { group, topic, records } in lags.iter().take(MAX_LAG_SERIES) {
        let group = escaped(group);
        _ = writeln!(text, r#"rangelog_group_lag{{node="{node}",group="{group}",topic="{topic}"}} {records}"#);
    }
    text
}

fn throttled(node: NodeLabel, mut users: Vec<Throttled>) -> String {
    let mut text = heading("rangelog_user_throttled_seconds");
    users.sort_by_key(|throttled| Reverse(throttled.time));
    for Throttled { user, rate, time } in users.iter().take(MAX_THROTTLED_SERIES) {
        let labels = format!(r#"node="{node}",user="{}",quota="{rate}""#, escaped(user));
        _ = writeln!(text, "rangelog_user_throttled_seconds{{{labels}}} {}", time.as_secs_f64());
    }
    text
}

/// A transaction's id is no label, since clients choose it and each new one would leave a series in the monitoring.
async fn transaction_ages(node: NodeLabel, backend: &Backend, who: &Principal) -> String {
    let metadata = backend.cluster.metadata();
    let now_ms = backend.runtime.now_ms();
    let mut oldest = BTreeMap::<RangeId, u64>::new();
    for (range, open) in backend.writes.open_transactions().await {
        let age = oldest.entry(range).or_default();
        *age = age_ms(open.transaction.began_ms, now_ms).max(*age);
    }
    let mut ages = Vec::from_iter(oldest.into_iter().filter_map(|(range, age)| {
        let range = metadata.range(range)?;
        let topic = metadata.topic_by_id(range.topic).filter(|topic| who.sees_topic(&topic.name))?;
        Some((&topic.name, range.number, age))
    }));
    ages.sort_by_key(|&(.., age)| Reverse(age));
    let mut text = heading("rangelog_open_transaction_age_seconds");
    for (topic, range, age) in ages.into_iter().take(MAX_TRANSACTION_SERIES) {
        let labels = format!(r#"node="{node}",topic="{topic}",range="{range}""#);
        _ = writeln!(text, "rangelog_open_transaction_age_seconds{{{labels}}} {}", age as f64 / 1000.0);
    }
    text
}

fn escaped(label: &str) -> String {
    label.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_name_stays_inside_its_label() {
        let odd = Lag { group: "a\\\"} 1\nb".to_owned(), topic: "orders".to_owned(), records: 3 };
        let line = r#"rangelog_group_lag{node="2",group="a\\\"} 1\nb",topic="orders"} 3"#;
        assert_eq!(Vec::from_iter(lag(NodeLabel(2), vec![odd]).lines().skip(2)), [line]);
    }

    #[test]
    fn of_too_many_groups_those_that_lag_most_are_reported() {
        let of = |records| Lag { group: format!("g{records}"), topic: "orders".to_owned(), records };
        let text = lag(NodeLabel(2), (0..=MAX_LAG_SERIES as u64).map(of).collect());
        assert_eq!(text.lines().skip(2).count(), MAX_LAG_SERIES);
        assert!(!text.contains("\"g0\""));
    }
}
