//! Logins. Whatever is wrong with a login by password, the client gets the same error after the same time.

mod logins;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use rangelog_cluster::{Cluster, Credential};
use rangelog_peer::messages::control::{ScramKeys, user_command::Change};
use rangelog_protocol::{Error, ErrorKind, Result, access::Password};
use rangelog_runtime::{Backoff, Runtime, network::Certificate};

pub use self::logins::{LoginSettings, Logins};
use crate::{
    AUDIT_TARGET, Challenge, Hash, Principal,
    decoy::decoy,
    login_delays::LoginDelays,
    principal::Proof,
    realm::{FIRST_ADMINISTRATOR, Realm},
    scram::ClientFirst,
    secret,
};

/// Whom a node serves.
#[derive(Clone, Debug, Default)]
pub enum Policy {
    /// Anyone, with every permission.
    #[default]
    Open,
    /// Only users. If the cluster has no administrator, `admin` is added with this password.
    Users(Option<Password>),
}

/// Turns credentials into principals, for every protocol of a node. Clones share it.
#[derive(Clone)]
pub struct Authenticator {
    realm: Arc<Realm>,
    logins: Arc<Logins>,
    delays: Arc<LoginDelays>,
    is_open: bool,
}

impl Authenticator {
    /// Serves until the runtime stops.
    pub fn start(runtime: &Runtime, cluster: &Cluster, policy: Policy, logins: Logins) -> Self {
        let realm = Realm::new(runtime, cluster, logins.settings.mixed);
        let is_open = matches!(policy, Policy::Open);
        let authenticator = Self { realm, logins: logins.into(), delays: LoginDelays::new().into(), is_open };
        if let Policy::Users(first_password) = policy {
            runtime.spawn("user watch", authenticator.realm.clone().watch_users());
            runtime.spawn("first administrator", authenticator.clone().ensure_administrator(first_password));
        }
        authenticator
    }

    /// `Ok` unless the node needs logins and nobody could make one.
    pub fn readiness(&self) -> Result<()> {
        let why = "the cluster has no administrator yet; start a node with --admin-password-file to add one";
        (self.is_open || self.realm.cluster.metadata().has_administrator())
            .then_some(())
            .ok_or_else(|| ErrorKind::Unavailable.error(why))
    }

    /// Whether clients must log in.
    pub fn needs_login(&self) -> bool {
        !self.is_open
    }

    /// The principal of a client that has not logged in, if the node serves such clients.
    pub fn anonymous(&self, from: SocketAddr) -> Option<Principal> {
        self.is_open.then(|| Principal::anonymous(self.realm.clone(), from))
    }

    /// Records that a client was turned away before it named a user, and gives the error for it.
    pub fn turn_away(&self, from: SocketAddr, why: &str) -> Error {
        self.realm.audit.refusal(None, from, why);
        ErrorKind::Unauthenticated.error(why)
    }

    /// Logs in by the `authorization` header of HTTP or gRPC, or without one by the connection's certificate. An open
    /// node looks at neither.
    pub async fn log_in_by_header(
        &self,
        from: SocketAddr,
        header: Option<&[u8]>,
        certificate: &Certificate,
    ) -> Result<Principal> {
        if let Some(anyone) = self.anonymous(from) {
            return Ok(anyone);
        }
        let Some(header) = header else { return self.log_in_by_certificate(from, certificate).await };
        if let Some(token) = credentials(header, "bearer") {
            return self.log_in_by_token(from, token).await;
        }
        let why = "the authorization header is neither `Basic BASE64(USER:PASSWORD)` nor `Bearer TOKEN`";
        let (name, password) = basic_credentials(header).ok_or_else(|| self.turn_away(from, why))?;
        self.log_in(from, &name, password.as_bytes()).await
    }

    /// Logs in by a password that was sent as it is.
    pub async fn log_in(&self, from: SocketAddr, name: &str, password: &[u8]) -> Result<Principal> {
        let credentials = self.credentials_of(name).await?;
        let password = password.to_vec();
        let verify = self.realm.hash(move || secret::matching(&credentials, &password).map(|keys| (keys, ())));
        self.conclude(from, name, verify).await.map(|(principal, ())| principal)
    }

