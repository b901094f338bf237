//! Slows the guessing of passwords.
//!
//! Attempts on one name from one address take turns, and each failure delays the next turn. So neither many
//! connections nor hanging up early gain anything. All attempts from one address take turns too, with a far shorter
//! delay: that slows the trying of many names, and leaves each address one place in the queue for hashing.

use std::{
    net::{IpAddr, Ipv6Addr},
    num::NonZeroUsize,
    sync::Arc,
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use rangelog_protocol::{ErrorKind, Result, checksum};
use tokio::{
    sync::OwnedMutexGuard,
    time::{Instant, sleep_until, timeout},
};

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Short enough that a client hears why it failed before it tries another node.
const LONGEST_DELAY: Duration = Duration::from_millis(1600);
const ADDRESS_DELAY: Duration = Duration::from_millis(50);
/// How long an attempt waits for a turn.
const PATIENCE: Duration = Duration::from_secs(10);
const REMEMBERED: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// An address, and the checksum of a name or none. A stranger chooses the name, so it is not kept.
type Key = (IpAddr, Option<u32>);

pub(crate) struct LoginDelays(Mutex<LruCache<Key, Arc<tokio::sync::Mutex<Record>>>>);

struct Record {
    delay: Duration,
    not_before: Instant,
}

impl LoginDelays {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::sparse(REMEMBERED)))
    }

    /// Runs `verify` in its turn. If that gives nothing, this returns only after the delay.
    pub async fn attempt<T>(
        &self,
        from: IpAddr,
        name: &str,
        verify: impl Future<Output = Option<T>>,
    ) -> Result<Option<T>> {
        let from = match from.to_canonical() {
            // Whoever has one such address usually has all 2^64 of its network.
            IpAddr::V6(from) => Ipv6Addr::from_bits(from.to_bits() >> 64 << 64).into(),
            from => from,
        };
        let mut of_name = self.turn((from, Some(checksum(name.as_bytes())))).await?;
        let mut of_address = self.turn((from, None)).await?;

        let verified = verify.await;
        if verified.is_some() {
            of_name.delay = FIRST_DELAY;
        } else {
            of_address.not_before = Instant::now() + ADDRESS_DELAY;
            drop(of_address);
            *of_name =
                Record { not_before: Instant::now() + of_name.delay, delay: LONGEST_DELAY.min(2 * of_name.delay) };
            sleep_until(of_name.not_before).await;
        }
        Ok(verified)
    }

    async fn turn(&self, key: Key) -> Result<OwnedMutexGuard<Record>> {
        let blank = || Arc::new(Record { delay: FIRST_DELAY, not_before: Instant::now() }.into());
        let record = self.0.lock().get_or_insert(key, blank).clone();
        let crowded = |_| ErrorKind::Overloaded.error("too many logins from this address are waiting; try later");
        let record = timeout(PATIENCE, record.lock_owned()).await.map_err(crowded)?;
        if Instant::now() < record.not_before {
            sleep_until(record.not_before).await;
        }
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;

    use futures::{FutureExt, future::join_all};

    use super::*;

    const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);
    const THERE: IpAddr = IpAddr::V6(Ipv6Addr::LOCALHOST);

    #[tokio::test(start_paused = true)]
    async fn guesses_made_at_once_are_tried_ever_more_slowly_and_the_rest_refused() {
        let delays = LoginDelays::new();
        let began = Instant::now();
        let guess = |_| delays.attempt(HERE, "admin", ready(None::<()>)).map(|it| it.map(|_| began.elapsed()));
        let answered =
            Vec::from_iter(join_all((0..100).map(guess)).await.into_iter().flatten().map(|it| it.as_millis()));
        assert_eq!(answered, [100, 300, 700, 1500, 3100, 4700, 6300, 7900, 9500, 11_100]);
    }

    #[tokio::test(start_paused = true)]
    async fn hanging_up_spares_no_delay_and_other_addresses_have_none() {
        let delays = LoginDelays::new();
        let began = Instant::now();
        assert_eq!(delays.attempt(HERE, "admin", ready(None::<()>)).now_or_never(), None);
        for (from, name, waited) in
            [(THERE, "admin", Duration::ZERO), (HERE, "app", ADDRESS_DELAY), (HERE, "admin", FIRST_DELAY)]
        {
            assert_eq!(delays.attempt(from, name, ready(Some(()))).await, Ok(Some(())));
            assert_eq!(began.elapsed(), waited);
        }
    }
}
