//! Benchmarks for Rangelog.
