//! Horizons, their reconciliation, and the produce and read paths.
