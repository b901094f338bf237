//! Keeps a provider's keys current.
//!
//! Invariants: a token whose key is known never waits. A failed read leaves the keys as they were. Reads begin at least
//! [`MIN_INTERVAL`] apart, whatever strangers send. A key is called unknown only after a read that began once its token
//! had arrived, since clients take that for final and the provider may have begun to use the key a moment ago.

use std::{sync::Arc, time::Duration};

use rangelog_protocol::{Error, ErrorKind, Result};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep_until, timeout, timeout_at},
};

use super::keys::KeySet;

/// The least time between two reads, unless the regular interval is shorter still.
const MIN_INTERVAL: Duration = Duration::from_secs(5);
/// The longest interval after a read that failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// How long a token waits for its key. A gRPC connection has 10 s in which to log in.
const PATIENCE: Duration = Duration::from_secs(8);

pub(super) struct Keyring {
    /// Names the file or URL in the log.
    source: String,
    state: watch::Sender<State>,
    wanted: Notify,
}

struct State {
    keys: Arc<KeySet>,
    /// When the last read that has ended began.
    read_at: Instant,
    /// Why that read failed.
    failure: Option<Error>,
}

impl Keyring {
    /// Makes the first read. A node starts without keys if the provider is down, but not if the source is wrong.
    pub async fn open(source: String, read: impl Future<Output = Result<KeySet>>) -> Result<Self> {
        let read_at = Instant::now();
        let usable = |keys: KeySet| keys.fault().map_or(Ok(keys), |why| Err(ErrorKind::InvalidArgument.error(why)));
        let first = match read.await.and_then(usable) {
            Err(error) if !error.kind().is_transient() => return Err(error),
            first => first,
        };
        let state = watch::Sender::new(State { keys: Arc::default(), read_at, failure: None });
        let keyring = Self { source, state, wanted: Notify::new() };
        keyring.take(read_at, first);
        Ok(keyring)
    }

    /// Reads the keys every `interval`, and sooner if a token asks for one that is missing. It never returns.
    pub async fn follow<F: Future<Output = Result<KeySet>>>(&self, interval: Duration, read: impl Fn() -> F) {
        loop {
            let last = self.state.borrow().read_at;
            let pause = if self.is_failing() { interval.min(RETRY_INTERVAL) } else { interval };
            sleep_until(last + interval.min(MIN_INTERVAL)).await;
            _ = timeout_at(last + pause, self.wanted.notified()).await;
            let began = Instant::now();
            self.take(began, read().await);
        }
    }

    pub fn is_failing(&self) -> bool {
        self.state.borrow().failure.is_some()
    }

    fn take(&self, read_at: Instant, outcome: Result<KeySet>) {
        let source = &self.source;
        self.state.send_modify(|state| {
            state.read_at = read_at;
            match outcome {
                // A set that is empty is obeyed too: it is how a stolen key is withdrawn.
                Ok(keys) => {
                    if state.failure.take().is_some() || keys.ids() != state.keys.ids() {
                        match keys.fault() {
                            Some(why) => tracing::warn!(%source, "no token can log in, since {why}"),
                            None => tracing::info!(%source, keys = keys.ids().len(), "read the keys for tokens{}", keys.omissions()),
                        }
                    }
                    state.keys = Arc::new(keys);
                }
                Err(error) => {
                    if state.failure.as_ref() != Some(&error) {
                        let kept = state.keys.ids().len();
                        tracing::warn!(%source, %error, kept, "cannot read the keys for tokens; trying on");
                    }
                    state.failure = Some(error);
                }
            }
        });
    }

