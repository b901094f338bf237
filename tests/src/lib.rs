//! Whole-cluster tests: processes, containers and simulation.
