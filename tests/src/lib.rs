//! Whole-cluster tests: processes, containers and simulation.

pub mod actors;
pub mod checker;
pub mod compacted;
pub mod history;
pub mod kafka;
pub mod keyed;
pub mod members;
pub mod simulation;
pub mod transactional;
pub mod workers;
pub mod workload;

/// A simulated machine: a node's label, or the one of all clients. Its name is `node` and the number.
pub type Host = u32;
