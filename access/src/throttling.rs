//! Holds clients to their user's rates. Whoever waits here has not yet taken any of the node's memory for the records.
//!
//! A produce states its size, so it is charged first and then waits for all that was charged before it. A read's size
//! is known only afterwards, so it is the reader's next read that waits.

use std::time::Duration;

use parking_lot::Mutex;
use rangelog_protocol::quota::Rate;
use tokio::time::{Instant, sleep};

use crate::{
    Principal,
    accounts::{Account, AccountId, Turn},
};

/// How often a client that waits looks again, and so how soon it feels a change to its quota.
const RECHECK: Duration = Duration::from_millis(500);

impl Principal {
    /// Whether a quota limits this rate.
    pub fn is_limited(&self, rate: Rate) -> bool {
        self.limit(rate).is_some()
    }

    /// Takes the next turn for a produce request of this size, unless there is no quota.
    pub fn reserve(&self, bytes: usize) -> Option<Reservation> {
        self.with_account(Rate::Producer, |account, id| {
            let turn = account.next_turn();
            let line = account.enqueue(bytes);
            Reservation { who: self.clone(), account: id, turn, line, bytes, is_redeemed: false }
        })
    }

    /// How long a produce request that came now would wait.
    pub fn produce_throttle_time(&self) -> Duration {
        self.with_account(Rate::Producer, |account, _| account.debt()).unwrap_or_default()
    }

    fn limit(&self, rate: Rate) -> Option<u64> {
        self.realm().cluster.metadata().quotas().limit(self.quota_name(), rate)
    }

    fn with_account<T>(&self, rate: Rate, act: impl FnOnce(&mut Account, AccountId) -> T) -> Option<T> {
        Some(self.realm().accounts.with(self.quota_name(), rate, self.limit(rate)?, act))
    }
}

/// A produce request's turn. Its charge is taken back if it is dropped before it has been redeemed.
pub struct Reservation {
    who: Principal,
    account: AccountId,
    turn: Turn,
    line: Duration,
    bytes: usize,
    is_redeemed: bool,
}

impl Reservation {
    /// How long it takes to pay for the user's other requests that were waiting when this one came.
    pub fn queueing_delay(&self) -> Duration {
        self.line
    }

    /// Waits for the turn. If it has to, it calls `on_throttled` at least twice a second, and once more at the end.
    pub async fn wait(&self, mut on_throttled: impl FnMut()) {
        while let Some(left) = self.with_account(|account| account.time_until(self.turn)).filter(|it| !it.is_zero()) {
            sleep(left.min(RECHECK)).await;
            on_throttled();
        }
    }

    /// Lets the charge stand.
    pub fn redeem(mut self) {
        self.is_redeemed = true;
    }

    fn with_account<T>(&self, act: impl FnOnce(&mut Account) -> T) -> Option<T> {
        self.who.with_account(Rate::Producer, |account, id| (id == self.account).then(|| act(account)))?
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // The account is reached by its id, since its quota may have been deleted for a while.
        self.who.realm().accounts.with_existing(self.who.quota_name(), Rate::Producer, self.account, |account| {
            account.dequeue(self.bytes);
            if !self.is_redeemed {
                account.refund(self.bytes);
            }
        });
    }
}

/// One reader's turn among its user's readers, which it keeps from one request to the next.
///
/// It waits for what was owed after its own last read, and not for what others have read since. So each reader gets
/// its turn however busy the rest are. A new one starts behind all that is owed, so reconnecting gains nothing.
#[derive(Default)]
pub struct ReadTurn(Mutex<Option<(AccountId, Turn)>>);

impl ReadTurn {
    /// How many bytes the reader may ask for now, or else how soon to try again.
    pub fn allowance(&self, who: &Principal) -> Result<usize, Duration> {
        let allowance = who.with_account(Rate::Consumer, |account, id| match self.time_left(account, id) {
            Duration::ZERO => Ok(account.read_slice()),
            left => Err(left.min(RECHECK)),
        });
        allowance.unwrap_or(Ok(usize::MAX))
    }

    /// Waits for an allowance, until the `deadline` if there is one.
    pub async fn wait(&self, who: &Principal, deadline: Option<Instant>) -> Option<usize> {
        loop {
            let pause = match self.allowance(who) {
                Ok(bytes) => return Some(bytes),
                Err(pause) => pause,
            };
            match deadline.map_or(pause, |deadline| deadline.saturating_duration_since(Instant::now())) {
                Duration::ZERO => return None,
                // Boxed, since every read would otherwise make room for it.
                left => Box::pin(sleep(left.min(pause))).await,
            }
        }
    }

    /// Charges what the reader is sent, and says how long it is until its next turn. Nothing sent costs no turn.
    /// The `bytes` are counted only under a quota.
    pub fn charge(&self, who: &Principal, bytes: impl FnOnce() -> usize) -> Duration {
        if !who.is_limited(Rate::Consumer) {
            return Duration::ZERO;
        }
        let bytes = bytes();
        let time_left = who.with_account(Rate::Consumer, |account, id| {
            if bytes > 0 {
                account.charge(bytes);
                *self.0.lock() = Some((id, account.next_turn()));
            }
            self.time_left(account, id)
        });
        time_left.unwrap_or_default()
    }

    fn time_left(&self, account: &Account, id: AccountId) -> Duration {
        let mut turn = self.0.lock();
        // Calls on one connection may be of different users.
        turn.take_if(|(of, _)| *of != id);
        account.time_until(turn.get_or_insert((id, account.next_turn())).1)
    }
}
