//! Rangelog's control plane: metadata on Raft, liveness, placement and sealing.
//!
//! Every node runs a [`Cluster`], which applies the Raft log and publishes it as immutable [`Metadata`]. The Raft
//! leader also places segments and runs the controller. Records never pass through here.

mod admission;
mod assign;
mod cluster;
mod config;
mod context;
mod controller;
mod credential;
mod envelope;
mod hung_disk;
mod identity;
mod leader;
mod liveness;
mod lookout;
mod metadata;
mod partitions;
mod placement;
mod quorum;
mod quotas;
mod raft;
mod recovery;
mod reshape;
mod seal;
mod stored;
#[cfg(test)]
mod tests;
mod topics;
mod watchers;
mod witness;

pub use assign::{Preference, Reassignment};
pub use cluster::{Cluster, CopyChange, Seal};
pub use config::ClusterConfig;
pub use credential::{Credential, Hash};
pub use identity::Identity;
pub use metadata::{
    ActiveSegment, Assignment, Holding, Load, Member, Metadata, PartitionLog, Quotas, Range, Ranges, SealedSegment,
    Segments, Sketch, Stretch, Topic, User,
};
pub use recovery::{Loss, Recovery, RecoveryReport};
pub use reshape::Succession;
pub use stored::Stored;
pub use topics::{NewTopic, TopicChange};
