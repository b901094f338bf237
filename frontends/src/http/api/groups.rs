//! Groups, with their lag. A lag that cannot be known is never given as 0.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream};
use rangelog_access::{Need, Principal};
use rangelog_delivery::{Delivery, GroupDescription, GroupSummary, MAX_RANKED_GROUPS};
use rangelog_protocol::{Result, access::Permission::Describe};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::query::Page;

const DESCRIBED_AT_ONCE: usize = 8;
/// After this long, the groups that have not been described are listed with the lag that they were ranked by.
const LAG_TIMEOUT: Duration = Duration::from_secs(2);
const TOPICS_SHOWN: usize = 8;

/// The coordinators' ranking chooses a page's groups. Each of those is then described, which gives its exact lag.
pub(super) async fn list(delivery: &Delivery, who: &Principal, filter: &str, page: Page) -> Result<Value> {
    let mut ranking = delivery.rank_groups(filter, who.name(), who.address().ip(), page.rows_needed()).await?;
    ranking.groups.retain(|(group, _)| who.sees_group(&group.name));
    let listed = ranking.total.min(MAX_RANKED_GROUPS as u64);
    let (shown, paging) = page.of_first(&ranking.groups, listed as usize);
    let deadline = Instant::now() + LAG_TIMEOUT;
    let rows = Vec::from_iter(shown.iter().map(|(group, lag)| row(delivery, who, group, *lag, deadline)));
    let mut rows: Vec<_> = stream::iter(rows).buffered(DESCRIBED_AT_ONCE).collect().await;
    rows.sort_by_key(|row| Reverse((row["lag"].as_u64(), !row["doubt"].is_null())));
    Ok(json!({
        "groups": rows,
        "paging": paging,
        "left_out": ranking.total - listed,
        "is_partial": ranking.is_partial,
        "is_by_lag": ranking.is_by_lag,
    }))
}

async fn row(delivery: &Delivery, who: &Principal, group: &GroupSummary, ranked: u64, deadline: Instant) -> Value {
    let mut described = timeout_at(deadline, delivery.describe_group(&group.name)).await.ok().and_then(Result::ok);
    if let Some(described) = &mut described {
        _ = timeout_at(deadline, delivery.date_lags(described)).await;
    }
    let lag = match &mut described {
        Some(group) => Lag::of_what_is_seen(group, who),
        None => Lag { at_least: ranked, time: None, doubt: Some("its coordinator or a range does not answer") },
    };
    let topics = BTreeSet::from_iter(described.iter().flat_map(|group| &group.ranges).map(|range| &range.topic));
    json!({
        "name": group.name,
        "kind": group.kind.to_string(),
        "members": group.members,
        "more_topics": topics.len().saturating_sub(TOPICS_SHOWN),
        "topics": Vec::from_iter(topics.into_iter().take(TOPICS_SHOWN)),
        "lag": lag.at_least,
        "lag_ms": lag.time.map(|time| time.as_millis() as u64),
        "doubt": lag.doubt,
    })
}

/// The ranges that lag most come first.
pub(super) async fn describe(delivery: &Delivery, who: &Principal, name: &str, page: Page) -> Result<Value> {
    who.check(Need::Group(Describe, name)).await?;
    let mut group = delivery.describe_group(name).await?;
    delivery.date_lags(&mut group).await;
    let lag = Lag::of_what_is_seen(&mut group, who);
    group.ranges.sort_by_key(|range| Reverse(range.lag.unwrap_or(u64::MAX)));
    let (shown, paging) = page.of(&group.ranges);
    let rows = shown.iter().map(|range| {
        let holder = range.holder.and_then(|index| group.members.get(index));
        json!({
            "topic": range.topic,
            "range": range.range,
            "committed": range.committed,
            "end": range.end,
            "lag": range.lag.unwrap_or(0),
            "lag_ms": range.lag_time.map(|time| time.as_millis() as u64),
            "doubt": range.lag.is_none().then_some("the range is down"),
            "member": holder.map(|member| &member.id),
            "host": holder.map(|member| &member.host),
        })
    });
    Ok(json!({
        "name": name,
        "kind": group.kind.to_string(),
        "members": group.members.len(),
        "lag": lag.at_least,
        "lag_ms": lag.time.map(|time| time.as_millis() as u64),
        "doubt": lag.doubt,
        "ranges": Vec::from_iter(rows),
        "paging": paging,
    }))
}

struct Lag {
    at_least: u64,
    /// The greatest of its ranges, if all are known.
    time: Option<Duration>,
    /// Why the lag may be greater.
    doubt: Option<&'static str>,
}

impl Lag {
    /// Takes the topics that the user may not see out of `group`, and sums the rest.
    fn of_what_is_seen(group: &mut GroupDescription, who: &Principal) -> Self {
        let all = group.ranges.len();
        group.ranges.retain(|range| who.sees_topic(&range.topic));
        let doubt = if group.ranges.len() < all {
            Some("it reads a topic that you may not see")
        } else {
            group.ranges.iter().any(|range| range.lag.is_none()).then_some("a range is down")
        };
        let time = group.ranges.iter().try_fold(Duration::ZERO, |most, range| Some(most.max(range.lag_time?)));
        Self { time, at_least: group.ranges.iter().filter_map(|range| range.lag).fold(0, u64::saturating_add), doubt }
    }
}
