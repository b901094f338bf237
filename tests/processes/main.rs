//! Rangelog as its users run it: real processes, disks, sockets, signals and containers.

mod api;
mod chaos;
mod commands;
mod containers;
mod failures;
mod groups;
mod harness;
mod kafka;
mod kafka_groups;
mod membership;
mod queues;
mod refusals;
mod serving;
