//! Finds the groups that lag most. Each coordinator ranks its own, so no answer grows with the number of groups.

use std::{cmp::Reverse, collections::BinaryHeap, net::IpAddr, time::Duration};

use futures::future::join_all;
use rangelog_cluster::Metadata;
use rangelog_peer::messages::{RankGroupsReply, RankGroupsRequest, RankedGroup};
use rangelog_protocol::{
    ErrorKind, FormatLevel, Result,
    access::{Permission, Scope, Verdict, Wanted},
};
use tokio::time::timeout;

use super::lag::Estimate;
use crate::{Delivery, GroupKind, GroupSummary, forward::Route};

/// The most groups that a ranking holds.
pub const MAX_RANKED_GROUPS: usize = 2000;
/// A coordinator that takes longer is left out, so that it does not hold back the groups of the others.
const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(3);

/// The groups that lag most.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ranking {
    /// The largest lag first, and then by name. Each lag is by its coordinator's horizons, and may be a little low.
    pub groups: Vec<(GroupSummary, u64)>,
    /// How many groups there were to choose from.
    pub total: u64,
    /// Some coordinator did not answer, so its groups are neither listed nor counted.
    pub is_partial: bool,
    /// False below format level 2, where coordinators cannot be asked for lags, and every lag is given as 0.
    pub is_by_lag: bool,
}

impl Delivery {
    /// The first `count` of the groups whose names contain `filter`, in any letter case. With a `user`, only the groups
    /// and the topics that it may see `from` its address count, so the order tells it nothing of the others.
    pub async fn rank_groups(&self, filter: &str, user: Option<&str>, from: IpAddr, count: usize) -> Result<Ranking> {
        let count = count.min(MAX_RANKED_GROUPS);
        let request = RankGroupsRequest {
            home: 0,
            filter: filter.to_lowercase(),
            user: user.map(str::to_owned),
            from: from.to_string(),
            count: count as u32,
        };
        let metadata = self.0.cluster.metadata();
        let mut ranking = if metadata.format_level() < FormatLevel::TWO {
            let selection = Selection::of(&request, &metadata)?;
            let chosen = self.list_groups().await?.into_iter().filter(|group| selection.has_group(&group.name));
            let groups = Vec::from_iter(chosen.map(|group| (group, 0)));
            Ranking { total: groups.len() as u64, groups, ..Ranking::default() }
        } else {
            self.ask_coordinators(&request).await?
        };
        ranking.groups.sort_by(|(a, a_lag), (b, b_lag)| b_lag.cmp(a_lag).then_with(|| a.name.cmp(&b.name)));
        ranking.groups.truncate(count);
        Ok(ranking)
    }

    async fn ask_coordinators(&self, request: &RankGroupsRequest) -> Result<Ranking> {
        let homes = self.homes().await?;
        let asked = homes.map(async |home| {
            let request = RankGroupsRequest { home, ..request.clone() };
            let late =
                |_| ErrorKind::Unavailable.error("the groups' coordinators do not answer; check the cluster's nodes");
            timeout(COORDINATOR_TIMEOUT, self.forward_to(home, &request, Route::READ)).await.map_err(late)?
        });
        let replies = join_all(asked).await;
        if let Some(Err(error)) = replies.first().filter(|_| replies.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let is_partial = replies.iter().any(Result::is_err);
        let mut ranking = Ranking { is_partial, is_by_lag: true, ..Ranking::default() };
        for reply in replies.into_iter().flatten() {
            ranking.total += reply.total;
            for RankedGroup { name, kind, members, lag } in reply.groups {
                ranking.groups.push((GroupSummary { name, kind: GroupKind::from_number(kind)?, members }, lag));
            }
        }
        Ok(ranking)
    }
}

/// A group's lag, name, kind and number of members.
type Ranked = (Reverse<u64>, String, u32, u32);

/// The coordinator's side.
pub(super) async fn rank(delivery: Delivery, request: RankGroupsRequest) -> Result<RankGroupsReply> {
    let metadata = delivery.0.cluster.metadata();
    let selection = Selection::of(&request, &metadata)?;
    let count = (request.count as usize).min(MAX_RANKED_GROUPS);
    // The top of the heap is the group that ranks last.
    let mut kept = BinaryHeap::<Ranked>::new();
    let mut total = 0;
    let mut keep = |group: Ranked| {
        kept.push(group);
        if kept.len() > count {
            kept.pop();
        }
    };
    // Groups whose lag needs a tally, each with its lag in the topics that need none.
    let mut unsettled = Vec::<Ranked>::new();
    let mut estimates = Vec::new();
    let scanned = delivery.0.coordinator.scan(request.home, |name, table, kind| {
        if !selection.has_group(name) {
            return;
        }
        total += 1;
        let mut lag = 0_u64;
        let estimates_before = estimates.len();
        let visible = delivery.estimates(&metadata, table).filter(|(it, _)| selection.sees(Scope::Topic, &it.name));
        for (topic, estimate) in visible {
            match estimate {
                Estimate::Records(records) => lag = lag.saturating_add(records),
                Estimate::ByPartition(_) => estimates.push((unsettled.len(), topic.clone(), estimate)),
            }
        }
        let members = kind.members(&metadata).len() as u32;
        let group = (Reverse(lag), name.to_owned(), GroupKind::number_of(table), members);
        if estimates.len() > estimates_before { unsettled.push(group) } else { keep(group) }
    });
    scanned.await?;
    for (index, _, records) in delivery.settle_estimates(&metadata, estimates).await {
        let (Reverse(lag), ..) = &mut unsettled[index];
        *lag = lag.saturating_add(records);
    }
    unsettled.into_iter().for_each(keep);
    let groups = kept.into_iter().map(|(Reverse(lag), name, kind, members)| RankedGroup { name, kind, members, lag });
    Ok(RankGroupsReply { groups: groups.collect(), total })
}

/// Which groups and topics a ranking covers.
struct Selection<'a> {
    request: &'a RankGroupsRequest,
    metadata: &'a Metadata,
    from: IpAddr,
}

impl<'a> Selection<'a> {
    fn of(request: &'a RankGroupsRequest, metadata: &'a Metadata) -> Result<Self> {
        let from = request.from.parse().map_err(|_| ErrorKind::InvalidArgument.error("a ranking needs an address"))?;
        Ok(Self { request, metadata, from })
    }

    fn has_group(&self, name: &str) -> bool {
        let filter = &self.request.filter;
        (filter.is_empty() || name.to_lowercase().contains(filter)) && self.sees(Scope::Group, name)
    }

    fn sees(&self, scope: Scope, name: &str) -> bool {
        let wanted = Wanted::new(Permission::Describe, scope, name);
        self.request.user.as_ref().is_none_or(|user| self.metadata.judge(user, self.from, wanted) == Verdict::Allowed)
    }
}
