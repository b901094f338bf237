//! The cluster's format level: the newest that every member reads, dead members too (U1).
//!
//! Invariant: it never falls. It follows from the members alone, and a node that reads less cannot register. So it needs
//! no command of its own, which a release that is still in the cluster would have to read.

use std::fmt::Display;

use rangelog_peer::messages::control::{Command, RangeCommand, command::Kind, range_command::Change};
use rangelog_protocol::{ErrorKind, FormatLevel, Result};

use super::{InternalTopic, Metadata, settings::level_of_settings, users::level_of_user};

impl Metadata {
    /// The newest level whose formats may be written, and whose features may be offered.
    pub fn format_level(&self) -> FormatLevel {
        self.format_level
    }

    /// Refuses `feature` until the cluster is at `level`, and names the members that hold it up.
    pub fn require_level(&self, level: FormatLevel, feature: &str) -> Result<()> {
        if self.format_level >= level {
            return Ok(());
        }
        let mut behind = Vec::from_iter(self.members().filter(|it| it.max_format_level < level).map(|it| it.label));
        behind.sort_unstable();
        let behind = Vec::from_iter(behind.iter().map(ToString::to_string)).join(", ");
        Err(ErrorKind::Conflict.error(format!(
            "{feature} needs format level {level}, and the cluster is at level {}; upgrade or decommission node {behind}",
            self.format_level
        )))
    }

    /// Updates the level after a change of members.
    pub(super) fn fit_format_level(&mut self) {
        let level = self.members().map(|member| member.max_format_level).min().unwrap_or(self.format_level);
        assert!(level >= self.format_level, "the format level fell from {} to {level}", self.format_level);
        self.format_level = level;
    }
}

/// The level at which every node applies `command` in the same way. No command is proposed below its level.
pub(crate) fn level_of(command: &Command) -> FormatLevel {
    // No arm is a wildcard, so that a new kind of command cannot be added without its level.
    match &command.kind {
        Some(Kind::Range(RangeCommand { change: Some(change), .. })) => level_of_change(change),
        Some(Kind::Tick(_) | Kind::AddQueueHome(_) | Kind::AlterQuota(_) | Kind::AlterGroup(_)) => FormatLevel::TWO,
        Some(Kind::Mirror(_)) => FormatLevel::TWO,
        Some(Kind::User(change)) => level_of_user(change),
        Some(Kind::Reassign(_) | Kind::SetThrottles(_) | Kind::AdmitTransactions(_) | Kind::Tier(_)) => {
            FormatLevel::TWO
        }
        Some(Kind::CreateTopic(create)) if create.name == InternalTopic::Transactions.name() => FormatLevel::TWO,
        Some(Kind::CreateTopic(create)) if !create.assignments.is_empty() => FormatLevel::TWO,
        Some(Kind::AlterTopic(alter)) if !alter.assignments.is_empty() => FormatLevel::TWO,
        Some(Kind::CreateTopic(create)) => level_of_settings(&create.settings),
        Some(Kind::AlterTopic(alter)) => level_of_settings(&alter.settings),
        Some(
            Kind::DeleteTopic(_)
            | Kind::Range(_)
            | Kind::Register(_)
            | Kind::SetStatus(_)
            | Kind::Drain(_)
            | Kind::Decommission(_)
            | Kind::Remove(_)
            | Kind::Abandon(_)
            | Kind::Reshape(_),
        )
        | None => FormatLevel::ONE,
    }
}

fn level_of_change(change: &Change) -> FormatLevel {
    match change {
        Change::Seal(seal) if seal.idle_ms > 0 || seal.partition_ends.is_some() => FormatLevel::TWO,
        Change::Vacate(_)
        | Change::AdvanceEnd(_)
        | Change::AdvancePartitionEnds(_)
        | Change::AdvancePartitionStarts(_)
        | Change::Census(_)
        | Change::Stage(_)
        | Change::Offer(_)
        | Change::Discard(_)
        | Change::RecordPass(_)
        | Change::RequestCleaning(_)
        | Change::Obstacle(_)
        | Change::AdvancePurge(_)
        | Change::Tier(_)
        | Change::Release(_)
        | Change::Untier(_)
        | Change::Trim(_) => FormatLevel::TWO,
        Change::Seal(_)
        | Change::Retire(_)
        | Change::Stuck(_)
        | Change::Forfeit(_)
        | Change::Lagging(_)
        | Change::CallOffMerge(_)
        | Change::SetReplicas(_)
        | Change::ReportCopy(_)
        | Change::Expire(_)
        | Change::WriteOff(_)
        | Change::AdvanceStart(_) => FormatLevel::ONE,
    }
}

/// Refuses a node that reads up to `readable`, and so could not read `what`, which is at `level`.
pub(crate) fn check_readable(what: impl Display, level: FormatLevel, readable: FormatLevel) -> Result<()> {
    if level <= readable {
        return Ok(());
    }
    Err(ErrorKind::InvalidArgument.error(format!(
        "{what} is at format level {level}, and this node's release reads up to {readable}; run a newer release"
    )))
}
