//! A node's quota accounts. All of a user's clients share one for each rate, whatever their protocol. A user with no
//! quota has none, and so never takes their lock.

mod account;

use std::{num::NonZeroUsize, time::Duration};

use lru::LruCache;
use parking_lot::Mutex;
use rangelog_cluster::Quotas;
use rangelog_protocol::quota::Rate;
use rangelog_runtime::Runtime;
use tokio::time::Instant;

pub(crate) use self::account::{Account, Turn};

/// Beyond this, the account that has been unused for longest is forgotten with its debt. A client that waits looks at
/// its account twice a second, so the forgotten account is one whose clients have all gone.
const MAX_ACCOUNTS: NonZeroUsize = NonZeroUsize::new(50_000).unwrap();
/// How often the log names a user who stays throttled.
const REMINDER_INTERVAL: Duration = Duration::from_secs(300);

pub(crate) struct Accounts {
    book: Mutex<Book>,
    throttled_seconds: metrics::Counter,
}

struct Book {
    entries: LruCache<(Rate, String), Entry>,
    opened: u64,
}

struct Entry {
    account: Account,
    id: AccountId,
    logged: Option<Instant>,
}

/// Unique to an account, so that a turn in a forgotten account means nothing in the same user's new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct AccountId(u64);

/// How long one user has been over one rate on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Throttled {
    /// The user.
    pub user: String,
    /// The rate.
    pub rate: Rate,
    /// The time, in all.
    pub time: Duration,
}

impl Accounts {
    pub fn new(runtime: &Runtime) -> Self {
        let book = Book { entries: LruCache::sparse(MAX_ACCOUNTS), opened: 0 };
        Self { book: Mutex::new(book), throttled_seconds: runtime.counter("rangelog_throttled_seconds_total") }
    }

    /// Shows `act` a user's account, which is up to date and earns `limit` from now on.
    pub fn with<T>(&self, user: &str, rate: Rate, limit: u64, act: impl FnOnce(&mut Account, AccountId) -> T) -> T {
        let key = (rate, user.to_owned());
        let mut book = self.book.lock();
        let Book { entries, opened } = &mut *book;
        let now = Instant::now();
        let entry = entries.get_or_insert_mut(key, || {
            *opened += 1;
            Entry { account: Account::new(limit, now), id: AccountId(*opened), logged: None }
        });
        self.update(&mut entry.account, limit, now);
        let outcome = act(&mut entry.account, entry.id);
        if !entry.account.debt().is_zero() && entry.logged.is_none_or(|at| now >= at + REMINDER_INTERVAL) {
            entry.logged = Some(now);
            drop(book);
            tracing::info!(user, "a user is throttled by its {rate} of {limit}");
        }
        outcome
    }

    /// Shows `act` an account as it is, unless it has been forgotten.
    pub fn with_existing(&self, user: &str, rate: Rate, id: AccountId, act: impl FnOnce(&mut Account)) {
        if let Some(entry) = self.book.lock().entries.peek_mut(&(rate, user.to_owned())).filter(|it| it.id == id) {
            act(&mut entry.account);
        }
    }

    /// Those who have been throttled, and still have a quota.
    pub fn throttled(&self, quotas: &Quotas) -> Vec<Throttled> {
        let mut book = self.book.lock();
        let now = Instant::now();
        let report = |((rate, user), entry): (&(Rate, String), &mut Entry)| {
            self.update(&mut entry.account, quotas.limit(user, *rate)?, now);
            let time = entry.account.throttled();
            (!time.is_zero()).then(|| Throttled { user: user.clone(), rate: *rate, time })
        };
        book.entries.iter_mut().filter_map(report).collect()
    }

    fn update(&self, account: &mut Account, limit: u64, now: Instant) {
        let before = account.throttled().as_secs();
        account.update(limit, now);
        self.throttled_seconds.increment(account.throttled().as_secs() - before);
    }
}

#[cfg(test)]
mod tests {
    use rangelog_protocol::NodeLabel;
    use rangelog_runtime::simulation::Machine;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_users_is_bounded_and_frees_no_user_whose_client_is_waiting() {
        let accounts = Accounts::new(&Machine::new(NodeLabel(1), 0).boot());
        let debt = |user: &str, rate| accounts.with(user, rate, 1, |account, _| account.debt().as_secs());
        for user in ["waiting", "gone"] {
            accounts.with(user, Rate::Producer, 1, |account, _| account.charge(61));
        }
        for number in 0..MAX_ACCOUNTS.get() {
            debt(&number.to_string(), Rate::Producer);
            if number % 10_000 == 0 {
                debt("waiting", Rate::Producer);
            }
        }
        assert_eq!(accounts.book.lock().entries.len(), MAX_ACCOUNTS.get());
        assert_eq!([debt("waiting", Rate::Producer), debt("gone", Rate::Producer)], [60, 0]);
        assert_eq!(debt("waiting", Rate::Consumer), 0);
    }
}