    /// Answers the first message of a SCRAM login.
    pub async fn challenge(&self, from: SocketAddr, hash: Hash, message: &[u8]) -> Result<Challenge> {
        let malformed = || self.turn_away(from, "the first SCRAM message is malformed, or asks for an extension");
        let client_first = ClientFirst::parse(message).ok_or_else(malformed)?;
        let credentials = self.credentials_of(&client_first.name).await?;
        Ok(client_first.challenge(hash, &credentials, &BASE64_STANDARD.encode(secret::unpredictable())))
    }

    /// Ends a SCRAM login, and gives the last message for the client.
    pub async fn prove(&self, from: SocketAddr, challenge: Challenge, answer: &[u8]) -> Result<(Principal, String)> {
        self.conclude(from, &challenge.name, async { challenge.verify(answer) }).await
    }

    async fn conclude<T>(
        &self,
        from: SocketAddr,
        name: &str,
        verify: impl Future<Output = Option<(ScramKeys, T)>>,
    ) -> Result<(Principal, T)> {
        let verify = async {
            let verified = verify.await;
            // Logged before the delay, since the client may hang up. An unknown name is left out: it may be a password.
            if verified.is_none() {
                let known = self.realm.cluster.metadata().user(name).map(|_| name);
                self.realm.audit.refusal(known, from, "a login failed");
            }
            verified
        };
        let wrong = || ErrorKind::Unauthenticated.error("the user's name or password is wrong");
        let (keys, verified) = self.delays.attempt(from.ip(), name, verify).await?.ok_or_else(wrong)?;
        let is_old = |credential: &Credential| credential.old_keys.as_ref() == Some(&keys);
        if self.realm.cluster.metadata().user(name).is_some_and(|user| user.credentials.iter().any(is_old)) {
            self.realm.audit.old_password(name, from);
        }
        Ok((Principal::user(self.realm.clone(), from, name, Proof::Password(keys)), verified))
    }

    /// A name's credentials, or a decoy's. There is at least one, since a decoy can imitate an administrator.
    async fn credentials_of(&self, name: &str) -> Result<Vec<Credential>> {
        self.realm.catch_up().await;
        self.readiness()?;
        let metadata = self.realm.cluster.metadata();
        // A decoy is made for every name, or the time that this takes would tell who exists.
        let decoy = decoy(metadata.decoy_key(), name, &Vec::from_iter(metadata.users().map(|it| &it.credentials[..])));
        Ok(metadata.user(name).map(|user| user.credentials.clone()).filter(|real| !real.is_empty()).unwrap_or(decoy))
    }

    async fn ensure_administrator(self, password: Option<Password>) {
        let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_secs(1));
        while let Err(lack) = self.readiness() {
            let is_sure = self.realm.cluster.refresh().await.is_ok_and(|fresh| !fresh.has_administrator());
            match password.clone().filter(|_| is_sure) {
                Some(password) => {
                    let add = Change::AddFirstAdministrator(self.realm.new_secret(password).await);
                    match self.realm.change_user(FIRST_ADMINISTRATOR, add, false).await {
                        Ok(()) => tracing::info!(target: AUDIT_TARGET, "the cluster has its first administrator"),
                        Err(error) if error.kind().is_transient() => backoff.wait().await,
                        Err(error) => {
                            return self.realm.runtime.fail(format!("cannot add the first administrator ({error}); start without --auth, and run `rangelog user add --administrator`"));
                        }
                    }
                }
                None if is_sure => return tracing::warn!("{lack}"),
                None => backoff.wait().await,
            }
        }
    }
}

/// What follows the name of the scheme in a header, if it is this scheme.
fn credentials<'a>(header: &'a [u8], scheme: &str) -> Option<&'a str> {
    let (named, credentials) = str::from_utf8(header).ok()?.split_once(' ')?;
    named.eq_ignore_ascii_case(scheme).then(|| credentials.trim())
}

/// The name and the password in a header of HTTP's Basic scheme (RFC 7617).
fn basic_credentials(header: &[u8]) -> Option<(String, String)> {
    let text = String::from_utf8(BASE64_STANDARD.decode(credentials(header, "basic")?).ok()?).ok()?;
    text.split_once(':').map(|(name, password)| (name.to_owned(), password.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_in_a_header_may_hold_colons() {
        let header = format!("basic {}", BASE64_STANDARD.encode("app:a:b é"));
        assert_eq!(basic_credentials(header.as_bytes()), Some(("app".to_owned(), "a:b é".to_owned())));
        for header in ["", "Basic", "Basic !", "Basic YXBw", "Bearer YTpi"] {
            assert_eq!(basic_credentials(header.as_bytes()), None, "{header}");
        }
    }
}
