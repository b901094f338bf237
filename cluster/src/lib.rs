//! Rangelog's control plane: metadata on Raft, liveness, placement and sealing.
//!
//! Every node runs a [`Cluster`], which applies the Raft log and publishes it as immutable [`Metadata`]. The Raft
//! leader also places segments and runs the controller. Records never pass through here.

mod ailments;
mod bootstrap;
mod cluster;
mod config;
mod context;
mod controller;
mod credential;
mod discovery;
mod files;
mod hung_disk;
mod identity;
mod leader;
mod liveness;
mod metadata;
mod placement;
mod raft;
mod recovery;
mod run;
mod seal;
mod stored;
mod sweep;
#[cfg(test)]
mod tests;
mod tier;
mod watchers;
mod witness;

pub use ailments::Ailments;
pub use cluster::{Cluster, CopyChange, Reassignment, Seal, Succession};
pub use config::ClusterConfig;
pub use credential::{Credential, Hash};
pub use identity::Identity;
pub use metadata::{
    ActiveSegment, Assignment, Cleaning, Holding, InternalTopic, Load, Member, Metadata, MetadataBuilder, Mirror,
    MirrorTopic, NewTopic, PartitionLog, PartitionSlice, Purge, Quotas, Range, Ranges, Replacement, Rewritten,
    SealedSegment, Segments, Tombstones, Topic, TopicChange, User,
};
pub use placement::Preference;
pub use recovery::{Loss, Recovery, RecoveryReport};
pub use stored::Stored;
pub use sweep::Sweep;
pub use tier::{Restorable, Restorables, Restoration, Restored, RestoredRange, Uploads, check_store};
