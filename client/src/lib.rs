//! The Rust client for Rangelog.
