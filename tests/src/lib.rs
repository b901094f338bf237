//! Whole-cluster tests: processes, containers and simulation.

pub mod checker;
pub mod history;
pub mod kafka;
pub mod keyed;
pub mod simulation;
pub mod workers;
pub mod workload;
