//! One user's use of one rate on one node: a token bucket that can be overdrawn. It touches no clock.
//!
//! Invariant: if each charge waits for the turn that it was given, then the bytes let through in any interval are at
//! most what the rate earns in it, plus [`BURST`] of the rate, plus one charge. So a charge of any size gets through.

use std::time::Duration;

use tokio::time::Instant;

/// How much of its rate an idle user saves up.
const BURST: Duration = Duration::from_secs(1);
/// How much of its rate one read may take, so that readers who take turns each wait only briefly.
const READ_SLICE: Duration = Duration::from_millis(250);
/// Amounts are kept in billionths of a byte, which is what one byte a second earns in a nanosecond. So nothing is lost
/// to rounding, however often the account is brought up to date.
const PARTS_PER_BYTE: u128 = 1_000_000_000;

/// A position in an account's queue. A turn has come once all that was charged before it has been earned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turn(u128);

#[derive(Debug)]
pub(crate) struct Account {
    /// In bytes a second.
    rate: u64,
    /// Debt is kept as an amount and not as a time, so that a new rate applies to it at once.
    earned: u128,
    /// All that has been charged, and all that was earned beyond the burst and so could not be saved up.
    spent: u128,
    /// The part of `spent` that is for requests which are still waiting.
    queued: u128,
    updated: Instant,
    throttled: Duration,
}

impl Account {
    /// An account with its whole burst saved up.
    pub fn new(rate: u64, now: Instant) -> Self {
        assert!(rate > 0, "a rate of 0 would never repay anything");
        Self { rate, earned: earnings(rate, BURST), spent: 0, queued: 0, updated: now, throttled: Duration::ZERO }
    }

    /// Earns at the old rate until `now`, and at `rate` from then on.
    pub fn update(&mut self, rate: u64, now: Instant) {
        assert!(rate > 0, "a rate of 0 would never repay anything");
        let elapsed = now.saturating_duration_since(self.updated);
        self.throttled += self.debt().min(elapsed);
        self.earned += earnings(self.rate, elapsed);
        self.spent = self.spent.max(self.earned.saturating_sub(earnings(rate, BURST)));
        self.rate = rate;
        self.updated += elapsed;
    }

    /// The turn behind all that has been charged so far.
    pub fn next_turn(&self) -> Turn {
        Turn(self.spent)
    }

    pub fn charge(&mut self, bytes: usize) {
        self.spent += bytes as u128 * PARTS_PER_BYTE;
    }

    /// Charges a request that will wait for its turn. Gives the time to pay for the requests that wait before it.
    pub fn enqueue(&mut self, bytes: usize) -> Duration {
        let line = self.time_to_earn(self.queued);
        self.charge(bytes);
        self.queued += bytes as u128 * PARTS_PER_BYTE;
        line
    }

    /// Notes that a request waits no longer.
    pub fn dequeue(&mut self, bytes: usize) {
        let parts = bytes as u128 * PARTS_PER_BYTE;
        assert!(parts <= self.queued, "{bytes} bytes leave a queue of {}", self.queued / PARTS_PER_BYTE);
        self.queued -= parts;
    }

    /// Takes back a charge whose bytes never came.
    pub fn refund(&mut self, bytes: usize) {
        self.spent = self.spent.saturating_sub(bytes as u128 * PARTS_PER_BYTE);
    }

    /// How long it is until `turn`, at the present rate. After a refund, that may be past the end of the queue.
    pub fn time_until(&self, Turn(turn): Turn) -> Duration {
        self.time_to_earn(turn.min(self.spent).saturating_sub(self.earned))
    }

    fn time_to_earn(&self, parts: u128) -> Duration {
        Duration::from_nanos(parts.div_ceil(self.rate.into()).try_into().unwrap_or(u64::MAX))
    }

    /// How long it takes to earn all that has been charged.
    pub fn debt(&self) -> Duration {
        self.time_until(self.next_turn())
    }

    /// The bytes that a reader may ask for in its turn. A long debt means many readers, and then each gets less.
    pub fn read_slice(&self) -> usize {
        let slice = earnings(self.rate, READ_SLICE) / PARTS_PER_BYTE / u128::from(self.debt().as_secs().max(1));
        slice.max(1).try_into().unwrap_or(usize::MAX)
    }

    /// For how long it has been in debt, in all.
    pub fn throttled(&self) -> Duration {
        self.throttled
    }
}

fn earnings(rate: u64, time: Duration) -> u128 {
    u128::from(rate) * time.as_nanos()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    /// An account of 1,000 bytes a second, which owes this many bytes.
    fn owing(bytes: usize, now: Instant) -> Account {
        let mut account = Account::new(1000, now);
        account.charge(1000 + bytes);
        account
    }

    #[test]
    fn a_charge_of_any_size_goes_at_once_and_those_behind_it_wait_in_order() {
        let mut account = Account::new(1000, Instant::now());
        let waits = [61_000, 500, 1].map(|bytes| {
            let turn = account.next_turn();
            account.charge(bytes);
            account.time_until(turn).as_millis()
        });
        assert_eq!(waits, [0, 60_000, 60_500]);
    }

    #[test]
    fn an_idle_day_saves_up_only_the_burst_and_a_lower_rate_cuts_that_too() {
        let began = Instant::now();
        for rate in [1000, 10] {
            let mut account = Account::new(1000, began);
            account.update(rate, began + 86_400 * SECOND);
            account.charge(3 * rate as usize);
            assert_eq!(account.debt(), 3 * SECOND - BURST);
        }
    }

    #[test]
    fn a_new_rate_applies_to_what_is_still_owed() {
        let began = Instant::now();
        let mut account = owing(10_000, began);
        account.update(4000, began + 2 * SECOND);
        assert_eq!(account.debt(), 2 * SECOND);
    }

    #[test]
    fn updates_too_close_together_to_earn_a_byte_still_add_up() {
        let began = Instant::now();
        let mut account = owing(2000, began);
        (1..=100_000).for_each(|step| account.update(1000, began + step * Duration::from_micros(10)));
        assert_eq!(account.debt(), SECOND);
    }

    #[test]
    fn nobody_waits_for_a_charge_that_was_refunded() {
        let mut account = owing(60_000, Instant::now());
        let turn = account.next_turn();
        account.refund(59_000);
        assert_eq!(account.time_until(turn), SECOND);
    }

    #[test]
    fn only_the_time_in_debt_counts_as_throttled() {
        let began = Instant::now();
        let mut account = owing(2500, began);
        for seconds in [1, 60, 120] {
            account.update(1000, began + seconds * SECOND);
        }
        assert_eq!(account.throttled(), Duration::from_millis(2500));
    }

    #[test]
    fn reads_shrink_as_the_line_grows_and_never_to_nothing() {
        assert_eq!([0, 5000, 1 << 30].map(|bytes| owing(bytes, Instant::now()).read_slice()), [250, 50, 1]);
    }

    #[test]
    fn the_extremes_of_rate_and_time_do_not_overflow() {
        let began = Instant::now();
        let mut account = Account::new(i64::MAX as u64, began);
        account.update(1, began + 100 * 365 * 86_400 * SECOND);
        account.charge(usize::MAX);
        assert_eq!(account.debt(), Duration::from_nanos(u64::MAX));
    }
}
