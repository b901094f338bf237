//! The limits of transactions, and what a reader sees of them.

use std::time::Duration;

use crate::{ErrorKind, Result};

/// As long as a group's name, and as a name in a grant.
pub const MAX_ID_BYTES: usize = 255;
/// The longest that a transaction may stay open. Flink asks for an hour. It is well within the time for which a range
/// remembers an idle producer.
pub const MAX_TIMEOUT: Duration = Duration::from_secs(12 * 3600);

/// Which records a reader is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Isolation {
    /// Those below the stable offset, but for those of aborted transactions.
    #[default]
    Committed,
    /// All that are below the commit point.
    Uncommitted,
}

/// Checks a transactional id, which may be any text.
pub fn check_id(id: &str) -> Result<()> {
    if (1..=MAX_ID_BYTES).contains(&id.len()) {
        return Ok(());
    }
    let why = format!("a transactional id cannot be {} bytes long; use 1 to {MAX_ID_BYTES}", id.len());
    Err(ErrorKind::InvalidArgument.error(why))
}

/// Checks how long a producer wants its transactions to be allowed to stay open.
pub fn check_timeout(timeout: Duration) -> Result<()> {
    if (Duration::from_millis(1)..=MAX_TIMEOUT).contains(&timeout) {
        return Ok(());
    }
    let hours = MAX_TIMEOUT.as_secs() / 3600;
    Err(ErrorKind::InvalidArgument.error(format!("a transaction's timeout is from 1 ms to {hours} hours")))
}
