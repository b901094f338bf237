//! Whole clusters in deterministic simulation: random storms from fixed seeds, and directed stories.

mod assignments;
mod classic;
mod clocks;
mod counters;
mod disks;
mod elastic;
mod failover;
mod groups;
mod horizon;
mod idle_groups;
mod membership;
mod old_copies;
mod ordering;
mod queues;
mod quotas;
mod readers;
mod recovery;
mod repair;
mod retention;
mod sabotage;
mod seeds;
mod subscribers;
mod subscriptions;
mod support;
mod under_turmoil;
mod upgrades;