    /// The keys by which to judge a token with this key id. If they lack it, so does the provider.
    pub async fn keys_for(&self, id: Option<&str>) -> Result<Arc<KeySet>> {
        let arrived = Instant::now();
        let is_settled = |state: &State| state.keys.has(id) || state.failure.is_none() && state.read_at >= arrived;
        let mut changes = self.state.subscribe();
        if !changes.borrow().keys.has(id) {
            self.wanted.notify_one();
            _ = timeout(PATIENCE, changes.wait_for(|state| is_settled(state) || state.failure.is_some())).await;
        }
        let state = changes.borrow();
        let why = "this node does not have the token's key, and cannot get the provider's keys just now; try again";
        is_settled(&state).then(|| state.keys.clone()).ok_or_else(|| ErrorKind::Unavailable.error(why))
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::join_all};
    use parking_lot::Mutex;
    use serde_json::json;
    use tokio::time::sleep;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const LATENCY: Duration = Duration::from_millis(100);

    /// Lists these key ids, or is down.
    #[derive(Default)]
    struct Provider {
        ids: Mutex<Option<Vec<&'static str>>>,
        reads: Mutex<usize>,
    }

    impl Provider {
        async fn read(&self) -> Result<KeySet> {
            *self.reads.lock() += 1;
            let ids = self.ids.lock().clone();
            sleep(LATENCY).await;
            let ids = ids.ok_or_else(|| ErrorKind::Unavailable.error("down"))?;
            let key = |id| json!({"kty": "OKP", "crv": "Ed25519", "x": "A".repeat(43), "kid": id});
            Ok(KeySet::parse(json!({"keys": Vec::from_iter(ids.iter().map(key))}).to_string().as_bytes()).unwrap())
        }
    }

    async fn following(ids: Option<Vec<&'static str>>) -> (Arc<Provider>, Arc<Keyring>) {
        let provider = Arc::new(Provider { ids: Mutex::new(ids), ..Default::default() });
        let keyring = Arc::new(Keyring::open("idp".to_owned(), provider.read()).await.unwrap());
        let shared = (provider.clone(), keyring.clone());
        tokio::spawn(async move { keyring.follow(HOUR, || provider.read()).await });
        shared
    }

    async fn has(keyring: &Keyring, id: &str) -> Result<bool, ErrorKind> {
        keyring.keys_for(Some(id)).await.map(|keys| keys.has(Some(id))).map_err(|error| error.kind())
    }

    #[tokio::test(start_paused = true)]
    async fn strangers_cause_one_read_an_interval_and_cannot_get_a_new_key_refused() {
        let (provider, keyring) = following(Some(vec!["old"])).await;
        let began = Instant::now();
        while began.elapsed() < 12 * MIN_INTERVAL {
            assert_eq!(join_all((0..100).map(|_| has(&keyring, "made up"))).await, [Ok(false); 100]);
        }
        assert_eq!(*provider.reads.lock(), 1 + 12);

        *provider.ids.lock() = Some(vec!["old", "new"]);
        assert_eq!(has(&keyring, "old").now_or_never(), Some(Ok(true)));
        assert_eq!(has(&keyring, "new").await, Ok(true));
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_keeps_the_keys_and_makes_nobody_wait() {
        let (provider, keyring) = following(Some(vec!["old"])).await;
        *provider.ids.lock() = None;
        sleep(24 * HOUR).await;
        assert_eq!(has(&keyring, "old").now_or_never(), Some(Ok(true)));
        assert_eq!(has(&keyring, "new").now_or_never(), Some(Err(ErrorKind::Unavailable)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_node_that_starts_in_an_outage_gets_the_keys_after_it() {
        let (provider, keyring) = following(None).await;
        assert!(keyring.is_failing());
        *provider.ids.lock() = Some(vec!["first"]);
        sleep(RETRY_INTERVAL + LATENCY).await;
        assert_eq!(has(&keyring, "first").now_or_never(), Some(Ok(true)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_key_that_is_withdrawn_is_forgotten_even_if_it_was_the_last() {
        let (provider, keyring) = following(Some(vec!["stolen"])).await;
        *provider.ids.lock() = Some(Vec::new());
        sleep(HOUR + LATENCY).await;
        assert_eq!(has(&keyring, "stolen").await, Ok(false));
    }
}
