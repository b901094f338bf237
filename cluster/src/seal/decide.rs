//! Decides where a fenced segment ends.
//!
//! Invariant: the end is at or past every offset that was ever acknowledged. A majority synced each such offset, so
//! any n − majority + 1 sound copies include one that has it; and every copy is a prefix of one stream (R2).

use std::cmp::Reverse;

use rangelog_peer::{
    NodeId,
    messages::{CopyReport, Health},
};
use rangelog_protocol::{Offset, majority};

/// One replica's answer to a fence, if it gave one.
pub(super) type Answer = (NodeId, Option<CopyReport>);

/// Where a segment ends, and who has how much of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Verdict {
    pub end: Offset,
    pub bytes: u64,
    pub max_timestamp: i64,
    /// The replicas that reach the end, sound ones first.
    pub sources: Vec<NodeId>,
    /// Those of them that are sound.
    pub holders: Vec<NodeId>,
    /// The other replicas that answered, with the bytes that each lacks, least first.
    pub laggards: Vec<(NodeId, u64)>,
}

/// How many sound copies, of `replicas`, are sure to include every acknowledged offset.
pub(crate) fn fence_quorum(replicas: usize) -> usize {
    replicas + 1 - majority(replicas)
}

/// The end, if the answers prove one. There is an entry for every replica.
pub(super) fn decide(base: Offset, answers: &[Answer]) -> Option<Verdict> {
    let counted = |health| answers.iter().filter(|(_, report)| report.is_some_and(|r| r.health() == health)).count();
    let sound = counted(Health::Sound);
    let doubtful = counted(Health::Doubtful);
    // A doubtful copy may have lost what it acknowledged, but only damage to a majority hides that from everyone.
    let all_heard = sound + doubtful == answers.len();
    let counts = |health| health == Health::Sound || all_heard;
    (all_heard || sound >= fence_quorum(answers.len())).then(|| longest(base, answers, counts))
}

/// The best end that is left, for a segment whose loss has been accepted. An unknown copy reports the part that
/// comes before its damage, and that is better than nothing.
pub(super) fn salvage(base: Offset, answers: &[Answer]) -> Verdict {
    longest(base, answers, |_| true)
}

fn longest(base: Offset, answers: &[Answer], counts: impl Fn(Health) -> bool) -> Verdict {
    let counts = |report: &CopyReport| counts(report.health());
    let mut reports: Vec<(NodeId, CopyReport)> = answers.iter().filter_map(|&(node, r)| Some((node, r?))).collect();
    reports.sort_by_key(|(_, report)| Reverse((counts(report), report.end, report.health() == Health::Sound)));
    let empty = CopyReport { end: base.0, max_timestamp: -1, ..CopyReport::default() };
    let best = reports.first().map(|&(_, best)| best).filter(|best| counts(best) && best.end > base.0).unwrap_or(empty);
    for (node, sound) in reports.iter().filter(|(_, report)| report.health() == Health::Sound) {
        assert!(sound.end <= best.end, "a seal at {} would cut {node}'s sound copy of {}", best.end, sound.end);
    }

    let reaches = |report: &CopyReport| counts(report) && report.end >= best.end;
    let holds = |report: &CopyReport| reaches(report) && report.health() == Health::Sound;
    let lacks = |report: &CopyReport| best.bytes.saturating_sub(if counts(report) { report.bytes } else { 0 });
    Verdict {
        end: Offset(best.end),
        bytes: best.bytes,
        max_timestamp: best.max_timestamp,
        sources: reports.iter().filter(|(_, report)| reaches(report)).map(|&(node, _)| node).collect(),
        holders: reports.iter().filter(|(_, report)| holds(report)).map(|&(node, _)| node).collect(),
        laggards: reports.iter().filter(|(_, report)| !holds(report)).map(|(node, r)| (*node, lacks(r))).collect(),
    }
}
