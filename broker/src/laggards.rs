//! Tells the metadata which of this run's active segments have a live replica that is not keeping up.
//!
//! Heartbeats cannot show that: a follower may answer the leader while its disk hangs or is full, or while it is cut off
//! from the primary alone. Only the primary knows, and without its word `under_replicated` would say that all is well.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rangelog_cluster::Cluster;
use rangelog_peer::{NodeId, SegmentRef};
use rangelog_protocol::Offset;
use rangelog_replication::{Lag, Primary};
use tokio::time::sleep;

/// A replica lags if it lacks what was committed this long ago. A dead node is noticed sooner, so is not reported.
const INTERVAL: Duration = Duration::from_secs(2);

pub(crate) async fn report(cluster: Cluster, primary: Primary) {
    let mut owed = BTreeMap::<(SegmentRef, NodeId), Offset>::new();
    // The segments that have ever lagged. No other can have been reported, since only its primary reports one.
    let mut suspects = BTreeSet::new();
    loop {
        sleep(INTERVAL).await;
        let lags = primary.lags().await;
        let metadata = cluster.metadata();
        let is_overdue = |lag: &&Lag| {
            owed.get(&(lag.segment, lag.replica)).is_some_and(|&commit| lag.synced < commit)
                && metadata.is_alive(lag.replica)
        };
        let lagging: BTreeSet<SegmentRef> = lags.iter().filter(is_overdue).map(|lag| lag.segment).collect();
        owed = lags.iter().map(|lag| ((lag.segment, lag.replica), lag.commit)).collect();

        let active = |segment: SegmentRef| metadata.range(segment.range)?.active_segment(segment.id);
        suspects.extend(&lagging);
        suspects.retain(|&segment| active(segment).is_some());
        let misjudged =
            suspects.iter().filter_map(|&it| active(it)).filter(|it| it.lagging != lagging.contains(&it.segment));
        let changes = misjudged.map(|active| (active.segment, !active.lagging)).collect();
        // A failed report leaves the metadata as it was, so the next turn of the loop sends it again.
        _ = cluster.report_lagging(changes).await;
    }
}
