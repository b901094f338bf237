//! The largest lags of the last hour. Each node notes those of the groups that it coordinates, which costs no traffic.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use rangelog_peer::messages::{LagHistoryReply, LagHistoryRequest, LagSeries};
use rangelog_protocol::{FormatLevel, Result};

use super::Lag;
use crate::Delivery;

const KEPT_MS: i64 = 3_600_000;
const NOTED_AT_ONCE: usize = 8;
const CALL_TIMEOUT: Duration = Duration::from_millis(500);

/// Times and numbers of records, oldest first, by group and topic.
pub type LagHistory = BTreeMap<(String, String), VecDeque<(i64, u64)>>;

#[derive(Default)]
pub(crate) struct NotedLags(Mutex<LagHistory>);

impl Delivery {
    /// Notes the largest lags as they are now, and forgets those of over an hour ago.
    pub async fn note_lags(&self) {
        let largest = self.largest_lags(NOTED_AT_ONCE, |_, _| true).await;
        let now_ms = self.0.runtime.now_ms();
        let mut noted = self.0.noted_lags.0.lock();
        for (Lag { group, topic, records, .. }, _) in largest {
            noted.entry((group, topic)).or_default().push_back((now_ms, records));
        }
        noted.retain(|_, points| {
            points.retain(|&(at_ms, _)| (now_ms - KEPT_MS..=now_ms).contains(&at_ms));
            !points.is_empty()
        });
    }

    /// What the nodes that answer have noted.
    pub async fn lag_history(&self) -> LagHistory {
        let cluster = &self.0.cluster;
        let metadata = cluster.metadata();
        let may_ask = metadata.format_level() >= FormatLevel::TWO;
        let asked = metadata.members().filter(|member| may_ask && !cluster.is_silent(member.id));
        let calls =
            Vec::from_iter(asked.map(|member| self.0.peers.call(member.id, &LagHistoryRequest {}, CALL_TIMEOUT)));
        let mut history = LagHistory::new();
        for series in join_all(calls).await.into_iter().flatten().flat_map(|reply| reply.series) {
            let points = history.entry((series.group, series.topic)).or_default();
            points.extend(series.at_ms.into_iter().zip(series.records));
            points.make_contiguous().sort_unstable();
        }
        history
    }
}

pub(super) async fn answer(delivery: Delivery, _: LagHistoryRequest) -> Result<LagHistoryReply> {
    let noted = delivery.0.noted_lags.0.lock();
    let series = noted.iter().map(|((group, topic), points)| {
        let (at_ms, records) = points.iter().copied().unzip();
        LagSeries { group: group.clone(), topic: topic.clone(), at_ms, records }
    });
    Ok(LagHistoryReply { series: series.collect() })
}
