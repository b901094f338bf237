//! Chooses the node that uploads or replaces a sealed segment, and the nodes for what it writes.

use rangelog_peer::NodeId;
use rangelog_protocol::{ErrorKind, Result};

use super::{fill, is_fit};
use crate::{Member, Metadata, Range, SealedSegment};

impl Metadata {
    /// The node whose job it is to replace `input`. Every node finds the same one, so that the work is done once. It is
    /// a replica where possible, and some live member in any case, so that one can say what is in the way (C6).
    pub fn writer_for(&self, input: &SealedSegment) -> Option<NodeId> {
        let rank = |member: &Member| (!is_fit(member), !input.replicas.contains(&member.id));
        let live = || self.members().filter(|member| member.alive);
        let best = live().map(rank).min()?;
        let candidates = Vec::from_iter(live().filter(|member| rank(member) == best));
        Some(candidates[input.segment.range.0 as usize % candidates.len()].id)
    }

    /// The node whose job it is to upload a sealed segment. Every node finds the same one.
    pub fn uploader_for(&self, sealed: &SealedSegment) -> Option<NodeId> {
        let holders = Vec::from_iter(self.live_holders(sealed));
        holders.get((sealed.segment.id.0 as usize).checked_rem(holders.len())?).copied()
    }

    /// The replicas of a segment that is to replace `input`, or why it could not get enough copies.
    pub fn place_replacement(&self, range: &Range, input: &SealedSegment) -> Result<Vec<NodeId>> {
        let wanted = self.replicas_of(range) as usize;
        let fit = || self.members().filter(|member| is_fit(member));
        let mut chosen = Vec::from_iter(fit().filter(|member| input.replicas.contains(&member.id)).take(wanted));
        fill(&mut chosen, wanted, fit, range.assigned_labels(), |member| self.load(member.id).sealed);
        let needed = self.copies_to_replace(range, input);
        if chosen.len() >= needed {
            return Ok(chosen.iter().map(|member| member.id).collect());
        }
        let unfit = self.members().filter(|member| !is_fit(member));
        let unfit = Vec::from_iter(unfit.map(|member| format!("node {} is {}", member.label, ailment(member))));
        Err(ErrorKind::Unavailable.error(format!("a new segment needs {needed} copies, and {}", unfit.join(", "))))
    }
}

fn ailment(member: &Member) -> &'static str {
    match member {
        Member { alive: false, .. } => "down",
        Member { disk_full: true, .. } => "short of disk",
        Member { draining: true, .. } => "stopping",
        _ => "being decommissioned",
    }
}
