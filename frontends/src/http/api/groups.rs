//! Groups, with their lag.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream};
use rangelog_access::Principal;
use rangelog_delivery::{Delivery, GroupDescription, GroupSummary};
use rangelog_protocol::Result;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout_at};

use super::query::Page;
use crate::shared::{describe_group, list_groups};

const DESCRIBED_AT_ONCE: usize = 8;
/// After this long, the groups that have not been described are listed without their lag.
const LAG_TIMEOUT: Duration = Duration::from_secs(3);
const TOPICS_SHOWN: usize = 8;

/// Pages go by name, and each is sorted by lag.
pub(super) async fn list(delivery: &Delivery, who: &Principal, filter: &str, page: Page) -> Result<Value> {
    let mut groups = list_groups(delivery, who).await?;
    groups.retain(|group| group.name.contains(filter));
    let ((shown, paging), deadline) = (page.of(&groups), Instant::now() + LAG_TIMEOUT);
    let rows = Vec::from_iter(shown.iter().map(|group| row(delivery, who, group, deadline)));
    let mut rows: Vec<_> = stream::iter(rows).buffered(DESCRIBED_AT_ONCE).collect().await;
    rows.sort_by_key(|row| Reverse(row["lag"].as_u64()));
    Ok(json!({ "groups": rows, "paging": paging }))
}

async fn row(delivery: &Delivery, who: &Principal, group: &GroupSummary, deadline: Instant) -> Value {
    let described = timeout_at(deadline, describe_group(delivery, who, &group.name)).await.ok().and_then(Result::ok);
    let topics = BTreeSet::from_iter(described.iter().flat_map(|group| &group.ranges).map(|range| &range.topic));
    json!({
        "name": group.name,
        "kind": group.kind.to_string(),
        "members": group.members,
        "topics": Vec::from_iter(topics.into_iter().take(TOPICS_SHOWN)),
        "lag": described.as_ref().and_then(lag),
    })
}

/// The ranges that lag most come first.
pub(super) async fn describe(delivery: &Delivery, who: &Principal, name: &str, page: Page) -> Result<Value> {
    let mut group = describe_group(delivery, who, name).await?;
    group.ranges.sort_by_key(|range| Reverse(range.lag.unwrap_or(u64::MAX)));
    let (shown, paging) = page.of(&group.ranges);
    let rows = shown.iter().map(|range| {
        let holder = range.holder.and_then(|index| group.members.get(index));
        json!({
            "topic": range.topic,
            "range": range.range,
            "committed": range.committed,
            "end": range.end,
            "lag": range.lag,
            "member": holder.map(|member| &member.id),
            "host": holder.map(|member| &member.host),
        })
    });
    Ok(json!({
        "name": name,
        "kind": group.kind.to_string(),
        "members": group.members.len(),
        "lag": lag(&group),
        "ranges": Vec::from_iter(rows),
        "paging": paging,
    }))
}

fn lag(group: &GroupDescription) -> Option<u64> {
    group.ranges.iter().try_fold(0_u64, |sum, range| Some(sum.saturating_add(range.lag?)))
}
