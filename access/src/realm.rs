//! The cluster's users as one node serves them: what the authenticator and every principal share.

use std::{sync::Arc, time::Duration};

use rangelog_cluster::{Cluster, Credential, Metadata};
use rangelog_peer::messages::control::{Secret, UserCommand, user_command::Change};
use rangelog_protocol::{Result, access::Password};
use rangelog_runtime::Runtime;
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};

use crate::{accounts::Accounts, audit::Audit, secret};

pub(crate) const FIRST_ADMINISTRATOR: &str = "admin";
/// Strangers can ask for hashing, and must not be able to take every core with it.
const HASHES_AT_ONCE: usize = 1;
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Realm {
    pub runtime: Runtime,
    pub cluster: Cluster,
    pub audit: Audit,
    pub accounts: Accounts,
    /// Wakes open streams, which would otherwise have to look at every change to the metadata.
    pub users_changed: watch::Sender<()>,
    mixed_logins: bool,
    hashing: Arc<Semaphore>,
}

impl Realm {
    pub fn new(runtime: &Runtime, cluster: &Cluster, mixed_logins: bool) -> Arc<Self> {
        Arc::new(Self {
            runtime: runtime.clone(),
            cluster: cluster.clone(),
            audit: Audit::new(runtime),
            accounts: Accounts::new(runtime),
            users_changed: watch::Sender::default(),
            mixed_logins,
            hashing: Arc::new(Semaphore::new(HASHES_AT_ONCE)),
        })
    }

    /// Whether only a password proves this name.
    pub fn needs_password(&self, metadata: &Metadata, name: &str) -> bool {
        let with_password = metadata.user(name).filter(|user| !user.credentials.is_empty());
        name == FIRST_ADMINISTRATOR || with_password.is_some_and(|user| user.is_administrator || !self.mixed_logins)
    }

    /// Takes in changes made through other nodes. Without a leader it goes by what it knows, so that operators get in.
    pub async fn catch_up(&self) {
        if self.cluster.leader().is_some() {
            _ = timeout(CATCH_UP_TIMEOUT, self.cluster.refresh()).await;
        }
    }

    pub async fn change_user(&self, name: &str, change: Change, spares_administrators: bool) -> Result<()> {
        let decoy_key = secret::unpredictable().to_vec().into();
        let command = UserCommand { name: name.to_owned(), change: Some(change), decoy_key, spares_administrators };
        self.cluster.change_user(command).await
    }

    pub async fn new_secret(&self, password: Password) -> Secret {
        self.hash(move || secret::fresh(password.reveal().as_bytes())).await
    }

    /// The credentials of a password that is to work beside a user's present one. If the user has none there are none,
    /// and the rotation is refused where it is applied.
    pub async fn second_credentials(&self, name: &str, password: Password) -> Vec<Credential> {
        self.catch_up().await;
        let present = self.cluster.metadata().user(name).map(|user| user.credentials.clone()).unwrap_or_default();
        self.hash(move || present.iter().map(|it| secret::beside(it, password.reveal().as_bytes())).collect()).await
    }

    pub async fn hash<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        // The permit moves into the work, since that goes on even if the client hangs up.
        let permit = self.hashing.clone().acquire_owned().await;
        self.runtime.blocking(move || (work(), permit).0).await
    }

    pub async fn watch_users(self: Arc<Self>) {
        let mut changes = self.cluster.subscribe();
        let mut seen = changes.borrow_and_update().clone();
        self.users_changed.send_replace(());
        while changes.changed().await.is_ok() {
            let before = std::mem::replace(&mut seen, changes.borrow_and_update().clone());
            if seen.has_changed_users(&before) {
                self.users_changed.send_replace(());
            }
        }
    }
}
