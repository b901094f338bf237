//! A run's number: how often the data directory has been started, with some random bits below that count.
//!
//! The random bits keep a directory that is restored from a backup from repeating the number of a run that it has
//! forgotten, so it cannot be taken for that run (R2).

use rangelog_peer::RunId;

const RUN_SALT_BITS: u32 = 20;

pub(crate) fn run_number(starts: u64, random: u64) -> RunId {
    RunId(starts << RUN_SALT_BITS | random & ((1 << RUN_SALT_BITS) - 1))
}

/// How often the directory had been started when `run` began.
pub(crate) fn starts(run: RunId) -> u64 {
    run.0 >> RUN_SALT_BITS
}
