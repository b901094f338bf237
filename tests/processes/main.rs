//! Rangelog as its users run it: real processes, disks, sockets, signals and containers.

mod answers;
mod api;
mod chaos;
mod commands;
mod compaction;
mod console;
mod containers;
mod failures;
mod groups;
mod harness;
mod http;
mod inspect;
mod kafka;
mod manual;
mod membership;
mod monitoring;
mod pods;
mod queues;
mod readers;
mod refusals;
mod releases;
mod security;
mod serving;
mod tier;
mod transactions;
mod transfer;
