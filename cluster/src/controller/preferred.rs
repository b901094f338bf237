//! Gives ranges back to their preferred primaries, where no roll and no election has done so for a minute or two.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::sleep;

use super::{
    Controller,
    plan::{retirable, retire},
    upkeep::MAX_RETIRING,
};
use crate::{Preference, Range, Sweep};

const INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn run(controller: &Controller) {
    let mut unmet_before = BTreeSet::new();
    loop {
        sleep(INTERVAL).await;
        let metadata = controller.context.metadata();
        let mut unmet = Vec::new();
        let is_unmet = |range: &&Range| metadata.preference(range) == Preference::Unmet;
        Sweep::visit_all(&metadata, |range| unmet.extend(Some(range).filter(is_unmet))).await;
        let overdue = unmet.iter().filter(|range| unmet_before.contains(&range.id));
        let overdue = overdue.filter(|range| retirable(&metadata, range).is_some());
        controller.propose(overdue.take(MAX_RETIRING).filter_map(|range| retire(range)).collect()).await;
        unmet_before = unmet.iter().map(|range| range.id).collect();
    }
}
