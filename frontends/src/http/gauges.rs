//! The gauges that are written out afresh for each scrape. The recorder can never forget a series, and a group that is
//! deleted, or has moved to another coordinator, must leave none behind.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Write};

use rangelog_access::{Principal, Throttled};
use rangelog_delivery::Lag;
use rangelog_mirror::Health;
use rangelog_peer::RangeId;
use rangelog_protocol::NodeLabel;

use super::catalog;
use crate::{Backend, shared::age_ms};

/// Clients choose how many groups there are, and must not be able to swamp the monitoring.
const MAX_LAG_SERIES: usize = 2000;
const MAX_THROTTLED_SERIES: usize = 2000;
const MAX_TRANSACTION_SERIES: usize = 2000;
const MAX_TOPIC_SERIES: usize = 2000;

pub(super) async fn render(node: NodeLabel, is_ready: bool, serving: Option<(&Backend, &Principal)>) -> String {
    let gauge = |name, value: u64| format!("{}{name}{{node=\"{node}\"}} {value}\n", heading(name));
    let ready = gauge("rangelog_ready", is_ready.into());
    let Some((backend @ Backend { cluster, delivery, .. }, who)) = serving else { return ready };
    let metadata = cluster.metadata();
    let me = cluster.me();
    let lags = delivery.lags(MAX_LAG_SERIES, |group, topic| who.sees_group(group) && who.sees_topic(topic)).await;
    let [free, size, reserve] = backend.usage.disk();
    let ailments = cluster.ailments().await;

    [
        ready,
        gauge("rangelog_dead_nodes", metadata.members().filter(|member| !member.alive).count() as u64),
        gauge("rangelog_wrong_clock", metadata.clock_skew_ms(me).is_some().into()),
        gauge("rangelog_disk_full", metadata.member(me).is_some_and(|member| member.disk_full).into()),
        gauge("rangelog_primaries", metadata.load(me).primaries),
        gauge("rangelog_uncleanable_ranges", ailments.uncleanable),
        gauge("rangelog_incoming_bytes", metadata.load(me).incoming_bytes),
        gauge("rangelog_tier_objects_to_delete", metadata.garbage_count() as u64),
        gauge("rangelog_disk_free_bytes", free),
        gauge("rangelog_disk_size_bytes", size),
        gauge("rangelog_disk_reserve_bytes", reserve),
        cluster
            .used_bytes_of(me)
            .map_or(heading("rangelog_disk_used_bytes"), |used| gauge("rangelog_disk_used_bytes", used)),
        topic_bytes(node, backend, who),
        mirrors(node, &backend.mirrors.health()),
        lag(node, &lags),
        throttled(node, who.throttled_users()),
        transaction_ages(node, backend, who).await,
    ]
    .concat()
}

fn heading(name: &str) -> String {
    format!("# HELP {name} {}\n# TYPE {name} gauge\n", catalog::help(name))
}

fn lag(node: NodeLabel, lags: &[Lag]) -> String {
    let mut in_records = heading("rangelog_group_lag");
    let mut in_seconds = heading("rangelog_group_lag_seconds");
    for Lag { group, topic, records, time } in lags {
        let labels = format!(r#"node="{node}",group="{}",topic="{topic}""#, escaped(group));
        _ = writeln!(in_records, "rangelog_group_lag{{{labels}}} {records}");
        time.iter()
            .for_each(|time| _ = writeln!(in_seconds, "rangelog_group_lag_seconds{{{labels}}} {}", time.as_secs_f64()));
    }
    in_records + &in_seconds
}

fn topic_bytes(node: NodeLabel, backend: &Backend, who: &Principal) -> String {
    let metadata = backend.cluster.metadata();
    let held =
        backend.usage.held().into_iter().filter_map(|(id, bytes)| Some((&metadata.topic_by_id(id)?.name, bytes)));
    let mut held = Vec::from_iter(held.filter(|(topic, _)| metadata.topic(topic).is_some() && who.sees_topic(topic)));
    held.sort_by_key(|&(_, bytes)| Reverse(bytes));
    let mut text = heading("rangelog_topic_bytes");
    for (topic, bytes) in held.into_iter().take(MAX_TOPIC_SERIES) {
        _ = writeln!(text, r#"rangelog_topic_bytes{{node="{node}",topic="{topic}"}} {bytes}"#);
    }
    text
}

fn mirrors(node: NodeLabel, mirrors: &[Health]) -> String {
    let mut lags = heading("rangelog_mirror_lag");
    let mut troubles = heading("rangelog_mirror_problems");
    for Health { name, lag, problems } in mirrors {
        let labels = format!(r#"node="{node}",mirror="{name}""#);
        lag.iter().for_each(|lag| _ = writeln!(lags, "rangelog_mirror_lag{{{labels}}} {lag}"));
        _ = writeln!(troubles, "rangelog_mirror_problems{{{labels}}} {problems}");
    }
    lags + &troubles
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
        let odd = Lag { group: "a\\\"} 1\nb".to_owned(), topic: "orders".to_owned(), records: 3, time: None };
        let line = r#"rangelog_group_lag{node="2",group="a\\\"} 1\nb",topic="orders"} 3"#;
        assert_eq!(lag(NodeLabel(2), &[odd]).lines().nth(2), Some(line));
    }
}
