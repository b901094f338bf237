//! The data of the charts: this node's last hour, and the cluster's largest lags in that time.

use std::cmp::Reverse;

use rangelog_access::Principal;
use serde_json::{Value, json};

use crate::{Backend, http::history::History};

const LAGS_SHOWN: usize = 4;

pub(super) async fn charts(backend: &Backend, who: &Principal, history: &History) -> Value {
    let mut lags = Vec::from_iter(backend.delivery.lag_history().await);
    lags.retain(|((group, topic), _)| who.sees_group(group) && who.sees_topic(topic));
    lags.sort_by_cached_key(|(_, points)| Reverse(points.iter().map(|&(_, records)| records).max()));
    lags.truncate(LAGS_SHOWN);
    // By name, so that a line keeps its colour.
    lags.sort();
    let lags =
        lags.into_iter().map(|((group, topic), points)| json!({ "group": group, "topic": topic, "points": points }));
    json!({ "samples": Vec::from_iter(history.borrow().all()), "lags": Vec::from_iter(lags) })
}
