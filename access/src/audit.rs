//! The audit log: a line for each change that a client asks for, and for each refusal. It never holds a secret.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use parking_lot::Mutex;
use rangelog_protocol::{Result, access::AUDIT_TARGET};
use rangelog_runtime::Runtime;
use tokio::time::Instant;

/// Anyone can provoke a refusal, and must not be able to fill the disk with them. The metric still counts them all.
const REFUSALS_PER_SECOND: u64 = 100;
/// HTTP logs in with every request, so each client that has an old password is named only this often.
const REMINDER_INTERVAL: Duration = Duration::from_secs(60);
const MAX_REMINDERS: usize = 1000;
/// Stands for the user where there is none.
const NOBODY: &str = "-";
const MAX_TEXT_BYTES: usize = 8192;

pub(crate) struct Audit {
    refusals: metrics::Counter,
    window: Mutex<Window>,
    reminders: Mutex<Reminders>,
}

/// The clients that have been named for an old password since `began`.
struct Reminders {
    began: Instant,
    named: BTreeSet<(String, IpAddr)>,
}

struct Window {
    began: Instant,
    refusals: u64,
}

impl Window {
    /// Counts a refusal. If it is to be logged, says how many before it were not.
    fn admit(&mut self, now: Instant) -> Option<u64> {
        let mut left_out = 0;
        if now >= self.began + Duration::from_secs(1) {
            left_out = self.refusals.saturating_sub(REFUSALS_PER_SECOND);
            *self = Self { began: now, refusals: 0 };
        }
        self.refusals += 1;
        (self.refusals <= REFUSALS_PER_SECOND).then_some(left_out)
    }
}

impl Audit {
    pub fn new(runtime: &Runtime) -> Self {
        let window = Mutex::new(Window { began: Instant::now(), refusals: 0 });
        let reminders = Mutex::new(Reminders { began: Instant::now(), named: BTreeSet::new() });
        Self { refusals: runtime.counter("rangelog_access_refusals_total"), window, reminders }
    }

    /// Names a client that retiring a password would cut off.
    pub fn old_password(&self, user: &str, from: SocketAddr) {
        let mut reminders = self.reminders.lock();
        if reminders.began.elapsed() >= REMINDER_INTERVAL {
            *reminders = Reminders { began: Instant::now(), named: BTreeSet::new() };
        }
        if reminders.named.len() < MAX_REMINDERS && reminders.named.insert((user.to_owned(), from.ip())) {
            tracing::info!(target: AUDIT_TARGET, user, %from, outcome = "done", "a login with the old password");
        }
    }

    pub fn refusal(&self, user: Option<&str>, from: SocketAddr, why: &str) {
        self.refusals.increment(1);
        let Some(left_out) = self.window.lock().admit(Instant::now()) else { return };
        if left_out > 0 {
            tracing::warn!(target: AUDIT_TARGET, left_out, "too many refusals to log them all");
        }
        tracing::warn!(target: AUDIT_TARGET, user = user.unwrap_or(NOBODY), %from, outcome = "refused", "{why}");
    }
}

/// A change that is under way. Its line is written when this is dropped, since a change may go on without its client.
pub(crate) struct Entry<'a> {
    user: &'a str,
    from: SocketAddr,
    change: String,
    outcome: &'static str,
}

impl<'a> Entry<'a> {
    pub fn begin(user: Option<&'a str>, from: SocketAddr, mut change: String) -> Self {
        change.truncate(change.floor_char_boundary(MAX_TEXT_BYTES));
        Self { user: user.unwrap_or(NOBODY), from, change, outcome: "OUTCOME_UNKNOWN" }
    }

    pub fn end<T>(mut self, outcome: Result<T>) -> Result<T> {
        self.outcome = outcome.as_ref().map_or_else(|error| error.kind().name(), |_| "done");
        outcome
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        tracing::info!(target: AUDIT_TARGET, user = self.user, from = %self.from, outcome = self.outcome, "{}", self.change);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_refusals_is_cut_short_and_the_next_line_says_by_how_much() {
        let began = Instant::now();
        let mut window = Window { began, refusals: 0 };
        assert_eq!((0..250).filter_map(|_| window.admit(began)).count() as u64, REFUSALS_PER_SECOND);
        let later = began + Duration::from_secs(1);
        assert_eq!([window.admit(later), window.admit(later)], [Some(250 - REFUSALS_PER_SECOND), Some(0)]);
    }
}
